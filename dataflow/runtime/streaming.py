"""`Session.stream`: one run for each item of a source, with backpressure."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterable
from typing import Any

import anyio

from dataflow.runtime.execution import Execution


async def stream(
    start: Callable[[Any], Execution], items: AsyncIterable[Any] | Iterable[Any], limit: int
) -> AsyncGenerator[Any, None]:
    """A task of its own reads the source, so that a result never waits for the next item."""
    slots = asyncio.Semaphore(limit)
    started: asyncio.Queue[Execution | None] = asyncio.Queue()

    async def feed() -> None:
        try:
            await slots.acquire()
            async for item in items if isinstance(items, AsyncIterable) else _each(items):
                started.put_nowait(start(item))
                del item
                await slots.acquire()
        finally:
            started.put_nowait(None)

    feeder = asyncio.create_task(feed())
    try:
        while run := await started.get():
            yield await run.result()
            slots.release()
        await feeder  # An error of the source comes after the results before it.
    finally:
        feeder.cancel()
        runs = [run for _ in range(started.qsize()) if (run := started.get_nowait())]
        for run in runs:
            run.cancel()
        with anyio.CancelScope(shield=True):
            await asyncio.gather(feeder, *(run.wait() for run in runs), return_exceptions=True)


async def _each(items: Iterable[Any]) -> AsyncIterator[Any]:
    for item in items:
        yield item
