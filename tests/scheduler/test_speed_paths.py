"""What makes the default path fast must never change a result."""

import itertools
import sys
import threading
import tracemalloc

import numpy as np
import pytest
from support import PATIENCE, assert_identical, check

import dataflow as df
from dataflow.ops.kernels import cpu
from dataflow.scheduler import executor, tiering
from dataflow.scheduler.loops import buffers, slices

SIZE = 128, 160
GRID = np.random.default_rng(0).random(SIZE)


def repeat(step, start, times=6):
    return df.while_loop(lambda s: s[0] < times, lambda s: (s[0] + 1, step(s[1])), (0, start))[1]


def stencil(u):
    around = np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, axis=1) + np.roll(u, -1, 1)
    return u + 0.1 * (around - 4.0 * u) + 0.01 * u * (1.0 - u)


def keeps_a_view(u):
    doubled = u * 2
    view = doubled[::-1]
    return np.tanh(doubled) + view


def uses_one_twice(u):
    v = np.exp(-np.tanh(u))
    return v * v + (v - abs(np.sqrt(v) / v))


STEPS = [
    stencil,
    keeps_a_view,
    uses_one_twice,
    lambda u: GRID - u / 2 + GRID[0] * np.float32(2),
    lambda u: np.maximum(u.T.T * 0.5, GRID[:, :1]) + (u > 0.5) * 2 + np.asfortranarray(GRID),
    lambda u: np.dot(u, np.eye(SIZE[1])) * 0.5 + np.sum(u * u) / 1e6,
]
STARTS = [GRID, GRID.astype("f"), np.asfortranarray(GRID), np.ma.masked_less(GRID, 0.1)]


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("start", STARTS, ids=["float64", "float32", "fortran", "masked"])
def test_recycling_changes_no_bit_and_no_array_of_the_callers(step, start):
    before = GRID.copy()
    check(lambda u: repeat(step, u), start)
    assert_identical(GRID, before)


@df.function
def keeps_its_history(u):
    history = []
    for _ in range(6):
        u = np.sin(u) + 1
        history.append(u)
    return history


def test_an_array_that_something_else_holds_is_never_reused():
    check(keeps_its_history, GRID)
    check(lambda u: df.scan(lambda u, _: (np.sin(u) + 1, u), u, range(6)), GRID)


def test_a_stencil_allocates_less_often_and_no_more_at_once(monkeypatch):
    def peak(work):
        tracemalloc.start()
        work()
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    grid = np.tile(GRID, (3, 3))
    graph = df.trace(lambda u: repeat(stencil, u, 40), grid)
    fresh, take = [], buffers.Buffers._take

    def counted(self, layout):
        fresh.append(not self._spare)
        return take(self, layout)

    monkeypatch.setattr(buffers.Buffers, "_take", counted)
    assert peak(lambda: df.run(graph, grid)) < 1.1 * peak(lambda: repeat(stencil, grid))
    assert len(fresh) == 40 * 15 and sum(fresh) <= 40 * 4


@pytest.mark.parametrize("shape", [(5,), (1, 4), (3, 4, 5)])
def test_the_cheaper_roll_is_numpys(shape):
    a = np.arange(np.prod(shape)).reshape(shape)
    for shift, axis in itertools.product(range(-7, 8), [None, *range(-a.ndim, a.ndim)]):
        assert_identical(cpu.roll(a, shift, axis), np.roll(a, shift, axis))


@pytest.mark.parametrize("x", [np.float64(2), np.float64(-0.0), np.float64(-1), 2.0, GRID, 3])
def test_the_cheaper_root_and_reductions_are_numpys(x):
    with np.errstate(invalid="ignore"):
        check(lambda x: (np.sqrt(x), np.sqrt(x).sum(), np.sqrt(x).max(), (np.sqrt(x) > 1).any()), x)


class Meeting(np.ndarray):
    """Sorting it waits for another thread to sort one too, from the loop's second half on."""

    barrier = None

    def sort(self, *args, **kwargs):
        if self[0] >= 50 and Meeting.barrier:
            Meeting.barrier.wait()
        return super().sort(*args, **kwargs)


def test_independent_slow_calls_of_one_iteration_run_at_once(monkeypatch):
    monkeypatch.setattr(Meeting, "barrier", threading.Barrier(2, timeout=PATIENCE))
    monkeypatch.setattr(executor, "SLOW_TASK", 0)
    monkeypatch.setattr(tiering, "SLOW_ITERATION", 0)
    monkeypatch.setattr(tiering, "_WORTH_KEEPING", np.inf)
    monkeypatch.setattr(slices, "SLOW_ITERATION", 0)
    monkeypatch.setattr(slices, "_PACE_WINDOW", 0)
    run_slice = slices.SlicedLoop.run_slice
    monkeypatch.setattr(slices.SlicedLoop, "run_slice", lambda s: s.pause.set() or run_slice(s))

    def wide(x):
        return repeat(lambda x: (np.sort(x) + np.sort(x + 0)) / 2 + 1, x, 60)

    assert df.run(wide, np.zeros(1).view(Meeting))[0] == 60


def test_loops_of_tiny_calls_take_turns_on_one_thread(monkeypatch):
    monkeypatch.setattr(slices, "_SHORT_CALL", np.inf)
    graph = df.trace(lambda x: [repeat(np.cos, x, 10_000) for _ in range(2)], np.ones(2))
    df.run(graph, np.ones(2))
    running, most, run_slice = [], [], slices.SlicedLoop.run_slice

    def watched(loop):
        running.append(loop)
        most.append(len(running))
        try:
            return run_slice(loop)
        finally:
            running.remove(loop)

    monkeypatch.setattr(slices.SlicedLoop, "run_slice", watched)
    df.run(graph, np.ones(2))
    assert max(most) == 1 or not getattr(sys, "_is_gil_enabled", lambda: True)()
