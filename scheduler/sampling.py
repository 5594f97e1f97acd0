"""Decides which frames and iterations are reported, and turns them into events."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from dataflow import events
from dataflow.frames.conditions import Condition
from dataflow.frames.descriptions import MAX_LISTED, variable_name
from dataflow.graph.nodes import Node
from dataflow.ops import control, syntax
from dataflow.ops.base import Call, fill
from dataflow.ops.digest import Opaque, digest, digest_cost, fingerprint
from dataflow.ops.table import comparison_symbol
from dataflow.ops.values import overlap_pattern
from dataflow.scheduler import blas
from dataflow.scheduler.emission import Emitter
from dataflow.scheduler.steps import FramePlan
from dataflow.scheduler.summaries import is_nan, length, summarize

DENSE = 10
"""This many of a frame's first entries, and of its first entry's iterations, are all reported."""
NOTICED_AFTER = 0.1
"""An entry that sampling passed over is reported once it has lasted this many seconds."""

_SHARE_OF_TIME = 0.01
_FIRST_STRIDE = 16
_NEVER = 1 << 29
"""Large, and yet a number that Python counts down quickly."""

# Digests may read this much at once, and then at a rate that keeps them near 2% of the time.
_FREE_DIGEST_BYTES = 1 << 20
_DIGEST_BYTES_PER_SECOND = 20e6


class RunSampler:
    """One run's live loops, and its totals."""

    def __init__(self, emitter: Emitter, budget: int | None, *, detailed: bool) -> None:
        self.emitter = emitter
        self.detailed = detailed
        """Someone reads the samples, so they are taken even past their share of the time."""
        self.budget = sys.maxsize if budget is None else min(budget, sys.maxsize)
        self.live: dict[LoopSampler, None] = {}
        self.counts: Counter[Node] = Counter()
        self.odd_exits: set[FramePlan] = set()
        """The frames for which an entry has been reported only because of how it ended."""
        self.back_ends: Counter[str] = Counter()
        """How often the loops in each outermost frame have changed their back end."""
        self._entries: Counter[FramePlan] = Counter()
        self._next_reported: Counter[FramePlan] = Counter()

    def open(
        self, plan: FramePlan, parent: "LoopSampler | None", at: int, counts: dict[Node, int]
    ) -> "LoopSampler":
        with self.emitter.lock:
            entry = self._entries[plan]
            self._entries[plan] += 1
            sampler = LoopSampler(self, plan, entry, parent, at, counts)
            self.live[sampler] = None
            if entry >= self._next_reported[plan]:
                # If nobody reads the events, later entries matter only if they last or end oddly.
                later = entry + 1 if entry + 1 < DENSE else 2 * entry
                self._next_reported[plan] = later if self.detailed else entry + _NEVER
                sampler.announce()
        return sampler

    def add_unseen(self, plan: FramePlan, entries: int, counts: dict[Node, int]) -> int:
        """Count entries that had no sampler. Returns how many more may pass so."""
        with self.emitter.lock:
            self._entries[plan] += entries
            self.counts.update(counts)
            return self._next_reported[plan] - self._entries[plan]

    def change_back_end(self, plan: FramePlan) -> None:
        with self.emitter.lock:
            self.back_ends[_outermost(plan)] += 1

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
                    sampler.beat(now, ops.get(sampler.plan))

    def close_all(self, reason: str, culprit: str | None) -> None:
        """End the loops of a stopped run. All but the culprit and its parents were cancelled."""
        with self.emitter.lock:
            for sampler in reversed(list(self.live)):
                involved = culprit is None or f"{culprit}/".startswith(f"{sampler.plan.name}/")
                sampler.reason = reason if involved else "cancelled"
                sampler.close()


