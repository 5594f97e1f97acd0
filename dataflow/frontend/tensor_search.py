"""Tells before a run whether it uses tensors, by the objects that lie near its function."""

import itertools
from collections.abc import Iterable, Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from dataflow.frontend.reachability import ATOMS, referents
from dataflow.ops.library.custom import custom_op_of
from dataflow.values import tensors
from dataflow.values.handlers import by_type

MAX_OBJECTS = 20_000
_MAX_ITEMS = 200
"""Of a longer container, only the first are looked at."""

_PRIMITIVES = "dataflow.primitives"


def tensor_packages(roots: Iterable[Any]) -> set[str]:
    """The libraries of tensors whose modules, functions or objects the roots lead to."""
    if not tensors.is_any_imported():
        return set()
    return {package for item in _near(roots, into_ops=True) for package in _packages_of(item)}


def needs_conversion(roots: Iterable[Any]) -> bool:
    """Whether tracing would meet tensors, for which no tracer can stand.

    It meets none that only ops use. And frames that are wired by hand can only be traced.
    """
    near = [*_near(roots, into_ops=False)] if tensors.is_any_imported() else []
    return any(map(_packages_of, near)) and not any(map(_wires_frames, near))


def _near(roots: Iterable[Any], *, into_ops: bool) -> Iterator[Any]:
    found: dict[int, Any] = {}
    for item in (pending := list(roots)):
        if type(item) not in ATOMS and id(item) not in found and len(found) < MAX_OBJECTS:
            found[id(item)] = item
            if into_ops or not custom_op_of(item):
                yield item
                # What lies inside a library's object is that library's too.
                pending += (
                    () if _packages_of(item) else itertools.islice(referents(item), _MAX_ITEMS)
                )


def _module_of(item: Any) -> str | None:
    if issubclass(type(item), ModuleType):
        return str(vars(item).get("__name__"))
    return item.__module__ if type(item) in (FunctionType, BuiltinFunctionType) else None


def _packages_of(item: Any) -> frozenset[str]:
    if (module := _module_of(item)) is not None:
        return frozenset(filter(None, [tensors.package_of(module)]))
    return _packages_of_class(item if issubclass(type(item), type) else type(item))


@by_type
def _packages_of_class(kind: type) -> frozenset[str]:
    return frozenset(filter(None, (tensors.package_of(base.__module__) for base in kind.__mro__)))


def _wires_frames(item: Any) -> bool:
    names = item.__code__.co_names if type(item) is FunctionType else ()
    return _module_of(item) == _PRIMITIVES or not {"primitives", _PRIMITIVES}.isdisjoint(names)
