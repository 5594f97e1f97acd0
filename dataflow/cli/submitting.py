"""The command that stores a job, or a grid of them."""

import asyncio
import functools
import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import typer

from dataflow.cli.common import (
    DEFAULT_DB,
    Db,
    TargetArgument,
    Timeout,
    explaining,
    read_arguments,
    say,
)
from dataflow.targets import TargetError, load_argument, portable_name
from dataflow.worker import JobQueue, ResultOf
from dataflow.worker.jobs import RETRIES

MAX_GRID = 100_000

_JOB_IDS = re.compile(r"@\S+|@?[0-9a-f]{12}(\s+@?[0-9a-f]{12})*")
_NOT_TEXT = ("True", "False", "None", "true", "false", "null", "inf", "nan")


def submit(
    target: TargetArgument,
    args: Annotated[
        list[str] | None,
        typer.Argument(
            help="JSON values, .npy, .npz or .mtx files, or @ID for another job's result "
            "(@ID,ID for a list). A keyword is NAME=VALUE."
        ),
    ] = None,
    db: Db = DEFAULT_DB,
    name: Annotated[str | None, typer.Option(help="A label, for tables and events.")] = None,
    priority: Annotated[int, typer.Option(help="Higher ones start first.")] = 0,
    after: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Wait for this job. Repeatable.")
    ] = None,
    key: Annotated[
        str | None, typer.Option(help="If a job has this key, print its id and store nothing.")
    ] = None,
    grid: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=A,B,C", help="One job for each value of a keyword. Several multiply."
        ),
    ] = None,
    retries: Annotated[int, typer.Option(min=0, help="Further attempts if it raises.")] = RETRIES,
    timeout: Timeout = None,
) -> None:
    """Store a job and a copy of its arguments, and print its id."""
    inputs: dict[str, None] = {}

    @functools.cache  # A file is read once, however many jobs take it.
    def load(text: str, *, as_arrays: bool) -> Any:
        if not _names_jobs(text):
            return _load_value(text, as_arrays=as_arrays)
        inputs.update(dict.fromkeys(ids := _ids(text)))
        results = [*map(ResultOf, ids)]
        return results if "," in text or len(results) > 1 else results[0]

    async def store_all() -> None:
        async with JobQueue(db) as queue:
            for job_id in inputs:  # A wrong one must not leave half of a grid stored.
                await queue.job(job_id)
            for point, (values, kwargs) in calls:
                job_id = await queue.submit(
                    where,
                    *values,
                    kwargs=kwargs,
                    name=name,
                    priority=priority,
                    after=[job_id for text in after or () for job_id in _ids(text)],
                    key=key and " ".join([key, *sorted(point)]),
                    retries=retries,
                    timeout=timeout,
                )
                say(job_id)

    with explaining():
        where = portable_name(target)
        # All are read first, so that a mistake in the last stores none.
        calls = [
            (point, read_arguments(target, [*(args or ()), *point], load))
            for point in _points(grid or ())
        ]
        asyncio.run(store_all())


def _load_value(text: str, *, as_arrays: bool) -> Any:
    try:
        return load_argument(text, as_arrays=as_arrays)
    except TargetError as error:
        if not re.fullmatch(r"[0-9a-f]{12}(\s+[0-9a-f]{12})*", text):
            raise
        raise TargetError(
            f"{text[:12]} looks like a job's id. Write @ID for its result, and put a variable that "
            'holds several ids in quotes, as in "@$ids" or --after "$ids".'
        ) from error


def _names_jobs(text: str) -> bool:
    return bool(re.fullmatch(r"@[^.]*", text))


def _ids(text: str) -> list[str]:
    """They may be on lines of their own, as a grid's are printed."""
    if not (ids := re.findall(r"[^\s,@]+", text)):
        raise TargetError(
            f"There is no job's id in {text!r}. Check the command that was to print it."
        )
    return ids


def _points(grid: Sequence[str]) -> Iterator[tuple[str, ...]]:
    """Each job's keywords, as NAME=VALUE."""
    axes = [_axis(text) for text in grid]
    if (count := math.prod(map(len, axes))) > MAX_GRID:
        raise TargetError(f"A grid of {count:,} jobs is over the limit of {MAX_GRID:,}. Split it.")
    return itertools.product(*axes)


def _axis(text: str) -> list[str]:
    name, _, listed = text.partition("=")
    try:
        values = json.loads(f"[{listed}]")
        if len(values) == 1 and isinstance(values[0], list):
            [values] = values
        texts = [json.dumps(value) for value in values]
    except ValueError:  # They are files or jobs.
        texts = [part.strip() for part in listed.split(",")]
        if _names_jobs(listed) and all(_JOB_IDS.fullmatch(part) for part in texts):
            texts = [f"@{job_id}" for job_id in _ids(listed)]
        elif all(x.isidentifier() and x not in _NOT_TEXT for x in texts):
            quoted = ",".join(json.dumps(x, ensure_ascii=False) for x in texts)
            raise TargetError(
                f"Text needs quotes that the shell leaves alone: --grid '{name}={quoted}'."
            ) from None
    if not (name.isidentifier() and texts and all(texts)):
        raise TargetError(f"Write --grid like tol=1e-3,1e-6 or x=a.npy,b.npy, not {text!r}.")
    return [f"{name}={value}" for value in texts]
