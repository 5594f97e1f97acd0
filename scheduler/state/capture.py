"""Reads a `RunState` off a run that stands still, from its tokens and its paused loops."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from dataflow.analysis.frame_structure import Frame, is_loop_merge
from dataflow.graph.nodes import Node, Value
from dataflow.ops.control import Enter, Exit
from dataflow.passes.numbering import HOISTED
from dataflow.scheduler.loops.slices import LoopActivation, SlicedLoop
from dataflow.scheduler.plan import Plan
from dataflow.scheduler.state.keys import Keys, definition
from dataflow.scheduler.state.run_state import Gone, Iterations, RunState
from dataflow.scheduler.steps import MISSING, FramePlan, Step
from dataflow.scheduler.tokens.frame_state import DEAD, Firing, FrameState, Iteration

_Scopes = dict[Frame | None, tuple[int, RunState]]
"""The iteration in hand and those around it: the number and the state of each, by its frame."""


class Capture:
    """One walk over a run's frames. `ready` are the tasks that wait for a thread, or are awaited.

    What a resumed run has not yet taken from its checkpoint goes into the next one.
    """

    def __init__(
        self,
        plan: Plan,
        keys: Keys,
        ready: Iterable[Firing],
        loops: Mapping[FrameState, SlicedLoop],
    ) -> None:
        self._plan, self._keys, self._loops = plan, keys, loops
        self._ready: dict[Iteration, list[Firing]] = defaultdict(list)
        for firing in ready:
            self._ready[firing.iteration].append(firing)

    def take(self, root: Iteration, results: list[Any]) -> RunState:
        """`results` are the graph's, if they are there and only effects are left to run."""
        state, _ = self._iteration(root, [], {})
        for value, result in zip(self._plan.lowered.graph.results, results, strict=False):
            self._keep(value, result, {root.frame.plan.frame: (0, state)})
        return state

    def _iteration(
        self, iteration: Iteration, late: list[Step], outer: _Scopes
    ) -> tuple[RunState, set[Step]]:
        """Also returns the steps that are yet to fire. `late` ones wait for an outside token."""
        plan, state = iteration.frame.plan, (iteration.state or RunState()).copy()
        scopes = outer | {plan.frame: (iteration.number, state)}
        firings = [*self._ready[iteration], *iteration.waiting.values()]
        for firing in firings:
            for source, token in zip(firing.step.inputs, firing.inputs, strict=False):
                self._keep(source, token, scopes)
        pending = _pending(iteration, firings, late)
        unfired = {node for step in pending for node in step.nodes}
        self._mark_done(plan, (node for node in plan.frame.nodes if node not in unfired), state)
        if plan.condition and plan.condition.node not in unfired:
            state.decisions[self._keys.of(plan.condition.node)[0]] = not iteration.is_last
        for child, frame in iteration.children.items():
            state.done.discard(key := self._keys.of_loop(child))
            if not frame.is_dead and (iterations := self._frame(frame, pending, scopes)):
                state.loops[key] = iterations
        return state, pending

    def _frame(self, frame: FrameState, outside: set[Step], outer: _Scopes) -> Iterations:
        if frame in self._loops:
            return self._generated(self._loops[frame].top, outer)
        for step, token in frame.invariants.items():
            self._keep(step.inputs[0], token, outer)
        iterations: Iterations = {}
        senders = [step for step in frame.plan.enters if step in outside]
        invariants = [x for x in senders if isinstance(x.node.op, Enter) and x.node.op.invariant]
        for number, iteration in frame.live.items():
            late = [target for step in senders for target, _ in step.edges[0]]
            iterations[number], pending = self._iteration(iteration, late, outer)
            senders = invariants + [x for x in frame.plan.next_iterations if x in pending]
        iterations |= {n: x.copy() for n, x in frame.states.items() if n >= frame.next_number}
        for step, token in frame.held.items():
            number = frame.next_number
            scope = number, iterations.setdefault(number, RunState())
            for merge, _ in step.edges[0]:
                self._keep(Value(merge.node), token, outer | {frame.plan.frame: scope})
        return iterations

    def _generated(self, activation: LoopActivation, outer: _Scopes) -> Iterations:
        """Generated code keeps program order, so all is done up to the loop that it waits for."""
        plan, state = activation.plan, RunState()
        scopes = outer | {plan.frame: (activation.iteration, state)}
        registers = activation.code.loop(plan).saved[activation.at]
        for values, content in zip(registers, activation.saved, strict=True):
            for value in values:
                self._keep(self._plan.lowered.values[value], content, scopes)
        if child := activation.child:
            assert plan.condition is not None
            enter = child.plan.enters[0].node
            done = [*itertools.takewhile(lambda node: node is not enter, plan.frame.nodes)]
            self._mark_done(plan, done, state)
            state.decisions.update(self._keys.decisions_around(enter))
            if plan.condition.node in done:
                state.decisions[self._keys.of_loop(plan)] = True
            state.loops[self._keys.of_loop(child.plan)] = self._generated(child, scopes)
        return {activation.iteration: state}

    def _mark_done(self, plan: FramePlan, nodes: Iterable[Node], state: RunState) -> None:
        fired = {node for node in nodes if not is_loop_merge(node)}
        for node in fired:
            if not isinstance(node.op, Enter | Exit):
                state.done.update(self._own_keys(node))
        for child in plan.frame.children.values():
            if fired.issuperset(child.enters):
                state.done.add(self._keys.of_loop(self._plan.frames[child.name]))

    def _keep(self, value: Value, token: Any, scopes: _Scopes) -> None:
        node = definition(value)
        home = self._keys.homes.get(node)
        if token is MISSING or token is DEAD or type(token) is Gone or home not in scopes:
            return
        number, state = scopes[home]
        state.values.update(dict.fromkeys(self._own_keys(node), token))
        if not number and is_loop_merge(node):
            # What was hoisted out of a loop is guarded by its first test, which runs outside it.
            self._keep(next(v for v in node.inputs if isinstance(v.node.op, Enter)), token, scopes)

    def _own_keys(self, node: Node) -> list[str]:
        return [key for key in self._keys.of(node) if not key.startswith(HOISTED)]


def _pending(iteration: Iteration, firings: list[Firing], late: list[Step]) -> set[Step]:
    """The steps that have tokens or wait for some from outside, and all that come after those."""
    plan, children = iteration.frame.plan, iteration.children
    # A Merge that has fired waits on for its other tokens.
    fired = {firing.step for firing in firings if firing.step.role == "Merge" and not firing.inputs}
    fired.update(step for child in children.values() for step in child.exited)
    borders = {*plan.exits, *plan.next_iterations}
    found: set[Step] = set()
    steps = [*late, *(firing.step for firing in firings), *(x for c in children for x in c.exits)]
    for step in steps:
        if step not in found and step not in fired:
            found.add(step)
            if step.child:
                steps += step.child.exits
            elif step not in borders:
                steps += (target for edges in step.edges for target, _ in edges)
    return found
