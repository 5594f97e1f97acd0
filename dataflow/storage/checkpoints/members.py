"""Splits an object of any kind into the objects that it holds, and the rest of its state."""

import contextvars
import copyreg
import functools
import gc
import hashlib
import io
import itertools
import mmap
import operator
import re
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dataflow.frontend.conversion.sources import instructions
from dataflow.storage.checkpoints import code
from dataflow.storage.checkpoints.atoms import is_same
from dataflow.storage.checkpoints.objects import NAMESPACES, RANDOM, Place, contents, is_random
from dataflow.values import instance_types, nests, tensors
from dataflow.values.arrays import is_sparse_type
from dataflow.values.handlers import Medium, by_type, handler_of, is_within, take_apart
from dataflow.values.instance_types import attributes_of, fields_of, plain_base
from dataflow.values.outside import is_outside, is_outside_type
from dataflow.values.tensor_types import TENSOR
from dataflow.values.training_types import own_state
from dataflow.values.user_types import REGISTERED, saved_state

_CACHING_WRAPPERS = ("functools._lru_cache_wrapper", "numba", "jax", "jaxlib", "joblib.memory")
"""Their objects stand for the function that they wrap."""


class Uncomparable(Exception):
    """An object has state that cannot be read."""

    def __init__(self, value: Any) -> None:
        self.kind = type(value).__name__


class Reading(NamedTuple):
    """An object at one moment."""

    items: Sequence[Any] = ()
    """The very objects that it holds. If it `is_keyed`, their keys and they come in turn."""
    is_keyed: bool = False
    digest: str = ""
    """That of the rest of its state, such as an array's bytes."""

    def equals(self, other: "Reading") -> bool:
        if (self.digest, len(self.items)) != (other.digest, len(other.items)):
            return False
        both = self.items, other.items
        return all(map(operator.is_, *both)) or all(map(is_same, *both))


Split = tuple[Reading, Sequence[Any] | None]
"""What an object holds, and other values that describe it. Those may be made anew each time."""


def flat(entries: Iterable[tuple[Any, Any]]) -> list[Any]:
    return [*itertools.chain.from_iterable(entries)]


def _keyed(members: Mapping[Any, Any], parts: Sequence[Any] | None = None) -> Split:
    return Reading(flat([*members.items()]), True), parts


def split(value: Any) -> Split:
    """Raises `Uncomparable` for an object of unknown kind."""
    splitter = _splitter(type(value))
    try:
        return splitter(value)
    except Exception as error:
        if splitter is _split_registered:
            raise  # It is the user's own `save` that has failed.
        raise Uncomparable(value) from error


@by_type
def _splitter(kind: type) -> Callable[[Any], Split]:
    handler = handler_of(kind)
    if handler.tag == REGISTERED:
        return _split_registered
    if kind in _HELD:
        return lambda value: (Reading(_HELD[kind](value)), None)
    if handler.empty and issubclass(kind, dict):
        return _keyed if kind is dict else _split_mapping
    if handler.empty or kind is Place:
        return lambda value: (Reading(contents(value)), None)
    if issubclass(kind, NAMESPACES):
        return lambda value: _keyed(code.members_of(value))
    if nests.is_named_tuple(kind):
        return lambda value: (Reading([*value, type(value)]), None)
    if issubclass(kind, np.ndarray):
        return _split_array
    if handler.tag == TENSOR:
        return _split_tensor
    if handler.tag == instance_types.STATEFUL:
        return lambda value: (_split_instance(value)[0], own_state(value) or None)
    if handler.tag in RANDOM:
        return _split_generator
    if is_outside_type(kind):
        return lambda value: (Reading(), None)
    if kind.__name__ in ("NpzFile", "ZipFile") and is_within(kind.__module__, "numpy", "zipfile"):
        return _split_archive
    if issubclass(kind, io.IOBase) and handler.tag != "stream":
        return _split_file
    if is_within(f"{kind.__module__}.{kind.__name__}", *_CACHING_WRAPPERS):
        return _split_wrapper
    if members := handler.members:
        return lambda value: _keyed(members(value))
    if handler.tag == instance_types.INSTANCE or is_sparse_type(kind):
        return _split_instance
    if issubclass(kind, Iterator) and not handler.state:
        return _split_iterator
    return _split_compiled if handler.tag == "compiled" else _split_by_parts


def _split_registered(value: Any) -> Split:
    return _keyed({"__class__": type(value)} | attributes_of(value), [saved_state(value)])


def _split_tensor(tensor: Any) -> Split:
    return _keyed(*tensors.library_for(tensor).members(tensor))


def _split_mapping(mapping: Any) -> Split:
    factory = getattr(mapping, "default_factory", None)
    return Reading(flat([*mapping.items(), (None, factory)]), True), None


def _split_generator(generator: Any) -> Split:
    bits = getattr(generator, "bit_generator", getattr(generator, "_bit_generator", None))
    return _keyed({"bits": bits}, [contents(generator)])


def _split_file(file: Any) -> Split:
    if is_outside(file):
        return Reading(), None
    name = getattr(file, "name", "")
    return Reading(), [name if type(name) is str else "", file.tell()]


def _split_archive(archive: Any) -> Split:
    """One that is only read counts by its checksums. Its position is of no account."""
    if (archive := getattr(archive, "zip", archive)) is None or archive.mode != "r":
        return Reading(), None
    return Reading(), [f"{member.filename} {member.CRC}" for member in archive.infolist()]


