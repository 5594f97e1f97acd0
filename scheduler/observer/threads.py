"""One thread while it works for a run: which loops it is in, and when its probe is armed."""

import math
import sys
import threading
from collections.abc import Callable
from time import perf_counter
from types import FrameType
from typing import Any, Self

from dataflow.frontend.tracing.callsite import source_of
from dataflow.ops.source import Source
from dataflow.scheduler.observer.bytecode import map_of
from dataflow.scheduler.observer.frames import Stack, stack_of
from dataflow.scheduler.observer.interrupts import EVENTS_PER_TICK, Interrupter
from dataflow.scheduler.observer.loops import EVENT_SECONDS, TRACED_SLOWDOWN, Burst, ObservedLoop
from dataflow.scheduler.observer.probe import Handler, InterpreterProbe
from dataflow.scheduler.tracebacks import is_internal
from dataflow.values.ownership import is_standard_file

if sys.version_info >= (3, 12):
    from dataflow.scheduler.observer.monitoring_probe import MonitoringProbe as _Probe
else:
    from dataflow.scheduler.observer.trace_probe import TraceProbe as _Probe

_TRACES_CALLEES = sys.version_info < (3, 12)

EVENTS_PER_SECOND = 20_000
"""What sampling may cost. A loop of slow calls has fewer, so all its iterations are seen."""

_WHILE_UNPACED = 3
"""So many times as much, for a loop whose iterations cannot be counted until one has been timed."""
_SHORTEST_BURST, _LONGEST_BURST = 250, 1 << 18
_MOST_SAVED = 2000
_BURST_FOR_STATE = 400_000
_SECONDS_BETWEEN_THOSE = 2.0
_UNWINDING = 0.15


class ObservedThread:
    """A context manager for the thread itself. All other methods are for other threads."""

    def __init__(self, threads: dict["ObservedThread", None]) -> None:
        """It is among `threads` while it is entered."""
        self.ident = threading.get_ident()
        self.entered_at = perf_counter()
        self.stuck_since: float | None = None
        """From when it has stood on one instruction, as in a compiled call."""
        self._threads = threads
        self._lock = threading.Lock()
        self._probe: InterpreterProbe = _Probe()
        self._position: Any = None
        self._burst: Burst | None = None
        self._interrupter: Interrupter | None = None
        self._credit = 0.0
        self._length = _SHORTEST_BURST
        self._next_burst_for_state = 0.0
        self._is_dense = False
        """It runs so many lines that timing a burst is cheaper than counting them."""

    def __enter__(self) -> Self:
        self._threads[self] = None
        return self

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            del self._threads[self]
            self._probe.disarm()

    @property
    def ignores_stop(self) -> bool:
        """Whether it goes on well after it was first interrupted."""
        raised_at = self._interrupter.first_raised_at if self._interrupter else math.inf
        return perf_counter() - raised_at > _UNWINDING

    def stack(self, now: float) -> Stack:
        """What it is running now."""
        stack = stack_of(self.ident)
        if self not in self._threads:
            return Stack(None, [])  # That stack may be another run's.
        top = stack.frames[-1] if stack.frames else stack.entry
        handler = self._interrupter or self._burst
        position = top and (id(top), top.f_lasti, handler, handler and handler.events_seen)
        is_still = position is not None and position == self._position and not stack.is_debugged
        self.stuck_since = (self.stuck_since or now) if is_still else None
        self._position = position
        return stack

    def sample(self, loops: dict[ObservedLoop, FrameType], now: float, seconds: float) -> None:
        """Start or prolong a burst, if the `seconds` since the last tick have paid for it."""
        if self._burst and (fault := self._burst.fault):
            self._burst = None
            raise fault
        if self._interrupter:  # Another thread has stopped the run during this tick.
            return
        if not loops or (self._burst and self._burst.until):
            self._probe.disarm()
        if not loops:
            return
        focus = next((x for x in reversed(loops) if x.sampler), next(iter(loops)))
        if self._burst and self._burst.ended_at:
            self._learn_from(self._burst, focus.heads)
            self._burst = None
        is_needed = any(loop.needs_burst() for loop in loops)
        events = self._earn(focus, now, seconds) if is_needed else 0
        if events:
            burst = self._burst = self._burst or Burst()
            burst.grant(min(events, max(2 * self._length, events, _MOST_SAVED) - burst.allowance))
            if self._is_dense and events < _BURST_FOR_STATE:
                burst.until = perf_counter() + _seconds_for(events)
            for loop in loops:
                loop.join(burst)
            wants_lines = any(loop.sampler and loop.sampler.wants_lines for loop in loops)
            self._arm(burst, list(loops.values()), wants_lines=wants_lines)

    def interrupt(self, stack: Stack, since: float, is_ruthless: Callable[[], bool]) -> None:
        """Have its Python code raise at the next safe place."""
        if stack.is_debugged:
            return
        if self._interrupter is None:
            self._probe.disarm()
            self._interrupter = Interrupter(since, is_ruthless)
        self._interrupter.grant(EVENTS_PER_TICK - self._interrupter.allowance)
        self._arm(self._interrupter, [x for x in stack.frames if map_of(x.f_code).may_loop])

    def _arm(self, handler: Handler, frames: list[FrameType], *, wants_lines: bool = False) -> None:
        with self._lock:
            if self in self._threads:  # Only then is the thread sure to be alive.
                self._probe.arm(handler, frames, wants_lines=wants_lines)

    def _earn(self, focus: ObservedLoop, now: float, seconds: float) -> int:
        """How many events may be spent now. They are saved up until they make a whole burst."""
        is_unpaced = focus.counter and not (focus.counter.is_exact or focus.counter.pace)
        self._credit += seconds * EVENTS_PER_SECOND * (_WHILE_UNPACED if is_unpaced else 1)
        state = focus.sampler.state if focus.sampler else None
        if state and state.is_wanted and state.is_elusive and now > self._next_burst_for_state:
            self._next_burst_for_state = now + _SECONDS_BETWEEN_THOSE
            return _BURST_FOR_STATE
        if self._credit < (1 if self._burst else self._length):
            return 0
        events, self._credit = int(self._credit), 0.0
        return events

    def _learn_from(self, burst: Burst, heads: int) -> None:
        """A burst should hold a few whole iterations. Longer bursts come more seldom."""
        assert burst.ended_at is not None
        if burst.has_sufficed:
            return
        if burst.until:  # It may have run over, for want of an event at which to end.
            self._credit -= max(burst.ended_at - burst.until, 0) / _seconds_for(1)
        elif heads < 2 and _TRACES_CALLEES:
            self._is_dense = (
                burst.events_seen * EVENT_SECONDS > (burst.ended_at - burst.began_at) / 3
            )
        if heads < 3:
            self._length = min((2 if heads else 4) * self._length, _LONGEST_BURST)
        elif heads > 12:
            self._length = max(self._length // 2, _SHORTEST_BURST)


def _seconds_for(events: int) -> float:
    """For how long Python may run traced, at the cost of so many callbacks."""
    return events * EVENT_SECONDS * TRACED_SLOWDOWN / (TRACED_SLOWDOWN - 1)


def call_in_flight(stack: Stack, source: Source | None = None) -> Source | None:
    """The innermost expression that a thread is evaluating, with the calls from `source` on.

    How the standard library goes about a call is of no use to the reader.
    """
    for frame in stack.frames:
        if not (is_internal(frame) or (source and is_standard_file(frame.f_code.co_filename))):
            source = source_of(frame, source)
    return source
