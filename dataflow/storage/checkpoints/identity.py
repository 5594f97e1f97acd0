"""A program's identity: a digest of its numbered graph. Lines and the plan do not count."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

from dataflow.graph.nodes import Compound, Graph, Value, While
from dataflow.ops.base import Call, Op, Slot
from dataflow.passes.numbering import output_keys
from dataflow.values import nests


def graph_digest(graph: Graph) -> str:
    return hash_rows(_rows(graph, [f"argument {i}" for i in range(len(graph.parameters))]))


def hash_rows(rows: Iterator[Any]) -> str:
    hasher = hashlib.sha256()
    for row in rows:
        hasher.update(repr(row).encode(errors="replace"))
    return hasher.hexdigest()[:32]


def call_shape(op: Op) -> tuple[Any, Any]:
    """A call's `np.errstate`, and where its inputs go. Its other arguments are external state."""
    if not isinstance(op, Call):
        return [], None
    template = op.args, dict(op.kwargs)
    slots = nests.map_leaves(lambda leaf: leaf if type(leaf) is Slot else None, template)
    return sorted((op.errstate or {}).items()), slots


def _rows(graph: Graph, given: Sequence[str]) -> Iterator[Any]:
    """A body's parameter goes by the name of what it stands for, so their order does not count."""
    parameters = dict(zip(graph.parameters, given, strict=True))

    def names(values: Sequence[Value]) -> list[str]:
        return [
            parameters.get(node, "") if not node.keys else f"{node.keys[0]}.{port}"
            for node, port in values
        ]

    for node in (node for node in graph.body if node.keys):
        op, inputs = node.op, names(node.inputs)
        if not isinstance(op, Compound):
            yield op.kind, inputs, call_shape(op)
            continue
        own = len(op.variables) if isinstance(op, While) else 1
        yield op.kind, [*filter(None, inputs[:own])]
        variables = dict(output_keys(node))
        carried = [variables.get(i, "") for i in range(own)] if isinstance(op, While) else []
        for body in op.graphs:
            yield from _rows(body, carried + inputs[own:])
    yield [*filter(None, names(graph.results))]
