"""How formats 1 and 2 looked into objects. Their digests rest on it, so it may not change."""

import contextlib
import dataclasses
import functools
import io
import random
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, GeneratorType, MethodType, SimpleNamespace
from typing import Any

import numpy as np

from dataflow.frontend.conversion import opaque
from dataflow.frontend.conversion.packages import module_package
from dataflow.storage.checkpoints.objects import Place, contents, is_random, is_registered
from dataflow.values import nests
from dataflow.values.abstract_types import is_immutable
from dataflow.values.arrays import is_dense, is_sparse
from dataflow.values.digest import Opaque, fingerprint, format_1_digest
from dataflow.values.handlers import UNKNOWN, Medium, TypeHandler, handler_of, take_apart
from dataflow.values.instance_types import attributes_of, slots_of
from dataflow.values.ownership import is_library_file, is_users
from dataflow.values.python_types import pairs

NAMED_ITEMS = 1000
"""The items of a longer container get no names of their own."""

_DIGEST_DEPTH = 6
_TAGS = frozenset(
    """
    BitGenerator Counter Decimal Generator OrderedDict Random RandomState SeedSequence buffer cell
    defaultdict deque dict dict_iterator dict_view frozenset iterator list masked masked_array
    matrix named_tuple objects registered scalar set slice sparse subclass tuple
    """.split()  # noqa: SIM905
)
"""The handlers that there were for mutable values."""


def _handler(value: Any) -> TypeHandler:
    return found if (found := handler_of(type(value))).tag in _TAGS else UNKNOWN


def _contents(value: Any) -> Any:
    if type(value) is Place or _handler(value).state:
        return contents(value)
    return list(value) if isinstance(value, tuple) else pairs(slots_of(value))


def _is_container(value: Any) -> bool:
    return bool(_handler(value).empty) or type(value) is Place or _has_slots(value)


def _is_iterator(value: Any) -> bool:
    """Whether it is an iterator that counts by its position, and not by its attributes."""
    return isinstance(value, Iterator) and not (_is_own(value) or _handler(value).state)


def is_transparent(value: Any, depth: int = _DIGEST_DEPTH) -> bool:
    """Whether any change in it would be seen. Another library's object may hide one."""
    if is_immutable(value) or type(value) is FunctionType or is_registered(value):
        return True
    is_known = _may_change(value) or nests.is_nest(value) or _is_users(value)
    return is_known and depth > 0 and all(is_transparent(x, depth - 1) for _, x in items_of(value))


def _may_change(value: Any) -> bool:
    if is_dense(value) or is_sparse(value):
        return True
    return bool(_handler(value).state) or _is_container(value) or _is_iterator(value)


def _is_own(value: Any) -> bool:
    """Whether its class is the user's. One that is registered counts by what it saves instead."""
    return is_users(type(value).__module__) and not is_registered(value)


def _has_slots(value: Any) -> bool:
    has_slots = bool(getattr(type(value), "__slots__", ()))
    return has_slots and _is_own(value) and not nests.is_nest(value)


def _is_users(value: Any) -> bool:
    """Whether it is an instance with attributes to look into."""
    is_instance = hasattr(value, "__dict__") and not isinstance(value, type)
    return type(value) is SimpleNamespace or (is_instance and _is_own(value))


def _digest_of(
    value: Any, code_of: Callable[[FunctionType], Any], depth: int = _DIGEST_DEPTH
) -> str:
    """The same in every process. An object of unknown kind counts by its name or its type."""
    if type(value) is FunctionType:
        value = code_of(value)
    elif is_random(value):
        value = _contents(value)
    try:
        return format_1_digest(value)
    except Opaque:
        name = repr(value) if is_immutable(value) else getattr(value, "__name__", None)
        inner = [_digest_of(part, code_of, depth - 1) for part in _inside(value)] if depth else []
        is_unordered = type(value) in (set, frozenset)
        return fingerprint([type(value).__name__, name, sorted(inner) if is_unordered else inner])


def _inside(value: Any) -> Any:
    """What tells a value from others of its type, where `digest` does not know the type."""
    if isinstance(value, type) or is_immutable(value):
        return []
    if is_registered(value):
        return _contents(value)
    if type(value) is GeneratorType:
        frame = value.gi_frame
        return [frame.f_lasti, *frame.f_locals.values()] if frame else []
    if isinstance(value, io.IOBase):
        # What is written is an effect, and may happen again. What is read must not.
        with contextlib.suppress(OSError, ValueError):
            return [] if value.writable() else [getattr(value, "buffer", value).tell()]
        return []
    if type(value).__module__.partition(".")[0] in ("datetime", "pathlib"):
        return [repr(value)]
    if hasattr(type(value), "to_numpy"):  # A data frame or a series.
        return [np.ascontiguousarray(value.to_numpy())]
    if _handler(value).tag == "buffer":
        return [bytes(value)]
    if type(value) in (map, filter):
        return value.__reduce__()[1]
    if dataclasses.is_dataclass(value):
        return []  # Its attributes have digests of their own.
    taken = take_apart(value, Medium.CHECKPOINT)
    return taken[1] if taken and taken[0].tag in _TAGS else []


