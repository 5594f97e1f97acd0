"""The six control-flow primitives, for wiring frames by hand inside a trace.

A loop that counts to ten:

    i = merge(enter(start, "count"))
    done, going = switch(i, loop_cond(i < 10))
    next_iteration(going + 1, i)
    return exit(done)
"""

from typing import Any

from dataflow.errors import TraceError
from dataflow.frontend.tracing.callsite import user_source
from dataflow.frontend.tracing.loops import check_options
from dataflow.frontend.tracing.recording import is_traced, lift, value_of
from dataflow.frontend.tracing.scope import current_scope
from dataflow.frontend.tracing.tracer import Tracer, record
from dataflow.ops import control
from dataflow.ops.library import intrinsics

__all__ = ["enter", "exit", "loop_cond", "merge", "next_iteration", "switch"]


def enter(
    value: Any,
    frame: str,
    *,
    invariant: bool = False,
    parallel_iterations: int = control.PARALLEL_ITERATIONS,
) -> Any:
    """Send a value into the first iteration of a frame, or into all if it is `invariant`.

    The first Enter of a frame sets its `parallel_iterations`.
    """
    check_options(frame, parallel_iterations)
    loop = control.Loop(frame, user_source(), "wired", parallel_iterations)
    return _add(control.Enter(loop, invariant), value)[0]


def merge(*values: Any) -> Any:
    """The first live value. If all are dead, so is the result."""
    if not values:
        raise TraceError(f"{user_source()}: merge needs at least one value.")
    tokens = (
        x if is_traced(x) or not current_scope() else record(intrinsics.IDENTITY, x) for x in values
    )
    op = control.Merge()
    (merged,) = _add(op, *tokens)
    op.variable = value_of(merged).node.name
    return merged


def switch(value: Any, pred: Any) -> tuple[Any, Any]:
    """Return `(if_false, if_true)`. One of them is the value, and the other is dead."""
    if_false, if_true = _add(control.Switch(), value, pred)
    return if_false, if_true


def loop_cond(pred: Any) -> Any:
    """Mark the predicate that keeps a frame iterating. Each frame has one."""
    return _add(control.LoopCond(), pred)[0]


def next_iteration(value: Any, merged: Any) -> None:
    """Make `value` the next iteration's value of `merged`, a result of `merge`."""
    if not (is_traced(merged) and isinstance(value_of(merged).node.op, control.Merge)):
        raise TraceError(
            f"{user_source()}: next_iteration leads back to the result of a merge, "
            f"and got {merged!r}. Call it as next_iteration(new_value, merged)."
        )
    value_of(merged).node.inputs += (value_of(_add(control.NextIteration(), value)[0]),)


def exit(value: Any) -> Any:
    """Send a value from a frame to its parent."""
    return _add(control.Exit(), value)[0]


def _add(op: control.Primitive, *values: Any) -> list[Tracer]:
    scope, source = current_scope(), user_source()
    if scope is None or scope.parent is not None:
        raise TraceError(
            f"{source}: {op.kind} can only be wired in a traced function itself, outside the "
            "bodies of df.while_loop and df.cond. Run the function with df.run or session.run."
        )
    if isinstance(op, control.Enter):
        scope.frame_names[op.loop.name] = 1  # Later loops must not take the name.
    node = scope.add(op, [lift(value, scope, source) for value in values], source, op.kind.lower())
    return [Tracer(value, scope) for value in node.outputs]
