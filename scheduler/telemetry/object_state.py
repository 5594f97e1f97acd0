"""A hash of all the state that can be seen in some values, for suspicions.

It follows attributes, closures, random generators and the variables of suspended generators, and
runs none of the user's code. Equal hashes prove nothing: code may keep state anywhere.
"""

import _thread
import array
import contextlib
import datetime
import decimal
import gc
import hashlib
import logging
import mmap
import operator
import random
import re
import sys
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from typing import Any

import numpy as np

from dataflow.values import tensors
from dataflow.values.digest import fingerprint, size_in_bytes
from dataflow.values.handlers import handler_of
from dataflow.values.ownership import is_users
from dataflow.values.tensor_types import shared_torch_generators

_COST_OF_ITEM = 1000
"""In bytes of an array that take as long to read."""
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8

_PRINTED = {
    *(bool, float, complex, range, types.NoneType, types.EllipsisType, decimal.Decimal),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta),
}
_COLLECTIONS = {list, tuple, set, frozenset, deque, dict, OrderedDict, defaultdict}
_HOLDERS = {object, slice, types.SimpleNamespace, types.CellType, types.MappingProxyType}
"""All their state is in the objects that they refer to."""
_DESCRIPTORS = (types.GetSetDescriptorType, types.MemberDescriptorType)
_STATELESS = (
    *(types.ModuleType, types.CodeType, types.FrameType, *_DESCRIPTORS),
    *(_thread.LockType, _thread.RLock),
    *(logging.Logger, re.Pattern, weakref.ref, mmap.mmap, np.dtype),
)


class _TooCostly(Exception):
    pass


class StateHasher:
    """Hashes values, and all that they hold, at a cost of at most `limit` bytes."""

    def __init__(self, limit: float) -> None:
        self.cost = 0
        self._limit = limit
        self._hash = hashlib.sha256()
        self._seen: dict[int, tuple[int, Any]] = {}
        """Each object is kept, so that no other takes its id."""

    def digest(self, held: Iterable[Any], surroundings: Iterable[Any] = ()) -> str | None:
        """`None` if the cost is too high, or if something that is `held` cannot be read.

        The `surroundings` are code and what it names. What cannot be read of them is passed over.
        """
        pending = [(x, False) for x in surroundings] + [(x, True) for x in held]
        try:
            while pending:
                value, is_held = pending.pop()
                self._charge(_COST_OF_ITEM)
                parts = self._visit(value)
                if parts is None and is_held:
                    return None
                pending += [(x, is_held and not _is_code(value)) for x in parts or ()]
        except (_TooCostly, RuntimeError, ValueError):  # Another thread may be changing a value.
            return None
        return self._hash.hexdigest()[:32]

    def _charge(self, cost: int) -> None:
        self.cost += cost
        if self.cost > self._limit:
            raise _TooCostly

    def _add(self, text: object) -> None:
        self._hash.update(f"{text};".encode(errors="replace"))

    def _visit(self, value: Any) -> Iterable[Any] | None:
        """Hash what is the value's own. Returns the values that it holds, if they are known."""
        kind = type(value)
        if kind in _PRINTED or kind in (int, str, bytes):
            self._own_bytes(value, kind)
            return ()
        if issubclass(kind, np.number | np.bool_):
            self._hash.update(np.generic.tobytes(value))
            return ()
        if id(value) in self._seen:
            self._add(self._seen[id(value)][0])
            return ()
        self._seen[id(value)] = len(self._seen), value
        self._add(id(kind))
        if issubclass(kind, _STATELESS):
            return ()
        if issubclass(kind, type):
            return [*vars(value).values()] if is_users(value.__module__) else ()
        if kind is types.FunctionType:
            return _environment(value)
        if handler_of(kind).is_of_tensors:
            return self._visit_tensor(value)
        return self._visit_data(value, _compiled_base(kind))

    def _visit_tensor(self, value: Any) -> Iterable[Any] | None:
        """Or what goes with one. A parameter's gradient is state too."""
        handler = handler_of(type(value))
        if (behind := tensors.untraced(value)) is not value:
            return [behind]
        if not (tensors.is_tensor(value) or handler.category is None):
            return handler.compared(value)
        self._charge(size_in_bytes(value))
        self._add(fingerprint(value))
        return [tensors.gradient_of(value)]

    def _visit_data(self, value: Any, base: Any) -> Iterable[Any] | None:
        if base in _COLLECTIONS:
            self._add(size := base.__len__(value))
            if self.cost + _COST_OF_ITEM * size > self._limit:
                self._charge(_COST_OF_ITEM * size)
            return [*(dict.keys(value) if issubclass(base, dict) else ()), *gc.get_referents(value)]
        if base is np.ndarray:
            plain = np.asarray(value)
            self._charge(plain.size * _COST_OF_ITEM if plain.dtype.hasobject else plain.nbytes)
            if plain.dtype.hasobject:
                return [*plain.flat]
            self._add(fingerprint(plain))
        elif base in (int, float, str, bytes, bytearray, array.array):
            self._own_bytes(value, base)
        elif base is types.GeneratorType:
            if value.gi_running:
                return None
            self._add(value.gi_frame and value.gi_frame.f_lasti)
        elif (drawn := _generator_state(value, base)) is not None:
            self._add(drawn)
            return ()
        elif base.__module__ in ("builtins", "collections", "_collections") and _iterates(base):
            self._add(operator.length_hint(value) if base is type(value) else 0)
        elif base is types.BuiltinFunctionType:
            return [value.__self__]
        elif base not in _HOLDERS and not _is_wrapper(base):
            return () if "__call__" in vars(base) else None
        # Unlike `vars`, this leaves an object's attributes as fast as they were.
        return gc.get_referents(value)

    def _own_bytes(self, value: Any, base: Any) -> None:
        if base in _PRINTED:
            self._add(base.__repr__(value))
            return
        self._charge(base.__sizeof__(value))
        if base in (int, str):
            self._add(hex(value) if base is int else str.__str__(value))
        else:
            self._hash.update(value)


