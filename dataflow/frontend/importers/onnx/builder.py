"""The graph under construction. A value is captured by whichever inner body comes to use it."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dataflow.frontend.importers.onnx.inference import Types
from dataflow.graph.builder import GraphBuilder, close_bodies
from dataflow.graph.nodes import Cond, Node, Value, While
from dataflow.ops.base import Call, Constant, Kernel, Op, Slot
from dataflow.ops.control import Loop
from dataflow.ops.library import table
from dataflow.ops.source import Source
from dataflow.values import nests

_QUIET = dict.fromkeys(("divide", "over", "under", "invalid"), "ignore")
"""In ONNX, overflow and division by zero give infinities, and no warning."""


def constant_of(value: Value | None) -> Any:
    """What a value is known to be, or else `None`."""
    return value.node.op.value if value and isinstance(value.node.op, Constant) else None


class ModelBuilder:
    """The graph that a model is being imported into."""

    def __init__(self, source: Source) -> None:
        self.scope = GraphBuilder()
        self.source = source
        self.types = Types()
        self.labels: dict[Value, str] = {}
        """The model's names for the values."""
        self._homes: dict[Node, GraphBuilder] = {}

    def parameter(self, name: str) -> Value:
        value = self.scope.add_parameter(name, self.source)
        self._homes[value.node] = self.scope
        return value

    def constant(self, value: Any, name: str = "constant") -> Value:
        """It joins a body when that body uses it."""
        return Value(Node(Constant(value), (), name, self.source))

    def call(self, kernel: Kernel, /, *args: Any, name: str = "", **kwargs: Any) -> Value:
        """Add a call. Its arguments, and tuples among them, may hold values of the graph."""
        inputs: list[Value] = []

        def template(item: Any) -> Any:
            if type(item) is Value:
                inputs.append(item)
                return Slot(len(inputs) - 1)
            return tuple(map(template, item)) if nests.is_nest(item) else item

        return Value(self._add(Call(kernel, template(args), kwargs, _QUIET), inputs, name))

    def operator(self, name: str, *operands: Any) -> Value:
        return self.call(table.OPERATORS[name], *operands)

    def is_visible(self, value: Value) -> bool:
        return value.node in self._homes and self._homes[value.node].encloses(self.scope)

    def local(self, value: Value) -> Value:
        node = value.node
        if not isinstance(node.op, Constant):
            return self.scope.capture(value, self._homes[node])
        return Value(self.scope.add(node.op, (), node.source, node.name))

    def branch(
        self, name: str, predicate: Value, sides: Sequence[Callable[[], list[Value]]]
    ) -> list[Value]:
        """Add a Cond. The false side comes first."""
        scopes, results, given = (self._inner(), self._inner()), [], []
        for scope, side in zip(scopes, sides, strict=True):
            with self._inside(scope):
                given.append(side())
                results.append(list(map(self.local, given[-1])))
        graphs, captured = close_bodies(scopes, (results[0], results[1]))
        outputs = self._add(Cond(graphs), [predicate], name, captured).outputs
        for triple in zip(outputs, *given, strict=True):
            self.types.join(*triple)
        return outputs

    @contextlib.contextmanager
    def loop_body(self) -> Iterator[GraphBuilder]:
        scope = self._inner()
        scope.frame_names = Counter()
        with self._inside(scope):
            yield scope

    def loop(
        self,
        loop: Loop,
        variables: list[str | None],
        initial: Sequence[Value],
        scopes: tuple[GraphBuilder, GraphBuilder],
        results: tuple[list[Value], list[Value]],
    ) -> list[Value]:
        """Add a While, given its test and its step, and the results that are local to each."""
        graphs, captured = close_bodies(scopes, results)
        return self._add(While(graphs, loop, variables), initial, loop.name, captured).outputs

    def _inner(self) -> GraphBuilder:
        return GraphBuilder(self.scope)

    @contextlib.contextmanager
    def _inside(self, scope: GraphBuilder) -> Iterator[None]:
        outer, source, self.scope = self.scope, self.source, scope
        try:
            yield
        finally:
            self.scope, self.source = outer, source

    def _add(
        self, op: Op, inputs: Sequence[Value], name: str, captured: Sequence[Value] = ()
    ) -> Node:
        node = self.scope.add(op, [*map(self.local, inputs), *captured], self.source, name)
        self._homes[node] = self.scope
        return node
