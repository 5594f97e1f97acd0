"""What a converted function's graph asks of its arguments, in forms that a file can hold."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import BuiltinMethodType, MethodType
from typing import Any

from dataflow.errors import GraphError
from dataflow.values.abstract_types import AbstractType, abstract_type_of, overlap_groups


def is_flag(value: Any) -> bool:
    return value is None or type(value) is bool


def is_same(first: Any, second: Any) -> bool:
    """Whether two are the very same object, or the same method of one."""
    is_method = type(first) is type(second) and type(first) in (MethodType, BuiltinMethodType)
    return first is second or (is_method and first == second)


@dataclass(frozen=True)
class IsFixed:
    """The guard that an argument is one particular object."""

    index: int
    value: Any

    def __call__(self, values: Sequence[Any]) -> bool:
        return is_same(values[self.index], self.value)


@dataclass(frozen=True)
class HasAbstractType:
    """The guard that an argument has the abstract type that the graph was made for."""

    index: int
    abstract_type: AbstractType

    def __call__(self, values: Sequence[Any]) -> bool:
        return (
            not is_flag(values[self.index])
            and abstract_type_of(values[self.index]) == self.abstract_type
        )


@dataclass(frozen=True)
class Overlaps:
    """The guard that the arguments share memory in the way that the graph was made for."""

    abstract_types: list[AbstractType]
    groups: list[int]

    def __call__(self, values: Sequence[Any]) -> bool:
        return overlap_groups(list(values), self.abstract_types) == self.groups


@dataclass(frozen=True)
class Completion:
    """Adds the arguments that a method or a partial has bound."""

    name: str
    count: int
    first: tuple[Any, ...]
    last: tuple[Any, ...]

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        if len(args) != self.count:
            raise GraphError(
                f"The graph of {self.name} was traced with {self.count} arguments, but this run "
                f"gives {len(args)}. Trace it again with these, or run the function itself."
            )
        return [*self.first, *args, *self.last]
