"""Resumes a run from a `RunState`, by replaying it.

Every token of a resumed iteration flows as usual, so all counts hold whatever the plan is. But a
node that was done gives its saved result in place of running, and a loop that was running starts
at its iteration.
"""

import functools
from collections import Counter
from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any

from dataflow.analysis.descriptions import value_text
from dataflow.errors import CheckpointError
from dataflow.graph.nodes import Node, Value
from dataflow.ops.base import Call
from dataflow.ops.control import Enter, LoopCond
from dataflow.ops.library import intrinsics
from dataflow.passes.numbering import HOISTED
from dataflow.scheduler.plan import Plan
from dataflow.scheduler.state.keys import Keys, definition
from dataflow.scheduler.state.run_state import Gone, Iterations, RunState
from dataflow.scheduler.steps import MISSING, FramePlan, Step
from dataflow.scheduler.tokens.frame_state import DEAD, Firing, FrameState, Iteration
from dataflow.scheduler.tokens.propagator import Driver, FrameHooks, Propagator


class ReplayingPropagator(Propagator):
    """The token machine of a run with checkpoints. It also notes which way each branch goes.

    `on_entry` is told of each value that enters an outermost loop.
    """

    def __init__(
        self,
        plan: Plan,
        driver: Driver,
        hooks: FrameHooks,
        on_entry: Callable[[FramePlan, Step, Any], None],
    ) -> None:
        super().__init__(plan, driver, hooks)
        self.keys = Keys(plan)
        self.ready = self._run_or_skip
        self.rules |= dict.fromkeys(["Call", "Chain", "Await", "LoopCond"], self._skip)
        self._on_entry = on_entry
        self._skipped_enters: Counter[tuple[Iteration, FramePlan]] = Counter()
        self.awaited: set[str] = set()
        """After an edit: the loops that wait at their entry until they are given their state."""
        self.parked: list[FrameState] = []
        """Those of them that have got there."""

    def unpark(self, loops: dict[str, Iterations]) -> None:
        """Let the parked loops go on from these states."""
        parked, self.parked = self.parked, []
        self.awaited -= loops.keys()
        for frame in parked:
            held, frame.held = frame.held, {}
            self.hooks.created(frame)
            _fast_forward(frame, loops[self.keys.of_loop(frame.plan)])
            for step, value in held.items():
                self.carry(frame, frame.first, step, value)
            self.settle(frame)
        self.run_due()

    # Loops.

    def create(self, plan: FramePlan, parent: Iteration) -> FrameState:
        frame, key = super().create(plan, parent), self.keys.of_loop(plan)
        if key in self.awaited:
            frame.limit = 0
        elif parent.state and key in parent.state.loops:
            _fast_forward(frame, parent.state.loops.pop(key))
        return frame

    def open(self, frame: FrameState) -> Iteration:
        iteration = super().open(frame)
        iteration.state = frame.states.pop(iteration.number, None)
        return iteration

    def enter(self, firing: Firing) -> None:
        step, parent, value = firing.step, firing.iteration, firing.inputs[0]
        assert step.child is not None and isinstance(step.node.op, Enter)
        if parent.state and self.keys.of_loop(step.child) in parent.state.done:
            return self._skip_loop(firing, step.child, parent.state)
        if type(value) is Gone and step.node.op.invariant and not firing.is_dead:
            raise _not_kept(value)
        if parent.frame is self.root and not (firing.is_dead or type(value) is Gone):
            self._on_entry(step.child, step, value)
        return super().enter(firing)

    def _skip_loop(self, enter: Firing, plan: FramePlan, state: RunState) -> None:
        """A loop that was over gives its results once all its Enters have come."""
        entry = enter.iteration, plan
        self._skipped_enters[entry] += 1
        if self._skipped_enters[entry] == len(plan.enters):
            del self._skipped_enters[entry]
            for step in plan.exits:
                decisions = map(state.decisions.get, self.keys.of(step.node))
                is_dead = enter.is_dead or False in decisions
                value = DEAD if is_dead else self._take(step.node, state, Gone(step.node))
                self.send(step.edges[0], value, enter.iteration)

    def carry(self, frame: FrameState, number: int, step: Step, value: Any) -> None:
        state = frame.live[number].state if number in frame.live else frame.states.get(number)
        for merge, _ in step.edges[0] if state or type(value) is Gone else ():
            if merge.role == "Merge" and (keys := self.keys.of(merge.node)):
                if state and number and step.role == "Enter" and keys[0] not in state.optional:
                    value = Gone(merge.node)  # What enters is the value of the first iteration.
                value = self._take(merge.node, state, value)
        if type(value) is Gone and not (state and state.has_begun):
            raise _not_kept(value)
        super().carry(frame, number, step, value)

    def drain(self, frame: FrameState) -> None:
        if self.keys.of_loop(frame.plan) in self.awaited:
            self.parked.append(frame)
        else:
            super().drain(frame)

    def send_out(self, frame: FrameState, step: Step, value: Any) -> None:
        assert frame.parent is not None
        super().send_out(frame, step, self._take(step.node, frame.parent.state, value))

    def finish(self, frame: FrameState) -> None:
        if frame.parent is not None:
            self.awaited.discard(self.keys.of_loop(frame.plan))
            # Only a hand-wired loop can end with some of its Exits dead.
            for step in () if frame.is_dead else set(frame.plan.exits) - frame.exited:
                _state_of(frame.parent).decisions |= dict.fromkeys(self.keys.of(step.node), False)
        super().finish(frame)

    def probe(self, firing: Firing) -> None:
        """An iteration that had begun is not sampled, as some of its values are gone or changed."""
        if firing.iteration.number in firing.iteration.frame.begun:
            self.send(firing.step.edges[0], firing.inputs[-1], firing.iteration)
        else:
            super().probe(firing)

    # Branches.

    def switch(self, firing: Firing) -> None:
        decider = definition(firing.step.inputs[1])
        if isinstance(decider.op, LoopCond) or not (keys := self.keys.of(decider)):
            return super().switch(firing)
        decisions = _state_of(firing.iteration).decisions
        predicate = firing.inputs[1] = decisions.get(keys[0], firing.inputs[1])
        if type(predicate) is Gone:  # The branch was over, so neither side has anything to do.
            firing.inputs[0] = predicate
        super().switch(firing)
        if type(predicate) is not Gone and not keys[0].startswith(HOISTED):
            decisions[keys[0]] = bool(predicate)
        return None

    def merge(self, firing: Firing) -> None:
        node, state = firing.step.node, firing.iteration.state
        if state and self._is_done(node, state.done):
            firing.inputs[0] = self._take(node, state, Gone(node))
        super().merge(firing)

    def result(self, firing: Firing) -> None:
        if gone := _gone(firing.inputs):
            raise _not_kept(gone[0])
        super().result(firing)

    # Tasks.

    def _run_or_skip(self, firing: Firing) -> None:
        step, state = firing.step, firing.iteration.state
        if state and (state.done or state.values):
            value = self._evaluate(step, state, False, *firing.inputs)
            if value is not MISSING:
                for node in step.nodes:
                    self._take(node, state, None)
                firing.inputs = [value]
                self.due.append(firing)
                return
            if _gone(firing.inputs) or any(self._is_done(x, state.done) for x in step.nodes):
                partly = functools.partial(self._evaluate, step, state, True)
                firing.step = replace(step, function=partly)
        self.driver.ready(firing)

    def _skip(self, firing: Firing) -> None:
        (value,) = firing.inputs
        if firing.step.role == "LoopCond":
            firing.iteration.is_last = not value
        self.send(firing.step.edges[0], value, firing.iteration)

    def _evaluate(self, step: Step, state: RunState, may_call: bool, *inputs: Any) -> Any:
        """A task's result, node by node. `MISSING` if that takes a call, and it may make none."""
        values = dict(zip(step.inputs, inputs, strict=True))
        for node in step.nodes:
            keys, operands = self.keys.of(node), [values[value] for value in node.inputs]
            known = state.decisions if isinstance(node.op, LoopCond) else state.values
            saved = next((known[key] for key in keys if key in known), Gone(node))
            pick = next((state.redo[key] for key in keys if key in state.redo), None)
            gone = _gone(operands)
            if (type(saved) is not Gone or self._is_done(node, state.done)) and (gone or not pick):
                result = saved
            elif gone:
                result = self._do_without(node, gone[0], state)
            elif may_call:
                assert isinstance(node.op, Call)
                result = node.op.on_inputs()(*operands)
                result = pick(result, saved) if pick else result
            else:
                return MISSING
            values[Value(node)] = result
        return result

    def _do_without(self, node: Node, gone: Gone, state: RunState) -> Any:
        """The result of a node that is not done, although one of its inputs is gone."""
        keys = self.keys.of(node)
        if node.calls(intrinsics.TRUTH) and keys and keys[0].startswith(HOISTED):
            return True  # The guard of a running loop, which has passed its first test.
        if self.keys.is_required(node) and state.optional.isdisjoint(keys):
            raise _not_kept(gone)
        return gone

    def _is_done(self, node: Node, done: Container[str]) -> bool:
        """What was hoisted out of a loop is done with when that loop is."""
        keys = self.keys.of(node)
        return bool(keys) and all(key.removeprefix(HOISTED) in done for key in keys)

    def _take(self, node: Node, state: RunState | None, default: Any) -> Any:
        """A saved result. From here on, only tokens keep it alive."""
        for key in self.keys.of(node) if state else ():
            default = state.values.pop(key, default) if state else default
        return default


def _fast_forward(frame: FrameState, iterations: Iterations) -> None:
    """The iterations that had begun run on tokens, even if the rest is generated code."""
    frame.states = iterations
    frame.first = frame.next_number = min(iterations)
    frame.begun = begun = {number for number, state in iterations.items() if state.has_begun}
    frame.limit = max(frame.limit, frame.first, *(number + 1 for number in begun))
    frame.paced = frame.first, 0.0


def _state_of(iteration: Iteration) -> RunState:
    iteration.state = iteration.state or RunState()
    return iteration.state


def _gone(values: list[Any]) -> list[Gone]:
    return [value for value in values if type(value) is Gone]


def _not_kept(gone: Gone) -> CheckpointError:
    return CheckpointError(
        f"The run cannot go on from its checkpoint, which lacks {value_text(gone.node, 1)} "
        f"({gone.node.source}): it was taken in the middle of an iteration, when the old code had "
        "no more use for that. Resume with the old code until a later checkpoint, or empty the "
        "folder to start anew.",
        "mismatch",
    )
