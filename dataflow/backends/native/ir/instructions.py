"""The instructions of the IR: typed values in static single assignment, in nested blocks."""

import enum
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

SMALLEST, LARGEST = -(2**63), 2**63 - 1


class MachineType(enum.StrEnum):
    """A value's type, as LLVM spells it. Integers narrower than `INT` exist only in memory."""

    BIT = "i1"
    BYTE = "i8"
    SHORT = "i16"
    HALF_INT = "i32"
    INT = "i64"
    SINGLE = "float"
    DOUBLE = "double"
    ADDRESS = "ptr"
    NOTHING = "void"

    @property
    def is_float(self) -> bool:
        return self in ("float", "double")


class Opcode(enum.IntEnum):
    """What an instruction does. The comments give its operands, and then its detail."""

    CONSTANT = enum.auto()  # ; the number
    BLOCK = enum.auto()  # The address of the function's block of words.

    # These depend on their operands alone.
    ADD = enum.auto()
    SUB = enum.auto()
    MUL = enum.auto()
    DIV = enum.auto()  # Integers round toward zero.
    REM = enum.auto()
    AND = enum.auto()
    OR = enum.auto()
    XOR = enum.auto()
    SHL = enum.auto()
    SHR = enum.auto()
    MIN = enum.auto()  # Floats must not be NaN, and of two zeros it gives either.
    MAX = enum.auto()
    NEG = enum.auto()  # Of a float.
    LT = enum.auto()
    LE = enum.auto()
    EQ = enum.auto()
    SELECT = enum.auto()  # condition, if true, if false
    CONVERT = enum.auto()  # value; whether an integer has a sign
    OFFSET = enum.auto()  # address, bytes
    OVERFLOWS = enum.auto()  # left, right; ADD, SUB or MUL
    MATH = enum.auto()  # floats; the name in C
    ACCUMULATE = enum.auto()  # total, term. A sum that may be taken in any order.

    ALIAS = enum.auto()  # value. The same number, with an interval of its own.
    LOAD = enum.auto()  # address, index
    POLL = enum.auto()  # address. Loads an integer that another thread changes.
    STORE = enum.auto()  # address, index, value
    GET = enum.auto()  # ; the variable
    SET = enum.auto()  # value; the variable
    STACK = enum.auto()  # ; the number of words
    ALLOCATE = enum.auto()  # ; the buffer, whose contents start anew here
    CALL = enum.auto()  # the function's address, arguments
    COPY = enum.auto()  # target, source, bytes

    GUARD = enum.auto()  # condition; the code to return if it holds
    IF = enum.auto()  # condition. Its blocks are for true and for false.
    LOOP = enum.auto()  # ; the fewest and the most trips. It goes on until a BREAK.
    BREAK = enum.auto()  # condition
    RANGE = enum.auto()  # start, stop; a `RangeKind`. Its value is the index.
    PARALLEL = enum.auto()  # parts, the team's address. Its value is the part's number.
    CHARGE = enum.auto()  # nanoseconds; their interval. The time of the loops that follow.
    JOURNAL = enum.auto()  # Its block saves memory, which matters only if a guard follows.


class RangeKind(enum.Enum):
    """What is known of the iterations of a RANGE."""

    ORDERED = enum.auto()
    INDEPENDENT = enum.auto()
    """None of them reads or writes memory that another writes."""


@dataclass(eq=False, slots=True)
class MutableCell:
    """A local variable, which LLVM will turn into registers."""

    type: MachineType


class Applier(Protocol):
    """What makes the instruction for an operator."""

    def apply(self, opcode: Opcode, *operands: "Instr | float") -> "Instr": ...


@dataclass(eq=False, slots=True, repr=False)
class Instr:
    """An instruction, and the value that it gives. Operators on it add further instructions."""

    builder: Applier
    opcode: Opcode
    type: MachineType
    operands: tuple["Instr", ...] = ()
    detail: Any = None
    blocks: tuple[list["Instr"], ...] = ()
    touches: frozenset[Hashable] = frozenset()
    """The memory that it may read or write, by its roots."""
    low: int = SMALLEST
    high: int = LARGEST
    """The interval that an integer or a bit lies in, wherever the builder is now."""
    may_wrap: bool = True

    @property
    def known(self) -> int | None:
        return self.low if self.low == self.high else None

    def __add__(self, other: "Instr | float") -> "Instr":
        return self.builder.apply(Opcode.ADD, self, other)

    def __sub__(self, other: "Instr | float") -> "Instr":
        return self.builder.apply(Opcode.SUB, self, other)

    def __rsub__(self, other: float) -> "Instr":
        return self.builder.apply(Opcode.SUB, other, self)

    def __mul__(self, other: "Instr | float") -> "Instr":
        return self.builder.apply(Opcode.MUL, self, other)

    def __truediv__(self, other: "Instr | float") -> "Instr":
        return self.builder.apply(Opcode.DIV, self, other)

    def __rtruediv__(self, other: float) -> "Instr":
        return self.builder.apply(Opcode.DIV, other, self)

    def __and__(self, other: "Instr | int") -> "Instr":
        return self.builder.apply(Opcode.AND, self, other)

    def __or__(self, other: "Instr | int") -> "Instr":
        return self.builder.apply(Opcode.OR, self, other)

    def __xor__(self, other: "Instr | int") -> "Instr":
        return self.builder.apply(Opcode.XOR, self, other)

    def __invert__(self) -> "Instr":
        return self ^ (1 if self.type is MachineType.BIT else -1)

    def __neg__(self) -> "Instr":
        return self.builder.apply(Opcode.NEG, self) if self.type.is_float else 0 - self

    def __lt__(self, other: "Instr | float") -> "Instr":
        return self.builder.apply(Opcode.LT, self, other)

    def __le__(self, other: "Instr | float") -> "Instr":
        return self.builder.apply(Opcode.LE, self, other)

    def __gt__(self, other: "Instr | float") -> "Instr":
        return self.builder.apply(Opcode.LT, other, self)

    def __ge__(self, other: "Instr | float") -> "Instr":
        return self.builder.apply(Opcode.LE, other, self)

    def equals(self, other: "Instr | float") -> "Instr":
        return self.builder.apply(Opcode.EQ, self, other)

    def differs(self, other: "Instr | float") -> "Instr":
        return ~self.equals(other)

    def at_least(self, other: "Instr | int") -> "Instr":
        return self.builder.apply(Opcode.MAX, self, other)

    def at_most(self, other: "Instr | int") -> "Instr":
        return self.builder.apply(Opcode.MIN, self, other)

    def select(self, if_true: "Instr | float", if_false: "Instr | float") -> "Instr":
        return self.builder.apply(Opcode.SELECT, self, if_true, if_false)

    def __bool__(self) -> bool:
        raise TypeError("An instruction's value is not known until its code runs.")


def walk(block: list[Instr]) -> Iterator[Instr]:
    """A block's instructions in order, each before those inside it."""
    for instr in block:
        yield instr
        for inner in instr.blocks:
            yield from walk(inner)
