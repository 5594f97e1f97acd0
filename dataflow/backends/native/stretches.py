"""Runs a loop's native code for a stretch of iterations, and reports them."""

import sys
import time
from collections.abc import Sequence
from typing import Any

from dataflow.backends.native import iterators
from dataflow.backends.native.bodies import fusion_of
from dataflow.backends.native.iteration_sharing import IterationSharing, Pace
from dataflow.backends.native.library import Routine
from dataflow.backends.native.machine import Machine
from dataflow.backends.native.team import Team
from dataflow.backends.native.translation.code import ReturnCode, Word
from dataflow.ops.library.intrinsics import link_stacked
from dataflow.scheduler.loops.slices import LoopActivation
from dataflow.scheduler.steps import FramePlan


def run_stretch(
    instance: LoopActivation,
    routine: Routine,
    machine: Machine,
    team: Team,
    loops: Sequence[FramePlan],
    pace: Pace,
) -> tuple[int, int]:
    """Run and sample until the loop is paused, or comes to an iteration for the default path.

    Returns why it ended, and for how many calls it has stood. `loops` are those of its outline.
    """
    task, sampler, words = instance.task, instance.sampler, machine.words
    layout, (fusion, op) = machine.program.loop, fusion_of(instance.plan)
    assert sampler is not None
    iterator = None if layout.cursor is None else instance.saved[layout.cursor][0]
    most = sys.maxsize if iterator is None else iterators.most_to_take(iterator)
    most = min([most, *(rows.capacity for rows in layout.gathered.values())])
    if not most:
        return ReturnCode.TOO_LONG, 0
    first, least = instance.iteration, 0
    sharing = layout.slabs and IterationSharing(machine, routine, team.pool, task.pause)
    tallies = {loops[number]: flag for number, flag in layout.tallies.items()}
    words[Word.BUDGET] = task.run.budget
    for inner, flag in tallies.items():
        words[flag] = inner not in task.run.odd_exits

    def report() -> tuple[Any, ...]:
        state = machine.state()
        return (*state[: len(op.variables)], *machine.results(state))

    while True:
        words[Word.LIMIT] = min(max(sampler.due - first, least), most)
        if sharing:
            sharing.run_ahead(iterators.count_left(iterator), pace)
        started, before = time.perf_counter(), words[Word.ITERATION]
        outcome = machine.run(routine, team)
        if (done := words[Word.ITERATION]) > before:
            pace.seconds = (time.perf_counter() - started) / (done - before)
        sampler.iteration = first + done
        if outcome != ReturnCode.PAUSED:
            break
        if sampler.due <= first + done:
            sampler.observe(first + done, report(), going=True)
        if task.stop or done == most or (task.pause and done):
            break
        least = done + 1

    last, calls = report() if outcome == ReturnCode.FINISHED else None, done * fusion.calls
    instance.saved[:] = machine.state()[:-1]
    for index, rows in layout.gathered.items() if done else ():
        instance.saved[index] = link_stacked(instance.saved[index], machine.rows(rows, done))
    instance.advance(first + done, tuple(words[layout.sides]))
    if iterator is not None:
        iterators.skip(iterator, done)
    for inner, flag in tallies.items():
        tally = task.tallies[inner]
        entries, trips, *sides = words[flag + 1 : flag + 3 + len(tally.sides)]
        tally.left -= entries
        tally.trips += trips
        tally.sides[:] = map(sum, zip(tally.sides, sides, strict=True))
        calls += trips * fusion_of(inner)[0].calls
    if last is not None:
        instance.finish(first + done, (), last)
    return outcome, calls
