"""From a loop's samples to a verdict with a cause."""

import math
from collections.abc import Sequence
from typing import Any

from dataflow.events import Event, is_work_list
from dataflow.termination import variables
from dataflow.termination.outlook import sides
from dataflow.termination.repeats import Repeat
from dataflow.termination.report import show, show_duration
from dataflow.termination.reprieves import HUGE, Prospects
from dataflow.termination.trends import Outlook
from dataflow.termination.verdicts import Verdict

_EPSILONS = {
    "bfloat16": 2.0**-7,
    "float16": 2.0**-10,
    "float32": 2.0**-23,
    "float64": 2.0**-52,
    "float": 2.0**-52,
}
_ROUNDING_ERRORS = 1000
"""A computation may lose this many epsilons to rounding."""
_TRIPS_PER_ITEM = 20
"""A work list may take so many iterations for each item of the loop's data."""
_LONG_LIST = 100

TROUBLES = {
    "nan_or_infinity": "{} is stuck on NaN or infinity",
    "diverging": "{} is diverging",
    "moving_away": "{} is moving away from its bound",
    "stalled": "{} has stalled",
    "oscillating": "{} is oscillating far from its bound, with no trend",
    "stepped_over": "{} stepped over its target without meeting it",
    "too_slow": "{} is closing too slowly",
}


def explain_repeat(repeat: Repeat, entered: Event, samples: Sequence[Event]) -> Verdict:
    last, watched = samples[-1], tuple(entered.get("watched", ()))
    how = f"comes back every {repeat.period:,} iterations" if repeat.period else "keeps coming back"
    cause, how = ("fixed_point", "no longer changes") if repeat.period == 1 else ("cycle", how)
    names = f" ({', '.join(watched)})" if watched else ""
    detail = f"the state that its condition depends on{names} {how}"
    at_fault = watched
    if refined := _nonfinite(watched, last) or _rounding(entered, samples, repeat):
        cause, why, at_fault = refined
        detail = f"{why}, and {detail}"
    doubt = _doubt(entered, last)
    evidence = {
        "period": repeat.period,
        "period_is_least": repeat.is_least,
        "same_at": [repeat.first, repeat.second],
        "watched": list(watched),
    }
    if doubt:
        detail += f". Only {doubt} could still end it"
    elif assumed := last.get("assumes"):
        evidence["assumes"] = assumed
        detail += f". This assumes that nothing else changes {', '.join(assumed)}"
    certainty = "suspected" if doubt else "proven"
    return Verdict(certainty, cause, last["iteration"], detail, evidence, at_fault)


def is_provable(entered: Event, sample: Event) -> bool:
    return not _doubt(entered, sample)


def _doubt(entered: Event, sample: Event) -> str:
    if entered.get("observed"):
        return "something that an observed loop does not show"
    if "effects" not in entered:
        return "an effect, if it has any (the log lacks its start),"
    if entered["effects"]:
        return f"its effects ({', '.join(entered['effects'])})"
    if waited_for := sample.get("waits_for"):
        return f"another thread that changes {' or '.join(waited_for)}"
    return "a change in a value that cannot be compared" if sample.get("digest_partial") else ""


Refinement = tuple[str, str, tuple[str, ...]]


def _nonfinite(watched: tuple[str, ...], last: Event) -> Refinement | None:
    state = last["variables"]
    names = tuple(name for name in watched if variables.is_nonfinite(state.get(name, {})))
    pairs = filter(None, map(sides, last["comparisons"]))
    if names or not all(math.isfinite(side) for pair in pairs for side in pair):
        where = f" in {', '.join(names)}" if names else ""
        return (
            "nan_or_infinity",
            f"NaN or infinity{where} has trapped its condition",
            names or watched,
        )
    return None


