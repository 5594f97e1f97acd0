import asyncio
import json
import math
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    PATIENCE,
    ROOT,
    count_to,
    endless,
    events_of,
    first_event,
    load_module,
    named,
    read_log,
)

import dataflow as df
from dataflow.events import encode_number
from dataflow.termination.analyzer import Analyzer
from dataflow.termination.ledger import Ledger
from dataflow.termination.variables import pattern

CASES = {case.name: case for case in load_module(ROOT / "benchmarks/more_loops.py").CASES}
EAGER = df.Watch(stop_on="suspected", grace=0)


def cases(condition):
    return pytest.mark.parametrize(
        "name", [name for name, case in CASES.items() if condition(case)]
    )


def loop_of(name):
    case = CASES[name]
    return lambda: df.while_loop(case.cond, case.body, case.init, name=name)


def replay(events):
    """The loops of a log from which everything that the live analyzer said has been taken out."""
    ended = []
    ledger = Ledger(ended.append)
    for event in events:
        if event["event"] == "loop.iteration" or not event["event"].startswith("loop."):
            ledger.read(event)
    return ended


@cases(lambda case: case.cause)
def test_a_runaway_gets_its_cause_live_and_from_the_log(name, tmp_path):
    with np.errstate(all="ignore"), pytest.raises(df.RunawayLoopError) as caught:
        df.run(loop_of(name), watch=EAGER, log=tmp_path / "log", timeout=PATIENCE)
    report, case = caught.value.report, CASES[name]
    assert report.cause == case.cause
    assert report.certainty == ("proven" if case.truth == "repeats" else "suspected")
    (loop,) = replay(read_log(tmp_path / "log"))
    assert loop.report.message == report.message


@cases(lambda case: case.steady)
def test_a_steady_loop_is_forecast_and_left_alone(name, tmp_path):
    events = events_of(tmp_path, loop_of(name), watch=EAGER)
    end = named(events, "frame.exited")[0]["iterations"]
    forecast = [e for e in named(events, "loop.forecast") if e["iteration"] <= end / 2][-1]
    assert forecast["iteration"] > end / 3
    assert forecast["iterations_left"] == pytest.approx(end - forecast["iteration"], rel=0.1)
    fewest, most = forecast["iterations_range"]
    assert fewest <= forecast["iterations_left"] <= most and forecast["seconds_left"] > 0
    assert [event for event in events if event["level"] == "warning"] == []


@cases(lambda case: case.misleads)
def test_a_bad_trend_that_the_state_will_break_is_not_suspected(name, tmp_path):
    with np.errstate(all="ignore"):
        events = events_of(tmp_path, loop_of(name), watch=EAGER)
    assert named(events, "frame.exited")[0]["iterations"] > 20_000


@pytest.mark.parametrize(
    ("name", "method"),
    [("countdown", "counter"), ("saturation", "geometric"), ("inverse_square", "power_law")],
)
def test_the_forecast_names_its_method(name, method, tmp_path):
    assert named(events_of(tmp_path, loop_of(name)), "loop.forecast")[-1]["method"] == method


def test_a_suspicion_is_withdrawn_when_progress_resumes(tmp_path):
    events = events_of(tmp_path, loop_of("long_plateau"), watch=df.Watch(grace=0))
    said = [(e["event"], e["cause"]) for e in events if e["level"] == "warning"]
    assert said == [("loop.runaway", "stalled"), ("loop.recovered", "stalled")]


def test_no_suspicion_is_voiced_during_grace(tmp_path):
    events = events_of(tmp_path, loop_of("long_plateau"), watch=df.Watch(grace=math.inf))
    assert named(events, "loop.runaway") == []


def test_a_cap_clears_a_suspicion_and_is_warned_of(tmp_path, fuse):
    def function():
        return df.while_loop(lambda x: x > 0, lambda x: x + 1, 1, max_iterations=6000)

    events = events_of(tmp_path, function, watch=EAGER, fuse=fuse)
    assert [event["cause"] for event in events if event["level"] == "warning"] == ["cap_reached"]
    assert named(events, "loop.forecast")[-1]["upper_bound"]


def shrink(factor, **options):
    return df.while_loop(lambda err: err > 1e-9, lambda err: err * factor, 1.0, **options)


