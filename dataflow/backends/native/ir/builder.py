"""Builds IR. It folds constants, merges equal instructions and tracks intervals as it goes."""

import contextlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from dataflow.backends.native.ir import intervals
from dataflow.backends.native.ir.instructions import (
    Instr,
    MachineType,
    MutableCell,
    Opcode,
    RangeKind,
)

BIT, INT, ADDRESS = MachineType.BIT, MachineType.INT, MachineType.ADDRESS
NOTHING, DOUBLE = MachineType.NOTHING, MachineType.DOUBLE

_TESTS = Opcode.LT, Opcode.LE, Opcode.EQ
_COMMUTATIVE = Opcode.ADD, Opcode.MUL, Opcode.AND, Opcode.OR, Opcode.XOR, Opcode.EQ
_DERIVED = range(Opcode.ADD, Opcode.ACCUMULATE + 1)


@dataclass
class _Scope:
    """A block that is being built, and what holds only inside it."""

    block: list[Instr]
    numbered: list[Hashable] = field(default_factory=list)
    """The keys to forget at its end."""
    narrowed: list[tuple[Instr, int, int]] = field(default_factory=list)
    """The intervals to put back at its end."""


@dataclass
class Deferral:
    """The guards of a loop that must stay one straight line, to be vectorized."""

    flag: MutableCell
    outcome: int | None = None
    """What the first of them returns."""