def _split_wrapper(value: Any) -> Split:
    if hasattr(value, "__wrapped__"):
        return Reading([value.__wrapped__]), None
    return _split_instance(value) if plain_base(type(value)) else _split_compiled(value)


def _split_by_parts(value: Any) -> Split:
    taken = take_apart(value, Medium.CHECKPOINT)
    if taken is None:
        return _split_compiled(value)
    buffers = [*taken[0].buffers(value)]
    return Reading(buffers), Without(buffers, [*taken[1]])


def _context_value(variable: contextvars.ContextVar[Any]) -> list[Any]:
    try:
        return [variable.get()]
    except LookupError:
        return []


_HELD: dict[type, Any] = {
    **dict.fromkeys([list, tuple, frozenset], list),
    **dict.fromkeys(
        [types.BuiltinFunctionType, types.MethodWrapperType], lambda x: [x.__self__, x.__qualname__]
    ),
    classmethod: lambda x: [x.__func__],
    staticmethod: lambda x: [x.__func__],
    property: lambda x: [x.fget, x.fset, x.fdel],
    functools.cached_property: lambda x: [x.func],
    contextvars.ContextVar: lambda x: [x.name, *_context_value(x)],
    memoryview: lambda x: [x.obj, x.format, x.shape, x.strides],
    re.Pattern: lambda x: [x.pattern, x.flags],
    types.MappingProxyType: gc.get_referents,
    weakref.ref: lambda x: [x()],
    **dict.fromkeys(map(type, ({}.keys(), {}.values(), {}.items())), gc.get_referents),
}
"""Python's own objects that only hold others."""


def _split_array(array: Any) -> Split:
    members = {} if is_within(type(array).__module__, "numpy") else fields_of(array)
    if array.dtype == object:
        held = [*np.asarray(array).flat, *members.values()]
        return Reading(held), [array.shape, getattr(array, "_mask", None)]
    parts = [_array_digest(np.asarray(array))]
    if hasattr(array, "_mask"):
        parts += [array._mask, array.fill_value, array.hardmask]
    return _keyed(members, parts)


def _array_digest(array: Any) -> Any:
    layout = f"{array.dtype.str} {array.shape} {array.strides if array.size else ()}"
    if names := array.dtype.names:  # The padding between fields may hold anything.
        return [layout, names, *(array[name] for name in names)]
    if array.dtype.hasobject:
        return [layout, array.tolist()]
    return f"{layout} {hashlib.sha256(array.ravel('K').view(np.uint8)).hexdigest()}"


def _split_instance(value: Any) -> Split:
    reading, _ = _keyed({"__class__": type(value)} | fields_of(value))
    items = instance_types.items_of(value) or []
    if isinstance(value, set):
        return Reading([*reading.items, *items]), None  # A set's reading is sorted as a whole.
    items = items if isinstance(value, dict) else flat(enumerate(items))
    return Reading([*reading.items, *items], True), None


def _split_iterator(value: Any) -> Split:
    if type(value) is types.GeneratorType:
        held = (x for x in gc.get_referents(value) if type(x) is not types.FrameType)
        return Reading([value.gi_frame and value.gi_frame.f_lasti, *held]), None
    taken = take_apart(value, Medium.CHECKPOINT)
    if taken and taken[0].tag == "dict_iterator":
        return Reading(taken[1]), None
    _, args, *state = value.__reduce__()
    if type(value).__name__ == "set_iterator" or not operator.length_hint(value, 1):
        return Reading(), [args, state]  # These give a new list of what is left.
    held = (x if type(x) is tuple else [x] for x in state)
    return Reading([*args, *itertools.chain.from_iterable(held)]), None


def _split_compiled(value: Any) -> Split:
    """An object that has no handler. Most say what they consist of, for the sake of `copy`."""
    kind = type(value)
    if kind is types.CodeType:
        return Reading(), [repr([*instructions(value)])]
    if kind is mmap.mmap:
        return Reading(), [np.frombuffer(value, np.uint8).copy(), value.tell()]
    if kind is np.ufunc:
        return Reading([value.__name__, *filter(callable, gc.get_referents(value))]), None
    if kind.__name__ == "fortran":
        return Reading([value.__name__]), None
    if kind.__name__ == "SuperLU":
        return Reading(), [value.L.tocoo(), value.U.tocoo(), value.perm_r, value.perm_c]
    if is_within(kind.__module__, "scipy.spatial") and hasattr(value, "leafsize"):
        # A k-d tree's own state holds addresses.
        return Reading(), [value.data, value.indices, value.leafsize, value.boxsize]
    attributes = fields_of(value)
    reducer = copyreg.dispatch_table.get(kind)
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return Reading([getattr(value, "__module__", "").partition(".")[0], reduced]), None
    parts = [*reduced[:3], *([*x] for x in reduced[3:5] if x is not None)]
    # SciPy's samplers give only the seed that they were made with.
    generators = [x for x in gc.get_referents(value) if is_random(x)]
    members = {"__class__": kind} | attributes | dict(enumerate(generators))
    return _keyed(members, Without([*generators, *attributes.values()], parts))


class Without(list[Any]):
    """Parts, less some objects in them that are read by themselves."""

    def __init__(self, excluded: list[Any], parts: list[Any]) -> None:
        super().__init__(parts)
        self.excluded = excluded
