"""The process of an isolated attempt: a worker for one job that its parent has claimed."""

import asyncio
import json
import logging
import os
import sys
import threading
from typing import Any, NoReturn

from dataflow.worker.attempt import Attempt
from dataflow.worker.database_thread import DatabaseThread
from dataflow.worker.isolation import COULD_NOT_WRITE
from dataflow.worker.jobs import QueueError
from dataflow.worker.journal import Speaker, logger
from dataflow.worker.leases import Lease
from dataflow.worker.runner import Worker
from dataflow.worker.settings import WorkerSettings
from dataflow.worker.signals import on_stop_signal


class IsolatedWorker(Worker):
    """A worker in a child process, for the one job that its parent has claimed."""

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


def main() -> None:
    orders = json.loads(sys.stdin.readline())
    sys.path[:] = orders["path"]
    logger.setLevel(orders["log_level"])
    logging.getLogger("dataflow").addHandler(Speaker())
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        asyncio.run(_work(orders))
    except QueueError as error:
        _leave(error)
    _leave(None)


async def _work(orders: dict[str, Any]) -> None:
    async with DatabaseThread(orders["db"], create=False) as thread:
        settings = WorkerSettings.from_fields(orders["settings"])
        worker = await thread.ask(IsolatedWorker, thread.call, settings, orders["worker"])
        worker.lease = Lease(**orders["lease"])
        on_stop_signal(worker.stop)
        await worker.run(on_stuck=_leave)


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _leave(failure: BaseException | None) -> NoReturn:
    """Exit without waiting for threads that the job has left."""
    if failure:
        logger.warning("%s", failure)
    sys.stdout.flush()
    os._exit(COULD_NOT_WRITE if failure else 0)