def _entries_of(value: Any) -> dict[Any, Any] | None:
    """The items of a small plain dict, or the attributes of a slotted or registered object."""
    if is_registered(value):
        return attributes_of(value)
    if _has_slots(value):
        return slots_of(value)
    is_small = type(value) is dict and len(value) <= NAMED_ITEMS
    return value if is_small and all(type(key) in (str, int) for key in value) else None


def items_of(value: Any) -> Iterator[tuple[Any, Any]]:
    """The objects inside a piece of data, each with a key."""
    if type(value) is MethodType:
        yield from enumerate([value.__func__, value.__self__])
    elif type(value) is functools.partial:
        yield from enumerate([value.func, value.args, value.keywords])
    elif _is_container(value) or nests.is_nest(value):
        items = _contents(value)
        yield from enumerate(items) if len(items) <= NAMED_ITEMS and type(value) is not set else ()
    if _is_users(value):
        yield "attributes", vars(value)


def code_referents(item: Any) -> list[tuple[str, Any]]:
    """What leads from a function to other code, and to random generators, each with a label."""
    found: list[tuple[str, Any]] = []
    if type(item) is CodeType:
        found = [(getattr(x, "co_name", ""), x) for x in item.co_consts]
    elif type(item) is CellType:
        found = [("in a cell", x) for x in _contents(item)]
    elif type(item) is MethodType:
        found = [("", item.__func__), ("self", item.__self__)]
    elif type(item) is FunctionType and _may_look_into(item):
        code, names = item.__code__, item.__globals__
        codes = [code]
        for one in codes:
            codes += (inner for _, inner in code_referents(one))
        used = [name for one in codes for name in one.co_names]
        found = [
            ("", code),
            ("globals", names),
            *zip(code.co_freevars, item.__closure__ or (), strict=True),
        ]
        found += [("default", x) for x in item.__defaults__ or ()]
        found += [(name, names[name]) for name in used if name in names]
        found += [("shared", x) for x in _shared_generators([x for _, x in found], used)]
    elif type(item) is dict and "__builtins__" not in item:
        found = [(f"{k!s:.40}", x) for k, x in item.items() if type(x) is CellType or is_random(x)]
    elif _is_users(item):
        found = [(name, x) for name, x in vars(item).items() if is_random(x)]
    lists = [(label, x) for label, x in found if type(x) in (list, tuple)]
    found += [(label, x) for label, items in lists for x in items[:NAMED_ITEMS] if is_random(x)]
    kinds = CodeType, CellType, FunctionType, MethodType, dict
    return [(label, x) for label, x in found if type(x) in kinds or is_random(x) or _is_users(x)]


def _shared_generators(found: list[Any], used: list[str]) -> list[Any]:
    """Those behind `np.random.rand` and `random.random`, if code with these names may draw."""
    drawn: list[Any] = [x for x in found if type(x).__name__.endswith("method")]
    if any(x is np.random or (x is np and "random" in used) for x in found):
        drawn.append(np.random.rand)
    if any(x is random for x in found):
        drawn.append(random.random)
    return [x.__self__ for x in drawn if is_random(getattr(x, "__self__", None))]


def _may_look_into(function: FunctionType) -> bool:
    """Of our own functions, only those that stand for the user's code."""
    if module_package(function.__globals__) == "dataflow":
        return function.__globals__ is vars(opaque) and function.__closure__ is not None
    return not is_library_file(function.__code__.co_filename)


def digest_at(value: Any, code_of: Callable[[FunctionType], Any], names: dict[int, str]) -> str:
    """The digest of a named object. What it holds counts by name, if it has one."""
    if not (_is_container(value) or nests.is_nest(value)):
        return _digest_of(value, code_of)
    items = [x if is_immutable(x) else [names.get(id(x), x)] for x in _contents(value)]
    if type(value) is set:
        items = sorted(_digest_of(item, code_of) for item in items)
    return _digest_of(items, code_of)


def items_by_key(value: Any) -> list[tuple[Any, Any]]:
    """Like `items_of`, but a dict's items go by their keys."""
    if (entries := _entries_of(value)) is None:
        return [*items_of(value)]
    named = [(repr(key), item) for key, item in entries.items()]
    return named + [pair for pair in items_of(value) if pair[0] == "attributes"]
