"""Decides where a stopped run's Python code gets its exception.

The best place is between two iterations of an observed loop, where all state is whole. The longer
the stop has waited, the less it asks for. Cleanup code is left to finish.
"""

import enum
import itertools
import math
import sys
from collections.abc import Callable
from time import perf_counter
from types import FrameType

from dataflow.ops.source import line_at
from dataflow.ops.stopping import Stopped
from dataflow.scheduler.observer.bytecode import CodeLoop, map_of
from dataflow.scheduler.observer.frames import existing_mark, module_of, stack_from
from dataflow.scheduler.observer.probe import Handler
from dataflow.values.ownership import is_library_file, is_standard_file

EVENTS_PER_TICK = 3000
"""Looking for a place slows the code down, so cleanup code is looked at only in bursts."""

_DELICATE = frozenset(
    [
        *("asyncio", "concurrent", "contextlib", "importlib", "logging", "multiprocessing"),
        *("queue", "runpy", "selectors", "subprocess", "threading", "warnings", "weakref"),
        *("_frozen_importlib", "_frozen_importlib_external", "_weakrefset"),
    ]
)
_CLEANING = frozenset(["__aexit__", "__del__", "__exit__"])
_ACQUIRING = frozenset(["__aenter__", "__enter__", "acquire"])


class Risk(enum.Enum):
    """What an exception would cost here. The value is how long a stop waits before it pays that."""

    NONE = 0.0
    TORN_STATE = 0.05
    HELD_RESOURCE = 0.11
    LOST_CLEANUP = math.inf


class Interrupter(Handler):
    """The handler that raises `Stopped` in a thread, at the safest place that it can wait for.

    `since` is when the run was stopped. `is_ruthless` tells whether it has been given up.
    """

    is_stopping = True

    def __init__(self, since: float, is_ruthless: Callable[[], bool]) -> None:
        super().__init__()
        self.first_raised_at = math.inf
        self._since = since
        self._is_ruthless = is_ruthless

    def at_safepoint(self, frame: FrameType, loop: CodeLoop | None) -> None:
        mark = existing_mark(frame)
        observed = None if mark is None else mark.loops.get(loop)
        is_boundary = observed is not None and observed.is_announced
        waited = perf_counter() - self._since
        if not is_boundary and waited < Risk.TORN_STATE.value:
            self.grant(EVENTS_PER_TICK - self.allowance)  # The next tick may be late.
            return
        frames = stack_from(frame).frames
        self.allowance -= len(frames)
        if not frames or frames[-1] is not frame or _is_in_delicate_code(frames):
            return
        risk = max((_risk(x) for x in frames), key=lambda risk: risk.value)
        if waited >= risk.value or self._is_ruthless():
            if observed is not None:
                observed.stop_at_head(frame)
            self.grant(EVENTS_PER_TICK - self.allowance)  # The code may swallow the exception.
            self.first_raised_at = min(self.first_raised_at, perf_counter())
            raise Stopped


def is_delicate(frame: FrameType) -> bool:
    """Whether a frame is in a standard module that keeps locks, or bookkeeping for all threads."""
    package = module_of(frame).partition(".")[0]
    return package in _DELICATE and is_standard_file(frame.f_code.co_filename)


def is_cleaning_up(frames: list[FrameType]) -> bool:
    return any(_risk(frame) is Risk.LOST_CLEANUP for frame in frames)


def _is_in_delicate_code(frames: list[FrameType]) -> bool:
    """Such a module expects errors from the user's callbacks, but not from its own helpers."""
    standard = itertools.takewhile(lambda f: is_standard_file(f.f_code.co_filename), frames[::-1])
    return any(map(is_delicate, standard))


def _risk(frame: FrameType) -> Risk:
    code, line = frame.f_code, frame.f_lineno or line_at(frame.f_code, frame.f_lasti)
    code_map = map_of(code)
    # A package that is half imported may never be imported again.
    is_importing = code.co_name == "<module>" and module_of(frame) != "__main__"
    if (
        code.co_name in _CLEANING
        or (is_importing and is_library_file(code.co_filename))
        or (code.co_exceptiontable and line in code_map.finally_lines)
        or (isinstance(sys.exception(), Stopped) and line in code_map.raising_handler_lines)
    ):
        return Risk.LOST_CLEANUP
    holds_bare_lock = "acquire" in code.co_names and not code_map.is_guarded(frame.f_lasti)
    is_between_iterations = frame.f_lasti in code_map.safepoints
    if code.co_name in _ACQUIRING or (holds_bare_lock and not is_between_iterations):
        return Risk.HELD_RESOURCE
    return Risk.NONE
