"""Dependence analysis: whether a loop's iterations may run in any order.

They may if each array that the loop writes is only ever indexed, along one of its axes, by the
loop's own index plus one constant. An iteration then has a *slab* of that array to itself.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from dataflow.backends.native.ir.builder import split_constant
from dataflow.backends.native.ir.instructions import Instr
from dataflow.backends.native.kinds import Fetch
from dataflow.backends.native.translation.symbols import MemoryRoot, Stored, Subscript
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
    """What one loop reads and writes, the loops inside it included."""

    def __init__(self) -> None:
        self._indexes: dict[Instr | None, Fetch | None] = {}
        self._used: dict[Stored, None] = {}
        self._written: dict[Stored, None] = {}

    def note_index(self, index: Instr, fetch: Fetch | None = None) -> None:
        """This integer differs in every iteration. An outermost loop knows how to `fetch` them."""
        base, constant = split_constant(index)
        if base is not None:
            self._indexes[base] = None if constant else fetch

    def note(self, array: Stored, *, is_written: bool) -> None:
        self._used[array] = None
        if is_written:
            self._written[array] = None

    def slabs(self, inputs: Mapping[Stored, Hashable]) -> list[Slabs]:
        """Those of an outermost loop, if its iterations are independent."""
        found, keys = [], frozenset(r.key for x in self._used for r in x.roots if not r.is_buffer)
        for root in {root for x in self._written for root in x.roots if not root.is_buffer}:
            views = [x for x in self._used if root in x.roots]
            if not all(x.cut and inputs.get(x.cut.array) == root.key for x in views):
                return []
            owned = [(x, fetch) for x in self._shared_by(views) if (fetch := self._indexes[x.base])]
            if not owned:
                return []
            subscript, fetch = min(owned, key=lambda pair: pair[0].axis)
            found.append(
                Slabs(root.key, subscript.axis, subscript.offset, fetch, keys - {root.key})
            )
        return found

    def seems_independent(self, own: set[MemoryRoot]) -> bool:
        """A guess for an inner loop, which takes arrays of different names not to overlap.

        Its `own` buffers are made anew in each iteration.
        """
        views = defaultdict(list)
        for view in self._used:
            views[view.cut.array if view.cut else view].append(view)
        written = {x.cut.array if x.cut else x for x in self._written if not x.roots <= own}
        return bool(written) and all(self._shared_by(views[array]) for array in written)

    def _shared_by(self, views: Iterable[Stored]) -> list[Subscript]:
        first, *others = (view.cut.subscripts if view.cut else frozenset() for view in views)
        return [x for x in first.intersection(*others) if x.base in self._indexes]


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
