"""How each of a loop's variables has been behaving."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from dataflow.events import Event, decode_number
from dataflow.termination.laws import Track

Summary = dict[str, Any]
Series = Sequence[tuple[int, Summary]]
Move = tuple[int, int, float]
"""Two iterations, and the change between them."""

_PARTS = ("value", "min", "max", "mean", "least")


def is_nonfinite(summary: Summary) -> bool:
    return bool(summary.get("nonfinite")) or summary.get("value") in ("nan", "inf", "-inf")


def magnitude(summary: Summary) -> float | None:
    ends = [summary["value"]] if "value" in summary else [summary.get("min"), summary.get("max")]
    numbers = [abs(number) for end in ends if (number := decode_number(end)) is not None]
    return max(numbers, default=None)


def is_among(name: str, variables: Sequence[str]) -> bool:
    """Whether it is one of these, or a part of one, as `state[0]` and `self.x` are."""
    return any(name == x or name.startswith((f"{x}[", f"{x}.")) for x in variables)


def series_of(name: str, samples: Sequence[Event]) -> Series:
    return [(s["iteration"], s["variables"][name]) for s in samples if name in s["variables"]]


class Quantity(NamedTuple):
    """One number of a variable's summary, over the last fifteen sixteenths of the loop."""

    name: str
    part: str
    """`value` for a scalar. For an array, a statistic such as `max`, or `element`."""
    dtype: str
    track: Track


def quantities(name: str, samples: Sequence[Event]) -> Iterator[Quantity]:
    """Those of a variable that are finite, and that move."""
    series = [(i, summary) for i, summary in _recent(series_of(name, samples)) if i]
    if len(series) < 4 or series[-1][0] != samples[-1]["iteration"]:
        return
    dtype = series[-1][1].get("dtype", "")
    columns = [(part, [x.get(part) for _, x in series]) for part in _PARTS]
    elements = zip(*(x.get("values", ()) for _, x in series), strict=False)
    for part, column in [*columns, *(("element", [*values]) for values in elements)]:
        numbers = [x for x in map(decode_number, column) if x is not None and math.isfinite(x)]
        if len(numbers) == len(series) and len(set(numbers)) > 1:
            track = [(i, number) for (i, _), number in zip(series, numbers, strict=True)]
            yield Quantity(name, part, dtype, track)


def _recent(series: Series) -> Series:
    return [(i, summary) for i, summary in series if 16 * i >= series[-1][0] or len(series) < 4]


def _is_levelling_off(moves: Sequence[Move]) -> bool:
    """Whether steps in one direction are shrinking, however unevenly they were sampled.

    Each is set against the factor by which the iterations grew, so a logarithm does not level off.
    """
    rates = [abs(step) / max(j - i, 1) for i, j, step in moves]
    gains = [abs(step) / math.log1p(max(j - i, 1) / (abs(i) + 1)) for i, j, step in moves]
    tail = gains[-3:]
    is_shrinking = len(tail) == 3 and tail == sorted(tail, reverse=True)
    return is_shrinking and tail[1] < 0.8 * max(gains) and rates[-1] < 0.4 * max(rates)


def _is_dying_down(moves: Sequence[Move]) -> bool:
    """Whether swings are fading. A few may be small by chance, so all the later ones must be."""
    swings = [abs(step) for _, _, step in moves]
    later, widest = swings[(len(swings) + 1) // 2 :], max(swings)
    return len(later) > 1 and max(later) < 0.4 * widest and max(later[-2:]) < 0.15 * widest


def comes_back(series: Series) -> bool:
    """Whether the variable has left a value and then had it again."""
    values = [summary for summary, _ in itertools.groupby(summary for _, summary in series)]
    return any(value in values[:index] for index, value in enumerate(values))


def pattern(series: Series, latest: Series = ()) -> str | None:
    """In a few words, such as `converging`. `None` if the samples do not tell.

    The samples of `series` may all fall on one point of a cycle, which the `latest` ones then show.
    """
    if broken := list(itertools.takewhile(lambda item: is_nonfinite(item[1]), reversed(series))):
        since = broken[-1][0]
        is_exact = since == 0 or any(i == since - 1 for i, _ in series)
        return f"non-finite since iteration {since:,}" + ("" if is_exact else " or before")
    finite = [(i, summary) for i, summary in _recent(series) if not is_nonfinite(summary)]
    recent = [summary for _, summary in finite]
    if len(recent) < 2 or "type" in recent[-1]:
        return None
    sizes = [math.prod(summary.get("shape", ())) for summary in recent]
    if sizes[-1] > sizes[0] and sizes == sorted(sizes):
        return "growing in size"
    tail = finite[-max(2, len(finite) // 2) :]
    if all(summary == recent[-1] for _, summary in tail):
        between = (summary for i, summary in latest if i >= tail[0][0])
        return "constant" if all(summary == recent[-1] for summary in between) else "oscillating"
    tracks = [
        [(i, x) for i, summary in finite if (x := decode_number(summary.get(key))) is not None]
        for key in ("value", "min", "max", "mean")
    ]
    moves = [[(i, j, b - a) for (i, a), (j, b) in itertools.pairwise(track)] for track in tracks]
    largest = max(moves, key=lambda move: sum(abs(step) for _, _, step in move))
    steps = [step for _, _, step in largest]
    if not any(steps):
        return "changing"
    if min(steps) < 0 < max(steps):
        # A variable that jumps among a few values often has the same one twice.
        return "converging" if _is_dying_down(largest) and not comes_back(finite) else "oscillating"
    if _is_levelling_off(largest):
        return "converging"
    return f"monotonic, {'rising' if max(steps) > 0 else 'falling'}"


def growth(name: str, samples: Sequence[Event]) -> float | None:
    """The variable's magnitude, if it has been growing faster than any power that counters do."""
    sizes = [size for _, x in _recent(series_of(name, samples)) if (size := magnitude(x))]
    if len(sizes) < 4 or not math.isfinite(sizes[-1]) or sizes != sorted(sizes):
        return None
    folds = [math.log(b) - math.log(a) for a, b in itertools.pairwise(sizes)]
    half = len(folds) // 2
    speeding_up = sum(folds[-half:]) > 2 * sum(folds[:half])
    return sizes[-1] if speeding_up and sum(folds) > 2 else None
