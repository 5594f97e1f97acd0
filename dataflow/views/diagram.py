"""What a picture of a graph shows, and its Mermaid and DOT forms.

Enter, Switch and NextIteration are not drawn: arrows pass through them. A loop's Merge is drawn
as its variable and its Exit as that variable's last value. A branch's Merge joins its sides.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from dataflow.analysis.descriptions import value_text
from dataflow.analysis.frame_structure import is_back_edge, is_loop_merge
from dataflow.analysis.regions import Region, is_users_op
from dataflow.frame_analysis import regions_of
from dataflow.graph.nodes import Graph, Node
from dataflow.ops.base import Call, Parameter, Slot, Verbatim
from dataflow.ops.control import Exit, LoopCond, Merge
from dataflow.ops.library import intrinsics
from dataflow.values.arrays import is_number

MAX_SHAPES = 300
"""A larger graph is drawn as its first frames alone, each with a count of its ops."""
_MAX_LABEL = 32
_BRACKETS = {"op": ("[", "]"), "test": ("{", "}")}


class NodeShape(NamedTuple):
    """One op in a picture."""

    id: str
    label: str
    role: str
    """`input`, `variable`, `op`, `test` or `result`."""


@dataclass(eq=False)
class FrameBox:
    """One loop or branch in a picture, with all that is drawn inside it."""

    id: str
    label: str
    kind: str
    shapes: list[NodeShape] = field(default_factory=list)
    boxes: list["FrameBox"] = field(default_factory=list)


class Arrow(NamedTuple):
    """One edge in a picture."""

    start: str
    end: str
    is_back: bool


class Diagram:
    """The boxes, shapes and arrows of a graph's picture, before any layout."""

    def __init__(self, graph: Graph) -> None:
        regions = regions_of(graph)
        self._ids: dict[Node, str] = {}
        self._count = 0
        self._decisions: list[Arrow] = []
        used = {value.node for node in regions.graph.body for value in node.inputs}
        used.update(value.node for value in regions.graph.results)
        nodes = (n for n in regions.structure.order if n in used or not isinstance(n.op, Exit))
        drawn = {node: shape for node in nodes if (shape := _shape(node))}
        self._is_outline = len(drawn) > MAX_SHAPES
        self._drawn = {} if self._is_outline else drawn
        self.root = self._box(regions.root)
        self.root.label = _label(graph.signature.name if graph.signature else "graph")
        arrows = [Arrow(a, self._ids[n], back) for n in self._drawn for a, back in self._sources(n)]
        if not self._is_outline and regions.graph.results:
            self.root.shapes.append(NodeShape("result", "result", "result"))
            results = (self._behind(value.node) for value in regions.graph.results)
            arrows += [Arrow(self._ids[node], "result", False) for node in results if node]
        self.arrows = list(dict.fromkeys(arrows + self._decisions))

    def _box(self, region: Region) -> FrameBox:
        self._count += 1
        box = FrameBox(f"frame{self._count}", _label(region.name), region.kind)
        for node in filter(self._drawn.__contains__, region.nodes):
            self._ids[node] = f"node{len(self._ids)}"
            box.shapes.append(NodeShape(self._ids[node], *self._drawn[node]))
        if region.decision and (test := self._behind(region.decision[0].node)):
            box.shapes.insert(
                0, NodeShape(f"{box.id}_side", str(bool(region.decision[1])).lower(), "test")
            )
            self._decisions.append(Arrow(self._ids[test], box.shapes[0].id, False))
        if self._is_outline or not (box.shapes or region.children):
            box.shapes.append(
                NodeShape(f"{box.id}_ops", f"{sum(map(is_users_op, region.nodes)):,} ops", "input")
            )
        for index, child in enumerate(region.children):
            if self._count >= MAX_SHAPES:
                more = f"{len(region.children) - index:,} more frames"
                box.shapes.append(NodeShape(f"{box.id}_more", more, "input"))
                break
            box.boxes.append(self._box(child))
        return box

    def _behind(self, node: Node) -> Node | None:
        while node not in self._ids and node.inputs:
            node = node.inputs[0].node
        return node if node in self._ids else None

    def _sources(self, node: Node) -> Iterator[tuple[str, bool]]:
        for value in node.inputs:
            if source := self._behind(value.node):
                yield self._ids[source], is_back_edge(value.node)


def _shape(node: Node) -> tuple[str, str] | None:
    op = node.op
    if isinstance(op, Parameter):
        return _label(node.name), "input"
    if isinstance(op, Merge):
        return (
            (_label(op.variable or "(internal)"), "variable")
            if is_loop_merge(node)
            else ("merge", "variable")
        )
    if isinstance(op, Exit):
        return _label(f"last {value_text(node.inputs[0].node, 1)}"), "result"
    if isinstance(op, LoopCond) or (isinstance(op, Call) and op.kernel is intrinsics.TRUTH):
        return ("while" if isinstance(op, LoopCond) else "if"), "test"
    if not (isinstance(op, Call) and is_users_op(node)):
        return None
    if op.kernel.operator and op.kind.startswith("operator."):
        return _label(op.kernel.operator.format(*map(_operand, op.args)).strip()), "op"
    return _label(op.kind.rpartition(".")[2]), "op"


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
    text = "".join(char if char.isprintable() else "?" for char in text)
    return text if len(text) <= _MAX_LABEL else f"…{text[-_MAX_LABEL:]}"


def to_mermaid(graph: Graph) -> str:
    def quoted(text: str) -> str:
        return (
            '"' + "".join(c if c.isalnum() or c in " _./:" else f"#{ord(c)};" for c in text) + '"'
        )

    def lines(box: FrameBox, indent: str) -> Iterator[str]:
        for shape in box.shapes:
            opening, closing = _BRACKETS.get(shape.role, ("([", "])"))
            yield f"{indent}{shape.id}{opening}{quoted(shape.label)}{closing}"
        for inner in box.boxes:
            yield f"{indent}subgraph {inner.id}[{quoted(inner.label)}]"
            yield from lines(inner, indent + "  ")
            yield f"{indent}end"

    diagram = Diagram(graph)
    arrows = (f"  {a.start} {'-.->' if a.is_back else '-->'} {a.end}" for a in diagram.arrows)
    return "\n".join(["flowchart TD", *lines(diagram.root, "  "), *arrows, ""])


def to_dot(graph: Graph) -> str:
    def quoted(text: str) -> str:
        return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") + '"'

    def lines(box: FrameBox, indent: str) -> Iterator[str]:
        yield f"{indent}label={quoted(box.label)}; labeljust=l; labelloc=t;"
        for shape in box.shapes:
            form = {"op": "box", "test": "diamond"}.get(shape.role, "ellipse")
            yield f"{indent}{shape.id} [label={quoted(shape.label)}, shape={form}];"
        for inner in box.boxes:
            yield f"{indent}subgraph cluster_{inner.id} {{"
            yield from lines(inner, indent + "  ")
            yield f"{indent}}}"

    diagram = Diagram(graph)
    back = " [style=dashed, constraint=false]"
    arrows = (f"  {a.start} -> {a.end}{back * a.is_back};" for a in diagram.arrows)
    return "\n".join(["digraph {", *lines(diagram.root, "  "), *arrows, "}", ""])
