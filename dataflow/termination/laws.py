"""How a number that is sampled over a loop's life departs from a steady law.

A steady law is a constant plus a power of the iteration, as in a count, a sum of 1/k or an error
that falls like 1/k. Its *exponent* settles down. Where the exponent moves ever faster instead, the
number is gathering speed or braking, and its past says little of its future.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

Track = Sequence[tuple[float, float]]
"""A number at rising iterations, all after the first."""

HORIZON = 100
"""What would take more than this many times the loop's iterations so far is not waited for."""

_POINTS = 6
_SURGE = 100


class Bend(NamedTuple):
    """How a track's exponent is changing."""

    exponent: float
    """The latest: 1 for a straight line, and 0 for a logarithm."""
    change: float
    """Its change while the iteration grows by a factor of e."""
    growth: float
    """The power of the iteration with which that change grows."""

    def reaches(self, change: float) -> bool:
        """Whether the change will be this large within the horizon."""
        return abs(self.change) * float(HORIZON ** min(max(self.growth, 0), 20)) >= change


def bend(track: Track) -> Bend | None:
    """`None` unless the track is smooth, and its exponent has kept moving one way."""
    found = _exponents(track[-_POINTS:])
    if len(found) < _POINTS - 2:
        return None
    changes = [((s + t) / 2, (q - p) / (t - s)) for (s, p), (t, q) in itertools.pairwise(found)]
    (_, first), (_, second), (_, third) = changes
    if first * third <= 0 or second * third <= 0:
        # A new bend may be taking over from what is left of an old one.
        is_new = (second - first) * third > 0 and (third - second) * third > 0
        return Bend(found[-1][1], third, 1) if is_new else None
    growths = (math.log(b / a) / (t - s) for (s, a), (t, b) in itertools.pairwise(changes))
    return Bend(found[-1][1], third, min(growths))


def is_gathering_speed(track: Track) -> bool:
    """As does what escapes from an unstable point, however small a part of the number that is."""
    if (found := bend(track)) and found.change > 0 and found.growth > 0 and found.reaches(1):
        return True
    latest = [exponent for _, exponent in _exponents(track[-4:])]
    if len(latest) == 2 and 3 < latest[0] < latest[1]:
        return True
    # If it swings as it grows, only the size of its steps shows that.
    steps = [(j, abs(b - a)) for (_, a), (j, b) in itertools.pairwise(track)]
    early = [step for iteration, step in steps if 4 * iteration <= steps[-1][0]]
    return len(early) > 1 and max(step for _, step in steps[-3:]) > _SURGE * max(early)


def is_braking(track: Track) -> bool:
    """Whether it is losing speed as no steady law does, so that it will turn or level off."""
    found = bend(track)
    # A steady law with a late start also bends, but that fades like 1/k.
    return bool(found and found.change < 0 and found.growth > -0.5 and found.reaches(0.02))


def distance_left(track: Track) -> float:
    """How far it will yet move, if it nears a limit by a steady law. Otherwise infinity."""
    powers = [exponent for _, exponent in _exponents(track[-_POINTS:])]
    if not powers or max(powers) > -0.1 or max(powers) - min(powers) > 0.02:
        return math.inf
    (before, earlier), (now, latest) = track[-2:]
    return abs(latest - earlier) / math.expm1(min(powers[-1] * math.log(before / now), 700))


def logarithms(track: Track) -> Track:
    return [(iteration, math.log(abs(value))) for iteration, value in track if value]


def _exponents(track: Track) -> list[tuple[float, float]]:
    """For each three points in a row: the log of the iteration, and the power that fits them.

    There are none unless the track moves one way.
    """
    steps = [float(b) - float(a) for (_, a), (_, b) in itertools.pairwise(track)]
    if not all(0 < abs(step) < math.inf and (step > 0) == (steps[0] > 0) for step in steps):
        return []
    times = [math.log(iteration) for iteration, _ in track]
    found = []
    for index in range(len(track) - 2):
        first, second, third = times[index : index + 3]
        before, after = second - first, third - second
        if not (before and after):
            return []
        target = math.log(abs(steps[index + 1])) - math.log(abs(steps[index]))
        target += math.log(before / after)
        power = 1.0
        for _ in range(20):
            uneven = _log_mean_rise(power * after) - _log_mean_rise(power * before)
            power = (target - uneven) / ((before + after) / 2)
        found.append(((first + second + third) / 3, power))
    return found


def _log_mean_rise(span: float) -> float:
    """The log of the mean of exp over an interval of this length around zero."""
    span = abs(span)
    return span / 2 + math.log(-math.expm1(-span) / span) if span else 0.0
