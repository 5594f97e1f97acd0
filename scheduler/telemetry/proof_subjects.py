"""What a frame's digest must cover to be a proof, and what that proof takes for granted."""

import gc
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dataflow.analysis.descriptions import MAX_LISTED, value_text
from dataflow.analysis.frame_structure import Frame, is_invariant
from dataflow.analysis.loop_exits import Condition
from dataflow.analysis.number_types import number_type_of
from dataflow.analysis.proof_state import ProofState, find_proof_state
from dataflow.analysis.waits import SharedReads
from dataflow.graph.nodes import Node
from dataflow.ops.base import Call
from dataflow.ops.control import Enter, Switch
from dataflow.scheduler.telemetry.summaries import CONTAINERS, MAX_ELEMENTS
from dataflow.scheduler.threads.run_context import RunContext
from dataflow.values import tensors
from dataflow.values.abstract_types import is_immutable
from dataflow.values.arrays import is_data, is_dense

_MAX_ANALYSES = 16
_UNREPEATABLE = ("at", "cumprod", "cumsum", "cumulative_prod", "cumulative_sum", "put", "setitem")
"""The known calls that may give other bits for the same tensors, on a GPU."""


class ProofSubject(NamedTuple):
    """One iteration's state, as a proof compares it."""

    values: list[Any]
    outlines: list[Any]
    """The types and shapes of other variables, and which variables those are."""
    is_provable: bool
    fields: dict[str, list[str]]
    """For the sample: the outside values that the loop `waits_for`, or that a proof `assumes`."""


class _Analysis(NamedTuple):
    state: ProofState
    fields: dict[str, list[str]]


class ProofSubjects:
    """One frame's analyses. Each holds for certain types of its values, and error settings."""

    def __init__(self, frame: Frame, condition: Condition) -> None:
        self._frame, self._condition = frame, condition
        self._shared = SharedReads(frame, condition)
        self._invariants = {x: i for i, x in enumerate(frame.enters) if is_invariant(x)}
        self._private = set(frame.enters) - self._shared.enters
        self._analyses: dict[Any, _Analysis] = {}

    def at(self, variables: Sequence[Any], entered: Sequence[Any], run: RunContext) -> ProofSubject:
        """`entered` has the invariants, at the positions of their Enters."""
        merges = self._condition.variables
        given = dict(zip(merges, variables, strict=False))
        given |= {enter: entered[index] for enter, index in self._invariants.items()}
        types = {node: number_type_of(value) for node, value in given.items()}
        given |= {value.node: given[merge] for merge in merges for value in merge.inputs}
        shared = {enter for enter in self._shared.enters if _can_change(given.get(enter))}
        # The run's own container may hold what is the caller's.
        holders = {x for x in self._private if _holds_what_can_change(given.get(x))}
        errstate = run.variables.copy().run(_raising_settings)
        key = (*types.values(), frozenset(shared | holders), *errstate.values())
        if (analysis := self._analyses.get(key)) is None:
            state = find_proof_state(self._frame, self._condition, types, errstate)
            analysis = _Analysis(state, self._fields(state, shared, holders))
            self._analyses = dict([*self._analyses.items()][-_MAX_ANALYSES:]) | {key: analysis}
        state = analysis.state
        values = [*(variables[i] for i in state.variables), *(entered[i] for i in state.invariants)]
        outlines: list[Any] = [_outline(variables[index]) for index in state.outlines]
        outlines += state.variables, state.outlines, state.invariants, [*errstate.values()]
        is_provable = not (state.compares_identities or "waits_for" in analysis.fields)
        is_provable = is_provable and not _may_differ_on_a_device(state, given.values())
        return ProofSubject(values, outlines, is_provable, analysis.fields)

    def _fields(
        self, state: ProofState, shared: set[Node], holders: set[Node]
    ) -> dict[str, list[str]]:
        shared = shared | holders | self._shared.attributes
        if waited_for := self._shared.waited_for(shared):
            return {"waits_for": _names(waited_for)}
        # The digest shows that a variable, or what the loop writes, has not been changed.
        compared = {self._frame.enters[index] for index in state.invariants} - holders
        fixed = (shared & state.nodes) - compared - (self._shared.enters - self._invariants.keys())
        return {"assumes": _names(fixed)} if fixed else {}


def _may_differ_on_a_device(state: ProofState, given: Iterable[Any]) -> bool:
    calls = [node.op for node in state.nodes if isinstance(node.op, Call)]
    if not (tensors.is_any_imported() and any(x.kernel.label in _UNREPEATABLE for x in calls)):
        return False
    values = [x for value in given for x in (value if type(value) is tuple else [value])]
    libraries = ((tensors.library_of(value), value) for value in values)
    is_given = any(library and not library.is_on_host(value) for library, value in libraries)
    return is_given or any(x.kernel.method in ("cuda", "to") or "device" in x.kwargs for x in calls)


def _names(nodes: set[Node]) -> list[str]:
    """Of `config` and `config.tol`, only the second is named."""
    texts = {_name(node) for node in nodes}
    return sorted(x for x in texts if not any(y.startswith(f"{x}.") for y in texts))[:MAX_LISTED]


def _name(node: Node) -> str:
    while isinstance(node.op, Enter | Switch):
        node = node.inputs[0].node
    is_attribute = isinstance(node.op, Call) and node.op.kernel.attribute and node.inputs
    return (is_attribute and node.source.expression) or value_text(node, 1)


def _can_change(value: Any) -> bool:
    """Tuples too large or too deep to look through are taken to hold something that can."""
    pending = [value]
    for item in pending:
        if len(pending) > MAX_ELEMENTS or not (type(item) is tuple or is_immutable(item)):
            return True
        pending += item if type(item) is tuple else ()
    return False


def _holds_what_can_change(value: Any) -> bool:
    if is_data(value) or is_immutable(value) or tensors.is_tensor(value):
        return is_dense(value) and value.dtype.hasobject
    is_small = type(value) not in CONTAINERS or len(value) <= MAX_ELEMENTS
    return not is_small or any(map(_can_change, gc.get_referents(value)))


def _outline(value: Any) -> str:
    if library := tensors.library_of(value):
        return repr(library.outline(value))
    is_array = issubclass(type(value), np.ndarray)
    return f"{type(value)} {(value.dtype, value.shape, value.flags.writeable) if is_array else ''}"


def _raising_settings() -> dict[str, bool]:
    """For each mode of `np.errstate`, and each of its settings now, whether that may raise."""
    filters = warnings.filters
    warns = any(f[0] == "error" and issubclass(RuntimeWarning, f[2]) for f in filters)
    modes = {
        "ignore": False,
        "print": False,
        "warn": warns,
        "raise": True,
        "call": True,
        "log": True,
    }
    return modes | {name: modes[mode] for name, mode in np.geterr().items() if type(mode) is str}