@pytest.mark.parametrize(
    ("function", "causes"),
    [
        (lambda: shrink(np.nan), ["ended_on_nan"]),
        (
            lambda: df.while_loop(lambda v: np.any(v > 0), lambda v: v * np.nan, np.ones(2)),
            ["ended_on_nan"],
        ),
        (lambda: df.while_loop(lambda x: x == x, lambda x: x * np.nan, 1.0), ["ended_on_nan"]),
        (
            lambda: df.while_loop(
                lambda s: ~(s[0] < 0) & (s[1] < 5),
                lambda s: (s[0], s[1] + 1),
                (np.float64("nan"), 0),
            ),
            [],
        ),
        (
            lambda: df.while_loop(lambda x: x > 1e-9, lambda x: x * 0.9999 * (x > 0.9), 1.0),
            ["ended_early"],
        ),
        (
            lambda: df.map(lambda k: shrink(np.where(k % 50 == 49, np.nan, 0.1)), range(200)),
            ["ended_on_nan"],
        ),
        (
            lambda: df.map(
                lambda k: shrink(np.where(k == 49, 0.9, 0.1), max_iterations=20), range(99)
            ),
            ["cap_reached"],
        ),
        (lambda: shrink(0.5, max_iterations=30), []),
        (
            lambda: df.while_loop(
                lambda v: np.all(v > 0), np.abs, np.r_[1, np.nan, np.ones(50_000)]
            ),
            ["ended_on_nan"],
        ),
    ],
)
def test_quiet_failures_are_warned_of_once(function, causes, tmp_path, fuse):
    events = events_of(tmp_path, function, fuse=fuse, threads=1)
    assert [event["cause"] for event in named(events, "loop.warning")] == causes
    assert {loop.verdict.cause for loop in replay(events) if loop.verdict} == set(causes)


@pytest.mark.parametrize("kind", ["async", "sync", "generated"])
async def test_a_hung_op_is_named_and_the_suspicion_withdrawn(kind):
    release = threading.Event()

    def wait(i):
        return i + (i != 2 or release.wait(PATIENCE))

    async def wait_async(i):
        return await asyncio.to_thread(wait, i)

    step = df.op(wait_async if kind == "async" else wait)
    async with df.Session(
        watch=df.Watch(grace=0), threads=1 if kind == "generated" else 2
    ) as session:
        run = session.start(lambda: df.while_loop(lambda i: i < 5, step, 0))
        verdict = await first_event(run, "loop.runaway")
        release.set()
        assert (verdict["cause"], verdict["evidence"]["op"]) == ("op_hangs", step.__name__)
        assert (await first_event(run, "loop.recovered"))["iteration"] == 3


def raising(error):
    @df.op
    def fail(i):
        raise error

    return lambda: (
        df.while_loop(lambda i: i < 9, fail, count_to(99, "first") - 99, name="it"),
        endless(),
    )


@pytest.mark.parametrize(("error", "reason"), [(KeyError, "error"), (MemoryError, "out_of_memory")])
def test_only_the_loop_at_fault_takes_the_reason(error, reason, tmp_path, fuse):
    with pytest.raises(error):
        df.run(raising(error), log=tmp_path / "log", fuse=fuse)
    reasons = {e["frame"]: e["reason"] for e in named(read_log(tmp_path / "log"), "frame.exited")}
    assert reasons == {"first": "condition_false", "it": reason, "endless": "cancelled"}


def test_the_report_speaks_in_the_users_terms():
    def function(tol):
        def body(state):
            err, fixed, count, settling, flip, grown, broken = state  # noqa: RUF059
            broken = broken * np.where(count == 3, np.inf, 1)
            return (
                err,
                fixed,
                count + 1,
                0.99 * settling,
                np.sin(count),
                np.append(grown, 0),
                broken,
            )

        def outer(i):
            init = 1.0, np.ones(3), 0, 1.0, 0.0, np.zeros(1), 1.0
            inner = df.while_loop(lambda s: s[0] + s[2] > limit, body, init, name="inner")
            return i + inner[2]

        limit = count_to(1, "setup") * tol
        return df.while_loop(lambda i: i < 5, outer, 0, name="outer")

    with pytest.raises(df.RunawayLoopError) as caught:
        df.run(function, 0.5, watch=df.Watch(budget=500, grace=0), optimize=False)
    report = caught.value.report
    assert report.patterns == {
        "err": "constant",
        "fixed": "constant",
        "count": "monotonic, rising",
        "settling": "converging",
        "flip": "oscillating",
        "grown": "growing in size",
        "broken": "non-finite since iteration 4",
    }
    ((test, history),) = report.history.items()
    assert (test, history[-1]) == ("err + count > setup(...) * tol", (500, 501.0, 0.5))
    assert (report.context["parent"], report.context["depth"]) == ("outer", 2)
    assert report.context["references"][0]["frame"] == "outer"
    for part in (
        f"{__file__}:",
        'name="inner"',
        "inside outer at iteration 0",
        "500 iterations in",
        "try ",
    ):
        assert part in str(caught.value)


