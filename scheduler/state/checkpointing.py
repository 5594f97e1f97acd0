"""The executor's side of checkpoints: it brings a run to a safepoint, and hands its state over."""

import threading
from collections.abc import Collection
from typing import Any, Protocol

from dataflow.scheduler.loops.slice_queue import SliceQueue
from dataflow.scheduler.state.capture import Capture
from dataflow.scheduler.state.replay import ReplayingPropagator
from dataflow.scheduler.state.run_state import RunState
from dataflow.scheduler.state.safepoints import Safepoint
from dataflow.scheduler.steps import FramePlan, Step
from dataflow.scheduler.tokens.frame_state import Firing, FrameState
from dataflow.scheduler.tuning import Tuning


class Postponed(Exception):
    """A state holds what lasts only for an iteration, as an autograd graph does."""


class CheckpointSink(Protocol):
    """What stores a run's states, and finds the one to resume from."""

    def start(self, propagator: ReplayingPropagator, arguments: list[Any]) -> None:
        """Start the run, from a checkpoint if there is one."""

    def entered(self, loop: FramePlan, enter: Step, value: Any) -> None:
        """Learn of a value that enters an outermost loop."""

    def unpark(self, propagator: ReplayingPropagator) -> None:
        """Give the loops that wait for it their state. All else that can run has run."""

    def save(self, state: RunState, *, can_wait: bool) -> bool:
        """Returns whether it could. If it `can_wait`, it may raise `Postponed`."""

    def warn_of_delay(self) -> None:
        """The checkpoint that it postponed is still waiting."""


class Checkpointing:
    """One run's checkpoints. The executor calls it under its lock.

    When one is due, the run first *drains*: its loops admit no more iterations, and finish those
    that have begun. If that takes too long, they are saved as they are. If that is `Postponed`,
    the run goes on until its outermost loops are between two iterations.
    """

    def __init__(self, sink: CheckpointSink, tuning: Tuning, loops: SliceQueue) -> None:
        self.sink = sink
        self.safepoint = Safepoint(tuning)
        self._loops = loops

    def may_go_on(
        self,
        propagator: ReplayingPropagator,
        ready: list[tuple[int, Firing]],
        awaited: Collection[Firing],
        *,
        has_failed: bool,
    ) -> bool:
        """Whether this thread may take a task. The last one to end its task saves the run."""
        safepoint = self.safepoint
        safepoint.busy.discard(threading.get_ident())
        is_idle = not (ready or awaited or self._loops or safepoint.busy)
        if propagator.parked and is_idle and not has_failed:
            self.sink.unpark(propagator)
        if not safepoint.is_wanted or has_failed or propagator.is_done or propagator.awaited:
            self._release(propagator)
            return True
        firings = [*(firing for _, firing in ready), *awaited]
        if propagator.held_back:
            self._charge(propagator.held_back, has_backlog=len(ready) > 1)
        if propagator.holds_outermost and (
            safepoint.busy or not self._is_at_boundary(propagator, firings)
        ):
            for frame, loop in self._loops:
                loop.pauses_at_boundary = frame.is_outermost
            if safepoint.is_overdue:
                self.sink.warn_of_delay()
            return True
        propagator.is_admitting, self._loops.is_held = False, True
        steps = propagator.plan.steps
        is_replaying = any(firing.step is not steps[firing.step.position] for firing in firings)
        if is_replaying or (safepoint.may_drain() and any(map(_is_in_loop, firings))):
            if self._loops or len(awaited) > 1:
                safepoint.wait()
            return True
        if safepoint.busy:
            if ready or self._loops:
                safepoint.wait()
            return False
        # An async op that is in flight is saved as one that is yet to start.
        capture = Capture(propagator.plan, propagator.keys, firings, dict(self._loops))
        root = propagator.root.live[0]
        is_at_boundary = self._is_at_boundary(propagator, firings)

        def save() -> bool:
            state = capture.take(root, propagator.results)
            return self.sink.save(state, can_wait=not (state.loops and is_at_boundary))

        try:
            safepoint.hold(save)
        except Postponed:
            safepoint.postpone()
            self._release(propagator, but_outermost=True)
        else:
            self._release(propagator)
        return True

    def _charge(self, held_back: Collection[FrameState], *, has_backlog: bool) -> None:
        """Tell the safepoint whether the run loses time by these loops' being held back.

        One that is still at work on an earlier iteration has only a counter that runs ahead,
        unless tasks have been seen to overlap.
        """
        could_work = self.safepoint.has_overlapped or not all(frame.live for frame in held_back)
        if could_work and not has_backlog:
            self.safepoint.wait()
        else:
            self.safepoint.hold_iteration()

    def _is_at_boundary(self, propagator: ReplayingPropagator, firings: list[Firing]) -> bool:
        """Whether no loop has an iteration under way."""
        return (
            all(frame.is_outermost and not loop.top.at for frame, loop in self._loops)
            and all(frame.is_outermost for frame in propagator.held_back)
            and all(firing.iteration.frame.parent is None for firing in firings)
        )

    def _release(self, propagator: ReplayingPropagator, *, but_outermost: bool = False) -> None:
        if self._loops.is_held or propagator.holds_outermost:
            self._loops.is_held, propagator.holds_outermost = False, but_outermost
            propagator.admit_again()


def _is_in_loop(firing: Firing) -> bool:
    """Whether draining waits for a task. A map's iterations overlap, so it never drains."""
    loop = firing.iteration.frame.plan.frame.loop
    return loop is not None and loop.kind != "map"
