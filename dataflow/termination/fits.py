"""Extrapolates the two sides of a comparison to the iteration at which they meet."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

NEVER = 1e300
_SMALLEST_FLOAT = 5e-324
_GOOD_FIT = 0.01


class Point(NamedTuple):
    """A sample of a comparison, turned so that the loop goes on while `high` is above `low`."""

    iteration: float
    high: float
    low: float

    @property
    def gap(self) -> float:
        return self.high - self.low

    @property
    def log_gap(self) -> float | None:
        """The gap in orders of magnitude, if both sides have one sign. A float decays to 0."""
        high, low = (self.high, self.low) if self.low >= 0 else (-self.low, -self.high)
        if high <= 0 or low < 0 or (low == 0 and type(high) is int):
            return None
        return math.log(high) - math.log(low or _SMALLEST_FLOAT)


class Line(NamedTuple):
    """A straight line fitted to samples, and how well it fits."""

    slope: float
    misfit: float
    """The share of the variance that the line does not explain."""
    spread: float
    """The standard deviation about the line."""
    slope_error: float
    last: float
    """The line's value at the last point."""


class Forecast(NamedTuple):
    """The iteration at which a loop is expected to end, with a range around it."""

    end: float
    """The iteration at which the loop is expected to end."""
    earliest: float
    latest: float
    method: str
    misfit: float = 0.0
    is_upper_bound: bool = False
    """Another part of the condition, which shows no trend, could end the loop first."""


def fit_line(xs: Sequence[float], ys: Sequence[float]) -> Line:
    count = len(xs)
    scale = max(map(abs, ys)) or 1.0  # Keeps the squares in range.
    mean_x, mean_y = sum(xs) / count, sum(y / scale for y in ys) / count
    xx = xy = yy = 0.0
    for x, y in zip(xs, ys, strict=True):
        dx, dy = x - mean_x, y / scale - mean_y
        xx, xy, yy = xx + dx * dx, xy + dx * dy, yy + dy * dy
    slope = xy / xx
    residual = max(yy - slope * xy, 0.0)
    spread = math.sqrt(residual / max(count - 2, 1)) * scale
    last = (mean_y + slope * (xs[-1] - mean_x)) * scale
    return Line(slope * scale, residual / yy if yy else 1.0, spread, spread / math.sqrt(xx), last)


def _same(x: float) -> float:
    return x


def _exp(x: float) -> float:
    return math.exp(min(x, math.log(NEVER)))


Transform = Callable[[float], float]

# Each model is a straight line: (name, on the log gap?, iteration -> x, x -> iteration).
_MODELS: list[tuple[str, bool, Transform, Transform]] = [
    ("counter", False, _same, _same),
    ("geometric", True, _same, _same),
    ("power_law", True, math.log, _exp),
    ("logarithmic", False, math.log, _exp),
]


def extrapolate(points: Sequence[Point]) -> Forecast | None:
    """The forecast of the model that fits best, for a gap that closes from point to point."""
    best = None
    logs = None
    for method, on_logs, forward, backward in _MODELS:
        if on_logs and logs is None:
            logs = [gap for point in points if (gap := point.log_gap) is not None]
        ys = logs if on_logs else [point.gap for point in points]
        if ys is None or len(ys) < len(points):
            continue
        forecast = _follow([forward(p.iteration) for p in points], ys, method, backward)
        if forecast and (best is None or forecast.misfit < best.misfit):
            best = forecast
        if best and best.misfit < 1e-9:
            return best
    limited = _approach_to_limit(points)
    if limited and (best is None or limited.misfit < best.misfit / 100):
        best = limited
    return best if best and best.misfit < _GOOD_FIT else None


def _follow(xs: list[float], ys: list[float], method: str, backward: Transform) -> Forecast | None:
    """Go on at the latest slope. The earlier slopes give the range."""
    slopes = [(ys[i + 1] - ys[i]) / (xs[i + 1] - xs[i]) for i in range(len(xs) - 1)]
    if max(slopes) >= 0:
        return None
    ends = [min(backward(xs[-1] - ys[-1] / slope), NEVER) for slope in slopes]
    # The slope may go on drifting as it has, so the range is mirrored about the estimate.
    now, margin = backward(xs[-1]), max(abs(end - ends[-1]) for end in ends)
    earliest = max(ends[-1] - margin, (now + min(ends)) / 2)
    return Forecast(ends[-1], earliest, ends[-1] + margin, method, fit_line(xs, ys).misfit)


def _approach_to_limit(points: Sequence[Point]) -> Forecast | None:
    """Geometric convergence to a limit just past the bound, as in `while x < 0.999`."""
    if len(points) < 4:
        return None
    first, middle, last = points[-3:]
    before, after = middle.iteration - first.iteration, last.iteration - middle.iteration
    if not first.gap > middle.gap > last.gap > 0:
        return None
    ratio = (middle.gap - last.gap) / (first.gap - middle.gap)
    if ratio >= after / before:
        return None
    slow, fast = 1e-12 / before, 700 / max(before, after)
    for _ in range(40):  # The ratio of the two drops falls as the rate rises.
        rate = math.sqrt(slow * fast)
        too_slow = -math.expm1(-rate * after) / math.expm1(rate * before) > ratio
        slow, fast = (rate, fast) if too_slow else (slow, rate)
    beyond = (middle.gap - last.gap) / math.expm1(rate * after) - last.gap
    if not beyond > 1e-6 * last.gap:
        return None
    ys = [math.log1p(point.gap / beyond) for point in points]
    return _follow([point.iteration for point in points], ys, "geometric", _same)


def gathering_forecast(points: Sequence[Point], logs: Sequence[float]) -> Forecast | None:
    """Go on at the latest geometric rate, if that is faster than the first."""
    xs: list[float] = [point.iteration for point in points]
    first, last = ((logs[i + 1] - logs[i]) / (xs[i + 1] - xs[i]) for i in (0, -2))
    return _follow(xs, [*logs], "geometric", _same) if last < first else None


def rough_forecast(points: Sequence[Point], line: Line, method: str) -> Forecast:
    """The forecast of a falling line through noisy points."""
    now = points[-1].iteration
    steep, gentle = line.slope - 2 * line.slope_error, line.slope + 2 * line.slope_error
    return Forecast(
        end=now + max(line.last, 0) / -line.slope,
        earliest=now + max(line.last - 2 * line.spread, 0) / -steep,
        latest=now + (max(line.last, 0) + line.spread) / -gentle if gentle < 0 else NEVER,
        method=method,
        misfit=line.misfit,
    )
