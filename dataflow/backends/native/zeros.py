"""Which zero NumPy gives where 0.0 meets -0.0. That depends on the processor, so NumPy is asked."""

import functools
from typing import Any

import numpy as np

from dataflow.backends.native.values import DType

_PROBED_LENGTHS = (1, 3, 64, 67)
"""Vectorized loops treat their last elements apart."""
_ORDERS = {"maximum": ">", "minimum": "<"}


@functools.cache
def extreme_formula(name: str, dtype: DType, *, is_clipping: bool) -> str | None:
    """Source for the `maximum` or `minimum` of `{0}` and `{1}`, or `None` if NumPy has no one rule.

    With `is_clipping`, it is that half of `np.clip`, between bounds that are numbers.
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

    signs, beats = (is_negative(-0.0, 0.0), is_negative(0.0, -0.0)), _ORDERS[name]
    if signs == ({True}, {False}):
        return f"{{1}} if ({{1}} {beats} {{0}}) | ({{1}} != {{1}}) else {{0}}"
    if signs == ({False}, {True}):
        return f"{{0}} if ({{0}} {beats} {{1}}) | ({{0}} != {{0}}) else {{1}}"
    return f"{name}({{0}}, {{1}})" if signs == ({name == "minimum"},) * 2 else None


def are_opposite(left: str, right: str) -> str:
    """Source for whether two floats are the two zeros."""
    return f"({left} == {right}) & (copysign(1.0, {left}) != copysign(1.0, {right}))"
