"""Decides which error a run ends with.

A traced graph stops at its first. A converted function must raise what the direct call would, so an
error stops only the work that comes after it in program order, and the earliest error wins.
"""

import threading
from types import TracebackType

from dataflow.errors import RunawayLoopError, RunTimeoutError
from dataflow.graph.nodes import Node
from dataflow.scheduler.diagnostics import annotate
from dataflow.scheduler.plan import Plan
from dataflow.scheduler.tokens.frame_state import Firing, FrameState, Iteration
from dataflow.scheduler.tracebacks import node_of, users_traceback

ProgramPoint = tuple[int, ...]
"""A place in program order: (position, iteration) for each frame around it, then its position."""


class Failures:
    """The errors of a run's ops, of which the earliest in program order is the run's."""

    def __init__(self) -> None:
        self.plan: Plan | None = None
        self.first: ProgramPoint | None = None
        self.error: BaseException | None = None
        self.frame: str | None = None
        """The frame in which the kernel raised. The root's name is empty."""
        self._deferred: list[BaseException] = []
        self._nodes: list[tuple[BaseException, Node]] = []
        self._interrupted: tuple[TracebackType | None, Node | None] = None, None
        self._lock = threading.Lock()

    def add(
        self, error: BaseException, task: Node, iteration: Iteration, loop: FrameState | None = None
    ) -> None:
        """Take the error of a task: an op, a chain, or a generated `loop`."""
        assert self.plan is not None
        node, frame = annotate(error, task, iteration)
        self._nodes.append((error, node))
        is_deferred = self.plan.signature.in_order and isinstance(error, Exception)
        position = _position(loop) if loop else self.plan.positions.get(node, 0)
        point = (*_program_point(iteration), position)
        with self._lock:
            if self.frame is None or (self.first and is_deferred and point < self.first):
                self.frame = frame
                self.first, self.error = (point, error) if is_deferred else (None, None)
            if is_deferred:
                self._deferred.append(error)

    def is_deferred(self, error: BaseException) -> bool:
        return any(error is other for other in self._deferred)

    def is_later(self, task: Firing | FrameState) -> bool:
        """Whether the direct call would have raised before it got to this task."""
        assert self.plan is not None and self.first is not None
        if isinstance(task, FrameState):
            assert task.parent is not None
            return (*_program_point(task.parent), _position(task)) > self.first
        start = task.step.nodes[0]
        return (*_program_point(task.iteration), self.plan.positions[start]) > self.first

    def retrace(self, error: BaseException) -> None:
        """Give the run's error the user's chain of calls, in place of the executor's frames."""
        node = next((node for other, node in self._nodes if other is error), None)
        if node is not None:
            error.with_traceback(users_traceback(error.__traceback__, node))
        elif isinstance(error, RunawayLoopError | RunTimeoutError):
            error.with_traceback(users_traceback(*self._interrupted))

    def note_interruption(self, stopped: BaseException, task: Node | None) -> None:
        """Remember where a stop caught a thread. That says more than a loop that paused."""
        if self._interrupted[0] is None:
            self._interrupted = stopped.__traceback__, node_of(stopped) or task

    def note_pause(self, loop: Node) -> None:
        if self._interrupted == (None, None):
            self._interrupted = None, loop

    def clear(self) -> None:
        """Let go of the errors, whose tracebacks hold the run's values."""
        self.error, self._deferred, self._nodes = None, [], []
        self._interrupted = None, None


def _position(frame: FrameState) -> int:
    return frame.plan.enters[0].position


def _program_point(iteration: Iteration) -> ProgramPoint:
    parent = iteration.frame.parent
    return (*_program_point(parent), _position(iteration.frame), iteration.number) if parent else ()
