"""Errors in the user's terms: their chain of calls, their expressions and their variables."""

import json
import traceback

import numpy as np
import pytest
from support import PATIENCE, events_of, named

import dataflow as df


def pick(xs, i):
    return 1 + xs[i] * 2


def add_up(xs):
    total = 0
    for i in range(100):
        total += pick(xs, i)
    return total


def guarded(xs):
    try:
        return add_up(xs)
    finally:
        pass


class Summer:
    def run(self, xs):
        return add_up(xs)


def through_a_method(xs):
    return (
        Summer()
        # Python blames the line that has the method's name.
        .run(xs)
    )


def through_a_library(xs):
    return np.linalg.solve(np.zeros((len(xs), len(xs))), xs)


def raising(xs):
    if add_up(np.resize(xs, 100)):
        raise IndexError("mine")


@df.op
def as_an_op(xs):
    return add_up(xs)


def traced(xs):
    return df.while_loop(lambda i: i < 100, lambda i: i + 1 + 0 * pick(xs, i), 0)


def calls_of(call):
    with pytest.raises((IndexError, np.linalg.LinAlgError)) as caught:
        call()
    entries = traceback.extract_tb(caught.value.__traceback__)[2:]
    return [(x.name, x.lineno, x.colno) for x in entries if "/dataflow/" not in x.filename]


@pytest.mark.parametrize(
    "inner", [add_up, guarded, through_a_method, through_a_library, raising, as_an_op]
)
def test_a_traceback_has_the_direct_calls_lines(inner, fuse):
    function, xs = df.function(lambda xs: inner(xs)), np.arange(4.0)
    ours, direct = calls_of(lambda: df.run(function, xs, fuse=fuse)), calls_of(lambda: function(xs))
    direct = [call for call in direct if call[0] not in ("call", "_attempt")]
    assert [call[:2] for call in ours] == [call[:2] for call in direct]
    assert ours[-1] == direct[-1]


def test_so_has_that_of_a_traced_function(fuse):
    xs = np.arange(4)
    assert calls_of(lambda: df.run(traced, xs, fuse=fuse)) == calls_of(lambda: traced(xs))


@df.function
def awkward(pairs, table):
    first, second = pairs[0], table["b"]
    for row in pairs:
        while row[0] > second:
            print(end="")
            print(end="")
            first = first * 1
            if table["a"]:
                return first


def test_events_and_reports_use_no_name_of_ours(tmp_path):
    args = np.ones((2, 2)), {"a": 0, "b": 0}
    watch = df.Watch(stop_on="suspected", grace=0)
    with pytest.raises(df.RunawayLoopError) as caught:
        df.run(awkward, *args, watch=watch, timeout=PATIENCE)
    events = events_of(tmp_path, awkward, np.zeros((2, 2)), args[1])
    text = str(caught.value) + json.dumps(named(events, "frame.entered"))
    assert "second" in text and 'print(end="")' in text
    for name in ("getitem", "cursor", "no variable", "print_2", "current"):
        assert name not in text
