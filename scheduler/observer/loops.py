"""Follows one entry into a loop that Python runs, from when it is first seen."""

import inspect
import weakref
from collections import ChainMap
from collections.abc import Mapping
from time import perf_counter
from types import FrameType
from typing import Any

from dataflow.scheduler.observer.bytecode import CodeLoop
from dataflow.scheduler.observer.counting import IterationCounter, declared_odometer
from dataflow.scheduler.observer.frames import (
    can_read_other_threads,
    existing_mark,
    mark_of,
    read_locals,
)
from dataflow.scheduler.observer.probe import Handler
from dataflow.scheduler.observer.samples import ObservedSampler
from dataflow.scheduler.observer.statements import find_loop

EVENT_SECONDS = 0.5e-6
"""About what one callback adds to an iteration."""
TRACED_SLOWDOWN = 1.6
"""About how much longer pure Python takes on 3.11 while a tracer is set, with no callbacks."""
_ENOUGH = 20_000
_HEAD_EVENTS = 4
"""Counting an iteration costs as much as this many."""
_INSTRUCTIONS_PER_HEAD = 250
_DRIFT = 1.1
_COLD_HEADS = 6
"""A burst starts with cold caches, which would make small iterations seem several times longer."""
_SMALL_SECONDS, _SMALL_EVENTS = 100e-6, 6
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def variables_of(frame: FrameType) -> Mapping[str, Any]:
    return ChainMap(read_locals(frame), frame.f_globals)


def variables_from_afar(frame: FrameType) -> Mapping[str, Any]:
    """Those of another thread's frame, as far as they can be read."""
    return variables_of(frame) if can_read_other_threads() else {}


