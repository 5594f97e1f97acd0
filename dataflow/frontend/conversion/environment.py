"""What converted code finds outside itself: arguments, globals, closures and their attributes.

Data is read by an op, when the direct call would read it, so it is never stale. Functions and
modules are fixed. What the graph assumes about either is a guard, which each run checks first.
"""

import enum
import functools
import gc
import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from dataflow.frontend.conversion.stand_ins import IsLike
from dataflow.frontend.conversion.symbolic_values import (
    Builder,
    Dynamic,
    Origin,
    Static,
    SymbolicValue,
)
from dataflow.graph.guards import HasAbstractType, IsFixed, is_flag, is_same
from dataflow.graph.signature import Guard
from dataflow.ops.base import Verbatim
from dataflow.ops.library import known, syntax
from dataflow.values import nests
from dataflow.values.abstract_types import AbstractType, abstract_type_of, is_immutable
from dataflow.values.handlers import ValueCategory

ABSENT = object()


class Namespace:
    """A module's globals as attributes, which Python reads as fast as it does globals."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.__dict__ = names


def is_code(value: Any) -> bool:
    """Whether a value is fixed in the graph, and not read as data."""
    kinds = ModuleType, type, FunctionType, MethodType, np.ufunc, functools.partial
    return isinstance(value, kinds) or known.known_kernel(value) is not None


def stored_attribute(holder: Any, name: str) -> Any:
    """What `holder.name` is, if getting it runs none of the user's code. Else `ABSENT`."""
    if type(holder) in (ModuleType, Namespace):
        return vars(holder).get(name, ABSENT)
    if type(holder) is CellType:
        return next(iter(gc.get_referents(holder)), ABSENT)
    if isinstance(type(holder).__getattribute__, FunctionType):
        return ABSENT
    if not issubclass(type(holder), type) and all(
        name not in vars(x) for x in type(holder).__mro__
    ):
        # Once Python has been asked for an object's `__dict__`, all its attributes are slower.
        try:
            return object.__getattribute__(holder, name)
        except AttributeError:
            return ABSENT
    found = inspect.getattr_static(holder, name, ABSENT)
    is_field = nests.is_nest(holder) and name in getattr(holder, "_fields", ())
    is_member = isinstance(holder, enum.EnumType) and name in holder.__members__
    if isinstance(found, MemberDescriptorType) or is_field or is_member:
        return getattr(holder, name, ABSENT)
    if isinstance(found, staticmethod):
        return found.__func__
    is_inherited = found is inspect.getattr_static(type(holder), name, ABSENT)
    is_unbound = isinstance(holder, type) and type(found) is FunctionType and not is_inherited
    is_descriptor = hasattr(type(found), "__get__") and (is_inherited or isinstance(holder, type))
    return ABSENT if is_descriptor and not is_unbound else found


