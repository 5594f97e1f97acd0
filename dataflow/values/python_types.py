"""The handlers of Python's built-in types, its containers and its iterators."""

import array
import builtins
import collections
import functools
import gc
import itertools
import operator
import random
import struct
import sys
from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction
from types import CellType, EllipsisType, NoneType
from typing import Any

import numpy as np

from dataflow.values import nests
from dataflow.values.handlers import TypeHandler, ValueCategory, of_a_run

_TYPES: dict[str, type] = {
    **{x.__name__: x for x in (bool, int, float, complex, str, bytes, list, tuple, dict, set)},
    **{f"numpy.{kind.__name__}": kind for kind in np.sctypeDict.values() if kind is not np.object_},
}
_TYPE_NAMES = {kind: name for name, kind in _TYPES.items()}
_ITERATORS = {
    **{name: getattr(builtins, name) for name in ("enumerate", "iter", "reversed", "zip")},
    **{
        name: getattr(itertools, name)
        for name in ("chain", "combinations", "count", "cycle", "islice", "permutations", "product")
    },
}
_DICT_VIEWS = {f"dict_{name}": name for name in ("keys", "values", "items")}
_DICT_ITERATORS = {f"dict_{name[:-1]}iterator": name for name in _DICT_VIEWS.values()}

_CONTAINER = ValueCategory.CONTAINER
_immutable = functools.partial(TypeHandler, category=None)


def pairs(mapping: Any) -> list[Any]:
    """A mapping's keys and values in turn."""
    return [part for pair in mapping.items() for part in pair]


def unpaired(parts: Sequence[Any]) -> dict[Any, Any]:
    return dict(zip(parts[::2], parts[1::2], strict=True))


def with_state(made: Any, setter: str, *state: Any) -> Any:
    for one in (one for one in state if one is not None):
        getattr(made, setter)(one)
    return made


# Containers.


def _container(
    kind: type, parts: Callable[[Any], Any], fill: Callable[[Any, Any], object], **more: Any
) -> TypeHandler:
    def refill(container: Any, saved: Any) -> None:
        container.clear()
        fill(container, saved)

    fields: dict[str, Any] = {"empty": lambda _: kind(), "state": parts, "refill": refill} | more
    return TypeHandler(kind.__name__, kind, parts, **fields)


def _update(mapping: Any, parts: Sequence[Any]) -> None:
    mapping.update(unpaired(parts))


def _fill_defaultdict(mapping: Any, parts: Sequence[Any]) -> None:
    mapping.default_factory = parts[0]
    _update(mapping, parts[1:])


def _refill_cell(cell: CellType, parts: Sequence[Any]) -> None:
    cell.cell_contents = next(iter(parts), None)
    if not parts:
        del cell.cell_contents


def _refill_buffer(buffer: Any, items: list[Any]) -> None:
    del buffer[:]
    buffer.extend(items)


def _deque_parts(value: Any) -> list[Any]:
    return [value.maxlen, *value]


def _bounds(value: Any) -> list[Any]:
    return [value.start, value.stop, value.step]


# Classes. None is imported, as that could run any code.


def is_class(kind: type) -> bool:
    return issubclass(kind, type)


@functools.lru_cache(maxsize=256)
def _stand_in(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields, rename=True)


def _named_tuple_type(module: str, name: str, fields: tuple[str, ...]) -> Any:
    """The user's own class if its module is loaded, and otherwise one like it."""
    found: Any = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    # Python's own get stand-ins: making a `platform.uname_result` runs a process.
    is_users = module.partition(".")[0] not in sys.stdlib_module_names
    is_same = is_users and isinstance(found, type) and nests.is_named_tuple(found)
    return found if is_same and found._fields == fields else _stand_in(name, fields)


# Iterators.


def _dict_parts(value: Any, names: dict[str, str]) -> list[Any] | None:
    dicts = [found for found in gc.get_referents(value)[:1] if type(found) is dict]
    return [names[type(value).__name__], *dicts] if dicts else None


def _dict_view(name: str, mapping: dict[Any, Any]) -> Any:
    return getattr(mapping, _DICT_VIEWS[f"dict_{name}"])()


def _dict_iterator(name: str, mapping: dict[Any, Any], left: int) -> Any:
    iterator = iter(_dict_view(name, mapping))
    skip(iterator, len(mapping) - left)
    return iterator


def skip(iterator: Any, count: int) -> None:
    collections.deque(itertools.islice(iterator, count), maxlen=0)


