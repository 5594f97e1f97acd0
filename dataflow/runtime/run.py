"""The handle that `Session.start` returns."""

from collections.abc import AsyncIterator, Generator
from typing import Any, Self

import anyio

from dataflow.events import Event
from dataflow.runtime.execution import Execution
from dataflow.scheduler.telemetry.sampling import LoopStates


class Run:
    """A run that has been started. Await it for its result, or iterate over its events.

    As with an `asyncio.Task`, cancelling a task that awaits it cancels the run, and awaiting a
    cancelled run raises `CancelledError`. Leaving `async with run:` cancels it too.
    """

    def __init__(self, execution: Execution) -> None:
        self._execution = execution

    @property
    def id(self) -> str:
        """The `run_id` of its events."""
        return self._execution.id

    def done(self) -> bool:
        """Whether it has ended, in any way."""
        return self._execution.done()

    def cancel(self) -> None:
        """Stop the computation. A finished run keeps its result."""
        self._execution.cancel()

    async def state(self) -> LoopStates:
        """Copies of the variables of each running loop, by its name, from between two iterations.

        A loop whose iteration does not end soon gives an earlier one's. A run that was stopped
        gives those of the loops that it was in.
        """
        return await self._execution.state()

    async def save(self) -> bool:
        """Write a checkpoint once the kernels in flight have ended. False if the run ends first."""
        return await self._execution.save()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._execution.result().__await__()

    def __aiter__(self) -> AsyncIterator[Event]:
        """The run's events, to its last. A reader that falls behind loses the oldest samples."""
        return self._execution.events()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        """Cancel it unless it has ended, and wait until it has."""
        self.cancel()
        with anyio.CancelScope(shield=True):
            await self._execution.wait()
