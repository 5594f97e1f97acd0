"""What stands for a value while nodes are being translated."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dataflow.backends.native.ir.builder import ADDRESS, BIT, DOUBLE, INT, IRBuilder
from dataflow.backends.native.ir.instructions import Instr, MachineType
from dataflow.backends.native.kinds import (
    NUMBERS,
    ArrayLayout,
    DType,
    Fetch,
    NativeType,
    NoNativeForm,
)

PerAxis = tuple[Instr, ...]
"""A length, a stride or an index for each axis."""

_MAX_STRIDE = 2**40


class MemoryRoot(NamedTuple):
    """Where memory comes from: an array that Python gives, or one op's buffer."""

    key: Hashable
    is_buffer: bool


@dataclass(frozen=True, eq=False)
class Scalar:
    """A number: its type in Python, and its value, or the two parts of a complex one."""

    type: type
    value: Instr
    imag: Instr | None = None
    literal: Any = None
    """The number itself, if it is a constant of the graph."""

    @property
    def dtype(self) -> DType:
        return NUMBERS[self.type]

    @property
    def parts(self) -> list[Instr]:
        return [self.value] if self.imag is None else [self.value, self.imag]


@dataclass(frozen=True, eq=False)
class OpaqueRef:
    """An object that native code can only pass on, by its number in a table."""

    type: type
    number: Instr
    fetch: Fetch | None = None


@dataclass(frozen=True, eq=False)
class ArraySymbol:
    """What all arrays have."""

    dtype: DType
    shape: PerAxis

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def most_elements(self) -> int:
        return math.prod(length.high for length in self.shape)

    @property
    def steps(self) -> tuple[int, ...]:
        """Numbers that rank its axes as its strides do. They are 0 where it is broadcast."""
        raise NotImplementedError

    @property
    def order(self) -> tuple[int, ...]:
        """Its axes, with the one along which memory is closest together last."""
        steps = self.steps
        placed = iter(sorted((a for a in range(self.ndim) if steps[a]), key=lambda a: -steps[a]))
        return tuple(next(placed) if steps[axis] else axis for axis in range(self.ndim))


class Subscript(NamedTuple):
    """An integer index along one axis: `base + offset`."""

    axis: int
    base: Instr | None
    offset: int


class Cut(NamedTuple):
    """The first indexing that led to a view."""

    array: "Stored"
    subscripts: frozenset[Subscript]


@dataclass(frozen=True, eq=False)
class Stored(ArraySymbol):
    """An array whose elements are in memory. Its strides count elements."""

    address: Instr
    strides: PerAxis
    roots: frozenset[MemoryRoot]
    is_writable: bool = True
    cut: Cut | None = None

    @property
    def steps(self) -> tuple[int, ...]:
        pairs = zip(self.strides, self.shape, strict=True)
        return tuple(max(-stride.low, stride.high) * (n.high > 1) for stride, n in pairs)


@dataclass(frozen=True, eq=False)
class Formula(ArraySymbol):
    """An array whose elements are computed where they are used. That is how ops are fused."""

    at: Callable[[PerAxis], Scalar]
    spacing: tuple[int, ...]
    """The `steps` that NumPy's array would have."""
    cost: Instr
    """About how many instructions an element takes."""
    reads: tuple[tuple[Stored, bool], ...] = ()
    """The memory that it depends on, and whether each element needs only the one at its index."""
    may_fail: bool = False
    """It has a guard, so that every element must be computed."""
    cuts: frozenset[tuple[int, int]] = frozenset()
    """The (axis, index) pairs at which it changes. Loops that are split there can be vectorized."""

    @property
    def steps(self) -> tuple[int, ...]:
        return self.spacing


@dataclass(frozen=True, eq=False)
class MaskedElements:
    """`dense[mask]`, with the elements still in their places."""

    mask: ArraySymbol
    dense: ArraySymbol


@dataclass(frozen=True, eq=False)
class Items:
    """What a `for` loop goes through."""

    count: Instr
    item: Callable[[Instr], Any]
    is_iterator: bool = True


@dataclass(frozen=True, eq=False)
class TaggedUnion:
    """A value whose kind is only known as the code runs: that of the option numbered `tag`."""

    tag: Instr
    options: tuple[Scalar | OpaqueRef | Stored, ...]


