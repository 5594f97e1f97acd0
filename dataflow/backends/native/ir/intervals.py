"""Interval analysis: the range of an integer or a bit, from those of its operands.

It is what removes bounds checks and overflow checks, and with them the need for a journal.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dataflow.backends.native.ir.instructions import LARGEST, SMALLEST, Instr, MachineType, Opcode

Interval = tuple[int, int]

ANY: Interval = SMALLEST, LARGEST
_WIDTHS = {MachineType.BIT: 1, MachineType.BYTE: 8, MachineType.SHORT: 16, MachineType.HALF_INT: 32}


def _toward_zero(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_MONOTONIC: dict[Opcode, Callable[[int, int], int]] = {
    Opcode.ADD: operator.add,
    Opcode.SUB: operator.sub,
    Opcode.MUL: operator.mul,
    Opcode.MIN: min,
    Opcode.MAX: max,
    Opcode.LT: operator.lt,
    Opcode.LE: operator.le,
    Opcode.DIV: _toward_zero,
    Opcode.SHL: operator.lshift,
    Opcode.SHR: operator.rshift,
}
"""Their extremes lie at the corners of their operands' intervals."""
_BITWISE = {Opcode.AND: operator.and_, Opcode.OR: operator.or_, Opcode.XOR: operator.xor}


def widest(type: MachineType) -> Interval:
    return (0, 1) if type is MachineType.BIT else ANY


def fits(interval: Interval) -> bool:
    return interval[0] >= SMALLEST and interval[1] <= LARGEST


def exact(opcode: Opcode, type: MachineType, operands: Sequence[Instr], detail: Any) -> Interval:
    """The result's interval in unbounded arithmetic. If it does not `fit`, the result may wrap."""
    first, unknown = operands[0], (0, 1) if type is MachineType.BIT else (2 * SMALLEST, 2 * LARGEST)
    if type not in (MachineType.INT, MachineType.BIT):
        return unknown
    if opcode is Opcode.CONVERT and (width := _WIDTHS.get(first.type, 0)) > 1:
        return (-(2 ** (width - 1)), 2 ** (width - 1) - 1) if detail else (0, 2**width - 1)
    if first.type not in (MachineType.INT, MachineType.BIT):
        return unknown
    if opcode is Opcode.CONVERT:
        return first.low, first.high
    if opcode is Opcode.SELECT:
        sides = operands[1:] if first.known is None else [operands[2 - first.known]]
        return min(side.low for side in sides), max(side.high for side in sides)
    if opcode is Opcode.OVERFLOWS:
        return (0, 0) if fits(exact(detail, MachineType.INT, operands, None)) else unknown
    return _of_binary(opcode, first, operands[1]) or unknown


def _of_binary(opcode: Opcode, a: Instr, b: Instr) -> Interval | None:
    if opcode is Opcode.EQ:
        if a is b or (a.known is not None and a.known == b.known):
            return 1, 1
        return (0, 0) if a.high < b.low or b.high < a.low else None
    if opcode in (Opcode.DIV, Opcode.REM) and b.low <= 0 <= b.high:
        return None
    if opcode in (Opcode.SHL, Opcode.SHR) and not 0 <= b.low <= b.high < 64:
        return None
    if opcode is Opcode.REM:
        most = max(abs(b.low), abs(b.high)) - 1
        return -most * (a.low < 0), most * (a.high > 0)
    if opcode in _MONOTONIC:
        f = _MONOTONIC[opcode]
        corners = f(a.low, b.low), f(a.low, b.high), f(a.high, b.low), f(a.high, b.high)
        return int(min(corners)), int(max(corners))
    if a.known is not None and b.known is not None:
        return (_BITWISE[opcode](a.known, b.known),) * 2
    if opcode is Opcode.AND:
        return (0, min(x.high for x in (a, b) if x.low >= 0)) if max(a.low, b.low) >= 0 else None
    if min(a.low, b.low) < 0:
        return None
    return max(a.low, b.low) * (opcode is Opcode.OR), 2 ** max(a.high, b.high).bit_length() - 1


def implied(value: Instr) -> Iterator[tuple[Instr, Interval]]:
    """What follows for a value's operands, now that its own interval has been narrowed."""
    opcode, truth = value.opcode, value.known
    if len(value.operands) != 2 or value.operands[0].type not in (MachineType.INT, MachineType.BIT):
        return
    a, b = value.operands
    if opcode is Opcode.ADD and not value.may_wrap and b.known is not None:
        yield a, (value.low - b.known, value.high - b.known)
    elif truth is None or value.type is not MachineType.BIT:
        return
    elif opcode is Opcode.XOR and b.known is not None:
        yield a, (truth ^ b.known,) * 2
    elif opcode is (Opcode.AND if truth else Opcode.OR):
        yield from ((a, (truth, truth)), (b, (truth, truth)))
    elif opcode is Opcode.EQ and truth:
        yield from ((a, (b.low, b.high)), (b, (a.low, a.high)))
    elif opcode is Opcode.EQ and b.known is not None:
        yield a, (a.low + (a.low == b.known), a.high - (a.high == b.known))
    elif opcode in (Opcode.LT, Opcode.LE):
        small, large = (a, b) if truth else (b, a)
        gap = (opcode is Opcode.LT) == bool(truth)
        yield from ((small, (SMALLEST, large.high - gap)), (large, (small.low + gap, LARGEST)))
