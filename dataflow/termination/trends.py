"""Where one comparison is heading: to a forecast, to trouble, or nowhere that can be told."""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import Literal, NamedTuple

from dataflow.termination.fits import (
    Forecast,
    Point,
    extrapolate,
    fit_line,
    gathering_forecast,
    rough_forecast,
)
from dataflow.termination.laws import Track, distance_left, is_braking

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
    role: Literal["flag", "guard", "idle counter", "idle counter beside a flag"] | None = None
    """A flag shows no trend, and may turn at any time. A guard, such as a test for NaN, is not
    expected to turn. An idle counter is a whole number that has never moved."""
    gap: Track = ()
    """The recent gaps, if they are not closing steadily."""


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
    if len(wide) >= _MIN_POINTS and _levels_off(wide):
        return Outlook(trouble="stalled", gap=_track(wide))
    forecast = extrapolate(recent) if all(rate < 0 for rate in _rates(recent)) else None
    if forecast and not _is_impractical(forecast, recent[-1].iteration, pace):
        return Outlook(forecast)
    if len(wide) < _MIN_POINTS:
        return Outlook()
    if forecast:
        # A pause on the way down fits a slow law over a few samples, and not over all.
        whole = extrapolate(wide) if all(rate < 0 for rate in _rates(wide)) else None
        if whole and whole.misfit < 1e-3 and _is_impractical(whole, recent[-1].iteration, pace):
            return Outlook(forecast, "too_slow", gap=_track(wide))
    if must_hit and points[0].gap < 0 and all(rate > 0 for rate in _rates(points)):
        return Outlook(trouble="stepped_over")
    return _without_steady_progress(wide, pace)._replace(gap=_track(wide))


def _track(points: Sequence[Point]) -> Track:
    """That of the side that moves, if only one does: a far bound would swallow it in rounding."""
    if len({point.high for point in points}) == 1:
        return [(point.iteration, -point.low) for point in points]
    is_fixed = len({point.low for point in points}) == 1
    return [(point.iteration, point.high if is_fixed else point.gap) for point in points]


def _levels_off(points: Sequence[Point]) -> bool:
    """Whether the gap falls to a limit that leaves most of it, as does 0.3 + 1/k."""
    gap = points[-1].gap
    is_slow = gap < points[-_RECENT].gap < 1.2 * gap
    return is_slow and distance_left(_track(points)) < gap / 4


def _rates(points: Sequence[Point]) -> list[float]:
    pairs = itertools.pairwise(points)
    # Side by side, as a far bound would swallow the other side's change in rounding.
    return [((b.high - a.high) - (b.low - a.low)) / (b.iteration - a.iteration) for a, b in pairs]


def _is_impractical(forecast: Forecast, now: float, pace: float) -> bool:
    left = forecast.end - now
    return (left > 1e10 and left * pace > _HOUR) or left * pace > _YEAR


def _without_steady_progress(points: Sequence[Point], pace: float) -> Outlook:
    logs = [gap for point in points if (gap := point.log_gap) is not None and point.low]
    on_logs = len(logs) == len(points)
    ys = logs if on_logs else [float(point.gap) for point in points]
    gaps = [point.gap for point in points]
    # One side may be far below the other and yet gain on it. Two that move in step never meet.
    are_in_step = abs(points[-1].high - points[0].high) > gaps[-1]
    if _is_flat(ys) or (_is_flat(gaps) and (ys[-1] >= ys[0] or are_in_step)):
        return Outlook(trouble="stalled" if ys[-1] > 0 else None)
    rates = _rates(points)
    if all(rate > 0 for rate in rates):
        if is_braking(_track(points)):
            return Outlook()
        if rates[-1] > 10 * rates[0] and rates[-1] > rates[-2] > rates[-3]:
            return Outlook(trouble="diverging")
        if all(0.25 < b / a < 4 for a, b in itertools.pairwise(rates)):
            return Outlook(trouble="moving_away")
    if all(rate <= 0 for rate in rates) and ys[-_RECENT] - ys[-1] > _NEGLIGIBLE * ys[-1]:
        # It is falling by no law that we know. Krylov methods do, ever faster.
        forecast = gathering_forecast(points[-_RECENT:], ys[-_RECENT:]) if on_logs else None
        is_useful = forecast and not _is_impractical(forecast, points[-1].iteration, pace)
        return Outlook(forecast if is_useful else None)
    return _noisy(points, ys, pace, on_logs=on_logs)


def _noisy(points: Sequence[Point], ys: list[float], pace: float, *, on_logs: bool) -> Outlook:
    """For a gap that follows no law. `ys` are the gaps, or their orders of magnitude."""
    line = fit_line([point.iteration for point in points], ys)
    if line.slope < -4 * line.slope_error:
        forecast = rough_forecast(points, line, "geometric" if on_logs else "counter")
        return Outlook(None if _is_impractical(forecast, points[-1].iteration, pace) else forecast)
    # Spikes away from the bound bring it no nearer.
    middle = statistics.median(ys)
    dips = [middle - y for y in ys if y < middle]
    spread = min(line.spread, math.hypot(*dips) / math.sqrt(len(dips)) if dips else math.inf)
    if line.slope < -1.5 * line.slope_error or min(ys[-_RECENT:]) < _OUT_OF_REACH * spread:
        return Outlook()
    rates = _rates(points)
    if rates[-1] < 0 and sum((a > 0) != (b > 0) for a, b in itertools.pairwise(rates)) < 2:
        return Outlook()  # It is no noise, but one long swing, and is on its way back.
    if line.slope > 6 * line.slope_error:
        return Outlook(trouble="moving_away")
    return Outlook(trouble="oscillating")


def _is_flat(gaps: Sequence[float]) -> bool:
    return max(gaps) - min(gaps) <= _NEGLIGIBLE * gaps[-1]