class ObservedLoop:
    """The clock calls `look` at each tick. The loop's own thread calls `pass_head`, in bursts."""

    def __init__(self, frame: FrameType, code_loop: CodeLoop, started: float) -> None:
        self.code_loop = code_loop
        self.started = self.seen_at = started
        self.seconds = 0.0
        """For how long it has been seen. A generator's loop is not, while it is suspended."""
        self.is_resumable = bool(frame.f_code.co_flags & _RESUMABLE)
        self.sampler: ObservedSampler | None = None
        self.counter: IterationCounter | None = None
        self.heads = 0
        """How many it has passed in the latest burst."""
        self._mark = weakref.ref(mark_of(frame))
        self._has_ended = False
        self._head_seconds = _HEAD_EVENTS * EVENT_SECONDS
        """A running median of what `pass_head` takes: a yardstick for this machine at this time."""
        self._burst: Burst | None = None
        self._last_head: tuple[float, int] | None = None

    @property
    def is_announced(self) -> bool:
        return self.sampler is not None

    @property
    def has_ended(self) -> bool:
        has_restarted = self.counter is not None and self.counter.has_restarted
        return self._has_ended or has_restarted or self._mark() is None

    def needs_burst(self, lookahead: int = 0) -> bool:
        """Between samples, a loop that counts itself can be left alone."""
        if not (self.counter and self.counter.has_odometer and can_read_other_threads()):
            return True
        return self.sampler is not None and self.sampler.is_due(self.counter.count + lookahead)

    def end(self) -> None:
        self._has_ended = True

    def look(self, frame: FrameType, now: float) -> bool:
        """Catch up with it, in mid-iteration. Returns whether it has run statements of its own."""
        # This comes first: a burst that ends later may have counted past these variables.
        is_between_bursts = self._burst is None or self._burst.ended_at is not None
        variables = variables_from_afar(frame)
        if self.counter is None:
            found = find_loop(frame.f_code, self.code_loop)
            declared = declared_odometer(*found, variables) if found else None
            self.counter = IterationCounter(self.code_loop, self.started, declared)
        has_moved = self.counter.has_moved(variables)
        if is_between_bursts:
            self._leave_burst()
            self.counter.skip_to(now, variables)
            if self.sampler and variables and not self.has_ended:
                # A `while` loop's counter may or may not have been raised in this iteration.
                is_exact = self.counter.is_exact and self.code_loop.kind == "for"
                self.sampler.is_calibrated = self.counter.is_calibrated
                self.sampler.sample_from_afar(
                    round(self.counter.count), variables, is_exact=is_exact
                )
        return has_moved

    def join(self, burst: "Burst") -> None:
        if self.counter is not None and burst is not self._burst:
            self._leave_burst()
            self.counter.begin_burst()
            burst.loops.append(self)
            self._burst, self._last_head, self.heads = burst, None, 0

    def pass_head(self, frame: FrameType, burst: "Burst") -> None:
        if burst is not self._burst or self.counter is None:
            return
        seconds, arrived = None, perf_counter()
        if self._last_head:
            measured, events = arrived - self._last_head[0], burst.events_seen - self._last_head[1]
            is_small = measured < _SMALL_SECONDS and events < _SMALL_EVENTS and not burst.until
            if self.heads > _COLD_HEADS or not is_small:
                seconds = self._unobserved(measured, events)
                seconds /= TRACED_SLOWDOWN if burst.until else 1
        self.heads += 1
        self.counter.step(seconds, lambda: variables_of(frame))
        if self.sampler and self.sampler.is_due(self.counter.count):
            variables = variables_of(frame)
            count, is_exact = self.counter.at_head(variables), self.counter.is_exact
            if not self.has_ended:
                self.sampler.is_calibrated = self.counter.is_calibrated
                self.sampler.sample_at_head(count, variables, is_exact=is_exact)
            if not any(loop.needs_burst(burst.allowance) for loop in burst.loops):
                burst.has_sufficed = True
                burst.grant(-burst.allowance)
            elif self.heads > 1:  # A long burst has done what it was for.
                burst.grant(min(_ENOUGH - burst.allowance, 0))
        burst.allowance -= _HEAD_EVENTS
        left = perf_counter()
        self._head_seconds *= _DRIFT if left - arrived > self._head_seconds else 1 / _DRIFT
        self._last_head = perf_counter(), burst.events_seen

    def _unobserved(self, measured: float, events: int) -> float:
        """What an iteration would have taken with no probe. A quick one is lost in the noise."""
        probing = self._head_seconds * (1 + events) / 2
        least = self._head_seconds * len(self.code_loop.offsets) / _INSTRUCTIONS_PER_HEAD
        return max(measured - probing, min(least, measured / 8))

    def pass_line(self, frame: FrameType) -> None:
        if self.sampler and self.sampler.wants_line(frame.f_lineno):
            self.sampler.read_line(frame.f_lineno, variables_of(frame))

    def stop_at_head(self, frame: FrameType) -> None:
        """The loop is about to be left for good, so its values need no copying."""
        if self.sampler and self.counter and not self.has_ended:
            variables = variables_of(frame)
            self.sampler.stop(self.counter.at_head(variables), variables, self.counter.is_exact)

    def _leave_burst(self) -> None:
        if self.counter and self._burst and self._burst.ended_at:
            self.counter.end_burst(self._burst.ended_at)
        self._burst = None


class Burst(Handler):
    """A stretch of a thread's time in which every head of its observed loops is seen."""

    def __init__(self) -> None:
        super().__init__()
        self.began_at = perf_counter()
        self.ended_at: float | None = None
        self.loops: list[ObservedLoop] = []
        self.has_sufficed = False
        """It was cut short, as no loop wanted any more of it."""
        self.fault: Exception | None = None

    def at_head(self, frame: FrameType, loop: CodeLoop) -> None:
        mark = existing_mark(frame)
        if mark is None or (observed := mark.loops.get(loop)) is None:
            return
        try:
            for inner in list(mark.loops.values()) if len(mark.loops) > 1 else ():
                if loop.head not in inner.code_loop.offsets:
                    inner.end()
            observed.pass_head(frame, self)
        except Exception as error:  # A fault in watching must not reach the user's code.
            self.fault, self.allowance = error, 0

    def at_line(self, frame: FrameType) -> None:
        mark = existing_mark(frame)
        try:
            for observed in [] if mark is None else list(mark.loops.values()):
                observed.pass_line(frame)
        except Exception as error:
            self.fault, self.allowance = error, 0

    def on_disarmed(self) -> None:
        self.ended_at, self.loops = perf_counter(), []
