"""Finds the loops in which a run's threads spend their time, and stops those threads with it."""

import contextlib
import inspect
import math
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from time import perf_counter
from types import FrameType
from typing import Any, Literal, NamedTuple

from dataflow import events
from dataflow.frontend.conversion.packages import LIBRARIES, module_package
from dataflow.frontend.tracing import loops as combinators
from dataflow.frontend.tracing.callsite import source_of
from dataflow.graph.builder import unique
from dataflow.graph.nodes import Node
from dataflow.ops.base import why_opaque
from dataflow.ops.source import Source
from dataflow.ops.stopping import Flag
from dataflow.scheduler.observer.bytecode import CodeLoop, map_of
from dataflow.scheduler.observer.frames import (
    Stack,
    awaiting_stack,
    existing_mark,
    mark_of,
)
from dataflow.scheduler.observer.interrupts import is_cleaning_up, is_delicate
from dataflow.scheduler.observer.loops import ObservedLoop, variables_from_afar
from dataflow.scheduler.observer.samples import ObservedSampler
from dataflow.scheduler.observer.statements import find_loop
from dataflow.scheduler.observer.threads import ObservedThread, call_in_flight
from dataflow.scheduler.telemetry.emission import logger
from dataflow.scheduler.telemetry.sampling import NOTICED_AFTER, RunSampler, Sampler
from dataflow.scheduler.tracebacks import is_internal
from dataflow.values.ownership import is_library_file, is_standard_file

MAX_LOOPS = 12
"""Of the loops that a thread is in at once, only so many are observed, from the outside in."""

_LONGEST_TICK = 0.1
_STEADY_AFTER = 0.25


class GraphPosition(NamedTuple):
    """Where a thread is in the graph."""

    frame: Sampler | None = None
    node: Node | None = None
    why: str = "it runs while the function is being traced"
    """Why a loop is no frame, where there is no node to say so."""


class StopObstacle(NamedTuple):
    """What a stopped run is still waiting for."""

    call: Source
    cause: Literal["call_in_flight", "cleaning_up", "ignored"]


class Awaiting(NamedTuple):
    """An async op between two steps. A short step holds the GIL throughout, so no tick sees it."""

    coroutine: Any
    site: GraphPosition
    busy: float
    """For how many seconds it has run since the last tick."""


