"""Dependence analysis: whether a loop's iterations may run in any order.

They may if each array that the loop writes is only ever indexed, along one of its axes, by the
loop's own index plus one constant. An iteration then has a *slab* of that array to itself.
"""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from dataflow.backends.native.ir.instructions import Instr
from dataflow.backends.native.kinds import Fetch
from dataflow.backends.native.translation.symbols import MemoryRoot, Stored
from dataflow.graph.nodes import Cond, Graph, Value, While


class Slabs(NamedTuple):
    """The parts of one input that a loop's iterations own."""

    key: Hashable
    axis: int
    offset: int
    indexes: Fetch
    """Gives the loop's index in each iteration from now on, as a range."""
    others: frozenset[Hashable]
    """The keys of the loop's other arrays, which must share no memory with this one."""


class Accesses:
    """What a function reads and writes."""

    def __init__(self) -> None:
        self.indexes: dict[Instr | None, Fetch] = {}
        """The integers that differ in every iteration of its outermost loop."""
        self._used: dict[Stored, None] = {}
        self._written: set[MemoryRoot] = set()

    def note(self, array: Stored, *, is_written: bool = False) -> frozenset[MemoryRoot]:
        """Returns what the instruction that makes the access `touches`."""
        self._used[array] = None
        if is_written:
            self._written |= array.roots
        return array.roots

    def slabs(self, inputs: Mapping[Stored, Hashable]) -> list[Slabs]:
        """None, unless the iterations are independent. Each thread has buffers of its own."""
        found, keys = [], frozenset(r.key for x in self._used for r in x.roots if not r.is_buffer)
        for root in (root for root in self._written if not root.is_buffer):
            cuts = [x.cut for x in self._used if root in x.roots]
            if not all(cut and inputs.get(cut.array) == root.key for cut in cuts):
                return []
            common = frozenset.intersection(*(cut.subscripts for cut in cuts if cut))
            if not (owned := [x for x in common if x.base in self.indexes]):
                return []
            axis, base, offset = min(owned, key=lambda x: x.axis)
            found.append(Slabs(root.key, axis, offset, self.indexes[base], keys - {root.key}))
        return found


def is_temporary(op: While, position: int) -> bool:
    """Whether no iteration reads what an earlier one has left in a variable."""
    in_test, in_step = (_reached(graph, {position}) for graph in op.graphs)
    return in_test == set() and in_step is not None and in_step <= {position}


def _reached(graph: Graph, positions: set[int]) -> set[int] | None:
    """The results that some parameters may pass into untouched. `None` if a call may read them."""
    values = {Value(graph.parameters[position]) for position in positions}
    for node in graph.body:
        if not (given := {index for index, value in enumerate(node.inputs) if value in values}):
            continue
        if isinstance(node.op, Cond) and 0 not in given:
            sides = [_reached(side, {index - 1 for index in given}) for side in node.op.graphs]
            if None in sides:
                return None
            values.update(Value(node, port) for ports in sides for port in ports or ())
        elif isinstance(op := node.op, While) and all(is_temporary(op, x) for x in given):
            values.update(Value(node, port) for port in given if port < op.outputs)
        else:
            return None
    return {index for index, value in enumerate(graph.results) if value in values}
