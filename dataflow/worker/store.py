"""What a client does to a job database. Every call blocks."""

import dataclasses
import json
import secrets
import sqlite3
from collections.abc import Sequence
from typing import Any

from dataflow.errors import FormatError, RestoreError
from dataflow.storage import codec
from dataflow.targets import Arguments
from dataflow.worker import payloads
from dataflow.worker.database import Database
from dataflow.worker.jobs import FINISHED, RETRIES, STATUSES, Job, JobError, QueueError
from dataflow.worker.journal import logger
from dataflow.worker.schema import WITHOUT_RESULT

_NEEDED = "dependencies CROSS JOIN jobs AS needed ON needed.number = needs WHERE job = jobs.number"
_COMPUTED = {
    "after": f"(SELECT group_concat(needed.id, ' ') FROM {_NEEDED})",
    "waits_for": f"(SELECT group_concat(needed.id, ' ') FROM {_NEEDED} AND status != 'done')",
}
_COLUMNS = (f"{_COMPUTED.get(x.name, x.name)} AS {x.name}" for x in dataclasses.fields(Job))
_SELECT = f"SELECT {', '.join(_COLUMNS)} FROM jobs"
_AMONG = "status IN (SELECT value FROM json_each(:statuses))"
_MISSING = "SELECT key FROM json_each(:after) WHERE key NOT IN (SELECT id FROM jobs)"
_SUBMIT = f"""
INSERT INTO submissions
SELECT :id, :target, :name, :key, :priority, :retries, :timeout, :now, :arguments, :data, :after
WHERE NOT EXISTS (SELECT 1 FROM jobs WHERE key = :key) AND NOT EXISTS ({_MISSING})
"""
_PRUNABLE = f"{_AMONG} AND finished_at <= :before"
_PRUNE = f"""
DELETE FROM jobs WHERE {_PRUNABLE} AND number NOT IN (
    WITH RECURSIVE kept (number, status) AS (
        SELECT number, status FROM jobs WHERE status != 'done' AND NOT ({_PRUNABLE})
        UNION
        SELECT needs, jobs.status FROM kept CROSS JOIN dependencies ON job = kept.number
        CROSS JOIN jobs ON jobs.number = needs WHERE kept.status != 'done'
    )
    SELECT number FROM kept
)
"""


@dataclasses.dataclass(frozen=True)
class Submission:
    """What a client asks to have stored as a job."""

    target: str
    arguments: Arguments = dataclasses.field(default_factory=lambda: Arguments((), {}))
    name: str | None = None
    key: str | None = None
    priority: int = 0
    after: Sequence[str] = ()
    retries: int = RETRIES
    timeout: float | None = None


def submit(db: Database, submission: Submission) -> str:
    job_id, summary = secrets.token_hex(6), payloads.summary(submission.arguments)
    data, inputs = payloads.encode_arguments(submission.arguments)
    after = json.dumps(dict.fromkeys(submission.after, False) | dict.fromkeys(inputs, True))
    columns = vars(submission) | {"arguments": summary, "after": after}
    db.write(_SUBMIT, **columns, id=job_id, now=db.clock(), data=data)
    query = "SELECT id, target, arguments FROM jobs WHERE id = :id OR key = :key"
    for stored_id, *call in db.read(query, id=job_id, key=submission.key):
        if stored_id != job_id and call != [submission.target, summary]:
            message = "The key %r already belongs to job %s, %s(%s). No other job was stored."
            logger.warning(message, submission.key, stored_id, *call)
        return str(stored_id)
    for (missing,) in db.read(_MISSING, after=after):
        raise _no_such_job(db, missing)
    return submit(db, submission)  # The job that had the key has just been pruned.


def job(db: Database, job_id: str) -> Job:
    for row in db.read(f"{_SELECT} WHERE id = :id", id=job_id):
        return _as_job(db, row)
    raise _no_such_job(db, job_id)


