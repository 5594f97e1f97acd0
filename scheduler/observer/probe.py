"""What the observer asks of the interpreter: to be called back, for a moment, on another thread."""

from types import FrameType
from typing import Protocol

from dataflow.scheduler.observer.bytecode import CodeLoop


class Handler:
    """Takes the callbacks of an armed probe, on the observed thread.

    That thread may hold any lock, a logger's too, so a handler takes none and emits nothing.
    """

    is_stopping = False
    """It gets `at_safepoint`, in place of `at_head` and `at_line`."""

    def __init__(self) -> None:
        self.allowance = 0
        """How many more events the interpreter may deliver. Then the probe disarms itself."""
        self.until: float | None = None
        """If set, time is what runs out, and a probe need not count events that nobody uses."""
        self._granted = 0

    @property
    def events_seen(self) -> int:
        return self._granted - self.allowance

    def grant(self, events: int) -> None:
        self._granted += events
        self.allowance += events

    def at_head(self, frame: FrameType, loop: CodeLoop) -> None:
        """A marked frame is between two iterations."""

    def at_line(self, frame: FrameType) -> None:
        """A marked frame is about to run a line."""

    def at_safepoint(self, frame: FrameType, loop: CodeLoop | None) -> None:
        """An exception may be raised here: between two iterations, or at a function's start."""

    def on_disarmed(self) -> None:
        """No more events will come."""


class InterpreterProbe(Protocol):
    """A way to have one thread's loops and calls reported to a `Handler`.

    Create it on the thread that it observes. It may be armed only while that thread lives.
    """

    @property
    def handler(self) -> Handler | None:
        """That of an armed probe."""

    def arm(self, handler: Handler, frames: list[FrameType], *, wants_lines: bool = False) -> None:
        """Have these frames of the thread report to the handler. A later call may add frames."""

    def disarm(self) -> None: ...
