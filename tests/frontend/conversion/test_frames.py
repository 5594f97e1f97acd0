"""Plain loops as frames: their names, verdicts, counts, overlap and cancelling."""

import asyncio
import itertools
import math
import threading

import numpy as np
import pytest
import scipy.linalg
import scipy.special
from support import PATIENCE, check, events_of, first_event, load_module, named, samples_in, shared

import dataflow as df
from dataflow.scheduler.tuning import Tuning


def cubic(x):
    return x**3 - 2 * x + 2


def newton_step(x):
    return cubic(x) / (3 * x * x - 2)


@df.function
def by_condition(x):
    steps = 0
    while abs(cubic(x)) > 1e-12:
        x -= newton_step(x)
        steps += 1
    return x, steps


@df.function
def by_break(x):
    path = []
    while True:
        x = x - newton_step(x)
        error = np.linalg.norm(cubic(x) * np.ones(2))
        path.append(error)
        if error < 1e-12:
            break
    return x, path


@df.function
def by_return(x):
    for k in itertools.count(1):
        x -= newton_step(x)
        assert math.isfinite(x), f"lost after {k} steps"
        if abs(cubic(x)) < 1e-12:
            return x, k


@df.function
def by_flag(x):
    done = False
    while not done:
        x -= newton_step(x)
        done = abs(cubic(x)) < 1e-12
    return x


@df.function
def in_place(x):
    state, kept = np.array([x]), []
    while True:
        for i in range(len(state)):
            state[i] -= newton_step(state[i])
        kept.append(state.copy())
        if np.all(np.abs(cubic(state)) < 1e-12):
            return state, kept


@pytest.mark.parametrize("solve", [by_condition, by_break, by_return, by_flag, in_place])
def test_a_cycle_is_proven_however_the_loop_would_end(solve, fuse):
    check(solve, -2.0)
    with pytest.raises(df.RunawayLoopError) as caught:
        df.run(solve, 0.0, fuse=fuse, timeout=PATIENCE)
    report = caught.value.report
    assert (report.frame, report.certainty, report.cause) == (solve.__name__, "proven", "cycle")
    assert report.evidence["period"] == 2


@df.function
def gives_up(x):
    tries = 0
    while abs(cubic(x)) > 1e-12:
        x -= newton_step(x)
        tries += 1
        if tries == 3000:
            raise RuntimeError("no root")


@df.function
def gives_up_by_its_history(x):
    seen = []
    while len(seen) < 3000:
        x -= newton_step(x)
        seen.append(x)
    raise RuntimeError("no root")


@df.function
def gives_up_in_a_closure(x):
    tries = 0

    def check_tries():
        nonlocal tries
        tries += 1
        assert tries < 3000, "no root"

    while True:
        x -= newton_step(x)
        check_tries()


@pytest.mark.parametrize("solve", [gives_up, gives_up_by_its_history, gives_up_in_a_closure])
def test_a_cycle_proves_nothing_if_other_state_will_end_the_loop(solve, fuse):
    with pytest.raises((RuntimeError, AssertionError), match="no root"):
        df.run(solve, 0.0, fuse=fuse, watch=df.Watch(grace=0))


@df.function
def corpus_loop(cond, body, a, b, c=None, d=None):
    has_two, has_three = c is None, d is None
    while True:
        if not cond((a, b, c, d)):
            break
        if has_two:
            a, b = body((a, b))
        elif has_three:
            a, b, c = body((a, b, c))
        else:
            a, b, c, d = body((a, b, c, d))


def test_the_corpus_is_proven_through_a_break():
    cases = [c for c in load_module(shared("loops/corpus.py")).CASES if c.truth == "repeats"]
    assert len(cases) == 12
    for case in cases:
        with np.errstate(all="ignore"), pytest.raises(df.RunawayLoopError, match="will never"):
            df.run(corpus_loop, case.cond, case.body, *case.init, timeout=PATIENCE)


@df.function
def decay(x):
    for k in range(100_000):
        x = 0.99 * x
        if np.linalg.norm(x) < 1e-9:
            return k


def test_a_break_has_a_forecast_and_the_users_words(tmp_path, fuse):
    events = events_of(tmp_path, decay, np.ones(3), fuse=fuse)
    (entered,), (exited,) = named(events, "frame.entered"), named(events, "frame.exited")
    assert (entered["frame"], entered["code"]) == ("decay", "for k in range(100_000):")
    assert entered["tests"][1] == {
        "left": "np.linalg.norm(x)",
        "op": "<",
        "right": "1e-09",
        "variables": ["x"],
    }
    assert exited["iterations"] == decay(np.ones(3)) + 1
    assert set(samples_in(events)[-1]["variables"]) == {"x"}
    forecast = named(events, "loop.forecast")[-2]
    end = forecast["iteration"] + forecast["iterations_left"]
    assert end == pytest.approx(exited["iterations"], rel=0.02)
    assert not named(events, "loop.warning")


@df.function
def diverge(x):
    while True:
        x = x + 1.0
        if x < 0:
            break


def test_a_break_that_moves_away_is_suspected():
    with pytest.raises(df.RunawayLoopError, match="`x < 0` is moving away") as caught:
        df.run(diverge, 1.0, watch=df.Watch(stop_on="suspected", grace=0), timeout=PATIENCE)
    assert caught.value.report.cause == "moving_away"


def halve(x, meet):
    while x[0] > 1e-3:
        x *= 0.5
        meet()
    return x


