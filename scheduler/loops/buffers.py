"""Lets a loop over large arrays write its results into arrays that have just died.

Generated code hands over its last reference to an operand that it no longer needs. If no other is
left, then no caller, constant, view, listener or checkpoint has that array.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from dataflow.ops.base import Call
from dataflow.ops.kernels import cpu

LARGE = 1 << 17
"""From this many bytes, a new array costs more than the checks that spare it."""

FLOATS = np.dtype("f"), np.dtype("d")
_MAX_SPARE = 2


def _references(operands: list[Any], index: int) -> int:
    return sys.getrefcount(operands[index])


_ONLY_OURS = _references([object()], 0)


def is_unshared(operands: list[Any], index: int) -> bool:
    """Whether nothing but this list holds one of its items."""
    return _references(operands, index) == _ONLY_OURS


def elementwise_ufunc(call: Call) -> np.ufunc | None:
    """The ufunc that does what this call does to arrays of floats, and gives the same dtype."""
    kernel = call.kernel
    ufunc = kernel.function if isinstance(kernel.function, np.ufunc) else vars(np).get(kernel.ufunc)
    if not ufunc or kernel.custom or kernel.unknown or call.kwargs or len(call.args) != ufunc.nin:
        return None
    loops = {f"{char * ufunc.nin}->{char}" for char in "fd"}
    return ufunc if ufunc.signature is None and loops <= {*ufunc.types} else None


def is_large(value: Any) -> bool:
    return (
        type(value) is np.ndarray
        and value.nbytes >= LARGE
        and value.dtype in FLOATS
        and value.flags.c_contiguous
    )


class Buffers:
    """The dead arrays of one running loop.

    They are dropped before anything else allocates, so they never add to the peak of memory.
    """

    def __init__(self) -> None:
        self._spare: list[Any] = []

    def apply(self, ufunc: np.ufunc, original: Callable[..., Any], operands: list[Any]) -> Any:
        layout = _common_layout(operands)
        if layout is None or not _keeps_dtype(ufunc, layout[1], *map(type, operands)):
            # Operands that only the call itself holds let NumPy reuse them in its own way.
            if len(operands) == 2:
                return original(operands.pop(0), operands.pop())
            return original(*operands)
        self._spare += self._dead(operands, layout)
        return ufunc(*operands, self._take(layout))

    def roll(self, operands: list[Any]) -> Any:
        if not (is_large(operands[0]) and cpu.is_plain_roll(*operands)):
            return self.allocating(cpu.roll, *operands)
        layout = operands[0].shape, operands[0].dtype
        rolled = cpu.roll_into(self._take(layout), *operands)
        self._spare += self._dead(operands, layout)
        return rolled

    def allocating(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._spare.clear()
        return function(*args, **kwargs)

    def _dead(self, operands: list[Any], layout: tuple[Any, Any]) -> list[Any]:
        alone = [i for i in range(len(operands)) if is_unshared(operands, i)]
        arrays = (operands[i] for i in reversed(alone) if type(operands[i]) is np.ndarray)
        return [
            x
            for x in arrays
            if (x.shape, x.dtype) == layout and x.flags.owndata and x.flags.writeable
        ]

    def _take(self, layout: tuple[Any, Any]) -> Any:
        """The latest to die is still in the cache."""
        fitting = [array for array in self._spare if (array.shape, array.dtype) == layout]
        self._spare = fitting[-1 - _MAX_SPARE : -1]
        return fitting[-1] if fitting else np.empty(*layout)


@functools.lru_cache(maxsize=1024)
def _keeps_dtype(ufunc: np.ufunc, dtype: Any, *kinds: type) -> bool:
    """Some of SciPy's ufuncs give float64 for float32 beside a Python number."""
    given = (kind if kind in (int, float) else dtype for kind in kinds)
    return bool(ufunc.resolve_dtypes((*given, None))[-1] == dtype)


def _common_layout(operands: list[Any]) -> tuple[Any, Any] | None:
    """The result's shape and dtype, if it is certainly large, of floats and in C order."""
    largest = next(filter(is_large, operands), None)
    if largest is None:
        return None
    shape, dtype = largest.shape, largest.dtype
    for operand in operands:
        if type(operand) is np.ndarray:
            pairs = zip(operand.shape[::-1], shape[::-1], strict=False)
            broadcasts = operand.ndim <= len(shape) and all(a in (1, b) for a, b in pairs)
            if not (broadcasts and operand.dtype == dtype and operand.flags.c_contiguous):
                return None
        elif type(operand) not in (int, float, dtype.type):
            return None
    return shape, dtype
