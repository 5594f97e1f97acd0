"""Gives a graph's nodes the keys by which a checkpoint knows them, whatever plan it runs under.

A node's key is its number in program order, such as `7`. An output of a loop or a branch is `7.0`,
and inside a loop that is its variable. What only keeps effects in order has no key, so a release
that orders them otherwise gives the same keys.
"""

from collections.abc import Iterator

from dataflow.graph.nodes import Compound, Graph, Node
from dataflow.graph.traversal import copy_graph
from dataflow.ops.base import Constant, Parameter, Token
from dataflow.ops.control import Primitive
from dataflow.passes.pruning import prune

HOISTED = "^"
"""Marks a node that the optimizer made for the loop whose key follows. It is computed again."""


def numbered(graph: Graph, *, is_pruned: bool = True) -> Graph:
    """A copy with keys. It is pruned first, so that it needs no value that the optimizer drops."""
    copy = copy_graph(graph)
    if is_pruned and not any(isinstance(node.op, Primitive) for node in graph.body):
        prune(copy)
    keyed = (node for node in copy.nodes if not _is_scaffolding(node))
    for number, node in enumerate(keyed):
        node.keys = (str(number),)
    copy.report, copy.is_numbered = graph.report, True
    return copy


def output_keys(node: Node) -> Iterator[tuple[int, str]]:
    """The ports and the keys of a loop's or a branch's outputs."""
    assert isinstance(node.op, Compound)
    for key in node.keys:
        for port, result in enumerate(node.op.graphs[1].results):
            if not (key.startswith(HOISTED) or isinstance(result.node.op, Token)):
                yield port, f"{key}.{port}"


def _is_scaffolding(node: Node) -> bool:
    is_first_token = isinstance(node.op, Constant) and node.name == "order"
    return is_first_token or isinstance(node.op, Parameter | Token)
