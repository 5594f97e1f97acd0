"""Finds the frame of every node in a graph of primitives, and what is wrong with its wiring."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field

from dataflow.errors import GraphError
from dataflow.graph.nodes import Graph, Node, Value
from dataflow.graph.traversal import topological_sort
from dataflow.ops.base import Call, Constant
from dataflow.ops.control import Enter, Exit, Loop, LoopCond, Merge, NextIteration
from dataflow.ops.stopping import check_stop


@dataclass(eq=False, repr=False)
class Frame:
    """The root of a graph, or one of its loops."""

    name: str = ""
    loop: Loop | None = None
    parent: "Frame | None" = None
    children: dict[object, "Frame"] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    """The nodes that fire in its iterations. Its Enters fire in the parent's."""
    enters: list[Node] = field(default_factory=list)

    @property
    def depth(self) -> int:
        # Not from the name: an imported loop's own name may hold slashes.
        return self.parent.depth + 1 if self.parent else 0

    @property
    def variables(self) -> list[Node]:
        """The Merges that carry a value from one iteration to the next."""
        return [node for node in self.nodes if is_loop_merge(node)]

    def nodes_of(self, kind: type) -> list[Node]:
        return [node for node in self.nodes if isinstance(node.op, kind)]

    def walk(self) -> Iterator["Frame"]:
        """This frame and all inside it, parents first."""
        frames = [self]
        for frame in frames:
            yield frame
            frames += frame.children.values()

    @functools.cached_property
    def escaped(self) -> frozenset[int]:
        """The resources that unknown code gets hold of, anywhere in the graph."""
        if self.parent:
            return self.parent.escaped
        nodes = (node for frame in self.walk() for node in frame.nodes)
        unknown = (x for x in nodes if isinstance(x.op, Call) and x.op.may_do_anything)
        return frozenset(resource for node in unknown for resource in node.writes if resource >= 0)

    def __str__(self) -> str:
        return f"frame {self.name}" if self.name else "the root frame"


def is_back_edge(node: Node) -> bool:
    return isinstance(node.op, NextIteration)


def is_invariant(node: Node) -> bool:
    return isinstance(node.op, Enter) and node.op.invariant


def is_loop_merge(node: Node) -> bool:
    return isinstance(node.op, Merge) and any(is_back_edge(value.node) for value in node.inputs)


def token_inputs(node: Node) -> list[Value]:
    """The dependencies that arrive as tokens. A constant is at hand in every frame."""
    return [value for value in node.dependencies if not isinstance(value.node.op, Constant)]


class Structure:
    """The tree of a lowered graph's frames, with each node's frame and any faults of wiring."""

    def __init__(self, graph: Graph) -> None:
        self.root = Frame()
        self.problems: list[str] = []
        self.order = topological_sort(graph.parameters + graph.body, skip=is_back_edge)
        self.fires_in: dict[Node, Frame] = {}
        self.sends_to: dict[Node, Frame] = {}
        for node in self.order:
            if not isinstance(node.op, Constant):
                self._place(node)
        for frame in self.root.walk():
            self._check_loop(frame)
        for value in graph.results:
            if (frame := self.sends_to.get(value.node, self.root)) is not self.root:
                self.problems.append(
                    f"The result {value.node} is inside {frame}. Pass it through exit()."
                )

    def check(self) -> None:
        if self.problems:
            raise GraphError(self.problems[0])

    def _place(self, node: Node) -> None:
        check_stop()
        inputs = [value.node for value in token_inputs(node) if not is_back_edge(value.node)]
        frame = first = self.sends_to[inputs[0]] if inputs else self.root
        for other in inputs[1:]:
            if self.sends_to[other] is not first:
                self.problems.append(
                    f"{node} would wait for ever: its input {inputs[0].name} is in {first}, "
                    f"and its input {other.name} is in {self.sends_to[other]}. Values cross "
                    "frames only through enter() and exit()."
                )
                frame = max(frame, self.sends_to[other], key=lambda frame: frame.depth)
        self.fires_in[node] = self.sends_to[node] = frame
        frame.nodes.append(node)
        op = node.op
        if isinstance(op, Enter):
            self.sends_to[node] = self._child(frame, op.loop)
            self.sends_to[node].enters.append(node)
        elif isinstance(op, Exit | LoopCond | NextIteration) and frame.parent is None:
            waits_for = inputs[0].name if inputs else "a constant"
            self.problems.append(
                f"{node} is in no loop: its input {waits_for} has not passed through enter()."
            )
        elif isinstance(op, Exit) and frame.parent is not None:
            self.sends_to[node] = frame.parent

    def _child(self, parent: Frame, loop: Loop) -> Frame:
        key = loop.name if loop.kind == "wired" else loop
        if key not in parent.children:
            name = f"{parent.name}/{loop.name}".lstrip("/")
            if loop.kind == "wired" and any(f.name == name for f in parent.children.values()):
                self.problems.append(
                    f"{loop.source}: two loops are named {name}. Rename one of them."
                )
            parent.children[key] = Frame(name, loop, parent)
        return parent.children[key]

    def _check_loop(self, frame: Frame) -> None:
        if frame.parent is None:
            return
        variables = frame.variables
        for merge in variables:
            self._check_variable(merge, frame)
        for merge in frame.nodes_of(Merge):
            source = merge.inputs[0].node
            if len(merge.inputs) == 1 and isinstance(source.op, Enter):
                self.problems.append(
                    f"{merge} would wait for ever in the second iteration of {frame}: it has the "
                    f"input {source.name} and none from a NextIteration. Add next_iteration(), or "
                    "enter the value with invariant=True and leave out the merge."
                )
        conditions = frame.nodes_of(LoopCond)
        if len(conditions) != 1 and (variables or conditions):
            found = ", ".join(map(str, conditions)) or "none"
            self.problems.append(
                f"A loop needs exactly one loop_cond(), and {frame}, entered at "
                f"{frame.enters[0].source}, has: {found}."
            )

    def _check_variable(self, merge: Node, frame: Frame) -> None:
        first, *rest = sorted((value.node for value in merge.inputs), key=is_back_edge)
        if len(rest) != 1 or not isinstance(first.op, Enter) or first.op.invariant:
            self.problems.append(
                f"{merge} carries a loop variable, so it takes one Enter that is not invariant and "
                f"one NextIteration. Its inputs are {', '.join(n.name for n in (first, *rest))}."
            )
        elif self.fires_in[rest[0]] is not frame:
            self.problems.append(
                f"{merge} in {frame} would wait for ever: its input {rest[0].name} is in "
                f"{self.fires_in[rest[0]]}. Values cross frames only through enter() and exit()."
            )
