"""Finds the arrays and generators among a run's arguments that its code can reach in other ways."""

import asyncio
import contextlib
import contextvars
import dis
import functools
import gc
import itertools
import logging
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType, CoroutineType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from dataflow.frontend.conversion.packages import LIBRARIES
from dataflow.ops.stopping import check_stop
from dataflow.values import tensors
from dataflow.values.arrays import (
    arrays_in,
    can_copy_together,
    dense_parts,
    is_dense,
    is_sparse,
    is_writable_tensor,
    memory_groups,
    storage_of,
)
from dataflow.values.ownership import is_library_module, is_standard_module
from dataflow.values.spans import Spans

MAX_OBJECTS = 2_000_000
"""Code that leads to more is taken to reach every array."""

ATOMS = frozenset([bool, int, float, complex, str, bytes, type(None), CodeType])
_PROCESS_WIDE = (
    FrameType,
    CoroutineType,
    asyncio.AbstractEventLoop,
    logging.Logger,
)
"""These lead to everything in the process, and no computation gets its data through them."""
_READING_ANY_GLOBAL = frozenset(["eval", "exec", "globals"])
_HIDDEN_REFERENTS: dict[type, Callable[[Any], Iterable[Any]]] = {
    np.flatiter: lambda x: [x.base],
    np.void: lambda x: [x.base],
    np.nditer: lambda x: x.operands,
    np.broadcast: lambda x: x.iters,
    weakref.ref: lambda x: [x()],
    contextvars.ContextVar: lambda x: [x.get(None), *gc.get_referents(x)],
    **dict.fromkeys(weakref.ProxyTypes, lambda x: [x.__getattribute__.__self__]),
}
"""What these lead to, the garbage collector does not show."""
_HIDING = tuple(_HIDDEN_REFERENTS)


def reached_arguments(arguments: Mapping[int, Any], roots: Iterable[Any]) -> set[int]:
    """The keys of the arguments with an array whose memory the roots lead to as well.

    A copy of one argument keeps its overlap with the copies of the others, unless it is sparse or
    an array of objects, or shares its memory with another library's. A parameter is never copied.
    """
    arrays = {key: [*arrays_in(value)] for key, value in arguments.items()}
    found = objects_within(roots) if any(arrays.values()) else {}
    if found is None:
        return {key for key in arrays if arrays[key]}
    memory = Spans(filter(is_dense, found.values()))
    every = {id(array): array for array in itertools.chain(*arrays.values())}.values()
    users: dict[int, set[int]] = {}
    for array in every:
        for part in _parts(array):
            users.setdefault(id(storage_of(part)), set()).add(id(array))
    apart = {id(array) for array in every if is_sparse(array) or _holds_objects(array)}
    shared = {key for key, ids in users.items() if key in found or (len(ids) > 1 and ids & apart)}

    parts = {key: [part for x in own for part in _parts(x)] for key, own in arrays.items()}
    kept = found.keys() | _kept_for_tensors([*every], found)
    reached = {key for key in arrays if any(id(x) in kept for x in arrays[key])}
    reached |= {key for key in arrays if any(map(memory.overlaps, filter(is_dense, parts[key])))}
    storages = {key: {id(storage_of(part)) for part in parts[key]} for key in arrays}
    while True:  # What overlaps an argument that is not copied cannot be copied either.
        shared = shared.union(*(storages[key] for key in reached))
        if not (more := {key for key in arrays if storages[key] & shared} - reached):
            return reached
        reached |= more


def _holds_objects(array: Any) -> bool:
    return is_dense(array) and array.dtype.hasobject


def _parts(array: Any) -> list[Any]:
    held = arrays_in(array.ravel().tolist()) if _holds_objects(array) else ()
    every = (array, *held)
    return [part for x in every for part in ([x] if tensors.is_tensor(x) else dense_parts(x))]


def _kept_for_tensors(arrays: list[Any], found: dict[int, Any]) -> set[int]:
    """The ids of the arguments' arrays that cannot be copied because of a tensor, or as one."""
    if not tensors.is_any_imported():
        return set()
    gradients = map(tensors.gradient_of, [*arrays, *found.values()])
    found = found | {id(x): x for x in gradients}
    others = (x for x in found.values() if is_dense(x) or is_writable_tensor(x))
    return {
        id(x)
        for group in memory_groups([*arrays, *others])
        if any(map(tensors.is_tensor, group))
        and (any(id(x) in found for x in group) or not can_copy_together(group))
        for x in group
    }


