"""Which zero NumPy gives where 0.0 meets -0.0. That depends on the processor, so NumPy is asked."""

import enum
import functools
from typing import Any

import numpy as np

from dataflow.backends.native.ir.builder import IRBuilder
from dataflow.backends.native.ir.instructions import Instr
from dataflow.backends.native.kinds import DType

_PROBED_LENGTHS = (1, 3, 64, 67)
"""Vectorized loops treat their last elements apart."""


class TieRule(enum.Enum):
    """Which of two zeros a `maximum` or a `minimum` gives."""

    FIRST = enum.auto()
    SECOND = enum.auto()
    BY_SIGN = enum.auto()


@functools.cache
def tie_rule(name: str, dtype: DType, *, is_clipping: bool) -> TieRule | None:
    """`None` if NumPy has no one rule.

    With `is_clipping`, it is for that half of `np.clip`, between bounds that are numbers.
    """

    def is_negative(first: float, second: float) -> set[bool]:
        one, other = dtype.type(first), dtype.type(second)
        lefts: list[Any] = [one, *(np.full(n, one) for n in _PROBED_LENGTHS)]
        if is_clipping:
            bounds = (other, np.inf) if name == "maximum" else (-np.inf, other)
            results = [np.clip(left, *bounds) for left in lefts]
        else:
            rights = [np.full(n, other) for n in _PROBED_LENGTHS]
            pairs = [*((x, other) for x in lefts), *((one, y) for y in rights)]
            pairs += zip(lefts[1:], rights, strict=True)
            results = [getattr(np, name)(*pair) for pair in pairs]
        return {sign for result in results for sign in np.signbit(result).ravel().tolist()}

    signs = is_negative(-0.0, 0.0), is_negative(0.0, -0.0)
    if signs == ({True}, {False}):
        return TieRule.FIRST
    if signs == ({False}, {True}):
        return TieRule.SECOND
    return TieRule.BY_SIGN if signs == ({name == "minimum"},) * 2 else None


def is_negative(ir: IRBuilder, value: Instr) -> Instr:
    """Whether a float's sign bit is set."""
    return ir.math("copysign", ir.constant(1, value.type), value) < 0


def are_opposite(ir: IRBuilder, left: Instr, right: Instr) -> Instr:
    """Whether two floats are the two zeros."""
    return left.equals(right) & (is_negative(ir, left) ^ is_negative(ir, right))
