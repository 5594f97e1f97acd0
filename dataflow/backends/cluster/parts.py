"""Cuts a graph into parts that can run elsewhere, and a rest that calls them."""

import itertools
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from dataflow.graph.nodes import Compound, Graph, Node, Value, While
from dataflow.graph.signature import Signature
from dataflow.graph.traversal import reachable
from dataflow.ops.base import Call, Constant, Kernel, Parameter, Slot
from dataflow.ops.control import Primitive
from dataflow.ops.definitions import ResultKind
from dataflow.ops.library.table import OPERATORS


@dataclass(frozen=True, eq=False)
class GraphPart:
    """A graph that takes its parameters' values as arguments, and returns a list."""

    graph: Graph
    frame: str | None
    """Its first frame, or `None` for a whole run."""


Runner = Callable[..., Awaitable[list[Any]]]
"""Takes a part and its arguments."""


def top_frames(graph: Graph) -> list[Node]:
    """Its own loops, and its branches that hold some. Hand-wired frames are no nodes."""
    if any(isinstance(node.op, Primitive) for node in graph.body):
        return []
    return [node for node in graph.body if frame_name(node)]


def frame_name(node: Node) -> str | None:
    loops = (inner.op for inner in Graph([], [node], []).nodes if isinstance(inner.op, While))
    return next((loop.loop.name for loop in loops), None)


def are_independent(frames: list[Node]) -> bool:
    """Whether some two of these could run at once."""
    return any(
        first not in reachable([second], lambda node: (v.node for v in node.dependencies))
        for first, second in itertools.pairwise(frames)
    )


def whole(graph: Graph) -> GraphPart:
    part = _callable(graph, graph.parameters, graph.body, graph.results)
    assert part.signature is not None and graph.signature is not None
    part.signature.kinds, part.report = graph.signature.kinds, graph.report
    return GraphPart(part, None)


def call_whole(graph: Graph, part: GraphPart, run: Runner) -> Graph:
    """A graph that only calls `part`, which is the whole of this one."""
    assert graph.signature is not None
    name, source = graph.signature.name, graph.signature.source
    template = Node(Parameter(), tuple(map(Value, graph.parameters)), name, source)
    call, *items = _call(part, run, template)
    return Graph(graph.parameters, [call, *items], [*map(Value, items)], graph.signature)


def call_frames(graph: Graph, frames: Sequence[Node], run: Runner) -> Graph:
    """The same graph, with each of these nodes as a call to a part."""
    groups = _groups(graph, frames)
    absorbed = {node for group in groups.values() for node in group}
    new = {Value(node): Value(node) for node in graph.parameters}
    body: list[Node] = []
    for node in graph.body:
        if node in groups:
            part, outline = _cut(graph, groups[node])
            call, *items = _call(part, run, _rewired(outline, new))
            new |= {Value(member): Value(call) for member in groups[node]}
            new.update(zip(node.outputs, map(Value, items), strict=True))
            body += [call, *items]
        elif node not in absorbed:
            body.append(_rewired(node, new))
            new.update(zip(node.outputs, body[-1].outputs, strict=True))
    return Graph(graph.parameters, body, [new[value] for value in graph.results], graph.signature)


def _groups(graph: Graph, frames: Sequence[Node]) -> dict[Node, list[Node]]:
    """Each frame, after the ops that make its iterators: an iterator cannot travel."""
    position = {node: index for index, node in enumerate(graph.body)}
    takers: dict[Node, set[Node]] = defaultdict(set)
    waiters: dict[Node, set[Node]] = defaultdict(set)
    for node in graph.body:
        for users, values in ((takers, node.inputs), (waiters, node.after)):
            for value in values:
                users[value.node].add(node)
    returned = {value.node for value in graph.results}
    groups = {}
    for frame in frames:
        group = [frame]
        for member in group:
            for node in dict.fromkeys(value.node for value in member.inputs):
                is_private = takers[node] == {member} and node not in returned
                others = waiters[node].difference(group)
                can_wait = all(position[other] > position[frame] for other in others)
                if is_private and can_wait and _makes_iterator(node):
                    group.append(node)
        groups[frame] = sorted(group, key=position.__getitem__)
    return groups


def _makes_iterator(node: Node) -> bool:
    op = node.op
    return isinstance(op, Call) and op.kernel.result in (ResultKind.ITERATOR, ResultKind.TUPLES)


def _cut(graph: Graph, group: list[Node]) -> tuple[GraphPart, Node]:
    """A group as a part, and a node that has the part's edges from the rest of the graph."""
    frame = group[-1]
    assert isinstance(frame.op, Compound)
    taken = dict.fromkeys(v for node in group for v in node.inputs if v.node not in group)
    constants = [value.node for value in taken if isinstance(value.node.op, Constant)]
    inputs = tuple(value for value in taken if value.node not in constants)
    after = dict.fromkeys(v for node in group for v in node.after if v.node not in group)
    parameters = [Node(Parameter(), (), v.node.name, v.node.source) for v in inputs]
    new = dict(zip(inputs, map(Value, parameters), strict=True))
    body: list[Node] = []
    for node in constants + group:
        body.append(_rewired(replace(node, after=tuple(v for v in node.after if v in new)), new))
        new.update(zip(node.outputs, body[-1].outputs, strict=True))
    part = GraphPart(_callable(graph, parameters, body, body[-1].outputs), frame_name(frame))
    return part, Node(frame.op, inputs, str(part.frame), frame.source, tuple(after))


def _rewired(node: Node, new: dict[Value, Value]) -> Node:
    inputs, after = (tuple(new[value] for value in edges) for edges in (node.inputs, node.after))
    return replace(node, inputs=inputs, after=after)


def _callable(of: Graph, parameters: list[Node], body: list[Node], results: list[Value]) -> Graph:
    assert of.signature is not None
    signature = Signature(of.signature.name, of.signature.source, (), (), complete=list)
    signature.result = [*map(Slot, range(len(results)))]
    signature.in_order = of.signature.in_order
    return Graph(parameters, body, results, signature)


def _call(part: GraphPart, run: Runner, outline: Node) -> list[Node]:
    """An async op that runs the part, and then a node for each of its results."""
    kernel = Kernel("dataflow.part", partial(run, part), pure=False, is_async=True)
    call = replace(outline, op=Call(kernel, tuple(map(Slot, range(len(outline.inputs))))))
    items = (Call(OPERATORS["getitem"], (Slot(0), i)) for i in range(len(part.graph.results)))
    return [call, *(Node(item, (Value(call),), call.name, call.source) for item in items)]