def test_independent_loops_run_at_once(fuse):
    barrier = threading.Barrier(2, timeout=PATIENCE)
    meet = df.op(lambda: barrier.wait())

    @df.function
    def both(a, b):
        first, second = halve(a, meet), halve(b + 0, meet)
        print(first, second)
        return first + second

    np.testing.assert_equal(df.run(both, np.ones(2), np.ones(2), fuse=fuse), 2**-9)


SHIFT = np.eye(2)


class Result:
    def __init__(self, *parts):
        self.parts = parts


def refine(a, b):
    x, history = np.zeros(len(b)), []
    for _ in range(100):
        x += scipy.linalg.solve(a + SHIFT, b - a @ x) * scipy.special.expit(9.0)
        history.append(x.copy())
        if np.linalg.norm(b - a @ x) < 1e-9:
            return x
    raise RuntimeError("no convergence")


@df.function
def side_by_side(a, b, c):
    return Result(refine(a, b), refine(a, c))


@df.function
def one_after_the_other(a, b, c):
    return refine(a, refine(a, b))


@df.function
def overwriting(a, b, c):
    for _ in range(3):
        scipy.linalg.solve(a, b, overwrite_a=True)
    return refine(a, c)


@pytest.mark.parametrize(
    ("function", "groups"),
    [(side_by_side, [{"refine", "refine_2"}]), (one_after_the_other, []), (overwriting, [])],
)
def test_which_loops_are_independent(function, groups):
    graph = df.trace(function, 4 * np.eye(2), np.ones(2), np.ones(2))
    assert df.find_parallelizable_frames(graph) == groups


@df.function
def tangled(n):
    total = 0
    for i in range(n):
        if i % 3 == 0:
            continue
        for j in range(i):
            if j > 40:
                break
            if j % 2 and i % 5 and j != 7:
                total += 1 if j % 3 else 2
        k = i
        while k > 1 and k != 17:
            k = k // 2 if k % 2 == 0 else k - 1
    return total


def test_control_ops_are_counted_alike_fused_or_not():
    counters = df.ControlFlowCounter(), df.ControlFlowCounter()
    for counter, fuse in zip(counters, (True, False), strict=True):
        assert df.run(tangled, 60, fuse=fuse, listeners=[counter]) == tangled(60)
    assert counters[0].by_name == counters[1].by_name
    assert counters[0].by_kind["Switch"] > 1000


def test_a_loop_that_is_paused_at_every_chance_goes_on_where_it_was():
    assert df.run(tangled, 3000, _tuning=Tuning(tick=1e-4)) == tangled(3000)


@df.function
def fails_late(table):
    for row in range(50):
        for column in range(3, 9):
            table[row, column] = 1 / (row * column - 40 * 7)


def test_an_error_names_the_line_and_each_iteration(fuse):
    with pytest.raises(ZeroDivisionError) as caught:
        df.run(fails_late, np.zeros((50, 9)), fuse=fuse)
    (note,) = caught.value.__notes__
    assert "in frame fails_late/fails_late, iteration 5, in frame fails_late, iteration 35" in note
    assert "table[row, column] = 1 /" in note


@df.function
def long_range(n):
    total = 0
    for i in range(n):
        for j in range(10**30):
            total += i * j


@df.function
def inside_a_try(n):
    for _ in range(n):
        try:
            while n:
                n += 1
        except ValueError:
            pass


@pytest.mark.parametrize("endless", [long_range, inside_a_try])
async def test_a_plain_loop_can_be_cancelled(endless, fuse):
    async with df.Session(fuse=fuse) as session:
        run = session.start(endless, 10**12)
        await first_event(run, "loop.iteration")
        run.cancel()
        with pytest.raises(asyncio.CancelledError):
            await run


def test_a_budget_reaches_an_inner_loop():
    with pytest.raises(df.RunawayLoopError, match="budget of 500") as caught:
        df.run(long_range, 3, watch=df.Watch(budget=500))
    assert caught.value.report.frame == "long_range/long_range"


def test_writing_an_item_copies_nothing(fuse):
    seen = set()

    @df.function
    def fill(x):
        for i in range(len(x)):
            x[i] = i
            seen.add(x.ctypes.data)
        return x

    given = np.zeros(50)
    assert {df.run(fill, given, fuse=fuse).ctypes.data} == seen
    assert not given.any()


def test_an_async_op_runs_ahead_of_the_work_on_its_last_result():
    fetched = threading.Event()

    @df.op
    async def fetch(index):
        if index == 2:
            fetched.set()
        return index

    work = df.op(pure=True)(lambda total, block: total + block * fetched.wait(PATIENCE))

    @df.function
    def pipeline():
        total = 0
        for index in range(1, 4):
            total = work(total, fetch(index))
        return total

    assert df.run(pipeline) == 6


@pytest.mark.parametrize("name", ["class", "a b", "x): halt(", "\N{MICRO SIGN}", "__debug__"])
def test_a_keyword_or_an_attribute_of_any_name_stays_text(name):
    take = df.op(pure=True)(lambda k, **given: k + given[name])
    assert df.run(lambda: df.while_loop(lambda k: k < 99, lambda k: take(k, **{name: 1}), 0)) == 99
    table = np.rec.array([(1,)], dtype=[(name, int)])

    def count(table):
        return df.while_loop(lambda k: k < 99, lambda k: k + getattr(table, name)[0], 0)

    assert name == "__debug__" or df.run(count, table) == 99
