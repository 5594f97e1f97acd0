"""Orders, counts and copies of nodes. Nothing recurses along a chain, so it may be very long."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from dataflow.errors import GraphError
from dataflow.graph.nodes import Compound, Graph, Node, Value
from dataflow.ops.base import Slot, Verbatim
from dataflow.ops.control import Merge
from dataflow.ops.stopping import check_stop
from dataflow.values import nests
from dataflow.values.arrays import is_number
from dataflow.values.digest import fingerprint


def _producers(node: Node) -> Iterator[Node]:
    return (value.node for value in node.dependencies)


def topological_sort(
    roots: Iterable[Node], skip: Callable[[Node], bool] = lambda node: False
) -> list[Node]:
    """The roots and all that they depend on, each after its dependencies.

    A dependency that `skip` accepts is left out, with whatever is reached only through it.
    """
    finished: dict[Node, None] = {}
    for root in roots:
        if root in finished:
            continue
        # `path` is the chain from the root to the node being explored, in order.
        path = {root: _producers(root)}
        while path:
            check_stop()
            node = next(reversed(path))
            for producer in path[node]:
                if producer in finished or skip(producer):
                    continue
                if producer in path:
                    raise _cycle_error(list(path), producer)
                path[producer] = _producers(producer)
                break
            else:
                path.popitem()
                finished[node] = None
    return list(finished)


def _cycle_error(path: list[Node], start: Node) -> GraphError:
    cycle = [start, *reversed(path[path.index(start) :])]
    return GraphError(
        f"The graph has a cycle: {' -> '.join(node.name for node in cycle)}, starting at "
        f"{start.source}. Only NextIteration may lead back, and only to a Merge."
    )


def reachable(roots: Iterable[Node], follow: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """The roots and all that `follow` leads to from them. Cycles are allowed."""
    found = set(roots)
    pending = list(found)
    while pending:
        check_stop()
        for node in follow(pending.pop()):
            if node not in found:
                found.add(node)
                pending.append(node)
    return found


def needed(nodes: list[Node], results: Iterable[Value]) -> list[Node]:
    """Those of `nodes` that the results and the effects need, in the same order."""
    roots = [value.node for value in results] + [node for node in nodes if node.op.is_required]
    live = reachable(roots, _producers)
    return [node for node in nodes if node in live]


def use_counts(nodes: Iterable[Node], roots: Iterable[Value]) -> Counter[Value]:
    """How often each value is used. Being a root is a use, so a root is never freed."""
    counts = Counter(roots)
    counts.update(value for node in nodes for value in node.inputs)
    return counts


def copy_nodes(nodes: Iterable[Node], copies: dict[Value, Value]) -> list[Node]:
    """Copies that take their inputs through `copies`, which gains their outputs."""
    result = []
    for node in nodes:
        check_stop()
        op = node.op
        if isinstance(op, Compound):
            op = replace(op, graphs=(copy_graph(op.graphs[0]), copy_graph(op.graphs[1])))
        inputs, after = (tuple(copies.get(v, v) for v in vs) for vs in (node.inputs, node.after))
        marks = node.reads, node.writes, node.gives, node.moved_from, node.keys
        result.append(Node(op, inputs, node.name, node.source, after, *marks))
        copies.update(zip(node.outputs, result[-1].outputs, strict=True))
    return result


def copy_graph(graph: Graph) -> Graph:
    """A graph that shares its ops and its signature with this one, and none of its nodes."""
    copies: dict[Value, Value] = {}
    parameters, body = copy_nodes(graph.parameters, copies), copy_nodes(graph.body, copies)
    for node in body:
        if isinstance(node.op, Merge):  # It is hand-wired, and its back edge comes later.
            node.inputs = tuple(copies.get(value, value) for value in node.inputs)
    return Graph(parameters, body, [copies[value] for value in graph.results], graph.signature)


def literal_key(literal: Any) -> Any:
    """Equal only for literals that act alike: 1, 1.0 and True differ, as do 0.0 and -0.0."""
    kind = type(literal)
    if kind is Slot:
        return literal.index
    if kind is Verbatim:
        return literal_key(literal.value)
    if kind in (int, bool, str) or (kind is float and literal and literal == literal):
        return kind, literal
    if kind is slice:
        return kind, literal_key((literal.start, literal.stop, literal.step))
    if nests.is_nest(literal):
        return kind, *((literal_key(key), literal_key(literal[key])) for key in nests.keys(literal))
    return kind, fingerprint(literal) if is_number(literal) else id(literal)
