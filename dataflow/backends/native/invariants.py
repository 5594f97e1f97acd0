"""Has Python compute what is the same in each iteration of a native loop, whatever ops that takes.

If such a call raises, the loop is left to the default path, which raises in its proper place.
"""

import functools
from collections.abc import Sequence
from typing import Any

from dataflow.backends.native.kinds import Fetch
from dataflow.graph.nodes import Node
from dataflow.ops.base import Call, Constant
from dataflow.scheduler.steps import Fusion


def fetches(fusion: Fusion) -> dict[Node, Fetch | None]:
    """For the calls outside any branch, with `None` for those that only others of them use."""
    found, graphs = fusion.redundancy, fusion.op.graphs
    positions = {node: index for graph in graphs for index, node in enumerate(graph.parameters)}

    def evaluate(node: Node, state: Sequence[Any]) -> Any:
        if node in positions:
            return state[positions[node]]
        if isinstance(node.op, Constant):
            return node.op.value
        assert isinstance(node.op, Call)
        if node in (memo := state[-1]):
            return memo[node]
        value = node.op.on_inputs()(*(evaluate(x.node, state) for x in node.inputs))
        return memo.setdefault(node, value) if node in found.kept else value

    nodes = [node for graph in graphs for node in graph.body]
    chosen: dict[Node, Fetch | None] = {node: None for node in nodes if node in found.parts}
    return chosen | {x: functools.partial(evaluate, x) for x in nodes if x in found.kept}
