"""What a picture of a graph shows: frames as boxes, around variables and statements or ops."""

from collections import ChainMap, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from dataflow.analysis.frame_structure import is_back_edge, is_loop_merge
from dataflow.analysis.regions import Region, is_users_op
from dataflow.frame_analysis import regions_of
from dataflow.graph.nodes import Graph, Node, Value
from dataflow.graph.traversal import reachable
from dataflow.ops.base import Call, Parameter, Slot, Verbatim
from dataflow.ops.control import Enter, Exit, LoopCond, Merge, Switch
from dataflow.ops.source import shortened
from dataflow.parallel_frames import find_parallelizable_frames
from dataflow.values.arrays import is_number
from dataflow.views.statements import Statements

MAX_SHAPES = 300
"""A larger graph is drawn as its first frames alone, each with a count of its ops."""
_PEERS_NAMED = 3


@dataclass(eq=False)
class NodeShape:
    """One value, statement or op in a picture."""

    id: str
    label: str
    role: str
    """`input`, `variable`, `step`, `test` or `result`."""


@dataclass(eq=False)
class FrameBox:
    """One loop or branch in a picture, with all that is drawn inside it."""

    id: str
    lines: list[str]
    kind: str
    shapes: list[NodeShape] = field(default_factory=list)
    boxes: list["FrameBox"] = field(default_factory=list)

    @property
    def contents(self) -> list["Drawn"]:
        return [*self.shapes, *self.boxes]


Drawn = NodeShape | FrameBox
_Sources = dict[Node, frozenset[Drawn]]


class Arrow(NamedTuple):
    """One edge in a picture. A back arrow leads to the next iteration."""

    start: Drawn
    end: Drawn
    is_back: bool = False


class Diagram:
    """The boxes, shapes and arrows of a graph's picture, before any layout.

    An arrow joins two things in one box, of which the second waits for the first, and those that
    follow from others are left out. With `ops`, there is an arrow for each value that an op takes.
    """

    def __init__(self, graph: Graph, *, ops: bool = False) -> None:
        self._regions = regions = regions_of(graph)
        frames = [*regions.root.walk()]
        self._statements = Statements(
            (region.source for region in frames if region.source),
            (node.source for node in regions.structure.order if is_users_op(node)),
        )
        self._shows_ops = ops
        self._peers = _peers(graph) if not regions.structure.problems else {}
        self._shapes: dict[Node, NodeShape] = {}
        self._read = _read_nodes(regions.graph)
        own = self._shapes_in(frames)
        self._is_outline = sum(map(len, own.values())) > MAX_SHAPES
        if self._is_outline:
            self._shapes = {}
        self._boxes: dict[Region, FrameBox] = {}
        self._paths: dict[Drawn, tuple[Drawn, ...]] = {}
        self.root = self._box(regions.root, own, ())
        self.root.lines = [_label(graph.signature.name if graph.signature else "graph")]
        self.arrows = self._connect()

    def _shapes_in(self, frames: list[Region]) -> dict[Region, list[NodeShape]]:
        """Each statement is drawn once, although `and`, `or` and `break` put branches in a test."""
        scopes: dict[Region, ChainMap[Hashable, NodeShape]] = defaultdict(ChainMap)
        for region in frames:
            shapes = scopes[region]
            for node in region.nodes:
                if found := self._describe(node):
                    key, text, role = found
                    shape = NodeShape(f"node{len(self._shapes)}", _label(text), role)
                    home = shapes.maps[-1] if role == "test" else shapes
                    self._shapes[node] = home.setdefault(key, shape)
            scopes |= {x: shapes.new_child() for x in region.children if x.kind != "loop"}
        return {region: [*scopes[region].maps[0].values()] for region in frames}

    def _describe(self, node: Node) -> tuple[Hashable, str, str] | None:
        op = node.op
        if isinstance(op, Parameter):
            return node, node.name, "input"
        if isinstance(op, Merge) and op.variable and is_loop_merge(node):
            return (node, op.variable, "variable") if node in self._read else None
        if not isinstance(op, Call) or node.only_describes:
            return None
        if not self._shows_ops and self._statements.is_known(node.source):
            if not (statement := self._statements.of(node.source)):
                return None
            return statement.key, statement.text, "test" if statement.is_loop_test else "step"
        is_plumbing = op.kind.startswith("python.") and not self._shows_ops
        return (node, _op_text(op), "step") if is_users_op(node) and not is_plumbing else None

    def _box(
        self, region: Region, own: dict[Region, list[NodeShape]], outer: tuple[Drawn, ...]
    ) -> FrameBox:
        box = FrameBox(f"frame{len(self._boxes)}", self._heading(region), region.kind)
        self._boxes[region], self._paths[box] = box, (*outer, box)
        if not self._is_outline:
            box.shapes += own[region]
        children = [x for x in region.children if any(y.kind == "loop" or own[y] for y in x.walk())]
        if self._is_outline or not (box.shapes or children):
            count = sum(map(is_users_op, region.nodes))
            box.shapes.append(NodeShape(f"{box.id}_ops", f"{count:,} ops", "input"))
        for index, child in enumerate(children):
            if len(self._boxes) >= MAX_SHAPES:
                more = f"{len(children) - index:,} more frames"
                box.shapes.append(NodeShape(f"{box.id}_more", more, "input"))
                break
            box.boxes.append(self._box(child, own, self._paths[box]))
        self._paths |= {shape: (*outer, box, shape) for shape in box.shapes}
        return box

    def _heading(self, region: Region) -> list[str]:
        if region.decision:
            return ["if so" if region.decision[1] else "if not"]
        lines = [region.name, self._statements.heading(region.source) if region.source else ""]
        if peers := self._peers.get(region.name):
            others = [
                name.rpartition("/")[2] for name in peers[:_PEERS_NAMED] if name != region.name
            ]
            more = len(peers) - 1 - len(others)
            lines.append(f"may run with {', '.join(others)}" + f" and {more:,} more" * (more > 0))
        return [*map(_label, filter(None, lines))]

    def _connect(self) -> list[Arrow]:
        order, results = self._regions.structure.order, self._regions.graph.results
        givers = self._sources(_taken)
        needs = _taken if self._shows_ops else lambda node: node.dependencies
        awaited = givers if self._shows_ops else self._sources(needs)
        arrows: list[Arrow] = []
        for node in order:
            if isinstance(node.op, Switch):
                arrows += self._decision_arrows(node, givers)
            end: Drawn | None = self._shapes.get(node)
            if isinstance(node.op, Enter) and not self._shows_ops:
                end = self._boxes.get(self._regions.of_value[Value(node)])
            for value in needs(node) if end else ():
                is_back = is_back_edge(value.node)
                starts = (givers if is_back else awaited).get(value.node, ())
                arrows += (Arrow(start, end, is_back) for start in starts if end)
        if results and not self._is_outline:
            self.root.shapes.append(result := NodeShape("result", "result", "result"))
            self._paths[result] = self.root, result
            arrows += (Arrow(start, result) for x in results for start in awaited.get(x.node, ()))
            if not self._shows_ops:  # A run is done only when its writes and effects are.
                arrows += (Arrow(x, result) for x in self.root.contents)
        drawn = {self._between_siblings(arrow) for arrow in arrows if self._is_drawable(arrow)}
        position = {thing: index for index, thing in enumerate(self._paths)}
        ordered = sorted(drawn, key=lambda x: (position[x.start], position[x.end], x.is_back))
        return ordered if self._shows_ops else _without_implied(ordered)

    def _sources(self, needs: Callable[[Node], Iterable[Value]]) -> _Sources:
        """For each node, the nearest things in the picture that its outputs come from."""
        found: _Sources = {}
        for node in self._regions.structure.order:
            drawn: Drawn | None = self._shapes.get(node)
            if isinstance(node.op, Exit):
                loop = self._regions.of_loop[self._regions.structure.fires_in[node]]
                drawn = self._boxes.get(loop)
            earlier = (found.get(x.node, ()) for x in needs(node) if not is_back_edge(x.node))
            found[node] = frozenset([drawn]) if drawn else frozenset().union(*earlier)
        return found

    def _decision_arrows(self, switch: Node, givers: _Sources) -> Iterable[Arrow]:
        predicate = switch.inputs[1].node
        for test in givers.get(predicate, ()):
            if isinstance(test, NodeShape) and test.role == "step":
                test.role = "test"
            for side in switch.outputs if not isinstance(predicate.op, LoopCond) else ():
                if (region := self._regions.of_value.get(side)) in self._boxes and region:
                    yield Arrow(test, self._boxes[region])

    def _is_drawable(self, arrow: Arrow) -> bool:
        start, end = self._paths.get(arrow.start), self._paths.get(arrow.end)
        if not start or not end or arrow.start in end or arrow.end in start:
            return False
        return not arrow.is_back or end[-2] in start

    def _between_siblings(self, arrow: Arrow) -> Arrow:
        if self._shows_ops:
            return arrow
        pairs = zip(self._paths[arrow.start], self._paths[arrow.end], strict=False)
        return Arrow(*next((a, b) for a, b in pairs if a is not b), arrow.is_back)


