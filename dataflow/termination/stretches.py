"""A noisy curve, reduced to the medians of stretches of it.

If a stretch moves one way, its median is a point of the curve. So a clean curve stays exact.
"""

import itertools
import statistics
from collections.abc import Sequence

from dataflow.termination.fits import Line, fit_line

Curve = Sequence[tuple[float, float]]
"""Finite values by iteration, in order and evenly spread."""

LEAST = 4
"""So many points are needed to tell anything."""


def even(curve: Curve, count: int) -> Curve:
    return _middles(curve, sorted({round(len(curve) * k / count) for k in range(count + 1)}))


def last(curve: Curve, share: float) -> Curve:
    """The latest part, in stretches of a twentieth of the whole."""
    return even(curve[-max(round(share * len(curve)), LEAST) :], round(20 * share))


def widening(curve: Curve, ratio: float, count: int) -> Curve:
    """The latest stretches, each so many times as far along as the one before."""
    ends = [len(curve)]
    while len(ends) <= count and ends[-1]:
        ends.append(min(int(ends[-1] / ratio), ends[-1] - 1))
    return [(iteration, value) for iteration, value in _middles(curve, ends[::-1]) if iteration]


def values(curve: Curve) -> list[float]:
    return [value for _, value in curve]


def line_through(curve: Curve) -> Line:
    return fit_line([iteration for iteration, _ in curve], values(curve))


def _middles(curve: Curve, ends: Sequence[int]) -> Curve:
    odd = (curve[start + 1 - (end - start) % 2 : end] for start, end in itertools.pairwise(ends))
    return [(part[len(part) // 2][0], statistics.median(values(part))) for part in odd]
