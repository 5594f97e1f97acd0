"""The commands that look after the jobs in a database."""

import asyncio
import contextlib
import re
import signal
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from dataflow.cli import listing
from dataflow.cli.common import (
    DEFAULT_DB,
    AllowChanges,
    Db,
    Output,
    deliver,
    explaining,
    say,
)
from dataflow.worker import JobQueue, export, store
from dataflow.worker.database import Database
from dataflow.worker.jobs import STATUSES, checked_statuses

T = TypeVar("T")

Id = Annotated[str, typer.Argument(metavar="ID", help="The id that submit printed.")]
Statuses = Annotated[
    list[str] | None, typer.Option("--status", help="Only jobs with this status. Repeatable.")
]

_POLL = 0.05
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def jobs(
    db: Db = DEFAULT_DB,
    statuses: Statuses = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one object a job.")] = False,
    show_all: Annotated[
        bool, typer.Option("--all", help=f"Show more than the latest {listing.ROWS}.")
    ] = False,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Stay live until Ctrl-C.")] = False,
) -> None:
    """List the jobs, with their progress, their forecast and what they wait for."""
    with explaining(), contextlib.closing(Database(db, create=False)) as opened:
        wanted = checked_statuses(statuses or STATUSES)
        if follow:
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            listing.follow_jobs(opened, wanted, as_json=as_json)
        elif as_json:
            for job in store.jobs(opened, wanted):
                listing.print_json(job)
        else:
            listing.show_jobs(opened, wanted, show_all=show_all)


def result(
    job_id: Id,
    db: Db = DEFAULT_DB,
    output: Output = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait for the job to end.")] = False,
) -> None:
    """Print or save a job's result. If it has none, say why and exit with 1."""
    with explaining(), contextlib.closing(Database(db, create=False)) as opened:
        if output:
            export.check_path(output)
        while wait and not store.is_finished(opened, job_id):
            time.sleep(_POLL)
        # The job's module, which would register its types, is not ours to run.
        deliver(store.result(opened, job_id, as_saved=True), output)


def cancel(job_id: Id, db: Db = DEFAULT_DB) -> None:
    """Stop a queued or running job."""
    _ask(db, lambda queue: queue.cancel(job_id))
    say(f"Cancelled {job_id}.")


def retry(
    job_id: Id,
    db: Db = DEFAULT_DB,
    restart: Annotated[bool, typer.Option("--restart", help="Discard its checkpoint.")] = False,
    allow_changes: AllowChanges = False,
) -> None:
    """Queue a failed, runaway or cancelled job again, with those that wait for it."""
    _ask(db, lambda queue: queue.retry(job_id, restart=restart, allow_changes=allow_changes))
    say(f"Queued {job_id} again.")


def prune(
    db: Db = DEFAULT_DB,
    statuses: Statuses = None,
    older_than: Annotated[
        str, typer.Option(metavar="AGE", help="Only jobs that ended this long ago: 90s, 12h, 7d.")
    ] = "0s",
) -> None:
    """Delete the jobs that have ended and that no other needs, with results and checkpoints."""
    if not (age := re.fullmatch(r"(\d+\.?\d*) ?([smhd]?)", older_than)):
        raise typer.BadParameter("Write it like 90s, 30m, 12h or 7d.", param_hint="--older-than")
    seconds = float(age[1]) * _SECONDS[age[2]]
    count = _ask(db, lambda queue: queue.prune(*statuses or (), older_than=seconds))
    say(f"Pruned {count:,} job{'s' * (count != 1)}.")


def _ask(db: Path, request: Callable[[JobQueue], Awaitable[T]]) -> T:
    async def main() -> T:
        async with JobQueue(db, create=False) as queue:
            return await request(queue)

    with explaining():
        return asyncio.run(main())
