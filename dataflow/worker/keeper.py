"""The process of `dataflow worker`. It runs no job, so it can end a child that one has frozen."""

import contextlib
import os

from dataflow.worker import leases
from dataflow.worker.database_thread import DatabaseThread
from dataflow.worker.jobs import QueueError, StorageError
from dataflow.worker.journal import Journal, logger
from dataflow.worker.leases import Lease, Leases, Setback
from dataflow.worker.process import WorkerProcess
from dataflow.worker.settings import WorkerSettings, worker_name


class Keeper:
    """The parent of one worker process after another."""

    def __init__(self, db: str | os.PathLike[str], settings: WorkerSettings) -> None:
        self._db, self._settings = os.fspath(db), settings
        self._process: WorkerProcess | None = None
        self._is_stopping = False

    def stop(self) -> None:
        self._is_stopping = True
        if self._process:
            self._process.stop()

    async def run(self) -> int:
        """Returns the exit status of the last child. One that a job has killed is the last."""
        async with DatabaseThread(self._db) as self._thread:
            while not self._is_stopping:
                self._name = worker_name()
                self._leases = await self._thread.ask(Leases, self._name)
                self._process = process = WorkerProcess(self._db, self._name, self._settings)
                if self._is_stopping:
                    break
                status = await process.run(self._end_overdue)
                if process.failure:
                    raise QueueError(process.failure)
                if not (process.was_frozen or process.wants_restart):
                    return status
        return 0

    async def _end_overdue(self, frozen_since: float) -> bool:
        try:
            overdue = await self._thread.call(self._leases.overdue, frozen_since)
            # Any job whose time is up ends with the process, or it would get all of it again.
            for lease in overdue and await self._thread.call(self._leases.due, frozen_since):
                await self._settle(lease, leases.after_freeze(lease))
            if self._is_stopping:
                for lease in await self._thread.call(self._leases.held_by, self._name):
                    await self._settle(lease, leases.handed_back(lease))
        except StorageError:
            return False  # It is asked again at the next tick.
        if overdue:
            logger.warning("Worker %s is frozen by a compiled call, and is ended.", self._name)
        return bool(overdue)

    async def _settle(self, lease: Lease, setback: Setback) -> None:
        what, message = await self._thread.call(self._leases.settle, lease, {}, setback)
        with contextlib.closing(Journal(self._name, self._settings.log)) as journal:
            journal.tell(lease, what, message)
