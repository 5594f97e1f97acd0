"""How frames depend on each other: the values that cross between them, and the longest path."""

import graphlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from dataflow.analysis.descriptions import value_text
from dataflow.analysis.frame_structure import is_back_edge, token_inputs
from dataflow.analysis.regions import Region, Regions, shared_depth
from dataflow.graph.nodes import Node, Value
from dataflow.ops.control import Enter, Exit, Merge, NextIteration, Switch

IterationLabel = int | str | None
Needs = dict[Region, list[Region]]


class Reference(NamedTuple):
    """A value that passes between frames or iterations.

    An iteration is `0`, `"i"`, `"i+1"`, `"all"` or `"last"`, or `None` outside any loop.
    """

    value: str
    source_frame: str
    source_iteration: IterationLabel
    target_frame: str
    target_iteration: IterationLabel
    op: str
    kind: str
    """`enter`, `exit`, `loop_carried`, `conditional` or `direct`."""


def find_references(regions: Regions) -> Iterator[Reference]:
    for node in regions.structure.order:
        op = node.op
        carried = node.inputs[:1] if isinstance(op, Switch) else node.inputs
        for target in filter(None, map(regions.of_value.get, node.outputs)):
            for value in carried:
                source = regions.of_value.get(value)
                if source is None and isinstance(op, Enter | NextIteration):
                    source = target.parent if isinstance(op, Enter) else target  # A constant.
                if source and (source is not target or isinstance(op, NextIteration)):
                    yield _reference(node, value, source, target)


def _reference(node: Node, value: Value, source: Region, target: Region) -> Reference:
    op = node.op
    leaves: IterationLabel = "i" if any(outer.kind == "loop" for outer in source.path) else None
    arrives: IterationLabel = "i" if any(outer.kind == "loop" for outer in target.path) else None
    if isinstance(op, Enter):
        kind, arrives = "enter", "all" if op.invariant else 0
    elif isinstance(op, Exit):
        kind, leaves = "exit", "last"
    elif isinstance(op, NextIteration):
        kind, arrives = "loop_carried", "i+1"
    else:
        kind = "conditional" if isinstance(op, Switch | Merge) else "direct"
    return Reference(
        value_text(value.node, 1), source.name, leaves, target.name, arrives, node.name, kind
    )


def find_needs(regions: Regions) -> Needs:
    """For each frame, the siblings whose results reach it through their parent's ops alone."""
    # A value's mask has a bit for each child of its own region that it comes from.
    bits = {
        child: 1 << i for region in regions.root.walk() for i, child in enumerate(region.children)
    }
    masks: dict[Value, int] = {}
    needs: dict[Region, int] = defaultdict(int)
    for node in regions.structure.order:
        inputs = [value for value in token_inputs(node) if not is_back_edge(value.node)]
        for output in node.outputs:
            if (target := regions.of_value.get(output)) is None:
                continue
            masks[output] = 0
            for value in inputs:
                source = regions.of_value[value]
                depth = len(source.path) if source is target else shared_depth(source, target)
                mask = masks[value] if len(source.path) == depth else bits[source.path[depth]]
                if len(target.path) == depth:
                    masks[output] |= mask
                else:
                    needs[target.path[depth]] |= mask
    return {child: _members(needs[child], child) for child in bits}


def _members(mask: int, child: Region) -> list[Region]:
    assert child.parent is not None
    members = []
    while mask:
        members.append(child.parent.children[mask.bit_length() - 1])
        mask ^= 1 << mask.bit_length() - 1
    return members[::-1]


def in_order(needs: Needs) -> tuple[list[Region], list[list[Region]]]:
    """The frames, each after those that it needs, and the cycles that had to be cut for that."""
    remaining = dict(needs)
    cycles: list[list[Region]] = []
    while True:
        try:
            return list(graphlib.TopologicalSorter(remaining).static_order()), cycles
        except graphlib.CycleError as error:
            cycles.append(cycle := error.args[1])
            remaining[cycle[1]] = [other for other in remaining[cycle[1]] if other is not cycle[0]]


class Schedule(NamedTuple):
    """The total work of some frames, the length of their critical path, and that path."""

    work: float
    """The cost of running a frame's children one after the other, with its own."""
    span: float
    """The same with all that are independent running at once."""
    path: list[Region]


def critical_path(
    root: Region,
    needs: Needs,
    order: list[Region],
    measured: Callable[[Region], float | None],
    own: Callable[[Region], float],
) -> Schedule:
    """A `measured` frame counts as one piece. Any other costs its `own` and its children."""
    position = {region: index for index, region in enumerate(order)}
    schedules: dict[Region, Schedule] = {}
    for region in reversed(list(root.walk())):
        if (seconds := measured(region)) is not None:
            schedules[region] = Schedule(seconds, seconds, [])
            continue
        ends: dict[Region | None, tuple[float, Region | None]] = {None: (0.0, None)}
        works: dict[object, float] = defaultdict(float)
        for child in sorted(region.children, key=position.__getitem__):
            before = max(
                (n for n in needs[child] if n in ends), key=lambda n: ends[n][0], default=None
            )
            ends[child] = ends[before][0] + schedules[child].span, before
            choice = child.decision[0] if child.decision else child  # Only one side runs.
            works[choice] = max(works[choice], schedules[child].work)
        last = max(ends, key=lambda child: ends[child][0])
        span, path = ends[last][0], []
        while last is not None:
            path += [*reversed(schedules[last].path), last]
            last = ends[last][1]
        schedules[region] = Schedule(
            own(region) + sum(works.values()), own(region) + span, path[::-1]
        )
    return schedules[root]