class Observer:
    """The watcher of the Python code that one run's threads are in.

    `locate` tells where a thread is. The clock calls `tick`, at least every 50 ms.
    """

    def __init__(
        self,
        sampler: RunSampler,
        stop: Flag,
        locate: Callable[[int, FrameType | None], GraphPosition],
    ) -> None:
        self.is_abandoned = False
        self.stopped_at = math.inf
        self._sampler = sampler
        self._stop = stop
        self._locate = locate
        self._threads: dict[ObservedThread, None] = {}
        self._loops: dict[ObservedLoop, None] = {}
        self._names: dict[Any, str] = {}
        self._frames: Iterable[str] = ()
        self._ticked_at = perf_counter()
        self._has_failed = self._is_closed = False

    @property
    def is_steady(self) -> bool:
        """Whether the run has long been at the same work, and no stop or state is called for."""
        now = perf_counter()
        ages = [now - thread.entered_at for thread in list(self._threads)]
        is_settled = min(ages, default=0) > _STEADY_AFTER
        return is_settled and not (self._stop or self._sampler.is_urgent(now))

    def attend(self) -> ObservedThread:
        """A context manager within which the calling thread works for the run."""
        return ObservedThread(self._threads)

    def reserve(self, frames: Iterable[str]) -> None:
        """Tracing is over, and the graph's frames have these names."""
        self._frames = frames
        if self._loops:
            self._close_ended(everything=True)
            self._names.clear()

    def tick(self, awaiting: Sequence[Awaiting] = ()) -> None:
        now = perf_counter()
        seconds, self._ticked_at = min(now - self._ticked_at, _LONGEST_TICK), now
        if self._stop:
            self.interrupt()
        elif self._threads or self._loops or awaiting:
            with self._containing_faults(), self._sampler.emitter.lock:
                self._sample(now, seconds, awaiting)

    def interrupt(self) -> None:
        """Have the other threads of a stopped run raise. The clock may wait long for the GIL."""
        now = perf_counter()
        self.stopped_at = min(self.stopped_at, now)
        with self._containing_faults():
            for thread in [x for x in list(self._threads) if x.ident != threading.get_ident()]:
                thread.interrupt(thread.stack(now), self.stopped_at, lambda: self.is_abandoned)

    def obstacles(self) -> Iterator[StopObstacle]:
        """The code that keeps the run's threads from stopping."""
        now = perf_counter()
        for thread in list(self._threads):
            stuck_since, stack = thread.stuck_since, thread.stack(now)
            node = self._locate(thread.ident, stack.entry).node
            call = call_in_flight(stack, node.source if node else None)
            if call and stuck_since:
                yield StopObstacle(call, "call_in_flight")
            elif call and is_cleaning_up(stack.frames):
                yield StopObstacle(call, "cleaning_up")
            elif call and thread.ignores_stop:
                yield StopObstacle(call, "ignored")

    def is_blocked(self, ident: int) -> bool:
        """Whether a thread stands still in a call that is no part of any cleanup."""
        threads = (x for x in list(self._threads) if x.ident == ident and x.stuck_since)
        return any(not is_cleaning_up(thread.stack(perf_counter()).frames) for thread in threads)

    def blame(self, error: BaseException, reason: str) -> None:
        """Give this reason to the loops that an error has left, in a run that may go on."""
        with self._sampler.emitter.lock:  # The clock may be announcing one of them.
            for frame, _ in traceback.walk_tb(error.__traceback__):
                mark = existing_mark(frame)
                for loop in [] if mark is None else list(mark.loops.values()):
                    if loop.sampler and not loop.has_ended:
                        loop.sampler.reason = reason

    def close(self, *, has_failed: bool) -> None:
        """The run is over. If it failed, the loops that it was in are left to share its reason."""
        with self._sampler.emitter.lock:
            if self._loops and not self._stop:
                self._close_ended(everything=not has_failed)
            self._loops.clear()
            self._is_closed, self._locate = True, lambda *_: GraphPosition()

    def _close_ended(self, *, everything: bool = False) -> None:
        """Report the end of the loops that have ended by themselves, inner ones first."""
        with self._sampler.emitter.lock:
            for loop in reversed(list(self._loops)):
                if everything or loop.has_ended:
                    loop.end()
                    del self._loops[loop]
                    if loop.sampler and loop.sampler in self._sampler.live:
                        loop.sampler.close()

    @contextlib.contextmanager
    def _containing_faults(self) -> Iterator[None]:
        """A fault in watching must not cost the user a result, or the clock."""
        try:
            yield
        except Exception:
            if not self._has_failed:
                self._has_failed = True
                logger.exception("A loop could not be observed. The run goes on.")

    def _sample(self, now: float, seconds: float, awaiting: Sequence[Awaiting]) -> None:
        if self._is_closed:
            return
        self._close_ended()
        for thread in list(self._threads):
            stack = thread.stack(now)
            loops = dict(self._follow(stack, now, seconds))
            if any(loop.seconds >= NOTICED_AFTER for loop in loops):
                innermost = self._announce(stack, loops, self._locate(thread.ident, stack.entry))
                _note_wait(innermost, thread, stack)
            if not stack.is_debugged:
                thread.sample({x: f for x, f in loops.items() if x.counter}, now, seconds)
        for coroutine, site, busy in awaiting:
            stack = awaiting_stack(coroutine)
            self._announce(stack, dict(self._follow(stack, now, min(busy, seconds))), site)
        for loop in list(self._loops):
            if loop.sampler and loop.counter:
                loop.sampler.flush()
                loop.sampler.catch_up(round(loop.counter.count))
            # A frame that an error has left lives on in the traceback, until the run has ended.
            if now - loop.seen_at > (events.HEARTBEAT if loop.is_resumable else _LONGEST_TICK):
                loop.end()

    def _follow(
        self, stack: Stack, now: float, seconds: float
    ) -> Iterator[tuple[ObservedLoop, FrameType]]:
        """The loops that a thread is in. Of a recursion's, only the outermost of each."""
        seen: set[CodeLoop] = set()
        for frame in filter(_may_be_observed, stack.frames):
            if existing_mark(frame) is None:
                if len(seen) < MAX_LOOPS:
                    mark_of(frame)  # Only a frame that lasts to the next tick is looked into.
                continue
            known = mark_of(frame).loops
            inside = map_of(frame.f_code).loops_at(frame.f_lasti)
            for code_loop in [x for x in known if x not in inside]:
                known.pop(code_loop).end()
            has_moved = False
            for code_loop in (x for x in inside if x not in seen and len(seen) < MAX_LOOPS):
                seen.add(code_loop)
                loop = known.get(code_loop)
                if loop is None or has_moved or loop.has_ended or loop not in self._loops:
                    age = seconds * (1.5 if loop is None else 0.5)
                    if loop is not None:
                        loop.end()
                    loop = known[code_loop] = ObservedLoop(frame, code_loop, now - age)
                    self._loops[loop], loop.seconds, has_moved = None, age - seconds, True
                loop.seen_at, loop.seconds = now, loop.seconds + seconds
                has_moved |= loop.look(frame, now)
                yield loop, frame

    def _announce(
        self, stack: Stack, loops: dict[ObservedLoop, FrameType], site: GraphPosition
    ) -> Sampler | None:
        """Report those that have lasted. Returns the innermost loop or frame that is reported."""
        parent = site.frame
        for loop, frame in loops.items():
            if loop.sampler is None and loop.seconds >= NOTICED_AFTER and not loop.has_ended:
                loop.sampler = self._open(
                    loop, stack.frames[: stack.frames.index(frame) + 1], parent, site
                )
            if loop.sampler:
                loop.sampler.waits_for = None
                if parent:
                    parent.note_child()
                parent = loop.sampler
                loop.sampler.warn_if_unsaved()
        return parent

    def _open(
        self,
        loop: ObservedLoop,
        frames: list[FrameType],
        parent: Sampler | None,
        site: GraphPosition,
    ) -> ObservedSampler:
        frame, prefix = frames[-1], f"{parent.name}/" if parent else ""
        key = prefix, loop.code_loop
        if key not in self._names:
            self._names[key] = unique(
                prefix + _function_name(frames), Counter([*self._frames, *self._names.values()])
            )
        source = Source(frame.f_code.co_filename, loop.code_loop.line)
        caller = _users_line(frames[:-1], site.node)
        place = {
            "source": str(source),
            "code": source.code[:120],
            "called_from": caller and str(caller),
            "called_from_code": caller and caller.code[:120],
            "why": _why_no_frame(frame, site),
            "depth": parent.description["depth"] + 1 if parent else 1,
            "parent": parent and parent.name,
        }
        sampler = ObservedSampler(
            self._sampler, self._names[key], parent, loop.started, loop.code_loop
        )
        found = find_loop(frame.f_code, loop.code_loop)
        sampler.describe(place, found[0] if found else None, variables_from_afar(frame))
        self._sampler.live[sampler] = None
        sampler.announce()
        return sampler


