"""Finds the runs of calls that a back end may compute as one, with no arrays in between."""

import enum
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from dataflow.graph.nodes import Node, Value
from dataflow.ops.base import Call, Constant

MAX_LENGTH = 200
"""Compiling holds the GIL, so a long run of calls is cut into functions that take milliseconds."""


class Fusibility(enum.Enum):
    """What a back end can do with a call."""

    NOTHING = enum.auto()
    INCLUDE = enum.auto()
    """It may be in a region, as a slice or a shape may, but gains nothing itself."""
    SPEED_UP = enum.auto()


RegionRule = Callable[[Node], Fusibility]


@dataclass(frozen=True, eq=False)
class FusedRegion:
    """Calls that follow each other in program order, and all lead to the last.

    Only that one is used outside, and only it may write. So running them at once delays nothing,
    and their errors keep their order.
    """

    nodes: Sequence[Node]
    derived: dict[Any, Any] = field(default_factory=dict)
    """What a back end has made of it."""


def find_regions(
    order: Sequence[Node], uses: Counter[Value], rule: RegionRule
) -> list[FusedRegion]:
    """`uses` counts the nodes and the results that take each value."""
    nodes, regions = [node for node in order if not isinstance(node.op, Constant)], []
    while nodes:
        members, inside = [nodes.pop()], Counter[Value]()
        is_store = members[0].operation == "setitem" and rule(members[0]) is Fusibility.INCLUDE
        if not (is_store or rule(members[0]) is Fusibility.SPEED_UP):
            continue
        while nodes and len(members) < MAX_LENGTH:
            inside.update(members[-1].inputs)
            op, value = nodes[-1].op, Value(nodes[-1])
            is_free = isinstance(op, Call) and not op.written and 0 < inside[value] == uses[value]
            if not is_free or rule(nodes[-1]) is Fusibility.NOTHING:
                break
            members.append(nodes.pop())
        if Fusibility.SPEED_UP in map(rule, members):
            regions.append(FusedRegion(members[::-1]))
    return regions[::-1]
