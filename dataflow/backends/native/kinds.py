"""The kinds of value that native code is made for, and those of real objects."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dataflow.graph.nodes import Node
from dataflow.ops.library.syntax import Missing

DType = np.dtype[Any]
BOOL, INT64 = np.dtype(bool), np.dtype(np.int64)
FLOAT64, COMPLEX128 = np.dtype(np.float64), np.dtype(np.complex128)

# Every integer type here fits in an int64, which is how native code holds it.
_CODES = "?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "f4", "f8", "c8", "c16"
PYTHON_NUMBERS: dict[type, DType] = {bool: BOOL, int: INT64, float: FLOAT64, complex: COMPLEX128}
NUMBERS: dict[type, DType] = PYTHON_NUMBERS | {x.type: x for x in map(np.dtype, _CODES)}
SINGLETONS = type(None), Missing

Fetch = Callable[[Sequence[Any]], Any]
"""Gets an object that native code does not rebind, given the values that it starts from."""


class NoNativeForm(Exception):
    """Native code would not be sure to equal the default path here, or to beat it."""

    node: Node | None = None
    """The op at fault, once the message names it."""


@dataclass(frozen=True)
class ArrayLayout:
    """An array's kind. Strides count elements, and are `None` where they vary."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int | None, ...]
    is_writable: bool
    varying: frozenset[int] = frozenset()
    """The axes for which `shape` has only the most that their length can be."""

    def is_like(self, other: "NativeType") -> bool:
        """Whether they differ in lengths and strides at most."""
        return (
            isinstance(other, ArrayLayout)
            and (self.dtype, self.is_writable) == (other.dtype, other.is_writable)
            and len(self.shape) == len(other.shape)
        )

    def joined(self, other: "ArrayLayout") -> "ArrayLayout":
        """The narrowest layout that covers both."""
        lengths = [*zip(self.shape, other.shape, strict=True)]
        strides = (
            b if m <= 1 else a if n <= 1 or a == b else None
            for (m, n), a, b in zip(lengths, self.strides, other.strides, strict=True)
        )
        unequal = {axis for axis, (m, n) in enumerate(lengths) if m != n}
        return replace(
            self,
            shape=tuple(map(max, lengths)),
            strides=tuple(strides),
            varying=self.varying | other.varying | unequal,
        )


NativeType = ArrayLayout | type
"""A layout, the type of a number or of a singleton, or `object` for all else."""


def covers(kind: NativeType, other: NativeType) -> bool:
    """Whether code for one kind serves for the other."""
    if kind == other:
        return True
    if not (isinstance(kind, ArrayLayout) and isinstance(other, ArrayLayout)):
        return False
    return kind.is_like(other) and kind.joined(other) == kind


def kind_of(value: Any) -> NativeType:
    kind = type(value)
    if kind is np.ndarray:
        return _layout_of(value) or object
    if kind is int and not -(2**63) <= value < 2**63:
        return object
    return kind if kind in NUMBERS or kind in SINGLETONS else object


def _layout_of(array: Any) -> ArrayLayout | None:
    dtype, flags, size = array.dtype, array.flags, array.itemsize
    if not (dtype.type in NUMBERS and dtype.isnative and flags.aligned):
        return None
    pairs = [*zip(array.strides, array.shape, strict=True)]
    if not flags.forc and (any(x % size for x, _ in pairs) or _overlaps_itself(array, pairs)):
        return None
    strides = tuple(stride // size if length > 1 else 0 for stride, length in pairs)
    return ArrayLayout(dtype, array.shape, strides, flags.writeable)


def _overlaps_itself(array: Any, axes: list[tuple[int, int]]) -> bool:
    """Whether a write to one element may show in another, as `as_strided` allows."""
    reach = array.itemsize
    for stride, length in sorted((abs(stride), length) for stride, length in axes if length > 1):
        if stride < reach:
            return bool(array.flags.writeable)
        reach += stride * (length - 1)
    return False
