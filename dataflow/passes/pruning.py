"""Removes the ops, constants, loop variables and captures that nothing needs."""

from collections.abc import Iterator
from dataclasses import replace

from dataflow.graph.nodes import Compound, Cond, Graph, Node, Value, While
from dataflow.graph.traversal import reachable
from dataflow.ops.stopping import check_stop


def prune(graph: Graph, *, narrows: bool = True) -> int:
    """Prune a graph in place, from its results backwards. Returns how much was removed.

    Unless it `narrows`, loops and branches keep all their inputs and outputs.
    """
    removed = 0
    live = set(graph.results)
    kept: list[Node] = []
    renumbered: dict[Value, Value] = {}
    for node in reversed(graph.body):
        check_stop()
        outputs = node.outputs
        used = [value.port for value in outputs if value in live]
        if not used and not node.op.is_required:
            removed += 1
            continue
        if isinstance(node.op, Compound) and not narrows:
            removed += sum(prune(inner, narrows=False) for inner in node.op.graphs)
        elif isinstance(node.op, Compound):
            width = len(node.inputs) + len(outputs)
            ports, inside = _narrow(node, node.op, used)
            renumbered.update((Value(node, old), Value(node, new)) for new, old in enumerate(ports))
            removed += inside + width - len(node.inputs) - len(ports)
        live.update(node.dependencies)
        kept.append(node)
    graph.body = kept[::-1]
    if any(old != new for old, new in renumbered.items()):
        graph.results = [renumbered.get(value, value) for value in graph.results]
        for node in kept:
            node.inputs = tuple(renumbered.get(value, value) for value in node.inputs)
            node.after = tuple(renumbered.get(value, value) for value in node.after)
    return removed


def _narrow(node: Node, op: Compound, used: list[int]) -> tuple[list[int], int]:
    """Keep only the outputs and inputs that are needed. Returns those outputs' old ports."""
    ports = _needed_variables(op, used) if isinstance(op, While) else used
    for graph in op.graphs[1:] if isinstance(op, While) else op.graphs:
        graph.results = [graph.results[port] for port in ports]
    removed = sum(map(prune, op.graphs))

    taken = {v.node for g in op.graphs for n in g.body for v in n.dependencies}
    taken.update(value.node for graph in op.graphs for value in graph.results)
    count = len(op.variables) if isinstance(op, While) else 0
    pairs = list(enumerate(zip(*(graph.parameters for graph in op.graphs), strict=True)))
    slots = [
        *(ports if count else ()),
        *(i for i, pair in pairs[count:] if taken.intersection(pair)),
    ]
    for graph in op.graphs:
        graph.parameters = [graph.parameters[slot] for slot in slots]
    offset = isinstance(op, Cond)  # Its first input is the predicate.
    node.inputs = (*node.inputs[:offset], *(node.inputs[slot + offset] for slot in slots))
    if isinstance(op, While):
        node.op = replace(op, variables=[op.variables[port] for port in ports])
    return ports, removed


def _needed_variables(op: While, used: list[int]) -> list[int]:
    count = len(op.variables)
    index = {p: i for graph in op.graphs for i, p in enumerate(graph.parameters[:count])}

    def needs(node: Node) -> Iterator[Node]:
        if node in index:
            yield op.step.results[index[node]].node
        yield from (value.node for value in node.dependencies)

    roots = [op.step.parameters[port] for port in used] + [value.node for value in op.test.results]
    roots += [node for graph in op.graphs for node in graph.body if node.op.is_required]
    live = reachable(roots, needs)
    if live.isdisjoint(index):  # A frame iterates by its variables, so it keeps one.
        live = reachable([*roots, op.step.parameters[0]], needs)
    return sorted({index[node] for node in live if node in index})
