"""Loops that Python runs itself: they are found, described and judged."""

import asyncio
import contextlib
import inspect
import itertools
import json
import math
import threading

import numpy as np
import pytest
import scipy.integrate
import scipy.sparse
import scipy.sparse.linalg
from support import PATIENCE, first_event, named, read_log, until
from typer.testing import CliRunner

import dataflow as df
from dataflow.cli import app


def in_try(done):
    k = 0
    try:
        while not done.is_set():  # here
            k += 1
    except ValueError:
        pass
    return "ended"


def in_with(done):
    k = 0
    with contextlib.nullcontext():
        while not done.is_set():  # here
            k += 1
    return "ended"


def in_match(done):
    k = 0
    match k:
        case 0:
            while not done.is_set():  # here
                k += 1
    return "ended"


def steps(done):
    k = 0
    while not done.is_set():  # here
        k += 1
    yield "ended"


def in_a_generator(done):
    return next(steps(done))


def in_a_recursion(done, depth=3):
    if depth:
        return in_a_recursion(done, depth - 1)
    k = 0
    while not done.is_set():  # here
        k += 1
    return "ended"


def spin(done):
    k = 0
    while not done.is_set():  # here
        k += 1
    return "ended"


async def spin_async(done):
    k = 0
    while not done.is_set():  # here
        k += 1
        await asyncio.sleep(0)
    return "ended"


def marked_line(function):
    lines, first = inspect.getsourcelines(function)
    return first + next(i for i, line in enumerate(lines) if "# here" in line)


def calling(op):
    return df.function(lambda done: op(done))


@pytest.mark.parametrize(
    ("target", "holder", "why"),
    [
        (df.function(in_try), in_try, "try"),
        (df.function(in_with), in_with, "with"),
        (df.function(in_match), in_match, "match"),
        (df.function(in_a_generator), steps, "generator"),
        (df.function(in_a_recursion), in_a_recursion, "recursive"),
        (calling(df.op(spin)), spin, "op"),
        (calling(df.op(timeout=PATIENCE)(spin)), spin, "op"),
        (spin, spin, "traced"),
    ],
    ids=["try", "with", "match", "generator", "recursion", "op", "op with timeout", "tracing"],
)
async def test_a_loop_is_seen_wherever_it_is(target, holder, why):
    done = threading.Event()
    function = (lambda: target(done)) if target is spin else target
    async with df.Session() as session:
        run = session.start(function, *[done][: target is not spin], timeout=PATIENCE)
        entered = await until(run, lambda x: x["event"] == "frame.entered" and x.get("observed"))
        sample = await until(run, lambda x: x.get("variables"))
        done.set()
        events = [event async for event in run]
        assert await run == "ended"
    assert entered["frame"].rpartition("/")[2] == holder.__name__
    assert entered["source"].endswith(f"test_seeing.py:{marked_line(holder)}")
    assert entered["code"].startswith("while not done.is_set()")
    assert why in entered["why"]
    assert sample["observed"] and abs(sample["variables"]["k"]["value"] - sample["iteration"]) <= 1
    assert [x["reason"] for x in named(events, "frame.exited") if x.get("observed")] == [
        "condition_false"
    ]


async def test_so_is_one_in_an_async_op():
    done, op = threading.Event(), df.op(spin_async)
    async with df.Session() as session, session.start(lambda: op(done), timeout=PATIENCE) as run:
        entered = await first_event(run, "frame.entered")
        sample = await until(run, lambda x: x.get("variables"))
    assert (entered["frame"], entered["observed"]) == ("spin_async", True)
    assert abs(sample["variables"]["k"]["value"] - sample["iteration"]) <= 1


async def test_and_one_that_has_no_source():
    names = {}
    exec("def typed(x):\n    while x > 0:\n        x += 1\n", names)
    async with df.Session() as session, session.start(df.function(names["typed"]), 1) as run:
        entered = await first_event(run, "frame.entered")
        sample = await until(run, lambda x: x.get("variables"))
    assert entered["source"] == "<string>:2" and "source" in entered["why"]
    assert sample["estimated"] and sample["variables"]["x"]["value"] > 1


def oscillator(t, y):
    return [y[1], -y[0]]


def integrate():
    return scipy.integrate.solve_ivp(oscillator, (0, 1e7), [1.0, 0.0])  # here


async def test_solve_ivp_shows_t_approach_its_end():
    async with df.Session() as session, session.start(df.function(integrate)) as run:
        entered = await first_event(run, "frame.entered")
        first, second = [await until(run, lambda x: x.get("variables")) for _ in range(2)]
        forecast = await first_event(run, "loop.forecast")
    assert entered["frame"] == "solve_ivp" and "ivp.py:" in entered["source"]
    assert entered["called_from"].endswith(f"test_seeing.py:{marked_line(integrate)}")
    assert entered["why"] == "it is library code, of scipy"
    assert any("t_bound" in test["left"] for test in entered["tests"])
    assert first["variables"]["t"]["value"] < second["variables"]["t"]["value"]
    assert forecast["observed"] and forecast["seconds_left"] > 1


