"""A graph's diagram as Mermaid and DOT, and as the SVG that Graphviz lays out from that."""

import subprocess
import sys
from collections.abc import Iterator
from html import escape

from dataflow.errors import GraphError
from dataflow.graph.nodes import Graph
from dataflow.views.diagram import Diagram, Drawn, FrameBox

_BRACKETS = {"step": ("[", "]"), "test": ("{{", "}}")}
_SHAPES = {
    "input": 'style="filled,rounded", fillcolor="#eef1f5"',
    "variable": 'style="filled,rounded", fillcolor="#dbeafe"',
    "step": 'style=filled, fillcolor="#ffffff"',
    "test": 'style=filled, fillcolor="#fef3c7"',
    "result": 'style="filled,rounded", fillcolor="#dcfce7"',
}
_FRAMES = {
    "root": 'bgcolor="#ffffff"',
    "loop": 'style="filled,rounded"; fillcolor="#f4f8ff"; color="#5b8def"',
    "branch": 'style="filled,rounded"; fillcolor="#fffaf0"; color="#d9a441"',
}
_FONT = 'fontname=monospace, fontsize=10, fontcolor="#1e293b"'
_DEFAULTS = [
    f"graph [{_FONT}, compound=true, labeljust=l, labelloc=t, ranksep=0.22, nodesep=0.2];",
    f'node [{_FONT}, shape=box, color="#64748b", height=0.26, width=0.3, margin="0.1,0.03"];',
    'edge [color="#64748b", arrowsize=0.6];',
]
_LAY_OUT = """import sys, pygraphviz
graph = pygraphviz.AGraph(string=sys.stdin.buffer.read().decode())
sys.stdout.buffer.write(graph.draw(format="svg", prog="dot"))"""
_PATIENCE = 60
_BACK = 'dir=back, style=dashed, color="#2563eb"'


def to_mermaid(diagram: Diagram) -> str:
    def quoted(*lines: str) -> str:
        def safe(char: str) -> str:
            return char if char.isalnum() or char in " _./:" else f"#{ord(char)};"

        return '"' + "<br>".join("".join(map(safe, line)) for line in lines) + '"'

    def lines(box: FrameBox, indent: str) -> Iterator[str]:
        for shape in box.shapes:
            opening, closing = _BRACKETS.get(shape.role, ("([", "])"))
            yield f"{indent}{shape.id}{opening}{quoted(shape.label)}{closing}"
        for inner in box.boxes:
            yield f"{indent}subgraph {inner.id}[{quoted(*inner.lines)}]"
            yield f"{indent}  direction TB"
            yield from lines(inner, indent + "  ")
            yield f"{indent}end"

    arrows = (f"  {a.id} {'-.->' if is_back else '-->'} {b.id}" for a, b, is_back in diagram.arrows)
    return "\n".join(["flowchart TD", *lines(diagram.root, "  "), *arrows, ""])


def to_dot(diagram: Diagram) -> str:
    """DOT has no edges to a cluster, so each box has an unseen point at its top and its bottom."""

    def lines(box: FrameBox, indent: str) -> Iterator[str]:
        label = "".join(f"{_in_dot(line)}\\l" for line in box.lines)
        yield f'{indent}label="{label}"; {_FRAMES[box.kind]};'
        for shape in box.shapes:
            yield f'{indent}{shape.id} [label="{_in_dot(shape.label)}", {_SHAPES[shape.role]}];'
        for inner in box.boxes:
            yield f"{indent}subgraph cluster_{inner.id} {{"
            yield from lines(inner, indent + "  ")
            yield from (f"{indent}  {line}" for line in anchors(inner))
            yield f"{indent}}}"

    def anchors(box: FrameBox) -> Iterator[str]:
        inside = dict.fromkeys(box.contents)
        forward = [
            x for x in diagram.arrows if x.start in inside and x.end in inside and not x.is_back
        ]
        starts, ends = {x.start for x in forward}, {x.end for x in forward}
        yield f"{box.id}_top, {box.id}_bottom [shape=point, style=invis, height=0, width=0];"
        yield from (f"{box.id}_top -> {_top(x)} [style=invis];" for x in inside if x not in ends)
        for last in (x for x in inside if x not in starts):
            yield f"{_bottom(last)} -> {box.id}_bottom [style=invis];"

    def edge(start: Drawn, end: Drawn, is_back: bool) -> str:
        # A back arrow is laid out as one that leads down, which keeps variables at the top.
        upper, lower = (end, start) if is_back else (start, end)
        clipped = {"ltail": upper, "lhead": lower}.items()
        options = [f"{key}=cluster_{x.id}" for key, x in clipped if isinstance(x, FrameBox)]
        options += [f"minlen={1 + len(options)}"] * bool(options)
        return f"{_bottom(upper)} -> {_top(lower)} [{', '.join(options + [_BACK] * is_back)}];"

    body = [*_DEFAULTS, *lines(diagram.root, ""), *(edge(*arrow) for arrow in diagram.arrows)]
    return "\n".join(["digraph {", *(f"  {line}" for line in body), "}", ""])


def _top(drawn: Drawn) -> str:
    return f"{drawn.id}_top" if isinstance(drawn, FrameBox) else drawn.id


def _bottom(drawn: Drawn) -> str:
    return f"{drawn.id}_bottom" if isinstance(drawn, FrameBox) else drawn.id


def _in_dot(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")


def to_svg(diagram: Diagram) -> str:
    """Graphviz gets a process of its own: it may crash, can't be stopped, and prints warnings."""
    command, dot = [sys.executable, "-P", "-c", _LAY_OUT], to_dot(diagram).encode()
    try:
        done = subprocess.run(
            command, input=dot, capture_output=True, timeout=_PATIENCE, check=True
        )
    except subprocess.SubprocessError as error:
        said = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip()
        why = (
            said.rpartition("\n")[2]
            if isinstance(error, subprocess.CalledProcessError)
            else "too slow"
        )
        raise GraphError(
            f"Graphviz could not lay the graph out ({why}). `dataflow inspect` can still write it "
            "as .mmd or .dot."
        ) from error
    svg = done.stdout.decode()
    return svg[svg.index("<svg") :]


def for_notebook(graph: Graph) -> str:
    return to_svg(Diagram(graph))


def to_html(diagram: Diagram, notes: str = "") -> str:
    title = escape(diagram.root.lines[0])
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<title>{title}</title>
<body style="font: 15px/1.5 system-ui, sans-serif; margin: 2rem">
<h1>{title}</h1>
<p>Blue boxes are loops and amber ones are branches. What no path of arrows joins may run at once.
A dashed arrow leads to the next iteration.</p>
{to_svg(diagram)}<pre>{escape(notes)}</pre>
</html>
"""
