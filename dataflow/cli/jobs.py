"""The commands that put jobs into a database and look after them."""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from dataflow.cli import listing
from dataflow.cli.common import (
    DEFAULT_DB,
    AllowChanges,
    CallArguments,
    Db,
    Output,
    TargetArgument,
    Timeout,
    deliver,
    explaining,
    read_arguments,
    say,
)
from dataflow.targets import portable_name
from dataflow.worker import JobQueue, export
from dataflow.worker.jobs import RETRIES

T = TypeVar("T")

Id = Annotated[str, typer.Argument(metavar="ID", help="The id that submit printed.")]
Statuses = Annotated[
    list[str] | None, typer.Option("--status", help="Only jobs with this status. Repeatable.")
]

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def submit(
    target: TargetArgument,
    args: CallArguments = None,
    db: Db = DEFAULT_DB,
    retries: Annotated[int, typer.Option(min=0, help="Further attempts if it raises.")] = RETRIES,
    timeout: Timeout = None,
) -> None:
    """Store a job and a copy of its arguments, and print its id."""
    with explaining():
        name, (values, kwargs) = portable_name(target), read_arguments(target, args)

    def store(queue: JobQueue) -> Awaitable[str]:
        return queue.submit(name, *values, kwargs=kwargs, retries=retries, timeout=timeout)

    say(_ask(db, store, create=True))


def jobs(
    db: Db = DEFAULT_DB,
    statuses: Statuses = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one object a job.")] = False,
    show_all: Annotated[
        bool, typer.Option("--all", help=f"Show more than the latest {listing.ROWS}.")
    ] = False,
) -> None:
    """List the jobs, with their progress and forecast."""
    found = _ask(db, lambda queue: queue.jobs(*statuses or ()))
    if as_json:
        for job in found:
            typer.echo(json.dumps(vars(job)))
    else:
        listing.show_jobs(found, show_all=show_all)


def result(
    job_id: Id,
    db: Db = DEFAULT_DB,
    output: Output = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait for the job to end.")] = False,
) -> None:
    """Print or save a job's result. If it has none, say why and exit with 1."""
    with explaining():
        if output:
            export.check_path(output)
        deliver(_ask(db, lambda queue: queue.result(job_id, wait=wait)), output)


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
    """Queue a failed, runaway or cancelled job again."""
    _ask(db, lambda queue: queue.retry(job_id, restart=restart, allow_changes=allow_changes))
    say(f"Queued {job_id} again.")


def prune(
    db: Db = DEFAULT_DB,
    statuses: Statuses = None,
    older_than: Annotated[
        str, typer.Option(metavar="AGE", help="Only jobs that ended this long ago: 90s, 12h, 7d.")
    ] = "0s",
) -> None:
    """Delete the jobs that have ended, with their results and checkpoints."""
    if not (age := re.fullmatch(r"(\d+\.?\d*) ?([smhd]?)", older_than)):
        raise typer.BadParameter("Write it like 90s, 30m, 12h or 7d.", param_hint="--older-than")
    seconds = float(age[1]) * _SECONDS[age[2]]
    count = _ask(db, lambda queue: queue.prune(*statuses or (), older_than=seconds))
    say(f"Pruned {count:,} job{'s' * (count != 1)}.")


def _ask(db: Path, request: Callable[[JobQueue], Awaitable[T]], *, create: bool = False) -> T:
    async def main() -> T:
        async with JobQueue(db, create=create) as queue:
            return await request(queue)

    with explaining():
        return asyncio.run(main())
