"""Has Python compute what is the same in each iteration of a native loop, whatever ops that takes.

If such a call raises, the loop is left to the default path, which raises in its proper place.
"""

import operator
from collections.abc import Sequence
from typing import Any

from dataflow.backends.native.kinds import Fetch
from dataflow.backends.native.outlines import NodeOutline
from dataflow.graph.nodes import Node
from dataflow.ops.base import Constant
from dataflow.scheduler.steps import Fusion


def fetches(fusion: Fusion, outline: NodeOutline) -> dict[Node, Fetch | None]:
    """For the calls outside any branch, with `None` for those that only others of them use."""
    found, graphs = fusion.redundancy, fusion.op.graphs
    known: dict[Node, Fetch] = {
        node: operator.itemgetter(index)
        for graph in graphs
        for index, node in enumerate(graph.parameters)
    }
    nodes = [node for graph in graphs for node in graph.body]
    for node in nodes:
        if isinstance(node.op, Constant):
            known[node] = _constant(outline.numbers[node])
        elif node in found.invariant:
            call = outline.call(node, [known[value.node] for value in node.inputs])
            known[node] = _kept(outline.numbers[node], call) if node in found.kept else call
    chosen: dict[Node, Fetch | None] = {node: None for node in nodes if node in found.parts}
    return chosen | {node: known[node] for node in nodes if node in found.kept}


def _constant(number: int) -> Fetch:
    return lambda state: state[-1].outline.nodes[number].op.value


def _kept(number: int, call: Fetch) -> Fetch:
    def fetch(state: Sequence[Any]) -> Any:
        memo, node = state[-1].memo, state[-1].outline.nodes[number]
        return memo[node] if node in memo else memo.setdefault(node, call(state))

    return fetch
