"""The worker: it claims jobs, runs them in one session, and stores what becomes of them."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import threadpool_limits

from dataflow.errors import CheckpointError
from dataflow.runtime.session import Session
from dataflow.scheduler.threads.pool import usable_cores
from dataflow.targets import Arguments
from dataflow.worker import leases, metrics, payloads
from dataflow.worker.attempt import POSTPONEMENT, Attempt
from dataflow.worker.calls import LoadedTarget
from dataflow.worker.database import Database
from dataflow.worker.heartbeat import Heartbeat
from dataflow.worker.isolation import IsolatedAttempt
from dataflow.worker.jobs import BusyError, QueueError, StorageError
from dataflow.worker.journal import Journal, logger
from dataflow.worker.leases import JobInput, Leases, Setback
from dataflow.worker.loader import Loader
from dataflow.worker.process import IS_AVAILABLE, WorkerProcess
from dataflow.worker.settings import WorkerSettings, worker_name

T = TypeVar("T")

POLL = 0.1
"""The seconds between two looks for new jobs."""
ROUND = 0.5
"""The seconds between two looks at leases: its own, and those of workers that may be dead."""
STOP_TIMEOUT = 1.0
STALLED = 30.0
"""A worker is unhealthy after this many seconds without a round."""


class Worker:
    """The loop that claims jobs and runs them in one session.

    `on_thread` runs a function on the thread that owns the database's connection.
    """

    def __init__(
        self,
        db: Database,
        on_thread: Callable[..., Awaitable[Any]],
        settings: WorkerSettings,
        name: str | None = None,
    ) -> None:
        self.id = name or worker_name()
        self._db, self._on_thread, self._settings = db, on_thread, settings
        self._loader = Loader(settings.allow)
        self._leases = Leases(db, self.id)
        self._heartbeat = Heartbeat(self._leases.heartbeats / self.id, db.clock, self._keeper())
        self._attempts: dict[Attempt, asyncio.Task[None]] = {}
        self._reported: dict[Attempt, dict[str, Any]] = {}
        self._wake = asyncio.Event()
        self._is_stopping = False
        self._failure: BaseException | None = None
        self._troubles: dict[object, str] = {}
        self._last_round = time.monotonic()

    def stop(self) -> None:
        """Checkpoint the running jobs, hand them back, and let `run` return."""
        self._is_stopping = True
        self._wake.set()

    async def run(self) -> None:
        settings = self._settings
        async with contextlib.AsyncExitStack() as stack:
            try:
                self._journal = stack.enter_context(
                    contextlib.closing(Journal(self.id, settings.log))
                )
            except OSError as error:
                raise QueueError(
                    f"Cannot write the log {settings.log}: {error.strerror}. Check its path."
                ) from error
            if settings.metrics_port is not None:
                address = settings.metrics_host, settings.metrics_port
                stack.enter_context(metrics.serving(address, self._db.name, self._vitals))
            # Checkpointed runs pin their BLAS thread count, so all must start from the same one.
            stack.enter_context(threadpool_limits(max(1, usable_cores() // settings.concurrency)))
            try:
                self._session = await stack.enter_async_context(Session(**settings.for_session()))
            except (OSError, ImportError) as error:
                raise QueueError(f"Cannot use the cluster {settings.cluster}: {error}") from error
            try:
                await self._serve()
            except QueueError as error:
                self._fail(error)
            finally:
                await self._let_go()
        if self._failure:
            raise self._failure

    def _keeper(self) -> int | None:
        """The process that looks after this one, if any."""
        return None

    async def _serve(self) -> None:
        next_round = 0.0
        while not self._is_stopping:
            self._wake.clear()
            if time.monotonic() >= next_round:
                await self._make_round()
                next_round = time.monotonic() + ROUND
            await self._claim()
            if await self._is_finished():
                return
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(POLL):
                    await self._wake.wait()

    async def _is_finished(self) -> bool:
        if not self._settings.until_empty or self._is_busy():
            return False
        return await self._insist(self._leases.is_empty)

    def _is_busy(self) -> bool:
        return any(not attempt.is_interrupted for attempt in self._attempts)

    async def _make_round(self) -> None:
        await self._insist(self._beat)
        held = {attempt.lease: attempt for attempt in self._attempts}
        for lease in await self._insist(self._leases.lost, held):
            held[lease].interrupt()
        for lease, attempt in held.items():
            standing = attempt.standing()
            if attempt in self._attempts and standing != self._reported.get(attempt, {}):
                self._reported[attempt] = standing
                await self._insist(self._leases.update, lease, **standing)
        for lease, (status, columns, _) in await self._insist(self._leases.recover):
            what = "recovered" if status == "queued" else status
            self._journal.tell(lease, what, columns.get("error", ""))
        self._last_round = time.monotonic()

    def _beat(self) -> None:
        try:
            self._heartbeat.beat()
        except OSError as error:
            raise StorageError(
                f"Cannot keep a heartbeat in {self._leases.heartbeats}: {error.strerror}. "
                "Check the free space, and that the worker may write there."
            ) from error

    async def _claim(self) -> None:
        room = self._settings.concurrency - len(self._attempts)
        if room and not self._is_stopping:
            for lease in await self._insist(self._leases.claim, room):
                if lease.deaths < leases.SUSPECT_DEATHS or not IS_AVAILABLE:
                    self._begin(Attempt(lease, self._journal))
                else:
                    settings = dataclasses.replace(self._settings, metrics_port=None)
                    process = WorkerProcess(self._db.name, self.id, settings, lease)
                    self._begin(IsolatedAttempt(lease, self._journal, process))

    def _begin(self, attempt: Attempt) -> None:
        self._attempts[attempt] = asyncio.create_task(self._see_through(attempt))

    async def _see_through(self, attempt: Attempt) -> None:
        try:
            if isinstance(attempt, IsolatedAttempt):
                await self._delegate(attempt)
            else:
                await self._record(attempt, await self._compute(attempt))
        except Exception as error:  # The database has failed, or the worker itself.
            self._fail(error)
        finally:
            del self._attempts[attempt]
            self._reported.pop(attempt, None)
            self._wake.set()

    async def _delegate(self, attempt: IsolatedAttempt) -> None:
        lease, process = attempt.lease, attempt.process

        async def is_overdue(frozen_since: float) -> bool:
            overdue = await self._insist(self._leases.overdue, frozen_since)
            return any(other.id == lease.id for other in overdue)

        status = await attempt.delegate(is_overdue)
        lost = await self._insist(self._leases.lost, [lease])
        if lost and not process.was_frozen:
            return  # The process has stored the outcome.
        if attempt.is_interrupted:
            await self._record(attempt, leases.handed_back(lease))
        elif process.was_frozen:
            await self._record(attempt, leases.after_freeze(lease))
        elif process.failure:
            await self._record(attempt, leases.handed_back(lease, POSTPONEMENT))
            raise StorageError(process.failure)
        else:
            await self._record(attempt, leases.after_crash(lease, status))

    async def _compute(self, attempt: Attempt) -> bytes | Setback:
        lease = attempt.lease
        stored = None
        if not lease.small_arguments:
            stored = await self._insist(self._leases.arguments, lease)
        try:
            call = self._loader.load_if_small(lease) or await self._load(attempt, stored)
            result = await attempt.compute(self._session, *call, self._db.checkpoints(lease.id))
            if _is_small(result):
                return payloads.encode_result(result)
            return await asyncio.to_thread(payloads.encode_result, result)
        except BaseException as error:  # A job may call `sys.exit`.
            is_disk = isinstance(error, CheckpointError) and error.cause == "disk"
            if is_disk and self._settings.until_empty:
                self._fail(StorageError(str(error)))
            return attempt.setback(error)

    async def _load(
        self, attempt: Attempt, stored: tuple[bytes, list[JobInput]] | None
    ) -> tuple[LoadedTarget, Arguments]:
        lease, began = attempt.lease, time.monotonic()
        data, inputs = stored or (lease.small_arguments or b"", [])
        call = await attempt.load(self._loader.load(lease, data, inputs))
        if lease.timeout is not None and time.monotonic() - began > ROUND:
            # Whoever watches this process counts the timeout from there.
            with contextlib.suppress(StorageError):
                await self._on_thread(self._leases.update, lease, started_at=self._db.clock())
        return call

    async def _record(self, attempt: Attempt, outcome: bytes | Setback) -> None:
        what, message = await self._insist(
            self._leases.settle, attempt.lease, attempt.standing(), outcome
        )
        attempt.tell(what, message)

    async def _insist(self, function: Callable[..., T], /, *args: Any, **keywords: Any) -> T:
        """Use the database. A full disk or a lock is waited out, so that no result is lost."""
        token = object()
        try:
            while True:
                try:
                    result: T = await self._on_thread(function, *args, **keywords)
                    return result
                except StorageError as error:
                    may_wait = isinstance(error, BusyError) or not self._settings.until_empty
                    if self._is_stopping or not may_wait:
                        raise
                    if not self._troubles:
                        logger.warning("%s The worker keeps trying.", error)
                    self._troubles[token] = str(error)
                await asyncio.sleep(ROUND)
        finally:
            self._troubles.pop(token, None)

    def _fail(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self.stop()

    async def _let_go(self) -> None:
        self._is_stopping = True

        async def wind_down(attempt: Attempt, task: asyncio.Task[None]) -> None:
            await attempt.save()
            attempt.interrupt()
            await asyncio.wait([task], timeout=STOP_TIMEOUT)
            attempt.abandon()  # Another worker need not wait for a kernel that is in flight.
            await asyncio.wait([task])

        try:
            await asyncio.gather(*(wind_down(*pair) for pair in self._attempts.items()))
        finally:
            await self._on_thread(self._sign_off)

    def _sign_off(self) -> None:
        holds_jobs = True
        with contextlib.suppress(QueueError):
            holds_jobs = bool(self._leases.held_by(self.id))
        self._heartbeat.stop(holds_jobs=holds_jobs)

    def _vitals(self) -> metrics.Vitals:
        """Called on the server's threads."""
        problem = next(iter(self._troubles.copy().values()), None)
        if self._is_stopping:
            problem = "The worker is stopping."
        elif not problem and (silence := time.monotonic() - self._last_round) > STALLED:
            problem = f"The worker has not looked at its jobs for {silence:.0f} s."
        return metrics.Vitals(problem, len(self._attempts), dict(self._journal.counts))


def _is_small(value: Any) -> bool:
    if type(value) is tuple:
        return len(value) <= 8 and all(type(x) is not tuple and _is_small(x) for x in value)
    if isinstance(value, np.ndarray | np.generic):
        return value.nbytes <= leases.SMALL_BYTES
    return value is None or isinstance(value, int | float)
