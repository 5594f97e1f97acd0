"""What stands for a value while a loop is being written, and the kinds that code is made for."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dataflow.ops.library.syntax import Missing

DType = np.dtype[Any]
BOOL, INT, FLOAT = np.dtype(bool), np.dtype(np.int64), np.dtype(np.float64)

# Every integer type here fits in an int64, which is how native code holds it.
DTYPES = frozenset(map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "f4", "f8"]))
PYTHON_NUMBERS: dict[type, DType] = {bool: BOOL, int: INT, float: FLOAT}
NUMBERS: dict[type, DType] = PYTHON_NUMBERS | {dtype.type: dtype for dtype in DTYPES}
SINGLETONS = type(None), Missing

Fetch = Callable[[Sequence[Any]], Any]
"""Gets an object that the loop does not rebind, given its variables and invariants."""

Length = int | str
"""A number, or the name of a local that holds it."""


class NoNativeForm(Exception):
    """Native code would not be sure to equal the default path here, or to beat it."""

    is_located = False


@dataclass(frozen=True)
class ArrayLayout:
    """An array's kind. Strides count elements."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_writable: bool


NativeType = ArrayLayout | type
"""A layout, the type of a number or of a singleton, or `object` for all else."""


@dataclass(frozen=True)
class Scalar:
    """A number in native code: its type, and the source text that gives it."""

    type: type
    text: str
    known: int | None = None
    """Its value, if it is a constant Python integer."""

    @property
    def dtype(self) -> DType:
        return NUMBERS[self.type]


@dataclass(frozen=True)
class OpaqueRef:
    """An object that native code can only pass on, by its number in a table."""

    type: type
    text: str
    fetch: Fetch | None = None


@dataclass(frozen=True)
class Position:
    """An index along one axis, and the range that it stays in, if that is known."""

    text: str
    span: range | None = None


@dataclass(eq=False)
class Array:
    """Elements in memory, or else a `formula` for them that its one user will evaluate."""

    dtype: DType
    shape: tuple[Length, ...]
    bounds: tuple[int, ...]
    """The most that each length can be."""
    text: str = ""
    """The address of its first element."""
    strides: tuple[int, ...] = ()
    is_writable: bool = True
    formula: Callable[[Sequence[Position]], str] | None = None
    cuts: frozenset[int] = frozenset()
    """Where along the last axis the formula changes. Loops split there can be vectorized."""

    @property
    def size(self) -> int:
        return math.prod(self.bounds)


@dataclass(frozen=True)
class Items:
    """What a `for` loop goes through."""

    count: str
    item: Callable[[str], Any]
    is_iterator: bool = True


@dataclass(frozen=True)
class TaggedUnion:
    """A value whose kind is only known as the loop runs: that of the option numbered `tag`."""

    tag: str
    options: tuple[Scalar | OpaqueRef | Array, ...]


def kind_of(value: Any) -> NativeType:
    kind = type(value)
    is_plain = kind is np.ndarray and value.dtype.type in NUMBERS and value.dtype.isnative
    if is_plain and value.size and value.flags.aligned:
        strides = tuple(stride // value.itemsize for stride in value.strides)
        return ArrayLayout(value.dtype, value.shape, strides, value.flags.writeable)
    if kind is int and not -(2**63) <= value < 2**63:
        return object
    return kind if kind in NUMBERS or kind in SINGLETONS else object


def symbol(kind: NativeType, text: str, fetch: Fetch | None = None) -> Scalar | OpaqueRef | Array:
    if isinstance(kind, ArrayLayout):
        return Array(kind.dtype, kind.shape, kind.shape, text, kind.strides, kind.is_writable)
    return Scalar(kind, text) if kind in NUMBERS else OpaqueRef(kind, text, fetch)


def kind_of_symbol(value: Any) -> NativeType:
    if isinstance(value, Scalar | OpaqueRef):
        return value.type
    if isinstance(value, Array) and value.shape == value.bounds:
        return ArrayLayout(value.dtype, value.bounds, value.strides, value.is_writable)
    raise NoNativeForm("a variable holds a tuple, an iterator or an array of changing length")


def held_as(kind: NativeType) -> DType:
    """The type of the local for a value. An array's holds its address."""
    dtype = NUMBERS.get(kind, INT) if isinstance(kind, type) else INT
    return INT if dtype.kind in "iu" else dtype


def example(value: Any) -> Any:
    """A real value of the same type. NumPy itself then says what an op's result type is."""
    if isinstance(value, Scalar):
        return value.type(1) if value.known is None else value.known
    if isinstance(value, Array):
        return np.ones((1,) * len(value.shape), value.dtype)
    if isinstance(value, OpaqueRef) and value.type is type(None):
        return None
    raise NoNativeForm("an operand is neither a real number nor a plain array of them")


def known(value: Any) -> int:
    if not isinstance(value, Scalar) or value.known is None:
        raise NoNativeForm("an axis, a step or a length is not a constant integer")
    return value.known


def is_none(value: Any) -> bool:
    return value is None or (isinstance(value, OpaqueRef) and value.type is type(None))


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
