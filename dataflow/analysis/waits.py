"""Finds where a loop reads memory that other threads can write, and so may be waiting for them."""

from collections.abc import Iterable, Iterator

from dataflow.analysis.frame_structure import Frame, is_back_edge
from dataflow.analysis.loop_exits import Condition, gates
from dataflow.analysis.raising import deciders
from dataflow.analysis.tensor_use import meaning_of
from dataflow.graph.nodes import Node
from dataflow.graph.traversal import reachable
from dataflow.ops.base import Call, Constant, Parameter
from dataflow.ops.control import Switch
from dataflow.ops.definitions import ResultKind
from dataflow.ops.library import intrinsics, syntax
from dataflow.values.abstract_types import is_immutable

CONNECTIVES = frozenset(
    [
        *("and", "or", "xor", "invert", "logical_and", "logical_or", "logical_not"),
        *("python.not", "python.truth", "builtins.bool", "dataflow.under_cap"),
    ]
)
"""The operations that combine the clauses of a test."""


class SharedReads:
    """The values of one loop that the caller, or unknown code, can change while it runs."""

    def __init__(self, frame: Frame, condition: Condition) -> None:
        self._frame, self._condition = frame, condition
        self._inside = {node for inner in frame.walk() for node in inner.nodes}
        # A write that the caller can see is a barrier, so other writes go to private memory.
        writes = (node.writes for node in self._inside if min(node.writes, default=0) >= 0)
        private = frozenset[int]().union(*writes)
        self.enters = {
            enter
            for enter in frame.enters
            if enter.reads & frame.escaped or (not enter.reads & private and _may_be_callers(enter))
        }
        """Those that are shared, unless their values prove to be immutable."""
        self.attributes = {node for node in self._inside if _reads_outside(node)}
        """The reads of globals and of attributes."""

    def waited_for(self, shared: set[Node]) -> set[Node]:
        """The shared values that a clause reads, if it reads nothing that the loop moves."""
        moved = self._moved(shared) if shared else set()
        found: set[Node] = set()
        for clause in self._clauses() if shared else ():
            # A branch may be all that sets a status, as in `if job["done"]: state = "done"`.
            for read in self._sources([clause]), reachable([clause], self._operands_and_branches):
                found |= read & shared if read.isdisjoint(moved) else set()
        return found

    def _clauses(self) -> Iterator[Node]:
        """The tests that decide whether the loop goes on, without what combines or carries them."""

        def parts(node: Node) -> Iterable[Node]:
            if node not in self._inside:
                return ()
            if _is_clause(node):
                return deciders(node)
            inputs = node.inputs[:1] if node.only_describes else node.inputs
            return [*(value.node for value in inputs), *gates(node)]

        reached = reachable(self._condition.deciders, parts)
        return (node for node in reached if node not in self._inside or _is_clause(node))

    def _sources(self, nodes: Iterable[Node]) -> set[Node]:
        """All that these values are computed from, back to where it enters the loop."""
        return reachable(nodes, self._operands)

    def _operands(self, node: Node) -> Iterator[Node]:
        if node in self._inside:
            yield from (x.node for x in (node.inputs[:1] if _is_branch(node) else node.inputs))

    def _operands_and_branches(self, node: Node) -> Iterator[Node]:
        yield from self._operands(node)
        if node in self._inside and _is_branch(node):
            yield from {node.inputs[1].node} - {self._condition.node}

    def _moved(self, shared: set[Node]) -> set[Node]:
        """The variables that are swapped or follow from themselves, and written private memory."""
        written = frozenset[int]().union(*(node.writes for node in self._inside))
        moved = {x for x in self._frame.enters if x.reads & written} - (shared & self.enters)
        for merge in self._condition.variables:
            updates = self._sources(x.node for x in merge.inputs if is_back_edge(x.node))
            others = set(self._condition.variables) - {merge}
            if merge in self._sources(x for x in updates if _computes(x) or x in others):
                moved.add(merge)
        return moved


def _is_branch(node: Node) -> bool:
    return isinstance(node.op, Switch)


def _computes(node: Node) -> bool:
    return isinstance(node.op, Call) and node.op.kernel not in (intrinsics.IDENTITY, syntax.BOUND)


def _is_clause(node: Node) -> bool:
    return _computes(node) and not (meaning_of(node) in CONNECTIVES or node.only_describes)


def _reads_outside(node: Node) -> bool:
    return isinstance(node.op, Call) and node.op.kernel.result is ResultKind.OUTSIDE


def _is_copy(node: Node, call: Call) -> bool:
    if node.operation in ("array", "astype"):
        return len(call.args) <= 2 and "copy" not in call.kwargs
    return any(value.node.calls(intrinsics.PRIVATE_COPIES) for value in node.inputs)


def _may_be_callers(enter: Node) -> bool:
    """Whether a value may be, or be a view or an item of, one that the graph did not make."""

    def origins(node: Node) -> Iterator[Node]:
        if not isinstance(node.op, Call):
            yield from (x.node for x in (node.inputs[:1] if _is_branch(node) else node.inputs))
        elif not _is_copy(node, node.op):
            yield from (node.inputs[index].node for index in node.op.viewed)

    return any(
        isinstance(node.op, Parameter | Constant)
        or _reads_outside(node)
        or (isinstance(node.op, Call) and (node.op.kernel.custom or node.op.may_do_anything))
        for node in reachable([enter], origins)
        if not (isinstance(node.op, Constant) and is_immutable(node.op.value))
    )
