"""Shows the analyzer the comparisons behind a Loop's condition, so that it can forecast.

ONNX computes the condition in the body, and the analyzer reads the test. So the sides of each
comparison are carried to the next test, which has the same comparisons and connectives in outline.
Those decide nothing: each passes on the body's verdict. Before the first trip a side is `None`.
"""

from collections.abc import Iterator
from typing import Any

from dataflow.frontend.importers.onnx.builder import ModelBuilder, constant_of
from dataflow.frontend.importers.onnx.registry import own_kernel
from dataflow.graph.nodes import Node, Value
from dataflow.ops.base import Call
from dataflow.ops.definitions import ResultKind
from dataflow.ops.library.table import COMPARISON_SYMBOLS, comparison_symbol

_MAX_VISITS = 32
_CONNECTIVES = ("numpy.logical_and", "numpy.logical_or", "numpy.logical_not")
_KEEPING_TRUTH = {"onnx.Cast", "onnx.Reshape", "onnx.Scalar", "onnx.Squeeze", "onnx.Unsqueeze"}


def _verdict(verdict: Any, *_: Any) -> Any:
    return verdict


# To the analyzer, each is a spelling of the comparison or the connective that it stands for.
_OUTLINES = {
    key: own_kernel(f"outline.{name}", _verdict, ResultKind.VIEW_OF_FIRST, operation=name)
    for name, key in [
        *COMPARISON_SYMBOLS.items(),
        *((kind.removeprefix("numpy."), kind) for kind in _CONNECTIVES),
    ]
}


class Comparisons:
    """The comparisons that end an imported loop, kept for its samples.

    Make it inside the step, and call `outline` inside the test.
    """

    def __init__(self, builder: ModelBuilder, condition: Value) -> None:
        self._builder = builder
        self._own = set(builder.scope.nodes)
        self._outer = {Value(node): value for value, node in builder.scope.captures.items()}
        self._visits = 0
        self.sides: list[Value] = []
        """The values of the step that the test must be given."""
        self._tree = self._explain(condition.node)

    @property
    def names(self) -> Iterator[str]:
        return (self._builder.labels.get(side, side.node.name) for side in self.sides)

    def outline(self, verdict: Value, sides: list[Value]) -> Value:
        """The predicate, given the variables that carry the condition and `sides`."""
        given = self._outer | dict(zip(self.sides, sides, strict=True))

        def add(tree: Any) -> Value:
            if tree is None:
                return verdict
            key, *operands = tree
            if key in _CONNECTIVES:
                return self._builder.call(_OUTLINES[key], *map(add, operands))
            return self._builder.call(_OUTLINES[key], verdict, *(given.get(x, x) for x in operands))

        return add(self._tree)

    def _explain(self, node: Node) -> Any:
        """`(symbol, left, right)`, `(connective, *trees)`, or `None` for anything else."""
        self._visits += 1
        if node not in self._own or not isinstance(node.op, Call) or self._visits > _MAX_VISITS:
            return None
        varying = [value for value in node.inputs if constant_of(value) is None]
        if not varying:
            return None
        if node.op.kind in _KEEPING_TRUTH:
            return self._explain(node.inputs[0].node)
        if node.op.kind in _CONNECTIVES:
            return node.op.kind, *(self._explain(value.node) for value in varying)
        if symbol := comparison_symbol(node.op.kernel):
            self.sides += [x for x in varying if x not in self._outer and x not in self.sides]
            return symbol, *node.inputs
        return None
