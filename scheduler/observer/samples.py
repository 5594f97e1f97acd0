"""Turns what is seen of an observed loop into the events of a frame."""

import ast
import sys
from collections import deque
from collections.abc import Mapping
from time import perf_counter
from typing import Any

from dataflow import events
from dataflow.analysis.descriptions import MAX_LISTED
from dataflow.analysis.predicates import MEASURED_BY
from dataflow.frontend.conversion.activation import is_hidden
from dataflow.frontend.conversion.environment import ABSENT, is_code
from dataflow.frontend.conversion.exits import ExitTest
from dataflow.ops.source import shortened
from dataflow.scheduler.observer.bytecode import CodeLoop
from dataflow.scheduler.observer.counting import Variables, trip_count
from dataflow.scheduler.observer.readings import Unreadable, read, read_name
from dataflow.scheduler.observer.statements import (
    LoopStatement,
    ObservedExits,
    changed_places,
    roots,
    simple_statements,
    used_places,
)
from dataflow.scheduler.telemetry.measures import comparison, contents
from dataflow.scheduler.telemetry.object_state import StateHasher, global_generators
from dataflow.scheduler.telemetry.sampling import RunSampler, Sampler
from dataflow.scheduler.telemetry.summaries import compare, is_array, items_of
from dataflow.scheduler.tuning import Tuning

_SHARE_OF_TIME = 0.01
"""For samples, or twice that if someone reads them."""
_MAX_DIGEST_BYTES = 1 << 20
_WAIT_FOR_HEAD = 0.15
_QUICK_ITERATION = 0.002


class _Comparison:
    """One comparison that can end the loop, and when its operands mean what the code means."""

    def __init__(self, test: ExitTest, loop: LoopStatement, *, is_borrowed: bool) -> None:
        self._test, node = test, test.node
        self.places = set().union(*map(used_places, test.operands))
        simple = simple_statements(loop)
        before = self.places & changed_places([x for x in simple if x.lineno < node.lineno])
        after = self.places & changed_places([x for x in simple if x.lineno >= node.lineno])
        # After `x = new; if abs(x - old) < tol: break; old = x`, the loop's head shows no change.
        self.line = node.lineno if before and after and not is_borrowed else None
        """Where it must be read, if not between two iterations."""
        changes = sum(len(self.places & changed_places([x])) for x in simple)
        self.is_always_readable = changes <= 1 and self.line is None
        """At no point in an iteration are its operands half done."""

    def describe(self, shown: list[str]) -> dict[str, Any]:
        left, right = self._test.texts
        variables = [name for name in shown if name in self.places]
        symbol = MEASURED_BY.get(self._test.relation, self._test.relation)
        return {"left": left, "op": symbol, "right": right, "variables": variables}

    def read(self, variables: Variables | None) -> dict[str, Any]:
        try:
            values = [read(x, variables) if variables else None for x in self._test.operands]
        except Unreadable:
            values = [None for _ in self._test.operands]
        return comparison(self._test.relation, values)


