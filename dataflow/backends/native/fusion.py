"""Decides which results may stay formulas, to be computed inside the loops of their users."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from dataflow.backends.native.translation.symbols import Formula, MaskedElements
from dataflow.graph.nodes import Compound, Node, Value
from dataflow.ops.base import Call
from dataflow.ops.definitions import Category

_CACHED_BYTES = 1 << 20
_RECOMPUTED = 4, 96
"""How many instructions for each element it is worth to not store an array: one that would stay in
the cache, and a larger one."""


def count_readings(nodes: Sequence[Node], roots: Sequence[Value]) -> dict[Node, int]:
    """For the nodes whose results are only read, and before any write: how often that happens.

    Reading a view counts, and whatever may keep the result or write into it rules the node out.
    """
    users: dict[Node, list[tuple[Node, int]]] = defaultdict(list)
    era, writes = {}, 0
    for node in nodes:
        era[node] = writes
        writes += isinstance(node.op, Compound) or bool(getattr(node.op, "written", ()))
        for index, value in enumerate(node.inputs):
            users[value.node].append((node, index))
    kept = {value.node for value in roots}
    readings: dict[Node, int] = {}

    def by(user: Node, index: int) -> int | None:
        op = user.op
        if not isinstance(op, Call) or index in op.written:
            return None
        if op.kernel.category is Category.DESCRIPTION:
            return 0
        return readings.get(user) if index in op.viewed else 1

    for node in reversed(nodes):
        counts = [by(*use) if era[use[0]] == era[node] else None for use in users[node]]
        if node not in kept and None not in counts:
            readings[node] = sum(filter(None, counts))
    return readings


def may_stay_unstored(value: Any, readings: int | None) -> bool:
    if readings is None:
        return False
    if isinstance(value, MaskedElements):
        return readings == 1
    if not isinstance(value, Formula):
        return True
    if value.may_fail:
        return readings == 1  # Its one user computes every element, or stores it.
    is_large = value.most_elements * value.dtype.itemsize > _CACHED_BYTES
    return (readings - 1) * value.cost.high <= _RECOMPUTED[is_large]
