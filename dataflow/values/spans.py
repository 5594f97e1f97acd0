"""An index of arrays by the stretches of memory that they span."""

import bisect
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

_OVERLAP_WORK: Any = 1000
"""NumPy takes two arrays to overlap if it cannot tell in so many steps."""


class _Span(NamedTuple):
    start: int
    end: int
    array: Any


class Spans:
    """The memory of some arrays. Empty ones have none."""

    def __init__(self, arrays: Iterable[Any]) -> None:
        spans = (_Span(*byte_bounds(array), array) for array in arrays if array.size)
        self._spans = sorted(spans, key=lambda span: span.start)
        self._furthest: list[_Span] = []
        """For each span: the one that ends last, of those up to it."""
        for span in self._spans:
            self._furthest.append(max([*self._furthest[-1:], span], key=lambda one: one.end))

    def overlaps(self, array: Any) -> bool:
        """Whether one of them may share an element with an array."""
        if not (self._spans and array.size):
            return False
        start, end = byte_bounds(array)
        first = bisect.bisect_right(self._furthest, start, key=lambda span: span.end)
        count = bisect.bisect_left(self._spans, end, key=lambda span: span.start)
        # Two columns of one table span the same stretch, and share no element.
        near = (self._spans[index].array for index in range(first, count))
        return any(np.may_share_memory(array, other, _OVERLAP_WORK) for other in near)

    def around(self, view: Any) -> tuple[Any, int] | None:
        """One that spans all of a view, and the view's offset in it."""
        start, end = byte_bounds(view)
        if count := bisect.bisect_right(self._spans, start, key=lambda span: span.start):
            whole = self._furthest[count - 1]
            return (whole.array, view.ctypes.data - whole.start) if end <= whole.end else None
        return None
