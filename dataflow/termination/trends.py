"""Where one comparison is heading: to a forecast, to trouble, or nowhere that can be told."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from dataflow.termination.fits import (
    Forecast,
    Point,
    extrapolate,
    fit_line,
    gathering_forecast,
    rough_forecast,
)

_RECENT = 4
_MIN_POINTS = 6
_NEGLIGIBLE = 1e-3
"""A gap that changes by less than this share of itself over the window has stalled."""
_OUT_OF_REACH = 15
"""Noise will not close a gap of this many standard deviations."""

_HOUR, _YEAR = 3600, 365 * 86400


class Outlook(NamedTuple):
    """Where a comparison is heading: a forecast, a kind of trouble, or neither."""

    forecast: Forecast | None = None
    trouble: str | None = None
    comparison: int | None = None
    """The index of the comparison that it is about."""


def window(points: Sequence[Point]) -> Sequence[Point]:
    """The samples of the last fifteen sixteenths of the loop: its start says little of its end."""
    return [point for point in points if 16 * point.iteration >= points[-1].iteration]


def trend(points: Sequence[Point], pace: float, *, must_hit: bool) -> Outlook:
    """`pace` is in seconds an iteration. `must_hit` marks `!=`, whose gap may have either sign."""
    wide = window(points)
    finite = [math.isfinite(point.gap) for point in wide]
    if not all(finite[-_RECENT:]):
        # An infinity that was there from the start is more likely a bound that is not yet set.
        is_unset = all(math.isinf(point.gap) for point in points)
        return Outlook(trouble=None if any(finite) or is_unset else "nan_or_infinity")
    if must_hit and points[-1].gap < 0:
        points = [Point(p.iteration, p.low, p.high) for p in points]
    wide = [point for point in window(points) if point.iteration and math.isfinite(point.gap)]
    if len(wide) < 3:
        return Outlook()
    recent = wide[-_RECENT:]
    forecast = extrapolate(recent) if all(rate < 0 for rate in _rates(recent)) else None
    if forecast and not _is_impractical(forecast, recent[-1].iteration, pace):
        return Outlook(forecast)
    if len(wide) < _MIN_POINTS:
        return Outlook()
    if forecast:
        # A pause on the way down fits a slow law over a few samples, and not over all.
        whole = extrapolate(wide) if all(rate < 0 for rate in _rates(wide)) else None
        if whole and whole.misfit < 1e-3 and _is_impractical(whole, recent[-1].iteration, pace):
            return Outlook(forecast, "too_slow")
    if must_hit and points[0].gap < 0 and all(rate > 0 for rate in _rates(points)):
        return Outlook(trouble="stepped_over")
    return _without_steady_progress(wide, pace)


def _rates(points: Sequence[Point]) -> list[float]:
    pairs = itertools.pairwise(points)
    # Side by side, as a far bound would swallow the other side's change in rounding.
    return [((b.high - a.high) - (b.low - a.low)) / (b.iteration - a.iteration) for a, b in pairs]


def _is_impractical(forecast: Forecast, now: int, pace: float) -> bool:
    left = forecast.end - now
    return (left > 1e10 and left * pace > _HOUR) or left * pace > _YEAR


def _without_steady_progress(points: Sequence[Point], pace: float) -> Outlook:
    logs = [gap for point in points if (gap := point.log_gap) is not None and point.low]
    on_logs = len(logs) == len(points)
    ys = logs if on_logs else [float(point.gap) for point in points]
    gaps = [point.gap for point in points]
    if _is_flat(ys) or (_is_flat(gaps) and ys[-1] >= ys[0]):
        return Outlook(trouble="stalled" if ys[-1] > 0 else None)
    rates = _rates(points)
    if all(rate > 0 for rate in rates):
        return Outlook(trouble=_moving_away(points, rates))
    if all(rate <= 0 for rate in rates) and ys[-_RECENT] - ys[-1] > _NEGLIGIBLE * ys[-1]:
        # It is falling by no law that we know. Krylov methods do, ever faster.
        forecast = gathering_forecast(points[-_RECENT:], ys[-_RECENT:]) if on_logs else None
        is_useful = forecast and not _is_impractical(forecast, points[-1].iteration, pace)
        return Outlook(forecast if is_useful else None)
    line = fit_line([point.iteration for point in points], ys)
    if line.slope < -4 * line.slope_error:
        forecast = rough_forecast(points, line, "geometric" if on_logs else "counter")
        return Outlook(None if _is_impractical(forecast, points[-1].iteration, pace) else forecast)
    if line.slope < -line.slope_error or min(ys[-_RECENT:]) < _OUT_OF_REACH * line.spread:
        return Outlook()
    return Outlook(trouble="moving_away" if line.slope > 6 * line.slope_error else "oscillating")


def _is_flat(gaps: Sequence[float]) -> bool:
    return max(gaps) - min(gaps) <= _NEGLIGIBLE * gaps[-1]


def _moving_away(points: Sequence[Point], rates: list[float]) -> str | None:
    middles = [(a.iteration + b.iteration) / 2 for a, b in itertools.pairwise(points)]
    braking = fit_line(middles, rates)
    if braking.slope < 0 and braking.misfit < 0.02 and rates[-1] < rates[0] * (1 - 1e-6):
        return None  # It is slowing down steadily, so it will turn.
    if rates[-1] > 10 * rates[0] and rates[-1] > rates[-2] > rates[-3]:
        return "diverging"
    is_smooth = all(0.25 < b / a < 4 for a, b in itertools.pairwise(rates))
    return "moving_away" if is_smooth else None