class IRBuilder:
    """One function: its `prologue`, its `body`, and the `epilogue` that a guard leaves through."""

    def __init__(self) -> None:
        self.prologue: list[Instr] = []
        self.body: list[Instr] = []
        self.epilogue: list[Instr] = []
        self.block = Instr(self, Opcode.BLOCK, ADDRESS)
        self.deferral: Deferral | None = None
        self._scope = _Scope(self.body)
        self._numbered: dict[Hashable, Any] = {}
        self._constants: dict[Hashable, Instr] = {}

    # Values.

    def constant(self, value: float, type: MachineType = INT) -> Instr:
        number = float(value) if type is not INT and type.is_float else int(value)
        if (key := number if type is INT else (type, repr(number))) not in self._constants:
            made = self._constants[key] = Instr(self, Opcode.CONSTANT, type, detail=number)
            if type in (INT, BIT):
                made.low = made.high = int(number)
        return self._constants[key]

    def settled(self, value: Instr) -> Instr:
        """A constant in place of a value that has turned out to be one."""
        is_open = value.low != value.high or value.opcode is Opcode.CONSTANT
        return value if is_open else self.constant(value.low, value.type)

    def apply(self, opcode: Opcode, *operands: Instr | float) -> Instr:
        """An operator. Python's numbers take the type of the other operands."""
        sides = operands[opcode is Opcode.SELECT :]
        typed = sides[0] if isinstance(sides[0], Instr) else sides[-1]
        type = typed.type if isinstance(typed, Instr) else INT
        values = [x if isinstance(x, Instr) else self.constant(x, type) for x in operands]
        return self.derive(opcode, BIT if opcode in _TESTS else type, *values)

    def derive(self, opcode: Opcode, type: MachineType, *given: Instr, detail: Any = None) -> Instr:
        """An instruction that depends on its operands alone."""
        operands = tuple(map(self.settled, given))
        if opcode in _COMMUTATIVE and operands[0].known is not None:
            operands = operands[::-1]
        interval = intervals.exact(opcode, type, operands, detail)
        if interval[0] == interval[1] and intervals.fits(interval):
            return self.constant(interval[0], type)
        if (simpler := _simplified(opcode, operands)) is not None:
            return simpler
        value: Instr | None = self.recall(key := (opcode, type, operands, detail))
        if value is None:
            value = self.remember(key, self.emit(opcode, type, *operands, detail=detail))
            value.may_wrap = not intervals.fits(interval)
        if intervals.fits(interval):
            self.assume(value, *interval)
        return self.settled(value)

    def math(self, name: str, *operands: Instr) -> Instr:
        return self.derive(Opcode.MATH, operands[0].type, *operands, detail=name)

    def convert(self, value: Instr, type: MachineType, *, is_signed: bool = True) -> Instr:
        if value.type is type:
            return value
        if value.known is not None and type is DOUBLE:
            return self.constant(value.known, type)
        return self.derive(Opcode.CONVERT, type, value, detail=is_signed and value.type is not BIT)

    def offset(self, address: Instr, size: Instr) -> Instr:
        return address if size.known == 0 else self.derive(Opcode.OFFSET, ADDRESS, address, size)

    def product(self, factors: Any) -> Instr:
        result = self.constant(1)
        for factor in factors:
            result *= factor
        return result

    # What is known in the present block.

    def recall(self, key: Hashable) -> Any:
        return self._numbered.get(key)

    def remember(self, key: Hashable, value: Any) -> Any:
        self._numbered[key] = value
        self._scope.numbered.append(key)
        return value

    def assume(self, value: Instr, low: int, high: int) -> None:
        """Narrow an interval until this block ends. An empty one is of code that never runs."""
        low, high = max(low, value.low), min(high, value.high)
        if low <= high and (low, high) != (value.low, value.high):
            self._scope.narrowed.append((value, value.low, value.high))
            value.low, value.high = low, high
            for operand, interval in intervals.implied(value):
                self.assume(operand, *interval)

    def sources(self, value: Instr) -> list[Instr]:
        """A value and all that it is derived from, each after its operands."""
        found: dict[Instr, None] = {}

        def visit(instr: Instr) -> None:
            if instr not in found and instr.known is None:
                for operand in instr.operands if is_derived(instr) else ():
                    visit(operand)
                found[instr] = None

        visit(value)
        return [*found]

    def refresh(self, value: Instr) -> Instr:
        """Work a value's interval out again, as those of its sources have been narrowed."""
        for instr in filter(is_derived, self.sources(value)):
            interval = intervals.exact(instr.opcode, instr.type, instr.operands, instr.detail)
            if intervals.fits(interval):
                self.assume(instr, *interval)
        return self.settled(value)

    # Statements.

    def emit(self, opcode: Opcode, type: MachineType, *operands: Instr, **more: Any) -> Instr:
        instr = Instr(self, opcode, type, tuple(map(self.settled, operands)), **more)
        instr.low, instr.high = intervals.widest(type)
        self._scope.block.append(instr)
        return instr

    def cell(self, first: Instr) -> MutableCell:
        self.set(cell := MutableCell(first.type), first)
        return cell

    def get(self, cell: MutableCell) -> Instr:
        return self.emit(Opcode.GET, cell.type, detail=cell)

    def set(self, cell: MutableCell, value: Instr) -> None:
        assert cell.type is value.type
        self.emit(Opcode.SET, NOTHING, value, detail=cell)

    def load(self, type: MachineType, address: Instr, index: Instr | int, **more: Any) -> Instr:
        index = index if isinstance(index, Instr) else self.constant(index)
        return self.emit(Opcode.LOAD, type, address, index, **more)

    def store(self, address: Instr, index: Instr | int, value: Instr, **more: Any) -> None:
        index = index if isinstance(index, Instr) else self.constant(index)
        self.emit(Opcode.STORE, NOTHING, address, index, value, **more)

    def guard(self, trouble: Instr, outcome: int) -> None:
        """Return if there is trouble. Under `deferring`, the code that follows still runs."""
        if trouble.known == 0:
            return
        if deferral := self.deferral:
            deferral.outcome = outcome if deferral.outcome is None else deferral.outcome
            self.set(deferral.flag, self.get(deferral.flag) | trouble)
        else:
            self.emit(Opcode.GUARD, NOTHING, trouble, detail=outcome)
            self.assume(trouble, 0, 0)

    def charge(self, nanoseconds: Instr) -> None:
        self.emit(Opcode.CHARGE, NOTHING, nanoseconds, detail=(nanoseconds.low, nanoseconds.high))

    def break_if(self, condition: Instr) -> None:
        self.emit(Opcode.BREAK, NOTHING, condition)
        self.assume(condition, 0, 0)

    # Blocks.

    @contextlib.contextmanager
    def inside(self, block: list[Instr], *, is_apart: bool = False) -> Iterator[None]:
        """Build into a block. One that `is_apart` can use no value of the blocks around it."""
        outer, numbered, scope = self._scope, self._numbered, _Scope(block)
        self._scope, self._numbered = scope, {} if is_apart else numbered
        try:
            yield
        finally:
            for key in scope.numbered:
                del self._numbered[key]
            self._scope, self._numbered = outer, numbered
            for value, low, high in reversed(scope.narrowed):
                value.low, value.high = low, high

    def branch(self, condition: Instr) -> Instr:
        return self.emit(Opcode.IF, NOTHING, condition, blocks=([], []))

    @contextlib.contextmanager
    def side(self, branch: Instr, truth: bool) -> Iterator[None]:
        with self.inside(branch.blocks[not truth]):
            self.assume(branch.operands[0], truth, truth)
            yield

    def only_if(self, condition: Instr) -> contextlib.AbstractContextManager[None]:
        return self.side(self.branch(condition), True)

    def loop(self, fewest: float, most: float) -> contextlib.AbstractContextManager[None]:
        loop = self.emit(Opcode.LOOP, NOTHING, detail=(fewest, most), blocks=([],))
        return self.inside(loop.blocks[0])

    @contextlib.contextmanager
    def count(
        self, start: Instr, stop: Instr, kind: RangeKind = RangeKind.ORDERED
    ) -> Iterator[Instr]:
        """Gives the index of a loop from `start` up to `stop`."""
        index = self.emit(Opcode.RANGE, INT, start, stop, detail=kind, blocks=([],))
        index.low, index.high = start.low, max(start.low, stop.high - 1)
        with self.inside(index.blocks[0]):
            yield self.settled(index)

    @contextlib.contextmanager
    def deferring(self) -> Iterator[Deferral]:
        """Gather the guards inside into one flag, which the caller must then act on."""
        outer, self.deferral = self.deferral, Deferral(self.cell(self.constant(0, BIT)))
        try:
            yield self.deferral
        finally:
            self.deferral = outer


