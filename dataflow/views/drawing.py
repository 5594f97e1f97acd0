"""Lays a graph's diagram out as SVG, with frames as nested boxes. It needs no outside tool."""

from collections import defaultdict
from html import escape
from statistics import fmean

from dataflow.graph.nodes import Graph
from dataflow.views.diagram import Diagram, FrameBox, NodeShape

_HEIGHT, _CHAR, _GAP, _ROW_GAP, _PAD, _TITLE, _LANE = 24, 7.4, 22, 24, 14, 22, 9
_MAX_ROW = 900
_FILLS = {
    "input": "#eef1f5",
    "variable": "#dbeafe",
    "op": "#fff",
    "test": "#fef3c7",
    "result": "#dcfce7",
}
_FRAMES = {
    "root": ("#fff", "#c5ccd6"),
    "loop": ("#f4f8ff", "#5b8def"),
    "branch": ("#fffaf0", "#d9a441"),
}

Drawable = NodeShape | FrameBox


class _Layout:
    """Each box is laid out in rows, an item below all that it takes values from."""

    def __init__(self, diagram: Diagram) -> None:
        self._paths: dict[str, list[Drawable]] = {}
        self.sizes: dict[str, tuple[float, float]] = {}
        self.places: dict[str, tuple[float, float]] = {}
        self._rows: dict[str, list[list[Drawable]]] = {}
        self._index(diagram.root, [])
        self._before: dict[str, set[str]] = defaultdict(set)
        self.lanes: dict[str, list[str]] = defaultdict(list)
        """For each loop, its variables that have an arrow back to them."""
        for start, end, is_back in diagram.arrows:
            pairs = zip(self._paths[start], self._paths[end], strict=False)
            if is_back:
                self.lanes[self._paths[end][-2].id].append(end)
            elif split := next(((a, b) for a, b in pairs if a is not b), None):
                self._before[split[1].id].add(split[0].id)
        self._measure(diagram.root)
        self._place(diagram.root, 1, 1)

    def parent(self, shape: str) -> str:
        return self._paths[shape][-2].id

    def _index(self, box: FrameBox, path: list[Drawable]) -> None:
        for shape in box.shapes:
            self._paths[shape.id] = [*path, box, shape]
        for inner in box.boxes:
            self._index(inner, [*path, box])

    def _measure(self, box: FrameBox) -> None:
        for shape in box.shapes:
            self.sizes[shape.id] = max(_CHAR * len(shape.label) + 18, 34), _HEIGHT
        for inner in box.boxes:
            self._measure(inner)
        rows = self._rows[box.id] = self._arrange([*box.shapes, *box.boxes])
        width = max(*map(self._row_width, rows), _CHAR * len(box.label)) + _PAD
        height = sum(max(self.sizes[item.id][1] for item in row) + _ROW_GAP for row in rows)
        lanes = _LANE * len(self.lanes[box.id])
        self.sizes[box.id] = width + 2 * _PAD + lanes, height - _ROW_GAP + _TITLE + 2 * _PAD

    def _arrange(self, items: list[Drawable]) -> list[list[Drawable]]:
        levels = {item.id: 0 for item in items}
        for _ in items:  # As many rounds as the longest chain needs. A cycle must not go on.
            raised = {i: max((levels[b] + 1 for b in self._before[i]), default=0) for i in levels}
            if raised == levels:
                break
            levels = raised
        bottom = max(levels.values()) + 1
        levels |= {i.id: bottom for i in items if isinstance(i, NodeShape) and i.role == "result"}
        rows: list[list[Drawable]] = []
        columns: dict[str, float] = {}
        for level in sorted(set(levels.values())):
            members = [item for item in items if levels[item.id] == level]
            members.sort(
                key=lambda i: fmean([columns.get(b, 0.5) for b in self._before[i.id]] or [0.5])
            )
            rows.append([])
            for number, item in enumerate(members):
                columns[item.id] = (number + 0.5) / len(members)
                if rows[-1] and self._row_width([*rows[-1], item]) > _MAX_ROW:
                    rows.append([])
                rows[-1].append(item)
        return rows

    def _row_width(self, row: list[Drawable]) -> float:
        return sum(self.sizes[item.id][0] + _GAP for item in row) - _GAP

    def _place(self, box: FrameBox, left: float, top: float) -> None:
        self.places[box.id] = left, top
        inner_width = self.sizes[box.id][0] - _LANE * len(self.lanes[box.id])
        y = top + _TITLE + _PAD
        for row in self._rows[box.id]:
            x = left + (inner_width - self._row_width(row)) / 2
            for item in row:
                self.places[item.id] = x, y
                if isinstance(item, FrameBox):
                    self._place(item, x, y)
                x += self.sizes[item.id][0] + _GAP
            y += max(self.sizes[item.id][1] for item in row) + _ROW_GAP


