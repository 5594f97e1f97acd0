"""What is known about a job, and the errors of a queue."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

Status = Literal["queued", "running", "done", "failed", "runaway", "cancelled"]

STATUSES: tuple[Status, ...] = get_args(Status)
FINISHED = STATUSES[2:]

RETRIES = 3
MAX_VALUE_BYTES = 900_000_000
"""Of a job's arguments, and of its result. SQLite holds no more than 10**9 bytes in a row."""


def checked_statuses(statuses: Sequence[str]) -> Sequence[str]:
    for status in statuses:
        if status not in STATUSES:
            raise ValueError(f"A status is one of {', '.join(STATUSES)}, not {status!r}.")
    return statuses


@dataclass(frozen=True, kw_only=True)
class Job:
    """A job at one moment. Times are seconds since the epoch."""

    id: str
    status: Status
    target: str
    attempts: int
    """How often it has been started, not counting the times that a worker handed it back."""
    submitted_at: float
    started_at: float | None
    finished_at: float | None
    not_before: float | None
    """When a job that is backing off may start again."""
    worker: str | None
    run_id: str | None
    """That of its latest run's events."""
    progress: dict[str, Any] | None
    """The `frame` and `iteration` of its outermost loop, and any `warning` about a loop."""
    forecast: dict[str, Any] | None
    """The fields of that loop's latest `loop.forecast` event."""
    note: str | None
    """What became of its checkpoints."""
    error: str | None
    report: dict[str, Any] | None
    """The fields of the `df.Report` of a runaway or a timeout."""
    name: str | None = None
    key: str | None = None
    priority: int = 0
    arguments: str = ""
    """In short, for people to read."""
    after: tuple[str, ...] = ()
    """The ids of the jobs that it depends on, by `after` or by `ResultOf`."""
    waits_for: tuple[str, ...] = ()
    """Those of them that are not done."""
    blocked_by: str | None = None
    """If it failed because another job ended without a result, that job's id."""

    @property
    def is_finished(self) -> bool:
        return self.status in FINISHED


@dataclass(frozen=True)
class ResultOf:
    """A stand-in for a job's result, anywhere in another job's arguments. That job waits for it."""

    id: str

    def __post_init__(self) -> None:
        if not isinstance(self.id, str):
            raise TypeError(
                f"ResultOf takes the id that submit returned, not a {type(self.id).__name__}."
            )


class QueueError(Exception):
    """A job database cannot do what was asked. The message says why, and what to do."""


class StorageError(QueueError):
    """The file cannot be written just now, as when its disk is full. It is unharmed."""


class BusyError(StorageError):
    """Another process holds the file's write lock."""


class JobError(QueueError):
    """A job has no result. `job` says what became of it."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.job = job

    def __str__(self) -> str:
        job = self.job
        if not job.is_finished:
            return f"Job {job.id} is {job.status}, and has no result yet. Wait for it with --wait."
        if job.status == "cancelled":
            return f"Job {job.id} was cancelled. Retry it to get a result."
        ending = "was stopped as a runaway" if job.status == "runaway" else "failed"
        return f"Job {job.id} {ending}:\n{job.error}"
