from collections import namedtuple

import numpy as np
import pytest
from support import check, count_to, events_of, named

import dataflow as df

Point = namedtuple("Point", "x y")
XS = np.arange(6.0).reshape(3, 2)


def test_state_is_any_nest():
    def body(s):
        point = Point(s["at"].y, s["at"].x + 1)
        return {"mode": "fast", "n": [s["n"][0] + 1, None], "at": point}

    init = {"at": Point(0.0, np.ones(2)), "n": [0, None], "mode": "fast"}
    assert check(lambda s: df.while_loop(lambda s: s["n"][0] < 3, body, s), init)["n"][0] == 3


def test_shapes_may_change():
    grow = lambda v: np.append(v, v.size)  # noqa: E731
    result = check(lambda x: df.while_loop(lambda v: v.shape[0] < 4, grow, x), np.zeros(1))
    assert result.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(("cap", "expected"), [(0, 0), (3, 3), (5, 5), (9, 5)])
def test_max_iterations(cap, expected):
    function = lambda n: df.while_loop(lambda i: i < 5, lambda i: i + 1, 0, max_iterations=n)  # noqa: E731
    assert check(function, cap) == expected


def test_degenerate_loops():
    assert check(lambda: df.while_loop(lambda s: False, lambda s: s, ())) == ()
    assert check(lambda: df.while_loop(lambda s: True, lambda s: 7, 0, max_iterations=2)) == 7
    assert check(lambda a: df.while_loop(lambda s: s, lambda s: a, True), False) is False
    swap = lambda s: (s[0] + 1, s[2], s[1])  # noqa: E731
    assert check(lambda: df.while_loop(lambda s: s[0] < 3, swap, (0, 1, 2))) == (3, 2, 1)


def test_one_op_may_give_the_whole_state_or_branch():
    both = df.op(lambda i, x: (i + 1, x * 2))
    assert check(lambda: df.while_loop(lambda s: s[0] < 3, lambda s: both(*s), (0, 1))) == (3, 8)
    assert check(lambda p: df.cond(p, lambda: both(1, 2), lambda: (0, 0)), True) == (2, 4)


@pytest.mark.parametrize("pred", [True, False])
def test_only_the_taken_branch_runs(pred):
    def function(pred, good, bad):
        first, second = (good, bad) if function.first_is_good else (bad, good)
        return df.cond(
            pred, lambda: (np.linalg.inv(first), "a"), lambda: (np.linalg.inv(second), "b")
        )

    function.first_is_good = pred
    assert check(function, pred, np.eye(2), np.zeros((2, 2)))[1] == ("a" if pred else "b")


def test_a_loop_in_an_untaken_branch_does_not_start():
    assert check(lambda n: df.cond(n > 0, lambda: count_to(np.inf), lambda: n), 0) == 0


def test_scan():
    def function(xs):
        step = lambda c, x: (c + x["a"] * x["b"], {"sum": c.sum(), "no": None})  # noqa: E731
        return df.scan(step, np.zeros(2), {"a": xs, "b": np.arange(3)})

    carry, ys = check(function, XS)
    assert (carry.tolist(), ys["sum"].tolist(), ys["no"]) == ([10, 13], [0, 0, 5], None)


@pytest.mark.parametrize("xs", [XS, range(3), [1, 2.5], np.empty(0), []])
def test_map(xs):
    assert len(check(lambda xs: df.map(lambda x: x * 2, xs), xs)) == len(xs)


def test_map_over_strings():
    assert check(lambda: df.map(df.op(len), ["a", "bcd"])).tolist() == [1, 3]


def test_deep_nesting():
    def nest(depth, x):
        if not depth:
            return x + 1
        if depth % 2:
            return df.cond(x >= 0, lambda: nest(depth - 1, x), lambda: x)
        return df.while_loop(lambda v: v < 1, lambda v: nest(depth - 1, v), x)

    assert check(lambda x: nest(64, x), 0) == 1


def test_frame_names(tmp_path):
    def cg(n):
        return df.while_loop(lambda i: i < n, lambda i: i + 1, 0)

    def function():
        outer = df.while_loop(lambda i: i < 1, lambda i: cg(1) + cg(i), 0, name="outer")
        return outer, cg(1), count_to(1, "cg_2"), df.cond(outer > 0, lambda: cg(1), lambda: 0)

    frames = {event["frame"] for event in named(events_of(tmp_path, function), "frame.entered")}
    assert frames == {"outer", "outer/cg", "outer/cg_2", "cg", "cg_2", "cg_3"}


def test_users_text_stays_out_of_generated_code():
    text = "'); raise SystemExit # 1\n{0}"
    read = df.op(lambda **named: named[text][text])

    def function():
        return df.while_loop(
            lambda i: i < 50, lambda i: read(**{text: {text: i + 1}}), 0, name=text
        )

    assert df.run(function, threads=1) == 50


def test_a_result_has_the_bodys_key_order():
    body = lambda s: {"x": s["x"] * 2, "i": s["i"] + 1}  # noqa: E731
    function = lambda: [*df.while_loop(lambda s: s["i"] < 2, body, {"i": 0, "x": 3}).values()]  # noqa: E731
    assert check(function) == [12, 2]
