"""A function that is made anew for each call shares one graph, and each run uses its own."""

import gc
import weakref

import numpy as np
import pytest
from support import assert_identical

import dataflow as df
from dataflow.frontend.conversion import function


@pytest.fixture
def conversions(monkeypatch):
    made, convert = [], function.convert
    monkeypatch.setattr(function, "convert", lambda *x: made.append(convert(*x)) or made[-1])
    return made


def iterate(f, x):
    for _ in range(3):
        x = f(x)
    return x


def keep(f, x):
    return [f][0](x), f


def guarded(f, x):
    try:
        return f(x)
    except ZeroDivisionError:
        return None


def scaling(factor):
    return lambda x: factor * x


def with_default(factor):
    return lambda x, factor=factor: factor * x


def with_comprehension(factor):
    return lambda x: x + sum({factor * i for i in range(3)})


def counting(count):
    def step(x):
        nonlocal count
        count += 1
        return x + count

    return step


def calling(factor):
    inner = [np.sin, np.cos][factor % 2]
    return lambda x: inner(x) * factor


def test_closures_of_one_lambda_share_a_graph(conversions):
    converted = df.function(iterate)
    for factor in range(8):
        assert df.run(converted, scaling(np.full(2, factor)), 1.0).tolist() == [factor**3] * 2
    assert len(conversions) == 2


@pytest.mark.parametrize("caller", [iterate, guarded])
@pytest.mark.parametrize("make", [scaling, with_default, with_comprehension, counting, calling])
def test_each_run_gets_its_own_function(caller, make):
    converted = df.function(caller)
    for factor in range(1, 6):
        assert_identical(df.run(converted, make(factor), 0.5), caller(make(factor), 0.5))


def test_a_function_that_is_passed_on_is_the_callers_own():
    converted = df.function(keep)
    for factor in range(4):
        assert df.run(converted, given := scaling(factor), 2) == (2 * factor, given)


def test_a_closure_that_reaches_a_written_argument_sees_the_writes():
    @df.function
    def update(f, x):
        for _ in range(3):
            x += f(1.0)
        return x

    for _ in range(4):
        x = np.ones(2)
        assert df.run(update, scaling(x), x).tolist() == [8, 8]


def test_a_cycle_is_still_proven_and_the_state_shows_no_cell():
    @df.function
    def swing(f, x):
        while x != 0:
            x = f(x)

    for _ in range(3):
        with pytest.raises(df.RunawayLoopError) as raised:
            df.run(swing, scaling(-1), 1)
        assert raised.value.report.certainty == "proven"
        assert [*raised.value.state["swing"]] == ["x"]


def test_the_shared_graph_keeps_no_calls_data():
    converted, references = df.function(iterate), []
    for _ in range(3):
        references.append(weakref.ref(data := np.ones(2)))
        df.run(converted, scaling(data), 1.0)
    del data
    gc.collect()
    assert [reference() for reference in references[1:]] == [None, None]


def test_a_function_is_still_told_from_its_like():
    special = scaling(5.0)

    @df.function
    def apply(f, g, x):
        return f(x) + 100 * (f is special) + 1000 * (f is g)

    for f, g in [(scaling(2.0), scaling(2.0)), (scaling(3.0), scaling(3.0)), (special, special)]:
        assert df.run(apply, f, g, 1.0) == apply(f, g, 1.0)