def is_derived(instr: Instr) -> bool:
    return instr.opcode in _DERIVED


def _simplified(opcode: Opcode, operands: tuple[Instr, ...]) -> Instr | None:
    """An equal value that is simpler. Sums of integers keep their constant outermost."""
    a, b = operands[0], operands[-1]
    if opcode is Opcode.SELECT:
        return operands[2 - a.known] if a.known is not None else b if b is operands[1] else None
    if a.type not in (INT, BIT) or len(operands) != 2:
        return None
    if opcode in (Opcode.MIN, Opcode.MAX):
        small, large = (a, b) if a.high <= b.low else (b, a)
        is_decided = small.high <= large.low or a is b
        return (small if opcode is Opcode.MIN else large) if is_decided else None
    ones = 1 if a.type is BIT else -1
    neutral = {Opcode.MUL: 1, Opcode.DIV: 1, Opcode.AND: ones}.get(opcode, 0)
    if b.known == neutral and opcode not in (*_TESTS, Opcode.REM, Opcode.OVERFLOWS):
        return a
    if opcode is Opcode.XOR and a.opcode is Opcode.XOR and a.operands[1] is b:
        return a.operands[0]
    if opcode not in (Opcode.ADD, Opcode.SUB):
        return None
    (x, m), (y, n) = split_constant(a), split_constant(b)
    total = m + n if opcode is Opcode.ADD else m - n
    if abs(total) > 2**62:
        return None
    if x is y and x is not None and opcode is Opcode.SUB:
        return a.builder.apply(Opcode.ADD, 0, total)
    if x is not None and y is None:
        return x + total if m or opcode is Opcode.SUB else None
    if x is not None and y is not None and (m or n):
        return a.builder.apply(opcode, x, y) + total
    return total - y if y is not None and n and opcode is Opcode.SUB else None


def split_constant(value: Instr) -> tuple[Instr | None, int]:
    """A value as another one plus a constant."""
    if value.known is not None:
        return None, value.known
    if value.opcode is Opcode.ADD and (constant := value.operands[1].known) is not None:
        return value.operands[0], constant
    return value, 0
