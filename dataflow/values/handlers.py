"""The registry of type handlers: all that the library knows of one kind of value, in one record.

Digests, abstract types, the codec, checkpoints and the cluster each read the fields that they need.
The `*_types` modules have the standard ones, and `register_type` adds a user's.
"""

import enum
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")

tensors_are_known = ContextVar("tensors_are_known", default=True)
"""Off for the checkpoints that were written while tensors were objects like any other."""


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
    TENSOR = enum.auto()
    """Said of an array besides: it may be another library's."""
    RECORDED = enum.auto()
    """Said of a tensor besides: autograd may record what is computed from it."""


class Medium(enum.IntEnum):
    """A kind of file. Each may hold the values that those before it may, and more."""

    GRAPH = enum.auto()
    JOB = enum.auto()
    CHECKPOINT = enum.auto()


@dataclass(frozen=True)
class Obstacle:
    """Among a value's parts, it says why that value cannot be saved."""

    kind: str
    way_out: str
    is_passing: bool = False
    """A loop holds such a value within an iteration, and as a rule not between two."""


@dataclass(frozen=True)
class TypeHandler:
    """How the values of some types are taken apart, rebuilt, compared and changed in place."""

    tag: str
    """What files call it, and so it never changes."""
    types: type | Callable[[type], bool]
    """One exact type, or a test."""
    parts: Callable[[Any], Sequence[Any] | None] = lambda value: None
    """The simpler values that it is made of, or `None` if it cannot be saved."""
    build: Callable[..., Any] | None = None
    """Makes it from those parts."""
    empty: Callable[[Sequence[Any]], Any] | None = None
    """In place of `build`, for a container. It is filled later, so that it may hold itself."""
    blank: Callable[[Any], Any] | None = None
    """Likewise for an instance. It takes the first part, the class, and the rest are the state."""
    state: Callable[[Any], Any] | None = None
    """All that can change in it. A container's is its parts."""
    refill: Callable[[Any, Any], object] | None = None
    """Gives an existing value such a state."""
    members: Callable[[Any], Mapping[str, Any]] | None = None
    """For what is more than its parts: the very objects and settings that it holds, by name.
    A checkpoint follows these, to compare the value and to notice its changes."""
    buffers: Callable[[Any], Sequence[Any]] = lambda value: ()
    """The arrays among its parts that others may have views of. A checkpoint follows these too."""
    compared: Callable[[Any], Sequence[Any] | None] = lambda value: None
    """The values that decide all its behaviour, if that is known. Proofs rest on it."""
    category: ValueCategory | None = ValueCategory.OBJECT
    """`None` for an immutable value."""
    medium: Medium = Medium.GRAPH
    """The first kind of file that may hold it."""
    is_of_tensors: bool = False
    """It counts only where `tensors_are_known`."""


of_a_run = functools.partial(TypeHandler, medium=Medium.CHECKPOINT)
"""Makes the handler of a type that only a checkpoint may hold."""

of_a_job = functools.partial(TypeHandler, medium=Medium.JOB)
"""Makes the handler of a type that a job's arguments and result may hold too."""

UNKNOWN = TypeHandler("unknown", lambda kind: True)

_handlers: list[TypeHandler] = []


def register(*handlers: TypeHandler) -> None:
    """Add handlers. Where several fit a type, these come before the earlier ones."""
    _handlers[:0] = handlers
    _finding.cache_clear()


def by_type(function: Callable[[type], T]) -> Callable[[type], T]:
    """Cache what a function finds out about a type, until the next `register`.

    A finding must not refer to the type: a class keeps its module alive, and every graph in it.
    """
    return lambda kind: _finding(function, weakref.ref(kind))


@functools.lru_cache(maxsize=16384)
def _finding(function: Callable[[Any], Any], kind: weakref.ref[type]) -> Any:
    return function(kind())


def named(module: str, *names: str) -> Callable[[type], bool]:
    """The test for some types of a package that need not be imported, nor even installed."""
    return lambda kind: kind.__name__ in names and is_within(kind.__module__, module)


def is_within(module: Any, *packages: str) -> bool:
    return f"{module}.".startswith(tuple(f"{package}." for package in packages))


def handler_of(kind: Any) -> TypeHandler:
    handler = _fitting(kind)[0]
    return UNKNOWN if handler.is_of_tensors and not tensors_are_known.get() else handler


def take_apart(value: Any, medium: Medium) -> tuple[TypeHandler, Sequence[Any]] | None:
    """A value's parts, and the handler that rebuilds it. Arrays of numbers have none."""
    kind: Any = type(value)
    for handler in _fitting(kind):
        if handler.medium <= medium and (parts := handler.parts(value)) is not None:
            return handler, parts
    return None


def readers(medium: Medium) -> dict[str, TypeHandler]:
    """By their tags, the handlers that a kind of file may name."""
    allowed = (x for x in _handlers if x.medium <= medium and (x.build or x.empty or x.blank))
    return {handler.tag: handler for handler in allowed}


@by_type
def _fitting(kind: type) -> list[TypeHandler]:
    return [
        handler
        for handler in [*_handlers, UNKNOWN]
        if (kind is handler.types if isinstance(handler.types, type) else handler.types(kind))
    ]