def reaches_generator(generators: Iterable[Any], roots: Iterable[Any]) -> bool:
    """Whether the roots lead to the state of one of these. `np.random` does to its own."""
    states = {id(storage_of(generator)) for generator in generators}
    if not states:
        return False
    found = objects_within([*roots, np.random.rand])
    return found is None or not states.isdisjoint(found)


def objects_within(roots: Iterable[Any]) -> dict[int, Any] | None:
    """By `id`, all that code can get at from the roots. `None` if that is too much."""
    found: dict[int, Any] = {}
    level, count = list(roots), 0
    while level:
        check_stop()
        if (count := count + len(level)) > MAX_OBJECTS:
            return None
        new = {id(x): x for x in level if type(x) not in ATOMS and id(x) not in found}
        found |= new
        level = [inner for item in new.values() for inner in referents(item)]
    return found


def referents(item: Any) -> Iterable[Any]:
    """What code can get at from an object in one step."""
    kind = type(item)
    if kind is FunctionType:
        own = item.__closure__, item.__defaults__, item.__kwdefaults__, vars(item)
        return [*own, *named_globals(item)]
    if issubclass(kind, ModuleType):
        return () if _is_library(item.__name__) else vars(item).values()
    if issubclass(kind, type):
        return () if _is_library(item.__module__) else [*vars(item).values(), *item.__bases__]
    if item is sys.modules:
        return [module for module in [*item.values()] if not is_library_module(module)]
    if kind is dict and "__builtins__" in item:
        return ()  # A module's globals count only where code names them.
    if is_dense(item) and item.dtype.hasobject:
        return [item.tolist()]
    if issubclass(kind, _HIDING):
        base = next(base for base in kind.__mro__ if base in _HIDDEN_REFERENTS)
        with contextlib.suppress(ValueError, ReferenceError, AttributeError):  # It is used up.
            return _HIDDEN_REFERENTS[base](item)
    is_ours = str(kind.__module__).startswith("dataflow.")
    return () if is_ours or issubclass(kind, _PROCESS_WIDE) else gc.get_referents(item)


def named_globals(function: FunctionType) -> Iterator[Any]:
    """The globals that a function of the user's names, and what it names in their modules."""
    names = function.__globals__
    if _is_library(names.get("__name__")):
        return
    loaded, attributes, imports = _names_in(function.__code__)
    if not _READING_ANY_GLOBAL.isdisjoint(loaded):
        loaded = frozenset(names)
    values = [names[name] for name in loaded if name in names]
    for name, level, is_whole in imports:
        package = str(names.get("__package__")).rsplit(".", level - 1)[0] if level else ""
        if module := sys.modules.get(".".join(filter(None, [package, name]))):
            values.append(module)
            yield from [module] * is_whole  # Other code may be handed it.
    entered = set[int]()
    for value in values:
        if not issubclass(type(value), ModuleType) or _is_library(value.__name__):
            yield value
        elif id(value) not in entered:
            entered.add(id(value))
            values += (vars(value)[name] for name in attributes if name in vars(value))


class _Names(NamedTuple):
    """What some code names, with the functions inside it."""

    loaded: frozenset[str]
    """The globals that it reads."""
    every: frozenset[str]
    imports: frozenset[tuple[str, int, bool]]
    """Each module's name, its leading dots, and whether the code takes the module itself."""


@functools.lru_cache(maxsize=65536)
def _names_in(code: CodeType) -> _Names:
    steps = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    loaded = (x.argval for x in steps if x.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    imports = (
        (step.argval, level.argval, taken.argval is None)
        for level, taken, step in zip(steps, steps[1:], steps[2:], strict=False)
        if step.opname == "IMPORT_NAME"
    )
    own = _Names(frozenset(loaded), frozenset(code.co_names), frozenset(imports))
    inner = (_names_in(part) for part in code.co_consts if type(part) is CodeType)
    return _Names(*(frozenset().union(*sets) for sets in zip(own, *inner, strict=True)))


def _is_library(module: Any) -> bool:
    """Whether a module's own variables can be taken to hold none of the user's arrays."""
    return str(module).partition(".")[0] in LIBRARIES or is_standard_module(str(module))
