"""Drives a generated loop, and the loops inside it, one slice at a time."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from dataflow.graph.nodes import Node
from dataflow.ops.stopping import Flag
from dataflow.scheduler.codegen.cache import CodeCache
from dataflow.scheduler.codegen.regions import FusedRegion, Fusibility
from dataflow.scheduler.loops import memos
from dataflow.scheduler.steps import FramePlan
from dataflow.scheduler.telemetry.frame_sampling import LoopSampler, open_frame
from dataflow.scheduler.telemetry.sampling import RunSampler


class RegionRunner(Protocol):
    """A back end for regions."""

    def region_rule(self, node: Node, /) -> Fusibility:
        """Plans are kept by this function, so it must be the same object in every run."""

    def takes_regions(self, loop: "LoopActivation") -> bool:
        """Whether a loop, between two iterations, should hand it its regions."""

    def run_region(
        self, region: FusedRegion, loop: FramePlan | None, inputs: list[Any], stop: Flag
    ) -> Sequence[Any]:
        """Gives the last node's value, in a sequence, to a generated `loop` or to a task.

        It may empty the list.
        """

    def release(self) -> None:
        """Let go of all memory. The run has ended, but its caller may keep it for long."""


class Accelerator(RegionRunner, Protocol):
    """A back end that may also run some of a generated loop's iterations."""

    def begin(self, plans: Iterable[FramePlan]) -> None:
        """Learn of the run's frames."""

    def advance(self, instance: "LoopActivation") -> int | tuple[Any, ...]:
        """Run what it can. Returns the last variables, or where generated code must hand back."""

    def has_declined(self, plan: FramePlan) -> bool:
        """Until it has, the loop must not be handed to the token scheduler."""

    def wants(self, plan: FramePlan) -> bool:
        """Whether it runs this loop, without the GIL. Every entry is then offered to it."""


class Tally:
    """What the entries into an inner loop that had no sampler have done."""

    __slots__ = ("allowed", "left", "sides", "trips")

    def __init__(self, plan: FramePlan) -> None:
        assert plan.fusion is not None
        self.allowed = self.left = 0
        """How many entries were allowed to pass unseen, and how many more may."""
        self.trips = 0
        self.sides = [0] * len(plan.fusion.counted_sides)


class LoopActivation:
    """One entry into a generated loop. While it is paused, this is all of its state."""

    def __init__(self, task: "SlicedLoop", plan: FramePlan, iteration: int) -> None:
        self.task = task
        self.plan = plan
        self.iteration = iteration
        self.at = 0
        self.saved: list[Any] = []
        self.code = task.running_code
        """What `at` and `saved` refer to."""
        self.memo: memos.Memo = {}
        """The results that are the same in every iteration. They can be computed again."""
        self._memo_since = iteration
        self.child: LoopActivation | None = None
        self.sampler: LoopSampler | None = None
        self.probing = False
        self.is_accelerated = False
        self.counts: dict[Node, int] = defaultdict(int)

    def run(self, limit: int = sys.maxsize) -> "tuple[Any, ...] | LoopActivation":
        """Go on until the loop ends, reaches `limit` or is asked to pause."""
        assert self.sampler is not None
        sampler = self.sampler
        accelerator = self.task.accelerator if limit == sys.maxsize else None
        while True:
            if sampler.invariants is None and not self.at:
                sampler.note_invariants(self.saved)
            if self.iteration - self._memo_since >= memos.LIFETIME:
                self.memo, self._memo_since = {}, self.iteration
            until = accelerator.advance(self) if accelerator else limit
            if isinstance(until, tuple):
                return until
            i = self.iteration
            if accelerator and until == i:
                if self.task.pause:
                    return self
                continue
            self.probing = sampler.due <= i
            until = min(until, max(sampler.due, i + 1))
            outcome = self._run_code(until)
            if outcome is not self or self.task.pause or (self.iteration == limit and not self.at):
                return outcome

    def _run_code(self, until: int) -> "tuple[Any, ...] | LoopActivation":
        task, outer = self.task, self.task.running_code
        if not self.at:
            is_taken = task.code_with_regions and task.regions.takes_regions(self)
            self.code = (is_taken and task.code_with_regions) or task.code
        function: Callable[..., tuple[Any, ...] | LoopActivation] = self.code.loop(
            self.plan
        ).function
        task.running_code = self.code
        try:
            return function(task, self, self.iteration, until, self.at, self.saved)
        finally:
            task.running_code = outer

    def resume_child(self) -> "tuple[Any, ...] | LoopActivation":
        child = self.child
        assert child is not None
        if child.sampler is None:
            child.sampler = self.task.open(child, self)
        outcome = child.run()
        if outcome is not child:
            self.child = None
            child.close()
            if self.task.accelerator:
                self.task.flush(child.plan)
        return outcome

    def close(self) -> None:
        """Close an inner loop. The outermost one's Enters and Exits fire as tokens."""
        assert self.sampler is not None
        _add(self.counts, self.plan, entries=1)
        self.sampler.close()

    def sample(self, iteration: int, report: tuple[Any, ...]) -> bool:
        assert self.sampler is not None
        self.sampler.observe(iteration, report, going=True)
        return False

    def finish(self, iteration: int, sides: tuple[int, ...], report: tuple[Any, ...]) -> None:
        assert self.sampler is not None
        self.advance(iteration, sides, last_test=1)
        self.sampler.observe(iteration, report, going=False)

    def advance(self, iteration: int, sides: tuple[int, ...] = (), last_test: int = 0) -> None:
        """Count the control ops that the token scheduler would have fired up to here."""
        trips, self.iteration = iteration - self.iteration, iteration
        _add(self.counts, self.plan, tests=trips + last_test, trips=trips, sides=sides)
        self.task.count_calls(self.plan, trips)
        if self.sampler:
            self.sampler.iteration = iteration


