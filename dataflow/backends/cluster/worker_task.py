"""The task that a Dask worker runs, and the messages that it exchanges with the caller."""

import asyncio
import pickle
import secrets
import sys
import tempfile
import time
import traceback
from collections import Counter, deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import distributed
import numpy as np

from dataflow import events
from dataflow.backends.blocks.runner import BlockRunner
from dataflow.backends.cluster.captures import Unshippable
from dataflow.backends.cluster.hosting import Hosted
from dataflow.backends.cluster.payloads import Delivery
from dataflow.backends.cluster.worker_client import client_of
from dataflow.events import Event
from dataflow.runtime.execution import Request, Services
from dataflow.scheduler.telemetry.emission import Log
from dataflow.scheduler.telemetry.listeners import Listeners
from dataflow.scheduler.telemetry.sampling import LoopStates
from dataflow.scheduler.threads.pool import Pool
from dataflow.termination.watch import Watch
from dataflow.values.abstract_types import abstract_type_of, may_hold
from dataflow.values.handlers import ValueCategory

Queue: Any = distributed.Queue

INTERVAL = 0.05
"""The seconds between two looks at what there is to send, and at whether to stop."""

SAVE = "save"
"""The caller's request for a checkpoint now."""


def versions() -> str:
    """Bytecode, and the bits of a result, hold only where these are the same."""
    return "Python {}.{} with NumPy {}".format(*sys.version_info[:2], np.__version__)


@dataclass(frozen=True)
class TaskSettings:
    """The options of the caller's session that a cluster's worker needs."""

    threads: int
    fuse: bool
    optimize: bool
    watch: Watch
    detailed: bool
    has_checkpoints: bool
    allow_changes: bool
    errstate: dict[str, Any]
    versions: str = field(default_factory=versions)


@dataclass(frozen=True)
class Batch:
    """What an attempt sends. Dask makes another attempt when it loses a worker."""

    attempt: str
    worker: str
    events: list[Event]
    """One that reports a saved checkpoint has the file's bytes as `data`."""
    ops: list[str]
    answers: list[bool]
    """To the requests for a checkpoint, in order."""
    firings: Counter[tuple[str, str]] | None
    """Only the last batch has them."""
    state: LoopStates
    """In the last batch: the plain data among the variables of the loops that were stopped."""


def requests_name(key: str) -> str:
    return f"{key}-requests"


def perform(key: str, settings: TaskSettings, payload: bytes) -> bytes | Unshippable:
    """The reply to a payload. Errors are values, or Dask would log them as its own."""
    channel = _Channel(key, settings)
    try:
        channel.send()
        if settings.versions != versions():
            raise Unshippable(f"the worker has {versions()}, and this is {settings.versions}")
        delivery = Delivery(payload)
        with tempfile.TemporaryDirectory(prefix="dataflow-") as folder:
            checkpoint = channel.fetch_checkpoints(Path(folder))
            with np.errstate(**settings.errstate):
                result, error = asyncio.run(_host(delivery, settings, channel, checkpoint))
        if isinstance(error, Unshippable):
            raise error
        where = "".join(traceback.format_tb(error.__traceback__)) if error else ""
        if channel.is_abandoned:
            raise distributed.Reschedule  # It runs again only if somebody still wants it.
        return delivery.reply((result, error, where))
    except Unshippable as refusal:
        return Unshippable(str(refusal))
    finally:
        channel.close()


async def _host(
    delivery: Delivery, settings: TaskSettings, channel: "_Channel", checkpoint: Path | None
) -> tuple[Any, BaseException | None]:
    """This event loop is the task's own, so the channel may block it."""
    pool = Pool(settings.threads)
    services = Services(
        pool,
        settings.fuse,
        settings.optimize,
        settings.watch,
        Log(None),
        Listeners(()),
        BlockRunner,
    )
    allow_changes = settings.allow_changes and checkpoint is not None
    request = Request(delivery.graph, delivery.values, {}, None, checkpoint, allow_changes)
    run = Hosted(services, request, channel.add, detailed=settings.detailed)
    saves: deque[asyncio.Task[bool]] = deque()
    try:
        while not (await asyncio.wait([run.ended], timeout=INTERVAL))[0]:
            if channel.is_abandoned:
                run.cancel()
            saves += (asyncio.create_task(run.save()) for _ in range(channel.count_requests()))
            while saves and saves[0].done():
                channel.answers.append(saves.popleft().result())
            channel.send(run.ops_in_flight())
    finally:
        run.cancel()
        await run.ended
        pool.close()
    channel.firings = run.firings
    channel.state = {
        frame: {
            name: x
            for name, x in variables.items()
            if not may_hold(abstract_type_of(x), ValueCategory.OBJECT)
        }
        for frame, variables in run.last_state.items()
    }
    return run.outcome


class _Channel:
    """The worker's end of two queues on the scheduler. Only checkpoints need the second."""

    def __init__(self, key: str, settings: TaskSettings) -> None:
        self._key, self._attempt = key, secrets.token_hex(8)
        self._worker = distributed.get_worker()
        client = client_of(self._worker)
        self._batches: Any = Queue(key, client)
        self._requests: Any = None
        if settings.has_checkpoints:
            self._requests = Queue(requests_name(key), client)
        self._events: deque[Event] = deque()
        self._early_requests = 0
        self._sent_at = -events.HEARTBEAT
        self.answers: list[bool] = []
        self.firings: Counter[tuple[str, str]] = Counter()
        self.state: LoopStates = {}

    @property
    def is_abandoned(self) -> bool:
        """The caller has cancelled the task, or has died. Dask only takes note of that."""
        task = self._worker.state.tasks.get(self._key)
        return self._is_closing or task is None or task.state == "cancelled"

    @property
    def _is_closing(self) -> bool:
        return self._worker.status.name in ("closing", "closed")

    def add(self, event: Event) -> None:
        if event["event"] == events.CHECKPOINT_SAVED:
            event = event | {"data": Path(event["path"]).read_bytes()}
        self._events.append(event)

    def fetch_checkpoints(self, folder: Path) -> Path | None:
        """The caller answers an attempt's first batch with the files that it has by then."""
        files = None
        while self._requests and not self.is_abandoned:
            for message in map(pickle.loads, self._requests.get(batch=True)):
                if message == SAVE:
                    self._early_requests += 1
                elif message[0] == self._attempt:
                    files = message[1]
            if files is not None:
                for name, data in files.items():
                    (folder / name).write_bytes(data)
                return folder
            time.sleep(INTERVAL / 5)
        return None

    def count_requests(self) -> int:
        early, self._early_requests = self._early_requests, 0
        return early + len(self._requests.get(batch=True)) if self._requests else 0

    def send(self, ops: list[str] | None = None, *, is_last: bool = False) -> None:
        now = time.monotonic()
        if is_last or self._events or self.answers or now - self._sent_at >= events.HEARTBEAT:
            taken = [self._events.popleft() for _ in range(len(self._events))]
            firings = self.firings if is_last else None
            batch = Batch(
                self._attempt,
                self._worker.address,
                taken,
                ops or [],
                self.answers,
                firings,
                self.state,
            )
            self._batches.put(pickle.dumps(batch))
            self.answers, self._sent_at = [], now

    def close(self) -> None:
        # A worker that is closing says nothing, so that the caller waits for the next attempt.
        if not self._is_closing:
            self.send(is_last=True)
            for queue in filter(None, [self._batches, self._requests]):
                queue.close()