class ObservedSampler(Sampler):
    """The events of one entry into an observed loop.

    Samples are taken on the loop's thread and queued. The clock emits them, with `flush`.
    """

    is_observed = True

    def __init__(
        self,
        run: RunSampler,
        name: str,
        parent: Sampler | None,
        started: float,
        loop: CodeLoop,
    ) -> None:
        super().__init__(run, name, run.next_entry(name), parent, parent.iteration if parent else 0)
        self.waits_for: dict[str, str] | None = None
        """The compiled call that its thread is held in, if any."""
        self.is_calibrated = False
        """Until then its counts may be far too low, and a sample would skew every trend."""
        self._started, self._parent_sampler = started, parent
        self._description: dict[str, Any] = {}
        self._is_final = False
        self._loop = loop
        self._assigned = [name for name in loop.assigned if not is_hidden(name)]
        self._changed = roots(self._assigned)
        self._comparisons: list[_Comparison] = []
        self._length: list[float | None] = []
        """For a `for` statement: its number of items, if that is known."""
        self._watched: set[str] = set()
        self._may_repeat = False
        self._at_lines: dict[_Comparison, dict[str, Any]] = {}
        self._has_waited = False
        self._queue: deque[dict[str, Any]] = deque()

    @property
    def description(self) -> dict[str, Any]:
        return self._description

    @property
    def wants_lines(self) -> bool:
        return any(x.line for x in self._comparisons)

    def describe(
        self, place: dict[str, Any], loop: LoopStatement | None, variables: Variables
    ) -> None:
        """`place` says where the loop is. Without its statement, only its variables are shown."""
        tests: list[dict[str, Any]] = []
        logic = None
        if loop is not None:
            exits = ObservedExits(loop, variables)
            logic, self._watched = exits.logic, exits.watched
            self._may_repeat = isinstance(loop, ast.While) and bool(exits.watched & exits.fed_back)
            self._changed |= roots(changed_places(loop.body))
            self._comparisons = [
                _Comparison(test, loop, is_borrowed=test.node in exits.borrowed)
                for test in exits.comparisons
            ]
            tests = [x.describe(self._assigned) for x in self._comparisons]
        if isinstance(loop, ast.For):
            self._length = [trip_count(loop, variables)]
            items = f"len({shortened(ast.unparse(loop.iter))})"
            tests.insert(0, {"left": "iteration", "op": "<", "right": items, "variables": []})
        self._description = place | {
            "kind": self._loop.kind,
            "bounded": self._loop.kind == "for",
            "children": [],
            "siblings": [],
            "references": [],
            "effects": ["the code that it calls"],
            "watched": sorted(self._watched & self._changed)[:MAX_LISTED],
            "accumulators": [],
            "tests": tests,
            "logic": logic,
        }

    def is_due(self, iteration: float) -> bool:
        return iteration >= self.due

    def wants_line(self, line: int) -> bool:
        return not self.due and any(x.line == line for x in self._comparisons)

    def read_line(self, line: int, variables: Variables) -> None:
        self._at_lines |= {x: x.read(variables) for x in self._comparisons if x.line == line}

    def sample_at_head(self, iteration: int, variables: Variables, *, is_exact: bool) -> None:
        started, self.iteration = perf_counter(), max(iteration, self.iteration)
        self.state.offer(lambda: self._state_to_copy(variables), started - self._started)
        if self.wants_lines and not (self._at_lines or self._has_waited):
            self._has_waited, self.due = True, 0
            return
        readings = [
            self._at_lines.get(x) or x.read(None if x.line else variables)
            for x in self._comparisons
        ]
        self._add(iteration, variables, readings, self._digest(variables), is_exact, started)

    def sample_from_afar(self, iteration: int, variables: Variables, *, is_exact: bool) -> None:
        """Make do with the middle of an iteration, if that shows as much or no head comes."""
        started = perf_counter()
        delay = -1.0 if self.due else started - self._sampled_at - self._interval(started)
        is_as_good = not self._may_repeat and all(x.is_always_readable for x in self._comparisons)
        self.state.is_elusive = delay > _WAIT_FOR_HEAD
        if self.state.is_elusive or (is_as_good and delay > 0 and not self.state.is_wanted):
            readings = [
                x.read(variables if x.is_always_readable else None) for x in self._comparisons
            ]
            self._add(iteration, variables, readings, None, is_exact, started)

    def stop(self, iteration: int, variables: Variables, is_exact: bool) -> None:
        self.state.settle({name: x for part in self._state(variables) for name, x in part.items()})
        self.iteration, self.is_estimated = max(iteration, self.iteration), not is_exact
        self._is_final = True

    def warn_if_unsaved(self) -> None:
        """No checkpoint can be taken while it runs. Inside a frame, a short wait does no harm.

        Until it has gone round once, it is no worse than any slow call, such as an import.
        """
        age, parent = perf_counter() - self._started, self._parent_sampler
        is_costly = parent is None or (not parent.is_observed and age > Tuning.checkpoint_interval)
        is_new = self.iteration and self.name not in self.run.unsaved
        if self.run.has_checkpoints and is_costly and is_new:
            self.run.unsaved.add(self.name)
            place = self.description
            message = (
                f"The loop {self.name} ({place['source']}) cannot be saved, as it is no frame: "
                f"{place['why']}. The run has no new checkpoint until the loop ends, and a resumed "
                "run starts it again."
            )
            self.run.emitter.emit(events.CHECKPOINT_WARNING, "warning", message=message)

    def flush(self) -> None:
        while self._queue:
            self._emit(events.LOOP_ITERATION, "debug", **self._queue.popleft())

    def catch_up(self, iteration: int) -> None:
        """Take the clock's estimate, for heartbeats and for the loop's end."""
        if not self._is_final and iteration > self.iteration:
            most = min([iteration, *filter(None, self._length)])
            self.iteration, self.is_estimated = int(most), True

    def close(self) -> None:
        self.flush()
        self.is_estimated |= not self._is_final
        super().close()

    def _waiting_on(self, ops: Mapping[Any, Any]) -> dict[str, str] | None:
        return self.waits_for

    def _can_afford(self, now: float) -> bool:
        return self._spent < _SHARE_OF_TIME * (1 + self.run.detailed) * (now - self._started)

    def _interval(self, now: float) -> float:
        """Reading a comparison may take long, so even the rarest samples must be paid for."""
        return super()._interval(now) if self._spent < (now - self._started) / 20 else float("inf")

    def _add(
        self,
        iteration: int,
        variables: Variables,
        readings: list[dict[str, Any]],
        state_digest: str | None,
        is_exact: bool,
        started: float,
    ) -> None:
        if iteration > self._sampled and (self.is_calibrated or self.state.is_elusive):
            self._sampled, self._sampled_at = iteration, started
            self.iteration, self.is_estimated = max(iteration, self.iteration), not is_exact
            made = [compare(iteration, "<", length) for length in self._length] + readings
            data = map(variables.get, self._watched)
            self._queue.append(
                {
                    "iteration": iteration,
                    "estimated": not is_exact,
                    "elapsed": started - self._started,
                    "continues": True,
                    "comparisons": made,
                    **contents(self.description["tests"], made, self._shown(variables), data),
                    "digest": state_digest,
                }
            )
            self._at_lines, self._has_waited = {}, False
            if not self.state.is_wanted:
                self.due = self.run.budget if iteration < self.run.budget else sys.maxsize
        self._spent += perf_counter() - started

    def _shown(self, variables: Variables) -> dict[str, Any]:
        """What the loop assigns, then the arrays and lists that it may change in place."""
        values = {name: read_name(name, variables) for name in self._assigned}
        for name in self._loop.mentioned:
            value = variables.get(name)
            if name in self._changed or is_array(value) or type(value) in (list, dict, set):
                values.setdefault(name, value)
        shown = [(name, x) for name, x in values.items() if x is not None and _is_data(x)]
        parts = [part for name, x in shown for part in items_of(name, x).items()]
        return dict((shown + parts)[:MAX_LISTED])

    def _state(self, variables: Variables) -> tuple[dict[str, Any], dict[str, Any]]:
        """The variables that the loop changes for all to see, and the others that it uses."""
        found = ((name, variables.get(name, ABSENT)) for name in self._loop.mentioned)
        data = {name: x for name, x in found if _is_data(x)}
        changed = {name: data.pop(name) for name in list(data) if name in self._changed}
        return changed, data

    def _state_to_copy(self, variables: Variables) -> tuple[dict[str, Any], dict[str, Any]]:
        """Copying an object slows its attributes for good, and a quick loop can be asked later."""
        changed, others = self._state(variables)
        can_wait = not self.state.is_wanted and self.pace(perf_counter()) < _QUICK_ITERATION
        return changed, {} if can_wait else others

    def _digest(self, variables: Variables) -> str | None:
        """Of the state that its ending depends on, if all of that can be seen."""
        if not self._may_repeat:
            return None
        values = [variables.get(name) for name in sorted(self._watched)]
        hasher = StateHasher(_MAX_DIGEST_BYTES)
        state, code = [x for x in values if not is_code(x)], [*filter(is_code, values)]
        found = hasher.digest(state, [*code, *global_generators()])
        self._may_repeat = hasher.cost <= _MAX_DIGEST_BYTES
        return found


def _is_data(value: Any) -> bool:
    return value is not ABSENT and not is_code(value)
