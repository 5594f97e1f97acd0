"""Samples, forecasts, suspicions and proofs, for every library's tensors."""

import math
import subprocess
import sys
import threading

import numpy as np
import pytest
from array_api_compat import array_namespace
from support import PATIENCE, events_of, first_event, samples_in, until

import dataflow as df
from dataflow.scheduler.telemetry.object_state import StateHasher
from dataflow.scheduler.telemetry.summaries import summarize
from dataflow.values import tensors
from dataflow.values.digest import digest


@df.function
def swap(a, b):
    xp = array_namespace(a, b)
    while xp.sum(xp.abs(a - b)) > 0:
        a, b = b, a
    return a


@df.function
def decay(x, rate, tolerance):
    xp = array_namespace(x)
    while xp.max(xp.abs(x)) > tolerance:
        x = x * rate
    return x


def stopped(function, *args, **options):
    with pytest.raises(df.RunawayLoopError) as caught:
        df.run(function, *args, timeout=PATIENCE, **options)
    return caught.value.report


def test_a_swap_is_a_proven_cycle_of_two(place, fuse):
    report = stopped(swap, place.make([1, 2]), place.make([3, 4]), fuse=fuse)
    assert (report.cause, report.certainty, report.evidence["period"]) == ("cycle", "proven", 2)


def test_so_is_a_swap_of_numpys_arrays():
    def swap_arrays(a, b):
        return df.while_loop(lambda s: (s[0] != s[1]).any(), lambda s: (s[1], s[0]), (a, b))

    assert stopped(swap_arrays, np.ones(2), np.zeros(2)).certainty == "proven"


def test_an_arrays_own_namespace_is_known(place):
    if not hasattr(place.make(0), "__array_namespace__"):
        pytest.skip("it has none")

    def flip(x):
        xp = x.__array_namespace__()
        while xp.sum(x) > 0:
            x = xp.roll(x, 1)

    assert stopped(flip, place.make([1, 2, 3])).evidence["period"] == 3


def test_a_fixed_point_is_proven(place):
    def stuck(x):
        return df.while_loop(lambda x: x[0] > 0, lambda x: x * 1, x)

    report = stopped(stuck, place.make([1, 2]))
    assert (report.cause, report.certainty) == ("fixed_point", "proven")


@df.function
def swap_and_count(a, b, count, total):
    xp = array_namespace(a)
    while xp.sum(xp.abs(a - b)) > 0:
        a, b, total = b, a, total * 1.001 + xp.abs(a)
        count += 1


def test_a_counter_and_a_total_hide_no_cycle(place, fuse):
    report = stopped(swap_and_count, *map(place.make, [[1], [2], 0, [0]]), fuse=fuse)
    assert (report.certainty, report.evidence["period"]) == ("proven", 2)


def test_they_count_where_jax_raises_on_an_overflow():
    jax = pytest.importorskip("jax")
    args = [jax.numpy.asarray(x) for x in (1.0, 2.0, 0.0, 1e38)]
    with jax.debug_infs(True), pytest.raises(FloatingPointError):
        df.run(swap_and_count, *args, timeout=PATIENCE)


def test_a_tensor_that_will_be_a_divisor_of_zero_counts():
    torch = pytest.importorskip("torch")

    def count_down(x, left):
        while x > 0:
            left = left - 1
            _ = 7 // left

    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        df.run(count_down, torch.tensor(1), torch.tensor(3000), timeout=PATIENCE)


@pytest.mark.parametrize("connective", ["logical_and", "bitwise_and"])
def test_a_clause_that_reads_only_shared_memory_is_a_wait(place, connective, tmp_path):
    both = getattr(place.xp, connective)

    def wait(flag, x):
        while both(flag[0] > 0, x[0] < 3):
            x = x + 1

    events = events_of(tmp_path, wait, place.make([1]), place.make([0]), copy_arguments=False)
    sample = samples_in(events)[0]
    assert sample["waits_for"] == ["flag"]


@pytest.mark.parametrize("negation", ["logical_not", "bitwise_invert", "bitwise_not"])
def test_so_it_is_under_a_negation(place, negation, tmp_path):
    if not (negate := getattr(place.xp, negation, None)):
        pytest.skip(f"it has no {negation}")

    def wait(flag, x):
        while negate((flag[0] > 0) | (x[0] > 2)):
            x = x + 1

    events = events_of(tmp_path, wait, place.make([0]), place.make([0]), copy_arguments=False)
    assert samples_in(events)[0]["waits_for"] == ["flag"]


def test_a_kernel_that_may_not_repeat_on_a_device_proves_nothing(monkeypatch, tmp_path):
    torch = pytest.importorskip("torch")

    def count(x):
        while x[0] < 3:
            x = x.cumsum(0) + 1

    def is_proof():
        sample = samples_in(events_of(tmp_path, count, torch.zeros(2)))[0]
        return "digest_partial" not in sample

    assert is_proof()
    monkeypatch.setattr(type(tensors.LIBRARIES["torch"]), "is_on_host", lambda *_: False)
    assert not is_proof()


def test_a_change_that_the_sample_misses_is_no_repeat(place):
    @df.function
    def creep(x, step):
        while x[1] < 300:
            x = x + step
        return x

    step = np.zeros(50_000)
    step[1] = 1
    assert place.read(df.run(creep, place.make(0 * step), place.make(step)))[1] == 300


@pytest.mark.parametrize("shape", [(), (3,), (2, 3), (300, 70), (0, 2)])
def test_a_summary_is_that_of_numpys_array(place, shape):
    array = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    assert summarize(place.make(array)) == summarize(array)
    if array.ndim == 2:
        assert summarize(place.make(array).T) == summarize(array.T)


