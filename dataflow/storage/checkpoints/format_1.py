"""Resumes checkpoints of format 1, which hold the tokens and the registers of one plan.

They know a step by its position, and code by its bytecode. So nothing here may change, and a change
to what plan a graph gets needs a switch in `conversion.rules`.
"""

import itertools
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

from dataflow.frontend.conversion import rules
from dataflow.frontend.conversion.sources import instructions
from dataflow.graph.nodes import Graph, Node
from dataflow.ops.base import Kernel
from dataflow.scheduler.loops.slices import LoopActivation, SlicedLoop
from dataflow.scheduler.plan import Plan
from dataflow.scheduler.state.keys import Keys
from dataflow.scheduler.state.replay import ReplayingPropagator
from dataflow.scheduler.state.run_state import RunState
from dataflow.scheduler.steps import MISSING
from dataflow.scheduler.tokens.frame_state import DEAD, Firing, FrameState, Iteration
from dataflow.storage.checkpoints.external_state import Inputs
from dataflow.storage.checkpoints.format_2 import OldInputs
from dataflow.storage.checkpoints.identity import call_shape, hash_rows
from dataflow.storage.checkpoints.objects import Place, is_random
from dataflow.storage.checkpoints.old_objects import NAMED_ITEMS, code_referents, items_of
from dataflow.storage.checkpoints.programs import Program
from dataflow.storage.checkpoints.resuming import EntryOf, Resume

FrameLayout = dict[str, Any]


class Format1Resume(Resume):
    """A checkpoint of format 1, read and made ready."""

    can_follow_edits = False

    def find_plan(
        self, program: Program, *, fuse: bool, optimize: bool
    ) -> tuple[Program, Plan, str]:
        """The plan that wrote it, under whichever options that was. Failing that, any."""
        for is_fused, is_optimized in itertools.product((fuse, not fuse), (optimize, not optimize)):
            form = "optimized" if is_optimized else "unoptimized"
            found = Program(program.source, program.arguments, program.rules, form)
            plan = found.plan(fuse=is_fused, optimize=False)
            if (digest := plan_digest(plan)) == self.document.get("graph"):
                break
        return found, plan, digest

    def find_inputs(self, program: Program) -> Inputs:
        with rules.using(program.rules):
            return _Inputs(self.plan, program.arguments).inputs()

    def reached(self, keys: Keys) -> dict[str, int]:
        frames = (x for live in self.document["layout"]["live"] for x in live["children"])
        return {x["name"]: x["loops"][0]["iteration"] if x["loops"] else x["next"] for x in frames}

    def start_exactly(self, propagator: ReplayingPropagator, entry_of: EntryOf) -> None:
        values = self.decode(self.document["state"])
        _Restoration(propagator, values).fill(self.document["layout"])


def plan_digest(plan: Plan) -> str:
    def rows() -> Iterator[Any]:
        for node, position in plan.positions.items():
            wires = [(plan.positions[value.node], value.port) for value in node.inputs]
            waits = sorted((plan.positions[value.node], value.port) for value in node.after)
            errstate, slots = call_shape(node.op)
            yield (node.op.kind, wires, waits, position in plan.steps, errstate), slots
        for frame in (frame for frame in plan.frames.values() if frame.fusion):
            sites = plan.code.loop(frame).saved[1:]
            yield frame.name, [[values[-1].node.name for values in site] for site in sites]

    return hash_rows(rows())


