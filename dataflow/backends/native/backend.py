"""Decides which of a run's loops go native, and drives them and its regions."""

import functools
import importlib.util
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dataflow import events
from dataflow.backends.native import library
from dataflow.backends.native.bodies import fusion_of
from dataflow.backends.native.iteration_sharing import Pace
from dataflow.backends.native.kinds import NoNativeForm, kind_of
from dataflow.backends.native.library import Routine
from dataflow.backends.native.machine import Machine, Mismatch, Workspace
from dataflow.backends.native.outlines import NodeOutline, StateEnd
from dataflow.backends.native.program import TOO_LONG, NativeProgram, translate_loop
from dataflow.backends.native.regions import Segment, SegmentVersion, fusibility
from dataflow.backends.native.stretches import run_stretch
from dataflow.backends.native.team import Team
from dataflow.backends.native.translation.calls import is_quiet
from dataflow.backends.native.translation.code import Precedents, ReturnCode
from dataflow.graph.nodes import Value
from dataflow.ops.base import Call
from dataflow.ops.stopping import Flag
from dataflow.scheduler.codegen.regions import FusedRegion
from dataflow.scheduler.loops.slices import LoopActivation
from dataflow.scheduler.steps import FramePlan
from dataflow.scheduler.telemetry.sampling import RunSampler
from dataflow.scheduler.threads.pool import Pool

_UNLIMITED = sys.maxsize
_MAX_PROGRAMS = 6
_MAX_MISSES = 8
_PATIENCE = 10
"""For so many times `HOT`, an inner loop waits for the one around it to take over."""
_TRANSLATING_SHARE = 0.01
"""At most so much of the time goes to translating a loop again that was refused."""
_TRIAL_STRETCHES = 16
_LEAST_SAVING = 100e-6
"""With fewer seconds on average, going in and out of native code costs more than it saves."""
_SECONDS_PER_CALL = 50e-9
"""About the least that a call takes in Python."""
_LONGEST_ITERATION = 0.06
"""In seconds. The translator's estimates miss some slow work, such as that on subnormal numbers."""
_MAX_OVERRUNS = 3

_Progress = int | tuple[Any, ...]


def check_installed() -> None:
    if importlib.util.find_spec("llvmlite") is None:
        raise ModuleNotFoundError(
            "native=True needs the native extra: pip install 'dataflow-frames[native]'",
            name="llvmlite",
        )


@dataclass
class _Programs:
    """What all runs have made of the frames that have one outline."""

    latest: list[NativeProgram] = field(default_factory=list)
    precedents: Precedents = field(default_factory=Precedents)
    pace: Pace = field(default_factory=Pace)
    refusal: tuple[list[object], str, float] = field(default_factory=lambda: ([], "", 0.0))
    """The latest: what a run began with, the reason, and until when it is not tried again."""


@functools.lru_cache(maxsize=256)
def _programs_for(outline_key: Hashable) -> _Programs:
    return _Programs()


def _programs_of(plan: FramePlan) -> tuple[NodeOutline, _Programs]:
    if _Programs not in plan.derived:
        outline = NodeOutline.of_loop(plan)
        plan.derived[_Programs] = outline, _programs_for(outline.key)
    found: tuple[NodeOutline, _Programs] = plan.derived[_Programs]
    return found


@dataclass
class _Record:
    """How one frame is doing in this run."""

    is_declined: bool = False
    adopted: set[Routine] = field(default_factory=set)
    routine: Routine | None = None
    """The one for the latest state."""
    first_kinds: list[object] | None = None
    translating: float = 0.0
    """The seconds that translating it has taken."""
    misses: int = 0
    """How often no program fitted its state."""
    visit: tuple[int, float] = 0, 0.0
    """The identity of the entry that was last seen, and when."""
    spare_since: float = 0.0
    """When it was first seen in Python although a loop around it had code."""
    stretches: int = 0
    saving: float = 0.0
    overruns: int = 0
    """In how many stretches in a row its iterations were too long."""


