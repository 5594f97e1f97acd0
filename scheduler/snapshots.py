"""All that a run holds while it stands still: its frames, their tokens, and its paused loops.

The layout is JSON, in which a step is its position in the plan and a value its index in a list.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from dataflow.analysis.descriptions import value_text
from dataflow.graph.nodes import Node, Value
from dataflow.ops.control import Enter
from dataflow.scheduler.loops.slices import LoopActivation, SlicedLoop
from dataflow.scheduler.plan import Plan
from dataflow.scheduler.steps import MISSING, FramePlan, Step
from dataflow.scheduler.tokens.frame_state import DEAD, Firing, FrameState, Iteration
from dataflow.scheduler.tokens.propagator import FrameHooks, Propagator

MARKERS = {"dead": DEAD, "missing": MISSING}

FrameLayout = dict[str, Any]


@dataclass
class Snapshot:
    """All that a run holds at a safepoint: a layout in JSON, and the values that it refers to."""

    layout: FrameLayout = field(default_factory=dict)
    values: list[Any] = field(default_factory=list)
    labels: list[Callable[[], str]] = field(default_factory=list)
    """What a user calls each value. Only an error needs one."""

    def iterations(self) -> dict[str, int]:
        """How far each outermost running loop is."""
        frames = (frame for live in self.layout["live"] for frame in live["children"])
        return {f["name"]: f["loops"][0]["iteration"] if f["loops"] else f["next"] for f in frames}


class CheckpointSink(Protocol):
    """What stores a run's snapshots, and finds the one to resume from."""

    def begin(self, plan: Plan, arguments: list[Any]) -> Snapshot | None:
        """The state to resume from, if there is one."""

    def save(self, snapshot: Snapshot) -> bool:
        """Returns whether it could."""


class Capture:
    """The walk over a run's frames that makes a `Snapshot`."""

    def __init__(self, ready: Iterable[Firing], loops: dict[FrameState, SlicedLoop]) -> None:
        self._snapshot = Snapshot()
        self._loops = loops
        self._ready: dict[Iteration, list[Firing]] = defaultdict(list)
        for firing in ready:
            self._ready[firing.iteration].append(firing)

    def take(self, propagator: Propagator) -> Snapshot:
        layout = self._frame(propagator.root)  # First, as its values have the better names.
        results = [self._keep(x, lambda: "the result") for x in propagator.results]
        self._snapshot.layout = layout | {"results": results}
        return self._snapshot

    def _keep(self, value: Any, label: Callable[[], str]) -> int:
        self._snapshot.values.append(value)
        self._snapshot.labels.append(label)
        return len(self._snapshot.values) - 1

    def _token(self, value: Any, source: Value, frame: FrameState) -> int:
        node = source.node
        return self._keep(value, lambda: _label(value_text(node, 1), node, frame.plan))

    def _frame(self, frame: FrameState) -> FrameLayout:
        def tokens(held: dict[Step, Any]) -> list[tuple[int, int]]:
            return [(s.position, self._token(x, s.inputs[0], frame)) for s, x in held.items()]

        loop = self._loops.get(frame)
        return {
            "name": frame.plan.name,
            "next": frame.next_number,
            "limit": frame.limit,
            "enters_missing": frame.enters_missing,
            "is_dead": frame.is_dead,
            "has_started": frame.sampler is not None,
            "invariants": tokens(frame.invariants),
            "held": tokens(frame.held),
            "exited": sorted(step.position for step in frame.exited),
            "live": [self._iteration(iteration) for iteration in frame.live.values()],
            "loops": [*self._instances(loop.top)] if loop else [],
        }

    def _iteration(self, iteration: Iteration) -> FrameLayout:
        return {
            "number": iteration.number,
            "is_last": iteration.is_last,
            "waiting": [*map(self._firing, iteration.waiting.values())],
            "ready": [*map(self._firing, self._ready[iteration])],
            "children": [*map(self._frame, iteration.children.values())],
        }

    def _firing(self, firing: Firing) -> FrameLayout:
        pairs = zip(firing.inputs, firing.step.inputs, strict=False)
        return {
            "step": firing.step.position,
            "missing": firing.missing,
            "is_dead": firing.is_dead,
            "inputs": [self._token(x, source, firing.iteration.frame) for x, source in pairs],
        }

    def _instances(self, instance: LoopActivation | None) -> Iterator[FrameLayout]:
        """A generated loop, and the inner ones that it is paused at."""
        while instance is not None:
            plan, sources = (
                instance.plan,
                [x[-1] for x in instance.task.code.loop(instance.plan).saved[instance.at]],
            )
            saved = [
                self._keep(x, _register_label(source, plan))
                for x, source in zip(instance.saved, sources, strict=True)
            ]
            place = {"name": plan.name, "iteration": instance.iteration, "at": int(instance.at)}
            yield place | {"saved": saved}
            instance = instance.child