def _no_such_job(db: Database, job_id: str) -> QueueError:
    return QueueError(f"{db.name} has no job {job_id!r}. Check the id: it may have been pruned.")


def is_finished(db: Database, job_id: str) -> bool:
    for (status,) in db.read("SELECT status FROM jobs WHERE id = :id", id=job_id):
        return status in FINISHED
    raise _no_such_job(db, job_id)


def jobs(db: Database, statuses: Sequence[str]) -> list[Job]:
    rows = db.read(f"{_SELECT} WHERE {_AMONG} ORDER BY number", statuses=json.dumps(statuses))
    return [_as_job(db, row) for row in rows]


def latest(db: Database, statuses: Sequence[str], most: int) -> list[Job]:
    """The last to be submitted, and any others that are running."""
    return _first_by(db, statuses, "number DESC", most)


def current(db: Database, statuses: Sequence[str], most: int) -> list[Job]:
    """Those that are running, then the next to start, then the last to have ended."""
    order = "status = 'running' DESC, status = 'queued' DESC, finished_at DESC, unmet > 0, "
    return _first_by(db, statuses, f"{order} priority DESC, number", most)


def _first_by(db: Database, statuses: Sequence[str], order: str, most: int) -> list[Job]:
    rows = db.read(
        f"{_SELECT} WHERE number IN (SELECT number FROM jobs WHERE {_AMONG} AND status = 'running' "
        f"UNION SELECT * FROM (SELECT number FROM jobs WHERE {_AMONG} ORDER BY {order} LIMIT :most)"
        ") ORDER BY number",
        statuses=json.dumps(statuses),
        most=most,
    )
    return [_as_job(db, row) for row in rows]


def counts(db: Database, statuses: Sequence[str] = STATUSES) -> dict[str, int]:
    query = f"SELECT status, count(*) FROM jobs WHERE {_AMONG} GROUP BY status"
    return {row[0]: row[1] for row in db.read(query, statuses=json.dumps(statuses))}


def result(db: Database, job_id: str, as_saved: bool = False) -> Any:
    """With `as_saved`, an object of a registered type is what its `save` function gave."""
    if (found := job(db, job_id)).status != "done":
        raise JobError(found)
    rows = db.read("SELECT data FROM results JOIN jobs ON job = number WHERE id = :id", id=job_id)
    try:
        return codec.loads(rows[0]["data"] if rows else b"", as_saved=as_saved)
    except FormatError as error:
        way_out = "" if isinstance(error, RestoreError) else " Submit the job again."
        raise QueueError(
            f"Cannot read the result of job {job_id} in {db.name}. {error}{way_out}"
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
        _check_dependencies(db, job_id)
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
            "report = NULL WHERE id = :id AND status = :status "
            f"AND NOT EXISTS (SELECT 1 FROM {_NEEDED} AND status IN {WITHOUT_RESULT})",
            id=job_id,
            status=status,
        ):
            return
        _check_dependencies(db, job_id)
    raise QueueError(
        f"Job {job_id} is {job(db, job_id).status}. Only a failed, runaway or cancelled job can be "
        "retried: submit a new one."
    )


def _check_dependencies(db: Database, job_id: str) -> None:
    [(cause,)] = db.read(
        f"SELECT (SELECT coalesce(blocked_by, id) FROM {_NEEDED} AND status IN {WITHOUT_RESULT}) "
        "FROM jobs WHERE id = :id",
        id=job_id,
    )
    if cause:
        raise QueueError(
            f"Job {job_id} waits for job {cause}, which ended without a result. Retry that one."
        )


def prune(db: Database, statuses: Sequence[str], older_than: float) -> int:
    if unfinished := set(statuses) - set(FINISHED):
        raise QueueError(f"A {min(unfinished)} job cannot be pruned. Cancel it first.")
    count = db.write(_PRUNE, statuses=json.dumps(statuses), before=db.clock() - older_than)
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
    fields |= {name: tuple((fields[name] or "").split()) for name in _COMPUTED}
    return Job(**fields)
