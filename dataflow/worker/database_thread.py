"""A connection to the job database, on a thread of its own, so that no event loop waits for it."""

import asyncio
import functools
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

from dataflow.worker.database import Database

T = TypeVar("T")


class DatabaseThread:
    """An async context manager for the connection and the one thread that may use it."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        create: bool = True,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._open = functools.partial(Database, path, create=create, clock=clock)
        self._thread: ThreadPoolExecutor | None = None

    async def __aenter__(self) -> Self:
        if self._thread is not None:
            raise RuntimeError("This queue is already open. Share it, or create another.")
        self._thread = ThreadPoolExecutor(1, "dataflow-jobs")
        try:
            self._db = await self.call(self._open)
        except BaseException:
            self._end_thread()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        try:
            await asyncio.shield(self.call(self._db.close))
        finally:
            self._end_thread()

    async def ask(self, function: Callable[..., T], *args: Any) -> T:
        """Call a function on the thread, with the database as its first argument."""
        return await self.call(lambda: function(self._db, *args))

    async def call(self, function: Callable[..., T], /, *args: Any, **keywords: Any) -> T:
        """Call any function on the thread."""
        if self._thread is None:
            raise RuntimeError(
                "This queue is not open. Use it inside `async with df.JobQueue(path) as queue:`."
            )
        call = functools.partial(function, *args, **keywords)
        return await asyncio.get_running_loop().run_in_executor(self._thread, call)

    def _end_thread(self) -> None:
        thread, self._thread = self._thread, None
        assert thread is not None
        thread.shutdown()