def _register_label(source: Value, plan: FramePlan) -> Callable[[], str]:
    return lambda: _label(source.node.source.variable or source.node.text, source.node, plan)


def _label(text: str, node: Node, plan: FramePlan) -> str:
    """The graph knows only the variables that loops carry, so the line shows the others."""
    while isinstance(node.op, Enter):
        node = node.inputs[0].node
    line = node.source.code
    text += f" in `{line:.100}`" if line else ""
    return f"{text} ({node.source}) in {plan.frame}"


class Restoration:
    """Fills a new propagator. `drain` makes the task of a frame that runs as generated code."""

    def __init__(
        self,
        plan: Plan,
        snapshot: Snapshot,
        observer: FrameHooks,
        ready: Callable[[Firing], None],
        drain: Callable[[FrameState, list[Any]], SlicedLoop],
    ) -> None:
        self._plan, self._snapshot = plan, snapshot
        self._observer, self._ready, self._drain = observer, ready, drain

    def fill(self, propagator: Propagator) -> None:
        propagator.results = self._values(self._snapshot.layout["results"])
        self._frame(propagator.root, self._snapshot.layout, propagator)

    def _values(self, indexes: list[int]) -> list[Any]:
        return [self._snapshot.values[index] for index in indexes]

    def _frame(self, frame: FrameState, saved: FrameLayout, propagator: Propagator) -> None:
        steps, values = self._plan.steps, self._snapshot.values
        frame.limit, frame.is_dead = saved["limit"], saved["is_dead"]
        frame.enters_missing = saved["enters_missing"]
        frame.invariants = {steps[position]: values[i] for position, i in saved["invariants"]}
        frame.held = {steps[position]: values[i] for position, i in saved["held"]}
        frame.exited = {steps[position] for position in saved["exited"]}
        if saved["has_started"]:
            self._observer.started(frame)
        for live in saved["live"]:
            frame.next_number = live["number"]
            self._iteration(propagator.open(frame), live, propagator)
        frame.next_number = saved["next"]
        if saved["loops"]:
            self._loop(frame, saved["loops"])

    def _iteration(self, iteration: Iteration, saved: FrameLayout, propagator: Propagator) -> None:
        iteration.is_last = saved["is_last"]
        iteration.outstanding = len(saved["ready"]) + len(saved["children"])
        for firing in (self._firing(one, iteration) for one in saved["waiting"]):
            iteration.waiting[firing.step] = firing
        for one in saved["ready"]:
            self._ready(self._firing(one, iteration))
        for child in saved["children"]:
            plan = self._plan.frames[child["name"]]
            iteration.children[plan] = FrameState(plan, iteration)
            self._frame(iteration.children[plan], child, propagator)

    def _firing(self, saved: FrameLayout, iteration: Iteration) -> Firing:
        firing = Firing(self._plan.steps[saved["step"]], iteration)
        firing.missing, firing.is_dead = saved["missing"], saved["is_dead"]
        firing.inputs = self._values(saved["inputs"])
        return firing

    def _loop(self, frame: FrameState, instances: list[FrameLayout]) -> None:
        frame.next_number = instances[0]["iteration"]
        loop, parent = self._drain(frame, []), None
        for saved in instances:
            instance = loop.top
            if parent is not None:
                instance = parent.child = LoopActivation(loop, self._plan.frames[saved["name"]], 0)
            instance.iteration, instance.at = saved["iteration"], saved["at"]
            instance.saved, parent = self._values(saved["saved"]), instance
