"""The probe for Python 3.11, which has no public way to trace another thread.

It does for that thread what `sys.settrace` does for the caller's. A debugger's or coverage's
tracer gets every event meanwhile, and is then put back.
"""

import ctypes
import dis
import functools
import sys
from ctypes import c_int, c_void_p
from time import perf_counter
from types import FrameType
from typing import Any, NamedTuple

from dataflow.forks import fork_safe_lock, in_forked_child
from dataflow.ops.stopping import Stopped
from dataflow.scheduler.observer.bytecode import map_of
from dataflow.scheduler.observer.frames import FrameMark, existing_mark, mark_of
from dataflow.scheduler.observer.probe import Handler

_FIRST_RESUME = bytes([dis.opmap["RESUME"], 0])


class _ThreadState(ctypes.Structure):
    """The start of `PyThreadState`, which is the same in all of 3.11."""

    _fields_ = [
        ("links", c_void_p * 3),
        ("counters", c_int * 7),
        ("cframe", c_void_p),
        ("c_profilefunc", c_void_p),
        ("c_tracefunc", c_void_p),
        ("c_profileobj", c_void_p),
        ("c_traceobj", c_void_p),
    ]


_own_state = ctypes.PYFUNCTYPE(c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
_set_trace = ctypes.PYFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)(
    ("_PyEval_SetTrace", ctypes.pythonapi)
)

_lock = fork_safe_lock()
_armed: set["TraceProbe"] = set()


class _Tracer(NamedTuple):
    """What a thread is traced by: a C function, and the object that it is given."""

    function: int | None = None
    subject: Any = None

    @classmethod
    def of(cls, state: int) -> "_Tracer":
        fields = _ThreadState.from_address(state)
        subject = ctypes.py_object.from_address(state + _ThreadState.c_traceobj.offset)
        return cls(fields.c_tracefunc, subject.value if fields.c_traceobj else None)

    def install(self, state: int) -> None:
        _set_trace(state, self.function, None if self.subject is None else id(self.subject))


@functools.cache
def _trampoline() -> int:
    """The C function through which `sys.settrace` calls Python ones."""
    state = _own_state()
    before, fields = _Tracer.of(state), _ThreadState.from_address(state)
    sys.settrace(lambda *_: None)
    address: int = fields.c_tracefunc
    _set_trace(state, before.function, None if before.subject is None else id(before.subject))
    return address


class TraceProbe:
    """The `InterpreterProbe` that uses a trace function."""

    def __init__(self) -> None:
        self.handler: Handler | None = None
        self._state: int = _own_state()
        self._ours = self._displaced = _Tracer()
        self._forward: Any = None
        self._wants_lines = False

    def arm(self, handler: Handler, frames: list[FrameType], *, wants_lines: bool = False) -> None:
        with _lock:
            for frame in frames:
                self._report_from(frame, handler)
            self.handler, self._wants_lines = handler, wants_lines
            _armed.add(self)
            current = _Tracer.of(self._state)
            if current.subject is None or current.subject is not self._ours.subject:
                self._displaced, self._ours = current, _Tracer(_trampoline(), self._on_call)
                self._forward = current.subject if _speaks_python(current, frames) else None
                self._ours.install(self._state)

    def disarm(self) -> None:
        with _lock:
            handler, self.handler = self.handler, None
            if handler is not None:
                _armed.discard(self)
                # The thread may have installed a tracer of its own since, as `breakpoint()` does.
                if _Tracer.of(self._state).subject is self._ours.subject:
                    self._displaced.install(self._state)
                handler.on_disarmed()

    def _report_from(self, frame: FrameType, handler: Handler) -> None:
        mark = mark_of(frame)
        mark.on_event, frame.f_trace_opcodes = self._on_marked, handler.is_stopping
        if mark.displaced == self._on_unmarked:
            mark.displaced = None

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        theirs = self._forward_call(frame, argument) if self._forward else None
        if (handler := self.handler) is None:
            return theirs
        handler.allowance -= 1
        if handler.allowance < 0 or (handler.until and perf_counter() > handler.until):
            self.disarm()
        elif handler.is_stopping and _is_starting(frame):
            self._offer(handler, frame, None, theirs)
        elif handler.is_stopping and map_of(frame.f_code).may_loop:
            self._report_from(frame, handler)
        if (mark := existing_mark(frame)) is not None:  # It is a generator that we know.
            mark.displaced = theirs or mark.displaced
            return None
        # Python runs more slowly while it is traced, so the lines of any loop must be paid for.
        is_counted = not handler.until and map_of(frame.f_code).may_loop
        return theirs or (self._on_unmarked if is_counted else None)

    def _forward_call(self, frame: FrameType, argument: Any) -> Any:
        mark = existing_mark(frame)
        theirs = self._forward(frame, "call", argument)
        if mark is not None:
            frame.f_trace = mark
        with _lock:  # Coverage takes the thread back at each call.
            if self.handler is not None and sys.gettrace() is self._forward:
                self._ours.install(self._state)
        return theirs

    def _on_unmarked(self, frame: FrameType, event: str, argument: Any) -> None:
        if (handler := self.handler) is not None:
            handler.allowance -= 1
            if handler.allowance < 0:
                self.disarm()

    def _on_marked(self, mark: FrameMark, frame: FrameType, event: str) -> None:
        if (handler := self.handler) is None:
            return
        handler.allowance -= 1
        if handler.allowance < 0 or (handler.until and perf_counter() > handler.until):
            self.disarm()
        elif handler.is_stopping:
            if event == "opcode" and (loop := map_of(frame.f_code).safepoints.get(frame.f_lasti)):
                self._offer(handler, frame, loop, mark)
        elif event == "line":
            if loop := map_of(frame.f_code).heads.get(frame.f_lasti):
                handler.at_head(frame, loop)
            if self._wants_lines:
                handler.at_line(frame)

    def _offer(self, handler: Handler, frame: FrameType, loop: Any, local: Any) -> None:
        try:
            handler.at_safepoint(frame, loop)
        except Stopped:
            frame.f_trace = _Reinstaller(self, frame, local)
            raise

    def reinstall(self) -> None:
        with _lock:
            (self._displaced if self.handler is None else self._ours).install(self._state)


class _Reinstaller:
    """Undoes what CPython does when a tracer raises: it removes the thread's, then the frame's.

    Standing in as the frame's, this object dies at just that moment.
    """

    def __init__(self, probe: TraceProbe, frame: FrameType, local: Any) -> None:
        self._probe, self._frame, self._local = probe, frame, local

    def __call__(self, *event: Any) -> None: ...

    def __del__(self) -> None:
        self._frame.f_trace = self._local
        self._probe.reinstall()


def _is_starting(frame: FrameType) -> bool:
    """An exception at a generator's later resumptions would skip its `finally` blocks."""
    return frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2] == _FIRST_RESUME


def _speaks_python(tracer: _Tracer, frames: list[FrameType]) -> bool:
    """Whether a tracer can be called like a Python one. Coverage's says so through `f_trace`."""
    return tracer.function == _trampoline() or any(
        mark_of(frame).displaced is tracer.subject for frame in frames
    )


@in_forked_child
def _after_fork() -> None:
    for probe in [probe for probe in _armed if probe._state == _own_state()]:
        probe.disarm()