def _note_wait(loop: Sampler | None, thread: ObservedThread, stack: Stack) -> None:
    is_stuck = thread.stuck_since and perf_counter() - thread.stuck_since > events.HEARTBEAT / 2
    if is_stuck and isinstance(loop, ObservedSampler) and (call := call_in_flight(stack)):
        loop.waits_for = {"op": call.expression or call.function, "source": str(call)}


def _may_be_observed(frame: FrameType) -> bool:
    if not map_of(frame.f_code).may_loop or is_delicate(frame):
        return False
    # Inside an op, `df.while_loop` and the like are plain loops of their module.
    return not is_internal(frame) or frame.f_globals is vars(combinators)


def _why_no_frame(frame: FrameType, site: GraphPosition) -> str:
    code, package = frame.f_code, module_package(frame.f_globals)
    if (
        site.node
        and (package in LIBRARIES or is_standard_file(code.co_filename))
        and package != "dataflow"
    ):
        return f"it is library code, of {package}"
    if (site.frame or site.node) and code.co_flags & inspect.CO_GENERATOR:
        return "it is in a generator"
    return why_opaque(site.node.op) if site.node else site.why


def _function_name(frames: list[FrameType]) -> str:
    """A comprehension or a lambda goes by the function around it, and a script by its file."""
    for frame in reversed(frames):
        code = frame.f_code
        if code.co_name.isidentifier():
            return code.co_name
        if code.co_name == "<module>":
            return Path(code.co_filename).stem
    return "loop"


def _users_line(callers: list[FrameType], node: Node | None) -> Source | None:
    """The nearest call that is not a library's. If the user's code is installed too, the first."""
    chain = node.source.call_chain() if node else []
    chain += [
        source_of(frame) for frame in callers if module_package(frame.f_globals) not in LIBRARIES
    ]
    chain = [source for source in chain if source.line]
    own = (source for source in reversed(chain) if not is_library_file(source.file))
    return next(own, next(iter(chain), None))