class GuardedEnvironment:
    """The arguments, globals and closures that a conversion reads, and its guards."""

    def __init__(self, builder: Builder, values: Sequence[Any]) -> None:
        self._builder = builder
        self._values = values
        self.cells: dict[int, Dynamic] = {}
        """By the `id` of a stand-in's cell, the parameter that has the real one."""
        self._namespaces: dict[int, Namespace] = {}
        self._guards: dict[Any, Guard] = {}

    @property
    def guards(self) -> list[Guard]:
        return list(self._guards.values())

    def forget_since(self, count: int) -> None:
        """Keep only so many of the first guards."""
        self._guards = dict(list(self._guards.items())[:count])

    def example(self, origin: Origin) -> Any:
        return origin.get(self._values)

    def assume(self, origin: Origin, describe: Callable[[Any], Any]) -> None:
        """Have each run check that the description of this value is what it is now."""
        get, expected = origin.get, describe(self.example(origin))
        guard = Guard(origin.text, lambda values: describe(get(values)) == expected)
        self._guards.setdefault((origin.text, describe, id(self.example(origin))), guard)

    def namespace(self, names: dict[str, Any]) -> Namespace:
        return self._namespaces.setdefault(id(names), Namespace(names))

    def argument(self, ref: Dynamic, index: int, name: str) -> SymbolicValue:
        """`None`, `True` and `False` are fixed too, so that an option that is off costs nothing."""
        value, text = self._values[index], f"the argument {name}"
        if is_flag(value) or is_code(value):
            self._guards[index] = Guard(text, IsFixed(index, value))
            return Static(value)
        self._guards[index] = Guard(text, HasAbstractType(index, abstract_type_of(value)))
        return replace(ref, origin=Origin(text, operator.itemgetter(index), (index,)))

    def stand_in(self, function: FunctionType, index: int, name: str) -> Static:
        """Fix a function in place of an argument that is made anew for each call."""
        self._guards[index] = Guard(f"the argument {name}", IsLike(index, function))
        return Static(function)

    def cell(self, ref: Dynamic, index: int, stand_in: CellType) -> None:
        origin = Origin("a closure", operator.itemgetter(index), (index,))
        self.cells[id(stand_in)] = replace(ref, origin=origin)

    def has_attributes(self, origin: Origin) -> bool:
        """Whether a value's attributes are worth knowing: those of plain data are plain ops."""
        value = self.example(origin)
        return ValueCategory.OBJECT in abstract_type_of(value) or (
            isinstance(value, tuple) and type(value) is not tuple
        )

    def constant(self, value: Any, text: str) -> SymbolicValue:
        """An object that a function keeps, such as a default."""
        if is_immutable(value) or is_code(value):
            return Static(value)
        origin = Origin(text, lambda _: value)
        self.assume(origin, abstract_type_of)
        kernel = syntax.outside_kernel(None, abstract_type_of(value))
        return replace(self._builder.emit(kernel, Verbatim(value)), origin=origin)

    def attribute(self, holder: Any, origin: Origin, name: str, text: str) -> SymbolicValue | None:
        """Read an attribute of what `origin` gives, unless that would run code.

        `holder` is the same value, as an argument for the builder.
        """
        get, path = origin.get, origin.path and (*origin.path, name)
        origin = Origin(text, lambda values: stored_attribute(get(values), name), path)
        value, builder = self.example(origin), self._builder
        if path and value is not ABSENT and not is_code(value):
            holds = HasField(path[0], path[1:], abstract_type_of(value), is_flag(value))
            self._guards.setdefault(path, Guard(text, holds))
        else:
            self.assume(origin, _as_attribute)
        if value is ABSENT:
            return None
        if not is_code(value):
            kernel = syntax.outside_kernel(name, abstract_type_of(value), is_flag=is_flag(value))
            return replace(builder.emit(kernel, holder), origin=origin)
        if not isinstance(value, ModuleType):
            self.expect(builder.emit(syntax.outside_kernel(name, frozenset()), holder), value, text)
        return Static(value)

    def expect(self, actual: Dynamic, expected: Any, text: str) -> None:
        """Check in the middle of a run, too, if anything there could have changed it."""
        message = (
            f"{self._builder.source}: {text} was replaced while the function was running, and the "
            "graph holds the old one. Keep such a function in a local variable, or in a list."
        )
        failure = syntax.Failure("TraceError", message)
        self._builder.emit(syntax.UNCHANGED, actual, Verbatim(expected), failure)


@dataclass(frozen=True)
class HasField:
    """A guard about the data in an argument's attribute, in a form that a file can hold."""

    index: int
    names: tuple[str, ...]
    abstract_type: AbstractType
    is_flag: bool

    def __call__(self, values: Sequence[Any]) -> bool:
        value = functools.reduce(stored_attribute, self.names, values[self.index])
        return bool(_as_attribute(value) == (self.abstract_type, self.is_flag))


class Same:
    """A wrapper that compares by identity.

    Equal to another that holds the very same object, or the same method of it.
    """

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and is_same(other.value, self.value)


def _as_attribute(value: Any) -> Any:
    return (
        Same(value)
        if value is ABSENT or is_code(value)
        else (abstract_type_of(value), is_flag(value))
    )
