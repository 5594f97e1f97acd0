"""A worker in a child process, as its parent sees it.

A compiled call that holds the GIL freezes all of a process, its timers too. So the child reports
a few times a second, and a parent that hears nothing while a job is overdue ends it.
"""

import asyncio
import contextlib
import importlib.util
import json
import logging
import os
import signal
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from dataflow.worker.journal import logger
from dataflow.worker.leases import Lease
from dataflow.worker.settings import WorkerSettings

IS_AVAILABLE = importlib.util.find_spec("fcntl") is not None
"""Windows cannot hand pipes to a child in this way."""

TICK = 0.25
FROZEN_TICKS = 10
"""Silence is counted in the parent's own ticks, as the two may have been suspended together."""

_START = (
    "import sys; sys.path.insert(0, sys.argv[1]); from dataflow.worker.child import main; main()"
)


class WorkerProcess:
    """A child that works under the name `worker`: on one `lease`, or without one on any job."""

    def __init__(
        self, db: str, worker: str, settings: WorkerSettings, lease: Lease | None = None
    ) -> None:
        self.failure: str | None = None
        """Why the child could not go on, if it has said so."""
        self.wants_restart = False
        self.was_frozen = False
        self._orders = {
            "db": db,
            "worker": worker,
            "lease": lease and vars(lease) | {"small_arguments": None},
            "settings": settings.as_fields(),
            "path": list(map(str, sys.path)),
            "log_level": logger.getEffectiveLevel(),
        }
        self._process: asyncio.subprocess.Process | None = None
        self._is_stopping = False
        self._heard_at: float | None = None
        self._silent_ticks = 0
        self._unread = b""

    def stop(self) -> None:
        """Have it checkpoint its jobs, hand them back and exit."""
        if not self._is_stopping:
            self._is_stopping, self._silent_ticks = True, 0
            if self._heard_at is not None:  # Until then it has no handler for the signal.
                self._signal(signal.SIGTERM)

    async def run(self, end_overdue: Callable[[float], Awaitable[bool]]) -> int:
        """Returns its exit status.

        While it is frozen, `end_overdue` is asked, with the time of its last report, to end the
        jobs that it should have ended itself. If there were any, it is killed.
        """
        loop = asyncio.get_running_loop()
        with contextlib.ExitStack() as stack:
            # The child ends when its lifeline closes, as that does at our death.
            (their_lifeline, lifeline), (reports, their_reports) = os.pipe(), os.pipe()
            stack.callback(os.close, lifeline)
            stack.callback(os.close, reports)
            try:
                self._process = process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-P", "-c", _START, Path(__file__).parents[2]),
                    *map(str, (their_lifeline, their_reports)),
                    pass_fds=(their_lifeline, their_reports),
                    start_new_session=True,  # Ctrl-C is for the parent alone.
                )
            finally:
                os.close(their_lifeline)
                os.close(their_reports)
            with contextlib.suppress(BrokenPipeError), open(lifeline, "w", closefd=False) as pipe:
                print(json.dumps(self._orders, default=os.fspath), file=pipe)
            os.set_blocking(reports, False)
            loop.add_reader(reports, self._read, reports)
            stack.callback(loop.remove_reader, reports)
            exited = asyncio.ensure_future(process.wait())
            while (await asyncio.wait([exited], timeout=TICK))[1]:
                await self._tick(end_overdue)
            self._read(reports)
            return exited.result()

    async def _tick(self, end_overdue: Callable[[float], Awaitable[bool]]) -> None:
        self._silent_ticks += 1
        if self._heard_at is None or self._silent_ticks < FROZEN_TICKS:
            return
        if await end_overdue(self._heard_at) or self._is_stopping:
            self.was_frozen = True
            self._signal(signal.SIGKILL)

    def _read(self, reports: int) -> None:
        with contextlib.suppress(BlockingIOError):
            while data := os.read(reports, 1 << 16):
                *lines, self._unread = (self._unread + data).split(b"\n")
                for line in lines:
                    self._hear(json.loads(line))
            asyncio.get_running_loop().remove_reader(reports)

    def _hear(self, report: dict[str, Any]) -> None:
        match report:
            case {"logger": name, "level": level, "text": text}:
                logging.getLogger(name).log(level, "%s", text)
            case {"failure": failure}:
                self.failure = failure
            case {"wants_restart": wants_restart}:
                self.wants_restart = wants_restart
            case _:
                if self._heard_at is None and self._is_stopping:
                    self._signal(signal.SIGTERM)
                self._heard_at, self._silent_ticks = time.time(), 0

    def _signal(self, number: int) -> None:
        if self._process and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._process.pid, number)
