"""A run's generated loops that are waiting for their next slice."""

import sys

from dataflow.scheduler.loops.slices import SlicedLoop
from dataflow.scheduler.tokens.frame_state import FrameState

WaitingLoop = tuple[FrameState, SlicedLoop]


class SliceQueue(list[WaitingLoop]):
    """The generated loops of a run that wait for a thread.

    They take turns. Those that hold the GIL share one thread, as two would only fight.
    """

    _holder: SlicedLoop | None = None

    def can_start(self) -> bool:
        return any(self._holder is None or not _holds_gil(frame) for frame, _ in self.copy())

    def take(self) -> WaitingLoop | None:
        for entry in self:
            if self._holder is None or not _holds_gil(entry[0]):
                self.remove(entry)
                self._holder = entry[1] if _holds_gil(entry[0]) else self._holder
                return entry
        return None

    def release(self, loop: SlicedLoop) -> None:
        """The thread that ends a slice always looks for the next."""
        if self._holder is loop:
            self._holder = None


def _holds_gil(frame: FrameState) -> bool:
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    return has_gil and frame.plan.fusion is not None and frame.plan.fusion.holds_gil
