"""Array expressions are fused outside loops too, and in loops that cannot be compiled whole."""

import asyncio
import threading

import numpy as np
import pytest
from support import UpAfter, events_of, first_event, named

import dataflow as df
from dataflow.backends.native import machine, regions
from dataflow.scheduler.tuning import Tuning

pytestmark = pytest.mark.usefixtures("eager")

X = np.random.default_rng(0).random((300, 200))


def lines(events):
    return [int(event["source"].rpartition(":")[2]) for event in named(events, "native.fused")]


def softmax(x):
    powers = np.exp(x - x.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


@pytest.mark.parametrize("fn", [softmax, df.function(softmax)])
def test_a_function_with_no_loop_is_one_region(fn, tmp_path):
    np.testing.assert_allclose(df.run(fn, X, native=True), softmax(X), 1e-12)
    assert lines(events_of(tmp_path, fn, X, native=True)) == [softmax.__code__.co_firstlineno + 2]


@df.function
def interrupted(x):
    before = np.exp(x) + 1
    middle = np.sum(before, axis=0, dtype=np.float32)
    return np.tanh(middle / 999) * before


def test_an_op_with_no_form_divides_its_region(tmp_path):
    np.testing.assert_allclose(df.run(interrupted, X, native=True), interrupted(X), 1e-6)
    assert len(lines(events_of(tmp_path, interrupted, X, native=True))) == 2


@df.function
def picked(x, rows):
    doubled = x * 2
    return doubled[rows] + 1


def test_an_error_in_a_region_names_its_op():
    df.run(picked, X, np.array([1, 2]), native=True)
    with pytest.raises(IndexError) as raised:
        df.run(picked, X, np.array([1, 300]), native=True)
    assert "`doubled[rows]`" in raised.value.__notes__[0]


@df.function
def recorded(x, steps):
    history = []
    for _ in range(steps):
        x = np.tanh(x * 1.5 + 0.1)
        for _ in range(2):
            x[1:] = (x[1:] + x[:-1]) / 2
            history.append(float(np.median(x[0])))
    return x, history


PAUSING = Tuning(short_call=0, pause_flag=lambda: UpAfter(2))


def test_a_declined_loop_still_has_its_regions_fused(tmp_path):
    events = events_of(tmp_path, recorded, X, 9, native=True, _tuning=PAUSING)
    assert len(named(events, "native.declined")) == len(set(lines(events))) == 2
    result, expected = df.run(recorded, X, 9, native=True, _tuning=PAUSING), recorded(X, 9)
    np.testing.assert_allclose(result[0], expected[0], 1e-12)
    np.testing.assert_allclose(result[1], expected[1], 1e-12)


async def test_such_a_loop_resumes_from_a_checkpoint(tmp_path):
    async with df.Session(native=True, _tuning=PAUSING) as session:
        run = session.start(recorded, X[:9], 2000, checkpoint=tmp_path)
        await first_event(run, "native.fused")
        assert await run.save()
        run.cancel()
        with pytest.raises(asyncio.CancelledError):
            await run
        run = session.start(recorded, X[:9], 2000, checkpoint=tmp_path)
        await first_event(run, "checkpoint.resumed")
        np.testing.assert_allclose((await run)[1], recorded(X[:9], 2000)[1], 1e-9)


async def test_a_stop_ends_a_region_before_its_last_part(monkeypatch):
    has_begun, is_stopped, outcomes, run = (
        threading.Event(),
        threading.Event(),
        [],
        machine.Machine.run,
    )

    def held_up(*args):
        has_begun.set()
        is_stopped.wait()
        outcomes.append(run(*args))
        return outcomes[-1]

    monkeypatch.setattr(machine.Machine, "run", held_up)
    async with df.Session(native=True) as session:
        handle = session.start(softmax, X)
        await asyncio.to_thread(has_begun.wait)
        handle.cancel()
        is_stopped.set()
    assert outcomes == [regions.ReturnCode.PAUSED]


def test_code_that_proves_slower_is_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(regions, "_TRIAL_CALLS", 2)
    monkeypatch.setattr(regions, "median", lambda paces: 1.0)
    fn = df.function(softmax)
    runs = [bool(lines(events_of(tmp_path, fn, X, native=True))) for _ in range(5)]
    assert runs == [True, True, False, False, False]


def test_rounding_does_not_depend_on_the_threads():
    fn = df.function(lambda x: np.sum(np.sin(x)))
    assert len({df.run(fn, X, native=True, threads=count) for count in (1, 2, 5)}) == 1
