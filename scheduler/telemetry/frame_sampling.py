"""Decides which iterations of a frame are reported, and turns them into events."""

import itertools
import math
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dataflow import events
from dataflow.analysis.descriptions import MAX_LISTED, variable_name
from dataflow.analysis.frame_structure import is_invariant
from dataflow.analysis.loop_exits import Condition
from dataflow.analysis.predicates import relation_of
from dataflow.events import Event
from dataflow.frontend.conversion.environment import ABSENT, stored_attribute
from dataflow.graph.nodes import Node
from dataflow.ops.base import fill
from dataflow.ops.library import syntax
from dataflow.scheduler.steps import FramePlan
from dataflow.scheduler.telemetry.boundary_state import LoopValues
from dataflow.scheduler.telemetry.iterators import is_endless
from dataflow.scheduler.telemetry.measures import comparison, contents
from dataflow.scheduler.telemetry.object_state import StateHasher, attributes, global_generators
from dataflow.scheduler.telemetry.proof_subjects import ProofSubject
from dataflow.scheduler.telemetry.sampling import (
    DENSE,
    NOTICED_AFTER,
    RunSampler,
    Sampler,
    outermost,
)
from dataflow.scheduler.telemetry.summaries import has_summary, is_array, items_of, length
from dataflow.scheduler.threads import blas
from dataflow.values.arrays import is_sparse
from dataflow.values.digest import Opaque, digest, digest_cost, sharing_pattern
from dataflow.values.handlers import handler_of
from dataflow.values.instance_types import STATEFUL
from dataflow.values.training_types import parameters_of

_FIRST_STRIDE = 16
_SHOWN_PARAMETERS = 4
_COUNTED = type(iter(range(0))), type(iter(np.empty(0)))

# Digests may read this much at once, and then at a rate that keeps them near 2% of the time.
_FREE_DIGEST_BYTES = 1 << 20
_DIGEST_BYTES_PER_SECOND = 20e6


