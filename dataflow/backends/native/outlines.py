"""What a program depends on in its nodes, so that it also serves their equals in another graph.

A function that is traced for each run gets new nodes every time. A program therefore holds no node
and none of their objects, and finds both by number in the outline that its state ends with.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from dataflow.backends.native.kinds import NUMBERS, Fetch
from dataflow.graph.nodes import Compound, Graph, Node, Value, While
from dataflow.ops.base import Call, Constant, Kernel, Slot, Verbatim
from dataflow.scheduler.loops.memos import Memo
from dataflow.scheduler.steps import FramePlan
from dataflow.values import nests


class NodeOutline:
    """Some nodes, their objects, and a `key` that is equal where their translation would be."""

    def __init__(self, nodes: Sequence[Node], loops: Sequence[FramePlan] = ()) -> None:
        self.nodes, self.loops = nodes, loops
        self.numbers = {node: number for number, node in enumerate(nodes)}
        self.objects: list[Any] = []
        self._places: dict[int, int] = {}
        self.key = (*map(self._node, nodes), *map(self._loop, loops))

    @classmethod
    def of_loop(cls, plan: FramePlan) -> "NodeOutline":
        loops = [plan]
        for loop in loops:
            assert loop.fusion is not None
            loops += loop.fusion.inner.values()
        assert plan.fusion is not None
        return cls(Graph([], [plan.fusion.node], []).nodes, loops)

    def literal(self, value: Any) -> Fetch:
        if (place := self._places.get(id(value))) is None:
            return lambda _: value
        return lambda state: state[-1].outline.objects[place]

    def call(self, node: Node, operands: Sequence[Fetch]) -> Fetch:
        """Makes a node's call in Python."""
        number = self.numbers[node]

        def fetch(state: Sequence[Any]) -> Any:
            function = state[-1].outline.nodes[number].op.on_inputs()
            return function(*(operand(state) for operand in operands))

        return fetch

    def _node(self, node: Node) -> Hashable:
        op, details = node.op, list[object]()
        if isinstance(op, Constant):
            details += [self._constant(op.value)]
        elif isinstance(op, Call):
            details += op.kernel.name, _identity(op.kernel), op.written, repr(op.errstate)
            details += [self._template((op.args, dict(op.kwargs))), tuple(node.source)]
        elif isinstance(op, Compound):
            details += ((len(x.parameters), len(x.body), self._wires(x.results)) for x in op.graphs)
        if isinstance(op, While):
            details += op.loop.kind, op.loop.capped, op.loop.is_plain, len(op.variables)
        return type(op).__name__, self._wires(node.inputs), *details

    def _loop(self, plan: FramePlan) -> Hashable:
        fusion = plan.fusion
        assert fusion is not None
        found, number = fusion.redundancy, self.numbers.__getitem__
        return (
            self._wires([*fusion.probed, *fusion.operands]),
            tuple((number(node), side) for node, side in fusion.counted_sides.items()),
            frozenset(map(number, found.kept)),
            frozenset((number(a), number(b)) for a, b in found.repeats.items()),
        )

    def _wires(self, values: Iterable[Value]) -> Hashable:
        return tuple((self.numbers.get(value.node), value.port) for value in values)

    def _template(self, template: Any) -> object:
        kind = type(template)
        if kind is Slot:
            return template.index
        if kind is slice:
            return kind, self._template((template.start, template.stop, template.step))
        if nests.is_nest(template):
            return kind, *((key, self._template(template[key])) for key in nests.keys(template))
        return self._constant(template.value if kind is Verbatim else template)

    def _constant(self, value: Any) -> object:
        kind = type(value)
        if kind in NUMBERS or value is None:
            return kind, repr(value) if kind is not int else value
        if kind in (tuple, slice):
            parts = value if kind is tuple else (value.start, value.stop, value.step)
            return kind, *map(self._constant, parts)
        if id(value) not in self._places:
            self._places[id(value)] = len(self.objects)
            self.objects.append(value)
        return object, self._places[id(value)]


def _identity(kernel: Kernel) -> Hashable:
    """A name tells the kernels with forms apart. Others are only called, by their number."""
    return kernel.custom, kernel.pure, kernel.result, kernel.operation


class StateEnd(NamedTuple):
    """The last item of the values that a program starts from."""

    outline: NodeOutline
    memo: Memo