class _Inputs(OldInputs):
    """The same objects, under the names and with the digests that format 1 gave them."""

    def __init__(self, plan: Plan, arguments: list[Any]) -> None:
        self._plan, self._holders = plan, dict[int, int]()
        super().__init__(plan.graph, arguments)
        self.known |= {"dead": DEAD, "missing": MISSING}

    @staticmethod
    def code_of(function: FunctionType) -> Any:
        return [*instructions(function.__code__)]

    def items_of(self, value: Any) -> Iterable[tuple[Any, Any]]:
        return items_of(value)

    def named_nodes(self, graph: Graph) -> Iterable[tuple[Node, str]]:
        return ((node, f"op {position}") for node, position in self._plan.positions.items())

    def has_code(self, kernel: Kernel) -> bool:
        return kernel.custom or kernel.name.startswith(("python.", "call."))

    def place_name(self, place: Place) -> str:
        return f"global {self._holders.setdefault(place.key[0], len(self._holders))} {place.name}"

    def generator_name(self, module: str, prefix: str) -> str:
        return f"{prefix} generator"

    def named_referents(self, function: FunctionType, prefix: str) -> Iterator[tuple[Any, str]]:
        pending: list[Any] = [function]
        for index, item in enumerate(pending):
            is_new = item is function or id(item) not in self.names
            yield item, f"{prefix} {index}"
            if is_new and not is_random(item) and len(pending) < NAMED_ITEMS:
                pending += (inner for _, inner in code_referents(item))


class _Restoration:
    """Fills a new propagator with the tokens of a layout. Its values are indexes into `saved`."""

    def __init__(self, propagator: ReplayingPropagator, saved: list[Any]) -> None:
        self._propagator, self._plan, self._saved = propagator, propagator.plan, saved

    def fill(self, layout: FrameLayout) -> None:
        self._propagator.results = self._values(layout["results"])
        self._frame(self._propagator.root, layout)

    def _note_live(self, node: Node, iteration: Iteration) -> None:
        """The next checkpoint needs the decisions that led here."""
        iteration.state = iteration.state or RunState()
        iteration.state.decisions.update(self._propagator.keys.decisions_around(node))

    def _values(self, indexes: list[int]) -> list[Any]:
        return [self._saved[index] for index in indexes]

    def _frame(self, frame: FrameState, saved: FrameLayout) -> None:
        steps, values = self._plan.steps, self._saved
        frame.limit, frame.is_dead = saved["limit"], saved["is_dead"]
        frame.enters_missing = saved["enters_missing"]
        frame.invariants = {steps[position]: values[i] for position, i in saved["invariants"]}
        frame.held = {steps[position]: values[i] for position, i in saved["held"]}
        frame.exited = {steps[position] for position in saved["exited"]}
        if saved["has_started"]:
            self._propagator.hooks.started(frame)
        for live in saved["live"]:
            frame.next_number = live["number"]
            self._iteration(self._propagator.open(frame), live)
        frame.next_number = saved["next"]
        if saved["loops"]:
            self._loop(frame, saved["loops"])

    def _iteration(self, iteration: Iteration, saved: FrameLayout) -> None:
        iteration.is_last = saved["is_last"]
        iteration.outstanding = len(saved["ready"]) + len(saved["children"])
        for firing in (self._firing(one, iteration) for one in saved["waiting"]):
            iteration.waiting[firing.step] = firing
        for one in saved["ready"]:
            self._propagator.driver.ready(firing := self._firing(one, iteration))
            self._note_live(firing.step.node, iteration)
        for child in saved["children"]:
            plan = self._plan.frames[child["name"]]
            iteration.children[plan] = FrameState(plan, iteration)
            self._frame(iteration.children[plan], child)
            if not child["is_dead"]:
                self._note_live(plan.enters[0].node, iteration)

    def _firing(self, saved: FrameLayout, iteration: Iteration) -> Firing:
        firing = Firing(self._plan.steps[saved["step"]], iteration)
        firing.missing, firing.is_dead = saved["missing"], saved["is_dead"]
        firing.inputs = self._values(saved["inputs"])
        return firing

    def _loop(self, frame: FrameState, instances: list[FrameLayout]) -> None:
        frame.next_number = instances[0]["iteration"]
        loop, parent = self._propagator.driver.drained(frame, []), None
        assert isinstance(loop, SlicedLoop)
        for saved in instances:
            instance = loop.top
            if parent is not None:
                instance = parent.child = LoopActivation(loop, self._plan.frames[saved["name"]], 0)
            instance.iteration, instance.at = saved["iteration"], saved["at"]
            instance.saved, parent = self._values(saved["saved"]), instance