def to_svg(graph: Graph) -> str:
    diagram = Diagram(graph)
    layout = _Layout(diagram)
    boxes = [diagram.root]
    frames, shapes = [], []
    for box in boxes:
        boxes += box.boxes
        (x, y), (fill, stroke) = layout.places[box.id], _FRAMES[box.kind]
        frames.append(_rect(layout, box.id, 8, fill, stroke))
        shapes.append(
            f'<text x="{x + 10:.0f}" y="{y + 17:.0f}" font-weight="bold">{escape(box.label)}</text>'
        )
        for shape in box.shapes:
            (x, y), (width, _) = layout.places[shape.id], layout.sizes[shape.id]
            shapes.append(
                _rect(
                    layout, shape.id, 3 if shape.role == "op" else 12, _FILLS[shape.role], "#64748b"
                )
            )
            middle = f'x="{x + width / 2:.0f}" y="{y + 16:.0f}" text-anchor="middle"'
            shapes.append(f"<text {middle}>{escape(shape.label)}</text>")
    arrows = [_arrow(layout, *arrow) for arrow in diagram.arrows]
    width, height = (round(size) + 2 for size in layout.sizes[diagram.root.id])
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="monospace" font-size="12" fill="#1e293b">'
        '<marker id="tip" viewBox="0 0 6 6" refX="6" refY="3" markerWidth="6" markerHeight="6" '
        'orient="auto"><path d="M0 0L6 3L0 6z" fill="#64748b"/></marker>\n'
        + "\n".join([*frames, *arrows, *shapes])
        + "</svg>\n"
    )


def _rect(layout: _Layout, item: str, radius: int, fill: str, stroke: str) -> str:
    (x, y), (width, height) = layout.places[item], layout.sizes[item]
    return (
        f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height:.0f}" rx="{radius}" '
        f'fill="{fill}" stroke="{stroke}"/>'
    )


def _arrow(layout: _Layout, start: str, end: str, is_back: bool) -> str:
    x1, x2 = (round(layout.places[i][0] + layout.sizes[i][0] / 2) for i in (start, end))
    y1, y2 = round(layout.places[start][1] + _HEIGHT), round(layout.places[end][1])
    style = 'stroke="#64748b"'
    if is_back:  # Up the right side of its loop, in a lane of its own.
        loop = layout.parent(end)
        lane = layout.lanes[loop].index(end)
        x = round(layout.places[loop][0] + layout.sizes[loop][0] - _LANE * (lane + 1))
        path = f"M{x1 + 8} {y1}v{6 + lane % 3 * 2}H{x}V{y2 - 9 - lane % 3 * 3}H{x2 + 8}V{y2}"
        style = 'stroke="#2563eb" stroke-dasharray="4 3"'
    elif y2 - y1 > 2 * _ROW_GAP and abs(x2 - x1) < 50:  # Bow out, around what lies between.
        bow = min(x1, x2) - 40 - min(y2 - y1, 240) // 12
        path = f"M{x1} {y1}C{bow} {y1 + 24} {bow} {y2 - 24} {x2 - 6} {y2}"
    else:
        path = f"M{x1} {y1}C{x1} {y1 + 16} {x2} {y2 - 16} {x2} {y2}"
    return f'<path d="{path}" fill="none" {style} marker-end="url(#tip)"/>'


def to_html(graph: Graph, notes: str = "") -> str:
    title = escape(graph.signature.name if graph.signature else "graph")
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<title>{title}</title>
<body style="font: 15px/1.5 system-ui, sans-serif; margin: 2rem">
<h1>{title}</h1>
<p>Blue boxes are loops and amber ones are branches. A dashed arrow leads to the next iteration.</p>
{to_svg(graph)}<pre>{escape(notes)}</pre>
</html>
"""