class SlicedLoop:
    """The task that runs a drained frame as generated code, from (iteration, variables)."""

    def __init__(
        self,
        sampler: LoopSampler,
        iteration: int,
        state: list[Any],
        stop: Flag,
        pause: Flag,
        code: CodeCache,
        regions: RegionRunner,
        accelerator: Accelerator | None,
    ) -> None:
        self.regions, self.accelerator = regions, accelerator
        self.stop, self.pause, self.code = stop, pause, code
        self.running_code = code
        self.code_with_regions: CodeCache | None = None
        self.call_seconds = 0.0
        """How long its calls have taken on average. Only slow ones are worth fusing."""
        self.run: RunSampler = sampler.run
        self.quiet_limit = self.run.budget
        self.fewest_to_inline = 0 if self.quiet_limit == sys.maxsize else sys.maxsize
        """An inlined loop cannot stop at a budget, so under one there are never enough entries."""
        self.tallies: dict[FramePlan, Tally] = {}
        self.top = LoopActivation(self, sampler.plan, iteration)
        self.top.saved, self.top.sampler, self.top.counts = state, sampler, sampler.counts
        sampler.iteration = max(sampler.iteration, iteration - 1)
        self.limit = sys.maxsize
        """The iteration from which on the token scheduler is to run the loop."""
        self.pauses_at_boundary = False
        """Its next slice is to end with the iteration in hand."""
        self.calls = 0
        """How many calls it has made in its last slice."""
        plans = [sampler.plan]
        for plan in plans:
            assert plan.fusion is not None
            for inner in plan.fusion.inner.values():
                self.tallies[inner] = Tally(inner)
                plans.append(inner)

    @property
    def is_handing_over(self) -> bool:
        """It has stopped at an iteration boundary, for the token scheduler to go on from."""
        return self.top.iteration == self.limit and not self.top.at

    def run_slice(self) -> tuple[Any, ...] | None:
        """Run until paused. Returns the last variables if the loop has ended."""
        self.calls = 0
        boundary = self.top.iteration + 1 if self.pauses_at_boundary else sys.maxsize
        self.pauses_at_boundary = False
        try:
            outcome = self.top.run(min(self.limit, boundary))
        finally:
            for plan in self.tallies:
                self.flush(plan)
        return outcome if isinstance(outcome, tuple) else None

    def count_calls(self, plan: FramePlan, trips: int) -> None:
        assert plan.fusion is not None
        self.calls += trips * plan.fusion.calls

    def suspend(
        self,
        instance: LoopActivation | None,
        plan: FramePlan,
        iteration: int,
        at: int,
        saved: list[Any],
        sides: tuple[int, ...],
        child: LoopActivation | None,
    ) -> LoopActivation:
        instance = instance or LoopActivation(self, plan, 0)
        instance.advance(iteration, sides)
        instance.at, instance.saved, instance.child = at, saved, child
        return instance

    def finish_unseen(
        self, plan: FramePlan, iteration: int, sides: tuple[int, ...], report: tuple[Any, ...]
    ) -> None:
        """Report the end of an inner loop that never paused."""
        instance = LoopActivation(self, plan, 0)
        instance.sampler = self.open(instance, None)
        instance.finish(iteration, sides, report)
        instance.close()

    def open(self, child: LoopActivation, parent: LoopActivation | None) -> LoopSampler:
        self.flush(child.plan)
        outer, at = (parent.sampler, parent.iteration) if parent else (None, 0)
        sampler = open_frame(self.run, child.plan, outer, at, child.counts)
        sampler.iteration = child.iteration
        self.flush(child.plan)
        return sampler

    def flush(self, plan: FramePlan) -> None:
        tally = self.tallies[plan]
        entries, trips = tally.allowed - tally.left, tally.trips
        counts: dict[Node, int] = defaultdict(int)
        if entries:
            self.count_calls(plan, trips)
            _add(counts, plan, entries, entries + trips, trips, tuple(tally.sides))
        allowed = self.run.add_unseen(plan, entries, counts)
        is_wanted = self.accelerator is not None and self.accelerator.wants(plan)
        tally.allowed = tally.left = 0 if is_wanted else allowed
        tally.trips, tally.sides = 0, [0] * len(tally.sides)


def _add(
    counts: dict[Node, int],
    plan: FramePlan,
    entries: int = 0,
    tests: int = 0,
    trips: int = 0,
    sides: tuple[int, ...] = (),
) -> None:
    assert plan.fusion is not None
    for nodes, times in zip(plan.fusion.firings, (entries, tests, trips, *sides), strict=False):
        if times:
            for node, each in nodes.items():
                counts[node] += times * each