def _rounding(entered: Event, samples: Sequence[Event], repeat: Repeat) -> Refinement | None:
    first, last = samples[0], samples[-1]
    state = {name: last["variables"].get(name, {}) for name in entered.get("watched", ())}
    floats = {name: s for name, s in state.items() if s.get("dtype") in _EPSILONS}
    if not floats:
        return None
    dtype = max((summary["dtype"] for summary in floats.values()), key=_EPSILONS.__getitem__)
    epsilon = _EPSILONS[dtype]
    scale = max(variables.magnitude(summary) or 0 for summary in floats.values())
    for test, comparison in zip(entered.get("tests", ()), last["comparisons"], strict=False):
        pair = sides(comparison)
        if pair is None or comparison.get("dtype") not in _EPSILONS:
            continue
        gap = abs(pair[0] - pair[1])
        clock = next((n for n in (test["left"], test["right"]) if n in entered["accumulators"]), "")
        if (
            gap
            and gap <= _ROUNDING_ERRORS * epsilon * scale
            and not (clock and gap > scale * epsilon * 8)
        ):
            why = (
                f"{_test_text(test)} asks for more than {dtype} resolves near {show(float(scale))}"
            )
            return "tolerance_below_resolution", why, tuple(test["variables"])
        if repeat.period == 1 and clock in floats:
            spacing = _EPSILONS[floats[clock]["dtype"]] * (variables.magnitude(floats[clock]) or 0)
            # If it never moved, among numbers that lie close, it more likely has no step at all.
            if spacing > 1e-9 or (spacing and first["variables"].get(clock) != floats[clock]):
                why = (
                    f"the step added to {clock} is zero or lost in rounding, as numbers of its "
                    f"size in {floats[clock]['dtype']} are about {spacing:.1g} apart"
                )
                return "step_lost_in_rounding", why, (clock,)
    return None


def _test_text(test: dict[str, Any] | None) -> str:
    return f"`{test['left']} {test['op']} {test['right']}`" if test else "its condition"


def explain_trend(
    outlook: Outlook, entered: Event, samples: Sequence[Event], pace: float
) -> Verdict | None:
    """The suspicion that an outlook and the watched variables give, if any."""
    last = samples[-1]
    if outlook.comparison is None:
        return _from_variables(entered.get("watched", ()), samples)
    comparison = last["comparisons"][outlook.comparison]
    test = entered["tests"][outlook.comparison] if "tests" in entered else None
    if test and is_work_list(test, comparison):
        return _from_work_list(outlook, entered, samples, test)
    if outlook.trouble is None or _is_reprieved(outlook, entered, samples, pace):
        return None
    if outlook.trouble == "endless_items":
        detail = "its items never run out, and nothing else is on course to end it"
        return Verdict("suspected", outlook.trouble, last["iteration"], detail)
    left, right = sides(comparison) or (comparison["left"], comparison["right"])
    detail = TROUBLES[outlook.trouble].format(_test_text(test))
    detail += f" ({show(left)} against {show(right)} at iteration {last['iteration']:,})"
    evidence: dict[str, Any] = {"comparison": outlook.comparison}
    if outlook.forecast:
        left = evidence["iterations_left"] = outlook.forecast.end - last["iteration"]
        detail += (
            f". It would take about {left:.1g} more iterations, or {show_duration(left * pace)}"
        )
    names = tuple(test["variables"]) if test else ()
    return Verdict("suspected", outlook.trouble, last["iteration"], detail, evidence, names)


def _is_reprieved(outlook: Outlook, entered: Event, samples: Sequence[Event], pace: float) -> bool:
    """Whether something in the state is on course to break the trend."""
    assert outlook.comparison is not None
    if outlook.trouble in ("nan_or_infinity", "endless_items"):
        return False
    prospects, is_stalled = Prospects(entered, samples), outlook.trouble == "stalled"
    comparison = samples[-1]["comparisons"][outlook.comparison]
    may_overflow = is_stalled or _is_ended_by_nan(entered, outlook.comparison, comparison)
    left, right = sides(comparison) or (0, 0)
    is_relative = is_stalled and 0 < abs(left - right) < min(abs(left), abs(right)) / 1000
    return (
        prospects.is_escaping(outlook.gap, is_unfelt=is_stalled)
        or prospects.nears_threshold()
        or (may_overflow and prospects.overflows_soon(pace, into_nan=not is_stalled))
        or (is_relative and prospects.outgrows(abs(left - right)))
        or (outlook.trouble == "oscillating" and prospects.is_cooling())
        or (outlook.role == "idle counter beside a flag" and prospects.is_settling())
    )


