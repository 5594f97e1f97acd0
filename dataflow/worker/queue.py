"""The async API of a job database."""

import asyncio
import math
import os
import time
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral
from typing import Any, Self

from dataflow.graph.signature import checked_keywords
from dataflow.scheduler.telemetry.labels import checked_label
from dataflow.targets import Arguments, portable_name
from dataflow.worker import store
from dataflow.worker.database_thread import DatabaseThread
from dataflow.worker.jobs import FINISHED, RETRIES, STATUSES, Job, QueueError, checked_statuses
from dataflow.worker.settings import WorkerSettings

MAX_RETRIES = 1_000_000
MAX_PRIORITY = 10**18
MAX_KEY = 4000
_POLL = 0.05


class JobQueue:
    """An async context manager for the durable jobs in an SQLite file, which processes may share.

    With `create=False`, a missing file is an error. `clock` gives the time, for tests.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        create: bool = True,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._thread = DatabaseThread(path, create=create, clock=clock)

    async def __aenter__(self) -> Self:
        await self._thread.__aenter__()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._thread.__aexit__()

    async def submit(
        self,
        target: str | Callable[..., Any],
        /,
        *args: Any,
        kwargs: Mapping[str, Any] | None = None,
        name: str | None = None,
        priority: int = 0,
        after: Iterable[str] = (),
        key: str | None = None,
        retries: int = RETRIES,
        timeout: float | None = None,
    ) -> str:
        """Store a job with a copy of its arguments, and return its id once it is on disk.

        `target` is `"module:function"`, which is not imported, or a module's function, and `kwargs`
        are its keywords. A job that raises is tried `retries` more times. `timeout` is in seconds,
        for each attempt. It starts when the jobs in `after` and those of any `ResultOf` in its
        arguments are done, and before any with a lower `priority`. If a job with this `key`
        exists, nothing is stored, and its id is returned.
        """
        if not (isinstance(retries, int) and 0 <= retries <= MAX_RETRIES):
            raise ValueError(f"retries must be from 0 to {MAX_RETRIES:,}, not {retries!r}.")
        if timeout is not None and (math.isnan(timeout) or timeout < 0):
            raise ValueError(f"timeout must be 0 or more seconds, or None, not {timeout!r}.")
        if not (isinstance(priority, Integral) and abs(int(priority)) <= MAX_PRIORITY):
            raise ValueError(
                f"priority must be a whole number within {MAX_PRIORITY:,} of 0, not {priority!r}."
            )
        submission = store.Submission(
            portable_name(target),
            Arguments(args, checked_keywords(kwargs)),
            checked_label(name, "name"),
            checked_label(key, "key", MAX_KEY),
            int(priority),
            _ids(after),
            retries,
            timeout,
        )
        return await self._thread.ask(store.submit, submission)

    async def job(self, job_id: str) -> Job:
        """The job with this id, as it is now."""
        return await self._thread.ask(store.job, job_id)

    async def jobs(self, *statuses: str) -> list[Job]:
        """All the jobs, or those with one of these statuses, the oldest first."""
        return await self._thread.ask(store.jobs, checked_statuses(statuses) or STATUSES)

    async def result(self, job_id: str, *, wait: bool = True) -> Any:
        """A job's result, when it has ended. One that has none raises `JobError`."""
        while wait and not await self._thread.ask(store.is_finished, job_id):
            await asyncio.sleep(_POLL)
        return await self._thread.ask(store.result, job_id)

    async def cancel(self, job_id: str) -> None:
        """End a queued or running job. Its worker stops computing within a second."""
        await self._thread.ask(store.cancel, job_id)

    async def retry(
        self, job_id: str, *, restart: bool = False, allow_changes: bool = False
    ) -> None:
        """Queue a failed, runaway or cancelled job again, to go on from its checkpoint.

        `restart` discards that. With `allow_changes` it resumes although the code has changed,
        and then a job that is still queued will do too. The jobs that failed because they wait for
        it are queued again with it.
        """
        if restart and allow_changes:
            raise QueueError("A job can restart, or resume with changes, but not both. Choose one.")
        await self._thread.ask(store.retry, job_id, restart, allow_changes)

    async def prune(self, *statuses: str, older_than: float = 0) -> int:
        """Delete the jobs that ended over `older_than` seconds ago, and return their number.

        One is kept if a job that stays, and is not done, depends on it.
        """
        if not older_than >= 0:
            raise ValueError(f"older_than must be 0 or more seconds, not {older_than!r}.")
        return await self._thread.ask(
            store.prune, checked_statuses(statuses) or FINISHED, older_than
        )

    async def work(self, **options: Any) -> None:
        """Be a worker, with the options of `dataflow worker`, such as `until_empty=True`.

        When cancelled, it checkpoints its jobs and hands them back.
        """
        from dataflow.worker.runner import Worker  # It brings an HTTP server along.

        settings = WorkerSettings(**options)
        # A connection of its own, as a worker's writes do not wait for the disk.
        path, clock = await self._thread.ask(lambda db: (db.name, db.clock))
        async with DatabaseThread(path, clock=clock) as thread:
            worker = await thread.ask(Worker, thread.call, settings)
            await worker.run()


def _ids(after: Iterable[str] | None) -> list[str]:
    ids = [after] if isinstance(after, str) else [*(after or ())]
    for job_id in ids:
        if not isinstance(job_id, str):
            raise TypeError(f"after takes the ids that submit returned, not {job_id!r:.80}.")
    return ids
