"""The table of jobs, once or live."""

import contextlib
import json
import os
import textwrap
import time
from collections.abc import Mapping, Sequence

from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Column, Table

from dataflow.termination.progress import forecast_text, progress_text
from dataflow.termination.report import show_duration
from dataflow.views.monitor import plain
from dataflow.worker import store
from dataflow.worker.database import Database
from dataflow.worker.jobs import STATUSES, Job

ROWS = 50
POLL = 0.5

_REMARK = 80
_WAITS_SHOWN = 2
_COLORS = {"running": "cyan", "failed": "red", "runaway": "red", "cancelled": "dim"}


def print_json(job: Job) -> None:
    print(json.dumps(vars(job)), flush=True)


def show_jobs(db: Database, statuses: Sequence[str], *, show_all: bool) -> None:
    jobs = store.jobs(db, statuses) if show_all else store.latest(db, statuses, ROWS)
    console = _console()
    console.print(_screen(console, jobs, store.counts(db, statuses), "--all shows"))


def follow_jobs(db: Database, statuses: Sequence[str], *, as_json: bool) -> None:
    """Until Ctrl-C. Where the output is no terminal, each change prints again."""
    console = _console()
    earlier: dict[str, Job] | None = None
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.suppress(KeyboardInterrupt))
        is_live = console.is_terminal and not as_json
        live = stack.enter_context(Live(console=console, auto_refresh=False)) if is_live else None
        while True:
            rows = max((console.height - 5) // 2, 3) if live else ROWS
            jobs = store.jobs(db, statuses) if as_json else store.current(db, statuses, rows)
            now = {job.id: job for job in jobs}
            if as_json:
                for job in jobs:
                    if job != (earlier or {}).get(job.id):
                        print_json(job)
            elif live or now != earlier:
                screen = _screen(console, jobs, store.counts(db, statuses), "It leaves out")
                if live:
                    live.update(screen, refresh=True)
                else:
                    console.print(screen)
            earlier = now
            time.sleep(POLL)


def _console() -> Console:
    console = Console()
    if not console.is_terminal:
        console.width = 1000  # A row that is piped should stay one line.
    return console


def _screen(
    console: Console, jobs: Sequence[Job], counts: Mapping[str, int], for_the_rest: str
) -> RenderableType:
    totals = plain(_totals(counts, len(jobs), for_the_rest))
    rows = [_cells(job, is_narrow=console.is_terminal) for job in jobs]
    if not rows:
        return totals
    headings = [name for name in rows[0] if any(row[name] for row in rows)]
    widths = {"id": 12, "status": max(len(job.status) for job in jobs)}
    table = Table(
        *(Column(name, min_width=widths.get(name), overflow="fold") for name in headings),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        padding=(0, 0, 0, 1),
    )
    for row in rows:
        table.add_row(*(plain(row[name]) for name in headings), style=_COLORS.get(row["status"]))
    return Group(table, "", totals)


def _cells(job: Job, *, is_narrow: bool) -> dict[str, str]:
    call = {"target": job.target, "arguments": job.arguments}
    if is_narrow:
        call = {"call": f"{os.path.basename(job.target)} {job.arguments}"}
    return {
        "id": job.id,
        "status": job.status,
        "name": job.name or "",
        **call,
        "progress": _standing(job),
        "forecast": forecast_text(job.forecast),
    }


def _standing(job: Job) -> str:
    lines = [progress_text(job.progress)]
    if job.status == "queued" and job.waits_for:
        more = len(job.waits_for) - _WAITS_SHOWN
        shown = ", ".join(job.waits_for[:_WAITS_SHOWN])
        lines.append(f"waits for {shown}" + f" and {more:,} more" * (more > 0))
    if job.status == "queued" and job.priority:
        lines.append(f"priority {job.priority}")
    if job.not_before and (wait := job.not_before - time.time()) > 0:
        lines.append(f"due in {show_duration(wait)}")
    if job.status == "running" and job.attempts > 1:
        lines.append(f"attempt {job.attempts}")
    remark = job.error if job.status in ("queued", "failed", "runaway") else None
    if job.report:
        remark = job.report["message"]
    if job.blocked_by:
        remark = f"{job.blocked_by} has no result"
    if job.status == "running":
        remark = (job.progress or {}).get("warning") or job.note
    if remark:
        lines.append(textwrap.shorten(remark.partition("\n")[0], _REMARK, placeholder=" ..."))
    return "; ".join(filter(None, lines))


def _totals(counts: Mapping[str, int], shown: int, for_the_rest: str) -> str:
    total = sum(counts.values())
    if not total:
        return "No jobs."
    parts = ", ".join(f"{counts[status]:,} {status}" for status in STATUSES if status in counts)
    text = f"{total:,} job{'s' * (total > 1)}: {parts}."
    if shown < total:
        text += f" {for_the_rest} the other {total - shown:,}."
    if "failed" in counts or "runaway" in counts:
        text += " `dataflow result ID` shows an error in full."
    return text
