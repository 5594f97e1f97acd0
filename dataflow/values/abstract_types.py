"""What a Python value may be and hold, as far as the order of ops depends on it."""

import enum
from collections import deque
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import numpy as np

from dataflow.values import nests
from dataflow.values.arrays import NUMBERS, arrays_in, is_dense, is_generator, is_sparse, owner


class Part(enum.Enum):
    ARRAY = enum.auto()
    """A dense or sparse array of numbers."""
    CONTAINER = enum.auto()
    """A tuple, list, dict, set or deque."""
    ITERATOR = enum.auto()
    GENERATOR = enum.auto()
    """A random generator."""
    OBJECT = enum.auto()
    """Anything else that is mutable. Any use of it may run the user's code."""


Sort = frozenset[Any]
"""The parts that a value may be. A container appears as the sort of its items, and an immutable
value not at all."""

MAX_ITEMS = 200_000
MAX_NESTING = 6
"""A larger or deeper container counts as an object, so that describing it stays quick."""

_IMMUTABLE = frozenset([*NUMBERS[:4], str, bytes, range, Fraction, type(None), type(Ellipsis)])
_IMMUTABLE_BASES = (*NUMBERS[4:], np.str_, np.dtype, np.finfo, np.iinfo, enum.Enum)


def is_immutable(value: object) -> bool:
    return is_immutable_type(type(value))


def is_immutable_type(kind: type) -> bool:
    return kind in _IMMUTABLE or issubclass(kind, _IMMUTABLE_BASES)


def sort_of(value: Any) -> Sort:
    return _sort_of_all([value], MAX_NESTING)


def _sort_of_all(values: list[Any], depth: int) -> Sort:
    kinds = {kind for kind in set(map(type, values)) if not is_immutable_type(kind)}
    parts: set[Any] = set()
    items: list[Any] | None = None
    for value in (value for value in values if type(value) in kinds) if kinds else ():
        if nests.is_nest(value) or type(value) in (set, frozenset, deque):
            items = [] if items is None else items
            if not depth or len(items) + len(value) > MAX_ITEMS:
                return frozenset([Part.OBJECT])
            items += [*value, *value.values()] if type(value) is dict else value
        else:
            parts.update(_parts_of_leaf(value))
    if items is not None:
        parts.add(_sort_of_all(items, depth - 1))
    return frozenset(parts)


def _parts_of_leaf(value: Any) -> Iterable[Part]:
    if is_dense(value) or is_sparse(value):
        is_library_type = type(value).__module__.partition(".")[0] in ("numpy", "scipy")
        is_plain = is_library_type and not value.dtype.hasobject
        return [Part.ARRAY] if is_plain else [Part.ARRAY, Part.OBJECT]
    return [Part.GENERATOR if is_generator(value) else Part.OBJECT]


def may_hold(sort: Sort, part: Part) -> bool:
    return any(one is part or (type(one) is frozenset and may_hold(one, part)) for one in sort)


def overlap_groups(values: list[Any], sorts: list[Sort]) -> list[int]:
    """For each value, a number that it shares with those whose memory it may overlap."""
    groups = list(range(len(values)))
    first_user: dict[int, int] = {}
    for index, (value, sort) in enumerate(zip(values, sorts, strict=True)):
        mutables = arrays_in(value) if may_hold(sort, Part.ARRAY) else [value] * is_generator(value)
        for other in {first_user.setdefault(id(owner(x)), index) for x in mutables} - {index}:
            old, new = groups[index], groups[other]
            groups = [new if group == old else group for group in groups]
    return groups
