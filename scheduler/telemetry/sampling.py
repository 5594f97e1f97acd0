"""A run's live loops: which are reported, and the events that frames and observed loops share."""

import math
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dataflow import events
from dataflow.graph.nodes import Node
from dataflow.ops import control
from dataflow.scheduler.steps import FramePlan
from dataflow.scheduler.telemetry.boundary_state import BEFORE_A_STOP, BoundaryState, LoopValues
from dataflow.scheduler.telemetry.emission import Emitter
from dataflow.scheduler.telemetry.summaries import is_nan
from dataflow.scheduler.threads.run_context import RunContext

LoopStates = dict[str, LoopValues]
"""The variables of each live loop, by its name."""

DENSE = 10
"""This many of a frame's first entries, and of its first entry's iterations, are all reported."""
NOTICED_AFTER = 0.1
"""An entry that sampling passed over is reported once it has lasted this many seconds."""

_SHARE_OF_TIME = 0.01
_STATE_PATIENCE = 0.1
_DEADLINE_LEAD = 0.06
_NEVER = 1 << 29
"""Large, and yet a number that Python counts down quickly."""


class RunSampler:
    """One run's live loops, and its totals."""

    def __init__(
        self, emitter: Emitter, budget: int | None, *, detailed: bool, deadline: float = math.inf
    ) -> None:
        self.emitter = emitter
        self.context = RunContext({})
        """The run's. Its error settings decide which ops may raise."""
        self.deadline = deadline
        self.on_deadline: Callable[[], None] | None = None
        self.has_checkpoints = False
        self.unsaved: set[str] = set()
        """The loops that have been reported as keeping the run from its checkpoints."""
        self.last_state: LoopStates = {}
        """That of the loops that were live when the run was stopped."""
        self.detailed = detailed
        """Someone reads the samples, so they are taken even past their share of the time."""
        self.budget = sys.maxsize if budget is None else min(budget, sys.maxsize)
        self.live: dict[Sampler, None] = {}
        self.counts: Counter[Node] = Counter()
        self.odd_exits: set[FramePlan] = set()
        """The frames for which an entry has been reported only because of how it ended."""
        self.back_ends: Counter[str] = Counter()
        """How often the loops in each outermost frame have changed their back end."""
        self._entries: Counter[FramePlan | str] = Counter()
        self._next_reported: Counter[FramePlan] = Counter()

    def admit(self, sampler: "Sampler", plan: FramePlan, entry: int) -> None:
        """Add an entry into a frame to the live loops. Hold the emitter's lock."""
        self.live[sampler] = None
        if entry >= self._next_reported[plan]:
            # If nobody reads the events, later entries matter only if they last or end oddly.
            later = entry + 1 if entry + 1 < DENSE else 2 * entry
            self._next_reported[plan] = later if self.detailed else entry + _NEVER
            sampler.announce()

    def next_entry(self, loop: FramePlan | str) -> int:
        self._entries[loop] += 1
        return self._entries[loop] - 1

    def find(self, plan: FramePlan) -> "Sampler | None":
        """A live entry into this frame, or else into the nearest one around it."""
        around = (x for x in list(self.live) if f"{plan.name}/".startswith(f"{x.name}/"))
        return max(around, key=lambda sampler: len(sampler.name), default=None)

    def state(self) -> LoopStates:
        """Of several live entries into one frame, the oldest counts."""
        states = ((sampler.name, sampler.state.values) for sampler in reversed(list(self.live)))
        found = {name: values for name, values in states if values is not None}
        return self.last_state | dict(reversed(found.items()))

    def request_state(self) -> Callable[[], bool]:
        """Have each loop copy its variables. Returns a test of whether to stop waiting for that."""
        samplers, started = list(self.live), time.perf_counter()
        # A loop with nothing to show yet gets the time to end an iteration.
        paces = [x.pace(started) for x in samplers if x.state.values is None and x.iteration]
        until = started + _STATE_PATIENCE + 2 * min(paces, default=0)
        for sampler in samplers:
            sampler.request_state(math.inf)

        def is_ready() -> bool:
            is_pending = any(x.state.is_wanted and x in self.live for x in samplers)
            return not is_pending or time.perf_counter() > until

        return is_ready

    def is_urgent(self, now: float) -> bool:
        """Whether a loop's state is wanted, or soon will be for the deadline."""
        is_near = self.deadline - now < 4 * _DEADLINE_LEAD
        return is_near or any(sampler.state.is_wanted for sampler in list(self.live))

    def prepare_for_stop(self) -> None:
        """A loop that is stopped at one of its samples gives the state that it has there."""
        for sampler in list(self.live):
            sampler.state.request(BEFORE_A_STOP)

    def add_unseen(self, plan: FramePlan, entries: int, counts: dict[Node, int]) -> int:
        """Count entries that had no sampler. Returns how many more may pass so."""
        with self.emitter.lock:
            self._entries[plan] += entries
            self.counts.update(counts)
            return self._next_reported[plan] - self._entries[plan]

    def change_back_end(self, plan: FramePlan) -> None:
        with self.emitter.lock:
            self.back_ends[outermost(plan)] += 1

    def is_odd_exit(self, plan: FramePlan, report: Sequence[Any]) -> bool:
        """Whether an unsampled entry is its frame's first to end on a NaN or at its cap."""
        if plan in self.odd_exits:
            return False
        assert plan.condition is not None
        count = len(plan.condition.variables) + len(plan.condition.written_invariants)
        if any(type(operand) is not int and is_nan(operand) for operand in report[count:]):
            return True
        return plan.condition.wanted is not None and bool(report[-1])

    def tick(self, in_flight: Callable[[], dict[FramePlan, Node]]) -> None:
        now = time.perf_counter()
        with self.emitter.lock:
            silent = [sampler for sampler in list(self.live) if sampler.tick(now)]
            ops = in_flight() if silent else {}
            for sampler in silent:
                if sampler in self.live:
                    sampler.beat(now, ops)
        if now > self.deadline and (on_deadline := self.on_deadline):
            on_deadline()

    def close_all(self, reason: str, culprit: str | None) -> None:
        """End the loops of a stopped run. All but the culprit and its parents were cancelled."""
        with self.emitter.lock:
            self.last_state = self.state()
            for sampler in reversed(list(self.live)):
                involved = culprit is None or f"{culprit}/".startswith(f"{sampler.name}/")
                involved |= sampler.is_observed and reason in ("error", "out_of_memory")
                sampler.reason = reason if involved else "cancelled"
                sampler.close()


