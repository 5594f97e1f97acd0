"""The caller's side of one task on the cluster."""

import asyncio
import pickle
import secrets
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent import futures
from functools import partial
from typing import Any, cast

from dataflow import events
from dataflow.backends.cluster import worker_task
from dataflow.backends.cluster.captures import Unshippable
from dataflow.backends.cluster.connection import Connection, in_pool
from dataflow.backends.cluster.mirror import Mirror
from dataflow.backends.cluster.relay import Relay
from dataflow.scheduler.telemetry.sampling import LoopStates
from dataflow.scheduler.threads.pool import Pool

_LONGEST_PAUSE = 0.25
"""The most seconds between two looks at a task that nobody is waiting to stop or save."""
_SILENCE = 4 * events.HEARTBEAT
"""A worker that is told to stop, and says nothing for this long, is taken to be gone."""


class RemoteTask:
    """One task on the cluster, as its caller sees it.

    `emit` takes the name, level and fields of an event about the task.
    """

    def __init__(
        self,
        connection: Connection,
        pool: Pool,
        relay: Relay,
        mirror: Mirror | None,
        emit: Callable[..., Any],
    ) -> None:
        self._connection, self._pool = connection, pool
        self._relay, self._mirror, self._emit = relay, mirror, emit
        self._key = f"dataflow-{secrets.token_hex(16)}"
        self._workers: dict[str, str] = {}
        """By attempt, the current one last."""
        self._is_stopped = False
        self._saves: deque[asyncio.Future[bool]] = deque()
        self._future: Any = None
        self._reply: asyncio.Task[bytes | Exception]
        self._batches: Any = None
        self._requests: Any = None
        self.ops: list[str] = []
        self.firings: Counter[tuple[str, str]] = Counter()
        self.state: LoopStates = {}

    async def run(self, settings: worker_task.TaskSettings, payload: bytes) -> bytes | None:
        """The worker's reply, or `None` if it was stopped."""
        call = self._connection.call
        try:
            await in_pool(self._pool, self._open_queues)
            await call(lambda: self._submit(settings, payload))
            await self._listen()
            reply = None if self._is_stopped else self._reply.result()
        finally:
            self._answer([False] * len(self._saves))
            self._workers.clear()
            await call(self._release)
            await in_pool(self._pool, self._relay.end_attempt)
        if isinstance(reply, Exception):
            raise reply
        return reply

    def stop(self) -> None:
        self._is_stopped = True
        self._connection.client.loop.add_callback(self._cancel)

    async def save(self) -> bool:
        if not self._workers or self._is_stopped:
            return False
        answer: asyncio.Future[bool] = asyncio.Future()
        self._saves.append(answer)
        await self._request(worker_task.SAVE)
        return await asyncio.shield(answer)

    async def _listen(self) -> None:
        """To the reply, not the last batch: a worker may yet be lost with the reply on it."""
        started = heard_at = time.monotonic()
        is_over = False
        while True:
            # Each look costs the scheduler milliseconds, so an old task's events come in batches.
            longest = worker_task.INTERVAL if self._is_stopped or self._saves else _LONGEST_PAUSE
            pause = min(longest, max(0.002, (time.monotonic() - started) / 4))
            has_ended, batches = await self._connection.call(partial(self._poll, pause))
            for data in batches:
                is_over = await self._take(await in_pool(self._pool, pickle.loads, data))
                heard_at = time.monotonic()
            is_silent = not self._workers or time.monotonic() - heard_at > _SILENCE
            if (is_over or is_silent) if self._is_stopped else has_ended:
                return

    async def _take(self, batch: worker_task.Batch) -> bool:
        """Returns whether it was the current attempt's last."""
        if batch.attempt not in self._workers:
            self._answer([False] * len(self._saves))
            earlier, self._workers[batch.attempt] = [*self._workers.values()], batch.worker
            await in_pool(self._pool, self._announce, batch.worker, earlier)
            if self._mirror:
                await self._request((batch.attempt, await in_pool(self._pool, self._mirror.read)))
        if batch.attempt != next(reversed(self._workers)):
            return False  # It was given up for lost.
        self.ops = batch.ops
        if batch.events:
            await in_pool(self._pool, self._pass_on, batch.events)
        self._answer(batch.answers)
        self.firings, self.state = batch.firings or Counter(), batch.state
        return batch.firings is not None

    def _announce(self, worker: str, earlier: list[str]) -> None:
        if earlier:
            self._relay.end_attempt()
            message = f"The Dask worker {earlier[-1]} was lost. Its work runs again on {worker}."
            self._emit(events.CLUSTER_LOST, "warning", worker=earlier[-1], message=message)
        self._emit(events.CLUSTER_STARTED, "info", worker=worker)

    def _pass_on(self, batch: list[events.Event]) -> None:
        for event in batch:
            self._relay(self._mirror.take(event) if self._mirror else event)

    def _answer(self, answers: list[bool]) -> None:
        for is_saved in answers[: len(self._saves)]:
            self._saves.popleft().set_result(is_saved)

    async def _request(self, message: object) -> None:
        await self._connection.call(lambda: self._requests.put(pickle.dumps(message)))

    def _open_queues(self) -> None:
        """The blocking way: an awaited queue is opened twice, so the scheduler never drops it."""
        client = self._connection.client
        self._batches = worker_task.Queue(self._key, client)
        if self._mirror:
            self._requests = worker_task.Queue(worker_task.requests_name(self._key), client)

    # On the client's event loop.

    async def _submit(self, settings: worker_task.TaskSettings, payload: bytes) -> None:
        client = self._connection.client
        self._future = client.submit(
            worker_task.perform, self._key, settings, payload, key=self._key
        )
        self._reply = asyncio.create_task(self._result())
        if self._is_stopped:
            await self._cancel()

    async def _poll(self, pause: float) -> tuple[bool, list[bytes]]:
        """A blocking `get` would hold a connection, and the scheduler logs each one's timeout."""
        if self._is_stopped:
            await asyncio.sleep(pause)
        else:
            await asyncio.wait([self._reply], timeout=pause)
        return self._reply.done(), await self._batches.get(batch=True)

    async def _result(self) -> bytes | Exception:
        """The reply, or what Dask says in its place."""
        try:
            return cast(bytes | Unshippable, await self._future)
        except (asyncio.CancelledError, futures.CancelledError) as error:
            return ConnectionError(f"Dask gave up the task: {error}")
        except Exception as error:
            return error

    async def _cancel(self) -> None:
        if self._future is not None:
            await self._future.cancel()

    async def _release(self) -> None:
        """With that, a task that is still running stops too."""
        if self._future is not None:
            self._reply.cancel()
            self._future.release()
        for queue in filter(None, [self._batches, self._requests]):
            queue.close()
