"""Runs a run's async ops on the event loop, where they hold no thread."""

import asyncio
import threading
import types
from collections import deque
from collections.abc import Callable, Generator
from time import perf_counter
from typing import Any

from dataflow.ops.stopping import Flag, current_attendance, entry_point
from dataflow.scheduler.threads.run_context import RunContext
from dataflow.scheduler.tokens.frame_state import Firing

AsyncOutcome = tuple[Firing, Any, BaseException | None]
"""A firing, with its value or its error."""

Busy = dict[tuple[Firing, Any], float]
"""The seconds that async ops have spent in their steps, by firing and coroutine."""

_BATCH = 4
_BUSY = 0.001


class AsyncOps:
    """The async ops that one run has in flight on the event loop."""

    def __init__(
        self, context: RunContext, stop: Flag, report: Callable[[AsyncOutcome], None]
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._context = context
        self._stop = stop
        self._report = report
        self._queued: deque[Firing] = deque()
        self._is_waking = False
        self._caught_up: threading.Event | None = None
        self._tasks: dict[asyncio.Task[AsyncOutcome], Firing] = {}
        self._busy: Busy = {}

    def start(self, firing: Firing) -> None:
        """Callable from any thread. The op's outcome is reported exactly once, on the loop."""
        self._queued.append(firing)
        if not self._is_waking:  # One wake-up serves all that are queued before it.
            self._is_waking = True
            self._loop.call_soon_threadsafe(self._start_queued)
        if len(self._queued) == _BATCH:
            # Lend the loop the GIL. If ops start in one bunch they end in one, and all then
            # wait while the whole bunch is dealt with.
            caught_up = self._caught_up = threading.Event()
            caught_up.wait(0.001)

    def in_flight(self) -> list[Firing]:
        return list(self._tasks.values())

    def stepping(self) -> Firing | None:
        """The op whose code the event loop is running right now. Callable from any thread."""
        task: Any = asyncio.current_task(self._loop)
        return self._tasks.get(task)

    def take_busy(self) -> list[tuple[Firing, Any, float]]:
        """The suspended ops that have run for long since the last call: coroutine and seconds."""
        taken = [(key, self._busy.pop(key, 0.0)) for key in list(self._busy)]
        return [(*key, busy) for key, busy in taken if busy > _BUSY and key[1].cr_suspended]

    def cancel(self, is_unwanted: Callable[[Firing], bool] = lambda _: True) -> None:
        """Callable from any thread, once no more of the unwanted ops will be started."""
        self._loop.call_soon_threadsafe(self._cancel_tasks, is_unwanted)

    def _start_queued(self) -> None:
        self._is_waking = False
        while self._queued:
            firing = self._queued.popleft()
            if self._stop:
                self._report((firing, None, None))
                continue
            # Ordered code never overlaps, and what it sets must last.
            shared = self._context.variables
            context = shared if firing.step.runs_unknown_code else shared.copy()
            task = self._loop.create_task(_call(firing, self._busy, self._context), context=context)
            self._tasks[task] = firing
            task.add_done_callback(self._on_done)
        if self._caught_up and not self._caught_up.is_set():
            self._loop.call_soon(self._caught_up.set)

    def _cancel_tasks(self, is_unwanted: Callable[[Firing], bool]) -> None:
        for task, firing in self._tasks.items():
            if is_unwanted(firing):
                task.cancel()

    def _on_done(self, task: "asyncio.Task[AsyncOutcome]") -> None:
        firing = self._tasks.pop(task)
        self._report(
            (firing, None, asyncio.CancelledError()) if task.cancelled() else task.result()
        )


@entry_point
async def _await_op(firing: Firing) -> Any:
    assert firing.step.function is not None
    return await firing.step.function(*firing.inputs)


@types.coroutine
def _attended(firing: Firing, busy: Busy, context: RunContext) -> Generator[Any, Any, Any]:
    """Await an op. The run observes the event loop's thread during each of its steps.

    For so long, that thread has the run's settings.
    """
    coroutine = _await_op(firing)
    attendance, key = current_attendance.get()(), (firing, coroutine)
    resume: Callable[[Any], Any] = coroutine.send
    given = None
    try:
        while True:
            started = perf_counter()
            try:
                with attendance:
                    awaited = context.with_settings(firing.step.runs_unknown_code, resume, given)
            except StopIteration as end:
                return end.value
            busy[key] = busy.get(key, 0.0) + perf_counter() - started
            try:
                resume, given = coroutine.send, (yield awaited)
            except BaseException as error:
                resume, given = coroutine.throw, error
    finally:
        busy.pop(key, None)


async def _call(firing: Firing, busy: Busy, context: RunContext) -> AsyncOutcome:
    try:
        return firing, await _attended(firing, busy, context), None
    except BaseException as error:  # Even SystemExit must fail this run alone, not the loop.
        return firing, None, error
