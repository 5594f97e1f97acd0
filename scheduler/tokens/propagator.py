"""Moves tagged tokens through a graph of primitives and decides what is ready.

It knows no threads and runs no kernel. A step fires when it has a token on every input for one
(frame, iteration). The primitives fire here and now; kernels are handed to the driver, which
reports back with `complete`.

- An op with a dead input skips its kernel and passes deadness on.
- A Merge fires on its first live input, or dead when all are dead.
- A dead NextIteration passes on nothing.
- A live Exit reaches the parent at once; a dead one only when the frame ends without a live one.
- An invariant reaches every iteration, existing and future.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from dataflow.errors import GraphError
from dataflow.ops.control import Enter
from dataflow.scheduler.diagnostics import annotate, stall_error
from dataflow.scheduler.plan import Plan
from dataflow.scheduler.steps import CONTROL, FramePlan, Step
from dataflow.scheduler.tokens.frame_state import DEAD, Firing, FrameState, Iteration

_ABSORB_DEADNESS = ("NextIteration", "Exit")


class Driver(Protocol):
    """What runs the work that the propagator finds ready."""

    def ready(self, firing: Firing) -> None:
        """Run this firing's kernel, then call `complete`."""

    def drained(self, frame: FrameState, state: list[Any]) -> object:
        """Take over a frame that reached its limit, then call `resume` or `leave`."""


class FrameHooks(Protocol):
    """What the propagator tells of each frame's life."""

    def created(self, frame: FrameState) -> None: ...

    def started(self, frame: FrameState) -> None: ...

    def probed(
        self, frame: FrameState, iteration: int, report: list[Any], going: bool, is_ahead: bool
    ) -> None:
        """`is_ahead` says that the iteration's step may have begun."""

    def finished(self, frame: FrameState) -> None: ...