class LoopSampler(Sampler):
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
        super().__init__(run, plan.name, entry, parent, parent_iteration)
        self.plan = plan
        self.counts = counts
        self.invariants: LoopValues | None = None
        """Those that the loop may change in place."""
        self._iterator: Any = None
        """That of a `for` loop."""
        self._entered: list[Any] | None = None
        """All invariants, at the positions of their Enters."""
        self._requested: int | None = None
        self._digested_bytes = self._refused_bytes = 0.0

    def note_invariants(self, entered: Sequence[Any]) -> None:
        """`entered` has a value for each of the frame's Enters."""
        self.invariants = {name: entered[i] for i, name in self.plan.changeable_invariants.items()}
        enters = zip(self.plan.frame.enters, entered, strict=True)
        self._entered = [value if is_invariant(enter) else None for enter, value in enters]
        hidden = self.plan.hidden_state
        if hidden.cursor is not None:
            self._iterator = entered[hidden.cursor][0]

    def observe(
        self, iteration: int, report: Sequence[Any], *, going: bool, is_torn: bool = False
    ) -> None:
        """Report an iteration whose test has just run, if it is due or the last.

        `report` holds the variables, the written invariants, the comparisons' operands and, in
        a capped loop, the user's own condition. If it `is_torn`, the loop may have written into
        them since.
        """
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
        if self.run.context.settings:  # A tensor must be read on the stream that computes it.
            self.run.context.with_settings(False, self._sample, iteration, report, going, is_torn)
        else:
            self._sample(iteration, report, going, is_torn)

    def _sample(self, iteration: int, report: Sequence[Any], going: bool, is_torn: bool) -> None:
        condition = self.plan.condition
        assert condition is not None
        self.announce()
        self._sampled, self._sampled_at = iteration, time.perf_counter()
        count = len(condition.variables)
        operands = count + len(condition.written_invariants)
        state = [*(report[index] for index in condition.watched), *report[count:operands]]
        comparisons = _comparisons(
            condition, report[operands:], iteration, self._iterator, is_last=not going
        )
        is_early = not self.run.detailed and self._sampled_at - self._started < NOTICED_AFTER
        # Summaries of arrays would take longer than many such loops, and decide nothing yet.
        is_bare = is_early and self._only_counts and self.run.deadline == math.inf
        shown = {} if is_bare else _variables(condition, report, self.invariants or {})
        data = self._data(state, self._entered or ())
        self._requested = self._emit(
            events.LOOP_ITERATION,
            "debug",
            iteration=iteration,
            elapsed=self._sampled_at - self._started,
            continues=going,
            comparisons=comparisons,
            **contents(self.description["tests"], comparisons, shown, data),
            **self._digest(state if going else None, comparisons, None if is_torn else report),
        )
        if going:
            self._keep_state(condition, report, is_torn)
        self._spent += time.perf_counter() - self._sampled_at
        self.due = min(self._next_sample(iteration), self._requested or sys.maxsize)
        if iteration < self.run.budget:
            self.due = min(self.due, self.run.budget)
        if self.state.is_wanted:
            self.due = 0

    def close(self) -> None:
        with self.run.emitter.lock:
            self.run.counts.update(self.counts)
            self.invariants, self._entered, self._iterator = None, None, None
            super().close()

    @property
    def description(self) -> dict[str, Any]:
        return self.plan.description

    def _firings(self) -> dict[str, int]:
        firings = super()._firings()
        for node, count in self.counts.items():
            firings[node.op.kind] += count
        return firings

    def _waiting_on(self, ops: Mapping[FramePlan, Node]) -> dict[str, str] | None:
        op = ops.get(self.plan)
        return {"op": op.text, "source": str(op.source)} if op else None

    def _keep_state(self, condition: Condition, report: Sequence[Any], is_torn: bool) -> None:
        def variables() -> tuple[LoopValues, LoopValues]:
            return dict(_named(condition.variables, report)), self.invariants or {}

        if is_torn:
            self.state.is_elusive = True
        else:
            self.state.offer(variables, self._sampled_at - self._started)

    @property
    def _only_counts(self) -> bool:
        """Whether it is sure to end, when its count says so and no sooner."""
        loop, condition = self.plan.frame.loop, self.plan.condition
        assert condition is not None
        is_counted = loop is not None and loop.kind == "for" and len(condition.comparisons) == 1
        return is_counted and type(self._iterator) in _COUNTED and not condition.effects

    def _next_sample(self, iteration: int) -> int:
        is_dear = not self._can_afford(self._sampled_at)
        if is_dear and self._only_counts:
            return sys.maxsize  # The clock asks for the next.
        if self._entry or is_dear:
            # Iteration 1 is always seen: it proves a loop that changes nothing.
            return max(_FIRST_STRIDE if iteration and not self.run.detailed else 1, 4 * iteration)
        return iteration + 1 if iteration < DENSE else iteration + iteration // 3

    def _data(self, state: list[Any], invariants: Iterable[Any]) -> Iterator[Any]:
        """These values, and the globals that the loop uses."""
        yield from (*state, *invariants, *self.plan.hidden_state.literals)
        for holder, name in self.plan.hidden_state.attributes:
            if (value := stored_attribute(holder, name)) is not ABSENT:
                yield value

    def _digest(
        self, state: list[Any] | None, comparisons: list[Event], report: Sequence[Any] | None
    ) -> dict[str, Any]:
        loop, condition = self.plan.frame.loop, self.plan.condition
        if state is None or loop is None or condition is None:
            return {"digest": None}
        if loop.kind == "for" and type(comparisons[0]["right"]) is not int:
            return self._partial_digest([*state, self._iterator])  # Its items may never run out.
        if loop.is_bounded:
            return {"digest": None}
        if condition.effects:
            return self._partial_digest(state)
        if report is None or self._entered is None:
            return {"digest": None}
        subject = self.plan.proof_subjects.at(report, self._entered, self.run.context)
        return self._proof_digest(subject) | subject.fields

    def _proof_digest(self, subject: ProofSubject) -> dict[str, Any]:
        state = subject.values
        if not subject.is_provable:
            return self._partial_digest(state)
        cost = digest_cost(state, allowance := self._digest_allowance())
        if cost > allowance:
            return {"digest": None}
        # The same state may go another way under another number of BLAS threads, or back end.
        setting = [blas.current_share(), self.run.back_ends[outermost(self.plan)]]
        sharing = sharing_pattern(state) if self.plan.writes else []
        try:
            fields = {"digest": digest([state, repr([setting, subject.outlines, sharing])])}
        except Opaque:
            return self._partial_digest(state)
        except RecursionError:
            return {"digest": None}  # A container holds itself.
        self._digested_bytes += cost
        return fields

    def _partial_digest(self, state: list[Any]) -> dict[str, Any]:
        """A digest for suspicions: of the state, and of all else that the loop may be changing."""
        allowance, hidden = self._digest_allowance(), self.plan.hidden_state
        is_early = not self.run.detailed and self._sampled_at - self._started < NOTICED_AFTER
        if is_early or self._entered is None or allowance < self._refused_bytes:
            return {"digest": None}
        hasher = StateHasher(allowance)
        unwritten = (self._entered[index] for index in hidden.unwritten)
        found = hasher.digest(
            self._data(state, (x for x in unwritten if not (is_array(x) or is_sparse(x)))),
            [*hidden.code, *global_generators()] if hidden.code else (),
        )
        self._digested_bytes += min(hasher.cost, allowance)
        # A state that was too large is tried again only with twice the allowance.
        self._refused_bytes = 2 * allowance if hasher.cost > allowance else 0
        return {"digest": found, "digest_partial": True} if found else {"digest": None}

    def _digest_allowance(self) -> float:
        """How many bytes a digest may read now. One that the analyzer has asked for gets more."""
        earned = _FREE_DIGEST_BYTES + (self._sampled_at - self._started) * _DIGEST_BYTES_PER_SECOND
        return earned - self._digested_bytes if self._requested is None else earned


