"""The values that a trace's own arguments would give, worked out only when a shape is needed."""

import copy
from typing import Any

import numpy as np

from dataflow.graph.nodes import Node, Value
from dataflow.graph.traversal import topological_sort, use_counts
from dataflow.ops.base import Call, Constant
from dataflow.ops.stopping import check_stop

_REMEMBERED = 16


class Examples:
    """The concrete values of a trace's nodes for its own arguments, computed on demand."""

    def __init__(self) -> None:
        self.inputs: dict[Node, Any] = {}
        """The graph's parameters, in order, and the arguments that they were traced with."""
        self.outer: dict[Node, Value] = {}
        """For a body's parameter that captures a value: that value."""
        self._recent: dict[Node, Any] = {}

    def input_behind(self, value: Value) -> Node | None:
        node = value.node
        while node in self.outer:
            node = self.outer[node].node
        return node if node in self.inputs else None

    def evaluate(self, target: Node) -> Any:
        """Run the pure calls that lead to a node, freeing each value after its last use."""
        if target in self._recent:
            return self._recent[target]
        nodes = topological_sort([target], skip=self._recent.__contains__)
        uses = use_counts(nodes, [Value(target)])
        values = dict(self._recent)
        nearest = nodes[-4:]  # The array behind a shape is where the next question will start.
        with np.errstate(all="ignore"):
            for node in nodes:
                check_stop()
                values[node] = self._apply(node, [values[value.node] for value in node.inputs])
                for value in node.inputs:
                    uses[value] -= 1
                    if not uses[value]:
                        del values[value.node]
                if node in nearest:
                    self._recent[node] = values[node]
        while len(self._recent) > _REMEMBERED:
            del self._recent[next(iter(self._recent))]
        return values[target]

    def _apply(self, node: Node, inputs: list[Any]) -> Any:
        op = node.op
        if isinstance(op, Constant):
            return op.value
        if isinstance(op, Call):
            for index in op.written:
                inputs[index] = copy.deepcopy(inputs[index])
            return op.on_inputs()(*inputs)
        return self.inputs[node] if node in self.inputs else self.evaluate(self.outer[node].node)
