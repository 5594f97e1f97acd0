import numpy as np
from support import count_to

import dataflow as df


def groups(function, *args):
    return df.find_parallelizable_frames(df.trace(function, *args))


def test_every_wave_is_found_through_transitive_dependencies():
    def function():
        a, b = count_to(1, "a"), count_to(2, "b")
        c, d = count_to(np.exp(a + b), "c"), count_to(9, "d", start=2 * a)
        return count_to(c + d, "e")

    assert groups(function) == [{"a", "b"}, {"c", "d"}]


def test_a_chain_has_no_group():
    assert groups(lambda: count_to(count_to(count_to(1)))) == []


def test_frames_inside_a_frame():
    def body(i):
        return count_to(i + 1, "a") + count_to(i, "b")

    assert groups(lambda: df.while_loop(lambda i: i < 5, body, 0, name="outer")) == [
        {"outer/a", "outer/b"}
    ]


def test_opposite_branches_never_share_a_group():
    def function(p):
        return count_to(1, "a"), df.cond(p, lambda: count_to(1, "t"), lambda: count_to(1, "f"))

    assert sorted(map(sorted, groups(function, True))) == [["a", "f"], ["a", "t"]]


def test_order_ties_frames_as_data_does():
    def pair(step):
        def body(x):
            return lambda i: [step(x), i + 1][1]

        return lambda *xs: [df.while_loop(lambda i: i < 2, body(x), 0, name="f") for x in xs]

    x, y = np.zeros(2), np.zeros(2)
    assert groups(pair(df.op(print)), x, x) == [{"f", "f_2"}]
    assert groups(pair(df.op(ordered=True)(print)), x, y) == []
    assert groups(pair(lambda v: v.fill(1)), x, y) == [{"f", "f_2"}]
    assert groups(pair(lambda v: v.fill(1)), x, x[::-1]) == []
