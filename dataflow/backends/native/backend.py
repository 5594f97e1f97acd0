"""Decides which of a run's loops go native, and drives them."""

import importlib.util
import sys
import time
import weakref
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dataflow import events
from dataflow.backends.native import iteration
from dataflow.backends.native.bodies import fusion_of
from dataflow.backends.native.calls import is_quiet
from dataflow.backends.native.code import ReturnCode, Word
from dataflow.backends.native.library import Routine, routine_for
from dataflow.backends.native.machine import Machine, Mismatch
from dataflow.backends.native.program import NativeProgram, write_program
from dataflow.backends.native.values import NoNativeForm
from dataflow.ops.base import Call
from dataflow.scheduler.loops.slices import LoopActivation
from dataflow.scheduler.steps import FramePlan
from dataflow.scheduler.telemetry.sampling import RunSampler

HOT = 0.01
"""A loop is compiled once it has taken this many seconds in one run."""
HOT_IN_ALL = 0.25
"""Or this many in all runs."""

_UNLIMITED = sys.maxsize
_POLL = 0.002
_MAX_PROGRAMS = 4
_MAX_MISSES = 8
_TRIAL_STRETCHES = 16
_WORK_PER_STRETCH = 2000
"""With less than this on average, going in and out of native code costs more than it saves."""

_Progress = int | tuple[Any, ...]

_programs: "weakref.WeakKeyDictionary[FramePlan, list[NativeProgram]]" = weakref.WeakKeyDictionary()


def check_installed() -> None:
    if importlib.util.find_spec("numba") is None:
        raise ModuleNotFoundError(
            "native=True needs the native extra: pip install 'dataflow-frames[native]'",
            name="numba",
        )


@dataclass
class _Record:
    """How one frame is doing in this run."""

    is_declined: bool = False
    adopted: set[Routine] = field(default_factory=set)
    routine: Routine | None = None
    """The one for the latest state."""
    misses: int = 0
    """How often no program fitted its state."""
    heat: dict[Routine, float] = field(default_factory=dict)
    visit: tuple[int, float] = 0, 0.0
    """The identity of the entry that was last seen, and when."""
    stretches: int = 0
    work: int = 0


