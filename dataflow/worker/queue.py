"""The async API of a job database."""

import asyncio
import contextlib
import functools
import math
import os
import time
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Self, TypeVar

from dataflow.graph.signature import checked_keywords
from dataflow.targets import portable_name
from dataflow.worker import store
from dataflow.worker.database import Database
from dataflow.worker.jobs import FINISHED, RETRIES, STATUSES, Job
from dataflow.worker.settings import WorkerSettings

if TYPE_CHECKING:
    from dataflow.worker.runner import Worker

T = TypeVar("T")

MAX_RETRIES = 1_000_000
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
        self._path, self._create, self._clock = path, create, clock
        self._thread: ThreadPoolExecutor | None = None

    async def __aenter__(self) -> Self:
        if self._thread is not None:
            raise RuntimeError("This queue is already open. Share it, or create another.")
        self._thread = ThreadPoolExecutor(1, "dataflow-jobs")
        try:
            self._db = await self._on_thread(
                Database, self._path, create=self._create, clock=self._clock
            )
        except BaseException:
            self._end_thread()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        try:
            await asyncio.shield(self._on_thread(self._db.close))
        finally:
            self._end_thread()

    async def submit(
        self,
        target: str | Callable[..., Any],
        /,
        *args: Any,
        kwargs: Mapping[str, Any] | None = None,
        retries: int = RETRIES,
        timeout: float | None = None,
    ) -> str:
        """Store a job with a copy of its arguments, and return its id once it is on disk.

        `target` is `"module:function"`, which is not imported, or a module's function, and `kwargs`
        are its keywords. A job that raises is tried `retries` more times. `timeout` is in seconds,
        for each attempt.
        """
        if not (isinstance(retries, int) and 0 <= retries <= MAX_RETRIES):
            raise ValueError(f"retries must be from 0 to {MAX_RETRIES:,}, not {retries!r}.")
        if timeout is not None and (math.isnan(timeout) or timeout < 0):
            raise ValueError(f"timeout must be 0 or more seconds, or None, not {timeout!r}.")
        name, keywords = portable_name(target), checked_keywords(kwargs)
        return await self._ask(store.submit, name, args, retries, timeout, keywords)

    async def job(self, job_id: str) -> Job:
        return await self._ask(store.job, job_id)

    async def jobs(self, *statuses: str) -> list[Job]:
        """All the jobs, or those with one of these statuses, the oldest first."""
        return await self._ask(store.jobs, _known(statuses) or STATUSES)

    async def result(self, job_id: str, *, wait: bool = True) -> Any:
        """A job's result, when it has ended. One that has none raises `JobError`."""
        while wait and not (await self.job(job_id)).is_finished:
            await asyncio.sleep(_POLL)
        return await self._ask(store.result, job_id)

    async def cancel(self, job_id: str) -> None:
        """End a queued or running job. Its worker stops computing within a second."""
        await self._ask(store.cancel, job_id)

    async def retry(self, job_id: str, *, restart: bool = False) -> None:
        """Queue a failed, runaway or cancelled job again. `restart` discards its checkpoint."""
        await self._ask(store.retry, job_id, restart)

    async def prune(self, *statuses: str, older_than: float = 0) -> int:
        """Delete the jobs that ended over `older_than` seconds ago, and return their number."""
        if not older_than >= 0:
            raise ValueError(f"older_than must be 0 or more seconds, not {older_than!r}.")
        return await self._ask(store.prune, _known(statuses) or FINISHED, older_than)

    async def work(self, **options: Any) -> None:
        """Be a worker, with the options of `dataflow worker`, such as `until_empty=True`.

        When cancelled, it checkpoints its jobs and hands them back.
        """
        async with self._worker(WorkerSettings(**options)) as worker:
            await worker.run()

    @contextlib.asynccontextmanager
    async def _worker(self, settings: WorkerSettings) -> AsyncIterator["Worker"]:
        from dataflow.worker.runner import Worker  # It brings an HTTP server along.

        # A connection of its own, as a worker's writes do not wait for the disk.
        path = await self._ask(lambda db: db.name)
        async with JobQueue(path, clock=self._clock) as own:
            yield await own._ask(Worker, own._on_thread, settings)

    async def _ask(self, function: Callable[..., T], *args: Any) -> T:
        return await self._on_thread(lambda: function(self._db, *args))

    async def _on_thread(self, function: Callable[..., T], /, *args: Any, **keywords: Any) -> T:
        if self._thread is None:
            raise RuntimeError(
                "This queue is not open. Use it inside `async with df.JobQueue(path) as queue:`."
            )
        call = functools.partial(function, *args, **keywords)
        return await asyncio.get_running_loop().run_in_executor(self._thread, call)

    def _end_thread(self) -> None:
        thread, self._thread = self._thread, None
        assert thread is not None
        thread.shutdown()


def _known(statuses: tuple[str, ...]) -> tuple[str, ...]:
    for status in statuses:
        if status not in STATUSES:
            raise ValueError(f"A status is one of {', '.join(STATUSES)}, not {status!r}.")
    return statuses