def global_generators() -> list[Any]:
    """Those behind `random.random`, `np.random.rand` and `torch.rand`. Any code may use them."""
    numpys = sys.modules.get("numpy.random")
    functions = [random.random, getattr(numpys, "rand", None)]
    found = [getattr(function, "__self__", None) for function in functions]
    return [*found, *shared_torch_generators().values()]


def attributes(value: Any) -> dict[str, Any]:
    """What a plain object has stored in itself, by name. Any other value has nothing."""
    kind, found = type(value), dict[str, Any]()
    if _compiled_base(kind) not in (object, types.SimpleNamespace):
        return {}
    for name, member in (pair for base in kind.__mro__ for pair in vars(base).items()):
        with contextlib.suppress(AttributeError):  # A slot is not set.
            if name == "__dict__" and type(member) in _DESCRIPTORS:
                found |= member.__get__(value)
            elif type(member) is types.MemberDescriptorType:
                found[name] = member.__get__(value)
    return found


def _compiled_base(kind: type) -> type:
    """The first class of its ancestry that no `class` statement has made."""
    return next(
        base
        for base in kind.__mro__
        if base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE
        or type(vars(base).get("__new__")) is types.BuiltinFunctionType
    )


def _is_code(value: Any) -> bool:
    return issubclass(type(value), type | types.FunctionType)


def _iterates(base: type) -> bool:
    """Whether it is an iterator, or a view of a dict."""
    return "__next__" in vars(base) or base.__name__.startswith("dict_")


def _is_wrapper(base: type) -> bool:
    return base in (types.MethodType, staticmethod, classmethod) or base.__module__ == "functools"


def _environment(function: types.FunctionType) -> list[Any]:
    """A function's closure and defaults, and if it is the user's, the globals that it names."""
    names = function.__code__.co_names if is_users(function.__module__) else ()
    named = [function.__globals__.get(name) for name in names if name in function.__globals__]
    return [function.__closure__, function.__defaults__, *named]


def _generator_state(value: Any, base: Any) -> object:
    """What changes whenever a random generator draws. `None` for any other value."""
    if base is random.Random.__base__:
        is_seeded = not issubclass(type(value), random.SystemRandom)
        return hash(vars(base)["getstate"](value)) if is_seeded else None
    if not base.__module__.startswith("numpy.random"):
        return None
    if base is np.random.RandomState:
        return fingerprint(base.get_state(value, legacy=False))
    bits = base.bit_generator.__get__(value) if base is np.random.Generator else value
    is_numpys = issubclass(type(bits), np.random.BitGenerator) and not is_users(
        type(bits).__module__
    )
    return fingerprint(bits.state) if is_numpys else None
