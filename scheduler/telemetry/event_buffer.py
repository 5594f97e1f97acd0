"""Holds a run's events for a reader on the event loop, without ever blocking the run."""

import asyncio
import contextlib
import itertools
import threading
from collections import deque
from collections.abc import AsyncIterator

from dataflow.events import (
    FRAME_ENTERED,
    FRAME_EXITED,
    LOOP_FORECAST,
    LOOP_ITERATION,
    RUN_FINISHED,
    RUN_STARTED,
    Event,
)

MAX_SAMPLES = 1000
MAX_OTHER_EVENTS = 10_000

_GLANCE = 0.1
_PROGRESS = (RUN_STARTED, FRAME_ENTERED, LOOP_ITERATION, LOOP_FORECAST, FRAME_EXITED)


class EventBuffer:
    """Samples have a queue of their own, so that a flood of them pushes out nothing else.

    A reader that only glances at progress looks for it now and then, and is not woken for it.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, *, is_glanced_at: bool = False) -> None:
        self._loop, self._is_glanced_at = loop, is_glanced_at
        self._lock = threading.Lock()
        self._samples: deque[tuple[int, Event]] = deque(maxlen=MAX_SAMPLES)
        self._others: deque[tuple[int, Event]] = deque(maxlen=MAX_OTHER_EVENTS)
        self._numbers = itertools.count()
        self._arrival: asyncio.Event | None = None
        self._is_complete = False

    def add(self, event: Event) -> None:
        with self._lock:
            queue = (
                self._samples if event["event"] in (LOOP_ITERATION, LOOP_FORECAST) else self._others
            )
            queue.append((next(self._numbers), event))
            self._is_complete |= event["event"] == RUN_FINISHED
            if self._is_glanced_at and event["event"] in _PROGRESS:
                return
            arrival, self._arrival = self._arrival, None
        if arrival:
            self._loop.call_soon_threadsafe(arrival.set)

    async def read(self) -> AsyncIterator[Event]:
        while True:
            with self._lock:
                queues = [queue for queue in (self._samples, self._others) if queue]
                event = min(queues, key=lambda queue: queue[0][0]).popleft()[1] if queues else None
                if event is None:
                    if self._is_complete:
                        return
                    arrival = self._arrival = self._arrival or asyncio.Event()
            if event is not None:
                yield dict(event)
                continue
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_GLANCE if self._is_glanced_at else None):
                    await arrival.wait()
