"""`cond`: a Python `if` when called directly, a node with two bodies inside a trace."""

from collections.abc import Callable
from typing import Any

from dataflow.errors import TraceError
from dataflow.frontend.tracing.bodies import refusing_draws, trace_body
from dataflow.frontend.tracing.callsite import user_source
from dataflow.frontend.tracing.loops import expand
from dataflow.frontend.tracing.recording import is_traced, lift
from dataflow.frontend.tracing.scope import Scope, current_scope
from dataflow.frontend.tracing.tracer import Tracer, trace_data
from dataflow.graph.builder import close_bodies
from dataflow.graph.nodes import Cond, Value
from dataflow.graph.signature import same_static
from dataflow.ops.base import Slot
from dataflow.ops.source import Source
from dataflow.values import nests


def cond(
    pred: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any
) -> Any:
    """Return `if_true(*operands)` if `pred` holds, else `if_false(*operands)`.

    Both are traced, and only the taken one runs. They must return the same structure.
    """
    scope = current_scope()
    if scope is None or not is_traced(pred):
        return (if_true if pred else if_false)(*operands)
    source = user_source()
    predicate = lift(pred, scope, source)
    traced = nests.map_leaves(lambda leaf: trace_data(leaf, scope), operands)

    def run(function: Callable[..., Any]) -> Any:
        own = nests.map_leaves(lambda leaf: leaf, traced)
        before = nests.contents(own)
        result = function(*own)
        if nests.contents(own) != before:
            raise TraceError(
                f"{source}: a branch changes a list or dict among its operands, which only tracing "
                "would see. Build a new one, and return it from both branches."
            )
        return result

    with refusing_draws(source, if_true, if_false):
        true_scope, true_result = trace_body(scope, lambda _: run(if_true), scope.frame_names)
        false_scope, false_result = trace_body(scope, lambda _: run(if_false), scope.frame_names)
    joiner = _Joiner((false_scope, true_scope), source)
    template = joiner.join(false_result, true_result, "the result")
    graphs, captured = close_bodies((false_scope, true_scope), joiner.results)
    node = scope.add(Cond(graphs), [predicate, *captured], source, "cond")
    return nests.map_leaves(
        lambda leaf: Tracer(Value(node, leaf.index), scope) if type(leaf) is Slot else leaf,
        template,
    )


class _Joiner:
    """Pairs up the leaves of the two branches' results."""

    def __init__(self, scopes: tuple[Scope, Scope], source: Source) -> None:
        self._scopes, self._source = scopes, source
        self.results: tuple[list[Value], list[Value]] = [], []

    def join(self, false: Any, true: Any, path: str) -> Any:
        false, true = self._like(true, false, 0), self._like(false, true, 1)
        if nests.is_nest(true) and nests.same_outline(true, false):
            keys = nests.keys(true)
            return nests.rebuild(
                true, [self.join(false[k], true[k], f"{path}[{k!r}]") for k in keys]
            )
        if nests.is_nest(true) or nests.is_nest(false):
            one, other = nests.outline(true), nests.outline(false)
            raise TraceError(
                f"{self._source}: {path} of df.cond is {one} if true and {other} if false. "
                "Both branches must return the same structure."
            )
        if not (is_traced(true) or is_traced(false)) and same_static(true, false):
            return true
        for leaf, scope, results in zip((false, true), self._scopes, self.results, strict=True):
            results.append(lift(leaf, scope, self._source))
        return Slot(len(self.results[0]) - 1)

    def _like(self, other: Any, result: Any, side: int) -> Any:
        if not (is_traced(result) and nests.is_nest(other)):
            return result
        with self._scopes[side].activate():
            return expand(result, other)
