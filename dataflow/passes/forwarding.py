"""Replaces `history[-1]`, right after `history.append(error)`, with `error`.

A loop that tests the former then depends on no growing list, so a cycle in it can be proven.
"""

from dataflow.analysis.effects import Effects
from dataflow.graph.nodes import Compound, Graph, Node, Value
from dataflow.ops.base import Call, Slot


def forward_appends(graph: Graph, effects: Effects) -> None:
    """Change the graph in place, before its effects are ordered."""
    last_items: dict[Value, Value] = {}
    replaced: dict[Value, Value] = {}
    for node in graph.body:
        node.inputs = tuple(replaced.get(value, value) for value in node.inputs)
        if isinstance(node.op, Compound):
            for inner in node.op.graphs:
                forward_appends(inner, effects)
        if _is_call(node, "operator.getitem", -1) and node.inputs[0] in last_items:
            replaced[Value(node)] = last_items[node.inputs[0]]
        elif last_items and (written := _written(node, effects)):
            last_items = {
                items: last
                for items, last in last_items.items()
                if written.isdisjoint(effects.labels(items))
            }
        if _is_call(node, "method.append", Slot(1)) and effects.is_own_list(node.inputs[0]):
            last_items[node.inputs[0]] = node.inputs[1]
    graph.body = [node for node in graph.body if Value(node) not in replaced]
    graph.results = [replaced.get(value, value) for value in graph.results]


def _is_call(node: Node, kind: str, argument: object) -> bool:
    op = node.op
    if not (isinstance(op, Call) and op.kind == kind and not op.kernel.custom):
        return False
    return [*map(type, op.args)] == [Slot, type(argument)] and op.args[1] == argument


def _written(node: Node, effects: Effects) -> set[int]:
    graphs = node.op.graphs if isinstance(node.op, Compound) else ()
    nodes = [node, *(inner for graph in graphs for inner in graph.nodes)]
    return {label for x in nodes if isinstance(x.op, Call) for label in effects.writes(x)}
