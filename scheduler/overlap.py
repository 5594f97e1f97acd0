"""Finds the work in a loop that two threads could do at once."""

from collections.abc import Callable

from dataflow.graph.nodes import Cond, Graph, Node, While
from dataflow.ops.base import Call
from dataflow.ops.definitions import Cost, ResultKind


def has_independent_loops(body: Graph) -> bool:
    """Only those that work on whole arrays count. Others just hold the GIL."""

    def is_heavy_loop(node: Node) -> bool:
        inside = node.op.step.nodes if isinstance(node.op, While) else ()
        return any(isinstance(inner.op, Call) and not inner.op.light for inner in inside)

    return _has_independent(body, is_heavy_loop)


def has_independent_calls(body: Graph) -> bool:
    return _has_independent(body, _may_be_heavy)


def _may_be_heavy(node: Node) -> bool:
    call = node.op
    if not isinstance(call, Call) or call.light or call.kernel.result is ResultKind.VIEW_OF_FIRST:
        return False
    return call.kernel.cost is Cost.COMPUTATION


def _has_independent(body: Graph, counts: Callable[[Node], bool]) -> bool:
    """Whether one of the nodes that count does not wait for the one before it."""
    latest: dict[Node, int] = {}
    """For each node, the number of the last that counts among those it waits for."""
    seen = 0
    for node in body.body:
        if isinstance(node.op, Cond) and any(_has_independent(g, counts) for g in node.op.graphs):
            return True
        latest[node] = max((latest.get(value.node, 0) for value in node.dependencies), default=0)
        if counts(node):
            if latest[node] < seen:
                return True
            latest[node] = seen = seen + 1
    return False
