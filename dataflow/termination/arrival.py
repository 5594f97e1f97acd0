"""When a curve from another program's log will meet its target."""

import itertools
import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dataflow.termination import stretches
from dataflow.termination.fits import NEVER, Forecast, Point, extrapolate, gathering_forecast
from dataflow.termination.laws import HORIZON
from dataflow.termination.stretches import LEAST, Curve

_CLEAN_FIT = 1e-5
_NOISY_LEAST = 8
_DEPTHS = np.geomspace(1e-3, 1e3, 49)
"""How far past the target a curve's limit may lie, as multiples of the gap that is left."""


class _Fit(NamedTuple):
    error: float
    forecast: Forecast
    tends_to_zero: bool


def forecast(curve: Curve, target: float) -> Forecast | None:
    """By a law that its latest points follow exactly, or else by the best fit through its noise."""
    if len(curve) < LEAST:
        return None
    side = math.copysign(1, curve[-1][1] - target)
    falling = [(iteration, side * value) for iteration, value in curve]
    points = [Point(i, x, side * target) for i, x in stretches.widening(falling, 1.15, LEAST)]
    gaps = [point.gap for point in points]
    is_closing = len(gaps) == LEAST and gaps == sorted({*gaps}, reverse=True) and gaps[-1] > 0
    exact = extrapolate(points) if is_closing else None
    if exact and exact.misfit < _CLEAN_FIT and _is_smooth(falling):
        return exact
    if len(curve) >= _NOISY_LEAST:
        return _through_noise(falling, side * target)
    logs = [gap for point in points if (gap := point.log_gap) is not None]
    return exact or (
        gathering_forecast(points, logs) if is_closing and len(logs) == LEAST else None
    )


def _is_smooth(falling: Curve) -> bool:
    """Four points of a noisy curve may fit a law by chance."""
    values = stretches.values(falling[-12:])
    steps = [a - b for a, b in itertools.pairwise(values[:-1])]
    return all(0 < a / 1.25 < b < 1.25 * a for a, b in itertools.pairwise(steps))


def _through_noise(falling: Curve, target: float) -> Forecast | None:
    levels = _without_spikes(stretches.last(falling, 3 / 4))
    if len(levels) < LEAST or min(stretches.values(levels)) <= target:
        return None
    on_logs = [(iteration, math.log(value - target)) for iteration, value in levels]
    if all(x.slope >= -4 * x.slope_error for x in map(stretches.line_through, (levels, on_logs))):
        return None
    gap = levels[-1][1] - target
    limits = [target - depth * gap for depth in _DEPTHS] + [0.0] * (target > 0)
    with np.errstate(all="ignore"):  # A fit that overflows has no falling slope, and is dropped.
        fits = [fit for limit in limits if limit < target for fit in _fits(levels, target, limit)]
    if not fits:
        return None
    least = min(fit.error for fit in fits)
    plausible = [fit for fit in fits if fit.error <= least * (1 + 9 / (len(levels) - 3))]
    # Noise hides a small limit, and most errors do tend to zero.
    horizon = HORIZON * levels[-1][0]
    _, best, _ = min(
        plausible, key=lambda x: (not x.tends_to_zero, x.forecast.end > horizon, x.error)
    )
    earliest = min(fit.forecast.earliest for fit in plausible)
    return best._replace(earliest=earliest, latest=max(fit.forecast.latest for fit in plausible))


def _without_spikes(levels: Curve) -> Curve:
    values = stretches.values(levels)
    typical = statistics.median(abs(a - b) for a, b in itertools.pairwise(values))
    lowest = itertools.accumulate(values, min)
    peaks = [k for k, low in enumerate(lowest) if values[k] - low > 5 * typical]
    return [x for k, x in enumerate(levels) if all(abs(k - peak) > 1 for peak in peaks)]


def _fits(levels: Curve, target: float, limit: float) -> Iterator[_Fit]:
    """A geometric decay and a power law, both towards this limit."""
    iterations, values = np.array(levels, float).T
    heights = values - limit
    # A positive number's noise is taken to be in proportion to it.
    weights = heights / (values if target >= 0 else np.abs(values).max())
    ys, goal = np.log(heights / heights[-1]), np.log((target - limit) / heights[-1])
    squares = weights**2
    for method, xs in (("geometric", iterations), ("power_law", np.log(iterations))):
        if method == "power_law" and limit < 0 <= target:
            return  # A logarithm in all but name, which fits noise and then plunges past zero.
        middle, level = (squares @ column / squares.sum() for column in (xs, ys))
        breadth = squares @ (xs - middle) ** 2
        slope = squares @ ((xs - middle) * (ys - level)) / breadth
        error = float(squares @ (ys - level - slope * (xs - middle)) ** 2)
        doubt = 2 * np.sqrt(error / (len(xs) - 2) / breadth)
        if slope + doubt < 0:
            ends = middle + (goal - level) / np.array([slope, slope - doubt, slope + doubt])
            ends = ends if method == "geometric" else np.exp(ends)
            end, earliest, latest = np.clip(ends, 0, NEVER).tolist()
            yield _Fit(error, Forecast(end, earliest, latest, method), limit == 0)
