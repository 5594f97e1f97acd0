"""A run's generated loops that are waiting for their next slice."""

from collections.abc import Container

from dataflow.scheduler.loops.slices import SlicedLoop
from dataflow.scheduler.steps import FramePlan
from dataflow.scheduler.tokens.frame_state import FrameState

WaitingLoop = tuple[FrameState, SlicedLoop]


class SliceQueue(list[WaitingLoop]):
    """The generated loops of a run that wait for a thread.

    They take turns. Those that hold the GIL share one thread, as two would only fight.
    """

    _holder: SlicedLoop | None = None
    gil_bound: Container[FramePlan] = ()
    is_held = False
    """A checkpoint is due, so none gets a slice."""

    def can_start(self) -> bool:
        return any(self._holder is None or not self._holds_gil(frame) for frame, _ in self.copy())

    def take(self) -> WaitingLoop | None:
        for entry in () if self.is_held else self:
            if self._holder is None or not self._holds_gil(entry[0]):
                self.remove(entry)
                self._holder = entry[1] if self._holds_gil(entry[0]) else self._holder
                return entry
        return None

    def release(self, loop: SlicedLoop) -> None:
        """The thread that ends a slice always looks for the next."""
        if self._holder is loop:
            self._holder = None

    def _holds_gil(self, frame: FrameState) -> bool:
        return frame.plan in self.gil_bound