def open_frame(
    run: RunSampler, plan: FramePlan, parent: LoopSampler | None, at: int, counts: dict[Node, int]
) -> LoopSampler:
    """The sampler of a new entry. `at` is the parent's iteration."""
    with run.emitter.lock:
        entry = run.next_entry(plan)
        sampler = LoopSampler(run, plan, entry, parent, at, counts)
        run.admit(sampler, plan, entry)
    return sampler


def _named(variables: list[Node], values: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    pairs = zip(map(variable_name, variables), values, strict=False)
    return ((name, value) for name, value in pairs if name and value is not syntax.UNBOUND)


def _variables(
    condition: Condition, values: Sequence[Any], invariants: LoopValues
) -> dict[str, Any]:
    """The loop's variables, then the data that it may change in place, as in `self.x`."""
    shown = dict(_named(condition.variables[:MAX_LISTED], values))
    others = dict(invariants)
    for name, holder in (invariants | shown).items():
        others |= {f"{name}.{key}": x for key, x in _shown_attributes(holder).items()}
        others |= items_of(name, holder)
    shown |= {name: x for name, x in others.items() if name not in shown and has_summary(x)}
    return dict(itertools.islice(shown.items(), MAX_LISTED))


def _shown_attributes(holder: Any) -> dict[str, Any]:
    """Of PyTorch's modules and optimizers, which are mostly tables of hooks, only some weights."""
    if handler_of(type(holder)).tag == STATEFUL:
        return dict(itertools.islice(parameters_of(holder), _SHOWN_PARAMETERS))
    return attributes(holder)


def _comparisons(
    condition: Condition, operands: Sequence[Any], iteration: int, iterator: Any, *, is_last: bool
) -> list[dict[str, Any]]:
    reports = []
    for node in condition.comparisons:
        relation, templates = relation_of(node)
        sides = [None if x is syntax.UNBOUND else x for x in fill(tuple(templates), operands)]
        if node.calls(syntax.NOTES["count"]):
            sides = [iteration, math.inf if is_endless(iterator) else length(sides[1])]
        operands = operands[len(node.inputs) :]
        reports.append(comparison(relation, sides, find_nan=is_last))
    return reports
