"""Reads the interpreter's frames without changing what the code in them does."""

import contextlib
import ctypes
import gc
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CoroutineType, FrameType
from typing import Any, NamedTuple

from dataflow.forks import fork_safe_lock
from dataflow.ops.stopping import ENTRY_POINTS
from dataflow.scheduler.codegen.compiled import LINE_TABLE

_OUT_OF_BOUNDS = (
    *(f"dataflow.runtime.{name}." for name in ("blocking", "execution", "run", "session")),
    *(
        "dataflow.scheduler.",
        "dataflow.backends.native.",
        "dataflow.backends.blocks.",
        "anyio.from_thread.",
        "bdb.",
        "coverage.",
    ),
)
"""What these call is their own business: a sampler, a nested run, a debugger's prompt."""
_NEEDS_LOCALS = frozenset(["eval", "exec", "locals", "vars"])
# In a frame object, it follows three pointers, the line and two flags.
_COPIED_FLAG = object.__basicsize__ + 3 * ctypes.sizeof(ctypes.c_void_p) + 6

_collector_lock = fork_safe_lock(delays_forks=True)


class FrameMark:
    """Gives a frame an identity that dies with it, by standing in as its trace function.

    A reference to the frame would keep its variables alive after it returns, and its address is
    soon another frame's. Events go on to the trace function that the frame had.
    """

    def __init__(self, displaced: Any) -> None:
        self.displaced = displaced
        self.loops: dict[Any, Any] = {}
        """The observed loops that the frame is in, by their `CodeLoop`."""
        self.on_event: Callable[[FrameMark, FrameType, str], None] | None = None

    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        if self.on_event is not None:
            self.on_event(self, frame, event)
            if event == "opcode":
                return
        if self.displaced is not None:
            self.displaced = self.displaced(frame, event, argument) or self.displaced

    def __bool__(self) -> bool:
        """This is how pdb asks whether it is tracing a frame."""
        return self.displaced is not None


def existing_mark(frame: FrameType) -> FrameMark | None:
    mark: Any = frame.f_trace
    return mark if type(mark) is FrameMark else None


def mark_of(frame: FrameType) -> FrameMark:
    if (mark := existing_mark(frame)) is None:
        mark = frame.f_trace = FrameMark(frame.f_trace)
    return mark


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


class Stack(NamedTuple):
    """The part of a thread's stack that a run has handed to Python."""

    entry: FrameType | None
    """The frame of ours that called it."""
    frames: list[FrameType]
    """Outermost first."""
    is_debugged: bool = False


def stack_from(frame: FrameType | None) -> Stack:
    frames: list[FrameType] = []
    is_debugged = False
    while frame is not None:
        if id(frame.f_code) in ENTRY_POINTS or LINE_TABLE in frame.f_globals:
            return Stack(frame, frames[::-1], is_debugged)
        if (module := f"{module_of(frame)}.").startswith(_OUT_OF_BOUNDS):
            frames, is_debugged = [], is_debugged or module == "bdb."
        else:
            frames.append(frame)
        frame = frame.f_back
    return Stack(None, [])


def stack_of(thread: int) -> Stack:
    """The stack of another thread."""
    with _making_frames():
        return stack_from(sys._current_frames().get(thread))


def awaiting_stack(coroutine: Any) -> Stack:
    """The stack of a suspended coroutine of ours."""
    frames = []
    with _making_frames():
        while type(coroutine) is CoroutineType and (frame := coroutine.cr_frame):
            frames.append(frame)
            coroutine = coroutine.cr_await
    return Stack(next(iter(frames), None), frames[1:])


@contextlib.contextmanager
def _making_frames() -> Iterator[None]:
    """On 3.11, a new frame object may start the collector, whose finalizers let the frame end."""
    with _collector_lock:
        is_paused = sys.version_info < (3, 12) and gc.isenabled()
        if is_paused:
            gc.disable()
        try:
            yield
        finally:
            if is_paused:
                gc.enable()


def can_read_other_threads() -> bool:
    """Without a GIL, only a frame's own thread may read its variables."""
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def read_locals(frame: FrameType) -> dict[str, Any]:
    """A frame's variables, in a new dict.

    Before Python 3.13, `f_locals` leaves a copy in the frame. It would keep old values alive, and
    the next trace event would write it back, over what other threads have put into closures.
    """
    code = frame.f_code
    if sys.version_info >= (3, 13) or not code.co_flags & inspect.CO_OPTIMIZED:
        return dict(frame.f_locals)
    is_copied = ctypes.c_bool.from_address(id(frame) + _COPIED_FLAG)
    is_disposable = _NEEDS_LOCALS.isdisjoint(code.co_names)
    # There is no call before the last line, so no other thread runs in between.
    left_behind = frame.f_locals
    names = {**left_behind}
    is_copied.value = False
    if is_disposable:
        left_behind.clear()
    return names
