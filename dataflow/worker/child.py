"""The program of a `WorkerProcess`: it takes orders from its parent, works, and reports back."""

import asyncio
import fcntl
import json
import logging
import os
import sys
import threading
import time
from typing import Any

from dataflow.forks import fork_safe_lock
from dataflow.scheduler.threads.pool import abandoned_threads
from dataflow.targets import TargetError
from dataflow.worker.attempt import Attempt
from dataflow.worker.database_thread import DatabaseThread
from dataflow.worker.jobs import QueueError
from dataflow.worker.journal import logger
from dataflow.worker.leases import Lease
from dataflow.worker.process import TICK
from dataflow.worker.runner import Worker
from dataflow.worker.settings import WorkerSettings
from dataflow.worker.signals import on_stop_signal

LINGER = 5.0
"""The seconds that an abandoned call may go on, in case it is about to return."""

_reporting = fork_safe_lock()


class ReplaceableWorker(Worker):
    """A worker that gives way to a new process, as nothing else ends the calls that it abandons.

    It does so when it has no job to lose, or when those calls are as many as its slots.
    """

    wants_restart = False
    _last_clean = 0.0

    def _keeper(self) -> int | None:
        return os.getppid()

    async def _make_round(self) -> None:
        await super()._make_round()
        if not abandoned_threads():
            self._last_clean = time.monotonic()

    async def _claim(self) -> None:
        is_overdue = time.monotonic() - self._last_clean > LINGER and not self._is_stopping
        stuck = abandoned_threads() if is_overdue else 0
        if stuck >= (self._settings.concurrency if self._attempts else 1):
            logger.info("Worker %s makes way for a new process, to end abandoned calls.", self.id)
            self.wants_restart = True
            self.stop()
        await super()._claim()


class IsolatedWorker(Worker):
    """A worker for the one job that its parent has claimed."""

    lease: Lease | None

    async def _claim(self) -> None:
        if self.lease:
            self._begin(Attempt(self.lease, self._journal))
            self.lease = None

    async def _is_finished(self) -> bool:
        return not self._is_busy()

    def _beat(self) -> None:
        """The heartbeat is the parent's."""

    def _sign_off(self) -> None:
        """So are the other leases."""


class _Reporter(logging.Handler):
    """The pipe to the parent, which also speaks this process's log messages."""

    def __init__(self, pipe: int) -> None:
        super().__init__()
        self._pipe, self._pid = pipe, os.getpid()

    def emit(self, record: logging.LogRecord) -> None:
        self.report(logger=record.name, level=record.levelno, text=self.format(record))

    def report(self, **fields: Any) -> None:
        if os.getpid() == self._pid:  # The lines of a job's forks could get between ours.
            with _reporting, open(self._pipe, "w", closefd=False) as pipe:
                pipe.write(f"{json.dumps(fields)}\n")

    async def keep_reporting(self) -> None:
        while True:
            self.report()
            await asyncio.sleep(TICK)


def main() -> None:
    lifeline, reports = map(int, sys.argv[2:])
    with open(lifeline, closefd=False) as pipe:
        orders = json.loads(pipe.readline() or sys.exit(1))
    for end in (lifeline, reports):
        os.set_inheritable(end, False)
    _end_with_parent(lifeline)
    sys.path[:] = orders["path"]
    reporter = _Reporter(reports)
    logger.setLevel(orders["log_level"])
    logging.getLogger("dataflow").addHandler(reporter)
    try:
        asyncio.run(_work(orders, reporter))
    except (QueueError, TargetError) as error:
        reporter.report(failure=str(error))
    if orders["lease"] or abandoned_threads():  # An orderly exit might wait for them.
        sys.stdout.flush()
        os._exit(0)


async def _work(orders: dict[str, Any], reporter: _Reporter) -> None:
    settings, lease = WorkerSettings.from_fields(orders["settings"]), orders["lease"]
    async with DatabaseThread(orders["db"], create=False) as thread:
        kind: type[Any] = IsolatedWorker if lease else ReplaceableWorker
        worker = await thread.ask(kind, thread.call, settings, orders["worker"])
        if lease:
            worker.lease = Lease(**lease)
        else:
            logger.info("Worker %s is serving %s.", worker.id, orders["db"])
        on_stop_signal(worker.stop)
        reporter.report()
        reporting = asyncio.create_task(reporter.keep_reporting())
        try:
            await worker.run()
        finally:
            reporting.cancel()
        reporter.report(wants_restart=not lease and worker.wants_restart)


def _end_with_parent(lifeline: int) -> None:
    def wait() -> None:
        os.read(lifeline, 1)
        os._exit(1)

    threading.Thread(target=wait, name="dataflow-lifeline", daemon=True).start()
    # On Linux the closing then sends a fatal SIGIO, which needs no GIL.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
