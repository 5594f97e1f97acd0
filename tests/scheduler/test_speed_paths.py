"""What makes the default path fast must never change a result."""

import itertools
import os
import sys
import threading
import tracemalloc
from collections import deque

import numpy as np
import pytest
from support import PATIENCE, UpAfter, assert_identical, check

import dataflow as df
from dataflow.ops.kernels import cpu
from dataflow.scheduler.tuning import Tuning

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
    fresh, empty = [], np.empty
    monkeypatch.setattr(np, "empty", lambda *layout: fresh.append(layout) or empty(*layout))
    assert peak(lambda: df.run(graph, grid)) < 1.1 * peak(lambda: repeat(stencil, grid))
    assert 0 < len(fresh) <= 40 * 4  # Of the 15 results of each iteration.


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
    eager = {"slow_task": 0, "slow_iteration": 0, "quick_iteration": 0, "pace_window": 0}
    tuning = Tuning(**eager, trial_margin=np.inf, pause_flag=lambda: UpAfter(1))

    def wide(x):
        return repeat(lambda x: (np.sort(x) + np.sort(x + 0)) / 2 + 1, x, 60)

    assert df.run(wide, np.zeros(1).view(Meeting), _tuning=tuning)[0] == 60


class Crowd(np.ndarray):
    """It counts the threads that are sorting one, and lets go of the GIL meanwhile."""

    inside, most = deque(), 0

    def sort(self, *args, **kwargs):
        Crowd.inside.append(self)
        os.stat(".")
        Crowd.most = max(Crowd.most, len(Crowd.inside))
        Crowd.inside.pop()


def test_loops_of_tiny_calls_take_turns_on_one_thread(monkeypatch):
    x, tuning = np.ones(2).view(Crowd), Tuning(short_call=np.inf, tick=1e-3)
    graph = df.trace(lambda x: [repeat(np.sort, x, 5000) for _ in range(2)], x)
    df.run(graph, x, _tuning=tuning)
    monkeypatch.setattr(Crowd, "most", 0)
    df.run(graph, x, _tuning=tuning)
    assert Crowd.most == 1 or not getattr(sys, "_is_gil_enabled", lambda: True)()