SIDES = st.one_of(st.floats().map(encode_number), st.integers(-(2**1023), 2**1023), st.booleans())
LAWS = [
    lambda i, x: x,
    lambda i, x: x * i,
    lambda i, x: x / (i + 1),
    lambda i, x: x * 0.5 ** min(i, 2000),
]


@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    st.lists(SIDES, min_size=1, max_size=8),
    SIDES,
    st.sampled_from(["<", ">=", "==", "!="]),
    st.sampled_from(LAWS),
    st.booleans(),
)
def test_no_series_breaks_the_analyzer(lefts, right, symbol, law, repeats):
    analyzer, place = Analyzer(df.Watch(grace=0)), {"run_id": "r", "frame": "f", "instance": 0}
    test = {"left": "x", "op": symbol, "right": "y", "variables": ["x"]}
    static = {"logic": 0, "tests": [test], "watched": ["x"], "accumulators": ["x"], "effects": []}
    findings = analyzer.read({"event": "frame.entered", "depth": 0, **place, **static})
    for n in range(40):
        i, left = n + int(1.5**n) - 1, lefts[n % len(lefts)]
        left = encode_number(law(i, left)) if type(left) is float else left
        sample = {
            "comparisons": [{"left": left, "op": symbol, "right": right, "dtype": "float64"}],
            "variables": {"x": {"dtype": "float64", "value": left}},
            "digest": str(min(n, 35) if repeats else n),
        }
        timing = {"iteration": i, "elapsed": i * 1e-6, "continues": True}
        findings += analyzer.read({"event": "loop.iteration", **place, **sample, **timing})
    json.dumps([finding.fields for finding in findings], allow_nan=False)
    assert str(analyzer.timeout_report(1)).startswith("The run passed")
    assert any(finding.fields.get("certainty") == "proven" for finding in findings) == repeats


def test_a_steady_rise_does_not_converge_because_its_samples_bunch_up():
    series = [(i, {"value": i / 1000}) for i in (625, 4200, 5000, 5600)]
    assert pattern(series) == "monotonic, rising"


@pytest.mark.parametrize(
    ("law", "expected"),
    [
        (np.sin, "oscillating"),
        (np.log, "monotonic, rising"),
        (np.sqrt, "monotonic, rising"),
        (lambda i: 0.99**i, "converging"),
        (lambda i: (-0.95) ** i, "converging"),
    ],
)
def test_a_pattern_does_not_depend_on_which_iterations_were_sampled(law, expected):
    for late in range(230, 370):
        iterations = 38, 50, 65, 88, 117, 156, 209, late, late * 4 // 3, 500
        assert pattern([(i, {"value": float(law(i))}) for i in iterations]) == expected


@pytest.mark.parametrize("first", [-2, 10**18])
def test_another_programs_iterations_may_start_anywhere(first):
    assert pattern([(first + i, {"value": i}) for i in range(3)]) == "monotonic, rising"


def test_a_gap_that_falls_ever_faster_gets_a_forecast(tmp_path):
    def gathering():
        def step(state):
            k, _ = state
            return k + 1, np.exp(-((k / 100) ** 3))

        return df.while_loop(lambda state: state[1] > 1e-12, step, (1, 1.0))

    events = events_of(tmp_path, gathering)
    end, last = named(events, "frame.exited")[0]["iterations"], named(events, "loop.forecast")[-1]
    assert last["iteration"] > end / 2 and last["method"] == "geometric"
    assert 1 <= last["iterations_left"] / (end - last["iteration"]) < 3
