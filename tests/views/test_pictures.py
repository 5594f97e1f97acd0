import itertools
import re
import xml.etree.ElementTree as ET

import numpy as np
import pytest
from support import count_to

import dataflow as df
from dataflow.views import drawing
from dataflow.views.diagram import Diagram, FrameBox

HOSTILE = 'a"]; \\N <b>&amp;end\n'


@df.function
def cg(a, b):
    x, r = np.zeros_like(b), b.copy()
    p, rs = r.copy(), r @ r
    for _ in range(100):
        ap = a @ p
        alpha = rs / (p @ ap)
        x += alpha * p
        r -= alpha * ap
        new = r @ r
        if new < 1e-20:
            break
        p = r + scaled(
            p,  # The last direction.
            new / rs,
        )
        rs = new
    return x


def scaled(vector, factor):
    return vector * factor


def two_solves(a, b):
    return cg(a, b) @ cg(a, 2 * b)


def graph_of(fn):
    return df.trace(fn, np.eye(2), np.ones(2))


def nested_graph():
    return df.trace(
        lambda n: df.while_loop(lambda i: i < n, lambda i: count_to(i + 1), 0, name=HOSTILE), 3
    )


def name(drawn):
    return drawn.lines[0] if isinstance(drawn, FrameBox) else drawn.label


def arrows(diagram, *, back=False):
    return {(name(a), name(b)) for a, b, is_back in diagram.arrows if is_back == back}


def parts(svg, kind):
    """The text and the points of each cluster, node or edge."""
    for group in (x for x in ET.fromstring(svg).iter() if x.get("class") == kind):
        outline = next((x.get("d") or x.get("points") for x in group if x.attrib), "")
        points = np.array(re.findall(r"(-?[\d.]+),(-?[\d.]+)", outline or ""), float)
        yield [x.text for x in group if x.tag.endswith("text")], points


def test_a_loop_shows_its_variables_and_statements():
    diagram = Diagram(graph_of(cg))
    (loop,) = diagram.root.boxes
    assert loop.lines == ["cg", "for _ in range(100)"]
    assert {x.label for x in loop.shapes if x.role == "variable"} == {"x", "r", "p", "rs"}
    assert [x.label for x in loop.shapes if x.role == "test"] == ["if new < 1e-20: break"]
    assert [x.label for x in loop.shapes if x.role == "step"] == [
        "ap = a @ p",
        "alpha = rs / (p @ ap)",
        "x += alpha * p",
        "r -= alpha * ap",
        "new = r @ r",
    ]
    assert [[*map(name, box.contents)] for box in loop.boxes] == [["p = r + scaled(p, new / rs)"]]
    assert {("new = r @ r", "rs"), ("if not", "p")} < arrows(diagram, back=True)


def test_what_may_run_at_once_is_not_joined():
    diagram = Diagram(graph_of(two_solves))
    assert [box.lines[-1] for box in diagram.root.boxes] == ["may run with cg_2", "may run with cg"]
    after = {end for start, end in arrows(diagram) if start in ("cg", "cg_2")}
    assert after == {"return cg(a, b) @ cg(a, 2 * b)"}
    assert ("b", "2 * b") in arrows(diagram)
    assert not {end for start, end in arrows(diagram) if start == "x += alpha * p"}
    in_turn = Diagram(graph_of(lambda a, b: cg(a, cg(a, b))))
    assert not any("may run" in line for box in in_turn.root.boxes for line in box.lines)


def test_a_write_is_waited_for():
    @df.function
    def halve(a, b):
        while b[0] > 0.1:
            b[0] = b[0] / 2
        total = b.sum()
        return a * total

    assert any(
        end == "total = b.sum()" and "halve" in start
        for start, end in arrows(Diagram(graph_of(halve)))
    )


def test_the_copying_of_arguments_is_not_drawn():
    @df.function
    def overwrite(a, b):
        b[0] = a[0, 0]

    assert [*map(name, Diagram(graph_of(overwrite)).root.shapes)][:3] == [
        "a",
        "b",
        "b[0] = a[0, 0]",
    ]


def test_code_without_source_shows_its_ops():
    names = {"df": df}
    exec("def f(a, b): return df.while_loop(lambda x: x.max() > 1, lambda x: a @ x, b)", names)
    (loop,) = Diagram(graph_of(names["f"])).root.boxes
    assert [x.label for x in loop.shapes] == ["x", "max", "> 1", "@"]


def test_no_arrow_crosses_a_shape():
    svg = graph_of(two_solves)._repr_html_()
    shapes = [(x.min(0) + 1, x.max(0) - 1) for text, x in parts(svg, "node") if text]
    t = np.linspace(0, 1, 20)[:, None]
    weights = np.hstack([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3])
    curves = [x[k : k + 4] for _, x in parts(svg, "edge") for k in range(0, len(x) - 1, 3)]
    assert len(shapes) > 20 and len(curves) > 30
    for (low, high), curve in itertools.product(shapes, curves):
        assert not ((low < weights @ curve) & (weights @ curve < high)).all(axis=1).any()


def test_a_notebook_gets_frames_as_nested_boxes():
    (title, outer), (_, inner) = parts(nested_graph()._repr_html_(), "cluster")
    assert (outer.min(0) < inner.min(0)).all() and (inner.max(0) < outer.max(0)).all()
    assert title == [HOSTILE.replace("\n", "?")]


def test_a_large_graph_is_drawn_as_its_frames():
    svg = df.trace(lambda: [count_to(2) for _ in range(400)])._repr_html_()
    assert "2 ops" in svg and "101 more frames" in svg


def test_a_name_stays_text_in_mermaid():
    mermaid = drawing.to_mermaid(Diagram(nested_graph()))
    assert 'subgraph frame1["a#34;#93;#59; #92;N #60;b#62;#38;amp#59;end#63;"]' in mermaid


def test_a_crash_of_graphviz_is_an_error(monkeypatch):
    monkeypatch.setattr(drawing, "_LAY_OUT", "raise SystemExit('trouble in init_rank')")
    with pytest.raises(df.GraphError, match=r"trouble in init_rank.*\.mmd"):
        nested_graph()._repr_html_()


@df.function
def halve_while(x, n):
    k = 0
    while k < n and (x > 1e-3 or x < -1):
        if k % 2 and 0 < x < 5:
            x = x / 2
        k += 1
    return x


def test_a_test_with_and_or_is_drawn_once():
    (loop,) = Diagram(df.trace(halve_while, 1.0, 5)).root.boxes
    tests = [shape.label for shape in loop.shapes if shape.role == "test"]
    assert tests == ["while k < n and (x > 1e-3 or x < -1)", "if k % 2 and 0 < x < 5"]
    assert [[*map(name, (box, *box.contents))] for box in loop.boxes] == [["if so", "x = x / 2"]]


@df.function
def halve_until(x):
    while x > 1:
        if x < 3:
            break
        x = x / 2
    return x


def test_a_break_puts_no_branch_around_the_loops_test():
    diagram = Diagram(df.trace(halve_until, 9.0))
    (loop,) = diagram.root.boxes
    assert sorted(map(name, loop.contents)) == ["if not", "if x < 3: break", "while x > 1", "x"]
    assert {("x", "while x > 1"), ("while x > 1", "if x < 3: break")} <= arrows(diagram)
