"""What is wrong with a curve from another program's log, if anything.

A run is sampled ever more sparsely, and tells of its whole state. A log has one number, often
noisy, at every step. So a curve is judged by the medians of stretches of it, against its noise.
`latest` is always its last few values, with none left out.
"""

import itertools
import math
import statistics
from collections.abc import Sequence

from dataflow.termination import stretches
from dataflow.termination.stretches import LEAST, Curve, line_through, values

PATIENCE = 30
"""Slow troubles are judged from so many points on."""

_BLOW_UP = 10
_LITTLE = 0.1
"""A share of the gap. Less progress than this in the latter half of a curve is next to none."""


def trouble(curve: Curve, latest: Sequence[float], target: float) -> str | None:
    """For a curve that has yet to meet its target."""
    if len(curve) < LEAST:
        return None
    side = math.copysign(1, latest[-1] - target)
    gaps = [(iteration, max(side * (value - target), 0)) for iteration, value in curve]
    latest = [max(side * (value - target), 0) for value in latest]
    if worsening := _worsening(gaps, latest):
        return worsening
    if len(gaps) < PATIENCE or not _is_stuck(gaps):
        return None
    swings = (statistics.quantiles(x, n=4) for x in (latest, values(gaps[len(gaps) // 2 :])))
    return "oscillating" if any(high - low > mid / 2 for low, mid, high in swings) else "stalled"


def is_blowing_up(curve: Curve, latest: Sequence[float]) -> bool:
    """For a curve with no target, which may as well be meant to grow."""
    sizes = [(iteration, abs(value)) for iteration, value in curve if value]
    if len(sizes) < LEAST or len({value > 0 for value in values(curve) if value}) > 1:
        return False
    latest, levels = [*map(abs, latest)], values(stretches.even(sizes, 20))
    if not _has_blown_up(sizes, latest):
        return False
    if min(levels) < levels[0] / 2 and min(latest[-3:]) > _BLOW_UP * levels[0]:
        return True  # It was on its way down.
    # Scores and counts grow too, but not for long at a geometric rate.
    early, middle, late = map(math.log, values(stretches.even(sizes, 4))[1:])
    return late - middle > max(0.8 * (middle - early), 1) and levels[-1] > 100 * levels[0]


def direction(curve: Curve, latest: Sequence[float]) -> str | None:
    """`falling`, `rising` or `level`, of late."""
    if len(curve) < LEAST:
        return None
    half = stretches.last(curve, 1 / 2)
    line, levels = line_through(half), values(half)
    is_slope = abs(line.slope) > 3 * line.slope_error or sorted(levels) in (levels, levels[::-1])
    if is_slope and abs(levels[-1] - levels[0]) > abs(levels[0]) / 1000:
        return "rising" if line.slope > 0 else "falling"
    before = values(curve[len(curve) // 2 : -max(len(curve) // 8, 1)])
    reach = max(before) - min(before) + abs(levels[0]) / 1000
    if min(latest[-3:]) > max(before) + reach:
        return "rising"
    return "falling" if max(latest[-3:]) < min(before) - reach else "level"


def _has_blown_up(gaps: Curve, latest: Sequence[float]) -> bool:
    """Whether it is far worse than it has been, with its progress lost, and is not mending."""
    levels = values(stretches.even(gaps, 20))
    far = _BLOW_UP * min(levels)
    is_worse_than_ever = min(latest[-3:]) > max(far, 2 * levels[0])
    has_relapsed = len(gaps) >= PATIENCE and min(latest) > max(far, levels[0] / 2)
    return (is_worse_than_ever or has_relapsed) and latest[-1] > max(*latest, *levels) / 4


def _worsening(gaps: Curve, latest: Sequence[float]) -> str | None:
    half = stretches.last(gaps, 1 / 2)
    line, levels = line_through(half), values(half)
    first, middle, last = levels[0], levels[len(levels) // 2], levels[-1]
    is_receding = line.slope > 6 * line.slope_error and last > max((1 + _LITTLE) * first, middle)
    if is_receding and last < 2.5 * first:
        return "moving_away" if len(gaps) >= PATIENCE else None
    is_diverging = (is_receding and len(gaps) >= PATIENCE) or _has_blown_up(gaps, latest)
    return "diverging" if is_diverging else None


def _is_stuck(gaps: Curve) -> bool:
    quarters = [values(gaps[len(gaps) * k // 4 : len(gaps) * (k + 1) // 4]) for k in (1, 2, 3)]
    gap = statistics.median(quarters[-1])
    if min(*quarters[1], *quarters[2]) <= _LITTLE * gap:
        return False  # Its noise may yet carry it there.
    if _is_level(stretches.last(gaps, 1 / 2), _LITTLE * gap):
        return True
    if _is_level(stretches.last(gaps, 3 / 4), gap / 4):
        return True
    return _levels_off(gaps, gap) or _swings_in_place(quarters)


def _is_level(levels: Curve, tolerance: float) -> bool:
    """Whether it shows no progress, and its noise could not hide much."""
    line, span = line_through(levels), levels[-1][0] - levels[0][0]
    doubt = 3 * line.slope_error
    return line.slope >= -doubt and (doubt - line.slope) * span < tolerance


def _levels_off(gaps: Curve, gap: float) -> bool:
    """Whether its steps are small, and shrink so that in sum they will leave most of the gap."""
    half = values(stretches.last(gaps, 1 / 2))
    if max(half) - min(half) > _LITTLE * gap:
        return False
    # A steady fall may lie under a start that is still fading, so the last half must slow too.
    early, middle, late = values(stretches.even(gaps[len(gaps) // 2 :], 3))
    if middle - late > 0.9 * (early - middle) > 0:
        return False
    steps = [a - b for a, b in itertools.pairwise(values(stretches.widening(gaps, 2, 3)))]
    if len(steps) < 2 or steps[0] <= max(steps[1], 0):
        return False
    return steps[1] ** 2 / (steps[0] - steps[1]) < gap / 4


def _swings_in_place(quarters: Sequence[Sequence[float]]) -> bool:
    """Whether it swings widely, and keeps turning back at the same two places."""
    deciles = [statistics.quantiles(quarter, n=10) for quarter in quarters]
    lows, highs = [x[0] for x in deciles], [x[-1] for x in deciles]
    swing = min(highs) - max(lows)
    drift = max(max(ends) - min(ends) for ends in (lows, highs))
    return len(quarters[0]) >= PATIENCE / 2 and drift < min(swing, lows[-1]) / 10
