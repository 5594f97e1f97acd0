"""Reasons not to trust a bad trend yet: something in the loop's state is on course to break it."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from dataflow.events import Event
from dataflow.termination import laws
from dataflow.termination.fits import Point, extrapolate, fit_line
from dataflow.termination.laws import Track
from dataflow.termination.variables import Quantity, is_among, magnitude, quantities

HUGE = 1e12
_RANGES = {x: x for x in ("float", "float16", "float32", "float64")} | {"bfloat16": "float32"}
"""For each dtype of floats, one of NumPy's that reaches as far."""
_SMALL = 1e-3
"""A change of this size counts as small, whatever the size of the state."""
_OVERFLOW_HORIZON, _OVERFLOW_SECONDS = 20, 10.0
_MISFIT, _MISFIT_IF_ESTIMATED = 0.01, 0.1
"""How far from straight a line may be. An estimated count of iterations bends it by itself."""


class Prospects:
    """What the numbers in a loop's state are heading for."""

    def __init__(self, entered: Event, samples: Sequence[Event]) -> None:
        # Through an effect, any variable may come to matter.
        names = [
            name
            for name in samples[-1]["variables"]
            if entered.get("effects") or is_among(name, entered.get("watched", ()))
        ]
        self._quantities = [found for name in names for found in quantities(name, samples)]
        self._thresholds = entered.get("thresholds", {})
        self._now, self._is_estimated = samples[-1]["iteration"], samples[-1].get("estimated")
        first = (samples[0]["variables"].get(name, {}) for name in names)
        sizes = (magnitude(x) or 0 for x in first if not x.get("dtype", "").startswith("int"))
        self._scale = max(filter(math.isfinite, sizes), default=0)

    def is_escaping(self, gap: Track, *, is_unfelt: bool) -> bool:
        """Whether something gathers speed and is still small, or shows that it will level off.

        That is how a plateau ends, and how growth begins that later turns. If the condition has
        not felt it at all, it may be of nearly any size.
        """
        for track in filter(laws.is_gathering_speed, [gap, *(x.track for x in self._quantities)]):
            values = [value for _, value in track]
            found, of_logs = laws.bend(track), laws.bend(logs := laws.logarithms(track))
            is_convex = found is None or found.exponent > 1
            # A gentle bend that has already moved the state is no escape, but slow growth.
            small = self._scale if found is None or found.exponent > 2.5 else self._scale / 10
            if max(values) - min(values) < (
                HUGE if is_unfelt and is_convex else max(small, _SMALL)
            ):
                return True
            if is_convex and of_logs and of_logs.exponent < 1 and laws.is_braking(logs):
                return True
        return False

    def nears_threshold(self) -> bool:
        """Whether a number is near zero, a value that the loop tests, or its type's end."""
        for quantity in self._quantities:
            for threshold in [*self._thresholds.get(quantity.name, ()), *_integer_ends(quantity)]:
                if self._arrives(quantity.track, threshold):
                    return True
            if quantity.part == "value" and self._arrives(quantity.track, 0, "counter"):
                return True
        return False

    def is_settling(self) -> bool:
        """Whether a number is converging at a geometric rate, and has not yet arrived."""
        return any(laws.is_braking(quantity.track) for quantity in self._quantities)

    def is_cooling(self) -> bool:
        """Whether a scalar, such as a step size, decays at a geometric rate and still matters."""
        return any(
            abs(track[0][1]) / HUGE < abs(track[-1][1]) < abs(track[0][1]) and _log_rate(track)
            for track in (x.track for x in self._quantities if x.part == "value")
        )

    def overflows_soon(self, pace: float, *, into_nan: bool) -> bool:
        """NaN comes of two infinities, so for that more than one number must grow."""
        waits = self._waits(lambda limits: float(limits.max))
        soon = [
            x for x in waits if x < _OVERFLOW_HORIZON * self._now and x * pace < _OVERFLOW_SECONDS
        ]
        return len(soon) > into_nan

    def outgrows(self, gap: float) -> bool:
        """Whether a float will soon be so large that a gap of this size is lost in its rounding."""
        waits = self._waits(lambda limits: gap / float(limits.eps))
        return any(0 < wait < _OVERFLOW_HORIZON * self._now for wait in waits)

    def drifting_table(self) -> str | None:
        """The name of an array or a container whose extreme moves steadily away from zero."""
        misfit = _MISFIT_IF_ESTIMATED if self._is_estimated else _MISFIT
        for quantity in (x for x in self._quantities if x.part in ("min", "max")):
            (_, first), (_, last) = quantity.track[0], quantity.track[-1]
            if (last - first) * last > 0 and _slope(quantity.track, misfit):
                return quantity.name
        return None

    def _waits(self, size: Callable[[np.finfo[Any]], float]) -> Iterator[float]:
        """The iterations that each float which grows geometrically needs to reach a size."""
        for quantity in self._quantities:
            rate = _log_rate(quantity.track) if quantity.dtype in _RANGES else None
            if rate and rate > 0:
                goal = size(np.finfo(_RANGES[quantity.dtype]))
                yield (math.log(goal) - math.log(abs(quantity.track[-1][1]))) / rate

    def _arrives(self, track: Track, threshold: float, method: str | None = None) -> bool:
        is_above = track[-1][1] > threshold
        lately = [value for iteration, value in track if 2 * iteration >= self._now]
        if (lately[0] > threshold) != is_above and _slope(track):
            return True  # What follows from that takes time to show.
        points = [
            Point(iteration, *((value, threshold) if is_above else (threshold, value)))
            for iteration, value in track[-4:]
        ]
        forecast = extrapolate(points) if all(point.gap > 0 for point in points) else None
        if forecast is None or method not in (None, forecast.method):
            return False
        return bool(forecast.end < laws.HORIZON * self._now)


def _integer_ends(quantity: Quantity) -> list[int]:
    """NumPy's integers wrap round."""
    if quantity.dtype.removeprefix("u") not in ("int8", "int16", "int32", "int64"):
        return []
    limits = np.iinfo(quantity.dtype)
    return [int(limits.min), int(limits.max)]


def _log_rate(track: Track) -> float | None:
    """The rate at which a number's size grows, if it grows or decays geometrically."""
    logs = laws.logarithms(track)
    return _slope(logs) if len(logs) == len(track) else None


def _slope(track: Track, misfit: float = _MISFIT) -> float | None:
    """That of a track that keeps close to a straight line."""
    line = fit_line(*zip(*track, strict=True))
    return line.slope if line.misfit < misfit else None
