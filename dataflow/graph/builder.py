"""Builds a graph node by node. Tracing, conversion and the ONNX importer all go through it."""

from collections import Counter
from collections.abc import Sequence

from dataflow.graph.nodes import Graph, Node, Value
from dataflow.graph.signature import Signature
from dataflow.graph.traversal import needed
from dataflow.ops.base import Op, Parameter
from dataflow.ops.source import Source
from dataflow.ops.stopping import check_stop

MAX_DEPTH = 64


class GraphBuilder:
    """The nodes of one function, loop body or branch, while they are being added."""

    def __init__(self, parent: "GraphBuilder | None" = None) -> None:
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else 0
        self.node_names: Counter[str] = parent.node_names if parent else Counter()
        self.frame_names: Counter[str] = parent.frame_names if parent else Counter()
        self.parameters: list[Node] = []
        self.captures: dict[Value, Node] = {}
        """The parameter that stands for each value of the parent that it uses."""
        self.nodes: list[Node] = []

    def add(self, op: Op, inputs: Sequence[Value], source: Source, name: str = "") -> Node:
        check_stop()
        name = unique(name or op.kind.rpartition(".")[2], self.node_names)
        self.nodes.append(Node(op, tuple(inputs), name, source))
        return self.nodes[-1]

    def add_parameter(self, name: str, source: Source) -> Value:
        self.parameters.append(Node(Parameter(), (), name, source))
        return Value(self.parameters[-1])

    def encloses(self, inner: "GraphBuilder | None") -> bool:
        while inner is not None and inner is not self:
            inner = inner.parent
        return inner is self

    def capture(self, value: Value, home: "GraphBuilder") -> Value:
        """The local stand-in for a value of this body, or of one around it."""
        if home is self or self.parent is None:
            return value
        outer = self.parent.capture(value, home)
        return Value(self.captures.get(outer) or self.stand_in(outer))

    def stand_in(self, outer: Value) -> Node:
        return self.captures.setdefault(outer, _parameter_like(outer))

    def unique_frame_name(self, name: str) -> str:
        return unique(name, self.frame_names)

    def graph(self, results: list[Value], signature: Signature | None = None) -> Graph:
        """The graph of the nodes that these results and the effects need."""
        return Graph([*self.parameters], needed(self.nodes, results), results, signature)


def unique(name: str, taken: Counter[str]) -> str:
    """`name`, or else the first free one of `name_2`, `name_3` and so on."""
    taken[name] += 1
    if taken[name] == 1:
        return name
    while (numbered := f"{name}_{taken[name]}") in taken:
        taken[name] += 1
    taken[numbered] = 1
    return numbered


def close_bodies(
    builders: tuple[GraphBuilder, GraphBuilder], results: tuple[list[Value], list[Value]]
) -> tuple[tuple[Graph, Graph], list[Value]]:
    """The two bodies of a loop or a branch, and the outer values that either one needs."""
    first, second = graphs = [
        builder.graph(values) for builder, values in zip(builders, results, strict=True)
    ]
    used = {value.node for graph in graphs for value in graph.results}
    used.update(value.node for graph in graphs for node in graph.body for value in node.inputs)
    captured = {outer: None for b in builders for outer, node in b.captures.items() if node in used}
    for builder, graph in zip(builders, graphs, strict=True):
        graph.parameters += [
            builder.captures.get(outer) or _parameter_like(outer) for outer in captured
        ]
    return (first, second), list(captured)


def _parameter_like(value: Value) -> Node:
    return Node(Parameter(), (), value.node.name, value.node.source)
