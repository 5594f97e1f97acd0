"""Loops over the indexes of an array, on one thread or in parts."""

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from dataflow.backends.native.ir.builder import ADDRESS, INT
from dataflow.backends.native.ir.instructions import Instr, Opcode, RangeKind
from dataflow.backends.native.ir.teamwork import MAX_PARTS
from dataflow.backends.native.translation.code import ReturnCode, Word
from dataflow.backends.native.translation.memory import NativeCode
from dataflow.backends.native.translation.symbols import PerAxis

WORK_PER_PART = 40_000
"""In instructions. A part takes a few microseconds, which repays handing it to another core."""

_INSTRUCTIONS_PER_NANOSECOND = 6
_MANY_ROWS = 8
_NARROWEST = 256
"""A part that is a band of columns has at least so many."""
_MAX_PIECES = 8


class IndexWindow(NamedTuple):
    """The indexes of one part of a loop, along one axis."""

    axis: int
    start: Instr
    stop: Instr


def sweep(
    code: NativeCode,
    shape: PerAxis,
    order: Sequence[int],
    visit: Callable[[PerAxis], None],
    window: IndexWindow | None = None,
    *,
    ordered: Collection[int] = (),
    cuts: Collection[tuple[int, int]] = (),
) -> None:
    """Nest loops over the axes in `order`. The visits depend on each other only along `ordered`."""
    ir, zero = code.ir, code.ir.constant(0)
    axes = [axis for axis in order if shape[axis].known != 1]

    def nest(depth: int, index: PerAxis) -> None:
        if depth == len(axes):
            return visit(index)
        axis = axes[depth]
        start, stop = window[1:] if window and window.axis == axis else (zero, shape[axis])
        inner = sorted(at for along, at in cuts if along == axis == axes[-1])[: _MAX_PIECES - 1]
        edges = [start, *(start.at_least(at).at_most(stop) for at in inner), stop]
        bounds = itertools.pairwise([0, *inner, shape[axis].high])
        for (first, last), (low, high) in zip(itertools.pairwise(edges), bounds, strict=True):
            kind = RangeKind.ORDERED if axis in ordered else RangeKind.INDEPENDENT
            with ir.count(first, last, kind) as at:
                ir.assume(at, low, high - 1)
                nest(depth + 1, (*index[:axis], ir.settled(at), *index[axis + 1 :]))
        return None

    nest(0, (zero,) * len(shape))


def charge(code: NativeCode, work: Instr) -> None:
    """Count some instructions toward the time that an iteration takes."""
    if not code.ir.deferral:
        code.ir.charge(work / _INSTRUCTIONS_PER_NANOSECOND + 2)


def _most_parts(shape: PerAxis, order: Sequence[int], ordered: Collection[int]) -> dict[int, int]:
    """For the axes along which a loop can be divided, outermost first."""
    axes = [axis for axis in order if shape[axis].known != 1]
    most = {a: shape[a].high // (_NARROWEST if a == axes[-1] != axes[0] else 1) for a in axes}
    return {axis: parts for axis, parts in most.items() if parts > 1 and axis not in ordered}


def is_shared(
    code: NativeCode, shape: PerAxis, order: Sequence[int], cost: Instr, ordered: Collection[int]
) -> bool:
    """Whether `in_parts` would make a loop that threads can share."""
    is_large = code.ir.product([*shape, cost]).high >= 2 * WORK_PER_PART
    return is_large and not code.ir.deferral and bool(_most_parts(shape, order, ordered))


def in_parts(
    code: NativeCode,
    shape: PerAxis,
    order: Sequence[int],
    cost: Instr,
    write: Callable[[IndexWindow | None, Instr], None],
    *,
    ordered: Collection[int] = (),
    may_stop: bool = True,
) -> Instr:
    """Have `write` make a loop for each part, given its window and its number. Returns their count.

    That count depends on the sizes alone, so rounding does not depend on the threads. Outside
    native loops, a stop skips the parts that have not begun if it `may_stop`.
    """
    ir, work = code.ir, code.ir.product([*shape, cost])
    charge(code, work)
    if not is_shared(code, shape, order, cost, ordered):
        with code.guarding_after():
            write(None, ir.constant(0))
        return ir.constant(1)
    most = _most_parts(shape, order, ordered)
    axis = next((a for a in most if most[a] >= _MANY_ROWS), max(most, key=most.__getitem__))
    pairs = (work / (2 * WORK_PER_PART)).at_most(min(MAX_PARTS, most[axis]) // 2)
    parts, team = (pairs * 2).at_least(1), code.load_word(Word.TEAM, ADDRESS)
    is_stoppable = may_stop and not code.is_loop
    part = ir.emit(Opcode.PARALLEL, INT, parts, team, blocks=([],))
    part.low, part.high = 0, parts.high - 1
    with ir.inside(part.blocks[0]), ir.deferring() as deferral:
        start, stop = (shape[axis] * number / parts for number in (part, part + 1))
        with ir.only_if(~code.is_interrupted() if is_stoppable else part >= 0):
            write(IndexWindow(axis, start, stop.at_most(shape[axis])), part)
        with ir.only_if(ir.get(deferral.flag)):
            code.store_word(Word.TROUBLE, ir.constant(1))
    if is_stoppable:
        ir.guard(code.is_interrupted(), ReturnCode.PAUSED)
    if deferral.outcome is not None:
        ir.guard(ir.load(INT, ir.block, Word.TROUBLE).differs(0), deferral.outcome)
    return parts
