"""Tracing the body of a loop or a branch, and checking that it froze nothing that should vary."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from dataflow.errors import TraceError
from dataflow.frontend.tracing.callsite import user_source
from dataflow.frontend.tracing.constants import Constants, ConstantUse
from dataflow.frontend.tracing.objects import objects_within
from dataflow.frontend.tracing.scope import LogEntry, Scope
from dataflow.frontend.tracing.tracer import trace_data
from dataflow.graph.builder import MAX_DEPTH
from dataflow.ops.base import Call, Constant, Slot, fill, slots
from dataflow.ops.source import Source
from dataflow.values import nests
from dataflow.values.arrays import is_generator, owner
from dataflow.values.digest import fingerprint


def trace_body(
    parent: Scope, run: Callable[[Scope], Any], frame_names: Counter[str]
) -> tuple[Scope, Any]:
    """Trace `run` in a new scope. Returns the scope and a nest of tracers and static values.

    A body is rehearsed first. Code that touches no traced value runs only while tracing, so a
    constant that differs between the two passes is one that the graph would wrongly freeze. The
    rehearsal also shows which arrays the body creates. Bodies inside a rehearsal are not
    rehearsed themselves, so the cost grows with depth times size, and not exponentially.
    """
    if parent.depth == MAX_DEPTH:
        raise TraceError(
            f"{user_source()}: loops and branches are nested more than {MAX_DEPTH} deep. Both "
            "sides of df.cond are traced, so recursion never ends: write it as a df.while_loop."
        )
    scope = Scope(parent.trace, parent)
    scope.frame_names = frame_names
    if parent.is_rehearsal:
        result = _run(scope, run)
    else:
        rehearsal = Scope(parent.trace, parent)
        rehearsal.is_rehearsal = True
        rehearsal.node_names, rehearsal.frame_names = Counter(), Counter()
        _run(rehearsal, run)
        scope.lasting = owners_seen(rehearsal.log)
        result = _run(scope, run)
        if source := first_difference(rehearsal.log, scope.log, parent.trace.constants):
            raise difference_error(source, parent.trace.constants)
    parent.log += scope.log
    return scope, result


def _run(scope: Scope, run: Callable[[Scope], Any]) -> Any:
    with scope.activate():
        return nests.map_leaves(lambda leaf: trace_data(leaf, scope), run(scope))


def difference_error(source: Source, constants: Constants) -> TraceError:
    text = (
        f"{source}: a value used here differed when the code was traced twice. Code that touches "
        "no traced value, such as rng.normal(), time.time() or np.empty(), runs only while "
        "tracing, so the graph would freeze its result. Wrap that code in a @df.op, or pass the "
        "random generator as an argument."
    )
    if writes := ", ".join(map(str, dict.fromkeys(constants.overwritten.values()))):
        text += (
            f" Or it reads a plain array that is written, at {writes}, only once the graph runs. "
            "Make that array a traced one, with np.zeros(shape, like=x)."
        )
    return TraceError(text)


@contextlib.contextmanager
def refusing_draws(source: Source, *functions: Callable[..., Any]) -> Iterator[None]:
    """Refuse bodies that draw from a captured generator. Two draws may well agree by chance."""
    found = (item for function in functions for item in objects_within(function, with_globals=True))
    states = [(generator, fingerprint(generator)) for generator in filter(is_generator, found)]
    yield
    if any(fingerprint(generator) != state for generator, state in states):
        raise TraceError(
            f"{source}: a body here draws from a captured random generator. That happens "
            "only while tracing, so the graph would freeze the number. Pass the generator as an "
            "argument of the traced function, or draw inside a @df.op."
        )


def owners_seen(log: list[LogEntry]) -> set[int]:
    return {id(owner(item.value)) for _, item in log if isinstance(item, ConstantUse)}


def first_difference(
    first: list[LogEntry], second: list[LogEntry], known: Constants
) -> Source | None:
    """The first line at which two passes over the same code baked in different things."""
    for one, other in itertools.zip_longest(first, second):
        if one is None or other is None:
            return (one or other)[0]
        if not _same(one[1], other[1], known):
            return other[0]
    return None


def _same(first: Any, second: Any, known: Constants) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, ConstantUse):
        overwritten = id(owner(second.value)) in known.overwritten
        return overwritten or first.fingerprint == second.fingerprint
    if isinstance(first, Constant):
        return fingerprint(first.value) == fingerprint(second.value)
    if first.kind != second.kind or len(first.args) != len(second.args):
        return False
    pairs = zip(first.args, second.args, strict=True)
    if not first.kwargs and all(a is b or type(a) is type(b) is Slot for a, b in pairs):
        return not second.kwargs
    return _literals(first) == _literals(second)


def _literals(call: Call) -> str:
    template = call.args, call.kwargs
    return fingerprint(fill(template, [None for _ in slots(template)]))
