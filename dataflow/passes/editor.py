"""What a rule may ask about a graph, and how it adds to it."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from dataflow.analysis.aliases import Aliases
from dataflow.analysis.array_kinds import Kinds
from dataflow.graph.nodes import Graph, Node, Value
from dataflow.graph.traversal import copy_graph, copy_nodes
from dataflow.ops.base import Call, Constant, Kernel, Op, Slot, fill
from dataflow.ops.library import table
from dataflow.values import nests

Replacement = Value | Sequence[Value] | None
Rule = Callable[[Node, "Editor"], Replacement]
"""Gives the values that replace a node's outputs, or `None` to leave it. A rule that has changed
the node itself gives the node's own outputs."""


def only(*names: str) -> Callable[[Rule], Rule]:
    """Spare the driver from trying a rule on other ops. `sum` covers `np.sum` and `x.sum`."""

    def mark(rule: Rule) -> Rule:
        vars(rule)["ops"] = frozenset(names)
        return rule

    return mark


class Editor:
    """A graph while rules rewrite it.

    It works on a copy. New nodes go just before the node that a rule is looking at.
    """

    def __init__(self, original: Graph, fold_limit: int) -> None:
        self.fold_limit = fold_limit
        self._original = original
        self._is_in_order = original.signature is not None and original.signature.in_order
        self._origins: dict[Node, Node] = {}
        self.graph = copy_graph(original)
        self._note_origins(original, self.graph)
        self.kinds = Kinds(self.graph)
        self.node: Node
        self.added: list[Node] = []
        self.seen: dict[Any, Node] = {}
        """For rules to remember the earlier nodes of this body by."""

    def constant(self, value: Any) -> Value:
        return Value(self.add(Constant(value), (), "constant"))

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Value:
        """Add a call of a NumPy function. Its arguments may hold values of the graph."""
        inputs: list[Value] = []

        def template(item: Any) -> Any:
            if type(item) is Value:
                inputs.append(item)
                return Slot(len(inputs) - 1)
            if nests.is_nest(item):
                return nests.rebuild(item, [template(item[key]) for key in nests.keys(item)])
            return item

        is_ufunc = isinstance(function, np.ufunc)
        kernel: Kernel = (
            table.ufunc_kernel(function, "__call__")
            if is_ufunc
            else table.function_kernel(function)
        )
        errstate = self.node.op.errstate if isinstance(self.node.op, Call) else None
        call = Call(kernel, template(args), template(kwargs), errstate)
        if call.is_required:
            raise ValueError(
                f"A rule may only add calls that are known to be pure, not {kernel.name}."
            )
        return Value(self.add(call, inputs, self.node.name))

    def add(self, op: Op, inputs: Sequence[Value], name: str) -> Node:
        at = self.node
        node = Node(op, tuple(inputs), name, at.source, reads=at.reads, moved_from=at.moved_from)
        node.after = () if isinstance(op, Constant) else at.after
        self._origins[node] = self._origins[at]
        self.added.append(node)
        return node

    def arguments(self, node: Node) -> dict[str, Any]:
        """A call's arguments by name, or else by position, with the graph's values in place."""
        assert isinstance(node.op, Call)
        names = [*node.op.kernel.parameters, *map(str, range(len(node.op.kernel.parameters), 64))]
        args, kwargs = fill((node.op.args, dict(node.op.kwargs)), node.inputs)
        return dict(zip(names, args, strict=False), **kwargs)

    def is_free(self, node: Node) -> bool:
        """Whether the node is pure, and nothing writes into what it reads or what it gives."""
        if node.op.is_required or node.reads or node.after:
            return False
        if self._is_in_order and self._origins[node].gives is None:
            return False
        return not self._written or self._labels(node).isdisjoint(self._written)

    def escapes(self, node: Node) -> bool:
        """Whether the node's result may be, or share memory with, one of the graph's results."""
        return not self._labels(node).isdisjoint(self._escaping)

    def merge(self, node: Node, into: Node) -> None:
        into.keys += node.keys
        if self.escapes(node):
            self._escaping.update(self._labels(into))

    def copy_nodes(self, nodes: Sequence[Node], copies: dict[Value, Value]) -> list[Node]:
        """Copies that take their inputs through `copies`, which gains their outputs."""
        result = copy_nodes(nodes, copies)
        self._note_origins(Graph([], [*nodes], []), Graph([], result, []))
        return result

    def _note_origins(self, original: Graph, copy: Graph) -> None:
        for node, duplicate in zip(original.nodes, copy.nodes, strict=True):
            self._origins[duplicate] = self._origins.get(node, node)

    def _labels(self, node: Node) -> set[int]:
        origin = self._origins[node]
        if self._is_in_order:
            return set(origin.gives or ())
        return set(map(self._aliases.label, origin.outputs))

    @cached_property
    def _aliases(self) -> Aliases:
        return Aliases(self._original, {})

    @cached_property
    def _written(self) -> set[int]:
        if self._is_in_order:
            return {resource for node in self._original.nodes for resource in node.writes}
        calls = ((node, node.op) for node in self._original.nodes if isinstance(node.op, Call))
        targets = [node.inputs[index] for node, call in calls for index in call.written]
        return {self._aliases.label(value) for value in targets}

    @cached_property
    def _escaping(self) -> set[int]:
        results = self._original.results
        if self._is_in_order:
            return {resource for value in results for resource in value.node.gives or ()}
        return set(map(self._aliases.label, results))
