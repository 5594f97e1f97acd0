"""Where a whole condition is heading, from the trends of its comparisons."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from dataflow.events import Event, decode_number
from dataflow.termination.fits import Forecast, Point
from dataflow.termination.trends import Outlook, trend

_TESTS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}


def condition_outlook(logic: Any, samples: Sequence[Event]) -> Outlook:
    """When the condition will turn false. A counter that will end the loop clears any trouble."""
    # The logic may name a comparison many times.
    judge = functools.cache(functools.partial(_leaf, samples, pace(samples)))
    return _turning(logic, False, "any", judge)


def pace(samples: Sequence[Event]) -> float:
    """The recent seconds an iteration."""
    first, last = samples[max(len(samples) - 4, 0)], samples[-1]
    trips = last["iteration"] - first["iteration"]
    return float((last["elapsed"] - first["elapsed"]) / trips) if trips else 0.0


def sides(comparison: dict[str, Any], quantifier: str = "any") -> tuple[float, float] | None:
    """Both sides as numbers. An array counts by the element that decides `any` or `all` of it."""
    left, right = comparison["left"], comparison["right"]
    if type(left) is dict or type(right) is dict:
        uneven = [
            side
            for side in (left, right)
            if type(side) is dict and side.get("min") != side.get("max")
        ]
        if len(uneven) == 2 or comparison["op"] in ("==", "!="):
            return None
        largest = (quantifier == "any") == (comparison["op"] in (">", ">="))
        left = left.get("max" if largest else "min") if type(left) is dict else left
        right = right.get("min" if largest else "max") if type(right) is dict else right
    left, right = decode_number(left), decode_number(right)
    return None if left is None or right is None else (left, right)


def is_made(comparison: dict[str, Any]) -> bool:
    """Whether the loop has come to this comparison, and both of its sides could be read."""
    return {"type": "NoneType"} not in comparison.values()


def holds(comparison: dict[str, Any]) -> bool:
    pair = sides(comparison)
    return pair is not None and bool(_TESTS[comparison["op"]](*pair))


def _leaf(samples: Sequence[Event], pace: float, index: int, to: bool, quantifier: str) -> Outlook:
    latest = samples[-1]["comparisons"][index]
    is_count = index == 0 and latest["left"] == samples[-1]["iteration"]
    if is_count and latest["right"] == "inf":
        return Outlook(trouble="endless_items", comparison=index, role="guard")
    if sides(latest, quantifier) is None:
        return Outlook(role=None if is_count else "flag")
    outlook = _comparison(index, to, quantifier, samples, pace)._replace(comparison=index)
    if latest.get("measure") == "finite" and not to and (outlook.trouble or not outlook.forecast):
        return Outlook(comparison=index, role="guard")
    is_whole = "int" in latest.get("dtype", "") and "measure" not in latest
    if outlook.trouble == "stalled" and is_whole:
        made = [x for sample in samples if is_made(x := sample["comparisons"][index])]
        return outlook._replace(role="idle counter" if made.count(latest) == len(made) else None)
    return outlook


def _turning(
    logic: Any, to: bool, quantifier: str, judge: Callable[[int, bool, str], Outlook]
) -> Outlook:
    if logic is None:
        return Outlook(role="flag")
    if isinstance(logic, int):
        return judge(logic, to, quantifier)
    connective, *operands = logic
    if connective in ("any", "all"):
        quantifier = connective
    elif connective == "not":
        to, quantifier = not to, "all" if quantifier == "any" else "any"
    outlooks = [_turning(operand, to, quantifier, judge) for operand in operands]
    if len(outlooks) < 2:
        return outlooks[0] if outlooks else Outlook()
    if (connective == "and") == to:
        return max(outlooks, key=_gloom)  # Every operand must turn.
    best = min(outlooks, key=_gloom)
    idle = [x for x in outlooks if x.role and x.role.startswith("idle counter")]
    if idle and best.role == "flag":
        return idle[0]._replace(role="idle counter beside a flag")
    if best.forecast and any(x.forecast is None and x.role != "guard" for x in outlooks):
        return best._replace(forecast=best.forecast._replace(is_upper_bound=True))
    return best


def _gloom(outlook: Outlook) -> tuple[int, float]:
    if outlook.role == "guard":
        return 3, outlook.trouble is not None
    if outlook.trouble:
        return 2, outlook.trouble == "too_slow"
    return (0, outlook.forecast.end) if outlook.forecast else (1, outlook.role == "flag")


def _comparison(
    index: int, to: bool, quantifier: str, samples: Sequence[Event], pace: float
) -> Outlook:
    latest = samples[-1]["comparisons"][index]
    now, symbol = sides(latest, quantifier), latest["op"]
    assert now is not None
    if _TESTS[symbol](*now) == to:
        iteration = samples[-1]["iteration"]
        return Outlook(Forecast(iteration, iteration, iteration, "counter"))
    if symbol == ("!=" if to else "=="):
        return Outlook(role="flag")  # Two values that are equal give no sign of when they part.
    left_is_high = (symbol in (">", ">=")) != to
    points = []
    # The start tells whether a `!=` target was passed, and whether an infinity was always there.
    needs_start = symbol in ("==", "!=") or not math.isfinite(now[0] - now[1])
    for sample in samples if needs_start else samples[-32:]:
        if pair := sides(sample["comparisons"][index], quantifier):
            points.append(Point(sample["iteration"], *(pair if left_is_high else pair[::-1])))
    outlook = trend(points, pace, must_hit=symbol in ("==", "!="))
    # A Python integer is logged as infinite when it is merely too large for a float.
    is_huge = outlook.trouble == "nan_or_infinity" and latest.get("dtype") == "int"
    return Outlook(trouble="diverging") if is_huge else outlook
