"""The passes over the IR. Each changes a block in place, or only reads it."""

from collections.abc import Hashable, Iterable, Mapping

from dataflow.backends.native.ir.builder import IRBuilder, is_derived
from dataflow.backends.native.ir.instructions import Instr, MutableCell, Opcode, walk

_REPEATING = Opcode.LOOP, Opcode.RANGE, Opcode.PARALLEL
_UNOBSERVABLE = Opcode.LOAD, Opcode.GET, Opcode.POLL, Opcode.STACK, Opcode.CHARGE

# Rough times of single instructions. Loops over arrays come with a CHARGE of their own.
_NANOSECONDS = {Opcode.MATH: 8.0, Opcode.DIV: 2.0, Opcode.REM: 8.0, Opcode.CALL: 10.0}
_LEAST_NANOSECONDS = 0.2
_NEGLIGIBLE = 10_000


def remove_unused(blocks: Iterable[list[Instr]]) -> None:
    """Drop the values that nothing uses, such as the operands of checks that intervals removed."""
    used: set[Instr] = set()

    def sweep(block: list[Instr]) -> None:
        kept = []
        for instr in reversed(block):
            for inner in reversed(instr.blocks):
                sweep(inner)
            is_idle = is_derived(instr) or instr.opcode in _UNOBSERVABLE
            if instr in used or not is_idle:
                used.update(instr.operands)
                kept.append(instr)
        block[:] = reversed(kept)

    for block in reversed([*blocks]):
        sweep(block)


def drop_needless_journals(block: list[Instr], may_leave_later: bool = False) -> bool:
    """Memory needs saving only if a guard may fail after it is written.

    Returns whether one may fail from the start of the block on.
    """
    kept = []
    for instr in reversed(block):
        if instr.opcode is Opcode.JOURNAL and not may_leave_later:
            continue
        kept.append(instr)
        if instr.opcode is Opcode.GUARD or (instr.opcode in _REPEATING and has_guard([instr])):
            may_leave_later = True
        if instr.opcode is not Opcode.JOURNAL:
            sides = [drop_needless_journals(inner, may_leave_later) for inner in instr.blocks]
            may_leave_later = any([may_leave_later, *sides])
    block[:] = reversed(kept)
    return may_leave_later


def has_guard(block: list[Instr]) -> bool:
    """A journal's own guard, that it is full, does not count."""
    others = (instr for instr in block if instr.opcode is not Opcode.JOURNAL)
    return any(x.opcode is Opcode.GUARD or any(map(has_guard, x.blocks)) for x in others)


def duration(block: list[Instr]) -> tuple[float, float]:
    """About how many nanoseconds a block takes, at least and at most."""
    durations = [*map(_duration, block)]
    return sum(least for least, _ in durations), sum(most for _, most in durations)


def _duration(instr: Instr) -> tuple[float, float]:
    if instr.opcode is Opcode.CHARGE:
        return max(0, instr.detail[0]), instr.detail[1]
    if instr.opcode is Opcode.IF:
        sides = [*map(duration, instr.blocks)]
        return min(least for least, _ in sides), max(most for _, most in sides)
    if instr.opcode is Opcode.LOOP:
        least, most = duration(instr.blocks[0])
        return least * instr.detail[0], most * (instr.detail[1] + 1)
    return (_NANOSECONDS.get(instr.opcode, _LEAST_NANOSECONDS),) * 2


def meter(ir: IRBuilder, block: list[Instr], spent: MutableCell, limit: int, outcome: int) -> None:
    """Have a block add up its nanoseconds in `spent`, and leave once they pass the limit."""

    def charge(cost: Instr | int) -> None:
        with ir.inside(block, is_apart=True):
            ir.set(spent, total := ir.get(spent) + cost)
            ir.guard(total > limit, outcome)

    instrs, durations = [*block], [_duration(instr)[1] for instr in block]
    block.clear()
    charge(1 + int(sum(most for most in durations if most <= _NEGLIGIBLE)))
    for instr, most in zip(instrs, durations, strict=True):
        if most > _NEGLIGIBLE and instr.opcode is Opcode.CHARGE:
            charge(instr.operands[0])
        for inner in instr.blocks if most > _NEGLIGIBLE else ():
            meter(ir, inner, spent, limit, outcome)
        block.append(instr)


def place_buffers(block: list[Instr], sizes: Mapping[Hashable, int]) -> dict[Hashable, int]:
    """Offsets in one arena, at which buffers that are never live at once share memory."""
    lives: dict[Hashable, tuple[int, int]] = {}
    clock = 0

    def visit(block: list[Instr]) -> set[Hashable]:
        nonlocal clock
        touched: set[Hashable] = set()
        for instr in block:
            clock += 1
            started, here = clock, set(instr.touches)
            if instr.opcode is Opcode.ALLOCATE and instr.detail in sizes:
                lives[instr.detail] = clock, clock
            for inner in instr.blocks:
                here |= visit(inner)
            # A buffer from before a loop lives until that loop ends.
            lives.update(
                {x: (lives[x][0], clock) for x in here if x in lives and lives[x][0] < started}
            )
            touched |= here
        return touched

    visit(block)
    offsets: dict[Hashable, int] = {}
    for buffer in sorted(lives, key=sizes.__getitem__, reverse=True):
        first, last = lives[buffer]
        rivals = [x for x in offsets if lives[x][0] <= last and first <= lives[x][1]]
        offset = 0
        for rival in sorted(rivals, key=offsets.__getitem__):
            if offsets[rival] < offset + sizes[buffer]:
                offset = max(offset, offsets[rival] + sizes[rival])
        offsets[buffer] = offset
    return offsets


def free_values(instr: Instr) -> list[Instr]:
    """The values from outside that an instruction's blocks use."""
    inside = [x for block in instr.blocks for x in walk(block)]
    local = {instr, *inside}
    used = (operand for x in inside for operand in x.operands)
    return [*{x: None for x in used if x not in local and x.opcode is not Opcode.CONSTANT}]
