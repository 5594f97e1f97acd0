"""Finds the calls that may sort a sparse matrix in place, as SciPy does even to read one.

It does so only to a matrix that is not *canonical*, with unsorted or duplicate indexes. That covers
most in COO form, and the product of any two.
"""

import enum
import gc
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import Any

from dataflow.graph.nodes import OUTSIDE, Cond, Graph, Node, Value, While
from dataflow.ops.base import Call
from dataflow.ops.definitions import ResultKind
from dataflow.ops.library import syntax
from dataflow.ops.stopping import check_stop
from dataflow.values.abstract_types import MAX_NESTING
from dataflow.values.arrays import is_sparse, is_sparse_type

_OF_CONTAINERS = (
    *(ResultKind.ITEM, ResultKind.HOLDER, ResultKind.COLLECTION),
    *(ResultKind.ITERATOR, ResultKind.TUPLES),
)


class Sparsity(enum.IntEnum):
    """The worst that a value may be or hold."""

    DENSE = 0
    CANONICAL = 1
    UNSORTED = 2


def sparsity_of(value: Any, depth: int = MAX_NESTING) -> Sparsity:
    if is_sparse(value):
        is_canonical = getattr(value, "has_canonical_format", True)
        return Sparsity.CANONICAL if is_canonical else Sparsity.UNSORTED
    containers = list, tuple, dict, deque
    if not (depth and issubclass(type(value), containers)):
        return Sparsity.DENSE
    items = gc.get_referents(value)  # Iterating would run a subclass's own code.
    kinds = {x for x in set(map(type, items)) if issubclass(x, containers) or is_sparse_type(x)}
    inner = (sparsity_of(item, depth - 1) for item in items if type(item) in kinds) if kinds else ()
    return max(inner, default=Sparsity.DENSE)


def sorting_calls(graph: Graph, sources: Mapping[Node, Sparsity]) -> set[Node]:
    """`sources` are the nodes that bring sparse matrices into the graph."""
    flow = _Flow(sources)
    while flow.has_grown:
        flow.has_grown = False
        flow.visit(graph)
    return flow.sorting


class _Flow:
    """Sparsity flows along edges, and through resources into the containers that are written."""

    def __init__(self, sources: Mapping[Node, Sparsity]) -> None:
        self._of: dict[Value | int, Sparsity] = defaultdict(lambda: Sparsity.DENSE)
        self._of.update((Value(node), sparsity) for node, sparsity in sources.items())
        self.sorting: set[Node] = set()
        self.has_grown = True

    def visit(self, graph: Graph) -> None:
        for node in graph.body:
            check_stop()
            op = node.op
            if isinstance(op, Call):
                self._visit_call(node, op)
            elif isinstance(op, While):
                for inner in op.graphs:
                    for values in (node.inputs, op.step.results):
                        self._flow(map(Value, inner.parameters), values)
                    self.visit(inner)
                self._flow(node.outputs, map(Value, op.step.parameters))
            elif isinstance(op, Cond):
                for inner in op.graphs:
                    self._flow(map(Value, inner.parameters), node.inputs[1:])
                    self.visit(inner)
                    self._flow(node.outputs, inner.results)

    def _flow(self, targets: Iterable[Value], sources: Iterable[Value]) -> None:
        for target, source in zip(targets, sources, strict=False):
            self._grow(target, self._of[source])

    def _grow(self, key: Value | int, sparsity: Sparsity) -> None:
        if sparsity > self._of[key]:
            self._of[key], self.has_grown = sparsity, True

    def _visit_call(self, node: Node, call: Call) -> None:
        kernel, operands = call.kernel, [self._of[value] for value in node.inputs]
        if kernel.result is ResultKind.OUTSIDE or call.runs_unknown_code:
            return  # The one is among the sources. The other, and its result's uses, are ordered.
        held = [self._of[resource] for resource in node.reads]
        worst = max(*operands, *held, Sparsity.DENSE, Sparsity.DENSE)
        only_moves = kernel.inert or kernel is syntax.ADVANCE or kernel.result in _OF_CONTAINERS
        if worst is Sparsity.UNSORTED and not (only_moves or kernel.spares_sparse or kernel.custom):
            self.sorting.add(node)
        for resource in node.writes - {OUTSIDE} if call.written else ():
            self._grow(resource, worst)
        is_by_dense = kernel.operation in ("matmul", "dot") and not (any(held) or all(operands))
        if kernel.densifies or kernel.result is ResultKind.IMMUTABLE or is_by_dense:
            return
        if worst or kernel.module == "scipy.sparse":
            self._grow(Value(node), worst if only_moves else Sparsity.UNSORTED)