class NativeBackend:
    """One run's `Accelerator`."""

    region_rule = staticmethod(fusibility)

    def __init__(self, sampler: RunSampler, pool: Pool) -> None:
        self._sampler, self._pool = sampler, pool
        self._records: dict[FramePlan, _Record] = defaultdict(_Record)
        self._teams: dict[int, Team] = {}
        self._workspaces: dict[int, Workspace] = defaultdict(Workspace)
        self._native_versions: set[SegmentVersion] = set()
        self._loops: list[FramePlan] = []

    def begin(self, plans: Iterable[FramePlan]) -> None:
        self._loops = [plan for plan in plans if plan.frame.parent is not None]
        for plan in self._loops:
            ops = (node.op for node in plan.frame.nodes)
            if plan.fusion is None:
                self._decline(plan, "it is not fused: it awaits, is wired by hand, or fuse is off")
            elif any(isinstance(op, Call) and op.kernel.custom for op in ops):
                self._decline(plan, "it calls an op of your own, which is Python code")

    def has_declined(self, plan: FramePlan) -> bool:
        return self._records[plan].is_declined

    def wants(self, plan: FramePlan) -> bool:
        record = self._records[plan]
        return bool(record.adopted) and not record.is_declined

    def team(self) -> Team:
        if (thread := threading.get_ident()) not in self._teams:
            self._teams[thread] = Team(self._pool)
        return self._teams[thread]

    def release(self) -> None:
        self._workspaces.clear()

    # Regions.

    def takes_regions(self, loop: LoopActivation) -> bool:
        is_slow = loop.task.call_seconds >= self._pool.tuning.short_call
        return is_slow and self.has_declined(loop.plan)

    def run_region(
        self, region: FusedRegion, loop: FramePlan | None, inputs: list[Any], stop: Flag
    ) -> Sequence[Any]:
        if Segment not in region.derived:
            region.derived[Segment] = Segment(region.nodes, [Value(region.nodes[-1])], loop)
        segment: Segment = region.derived[Segment]
        return segment.run(self, inputs, stop)

    def note(self, segment: Segment, version: SegmentVersion, *, is_native: bool) -> None:
        if is_native == (version in self._native_versions):
            return
        self._native_versions ^= {version}
        for plan in self._loops:  # From here on, any of them may round in another way.
            self._sampler.change_back_end(plan)
        if is_native:
            fields = {
                "source": str(segment.nodes[-1].source),
                "from_disk": version.routine.is_from_disk,
            }
            self._sampler.emitter.emit(events.NATIVE_FUSED, "info", **fields)

    # Loops.

    def advance(self, instance: LoopActivation) -> _Progress:
        plan, record = instance.plan, self._records[instance.plan]
        if record.is_declined:
            return _UNLIMITED
        if self._can_wait(instance, record):
            return _UNLIMITED
        programs = _programs_of(plan)[1]
        if record.first_kinds is None:
            record.first_kinds = [x if type(x) is int else kind_of(x) for x in instance.saved]
            kinds, reason, until = programs.refusal
            if kinds == record.first_kinds and time.perf_counter() < until:
                return self._decline(plan, reason)
        try:
            machine = None if instance.at else self._machine(instance, record)
        except NoNativeForm as error:
            until = time.perf_counter() + record.translating / _TRANSLATING_SHARE
            programs.refusal = record.first_kinds, str(error), until
            return self._decline(plan, str(error))
        except Exception as error:  # A fault in translating must not cost the user a result.
            return self._decline(plan, f"writing its code failed: {error!r}")
        routine = library.routine_for(machine.program.source) if machine else record.routine
        if routine is None:
            return instance.iteration + 1
        record.routine = routine
        if not (routine.function or self._warm(instance, record, routine)):
            return _UNLIMITED
        if routine.failure:
            return self._decline(plan, routine.failure)
        return self._run(instance, record, routine, machine) if machine else instance.iteration + 1

    def _machine(self, instance: LoopActivation, record: _Record) -> Machine | None:
        if not is_quiet(np.geterr()):
            raise NoNativeForm("np.errstate asks for floating-point errors")
        plan, has_budget = instance.plan, self._sampler.budget < _UNLIMITED
        outline, programs = _programs_of(plan)
        state = [*instance.saved, StateEnd(outline, instance.memo)]
        for program in list(programs.latest):
            try:
                if program.loop.has_budget == has_budget:
                    return Machine(program, state)
            except Mismatch:
                continue
        record.misses += 1
        if record.misses > _MAX_MISSES:
            raise NoNativeForm("its values keep changing their types or their shapes")
        if record.routine:
            # The loop may be about to end, as after a `return`, so let one iteration pass.
            record.routine = None
            self._sampler.change_back_end(plan)
            return None
        taken, started = instance.iteration, time.perf_counter()
        try:
            program = translate_loop(plan, state, taken, programs.precedents, has_budget=has_budget)
        finally:
            record.translating += time.perf_counter() - started
        programs.latest = [*programs.latest[1 - _MAX_PROGRAMS :], program]
        try:
            return Machine(program, state)
        except Mismatch:
            raise NoNativeForm("another thread changes the values that it reads") from None

    def _can_wait(self, instance: LoopActivation, record: _Record) -> bool:
        """Whether there is nothing to translate or to run, as some code is yet to be compiled.

        That of a loop around this one comes first, as it holds this one too.
        """
        plan, records = instance.plan, list(self._records.items())
        outer = (x for other, x in records if plan.name.startswith(f"{other.name}/"))
        routines = [x.routine for x in outer if x.routine and not x.is_declined]
        if routines and not _programs_of(plan)[1].latest:
            if not self._warm(instance, record, routines[0]):
                return True
            record.spare_since = record.spare_since or time.perf_counter()
            return time.perf_counter() - record.spare_since < _PATIENCE * library.HOT
        routine = record.routine if instance.iteration else None
        return bool(
            routine and not routine.is_settled and not self._warm(instance, record, routine)
        )

    def _warm(self, instance: LoopActivation, record: _Record, routine: Routine) -> bool:
        """Count the time since the last visit toward compiling. Returns whether that is over."""
        (seen, then), now = record.visit, time.perf_counter()
        record.visit = id(instance.sampler), now
        # An inner loop that turns up halfway was caught by the clock, so it takes much of the time.
        is_caught = instance is not instance.task.top and instance.iteration > 0
        is_same = seen == record.visit[0] and (instance.iteration or instance.at)
        routine.warm(now - then if is_same else library.HOT * is_caught)
        return routine.is_settled

    def _run(
        self, instance: LoopActivation, record: _Record, routine: Routine, machine: Machine
    ) -> _Progress:
        plan, first = instance.plan, instance.iteration
        is_new = routine not in record.adopted
        if is_new or (first and not instance.is_accelerated):
            self._sampler.change_back_end(plan)
        if is_new:
            record.adopted.add(routine)
            self._emit(events.NATIVE_STARTED, plan, iteration=first, from_disk=routine.is_from_disk)
        instance.is_accelerated, started = True, time.perf_counter()
        try:
            machine.start(self._workspaces[threading.get_ident()], instance.task.pause)
        except MemoryError:  # It takes memory for every branch, even one that is never run.
            return self._decline(plan, "there is no memory for all its arrays at once")
        outline, programs = _programs_of(plan)
        outcome, calls = run_stretch(
            instance, routine, machine, self.team(), outline.loops, programs.pace
        )
        seconds = time.perf_counter() - started
        is_overrun = seconds > _LONGEST_ITERATION * max(1, instance.iteration - first)
        record.overruns = (record.overruns + 1) * is_overrun
        if record.overruns == _MAX_OVERRUNS:
            self._decline(plan, TOO_LONG)
        if outcome == ReturnCode.PAUSED:
            return instance.iteration
        if outcome == ReturnCode.TOO_LONG:
            return self._decline(plan, TOO_LONG)
        record.stretches += 1
        record.saving += calls * _SECONDS_PER_CALL + seconds / 2
        if _TRIAL_STRETCHES <= record.stretches > record.saving / _LEAST_SAVING:
            is_short = outcome in (ReturnCode.ENDED, ReturnCode.FINISHED)
            reasons = machine.program.reasons
            self._decline(plan, "it ends too soon to gain" if is_short else reasons[outcome])
        if outcome == ReturnCode.FINISHED:
            return tuple(instance.saved[: len(fusion_of(plan)[1].variables)])
        return instance.iteration + 1

    def _decline(self, plan: FramePlan, reason: str) -> int:
        record = self._records[plan]
        if not record.is_declined:
            record.is_declined = True
            if record.adopted:
                self._sampler.change_back_end(plan)
            self._emit(events.NATIVE_DECLINED, plan, reason=reason)
        return _UNLIMITED

    def _emit(self, name: str, plan: FramePlan, **fields: object) -> None:
        self._sampler.emitter.emit(name, "info", frame=plan.name, **fields)
