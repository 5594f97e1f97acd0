"""A session's connection to a Dask scheduler."""

import asyncio
import contextlib
import importlib.util
from collections.abc import Awaitable, Callable
from concurrent import futures
from typing import Any, TypeVar

import anyio

from dataflow.scheduler.threads.pool import Pool

T = TypeVar("T")


async def in_pool(pool: Pool, function: Callable[..., T], *args: Any) -> T:
    """Call on one of the session's threads. Even if cancelled, it waits for the call to end."""
    outcome: futures.Future[T] = futures.Future()

    def job() -> None:
        try:
            outcome.set_result(function(*args))
        except BaseException as error:
            outcome.set_exception(error)

    pool.submit(job)
    return await to_the_end(asyncio.wrap_future(outcome))


async def to_the_end(work: "asyncio.Future[T]", stop: Callable[[], object] = lambda: None) -> T:
    """Await work that cannot be dropped. A cancellation tells it to stop, and waits for that."""
    try:
        await asyncio.wait([work])
    except asyncio.CancelledError:
        stop()
        while not work.done():
            with contextlib.suppress(asyncio.CancelledError), anyio.CancelScope(shield=True):
                await asyncio.wait([work])
        if not work.cancelled():
            work.exception()  # Or asyncio would log that nobody looked.
        raise
    return work.result()


class Connection:
    """A client of our own, with its own thread, whatever kind of client the user has.

    So Dask never works on the application's event loop, and closing it closes nothing of theirs.
    """

    def __init__(self, cluster: Any) -> None:
        if importlib.util.find_spec("distributed") is None:
            raise ImportError(
                "cluster= needs Dask. Install it with: pip install 'dataflow-frames[dask]'"
            )
        if not isinstance(cluster, str) and not any(
            hasattr(cluster, name) for name in ("scheduler_address", "scheduler")
        ):
            raise TypeError(
                "cluster must be a scheduler's address, a distributed.Client or a Dask cluster, "
                f"not {cluster!r}."
            )
        self._cluster = cluster
        self.client: Any = None

    async def open(self, pool: Pool) -> None:
        try:
            await in_pool(pool, self._connect)
        except asyncio.CancelledError:
            await self.close(pool)
            raise

    async def close(self, pool: Pool) -> None:
        client, self.client = self.client, None
        if client is not None:
            await in_pool(pool, client.close)

    def _connect(self) -> None:
        # Importing Dask takes a second, so that is done here: off the event loop, and on demand.
        import distributed

        given = self._cluster
        address = given if isinstance(given, str) else _address_of(given)
        security = getattr(given, "security", None)
        self.client = distributed.Client(  # type: ignore[no-untyped-call]
            address, security=security, set_as_default=False, asynchronous=False, name="dataflow"
        )

    async def call(self, function: Callable[[], Awaitable[T]]) -> T:
        """Call on the client's own event loop, where its methods are async."""

        async def on_its_loop() -> T:
            return await function()

        loop = self.client.loop.asyncio_loop
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(on_its_loop(), loop))


def _address_of(given: Any) -> str:
    address = getattr(given, "scheduler_address", None) or getattr(given.scheduler, "address", None)
    if not isinstance(address, str) or "://" not in address:
        raise ValueError(f"{given!r} is not running. Start it, or await it, before the session.")
    return address
