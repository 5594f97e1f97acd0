"""Looks into the kinds of object that surround a run, and puts their contents back."""

import collections
import functools
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

from dataflow.conversion.outside import is_library_file
from dataflow.formats import parts
from dataflow.ops import nests
from dataflow.ops.digest import Opaque, digest, fingerprint
from dataflow.ops.sorts import is_immutable
from dataflow.ops.values import is_dense, is_generator

NAMED_ITEMS = 1000
"""The items of a longer container get no names of their own."""


@dataclass(frozen=True, eq=False)
class Place:
    """A global, or an attribute of a class. It holds one item, or none."""

    holder: Any
    name: str

    @property
    def names(self) -> Any:
        return self.holder if type(self.holder) is dict else vars(self.holder)

    @property
    def key(self) -> int:
        return id(self.holder if isinstance(self.holder, type) else self.names)


def is_same(first: Any, second: Any) -> bool:
    if type(first) is type(second) is Place:
        return bool((first.key, first.name) == (second.key, second.name))
    return first is second


def is_container(value: Any) -> bool:
    return type(value) in (list, dict, set, collections.deque, CellType, Place)


def is_random(value: Any) -> bool:
    return is_generator(value) or type(value) is random.Random


def _is_users(value: Any) -> bool:
    """Whether it is an instance of one of the user's classes, with attributes to look into."""
    module = type(value).__module__
    path = getattr(sys.modules.get(module), "__file__", None)
    is_own = module == "__main__" or bool(path and not is_library_file(path))
    is_instance = hasattr(value, "__dict__") and not isinstance(value, type)
    return type(value) is SimpleNamespace or (is_own and is_instance and "dataflow." not in module)


def digest_of(value: Any) -> str:
    """The same in every process. An object of unknown kind counts by its name or its type."""
    if type(value) is FunctionType:
        value = [*_instructions(value.__code__)]
    elif type(value) is random.Random:
        value = value.getstate()
    try:
        return digest(value)
    except Opaque:
        name = repr(value) if is_immutable(value) else getattr(value, "__name__", None)
        return fingerprint([value, name])


def _instructions(code: CodeType) -> Iterator[Any]:
    yield code.co_code, code.co_names
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _instructions(constant)
        else:
            yield sorted(map(repr, constant)) if type(constant) is frozenset else repr(constant)


def items_of(value: Any) -> Iterator[tuple[Any, Any]]:
    """The objects inside a piece of data, each with a key."""
    if type(value) is MethodType:
        yield from enumerate([value.__func__, value.__self__])
    elif type(value) is functools.partial:
        yield from enumerate([value.func, value.args, value.keywords])
    elif is_container(value) or nests.is_nest(value):
        items = contents(value)
        yield from enumerate(items) if len(items) <= NAMED_ITEMS and type(value) is not set else ()
    elif _is_users(value):
        yield "attributes", vars(value)


def code_referents(item: Any) -> list[Any]:
    """What leads from a function to other code, and to random generators."""
    if type(item) is CodeType:
        found = list(item.co_consts)
    elif type(item) is CellType:
        found = contents(item)
    elif type(item) is MethodType:
        found = [item.__func__, item.__self__]
    elif type(item) is FunctionType and _may_look_into(item):
        codes, names = [item.__code__], item.__globals__
        for code in codes:
            codes += code_referents(code)
        found = [item.__code__, names, *(item.__closure__ or ()), *(item.__defaults__ or ())]
        found += [names[name] for code in codes for name in code.co_names if name in names]
    elif type(item) is dict and "__builtins__" not in item:
        found = [x for x in item.values() if type(x) is CellType]
    else:
        found = [x for x in vars(item).values() if is_random(x)] if _is_users(item) else []
    kinds = CodeType, CellType, FunctionType, MethodType, dict
    return [x for x in found if type(x) in kinds or is_random(x) or _is_users(x)]


def _may_look_into(function: FunctionType) -> bool:
    """Of our own functions, only those that stand for the user's code."""
    module = str(function.__globals__.get("__name__"))
    if module.startswith("dataflow."):
        return module == "dataflow.conversion.opaque" and function.__closure__ is not None
    return not is_library_file(function.__code__.co_filename)


def contents(value: Any) -> Any:
    if type(value) is Place:
        return [value.names[value.name]] if value.name in value.names else []
    if is_dense(value):
        return value.copy()
    if type(value) is random.Random:
        return value.getstate()
    if is_generator(value):
        is_modern = hasattr(value, "bit_generator")
        return value.bit_generator.state if is_modern else value.get_state(legacy=False)
    taken = parts.take_apart(tuple(value) if isinstance(value, tuple) else value)
    assert taken is not None
    return list(taken[1])


def refill(value: Any, saved: Any) -> None:
    """The inverse of `contents`."""
    if type(value) is Place:
        put = value.names.__setitem__ if type(value.holder) is dict else None
        for item in saved:
            (put or functools.partial(setattr, value.holder))(value.name, item)
    elif is_dense(value):
        value[...] = saved
    elif hasattr(value, "bit_generator"):
        value.bit_generator.state = saved
    elif is_random(value):
        (value.setstate if type(value) is random.Random else value.set_state)(saved)
    else:
        parts.refill(value, saved)
