"""From a loop's record to what is shown of it: a report, a forecast, a history."""

from typing import Any

from dataflow.termination.outlook import is_made, pace, sides
from dataflow.termination.record import LoopRecord
from dataflow.termination.report import Report
from dataflow.termination.variables import comes_back, pattern, series_of
from dataflow.termination.verdicts import ADVICE, Verdict

_CONTEXT = ("depth", "parent", "parent_iteration", "children", "siblings", "references")


def make_report(
    loop: LoopRecord, verdict: Verdict, message: str = "", evidence: dict[str, Any] | None = None
) -> Report:
    samples = loop.samples
    return Report(
        frame=loop.frame,
        iteration=loop.iteration,
        certainty=verdict.certainty,
        cause=verdict.cause,
        message=message or verdict.message(loop.frame),
        source=loop.entered.get("source"),
        code=loop.entered.get("code"),
        evidence=verdict.evidence | (evidence or {}),
        history=history(loop),
        state=samples[-1]["variables"] if samples else {},
        patterns=patterns(loop),
        context={key: loop.entered.get(key) for key in _CONTEXT} | _observed_context(loop),
        timing={"elapsed": loop.elapsed, "seconds_per_iteration": pace(samples) if samples else 0},
        advice=ADVICE.get("work_list" if "work_list" in verdict.evidence else verdict.cause, ""),
    )


def _observed_context(loop: LoopRecord) -> dict[str, Any]:
    if not loop.is_observed:
        return {}
    found = {key: loop.entered.get(key) for key in ("why", "called_from", "called_from_code")}
    return {"observed": True, "estimated": loop.is_estimated, **found}


def patterns(loop: LoopRecord) -> dict[str, str]:
    samples, found = loop.samples, {}
    for name in samples[-1]["variables"] if samples else ():
        series, latest = series_of(name, samples), series_of(name, loop.latest_samples)
        if loop.repeat and comes_back(latest):
            found[name] = "oscillating"
        elif said := pattern(series, latest):
            found[name] = said
    return found


def history(loop: LoopRecord) -> dict[str, list[tuple[int, Any, Any]]]:
    samples, tests = loop.samples, loop.entered.get("tests")
    found: dict[str, list[tuple[int, Any, Any]]] = {}
    for index, latest in enumerate(samples[-1]["comparisons"] if samples else ()):
        test = tests[index] if tests else {"left": "left", "op": latest["op"], "right": "right"}
        if latest.get("measure") == "length":
            test = test | {"left": f"len({test['left']})"}
        text = " ".join(filter(None, (test["left"], test["op"], test["right"])))
        comparisons = ((sample["iteration"], sample["comparisons"][index]) for sample in samples)
        made = [(i, *_shown_sides(x)) for i, x in comparisons if is_made(x)]
        if made:
            found[f"{text} ({index + 1})" if text in found else text] = made
    return found


def _shown_sides(comparison: dict[str, Any]) -> tuple[Any, Any]:
    raw = comparison["left"], comparison["right"]
    return (sides(comparison) or raw) if dict in map(type, raw) else raw


def forecast_fields(loop: LoopRecord) -> dict[str, Any] | None:
    """The fields of a `loop.forecast`, if the loop has one."""
    if (forecast := loop.forecast()) is None:
        return None
    samples = loop.samples
    now, seconds = samples[-1]["iteration"], pace(samples)
    left, fewest, most = (max(round(end - now), 1) for end in forecast[:3])
    return {
        "iteration": now,
        "iterations_left": left,
        "iterations_range": [fewest, most if most < 1e299 else None],
        "seconds_left": left * seconds,
        "seconds_range": [fewest * seconds, most * seconds if most < 1e299 else None],
        "method": forecast.method,
        "upper_bound": forecast.is_upper_bound,
    }