class NativeBackend:
    """One run's `Accelerator`."""

    def __init__(self, sampler: RunSampler) -> None:
        self._sampler = sampler
        self._records: dict[FramePlan, _Record] = defaultdict(_Record)

    def begin(self, plans: Iterable[FramePlan]) -> None:
        for plan in plans:
            ops = (node.op for node in plan.frame.nodes)
            if plan.frame.parent is not None and plan.fusion is None:
                self._decline(plan, "it is not fused: it awaits, is wired by hand, or fuse is off")
            elif plan.frame.loop and plan.frame.loop.kind in ("map", "scan"):
                self._decline(plan, "it gathers its results in Python objects")
            elif plan.fusion and any(isinstance(op, Call) and op.kernel.custom for op in ops):
                self._decline(plan, "it calls an op of your own, which is Python code")

    def has_declined(self, plan: FramePlan) -> bool:
        return self._records[plan].is_declined

    def wants(self, plan: FramePlan) -> bool:
        record = self._records[plan]
        return bool(record.adopted) and not record.is_declined

    def advance(self, instance: LoopActivation) -> _Progress:
        plan, record = instance.plan, self._records[instance.plan]
        if record.is_declined:
            return _UNLIMITED
        try:
            machine = None if instance.at else self._machine(instance, record)
        except NoNativeForm as error:
            return self._decline(plan, str(error))
        except Exception as error:  # A fault in writing code must not cost the user a result.
            return self._decline(plan, f"writing its code failed: {error!r}")
        routine = routine_for(machine.program.source) if machine else record.routine
        if routine is None:
            return instance.iteration + 1
        record.routine = routine
        if not routine.function and self._warm(instance, record, routine):
            return instance.iteration
        if routine.failure:
            return self._decline(plan, routine.failure)
        if not routine.function:
            return _UNLIMITED
        return self._run(instance, record, routine, machine) if machine else instance.iteration + 1

    def _machine(self, instance: LoopActivation, record: _Record) -> Machine | None:
        if not is_quiet(np.geterr()):
            raise NoNativeForm("np.errstate asks for floating-point errors")
        programs = _programs.setdefault(instance.plan, [])
        machine = None
        for program in list(programs):
            try:
                machine = Machine(program, instance.saved)
                break
            except Mismatch:
                continue
        if machine is None:
            record.misses += 1
            if record.misses > _MAX_MISSES:
                raise NoNativeForm("its values keep changing their types or their shapes")
            if record.routine:
                # The loop may be about to end, as after a `return`, so let one iteration pass.
                record.routine = None
                self._sampler.change_back_end(instance.plan)
                return None
            program = write_program(instance.plan, instance.saved)
            programs[:] = [*programs[1 - _MAX_PROGRAMS :], program]
            try:
                machine = Machine(program, instance.saved)
            except Mismatch:
                raise NoNativeForm("another thread changes the values that it reads") from None
        return machine

    def _warm(self, instance: LoopActivation, record: _Record, routine: Routine) -> bool:
        """Have a hot loop compiled. Returns whether it spent its slice waiting for that."""
        (seen, then), now = record.visit, time.perf_counter()
        record.visit = id(instance.sampler), now
        # An inner loop that turns up halfway was caught by the clock, so it takes much of the time.
        is_caught = instance is not instance.task.top and instance.iteration > 0
        seconds = now - then if seen == record.visit[0] and instance.iteration else HOT * is_caught
        record.heat[routine] = record.heat.get(routine, 0.0) + seconds
        routine.heat += seconds
        run_id = self._sampler.emitter.run_id
        if record.heat[routine] >= HOT:
            routine.wanted_by = routine.wanted_by or run_id
        if routine.wanted_by or routine.heat >= HOT_IN_ALL:
            routine.request()
        # The first run goes on meanwhile. A second shows that the loop is in use, and waits.
        if routine.wanted_by in (None, run_id) or self._has_native_parent(instance.plan):
            return False
        while not (routine.function or routine.failure):
            if instance.task.pause:
                return True
            time.sleep(_POLL)
            routine.request()
        return False

    def _has_native_parent(self, plan: FramePlan) -> bool:
        outer = (other for other in list(self._records) if plan.name.startswith(f"{other.name}/"))
        return any(map(self.wants, outer))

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
        instance.is_accelerated = True
        outcome = _run_stretch(instance, routine, machine)
        if outcome == ReturnCode.PAUSED:
            return instance.iteration
        if outcome == ReturnCode.TOO_LONG:
            return self._decline(
                plan, "one iteration is too long for a slice, or passes the budget"
            )
        record.stretches += 1
        record.work += machine.words[Word.WORK]
        if _TRIAL_STRETCHES <= record.stretches > record.work / _WORK_PER_STRETCH:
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


def _run_stretch(instance: LoopActivation, routine: Routine, machine: Machine) -> int:
    """Run and sample until the loop is paused, or comes to an iteration for the default path."""
    task, sampler, program, words = instance.task, instance.sampler, machine.program, machine.words
    assert sampler is not None and routine.function is not None
    iterator = None if program.cursor is None else instance.saved[program.cursor][0]
    most = _UNLIMITED if iterator is None else iteration.most_to_take(iterator)
    if not most:
        return ReturnCode.TOO_LONG
    first, variables = instance.iteration, len(fusion_of(instance.plan)[1].variables)
    machine.start()
    words[Word.BUDGET] = task.run.budget
    for inner, flag in program.tallies.items():
        words[flag] = inner not in task.run.odd_exits

    least = 0
    while True:
        outcome = machine.run(routine.function, min(max(sampler.due - first, least), most))
        done = words[Word.ITERATION]
        sampler.iteration = first + done
        if outcome != ReturnCode.PAUSED:
            break
        if sampler.due <= first + done:
            sampler.observe(first + done, machine.report(variables), going=True)
        if task.stop or done == most or (task.pause and done):
            break
        least = done + 1

    instance.saved[:] = machine.state()
    instance.advance(first + done, tuple(words[program.sides]))
    if iterator is not None:
        iteration.skip(iterator, done)
    for inner, flag in program.tallies.items():
        tally = task.tallies[inner]
        entries, trips, *sides = words[flag + 1 : flag + 3 + len(tally.sides)]
        tally.left -= entries
        tally.trips += trips
        tally.sides[:] = map(sum, zip(tally.sides, sides, strict=True))
    if outcome == ReturnCode.FINISHED:
        instance.finish(first + done, (), machine.report(variables))
    return outcome
