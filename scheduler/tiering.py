"""Follows a run's frames: reports them, picks how each one runs, and claims cores for them."""

import sys
from typing import Any

from dataflow.scheduler.loops.slices import SlicedLoop
from dataflow.scheduler.profile import Profile
from dataflow.scheduler.steps import Step
from dataflow.scheduler.telemetry.frame_sampling import open_frame
from dataflow.scheduler.telemetry.sampling import RunSampler
from dataflow.scheduler.threads import blas
from dataflow.scheduler.threads.pool import Pool
from dataflow.scheduler.tokens.frame_state import FrameState


class TieringPolicy:
    """Chooses between tokens and generated code for each loop, as the propagator's `FrameHooks`.

    A loop that can be generated starts as generated code, unless it holds work that could
    overlap. Such a loop starts on tokens, as that work may block, and is drained and handed to
    generated code once its iterations prove quick. A wide loop that is slow is tried on tokens, and
    stays there for as long as that is faster.
    """

    def __init__(self, sampler: RunSampler, pool: Pool) -> None:
        self._sampler = sampler
        self._pool, self._tuning = pool, pool.tuning
        self._computing: dict[FrameState, int] = {}
        """The started synchronous frames, and how many started children each has."""
        self._heavy_tasks = self._long_products = 0
        """Slow kernels in flight outside those frames, and the long matrix products among them."""
        self.has_news = False
        self._demand = 0
        self._is_released = False

    def can_overlap(self, frame: FrameState) -> bool:
        fusion = frame.plan.fusion
        return fusion is not None and fusion.can_overlap and self._pool.size > 1

    def generating(self, frame: FrameState) -> None:
        """A frame goes over to generated code, which is watched if tokens could prove faster."""
        fusion = frame.plan.fusion
        is_untried = fusion is not None and fusion.is_wide and not frame.was_tried
        has_room = len(self._computing) < self._pool.size
        frame.may_hand_over = self.can_overlap(frame) or (is_untried and has_room)
        frame.paced, self.has_news = (frame.next_number, frame.work), True

    def sliced(self, frame: FrameState, loop: SlicedLoop, seconds: float, profile: Profile) -> None:
        """Judge a slice of generated code: whether it needs the GIL, and whether it is slow."""
        assert frame.plan.fusion is not None
        tuning, top, accelerator = self._tuning, loop.top, loop.accelerator
        is_native = accelerator and any(map(accelerator.wants, [top.plan, *loop.tallies]))
        frees_gil = frame.plan.fusion.may_block or is_native or not _has_gil()
        is_quick = seconds < tuning.short_call * loop.calls
        is_bound = is_quick and not frees_gil
        profile.call_seconds[frame.plan] = seconds / max(1, loop.calls)
        (profile.gil_bound.add if is_bound else profile.gil_bound.discard)(frame.plan)
        frame.work += seconds
        since, work = frame.paced
        if frame.work - work >= tuning.pace_window:
            frame.paced = top.iteration, frame.work
            frame.pace = (frame.work - work) / max(1, top.iteration - since)
            is_slow = frame.work - work > tuning.slow_iteration * (top.iteration - since)
            is_ours = not accelerator or accelerator.has_declined(top.plan)
            if is_slow and is_ours and frame.may_hand_over:
                loop.limit = min(loop.limit, top.iteration + bool(top.at))

    def handed_over(self, frame: FrameState, iteration: int) -> None:
        frame.limit, frame.paced = sys.maxsize, (iteration, frame.work)
        frame.tried_at = None if self.can_overlap(frame) else self._tuning.clock()
        frame.was_tried = self.has_news = True

    def created(self, frame: FrameState) -> None:
        frame.limit = 0 if frame.plan.fusion and not self.can_overlap(frame) else sys.maxsize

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
        if frame.plan.fusion and iteration - since >= self._tuning.judged_every:
            frame.paced = iteration, frame.work
            is_quick = frame.work - work < (iteration - since) * self._tuning.quick_iteration
            if is_quick or self._has_failed_trial(frame, iteration - since):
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

    @property
    def is_saturated(self) -> bool:
        """Whether a product is in flight that BLAS spreads over the cores."""
        return bool(self._long_products) and blas.is_threaded()

    def count_heavy_task(self, step: Step, seconds: float, change: int) -> None:
        self._heavy_tasks += change
        self._long_products += change * (seconds > self._tuning.long_product and step.multiplies)
        self.claim_cores()

    def claim_cores(self) -> None:
        """Tell the BLAS owner how many threads this run could keep busy."""
        self.has_news = False
        # A call keeps the BLAS threads that it starts with, long after its neighbours have ended.
        demand = 1 if self._long_products else self._heavy_tasks
        for frame, children in self._computing.items():
            if demand >= self._pool.size:
                break
            if not children:
                demand += _width(frame)
        self._set_demand(min(demand, self._pool.size))

    def release_cores(self) -> None:
        self._set_demand(0)
        self._is_released = True  # An abandoned thread may yet come back with a claim.

    def _has_failed_trial(self, frame: FrameState, iterations: int) -> bool:
        if frame.tried_at is None:
            return False
        started, frame.tried_at = frame.tried_at, self._tuning.clock()
        return frame.tried_at - started > self._tuning.trial_margin * frame.pace * iterations

    def _set_demand(self, demand: int) -> None:
        if demand != self._demand and not self._is_released:
            self._demand = demand
            blas.set_demand(self._pool, self, demand)

    def _count_child(self, parent: FrameState, change: int) -> None:
        self.has_news = True
        if parent in self._computing:
            self._computing[parent] += change


def _has_gil() -> bool:
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def _width(frame: FrameState) -> int:
    return frame.window if frame.plan.is_map and frame.live else 1
