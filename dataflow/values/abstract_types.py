"""What a Python value may be and hold, as far as the order of ops depends on it."""

import enum
from collections import deque
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import numpy as np

from dataflow.values import nests
from dataflow.values.arrays import NUMBERS, arrays_in, is_dense, is_generator, is_sparse, owner


class ValueCategory(enum.Enum):
    """A kind of mutable value, as far as the order of ops depends on it."""

    ARRAY = enum.auto()
    """A dense or sparse array of numbers."""
    CONTAINER = enum.auto()
    """A tuple, list, dict, set or deque."""
    ITERATOR = enum.auto()
    GENERATOR = enum.auto()
    """A random generator."""
    OBJECT = enum.auto()
    """Anything else that is mutable. Any use of it may run the user's code."""


AbstractType = frozenset[Any]
"""The categories that a value may be of. A container appears as the abstract type of its items,
and an immutable value not at all."""

MAX_ITEMS = 200_000
MAX_NESTING = 6
"""A larger or deeper container counts as an object, so that describing it stays quick."""

_IMMUTABLE = frozenset([*NUMBERS[:4], str, bytes, range, Fraction, type(None), type(Ellipsis)])
_IMMUTABLE_BASES = (*NUMBERS[4:], np.str_, np.dtype, np.finfo, np.iinfo, enum.Enum)


def is_immutable(value: object) -> bool:
    return is_immutable_type(type(value))


def is_immutable_type(kind: type) -> bool:
    return kind in _IMMUTABLE or issubclass(kind, _IMMUTABLE_BASES)


def abstract_type_of(value: Any) -> AbstractType:
    return _abstract_type_of_all([value], MAX_NESTING)


def _abstract_type_of_all(values: list[Any], depth: int) -> AbstractType:
    kinds = {kind for kind in set(map(type, values)) if not is_immutable_type(kind)}
    parts: set[Any] = set()
    items: list[Any] | None = None
    for value in (value for value in values if type(value) in kinds) if kinds else ():
        if nests.is_nest(value) or type(value) in (set, frozenset, deque):
            items = [] if items is None else items
            if not depth or len(items) + len(value) > MAX_ITEMS:
                return frozenset([ValueCategory.OBJECT])
            items += [*value, *value.values()] if type(value) is dict else value
        else:
            parts.update(_parts_of_leaf(value))
    if items is not None:
        parts.add(_abstract_type_of_all(items, depth - 1))
    return frozenset(parts)


def _parts_of_leaf(value: Any) -> Iterable[ValueCategory]:
    if is_dense(value) or is_sparse(value):
        is_library_type = type(value).__module__.partition(".")[0] in ("numpy", "scipy")
        is_plain = is_library_type and not value.dtype.hasobject
        return [ValueCategory.ARRAY] if is_plain else [ValueCategory.ARRAY, ValueCategory.OBJECT]
    return [ValueCategory.GENERATOR if is_generator(value) else ValueCategory.OBJECT]


def may_hold(abstract_type: AbstractType, part: ValueCategory) -> bool:
    return any(
        one is part or (type(one) is frozenset and may_hold(one, part)) for one in abstract_type
    )


def overlap_groups(values: list[Any], abstract_types: list[AbstractType]) -> list[int]:
    """For each value, a number that it shares with those whose memory it may overlap."""
    groups = list(range(len(values)))
    first_user: dict[int, int] = {}
    for index, (value, abstract_type) in enumerate(zip(values, abstract_types, strict=True)):
        mutables = (
            arrays_in(value)
            if may_hold(abstract_type, ValueCategory.ARRAY)
            else [value] * is_generator(value)
        )
        for other in {first_user.setdefault(id(owner(x)), index) for x in mutables} - {index}:
            old, new = groups[index], groups[other]
            groups = [new if group == old else group for group in groups]
    return groups