class Sampler:
    """The events of one entry into a loop, whether that is a frame or observed."""

    is_observed = False

    def __init__(
        self, run: RunSampler, name: str, entry: int, parent: "Sampler | None", at: int
    ) -> None:
        """`at` is the parent's iteration."""
        self.run = run
        self.name = name
        self.iteration = 0
        """The latest iteration that the loop is known to have reached."""
        self.is_estimated = self.is_observed
        self.due = run.budget
        """The next iteration to report."""
        self.reason = "condition_false"
        self.state = BoundaryState(has_deadline=run.deadline < math.inf)
        self._entry = entry
        self._parent = (parent._entry, at) if parent else (None, None)
        self._announced = False
        self._started = self._sampled_at = self._heard_at = time.perf_counter()
        self._child_seen_at = -math.inf
        self._sampled = -1
        self._spent = 0.0

    def announce(self) -> None:
        with self.run.emitter.lock:
            if self._announced:
                return
            description = self.description  # Working it out may be interrupted by a stop.
            self._announced, self.due = True, 0
            self._emit(
                events.FRAME_ENTERED,
                "info",
                **description,
                parent_instance=self._parent[0],
                parent_iteration=self._parent[1],
                elapsed=time.perf_counter() - self._started,
            )

    def note_child(self) -> None:
        """An observed loop is running inside it, so the op that it waits for does not hang."""
        self._child_seen_at = time.perf_counter()
        self.announce()

    def pace(self, now: float) -> float:
        """The mean seconds of an iteration."""
        return (now - self._started) / max(self.iteration, 1)

    def request_state(self, limit: float) -> None:
        self.state.request(limit)
        self.due = 0

    def tick(self, now: float) -> bool:
        """Ask for a sample if one is due by the clock. Returns whether a heartbeat is."""
        if not self._announced:
            if now - self._started > NOTICED_AFTER:
                self.announce()
        elif now - self._sampled_at > self._interval(now):
            self.due = 0
        # Where iterations overlap, those that have begun must end before there is a boundary.
        lead = _DEADLINE_LEAD + self.pace(now) * (12 if self.state.is_elusive else 3)
        if self._announced and now + lead > self.run.deadline and self.state.may_request_again(now):
            self.request_state(BEFORE_A_STOP)
        return self._announced and now - self._heard_at > events.HEARTBEAT

    def beat(self, now: float, ops: Mapping[FramePlan, Node]) -> None:
        has_child = now - self._child_seen_at < 2 * events.HEARTBEAT
        self._emit(
            events.LOOP_ITERATION,
            "debug",
            iteration=self.iteration,
            elapsed=now - self._started,
            continues=True,
            comparisons=[],
            variables={},
            digest=None,
            heartbeat=True,
            waiting_on=None if has_child else self._waiting_on(ops),
        )

    def close(self) -> None:
        with self.run.emitter.lock:
            if self.run.live.pop(self, False) is None and self._announced:
                self._emit(
                    events.FRAME_EXITED,
                    "info",
                    iterations=self.iteration,
                    reason=self.reason,
                    duration=time.perf_counter() - self._started,
                    firings=self._firings(),
                )
            self.state.values = None

    @property
    def description(self) -> dict[str, Any]:
        """What its `frame.entered` says of it."""
        raise NotImplementedError

    def _firings(self) -> dict[str, int]:
        return dict.fromkeys(control.KINDS, 0)

    def _waiting_on(self, ops: Mapping[FramePlan, Node]) -> dict[str, str] | None:
        raise NotImplementedError

    def _can_afford(self, now: float) -> bool:
        return self.run.detailed or self._spent < _SHARE_OF_TIME * (now - self._started)

    def _interval(self, now: float) -> float:
        """The most seconds between two samples."""
        wait = (now - self._started) / 16 if self._can_afford(now) else events.HEARTBEAT
        return min(wait, events.HEARTBEAT / 2)

    def _emit(self, name: str, level: str, **fields: Any) -> int | None:
        self._heard_at = time.perf_counter()
        if self.is_observed:
            fields = {"observed": True, "estimated": self.is_estimated} | fields
        return self.run.emitter.emit(name, level, frame=self.name, instance=self._entry, **fields)


def outermost(plan: FramePlan) -> str:
    return plan.name.partition("/")[0]
