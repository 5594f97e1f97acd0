"""What a Python value may be and hold, as far as the order of ops depends on it."""

from typing import Any

from dataflow.values import tensors
from dataflow.values.arrays import arrays_in, is_generator, memory_groups
from dataflow.values.handlers import ValueCategory, handler_of

AbstractType = frozenset[Any]
"""The categories that a value may be of. A container appears as the abstract type of its items,
and an immutable value not at all."""

MAX_ITEMS = 200_000
MAX_NESTING = 6
"""A larger or deeper container counts as an object, so that describing it stays quick."""


def is_immutable(value: object) -> bool:
    return handler_of(type(value)).category is None


def is_immutable_type(kind: type) -> bool:
    return handler_of(kind).category is None


def abstract_type_of(value: Any) -> AbstractType:
    return _abstract_type_of_all([value], MAX_NESTING)


def _abstract_type_of_all(values: list[Any], depth: int) -> AbstractType:
    kinds = {kind for kind in set(map(type, values)) if not is_immutable_type(kind)}
    parts: set[Any] = set()
    items: list[Any] | None = None
    for value in (value for value in values if type(value) in kinds) if kinds else ():
        if (category := handler_of(type(value)).category) is ValueCategory.CONTAINER:
            items = [] if items is None else items
            if not depth or len(items) + len(value) > MAX_ITEMS:
                return frozenset([ValueCategory.OBJECT])
            items += [*value, *value.values()] if type(value) is dict else value
        else:
            parts.add(category)
            parts.update(_array_traits(value) if category is ValueCategory.ARRAY else ())
    if items is not None:
        parts.add(_abstract_type_of_all(items, depth - 1))
    return frozenset(parts)


def _array_traits(array: Any) -> list[ValueCategory]:
    if library := tensors.library_of(array):
        return [ValueCategory.TENSOR] + [ValueCategory.RECORDED] * library.needs_gradient(array)
    is_library_type = type(array).__module__.partition(".")[0] in ("numpy", "scipy")
    return [] if is_library_type and not array.dtype.hasobject else [ValueCategory.OBJECT]


def may_hold(abstract_type: AbstractType, part: ValueCategory) -> bool:
    return any(
        one is part or (type(one) is frozenset and may_hold(one, part)) for one in abstract_type
    )


def overlap_groups(values: list[Any], abstract_types: list[AbstractType]) -> list[int]:
    """For each value, a number that it shares with those whose memory it may overlap."""
    held = [
        [*arrays_in(value)]
        if may_hold(kind, ValueCategory.ARRAY)
        else [value] * is_generator(value)
        for value, kind in zip(values, abstract_types, strict=True)
    ]
    found = enumerate(memory_groups(x for mutables in held for x in mutables))
    memories = {id(x): number for number, members in found for x in members}
    groups = list(range(len(values)))
    first_user: dict[int, int] = {}
    for index, mutables in enumerate(held):
        for other in {first_user.setdefault(memories[id(x)], index) for x in mutables} - {index}:
            old, new = groups[index], groups[other]
            groups = [new if group == old else group for group in groups]
    return groups
