"""The tree of a graph's frames as a person sees it: its loops, and the sides of its branches."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from dataflow.analysis.frame_structure import (
    Frame,
    Structure,
    is_back_edge,
    is_loop_merge,
    token_inputs,
)
from dataflow.graph.nodes import Graph, Node, Value
from dataflow.ops.base import Call, Constant
from dataflow.ops.control import Enter, Exit, LoopCond, Merge, Switch
from dataflow.ops.library import intrinsics
from dataflow.ops.source import Source

ROOT = "<root>"


@dataclass(eq=False, repr=False)
class Region:
    """A loop, one side of a branch, or the whole graph, with the nodes directly inside."""

    name: str
    kind: str
    """`root`, `loop` or `branch`."""
    parent: "Region | None" = None
    source: Source | None = None
    decision: tuple[Value, int] | None = None
    """For a branch: the predicate, and the side."""
    children: list["Region"] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)

    @cached_property
    def path(self) -> tuple["Region", ...]:
        """From the root down to it."""
        return (*self.parent.path, self) if self.parent else (self,)

    def walk(self) -> Iterator["Region"]:
        pending = [self]
        while pending:
            yield (region := pending.pop())
            pending += reversed(region.children)


def shared_depth(first: Region, second: Region) -> int:
    """The number of regions that contain both."""
    return sum(a is b for a, b in zip(first.path, second.path, strict=False))


def is_users_op(node: Node) -> bool:
    """Whether a node is a kernel, and not one that lowering added to a branch."""
    return isinstance(node.op, Call) and node.op.kernel not in (
        intrinsics.TRUTH,
        intrinsics.IDENTITY,
    )


class Regions:
    """Gives every value of the lowered graph its region. Malformed wiring gets the deepest one."""

    def __init__(self, lowered: Graph) -> None:
        self.graph = lowered
        self.structure = Structure(self.graph)
        self.root = Region(ROOT, "root")
        self.of_loop: dict[Frame, Region] = {self.structure.root: self.root}
        self.of_value: dict[Value, Region] = {}
        """Constants have none, and neither has the unused side of a Switch."""
        self._branches: dict[tuple[Value, int], Region] = {}
        self._used = {value for node in self.graph.body for value in node.dependencies}
        for node in self.structure.order:
            if not isinstance(node.op, Constant):
                self._place(node)

    def _place(self, node: Node) -> None:
        homes = [self.of_value[v] for v in token_inputs(node) if not is_back_edge(v.node)]
        region = max(homes, key=lambda home: len(home.path), default=self.root)
        if isinstance(node.op, Merge) and not is_loop_merge(node):
            region = region.path[min(shared_depth(region, home) for home in homes) - 1]
        elif isinstance(node.op, Enter):
            region = self._loop(self.structure.sends_to[node], region)
        elif isinstance(node.op, Exit):
            region = self.of_loop[self.structure.fires_in[node]]
        region.nodes.append(node)
        for value in node.outputs:
            if isinstance(node.op, Exit):
                self.of_value[value] = region.parent or region
            elif not isinstance(node.op, Switch) or isinstance(node.inputs[1].node.op, LoopCond):
                self.of_value[value] = region
            elif value in self._used:
                self.of_value[value] = self._branch(node, value.port, region)

    def _loop(self, frame: Frame, parent: Region) -> Region:
        if frame not in self.of_loop:
            assert frame.loop is not None
            self.of_loop[frame] = Region(frame.name, "loop", parent, frame.loop.source)
            parent.children.append(self.of_loop[frame])
        return self.of_loop[frame]

    def _branch(self, switch: Node, side: int, parent: Region) -> Region:
        decision = switch.inputs[1], side
        if decision not in self._branches:
            opposite = self._branches.get((decision[0], 1 - side))
            # A lowered Switch is named after its branch.
            stem = opposite.name.rpartition(":")[0] if opposite else switch.name.rpartition("/")[0]
            name = f"{stem or switch.name}:{str(bool(side)).lower()}"
            self._branches[decision] = Region(name, "branch", parent, switch.source, decision)
            parent.children.append(self._branches[decision])
        return self._branches[decision]
