import numpy as np
import pytest
from support import count_to

import dataflow as df
from dataflow.primitives import enter, exit, loop_cond, merge, next_iteration, switch


def analyze(function, *args, **options):
    return df.analyze_frames(df.trace(function, *args), **options)


def costing(ops, name, start):
    """A loop of this many ops."""
    return df.while_loop(lambda v: v < 9, lambda v: sum([1] * (ops - 1), v), start, name=name)


def diamond(x):
    source = costing(2, "source", x)
    light, heavy = costing(3, "light", source), costing(10, "heavy", source)
    return costing(2, "sink", np.maximum(light, heavy)), costing(12, "aside", x)


def nested(x, limit):
    def body(v):
        return df.cond(v > 1, lambda: count_to(limit, "inner", v), lambda: v + 1)

    return df.while_loop(lambda v: v < limit, body, x, name="outer")


def test_the_frame_tree():
    analysis = analyze(nested, 0, 5)
    assert [(f.name, f.kind, f.parent) for f in analysis.frames.values()] == [
        ("<root>", "root", None),
        ("outer", "loop", "<root>"),
        ("outer/cond:false", "branch", "outer"),
        ("outer/cond:true", "branch", "outer"),
        ("outer/inner", "loop", "outer/cond:true"),
    ]
    assert (analysis.max_depth, analysis.frames_per_depth) == (3, {0: 1, 1: 1, 2: 2, 3: 1})
    outer = analysis.frames["outer"]
    assert (outer.ops, outer.inputs, outer.outputs) == (["lt", "gt"], ["x", "limit"], ["v"])
    assert outer.ops_to_values == 0.5
    assert not analysis.has_issues


def test_references():
    analysis = analyze(nested, 0, 5)
    assert (
        "limit",
        "<root>",
        None,
        "outer",
        "all",
        "outer/enter_1",
        "enter",
    ) in analysis.references
    assert ("v", "outer", "last", "<root>", None, "outer/exit_0", "exit") in analysis.references
    assert ("i + 1", "outer/inner", "i", "outer/inner", "i+1") in [
        r[:5] for r in analysis.references
    ]
    assert analysis.transitions == {"enter": 4, "conditional": 5, "loop_carried": 2, "exit": 2}


def test_the_critical_path_is_the_longest_and_not_the_heaviest_frame():
    analysis = analyze(diamond, 0)
    assert analysis.dependencies["sink"] == {"light", "heavy"}
    assert analysis.critical_path == ["source", "heavy", "sink"]
    assert (analysis.critical_path_length, analysis.work, analysis.speedup) == (15, 30, 2)
    assert "source -> heavy -> sink" in str(analysis)


def test_a_log_weighs_frames_by_time(tmp_path):
    seconds = {"source": 1, "light": 5, "heavy": 1, "sink": 1, "aside": 6}
    log = [{"event": "frame.exited", "frame": name, "duration": s} for name, s in seconds.items()]
    analysis = analyze(diamond, 0, log=log)
    assert (analysis.critical_path, analysis.speedup) == (["source", "light", "sink"], 2)
    df.run(diamond, 0, log=tmp_path / "log")
    assert 0 < analyze(diamond, 0, log=tmp_path / "log").critical_path_length < 20
    with pytest.raises(ValueError, match="no finished loop"):
        analyze(nested, 0, 5, log=log)


def test_what_ties_two_frames():
    analysis = analyze(diamond, 0)
    assert analysis.tie("light", "heavy") is analysis.tie("aside", "sink") is None
    assert analysis.tie("sink", "source") == ("v", "sink needs v, a result of source.")
    assert analyze(nested, 0, 5).tie("outer/cond:false", "outer/inner").value == "v > 1"

    def ordered():
        say = df.op(ordered=True)(print)
        return [df.while_loop(lambda i: i < 2, lambda i: [say(), i + 1][1], 0) for _ in range(2)]

    assert "after the writes and effects" in analyze(ordered).tie("ordered", "ordered_2").reason


def test_deep_and_isolated_frames_are_warned_of():
    def nest(depth, x):
        return df.while_loop(lambda v: v < 1, lambda v: nest(depth - 1, v), x) if depth else x + 1

    assert not analyze(lambda x: nest(5, x), 0).has_issues
    assert "nested 6 deep" in analyze(lambda x: nest(6, x), 0).warnings[0]
    alone = analyze(lambda: [df.while_loop(lambda i: i < 2, df.op(abs), 0, name="alone"), None][1])
    assert alone.isolated == ["alone"] and alone.has_issues


def wired(name, step=lambda i: i + 1):
    i = merge(enter(0, name))
    done, going = switch(i, loop_cond(i < 3))
    return exit(done), lambda value: next_iteration(going + value, i)


def test_malformed_wiring_is_analyzed_and_not_refused():
    def circular():
        (a, close_a), (b, close_b) = wired("a"), wired("b")
        close_a(enter(b, "a", invariant=True))
        close_b(enter(a, "b", invariant=True))
        return a

    def leaky(n):
        result, close = wired("a")
        close(n)
        return result

    assert [set(cycle) for cycle in analyze(circular).cycles] == [{"a", "b"}]
    assert analyze(leaky, 1).transitions["direct"] == 1 and analyze(leaky, 1).has_issues
    assert analyze(lambda n: [enter(n, "f"), n][1], 1).unbalanced == {"f": (1, 0)}
    assert analyze(lambda n: exit(n), 1).unbalanced == {"<root>": (0, 1)}
