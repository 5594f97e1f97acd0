"""Verdicts and forecasts for the curves that other programs log."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dataflow.logs.foreign import Measurement, Metric
from dataflow.termination.logged import LoggedLoops

U = np.linspace(0, 1, 600)
AHEAD = np.linspace(1, 100, 60_000)


def judged(values, target, first=0):
    loops = LoggedLoops(Metric("step", "loss", target), ["log"], print)
    for step, value in enumerate(values, first):
        loops.read(Measurement("log", "loss", step, float(value), None))
    (loop,) = loops.live()
    return loop


def noisy(values, noise, seed):
    return values * np.exp(noise * np.random.default_rng(seed).normal(size=len(values)))


@pytest.mark.parametrize(("noise", "factor"), [(0, 1.05), (0.01, 1.5), (0.1, 4)])
@pytest.mark.parametrize(
    ("curve", "target"),
    [
        (lambda u: np.exp(-6 * u), 1e-6),
        (lambda u: 1 / (1 + 100 * u), 1e-3),
        (lambda u: 0.3 + 2 * np.exp(-2 * u), 0.35),
        (lambda u: 0.1 + 0.4 * u, 0.95),
        (lambda u: -100 - 900 * np.exp(-2 * u), -120),
        (lambda u: 5 * np.exp(-30 * u) + np.exp(-0.7 * u), 0.01),
        (lambda u: np.exp(-3 * u) * (1 + 30 * np.exp(-(((u - 0.7) / 0.02) ** 2))), 1e-3),
    ],
)
def test_a_healthy_curve_gets_a_forecast(curve, target, noise, factor):
    has_arrived = (curve(AHEAD) - target) * (curve(0) - target) <= 0
    needed = (AHEAD[has_arrived.argmax()] - 1) * len(U)
    for seed in range(3):
        loop = judged(noisy(curve(U), noise, seed), target)
        assert loop.verdict is None
        assert 1 / factor < loop.forecast["iterations_left"] / needed < factor


@pytest.mark.parametrize("noise", [0, 0.02])
@pytest.mark.parametrize(
    ("values", "target", "cause"),
    [
        (0.5 + 2 * np.exp(-20 * U), 0.01, "stalled"),
        (0.5 - 0.4 * np.exp(-15 * U), 0.95, "stalled"),
        (2 + np.sin(200 * U), 0.1, "oscillating"),
        (np.resize([1.0, 3.0], 5000), 0.1, "oscillating"),
        (1 + 3 * U, 0.1, "moving_away"),
        (10.0 ** np.arange(8), 0.1, "diverging"),
        (10.0 ** np.arange(300), None, "diverging"),
        (np.exp(-4 * U) + np.exp(90 * (U - 0.9)), 1e-3, "diverging"),
        (np.exp(-4 * U) + np.exp(90 * (U - 0.9)), None, "diverging"),
        (np.array([3, 2, np.nan]), None, "nan_or_infinity"),
        (np.array([3, 0.01, np.inf]), 0.1, "nan_or_infinity"),
        (np.array([3, np.inf, 2, np.inf]), None, None),
        (np.array([np.inf, np.inf]), 0.1, None),
        (0.5 + 2 * np.exp(-20 * U), None, None),
        (0.01 + 500 * U**2, None, None),
        (200 / (1 + np.exp(5 - 10 * U)), None, None),
        (0.5 + np.exp(-20 * U), 0.499, None),
    ],
)
def test_causes(values, target, cause, noise):
    if target == 0.499 and not noise:
        cause = "stalled"  # Only noise could carry it there.
    verdict = judged(noisy(values, noise, 0), target).verdict
    assert (verdict and (verdict.certainty, verdict.cause)) == (cause and ("suspected", cause))


def test_a_resumed_run_is_judged_by_the_steps_that_it_logged():
    loop = judged(0.99 ** np.arange(10_000), 1e-50, first=1_000_000)
    assert loop.forecast["iterations_left"] == pytest.approx(
        np.log(1e-50) / np.log(0.99) - 9999, 1e-3
    )


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.lists(st.floats() | st.floats(0, 3), min_size=1, max_size=12),
    st.none() | st.floats(allow_nan=False, allow_infinity=False) | st.just(0.0),
    st.sampled_from([1, 2, 7]),
    st.sampled_from([list, sorted, lambda values: sorted(values, reverse=True)]),
    st.sampled_from([0, 10**15]),
)
@pytest.mark.filterwarnings("error")
def test_any_numbers_can_be_judged(values, target, repeats, order, first):
    loop = judged(order(np.repeat(values, repeats).tolist()), target, first)
    forecast = loop.as_json()["forecast"]
    assert forecast is None or forecast["iterations_range"][0] <= forecast["iterations_left"]
    assert loop.trend in (None, "falling", "rising", "level", "oscillating", "non-finite")
    assert loop.verdict is None or "`loss`" in str(loop.report)
