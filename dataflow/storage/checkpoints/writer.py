"""Makes the document of a checkpoint. docs/checkpoints.md describes the format."""

from collections.abc import Callable, Mapping
from typing import Any

from dataflow.analysis.descriptions import value_text
from dataflow.errors import CheckpointError
from dataflow.graph.nodes import While
from dataflow.scheduler.state.keys import Keys
from dataflow.scheduler.state.run_state import RunState
from dataflow.storage.checkpoints.documents import write_state
from dataflow.storage.checkpoints.entries import LoopEntry
from dataflow.storage.checkpoints.external_state import CONSTANT
from dataflow.storage.checkpoints.objects import contents
from dataflow.storage.checkpoints.outlines import LOOP, outline
from dataflow.storage.checkpoints.programs import Program
from dataflow.storage.checkpoints.tracking import TrackedObjects
from dataflow.storage.codec import Encoder, Unsavable
from dataflow.values.abstract_types import is_immutable
from dataflow.values.arrays import is_dense
from dataflow.values.handlers import Medium


def write_checkpoint(
    program: Program, state: RunState, entries: Mapping[str, LoopEntry], keys: Keys
) -> tuple[dict[str, Any], list[Any]]:
    """The document and its arrays. Raises `CheckpointError` at a value that cannot be saved."""
    external, graph = program.external, program.graph
    assert graph.signature is not None
    encoder = Encoder(external.known, Medium.CHECKPOINT)

    def encode(key: str, value: Any) -> Any:
        return _named(lambda: encoder.add(value), lambda: _describe(key, keys))

    running = {key for one in state.walk() for key in one.loops}
    loops = (node for node in graph.nodes if running.intersection(node.keys))
    outlines = {x.keys[0]: [*outline(x.op.graphs)] for x in loops if isinstance(x.op, While)}
    document = {
        "function": graph.signature.name,
        "graph": program.digest,
        "form": program.form,
        "rules": program.rules.names,
        "inputs": external.digests,
        "labels": {
            name: label
            for name, label in external.labels.items()
            if not (name.startswith(CONSTANT) and is_immutable(external.known[name]))
        },
        "state": write_state(state, encode),
        "outlines": {"": [x for x in outline([graph]) if x.kind == LOOP], **outlines},
        **_changes(external, encoder),
        "entered": {
            key: {name: _entered(x, name, encoder) for name, x in entry.objects.items()}
            for key, entry in entries.items()
        },
    }
    document["values"], arrays = encoder.finish()
    return document, arrays


def _changes(
    tracked: TrackedObjects, encoder: Encoder, *, are_known: bool = True
) -> dict[str, Any]:
    """The contents of the objects that have changed. An array that is not known is its own."""

    def saved(name: str) -> Any:
        value = tracked.known[name]
        is_itself = is_dense(value) and not are_known
        return _named(
            lambda: encoder.add(value if is_itself else contents(value)),
            lambda: tracked.labels.get(name, name),
        )

    names = tracked.changed()
    return {"changes": {name: saved(name) for name in names}, "touched": tracked.touched(names)}


def _entered(tracked: TrackedObjects, name: str, encoder: Encoder) -> dict[str, Any]:
    saved = _changes(tracked, encoder, are_known=False)
    if saved["changes"]:
        _named(lambda: encoder.add(tracked.known[name]), lambda: name)
    parts = {inner: encoder.find(value) for inner, value in tracked.known.items()}
    return saved | {"objects": {inner: part for inner, part in parts.items() if part}}


def _named(encode: Callable[[], Any], label: Callable[[], str]) -> Any:
    try:
        return encode()
    except Unsavable as error:
        raise CheckpointError(
            f"The run cannot be saved: {label()} is or holds a {error.kind}. A checkpoint takes "
            "numbers, strings, arrays, sparse matrices and random generators, in tuples, lists, "
            "dicts, sets and dataclasses. Make that object outside the run, or inside the one op "
            "that uses it, or pass its class to df.register_type. For an iterator, give a list.",
            "unsavable",
        ) from None


def _describe(key: str, keys: Keys) -> str:
    """The graph knows only the variables that loops carry, so the line shows the others."""
    node = keys.source_of(key)
    line = f" in `{node.source.code:.100}`" if node.source.code else ""
    return f"{value_text(node, 1)}{line} ({node.source}) in {keys.homes[node]}"