class LoopSampler:
    """The events of one entry into a frame."""

    def __init__(
        self,
        run: RunSampler,
        plan: FramePlan,
        entry: int,
        parent: "LoopSampler | None",
        parent_iteration: int,
        counts: dict[Node, int],
    ) -> None:
        self.run = run
        self.plan = plan
        self.counts = counts
        self.iteration = 0
        """The latest iteration that the loop is known to have reached."""
        self.due = run.budget
        """The next iteration to report."""
        self.reason = "condition_false"
        self._entry = entry
        self._parent = (parent._entry, parent_iteration) if parent else (None, None)
        self._announced = False
        self._started = self._sampled_at = self._heard_at = time.perf_counter()
        self._sampled = -1
        self._requested: int | None = None
        self._digested_bytes = 0.0
        self._spent = 0.0

    def announce(self) -> None:
        with self.run.emitter.lock:
            if self._announced:
                return
            self._announced, self.due = True, 0
            self._emit(
                events.FRAME_ENTERED,
                "info",
                **self.plan.description,
                parent_instance=self._parent[0],
                parent_iteration=self._parent[1],
                elapsed=time.perf_counter() - self._started,
            )

    def observe(self, iteration: int, report: Sequence[Any], *, going: bool) -> None:
        """Report an iteration whose test has just run, if it is due or the last.

        `report` holds the variables, the written invariants, the comparisons' operands and, in
        a capped loop, the user's own condition.
        """
        condition = self.plan.condition
        assert condition is not None
        self.iteration = max(self.iteration, iteration)
        if not going:
            loop = self.plan.frame.loop
            if loop and loop.capped and report[-1]:
                self.reason = "max_iterations"
            if not (self._announced or self.run.is_odd_exit(self.plan, report)):
                return
            if not self._announced:
                self.run.odd_exits.add(self.plan)
        elif iteration < self.due or iteration <= self._sampled:
            return
        self.announce()
        self._sampled, self._sampled_at = iteration, time.perf_counter()
        count = len(condition.variables)
        operands = count + len(condition.written_invariants)
        state = [*(report[index] for index in condition.watched), *report[count:operands]]
        self._requested = self._emit(
            events.LOOP_ITERATION,
            "debug",
            iteration=iteration,
            elapsed=self._sampled_at - self._started,
            continues=going,
            comparisons=_comparisons(condition, report[operands:], iteration, is_last=not going),
            variables=_variables(condition, report),
            **self._digest(state if going else None),
        )
        self._spent += time.perf_counter() - self._sampled_at
        self.due = min(self._next_sample(iteration), self._requested or sys.maxsize)
        if iteration < self.run.budget:
            self.due = min(self.due, self.run.budget)

    def tick(self, now: float) -> bool:
        """Ask for a sample if one is due by the clock. Returns whether a heartbeat is."""
        age = now - self._started
        if not self._announced:
            if age > NOTICED_AFTER:
                self.announce()
        else:
            wait = age / 16 if self._can_afford(now) else events.HEARTBEAT
            if now - self._sampled_at > min(wait, events.HEARTBEAT / 2):
                self.due = 0
        return self._announced and now - self._heard_at > events.HEARTBEAT

    def beat(self, now: float, op: Node | None) -> None:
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
            waiting_on=op and {"op": op.text, "source": str(op.source)},
        )

    def close(self) -> None:
        with self.run.emitter.lock:
            del self.run.live[self]
            self.run.counts.update(self.counts)
            if self._announced:
                firings = dict.fromkeys(control.KINDS, 0)
                for node, count in self.counts.items():
                    firings[node.op.kind] += count
                self._emit(
                    events.FRAME_EXITED,
                    "info",
                    iterations=self.iteration,
                    reason=self.reason,
                    duration=time.perf_counter() - self._started,
                    firings=firings,
                )

    def _can_afford(self, now: float) -> bool:
        return self.run.detailed or self._spent < _SHARE_OF_TIME * (now - self._started)

    def _next_sample(self, iteration: int) -> int:
        if self._entry or not self._can_afford(self._sampled_at):
            # Iteration 1 is always seen: it proves a loop that changes nothing.
            return max(_FIRST_STRIDE if iteration and not self.run.detailed else 1, 4 * iteration)
        return iteration + 1 if iteration < DENSE else iteration + iteration // 3

    def _digest(self, state: list[Any] | None) -> dict[str, Any]:
        loop = self.plan.frame.loop
        if state is None or loop is None or loop.is_bounded:
            return {"digest": None}
        allowed = _FREE_DIGEST_BYTES + (self._sampled_at - self._started) * _DIGEST_BYTES_PER_SECOND
        spent = self._digested_bytes + digest_cost(state, allowed)
        if spent > allowed and self._requested is None:
            return {"digest": None}
        self._digested_bytes = spent
        # The same state may go another way under another number of BLAS threads, or back end.
        subject = [blas.current_share(), self.run.back_ends[_outermost(self.plan)], state]
        if self.plan.condition and self.plan.condition.depends_on_writes:
            subject.append(overlap_pattern(state))
        try:
            return _digest_fields(subject)
        except RecursionError:
            return {"digest": None}  # A container holds itself.

    def _emit(self, name: str, level: str, **fields: Any) -> int | None:
        self._heard_at = time.perf_counter()
        emit = self.run.emitter.emit
        return emit(name, level, frame=self.plan.name, instance=self._entry, **fields)


def _outermost(plan: FramePlan) -> str:
    return plan.name.partition("/")[0]


def _digest_fields(subject: Any) -> dict[str, Any]:
    try:
        return {"digest": digest(subject)}
    except Opaque:
        return {"digest": fingerprint(subject), "digest_partial": True}


def _variables(condition: Condition, values: Sequence[Any]) -> dict[str, Any]:
    pairs = zip(map(variable_name, condition.variables[:MAX_LISTED]), values, strict=False)
    return {name: summarize(value) for name, value in pairs if name and value is not syntax.UNBOUND}


def _comparisons(
    condition: Condition, operands: Sequence[Any], iteration: int, *, is_last: bool
) -> list[dict[str, Any]]:
    reports = []
    for node in condition.comparisons:
        assert isinstance(node.op, Call)
        sides = fill(node.op.args[-2:], operands)
        if node.op.kernel is syntax.NOTES["count"]:
            sides = iteration, length(sides[1])
        left, right = (
            summarize(None if x is syntax.UNBOUND else x, find_nan=is_last) for x in sides
        )
        operands = operands[len(node.inputs) :]
        reports.append(
            {
                "left": left.get("value", left),
                "op": comparison_symbol(node.op.kernel),
                "right": right.get("value", right),
                "dtype": max(left.get("dtype", ""), right.get("dtype", ""), key=_says_more),
            }
        )
    return reports


def _says_more(dtype: str) -> int:
    """As in NumPy's promotion, a Python number gives way to the other side's dtype."""
    return {"": 0, "bool": 1, "int": 2, "float": 3}.get(dtype, 4)