def test_a_nan_that_the_sample_misses_is_found_on_request(place):
    array = np.ones(50_000)
    array[1] = np.nan
    assert not summarize(place.make(array))["nonfinite"]
    assert summarize(place.make(array), find_nan=True)["nonfinite"]


def test_digests_tell_elements_and_shapes_apart(place):
    datas = [[0.0, 1.0], [-0.0, 1.0], [[0.0, 1.0]], [1.0, 0.0], [0.0], 0.0]
    for take in (digest, lambda x: StateHasher(math.inf).digest([x])):
        first, again = ([take(place.make(data)) for data in datas] for _ in range(2))
        assert first == again and len(set(first)) == len(datas)


def decay_in_while_loop(x, rate, tolerance):
    return df.while_loop(lambda x: x[0] > tolerance, lambda x: x * rate, x)


def decay_by_functions(x, rate, tolerance):
    xp = array_namespace(x)

    def goes_on(state):
        return state[0] < 10**9 and xp.any(xp.greater(state[1], tolerance))

    return df.while_loop(goes_on, lambda s: (s[0] + 1, s[1] * rate), (0, x))


@pytest.mark.parametrize("loop", [decay, decay_in_while_loop, decay_by_functions])
async def test_a_converging_loop_gets_a_forecast(place, loop):
    rate, expected = 1 - 2.0**-12, math.log(1e-30) / math.log(1 - 2.0**-12)
    async with df.Session() as session, session.start(loop, place.make([1]), rate, 1e-30) as run:
        forecast = await until(run, lambda event: event.get("method") == "geometric")
    assert forecast["iteration"] + forecast["iterations_left"] == pytest.approx(expected, rel=0.2)


def test_allclose_is_measured(place, tmp_path):
    if place.name == "strict":
        pytest.skip("the standard has no allclose")
    xp = place.xp

    def halve(x, zero):
        while not xp.allclose(x, zero, atol=1e-3):
            x = x / 2
        return x

    events = events_of(tmp_path, halve, place.make([8]), place.make([0]))
    (comparison,) = samples_in(events)[1]["comparisons"]
    assert (comparison["left"]["max"], comparison["right"]["max"]) == (4, 1e-3)


@pytest.mark.parametrize(
    "way", [df.function, lambda loop: observed(loop)], ids=["frame", "observed"]
)
def test_a_comparison_may_be_a_method(way):
    torch = pytest.importorskip("torch")

    def drift(x):
        while not x.abs().lt(1e-3).all():
            x = x + 1

    report = stopped(
        way(drift), torch.ones(2).double(), watch=df.Watch(stop_on="suspected", grace=0)
    )
    assert (report.cause, *report.history) == ("moving_away", "x.abs() < 0.001")


def observed(function):
    def inside_try(*args):
        try:
            return function(*args)
        finally:
            pass

    return df.function(inside_try)


def test_an_observed_swap_is_suspected_and_is_no_fixed_point(place):
    watch = df.Watch(stop_on="suspected")
    report = stopped(observed(swap), place.make([1, 2]), place.make([3, 4]), watch=watch)
    assert report.cause in ("cycle", "stalled") and report.certainty == "suspected"


async def test_an_observed_loop_shows_its_comparison(place):
    args = observed(decay), place.make([1, -2]), 1 - 2.0**-22, 1e-9
    async with df.Session() as session, session.start(*args) as run:
        sample = await until(run, lambda event: event.get("comparisons"))
    assert sample["observed"] and 1 < sample["comparisons"][0]["left"] <= 2
    assert sample["variables"]["x"]["shape"] == [2]


async def test_the_state_is_a_copy_of_one_boundary(place):
    @df.function
    def count(x, y):
        while x[0] >= 0:
            x += 1
            y += 1

    async with df.Session() as session, session.start(count, *map(place.make, [[0], [0]])) as run:
        await first_event(run, "loop.iteration")
        (state,) = (await run.state()).values()
        seen = place.read(state["x"])
        await until(run, lambda event: event.get("iteration", 0) > seen[0] + 5)
    assert place.read(state["x"]) == place.read(state["y"]) == seen


def test_reads_of_a_device_do_not_grow_with_the_iterations(place, monkeypatch, tmp_path):
    library, reads = type(tensors.library_for(place.make(0))), []
    read = library.to_numpy
    monkeypatch.setattr(library, "is_on_host", lambda *_: False)
    monkeypatch.setattr(library, "to_numpy", lambda *args: reads.append(1) or read(*args))

    @df.function
    def nested(x, one):
        for _ in range(3000):
            y = one
            while y > 0:
                y = y - one
            x = x + one
        return x

    df.run(nested, place.make([0]), place.make(1), log=tmp_path / "events.jsonl")
    assert 0 < len(reads) < 1000


def test_a_cancel_stops_the_calls(place):
    calls = []

    @df.function
    def endless(x):
        for _ in range(10**12):
            x = x + 1
            calls.append(None)

    with pytest.raises(TimeoutError):
        df.run(endless, place.make([0]), timeout=0.3)
    assert calls and not [x for x in threading.enumerate() if x.name.startswith("dataflow")]


def test_no_library_is_imported_for_numpys_runs(tmp_path):
    script = """
import sys, numpy as np, dataflow as df
df.run(lambda x: df.while_loop(lambda x: x.sum() > 1, lambda x: x / 2, x), np.ones(9),
       checkpoint=sys.argv[1], log=sys.argv[1] + ".jsonl")
print(*{"torch", "jax", "cupy", "autograd", "array_api_compat"} & sys.modules.keys())
"""
    command = [sys.executable, "-c", script, tmp_path / "saved"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "\n"