def _iterator_parts(value: Any) -> list[Any] | None:
    try:
        maker, args, *state = value.__reduce__()
    except (TypeError, ValueError):
        return None
    calls = maker is iter and len(args) != 1
    is_known = _ITERATORS.get(getattr(maker, "__name__", "")) is maker and not calls
    return [maker.__name__, args, *state] if is_known else None


def _iterator(name: str, args: tuple[Any, ...], *state: Any) -> Any:
    if name == "iter" and len(args) != 1:
        raise ValueError("an iterator may not call a function")
    return with_state(_ITERATORS[name](*args), "__setstate__", *state)


HANDLERS = [
    _immutable("literal", lambda kind: kind in (bool, str, NoneType)),
    _immutable("ellipsis", EllipsisType, lambda _: [], lambda: ...),
    _immutable("int", int, lambda x: [hex(x)], lambda text: int(text, 16)),
    _immutable(
        "float",
        float,
        lambda x: [struct.pack("<d", x).hex()],
        lambda text: struct.unpack("<d", bytes.fromhex(text))[0],
    ),
    _immutable("complex", complex, lambda x: [x.real, x.imag], complex),
    _immutable("bytes", bytes, lambda x: [np.frombuffer(x, np.uint8).copy()], np.ndarray.tobytes),
    _immutable("range", range, _bounds, range),
    _immutable(
        "Fraction",
        Fraction,
        lambda x: [x.numerator, x.denominator],
        lambda top, bottom: Fraction(operator.index(top), bottom),
    ),
    TypeHandler("Decimal", Decimal, lambda x: [str(x)], Decimal),
    TypeHandler("slice", slice, _bounds, slice, compared=_bounds),
    TypeHandler("tuple", tuple, tuple, lambda *parts: parts, compared=tuple, category=_CONTAINER),
    TypeHandler(
        "frozenset", frozenset, tuple, lambda *parts: frozenset(parts), category=_CONTAINER
    ),
    TypeHandler(
        "named_tuple",
        nests.is_named_tuple,
        lambda x: [type(x), *x],
        lambda kind, *items: kind._make(items),
        compared=tuple,
        category=_CONTAINER,
    ),
    _container(list, list, list.extend, compared=list, category=_CONTAINER),
    _container(set, list, set.update, category=_CONTAINER),
    _container(dict, pairs, _update, compared=lambda x: [*x.items()], category=_CONTAINER),
    _container(collections.Counter, pairs, _update),
    _container(collections.OrderedDict, pairs, _update),
    _container(
        collections.defaultdict, lambda x: [x.default_factory, *pairs(x)], _fill_defaultdict
    ),
    _container(
        collections.deque,
        _deque_parts,
        lambda queue, parts: queue.extend(parts[1:]),
        empty=lambda parts: collections.deque(maxlen=parts[0]),
        compared=_deque_parts,
        category=_CONTAINER,
    ),
    TypeHandler(
        "cell",
        CellType,
        gc.get_referents,
        empty=lambda _: CellType(),
        state=gc.get_referents,
        refill=_refill_cell,
        compared=gc.get_referents,
    ),
    of_a_run(
        "buffer",
        lambda kind: kind in (bytearray, array.array),
        lambda x: [getattr(x, "typecode", None), bytes(x)],
        lambda code, data: array.array(code, data) if code else bytearray(data),
        state=list,
        refill=_refill_buffer,
    ),
    TypeHandler(
        "Random",
        random.Random,
        lambda x: [x.getstate()],
        lambda state: with_state(random.Random(), "setstate", state),
        state=random.Random.getstate,
        refill=random.Random.setstate,
    ),
    TypeHandler(
        "named_tuple_type",
        is_class,
        lambda x: [x.__module__, x.__name__, x._fields] if nests.is_named_tuple(x) else None,
        _named_tuple_type,
    ),
    TypeHandler(
        "type",
        is_class,
        lambda x: [_TYPE_NAMES[x]] if x in _TYPE_NAMES else None,
        _TYPES.__getitem__,
    ),
    of_a_run(
        "dict_view",
        lambda x: x.__name__ in _DICT_VIEWS,
        lambda x: _dict_parts(x, _DICT_VIEWS),
        _dict_view,
    ),
    of_a_run(
        "dict_iterator",
        lambda kind: kind.__name__ in _DICT_ITERATORS,
        lambda x: (parts := _dict_parts(x, _DICT_ITERATORS)) and [*parts, operator.length_hint(x)],
        _dict_iterator,
    ),
    of_a_run(
        "iterator",
        lambda kind: kind.__module__ in ("builtins", "itertools") and hasattr(kind, "__next__"),
        _iterator_parts,
        _iterator,
    ),
]
