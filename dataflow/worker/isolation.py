"""An attempt in a process of its own, whose death shows that the job is to blame."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from dataflow.worker.attempt import Attempt
from dataflow.worker.calls import SAVE_TIMEOUT
from dataflow.worker.journal import Journal
from dataflow.worker.leases import Lease
from dataflow.worker.process import WorkerProcess


class IsolatedAttempt(Attempt):
    """The process holds the lease in the worker's name, and stores the outcome itself."""

    def __init__(self, lease: Lease, log: Journal, process: WorkerProcess) -> None:
        super().__init__(lease, log)
        self.process = process
        self._has_exited = asyncio.Event()

    async def delegate(self, is_overdue: Callable[[float], Awaitable[bool]]) -> int:
        """Returns the process's exit status."""
        try:
            return await self.process.run(is_overdue)
        finally:
            self._has_exited.set()

    async def save(self) -> None:
        self.interrupt()  # That makes it save, and hand the job back.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(SAVE_TIMEOUT):
                await self._has_exited.wait()

    def interrupt(self) -> None:
        super().interrupt()
        self.process.stop()
