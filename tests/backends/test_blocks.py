"""By default, large elementwise expressions are computed in blocks, with the whole calls' bits."""

import decimal
import threading
import warnings

import numpy as np
import pytest
from support import PATIENCE, UpAfter, assert_identical, copied

import dataflow as df
from dataflow.backends.blocks import deferred, spans
from dataflow.scheduler.threads import sharing
from dataflow.scheduler.threads.pool import Pool
from dataflow.scheduler.tuning import Tuning
from dataflow.values import arrays


@pytest.fixture(autouse=True)
def shared(monkeypatch):
    """Small arrays count as large. It lists how many blocks each expression had."""
    counts, share = [], deferred.share
    monkeypatch.setattr(deferred, "LARGE", 1000)
    monkeypatch.setattr(spans, "SMALL", 1000)
    monkeypatch.setattr(spans, "_UFUNCS", {})  # They have tests of their own.
    monkeypatch.setattr(deferred, "BLOCK", 200)
    monkeypatch.setattr(deferred, "share", lambda *x: counts.append(len(x[2])) or share(*x))
    return counts


def waves(a, b):
    return np.sin(a - b) ** 2 + np.cos(a) * np.exp(b / 3)


def stencil(a, b):
    inner = 4.0 * a[1:-1] - (a[2:] + a[:-2])
    return np.where(inner[1:] * b[3:] > 0, 0, inner[1:] - inner[:-1])


def scaled(a, b):
    return (a - b[:1]) / 7 + np.maximum(a, 0.0) * np.clip(b, -1, 2) * b[..., -1:]


@pytest.mark.parametrize("fn", [waves, stencil, scaled])
@pytest.mark.parametrize("shape", [(5003,), (301, 7), (40, 3, 64), (9, 1024)])
@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "c16"])
def test_the_bits_are_those_of_the_whole_calls(fn, shape, dtype, shared):
    args = [*(np.random.default_rng(0).normal(size=(2, *shape)) * 5).astype(dtype)]
    assert_identical(df.run(df.function(fn), *args), fn(*args))
    assert max(shared) > 1


def test_a_result_keeps_numpys_order_of_axes():
    a = np.random.default_rng(0).normal(size=(50, 60))
    for args in ((a.T, a.T), (a.T, a.T.copy()), (a[::-1], a)):
        result, expected = df.run(df.function(waves), *args), waves(*args)
        assert_identical(result, expected)
        assert result.strides == expected.strides


def test_objects_are_computed_in_the_callers_context():
    thirds = np.full(2000, decimal.Decimal(1))
    with decimal.localcontext(prec=3):
        assert df.run(lambda a: a / 3 + a, thirds)[0] == decimal.Decimal("1.33")


@df.function
def two_faults(a, b):
    return np.log(a) + 1 / b


def test_warnings_and_errors_are_those_of_the_whole_calls():
    a, b = np.ones((2, 5000))
    a[-1], b[0] = -1, 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        df.run(two_faults, a, b)
    assert [str(x.message).split()[-1] for x in caught] == ["log", "divide"]
    with np.errstate(all="raise"), pytest.raises(FloatingPointError, match="log") as raised:
        df.run(two_faults, a, b)
    assert "`np.log(a)`" in raised.value.__notes__[0]


@df.function
def relax(a, b):
    for _ in range(40):
        b[1:-1] = 0.5 * (a[:-2] + a[2:])
        a[1:-1] += np.tanh(b[1:-1] - a[1:-1])
    return a


def test_a_loop_of_slow_calls_uses_blocks(shared):
    tuning = Tuning(short_call=0, pause_flag=lambda: UpAfter(2))
    args = [*np.random.default_rng(0).random((2, 3000))]
    assert_identical(df.run(relax, *args, _tuning=tuning), relax(*copied(args)))
    assert len(shared) > 40


@pytest.mark.parametrize("order", "CF")
def test_a_large_argument_is_copied_in_parts(order, monkeypatch):
    monkeypatch.setattr(arrays, "_PART_BYTES", 1000)
    a, b = (np.array(x, order=order) for x in np.random.default_rng(0).random((2, 50, 31)))
    before, result = a.copy(), df.run(relax, a, b)
    assert_identical(a, before)
    assert_identical(result, expected := relax(a, b))
    assert result.strides == expected.strides


def test_an_idle_thread_takes_some_parts(monkeypatch):
    monkeypatch.setattr(sharing, "team_size", lambda pool: 2)
    pool, both, done = Pool(2), threading.Barrier(2, timeout=PATIENCE), []
    sharing.share(pool, lambda part: done.append((both.wait(), part)[1]), range(6))
    pool.close()
    assert sorted(done) == [*range(6)]
