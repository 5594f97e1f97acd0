"""The words that the monitor's table and the report's page both use for a loop."""

from dataflow.termination.ledger import LoopStatus
from dataflow.termination.overview import Overview
from dataflow.termination.progress import fraction_done
from dataflow.termination.report import show_duration

HEADINGS = ("run", "loop", "iteration", "progress", "trend", "forecast", "verdict")


def cells(loop: LoopStatus) -> tuple[str, ...]:
    instance, forecast = loop.record.entered["instance"], loop.forecast
    progress, ahead = words(loop.reason or "running"), ""
    if loop.reason == "condition_false":
        progress = "done"
    if forecast:
        left, bound = forecast["iterations_left"], "at most " * forecast["upper_bound"]
        progress = f"{fraction_done(forecast):.0%}"
        count = f"{left:,}" if left < 1e9 else f"{left:.1e}"
        ahead = f"{bound}{count} more"
        if forecast["seconds_left"] is not None:
            ahead += f", {show_duration(forecast['seconds_left'])}"
    verdict = loop.verdict
    return (
        loop.label,
        loop.frame
        + (f" #{instance + 1}" if instance else "")
        + " (observed)" * loop.record.is_observed,
        f"{'~' * loop.record.is_estimated}{loop.record.iteration:,}",
        progress,
        (loop.trend or "").removeprefix("monotonic, ").partition(" since")[0],
        ahead,
        f"{verdict.certainty or 'warning'}: {words(verdict.cause)}" if verdict else "",
    )


def mood(loop: LoopStatus) -> str:
    """`bad`, `doubtful`, `live` or `fine`."""
    if (
        loop.verdict
        and loop.verdict.certainty != "proven"
        and loop.reason not in ("runaway", "budget")
    ):
        return "doubtful"
    return "bad" if loop.is_troubled else "fine" if loop.reason else "live"


def words(name: str) -> str:
    return name if name == "max_iterations" else name.replace("_", " ").replace("nan", "NaN")


def totals(overview: Overview, shown: int) -> str:
    total = overview.reasons.total()
    if not total:
        return "No loops so far."
    reasons = ", ".join(
        f"{count:,} {words(name)}" for name, count in overview.reasons.most_common()
    )
    hidden = f" {total - shown:,} of them are not shown." if shown < total else ""
    return f"{total:,} loop{'s' * (total > 1)}: {reasons}.{hidden}"