async def test_cg_shows_its_residual_fall():
    n = 100_000
    a = scipy.sparse.diags([-1.0, 2.0 + 1e-6, -1.0], [-1, 0, 1], shape=(n, n), format="csr")
    solve, options = df.function(scipy.sparse.linalg.cg), {"rtol": 1e-30}
    async with df.Session() as session:
        run = session.start(solve, a, np.random.default_rng(0).normal(size=n), kwargs=options)
        entered = await first_event(run, "frame.entered")
        index = [test["left"] for test in entered["tests"]].index("np.linalg.norm(r)")
        first = await until(run, lambda x: x.get("digest", 0) is None and _left(x, index))
        await until(run, lambda x: 0 < _left(x, index) < _left(first, index) / 2)


def _left(event, index):
    sides = [comparison["left"] for comparison in event.get("comparisons", [])]
    return sides[index] if sides and isinstance(sides[index], float) else 0


@df.op
def creeps(x):
    for _ in range(10**12):
        change = -1.0
        old, x = x, x + 1e-3
        change = x - old
        if change < 0 or abs(x - old) < 1e-9:
            break


async def test_a_comparison_is_read_where_its_operands_are_whole():
    async with df.Session() as session, session.start(lambda: creeps(0.0)) as run:
        for _ in range(8):
            sample = await until(run, lambda x: x.get("variables") and _left(x, 1))
            assert [_left(sample, 1), _left(sample, 2)] == pytest.approx([1e-3, 1e-3])


@df.op
def goes_round(x):
    while abs(x**3 - 2 * x + 2) > 1e-12:
        x -= (x**3 - 2 * x + 2) / (3 * x * x - 2)
    return x


def test_a_cycle_is_suspected_and_never_proven(tmp_path):
    log, watch = tmp_path / "events.jsonl", df.Watch(stop_on="suspected", grace=0)
    with pytest.raises(df.RunawayLoopError) as caught:
        df.run(lambda x: goes_round(x), 0.0, watch=watch, log=log, timeout=PATIENCE)
    report = caught.value.report
    assert (report.frame, report.certainty) == ("goes_round", "suspected")
    assert "no frame" in str(report) and caught.value.state["goes_round"]["x"] in (0, 1)
    assert {x["certainty"] for x in named(read_log(log), "loop.runaway")} == {"suspected"}

    result = CliRunner().invoke(app, ["monitor", str(log), "--json"])
    (row,) = map(json.loads, result.stdout.splitlines())
    assert (result.exit_code, row["observed"], row["cause"]) == (1, True, report.cause)
    assert "(observed)" in CliRunner().invoke(app, ["monitor", str(log)]).stdout
    CliRunner().invoke(app, ["report", str(log), "-o", str(tmp_path / "report.html")])
    assert "It is no frame" in (tmp_path / "report.html").read_text()


async def test_by_default_a_suspicion_stops_nothing():
    async with df.Session(watch=df.Watch(grace=0)) as session:
        run = session.start(lambda x: goes_round(x), 0.0, timeout=PATIENCE)
        suspicion = await first_event(run, "loop.runaway")
        await until(run, lambda x: x.get("iteration", 0) > 2 * suspicion["iteration"])


def test_a_budget_stops_it():
    with pytest.raises(df.RunawayLoopError) as caught:
        df.run(df.function(integrate), watch=df.Watch(budget=3000), timeout=PATIENCE)
    report = caught.value.report
    assert (report.frame, report.cause) == ("solve_ivp", "budget") and report.iteration >= 3000


@df.op
def many_short_loops():
    for _ in itertools.count():
        total = 0
        for i in range(100):
            total += i


async def test_short_inner_loops_are_not_shown():
    async with df.Session() as session, session.start(lambda: many_short_loops()) as run:
        events = []
        await until(run, lambda x: events.append(x) or len(named(events, "loop.iteration")) > 5)
    assert named(events, "frame.entered")[0]["code"] == "for _ in itertools.count():"
    assert len(named(events, "frame.entered")) == 1


@df.function
def sweep(done):
    for _ in range(3):
        in_try(done)


async def test_it_is_the_child_of_the_frame_around_it(fuse):
    async with df.Session(fuse=fuse) as session, session.start(sweep, threading.Event()) as run:
        entered = await until(run, lambda x: x.get("observed"))
    assert (entered["frame"], entered["parent"], entered["depth"]) == ("sweep/in_try", "sweep", 2)


class Gauge:
    """It counts the uses of its code."""

    uses = 0

    @property
    def level(self):
        self.uses += 1
        return 1.0

    def __lt__(self, other):
        self.uses += 1
        return False

    def __float__(self):
        self.uses += 1
        return 1.0

    __repr__ = __len__ = __float__


@df.op
def reads_a_gauge(gauge, done):
    k = 0
    while gauge.level > 0:
        k += 1
        if gauge < k or float(gauge) < 0 or math.sqrt(gauge) < 0 or done.is_set():
            return k


async def test_observing_runs_none_of_the_users_code():
    gauge, done = Gauge(), threading.Event()
    async with df.Session() as session:
        run = session.start(calling(lambda done: reads_a_gauge(gauge, done)), done)
        for _ in range(3):
            await until(run, lambda x: x.get("variables"))
        await run.state()
        done.set()
        assert 4 * await run == gauge.uses


async def test_a_checkpointed_run_is_told_of_a_loop_that_it_cannot_save(tmp_path):
    async with df.Session() as session:
        run = session.start(df.function(integrate), checkpoint=tmp_path, timeout=PATIENCE)
        message = (await first_event(run, "checkpoint.warning"))["message"]
    assert "solve_ivp" in message and "cannot be saved" in message
