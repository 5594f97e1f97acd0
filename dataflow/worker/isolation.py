"""An attempt in a process of its own, whose death shows that the job is to blame."""

import asyncio
import contextlib
import json
import os
import signal
import sys
from pathlib import Path

from dataflow.worker.attempt import Attempt
from dataflow.worker.calls import SAVE_TIMEOUT
from dataflow.worker.journal import logger
from dataflow.worker.settings import WorkerSettings

COULD_NOT_WRITE = 75
"""The exit status of a process that the database has failed."""

_START = (
    "import sys; sys.path.insert(0, sys.argv[1]); "
    "from dataflow.worker.isolated_worker import main; main()"
)


class IsolatedAttempt(Attempt):
    """The process holds the lease in the worker's name, and stores the outcome itself."""

    _process: asyncio.subprocess.Process | None = None

    async def delegate(self, db: str, worker: str, settings: WorkerSettings) -> int:
        """Returns the process's exit status."""
        orders = {
            "db": db,
            "worker": worker,
            "lease": vars(self.lease) | {"small_arguments": None},
            "settings": settings.as_fields(),
            "path": list(map(str, sys.path)),
            "log_level": logger.getEffectiveLevel(),
        }
        self._process = process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-c", _START, Path(__file__).parents[2]),
            stdin=asyncio.subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the worker alone.
        )
        assert process.stdin is not None
        with contextlib.closing(process.stdin):  # It ends when this closes, as at our death.
            process.stdin.write(json.dumps(orders, default=os.fspath).encode() + b"\n")
            if self.is_interrupted:
                self.interrupt()
            return await process.wait()

    async def save(self) -> None:
        self.interrupt()  # SIGTERM makes it save, and hand the job back.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(SAVE_TIMEOUT):
                if self._process:
                    await self._process.wait()

    def interrupt(self) -> None:
        self.is_interrupted = True
        if self._process and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._process.pid, signal.SIGTERM)
