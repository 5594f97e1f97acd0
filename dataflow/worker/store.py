"""What a client does to a job database. Every call blocks."""

import dataclasses
import json
import secrets
import sqlite3
from collections.abc import Sequence
from typing import Any

from dataflow.errors import FormatError
from dataflow.storage import codec
from dataflow.targets import Arguments
from dataflow.worker.database import Database
from dataflow.worker.jobs import FINISHED, MAX_VALUE_BYTES, Job, JobError, QueueError

_SELECT = f"SELECT {', '.join(field.name for field in dataclasses.fields(Job))} FROM jobs"
_AMONG = "status IN (SELECT value FROM json_each(:statuses))"


def encode(value: Any, what: str) -> bytes:
    try:
        data = codec.dumps(value)
    except FormatError as error:
        raise FormatError(f"Cannot store {what}. {error}") from error
    if len(data) > MAX_VALUE_BYTES:
        raise FormatError(
            f"Cannot store {what}: {len(data):,} bytes is over the limit of {MAX_VALUE_BYTES:,}. "
            "Keep the data in a file, and pass its path."
        )
    return data


def _encode_arguments(args: Sequence[Any], kwargs: dict[str, Any] | None) -> bytes:
    """A tuple, or with keywords a dict of `args` and `kwargs`."""
    return encode({"args": (*args,), "kwargs": kwargs} if kwargs else (*args,), "the arguments")


def decode_arguments(data: bytes) -> Arguments:
    stored = codec.loads(data)
    return Arguments(**stored) if type(stored) is dict else Arguments(stored, {})


def submit(
    db: Database,
    target: str,
    args: Sequence[Any],
    retries: int,
    timeout: float | None,
    kwargs: dict[str, Any] | None = None,
) -> str:
    job_id = secrets.token_hex(6)
    db.write(
        "INSERT INTO submissions VALUES (:id, :target, :retries, :timeout, :now, :data)",
        id=job_id,
        target=target,
        retries=retries,
        timeout=timeout,
        now=db.clock(),
        data=_encode_arguments(args, kwargs),
    )
    return job_id


def job(db: Database, job_id: str) -> Job:
    for row in db.read(f"{_SELECT} WHERE id = :id", id=job_id):
        return _as_job(db, row)
    raise QueueError(f"{db.name} has no job {job_id!r}. Check the id: it may have been pruned.")


def jobs(db: Database, statuses: Sequence[str]) -> list[Job]:
    rows = db.read(f"{_SELECT} WHERE {_AMONG} ORDER BY number", statuses=json.dumps(statuses))
    return [_as_job(db, row) for row in rows]


def counts(db: Database) -> dict[str, int]:
    return {row[0]: row[1] for row in db.read("SELECT status, count(*) FROM jobs GROUP BY status")}


def result(db: Database, job_id: str) -> Any:
    if (found := job(db, job_id)).status != "done":
        raise JobError(found)
    rows = db.read("SELECT data FROM results JOIN jobs ON job = number WHERE id = :id", id=job_id)
    try:
        return codec.loads(rows[0]["data"] if rows else b"")
    except FormatError as error:
        raise QueueError(
            f"Cannot read the result of job {job_id} in {db.name}. {error} Submit the job again."
        ) from error


def cancel(db: Database, job_id: str) -> None:
    db.write(
        "UPDATE jobs SET status = 'cancelled', finished_at = :now, forecast = NULL, "
        "not_before = NULL WHERE id = :id AND status IN ('queued', 'running')",
        id=job_id,
        now=db.clock(),
    )
    if (status := job(db, job_id).status) != "cancelled":
        raise QueueError(f"Job {job_id} has already ended ({status}), so it was not cancelled.")


def retry(db: Database, job_id: str, restart: bool, allow_changes: bool = False) -> None:
    status = job(db, job_id).status
    if status == "queued" and allow_changes:  # As one is that a stopping worker has handed back.
        return db.checkpoints(job_id).allow_changes()
    if status in ("failed", "runaway", "cancelled"):
        checkpoints = db.checkpoints(job_id)
        if allow_changes:
            checkpoints.allow_changes()
        elif restart or status == "runaway":  # The same code would only run away from there again.
            checkpoints.discard()
        else:
            checkpoints.forbid_changes()
        if db.write(
            "UPDATE jobs SET status = 'queued', attempts = 0, failures = 0, deaths = 0, "
            "crashes = 0, finished_at = NULL, progress = NULL, note = NULL, error = NULL, "
            "report = NULL WHERE id = :id AND status = :status",
            id=job_id,
            status=status,
        ):
            return
    raise QueueError(
        f"Job {job_id} is {job(db, job_id).status}. Only a failed, runaway or cancelled job can be "
        "retried: submit a new one."
    )


def prune(db: Database, statuses: Sequence[str], older_than: float) -> int:
    if unfinished := set(statuses) - set(FINISHED):
        raise QueueError(f"A {min(unfinished)} job cannot be pruned. Cancel it first.")
    count = db.write(
        f"DELETE FROM jobs WHERE {_AMONG} AND finished_at <= :before",
        statuses=json.dumps(statuses),
        before=db.clock() - older_than,
    )
    for job_id in {
        x.name for kind in ("checkpoints", "set-aside") for x in db.folder.glob(f"{kind}/*")
    }:
        rows = db.read("SELECT status FROM jobs WHERE id = :id", id=job_id)
        if not rows or rows[0]["status"] == "done":
            db.checkpoints(job_id).discard(with_set_aside=not rows)
    db.shrink()
    return count


def _as_job(db: Database, row: sqlite3.Row) -> Job:
    fields = dict(row)
    try:
        for name in ("progress", "forecast", "report"):
            fields[name] = json.loads(fields[name] or "null")
    except ValueError as error:
        raise QueueError(f"Job {row['id']} in {db.name} is damaged. Restore a backup.") from error
    return Job(**fields)
