"""Jobs and their progress, in words."""

import textwrap
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from dataflow.termination.report import show_duration
from dataflow.views.monitor import plain
from dataflow.worker.jobs import STATUSES, Job

ROWS = 50

_REMARK = 80
_COLORS = {"running": "cyan", "failed": "red", "runaway": "red", "cancelled": "dim"}


def show_jobs(jobs: Sequence[Job], *, show_all: bool) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = 1000  # A row that is piped should stay one line.
    shown = [
        job
        for place, job in enumerate(jobs, 1 - len(jobs))
        if show_all or place > -ROWS or job.status == "running"
    ]
    table = Table(
        Column("id", min_width=12),
        Column("status", min_width=9),
        *(Column(name, overflow="fold") for name in ("target", "progress", "forecast")),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        padding=(0, 0, 0, 1),
    )
    for job in shown:
        cells = job.id, job.status, job.target, _standing(job), forecast_text(job.forecast)
        table.add_row(*map(plain, cells), style=_COLORS.get(job.status))
    if jobs:
        console.print(table, "")
    console.print(plain(_totals(jobs, len(shown))))


def progress_text(progress: dict[str, Any] | None) -> str:
    if not progress:
        return ""
    about = "about " * progress.get("estimated", False)
    return f"{progress['frame']}, {about}iteration {progress['iteration']:,}"


def forecast_text(forecast: dict[str, Any] | None) -> str:
    if not forecast:
        return ""
    done, left = forecast["iteration"], forecast["iterations_left"]
    bound = "at most " * forecast["upper_bound"]
    return f"{done / (done + left):.0%}, {bound}{show_duration(forecast['seconds_left'])} left"


def _standing(job: Job) -> str:
    lines = [progress_text(job.progress)]
    if job.not_before and (wait := job.not_before - time.time()) > 0:
        lines.append(f"due in {show_duration(wait)}")
    if job.status == "running" and job.attempts > 1:
        lines.append(f"attempt {job.attempts}")
    remark = job.error if job.status in ("queued", "failed", "runaway") else None
    if job.report:
        remark = job.report["message"]
    if job.status == "running":
        remark = (job.progress or {}).get("warning") or job.note
    if remark:
        lines.append(textwrap.shorten(remark.partition("\n")[0], _REMARK, placeholder=" ..."))
    return "; ".join(filter(None, lines))


def _totals(jobs: Sequence[Job], shown: int) -> str:
    if not jobs:
        return "No jobs."
    counts = Counter(job.status for job in jobs)
    parts = ", ".join(f"{counts[status]:,} {status}" for status in STATUSES if counts[status])
    text = f"{len(jobs):,} job{'s' * (len(jobs) > 1)}: {parts}."
    if shown < len(jobs):
        text += f" --all shows the other {len(jobs) - shown:,}."
    if counts["failed"] or counts["runaway"]:
        text += " `dataflow result ID` shows an error in full."
    return text