class Propagator:
    """The token machine of one run.

    Not thread-safe: its driver makes one call at a time.
    """

    def __init__(self, plan: Plan, driver: Driver, hooks: FrameHooks) -> None:
        self.plan = plan
        self.driver = driver
        self.ready = driver.ready
        self.hooks = hooks
        self._ranks = itertools.count(0, plan.size)
        self.due: list[Firing] = []
        self._deciding: Iteration | None = None
        """The iteration whose LoopCond is being completed. No task of its step has run yet."""
        self.rules: dict[str, Callable[[Firing], None]] = {
            "Enter": self.enter,
            "Merge": self.merge,
            "Switch": self.switch,
            "NextIteration": self._next_iteration,
            "Exit": self._exit,
            "Token": self._token,
            "Probe": self.probe,
            "Result": self.result,
        }
        self.root = FrameState(plan.root, None)
        self.results: list[Any] = []
        self.is_done = False
        self.is_admitting = True
        """While it is not, loops start no more iterations, but for maps."""
        self.holds_outermost = False
        """The same, for the outermost loops alone."""
        self.held_back: dict[FrameState, None] = {}

    def start(self, arguments: Sequence[Any]) -> None:
        iteration = self.open(self.root)
        for step in self.plan.initial:
            iteration.outstanding += 1
            (self.ready if step.is_task else self.due.append)(Firing(step, iteration))
        for step, value in zip(self.plan.parameters, arguments, strict=True):
            self.send(step.edges[0], value, iteration)
        self.run_due()

    def complete(self, firing: Firing, value: Any) -> None:
        step, iteration = firing.step, firing.iteration
        if step.role == "LoopCond":
            iteration.frame.counts[step.node] += 1
            iteration.is_last, self._deciding = not value, iteration
        self.send(step.edges[0], value, iteration)
        iteration.outstanding -= 1
        if not iteration.outstanding:
            self.settle(iteration.frame)
        if self.due:
            self.run_due()
        self._deciding = None

    def resume(self, frame: FrameState, number: int, state: list[Any]) -> None:
        """Go on with a drained frame from this iteration, given its variables and invariants."""
        plan, count = frame.plan, len(frame.plan.next_iterations)
        frame.next_number = number
        frame.held = dict(zip(plan.next_iterations, state, strict=False))
        frame.invariants = dict(zip(plan.enters[count:], state[count:], strict=True))
        self._admit(frame)
        self.run_due()

    def leave(self, frame: FrameState, variables: Sequence[Any]) -> None:
        """End a drained frame, given its last variables."""
        for step, value in zip(frame.plan.exits, variables, strict=True):
            self.send_out(frame, step, value)
        self.finish(frame)
        self.run_due()

    def admit_again(self) -> None:
        frames, self.held_back, self.is_admitting = self.held_back, {}, True
        for frame in frames:
            self._admit(frame)
        self.run_due()

    def send(self, edges: list[tuple[Step, int]], value: Any, iteration: Iteration) -> None:
        waiting = iteration.waiting
        for step, slot in edges:
            if step.arity == 1:
                if value is DEAD and step.role in _ABSORB_DEADNESS:
                    continue
                firing = Firing(step, iteration)
            elif step in waiting:
                firing = waiting[step]
                firing.missing -= 1
                if not firing.missing:
                    del waiting[step]
            else:
                firing = waiting[step] = Firing(step, iteration)
            if step.role == "Merge":
                self._offer(firing, value)
                continue
            if value is DEAD:
                firing.is_dead = True
            if slot != CONTROL:
                firing.inputs[slot] = value
            if not firing.missing:
                iteration.outstanding += 1
                if step.is_task and not firing.is_dead:
                    self.ready(firing)
                else:
                    self.due.append(firing)

    def _offer(self, gathered: Firing, value: Any) -> None:
        """Give a Merge one of its tokens. Its `inputs` are emptied once it has fired."""
        is_last = not gathered.missing
        if gathered.inputs and (value is not DEAD or is_last):
            firing = gathered if is_last else Firing(gathered.step, gathered.iteration)
            gathered.inputs = []
            firing.inputs, firing.is_dead = [value], value is DEAD
            firing.iteration.outstanding += 1
            self.due.append(firing)

    def run_due(self) -> None:
        # Invariant: a firing stays outstanding until its successors have been counted.
        # A passing zero would retire its iteration with tokens undelivered.
        due, rules = self.due, self.rules
        while due:
            firing = due.pop()
            role = firing.step.role
            if firing.is_dead and role != "Enter":
                self._pass_on_deadness(firing)
            else:
                rules[role](firing)
            iteration = firing.iteration
            iteration.outstanding -= 1
            if not iteration.outstanding:
                self.settle(iteration.frame)

    def _pass_on_deadness(self, firing: Firing) -> None:
        step = firing.step
        if step.role == "Result":
            dead = next(v for v, x in zip(step.inputs, firing.inputs, strict=True) if x is DEAD)
            raise GraphError(
                f"The result {dead.node} is dead: it is on the untaken side of a switch. "
                "Merge it with a value from the other side."
            )
        if step.role not in _ABSORB_DEADNESS:
            for edges in step.edges:
                self.send(edges, DEAD, firing.iteration)

    def _token(self, firing: Firing) -> None:
        self.send(firing.step.edges[0], None, firing.iteration)

    def result(self, firing: Firing) -> None:
        self.results = firing.inputs

    def probe(self, firing: Firing) -> None:
        iteration, going = firing.iteration, firing.inputs.pop()
        holds_step = bool(firing.step.edges[0])
        is_ahead = not (holds_step or iteration is self._deciding)
        self.hooks.probed(iteration.frame, iteration.number, firing.inputs, going, is_ahead)
        self.send(firing.step.edges[0], going, iteration)

    def merge(self, firing: Firing) -> None:
        step, iteration = firing.step, firing.iteration
        iteration.frame.counts[step.node] += 1
        self.send(step.edges[0], firing.inputs[0], iteration)

    def switch(self, firing: Firing) -> None:
        step, iteration = firing.step, firing.iteration
        value, predicate = firing.inputs
        try:
            side = 1 if predicate else 0
        except Exception as error:
            annotate(error, step.node, iteration)
            raise
        iteration.frame.counts[step.node] += 1
        self.send(step.edges[1 - side], DEAD, iteration)
        self.send(step.edges[side], value, iteration)

    def enter(self, firing: Firing) -> None:
        step, parent = firing.step, firing.iteration
        assert step.child is not None and isinstance(step.node.op, Enter)
        frame = parent.children.get(step.child)
        if frame is None:
            frame = self.create(step.child, parent)
            if frame.next_number < frame.limit:
                self.open(frame)
        value = DEAD if firing.is_dead else firing.inputs[0]
        if firing.is_dead:
            frame.is_dead = True
        else:
            frame.counts[step.node] += 1
        if step.node.op.invariant:
            frame.invariants[step] = value
            for iteration in frame.live.values():
                self.send(step.edges[0], value, iteration)
        else:
            self.carry(frame, frame.first, step, value)
        frame.enters_missing -= 1
        if not frame.enters_missing:
            if not frame.is_dead:
                self.hooks.started(frame)
            self.settle(frame)

    def create(self, plan: FramePlan, parent: Iteration) -> FrameState:
        frame = parent.children[plan] = FrameState(plan, parent)
        parent.outstanding += 1
        self.hooks.created(frame)
        return frame

    def _next_iteration(self, firing: Firing) -> None:
        frame = firing.iteration.frame
        frame.counts[firing.step.node] += 1
        self.carry(frame, firing.iteration.number + 1, firing.step, firing.inputs[0])

    def _exit(self, firing: Firing) -> None:
        frame, step = firing.iteration.frame, firing.step
        if step in frame.exited:
            raise GraphError(
                f"{step.node} got a live value in two iterations of {frame.plan.frame}. Its input "
                f"{step.inputs[0].node.name} must come from the false side of a switch."
            )
        self.send_out(frame, step, firing.inputs[0])

    def send_out(self, frame: FrameState, step: Step, value: Any) -> None:
        assert frame.parent is not None
        frame.exited.add(step)
        frame.counts[step.node] += 1
        self.send(step.edges[0], value, frame.parent)

    def carry(self, frame: FrameState, number: int, step: Step, value: Any) -> None:
        if number < frame.next_number:
            self.send(step.edges[0], value, frame.live[number])
        else:
            frame.held[step] = value
            self._admit(frame)

    def _admit(self, frame: FrameState) -> None:
        if frame.held and len(frame.live) < frame.window and frame.next_number < frame.limit:
            is_held = not self.is_admitting or (self.holds_outermost and frame.is_outermost)
            if is_held and not frame.plan.is_map:
                self.held_back[frame] = None
                return
            held, frame.held = frame.held, {}
            iteration = self.open(frame)
            for step, value in (frame.invariants | held).items():
                self.send(step.edges[0], value, iteration)

    def open(self, frame: FrameState) -> Iteration:
        iteration = Iteration(frame, frame.next_number, next(self._ranks))
        frame.live[iteration.number] = iteration
        frame.next_number += 1
        return iteration

    def settle(self, frame: FrameState) -> None:
        """Retire the iterations that are over, and then the frame if it is."""
        if frame.enters_missing:
            return
        while frame.live:
            oldest = frame.live[frame.next_number - len(frame.live)]
            if oldest.outstanding:
                return
            if oldest.waiting:
                raise stall_error(oldest)
            del frame.live[oldest.number]
            if oldest.is_last and (frame.live or frame.held):
                senders = ", ".join(str(step.node) for step in frame.plan.next_iterations)
                raise GraphError(
                    f"In {frame.plan.frame}, a NextIteration fired although the loop's condition "
                    f"was false: one of {senders} takes a value that is not from the true side of "
                    "a switch."
                )
            self._admit(frame)
        if not frame.held or frame.is_dead:
            self.finish(frame)
        elif frame.next_number >= frame.limit:
            self.drain(frame)

    def drain(self, frame: FrameState) -> None:
        """Give the driver a frame's variables and invariants, in the order of its Enters."""
        plan, count = frame.plan, len(frame.plan.next_iterations)
        is_new = plan.enters[0] in frame.held
        senders = plan.enters[:count] if is_new else plan.next_iterations
        tokens, frame.held, frame.invariants = frame.held | frame.invariants, {}, {}
        self.driver.drained(frame, [tokens[step] for step in senders + plan.enters[count:]])

    def finish(self, frame: FrameState) -> None:
        self.hooks.finished(frame)
        parent = frame.parent
        if parent is None:
            self.is_done = True
            return
        for step in frame.plan.exits:
            if step not in frame.exited:
                self.send(step.edges[0], DEAD, parent)
        del parent.children[frame.plan]
        parent.outstanding -= 1
        if not parent.outstanding:
            self.settle(parent.frame)