def _from_work_list(
    outlook: Outlook, entered: Event, samples: Sequence[Event], test: dict[str, Any]
) -> Verdict | None:
    """The length of a healthy work list may do anything, while its loop covers new ground."""
    assert outlook.comparison is not None
    last, prospects = samples[-1], Prospects(entered, samples)
    if last["iteration"] < _TRIPS_PER_ITEM * last.get("data_size", 0):
        return None
    table = None if outlook.forecast else prospects.drifting_table()
    lengths = [length for _, length in outlook.gap]
    # It may swell in waves, as a breadth-first search does from level to level.
    is_swelling = bool(lengths) and min(lengths[-3:]) > max(2 * max(lengths[:3]), _LONG_LIST)
    cause = outlook.trouble or ("moving_away" if is_swelling else table and "stalled")
    if not cause or prospects.nears_threshold():
        return None
    length = last["comparisons"][outlook.comparison]["left"]
    detail = f"its work list does not drain (`{test['left']}` has {length:,} "
    detail += f"{'item' if length == 1 else 'items'} at iteration {last['iteration']:,})"
    if table:
        detail += f", and the numbers in {table} keep growing in size"
    evidence = {"comparison": outlook.comparison, "work_list": test["left"]}
    return Verdict("suspected", cause, last["iteration"], detail, evidence, (*test["variables"],))


def _from_variables(watched: Sequence[str], samples: Sequence[Event]) -> Verdict | None:
    """For a condition that shows no trend of its own, such as a flag."""
    now = samples[-1]["iteration"]
    growing = {name: size for name in watched if (size := variables.growth(name, samples))}
    if names := tuple(name for name, size in growing.items() if size > HUGE):
        detail = f"it is diverging, and {names[0]} has grown to {growing[names[0]]:.1g}"
        return Verdict("suspected", "diverging", now, detail, {}, names)
    recent = [sample["variables"] for sample in samples if 16 * sample["iteration"] >= now]
    if names := tuple(n for n in watched if all(_has_nan(state.get(n, {})) for state in recent)):
        detail = f"its condition depends on {', '.join(names)}, which has long been NaN"
        return Verdict("suspected", "nan_or_infinity", now, detail, {}, names)
    return None


def _has_nan(side: Any) -> bool:
    return "nan" in ((side.get("value"), side.get("max")) if type(side) is dict else (side,))


def explain_nan_ending(entered: Event, last: Event) -> Verdict | None:
    """A remark if a NaN is what made the condition false."""
    for index, comparison in enumerate(last["comparisons"]):
        has_nan = _has_nan(comparison["left"]) or _has_nan(comparison["right"])
        if has_nan and "measure" not in comparison and _is_ended_by_nan(entered, index, comparison):
            test = entered["tests"][index] if "tests" in entered else None
            detail = (
                f"ended because {_test_text(test)} compared a NaN, and not because it converged"
            )
            names = tuple(test["variables"]) if test else ()
            return Verdict(None, "ended_on_nan", last["iteration"], detail, {}, names)
    return None


def _is_ended_by_nan(entered: Event, index: int, comparison: dict[str, Any]) -> bool:
    """NaN makes `!=` true and any other comparison false. Under a `not` it is the reverse."""
    return bool((comparison["op"] == "!=") == _is_negated(entered.get("logic", 0), index))


def _is_negated(logic: Any, index: int) -> bool | None:
    """Whether a comparison stands under an odd number of `not`s. `None` if it is not there."""
    if not isinstance(logic, list):
        return False if logic == index else None
    found = (negated for part in logic[1:] if (negated := _is_negated(part, index)) is not None)
    negated = next(found, None)
    return None if negated is None else negated != (logic[0] == "not")
