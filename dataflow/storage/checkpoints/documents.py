"""A `RunState` as the JSON of a checkpoint. docs/checkpoints.md describes the format."""

from collections.abc import Callable
from typing import Any

from dataflow.scheduler.state.run_state import RunState


def write_state(state: RunState, encode: Callable[[str, Any], Any]) -> dict[str, Any]:
    """`encode` takes a value's key and the value, and gives the part that stands for it."""
    loops = {
        key: {str(number): write_state(one, encode) for number, one in iterations.items()}
        for key, iterations in state.loops.items()
    }
    return {
        "loops": loops,  # First, as an error then names a loop's variable.
        "values": {key: encode(key, value) for key, value in state.values.items()},
        "done": sorted(state.done),
        "decisions": state.decisions,
        "optional": sorted(state.optional),
    }


def read_state(saved: dict[str, Any]) -> RunState:
    """The state with parts in place of its values. `decode` then replaces them."""
    loops = {
        key: {int(number): read_state(one) for number, one in iterations.items()}
        for key, iterations in saved["loops"].items()
    }
    values, decisions = dict(saved["values"]), dict(saved["decisions"])
    return RunState({*saved["done"]}, values, decisions, loops, {*saved["optional"]})


def decode(state: RunState, get: Callable[[Any], Any]) -> None:
    for one in state.walk():
        one.values = {key: get(part) for key, part in one.values.items()}
