"""`finalize`: makes the graph that a front end has built safe to run in any order of firing."""

from collections.abc import Callable, Mapping
from typing import Any

from dataflow.analysis.aliases import Aliases
from dataflow.analysis.effects import Effects
from dataflow.graph.nodes import Graph, Node
from dataflow.graph.verifier import after_pass
from dataflow.passes.copies import copy_written
from dataflow.passes.ordering import order_effects

AliasInfo = Aliases | Effects
"""Which values may share memory. Converted code has containers, and so needs the second analysis.
Traced graphs have none and may be very large, so they keep to the first, which is linear."""


def analyze_aliases(graph: Graph, inputs: Mapping[Node, Any]) -> AliasInfo:
    """`inputs` are the values of the parameters in the call that the graph was made for."""
    assert graph.signature is not None
    return (Effects if graph.signature.in_order else Aliases)(graph, inputs)


def finalize(
    graph: Graph, aliases: AliasInfo, needs_copy: Callable[[Node, set[int]], bool]
) -> set[int]:
    """Order a graph's effects, and give each run copies of the inputs that it may write into.

    `needs_copy` takes a parameter or a constant, and the resources that are written. It changes
    the graph in place, and returns those resources.
    """
    written = order_effects(graph, aliases)
    after_pass("ordering effects", graph)
    copy_written(graph, lambda node: needs_copy(node, written))
    after_pass("copying arguments", graph)
    return written


def keep_aliases(graph: Graph, aliases: AliasInfo) -> None:
    """Leave with each node the resources of its results, for the optimizer."""
    for node in graph.nodes:
        node.gives = frozenset(label for value in node.outputs for label in aliases.labels(value))
