"""Lets the outermost native loop take over a Python iterator, and move it on afterward."""

import collections
import itertools
import operator
from typing import Any

import numpy as np

RANGE_ITERATOR, ARRAY_ITERATOR = type(iter(range(0))), type(iter(np.empty(0)))
MAX_END = 2**61
_MAX_COUNTED = 100_000


def parts(iterator: Any) -> tuple[Any, ...]:
    """Python's iterators show their state to `pickle`. A range's is the range that is left."""
    _, args, *state = iterator.__reduce__()
    if type(iterator) is RANGE_ITERATOR:
        return (args[0][state[0] :],)
    return (*args, *state) if type(iterator) is ARRAY_ITERATOR else tuple(args)


def _flattened(iterator: Any) -> list[Any]:
    if type(iterator) not in (zip, enumerate):
        return [iterator]
    inner = parts(iterator)[: 1 if type(iterator) is enumerate else None]
    return [iterator, *itertools.chain.from_iterable(map(_flattened, inner))]


def most_to_take(iterator: Any) -> int:
    """How far native code may go before `skip` must catch up."""
    iterators = _flattened(iterator)
    if len(set(map(id, iterators))) < len(iterators):
        return 0  # `zip(it, it)` takes two items a time.
    return _MAX_COUNTED if enumerate in map(type, iterators) else MAX_END


def count_left(iterator: Any) -> int:
    sources = (x for x in _flattened(iterator) if type(x) not in (zip, enumerate))
    return min(map(operator.length_hint, sources))


def skip(iterator: Any, count: int) -> None:
    if type(iterator) is enumerate:  # Its count cannot be set.
        collections.deque(itertools.islice(iterator, count), maxlen=0)
    elif type(iterator) is zip:
        for inner in parts(iterator):
            skip(inner, count)
    elif count:
        iterator.__setstate__((iterator.__reduce__()[2] or 0) + count)
