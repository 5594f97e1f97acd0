"""Which values may share memory."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from dataflow.graph.nodes import OUTSIDE, Cond, Graph, Node, Value, While
from dataflow.ops.base import Call, Constant
from dataflow.ops.control import LoopCond, Primitive, Switch
from dataflow.ops.stopping import check_stop
from dataflow.values.arrays import is_generator, is_mutable, storage_of


class Aliases:
    """Sorts a graph's values into classes, so that two that may overlap are in the same one.

    It ignores where in the program a value lives, which keeps it linear in the graph's size.
    An error can only merge too much, which costs overlap and never a result.
    """

    def __init__(self, graph: Graph, inputs: Mapping[Node, Any]) -> None:
        self.shared = {OUTSIDE}
        self._parents: dict[Hashable, Hashable] = {}
        self._labels: dict[Hashable, int] = {}
        nodes = graph.nodes
        known = {node: node.op.value for node in nodes if isinstance(node.op, Constant)}
        known.update(inputs)
        self._immutable = {Value(node) for node, value in known.items() if not is_mutable(value)}
        for node, value in known.items():
            if is_mutable(value):
                self._join(Value(node), id(storage_of(value)))
        custom = [node for node in nodes if isinstance(node.op, Call) and node.op.kernel.custom]
        for node in nodes:
            self._join_through(node)
        generators = [Value(node) for node, value in known.items() if is_generator(value)]
        # A user's op may return its argument, but what it draws is no view of its generator.
        random = {self._find(value) for value in generators}
        views = [(node, v) for node in custom for v in node.inputs if self._find(v) not in random]
        for node, value in views:
            self._join(Value(node), value)
        self.generators = {self.label(value) for value in generators}

    def label(self, value: Value) -> int:
        """A small number that names the value's class."""
        return self._labels.setdefault(self._find(value), len(self._labels))

    def labels(self, value: Value) -> Iterable[int]:
        return [self.label(value)]

    def reads(self, node: Node) -> Iterable[int]:
        return map(self.label, node.inputs)

    def writes(self, node: Node) -> Iterable[int]:
        call = node.op
        assert isinstance(call, Call)
        targets = [node.inputs[index] for index in call.written]
        writes = {self.label(value) for value in targets if value not in self._immutable}
        if call.kernel.custom:
            writes |= {self.label(value) for value in node.inputs} & self.generators
        return writes | {OUTSIDE} if call.kernel.ordered else writes

    def _join_through(self, node: Node) -> None:
        check_stop()
        op = node.op
        if isinstance(op, Call) and not op.kernel.custom:
            for index in op.viewed:
                self._join(Value(node), node.inputs[index])
        elif isinstance(op, While):
            for graph in op.graphs:
                self._join_pairs([Value(p) for p in graph.parameters], node.inputs)
            variables = [Value(p) for p in op.step.parameters]
            self._join_pairs(variables, [Value(p) for p in op.test.parameters])
            self._join_pairs(variables, op.step.results)
            self._join_pairs(variables, node.outputs)
        elif isinstance(op, Cond):
            for graph in op.graphs:
                self._join_pairs([Value(p) for p in graph.parameters], node.inputs[1:])
                self._join_pairs(node.outputs, graph.results)
        elif isinstance(op, Primitive) and not isinstance(op, LoopCond):
            for value in node.inputs[:1] if isinstance(op, Switch) else node.inputs:
                for output in node.outputs:
                    self._join(output, value)

    def _join_pairs(self, first: Any, second: Any) -> None:
        for pair in zip(first, second, strict=False):
            self._join(*pair)

    def _join(self, first: Hashable, second: Hashable) -> None:
        if first in self._immutable or second in self._immutable:
            return
        first, second = self._find(first), self._find(second)
        if first != second:
            self._parents[first] = second

    def _find(self, item: Hashable) -> Hashable:
        root = item
        while root in self._parents:
            root = self._parents[root]
        while item != root:
            self._parents[item], item = root, self._parents[item]
        return root
