"""Follows a run's frames: reports them, picks how each one runs, and claims cores for them."""

import sys
from time import perf_counter
from typing import Any

from dataflow.scheduler.loops.slices import SLOW_ITERATION
from dataflow.scheduler.telemetry.frame_sampling import open_frame
from dataflow.scheduler.telemetry.sampling import RunSampler
from dataflow.scheduler.threads import blas
from dataflow.scheduler.threads.pool import Pool
from dataflow.scheduler.tokens.frame_state import FrameState

_JUDGED_EVERY = 8
_WORTH_KEEPING = 1.1
"""A trial fails when it is this much slower. Less would let a moment's noise end a good one."""


class TieringPolicy:
    """Chooses between tokens and generated code for each loop, as the propagator's `FrameHooks`.

    A loop that can be generated starts as generated code, unless it holds work that could
    overlap. Such a loop starts on tokens, as that work may block, and is drained and handed to
    generated code once its iterations prove quick. A wide loop that is slow is tried on tokens, and
    stays there for as long as that is faster.
    """

    def __init__(self, sampler: RunSampler, pool: Pool) -> None:
        self._sampler = sampler
        self._pool = pool
        self._computing: dict[FrameState, int] = {}
        """The started synchronous frames, and how many started children each has."""
        self.heavy_tasks = 0
        """Slow kernels in flight outside those frames."""
        self.has_news = False
        self._demand = 0
        self._is_released = False

    def can_overlap(self, frame: FrameState) -> bool:
        fusion = frame.plan.fusion
        return fusion is not None and fusion.can_overlap and self._pool.size > 1

    def may_hand_over(self, frame: FrameState) -> bool:
        """Whether generated code should give the loop back if its iterations are slow."""
        fusion = frame.plan.fusion
        is_untried = fusion is not None and fusion.is_wide and not frame.was_tried
        return self.can_overlap(frame) or (is_untried and len(self._computing) < self._pool.size)

    def handed_over(self, frame: FrameState, iteration: int, pace: float) -> None:
        frame.limit, frame.paced = sys.maxsize, (iteration, frame.work)
        frame.trial = None if self.can_overlap(frame) else (pace, perf_counter())
        frame.was_tried = self.has_news = True

    def created(self, frame: FrameState) -> None:
        if frame.plan.fusion and not self.can_overlap(frame):
            frame.limit = 0

    def started(self, frame: FrameState) -> None:
        if frame.sampler is not None:
            return
        parent = frame.parent
        assert parent is not None
        if parent.frame.parent is not None:
            self.started(parent.frame)
        frame.sampler = open_frame(
            self._sampler, frame.plan, parent.frame.sampler, parent.number, frame.counts
        )
        if not frame.plan.is_async:
            self._computing[frame] = 0
            self._count_child(parent.frame, 1)

    def probed(
        self, frame: FrameState, iteration: int, report: list[Any], going: bool, is_ahead: bool
    ) -> None:
        if frame.sampler is None:
            self.started(frame)
        assert frame.sampler is not None
        sampler = frame.sampler
        if sampler.invariants is None and not frame.enters_missing:
            sampler.note_invariants([frame.invariants.get(step) for step in frame.plan.enters])
        sampler.observe(iteration, report, going=going, is_torn=is_ahead and frame.plan.writes)
        # Overlapping iterations write into each other's variables, so they must take turns.
        is_held = sampler.state.is_wanted and sampler.state.is_elusive
        frame.window = 1 if is_held else frame.plan.window
        since, work = frame.paced
        if frame.plan.fusion and iteration - since >= _JUDGED_EVERY:
            frame.paced = iteration, frame.work
            # Half the threshold of the way back, so that a loop near it does not swap for ever.
            is_quick = frame.work - work < (iteration - since) * SLOW_ITERATION / 2
            if is_quick or _has_failed_trial(frame, iteration - since):
                frame.limit = min(frame.limit, frame.next_number)

    def finished(self, frame: FrameState) -> None:
        if frame.sampler is None or frame.parent is None:
            self._sampler.add_unseen(frame.plan, 0, frame.counts)
            return
        frame.sampler.close()
        frame.parent.frame.work += frame.work
        if self._computing.pop(frame, None) is not None:
            self._count_child(frame.parent.frame, -1)

    def is_computing(self, frame: FrameState) -> bool:
        return frame in self._computing

    def claim_cores(self) -> None:
        """Tell the BLAS owner how many threads this run could keep busy."""
        self.has_news = False
        demand = self.heavy_tasks
        for frame, children in self._computing.items():
            if demand >= self._pool.size:
                break
            if not children:
                demand += _width(frame)
        self._set_demand(min(demand, self._pool.size))

    def release_cores(self) -> None:
        self._set_demand(0)
        self._is_released = True  # An abandoned thread may yet come back with a claim.

    def _set_demand(self, demand: int) -> None:
        if demand != self._demand and not self._is_released:
            self._demand = demand
            blas.set_demand(self._pool, self, demand)

    def _count_child(self, parent: FrameState, change: int) -> None:
        self.has_news = True
        if parent in self._computing:
            self._computing[parent] += change


def _has_failed_trial(frame: FrameState, iterations: int) -> bool:
    if frame.trial is None:
        return False
    pace, started = frame.trial
    frame.trial = pace, perf_counter()
    return frame.trial[1] - started > _WORTH_KEEPING * pace * iterations


def _width(frame: FrameState) -> int:
    is_map = frame.plan.frame.loop is not None and frame.plan.frame.loop.kind == "map"
    return frame.window if is_map and frame.live else 1