def _taken(node: Node) -> tuple[Value, ...]:
    """The values that a node computes with, or passes on."""
    return node.inputs[:1] if isinstance(node.op, Switch) or node.only_describes else node.inputs


def _read_nodes(graph: Graph) -> set[Node]:
    """Those whose values are used. A loop also carries names that it merely leaves behind."""
    users = [node for node in graph.body if is_users_op(node) and not node.only_describes]
    users += (value.node for value in graph.results)
    return set(reachable(users, lambda node: (value.node for value in node.inputs)))


def _peers(graph: Graph) -> dict[str, list[str]]:
    groups = map(sorted, find_parallelizable_frames(graph))
    return {name: group for group in groups for name in group}


def _without_implied(arrows: list[Arrow]) -> list[Arrow]:
    """The transitive reduction. Ops that share a statement may make a cycle, which must survive."""
    following: dict[Drawn, set[Drawn]] = defaultdict(set)
    forward = [arrow for arrow in arrows if not arrow.is_back]
    for start, end, _ in forward:
        following[start].add(end)
    for start, end, _ in forward:
        following[start].remove(end)
        seen, pending = {start}, [start]
        while pending and end not in seen:
            pending += (new := following[pending.pop()] - seen)
            seen |= new
        if end not in seen:
            following[start].add(end)
    return [arrow for arrow in arrows if arrow.is_back or arrow.end in following[arrow.start]]


def _op_text(op: Call) -> str:
    if op.kernel.operator and op.kind.startswith("operator."):
        return op.kernel.operator.format(*map(_operand, op.args)).strip()
    return op.kind.rpartition(".")[2]


def _operand(argument: object) -> str:
    literal = argument.value if isinstance(argument, Verbatim) else argument
    if type(literal) is float or (type(literal) is int and abs(literal) < 10**15):
        return f"{literal:g}"
    return (
        ""
        if type(literal) is Slot
        else str(literal)
        if is_number(literal) and type(literal) is not int
        else "…"
    )


def _label(text: str) -> str:
    return shortened("".join(char if char.isprintable() else "?" for char in text))