def held_as(dtype: DType) -> MachineType:
    """The type of a number in a register, or of each part of a complex one."""
    if dtype.kind in "fc":
        return MachineType.SINGLE if dtype.char in "fF" else DOUBLE
    return BIT if dtype.kind == "b" else INT


def field_types(kind: NativeType) -> list[MachineType]:
    """The registers that a value of this kind takes."""
    if isinstance(kind, ArrayLayout):
        return [ADDRESS, *[INT] * (len(kind.varying) + kind.strides.count(None))]
    if kind not in NUMBERS:
        return [INT]
    return [held_as(NUMBERS[kind])] * (2 if NUMBERS[kind].kind == "c" else 1)


def fields_of(symbol: Scalar | OpaqueRef | Stored, kind: NativeType) -> list[Instr]:
    """What those registers hold. The kind must cover the symbol's own."""
    if not isinstance(symbol, Stored):
        return symbol.parts if isinstance(symbol, Scalar) else [symbol.number]
    assert isinstance(kind, ArrayLayout)
    strides = (x for x, fixed in zip(symbol.strides, kind.strides, strict=True) if fixed is None)
    return [symbol.address, *(symbol.shape[axis] for axis in sorted(kind.varying)), *strides]


def from_fields(
    ir: IRBuilder, kind: NativeType, fields: Sequence[Instr], roots: frozenset[MemoryRoot]
) -> Scalar | OpaqueRef | Stored:
    """The opposite. The fields must be new values, as it sets their intervals."""
    first, rest = fields[0], iter(fields[1:])

    def varying(low: int, high: int) -> Instr:
        value = next(rest)
        value.low, value.high = low, high
        return value

    if isinstance(kind, ArrayLayout):
        lengths = enumerate(kind.shape)
        shape = tuple(varying(0, n) if a in kind.varying else ir.constant(n) for a, n in lengths)
        strides = tuple(
            varying(-_MAX_STRIDE, _MAX_STRIDE) if x is None else ir.constant(x)
            for x in kind.strides
        )
        return Stored(kind.dtype, shape, first, strides, roots, kind.is_writable)
    if kind not in NUMBERS:
        return OpaqueRef(kind, first)
    if NUMBERS[kind].kind in "iu":
        first.low, first.high = integer_range(NUMBERS[kind])
    return Scalar(kind, first, next(rest, None))


def kind_of_symbol(symbol: Any) -> NativeType:
    if isinstance(symbol, Scalar | OpaqueRef):
        return symbol.type
    if not isinstance(symbol, Stored):
        raise NoNativeForm("a variable holds a tuple, a list or an iterator")
    axes = zip(symbol.strides, symbol.shape, strict=True)
    return ArrayLayout(
        symbol.dtype,
        tuple(length.high for length in symbol.shape),
        tuple(stride.known if length.high > 1 else 0 for stride, length in axes),
        symbol.is_writable,
        frozenset(axis for axis, length in enumerate(symbol.shape) if length.known is None),
    )


def integer_range(dtype: DType) -> tuple[int, int]:
    half = 2 ** (8 * dtype.itemsize - 1)
    return (0, 2 * half - 1) if dtype.kind == "u" else (-half, half - 1)


def example(symbol: Any) -> Any:
    """A real value of the same type. NumPy itself then says what an op's result type is."""
    if isinstance(symbol, Scalar):
        known = symbol.value.known if symbol.type is int else None
        return symbol.type(1) if known is None else known
    if isinstance(symbol, MaskedElements):
        return np.ones(1, symbol.dense.dtype)
    if isinstance(symbol, ArraySymbol):
        return np.ones((1,) * symbol.ndim, symbol.dtype)
    if is_none(symbol):
        return None
    raise NoNativeForm("an operand is neither a number nor a plain array of numbers")


def is_none(symbol: Any) -> bool:
    return symbol is None or (isinstance(symbol, OpaqueRef) and symbol.type is type(None))


def integer(symbol: Any) -> Instr:
    if not isinstance(symbol, Scalar) or symbol.dtype.kind not in "iu":
        raise NoNativeForm("an index or a count is not an integer")
    return symbol.value
