"""The probe for Python 3.12 and later. `sys.monitoring` lets it work beside any other tool."""

import functools
import operator
import sys
import threading
from types import CodeType, FrameType
from typing import Any

from dataflow.forks import fork_safe_lock, in_forked_child
from dataflow.ops.stopping import Stopped
from dataflow.scheduler.observer.bytecode import map_of
from dataflow.scheduler.observer.probe import Handler

_monitoring: Any = vars(sys)["monitoring"]
_EVENTS = _monitoring.events
_TOOLS = (4, 3, 5, 2)
"""The first two belong to no kind of tool. Debuggers have 0, and coverage 1."""

_lock = fork_safe_lock()
_armed: dict[int, "MonitoringProbe"] = {}
"""By thread. Events belong to code, so every thread that runs it gets them."""


class MonitoringProbe:
    """The `InterpreterProbe` that uses `sys.monitoring`."""

    def __init__(self) -> None:
        self.handler: Handler | None = None
        self.events: dict[int, tuple[CodeType, int]] = {}
        """What it wants of each code object, by `id`."""
        self._thread = threading.get_ident()

    def arm(self, handler: Handler, frames: list[FrameType], *, wants_lines: bool = False) -> None:
        sampled = _EVENTS.JUMP | (_EVENTS.LINE if wants_lines else 0)
        wanted = _EVENTS.INSTRUCTION if handler.is_stopping else sampled
        with _lock:
            self.handler, _armed[self._thread] = handler, self
            self.events |= {id(frame.f_code): (frame.f_code, wanted) for frame in frames}
            _synchronize([code for code, _ in self.events.values()])

    def disarm(self) -> None:
        with _lock:
            handler, self.handler = self.handler, None
            if handler is not None:
                if _armed.get(self._thread) is self:
                    del _armed[self._thread]
                events, self.events = self.events, {}
                _synchronize([code for code, _ in events.values()])
                handler.on_disarmed()


def _synchronize(codes: list[CodeType]) -> None:
    """Turn on just the events that some probe wants."""
    tool, probes = _tool(), _armed.values()
    for code in codes:
        wanted = (probe.events.get(id(code), (code, 0))[1] for probe in probes)
        _monitoring.set_local_events(tool, code, functools.reduce(operator.or_, wanted, 0))
    # Compiled code may call back any function. This slows all threads, so only a stop asks for it.
    is_stopping = any(probe.handler and probe.handler.is_stopping for probe in probes)
    _monitoring.set_events(tool, _EVENTS.PY_START | _EVENTS.PY_RESUME if is_stopping else 0)


@functools.cache
def _tool() -> int:
    tool = next((tool for tool in _TOOLS if _monitoring.get_tool(tool) is None), None)
    if tool is None:
        raise RuntimeError("other tools have taken all of sys.monitoring's ids")
    _monitoring.use_tool_id(tool, "dataflow")
    _monitoring.register_callback(tool, _EVENTS.JUMP, _on_jump)
    _monitoring.register_callback(tool, _EVENTS.LINE, _on_line)
    _monitoring.register_callback(tool, _EVENTS.INSTRUCTION, _on_instruction)
    _monitoring.register_callback(tool, _EVENTS.PY_START, _on_start)
    _monitoring.register_callback(tool, _EVENTS.PY_RESUME, _on_resume)
    return tool


def _charged_handler() -> Handler | None:
    """The calling thread's handler, if it can pay for one more event."""
    probe = _armed.get(threading.get_ident())
    if probe is None or (handler := probe.handler) is None:
        return None
    handler.allowance -= 1
    if handler.allowance < 0:
        probe.disarm()
        return None
    return handler


def _on_jump(code: CodeType, source: int, target: int) -> None:
    handler = _charged_handler()
    if handler and target <= source and (loop := map_of(code).targets.get(target)):
        handler.at_head(sys._getframe(1), loop)


def _on_line(code: CodeType, line: int) -> None:
    if handler := _charged_handler():
        handler.at_line(sys._getframe(1))


def _on_instruction(code: CodeType, offset: int) -> None:
    if (handler := _charged_handler()) and (loop := map_of(code).safepoints.get(offset)):
        handler.at_safepoint(sys._getframe(1), loop)


def _on_start(code: CodeType, offset: int) -> None:
    try:
        handler = _charged_handler()
    except SystemError as error:
        # Compiled code has called back with our last exception still set. Passing that on would
        # chain them all, until the collector ran and complained of each.
        if not isinstance(error.__cause__, Stopped):
            raise
        handler = _charged_handler()
    if handler:
        handler.at_safepoint(sys._getframe(1), None)


def _on_resume(code: CodeType, offset: int) -> None:
    """A generator's or a coroutine's loop may have been suspended at every tick."""
    handler, probe = _charged_handler(), _armed.get(threading.get_ident())
    if probe and handler and handler.is_stopping and id(code) not in probe.events:
        with _lock:
            if probe.handler is handler and map_of(code).may_loop:
                probe.arm(handler, [sys._getframe(1)])


@in_forked_child
def _after_fork() -> None:
    for probe in list(_armed.values()):
        probe.disarm()
