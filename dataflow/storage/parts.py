"""How each kind of value is taken apart into simpler ones, and put together again."""

import builtins
import collections
import dataclasses
import enum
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
from types import CellType, FunctionType, MemberDescriptorType
from typing import Any

import numpy as np

from dataflow.values import nests
from dataflow.values.arrays import is_sparse

Parts = tuple[str, Sequence[Any]]

_TYPES: dict[str, type] = {
    **{kind.__name__: kind for kind in (bool, int, float, complex, str, bytes, list, tuple)},
    **{kind.__name__: kind for kind in (dict, set)},
    **{f"numpy.{kind.__name__}": kind for kind in np.sctypeDict.values() if kind is not np.object_},
}
_TYPE_NAMES = {kind: name for name, kind in _TYPES.items()}
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_ITERATORS = {
    **{name: getattr(builtins, name) for name in ("enumerate", "iter", "reversed", "zip")},
    **{
        name: getattr(itertools, name)
        for name in ("chain", "combinations", "count", "cycle", "islice", "permutations", "product")
    },
}
_DICT_VIEWS = {f"dict_{name}": name for name in ("keys", "values", "items")}
_DICT_ITERATORS = {f"dict_{name[:-1]}iterator": name for name in _DICT_VIEWS.values()}
_SPARSE_PARTS = {
    **dict.fromkeys(["csr", "csc", "bsr"], ("data", "indices", "indptr")),
    "coo": ("data", "coords"),
    "dia": ("data", "offsets"),
}

MAPPINGS = dict, collections.Counter, collections.OrderedDict, collections.defaultdict


def _pairs(mapping: Any) -> list[Any]:
    return [part for pair in mapping.items() for part in pair]


_PLAIN: dict[type, Callable[[Any], Sequence[Any]]] = {
    tuple: tuple,
    list: tuple,
    set: tuple,
    frozenset: tuple,
    **dict.fromkeys(MAPPINGS, _pairs),
    collections.defaultdict: lambda value: [value.default_factory, *_pairs(value)],
    collections.deque: lambda value: [value.maxlen, *value],
    CellType: gc.get_referents,
    int: lambda value: [hex(value)],
    float: lambda value: [struct.pack("<d", value).hex()],
    complex: lambda value: [value.real, value.imag],
    bytes: lambda value: [np.frombuffer(value, np.uint8).copy()],
    range: lambda value: [value.start, value.stop, value.step],
    slice: lambda value: [value.start, value.stop, value.step],
    type(Ellipsis): lambda value: [],
    Fraction: lambda value: [value.numerator, value.denominator],
    Decimal: lambda value: [str(value)],
    random.Random: lambda value: [value.getstate()],
    np.matrix: lambda value: [np.asarray(value)],
    np.memmap: lambda value: [np.asarray(value)],
}


def take_apart(value: Any) -> Parts | None:
    """`None` for a value that cannot be saved. Plain arrays of numbers are not handled here."""
    kind = type(value)
    if kind in _PLAIN:
        return kind.__name__, _PLAIN[kind](value)
    if isinstance(value, np.generic) and not value.dtype.hasobject:
        return "scalar", [
            value.dtype if kind is np.void else value.dtype.str,
            value.tobytes().hex(),
        ]
    if isinstance(value, np.dtype) and value.kind != "T":
        return "dtype", [np.lib.format.dtype_to_descr(value)]
    if kind is np.ndarray and value.dtype == object:
        return "objects", [value.shape, value.ravel().tolist()]
    if value is np.ma.masked:
        return "masked", []
    if kind is np.ma.MaskedArray:
        return "masked_array", [value.data, value._mask, value.fill_value, value.hardmask]
    if nests.is_nest(value):
        return "named_tuple", [kind, *value]
    if isinstance(value, type):
        return _type_parts(value)
    if isinstance(value, enum.Enum):
        return "member", [kind, value.value]
    if dataclasses.is_dataclass(value) and _is_record(kind):
        return "record", [kind, *_pairs(getattr(value, "__dict__", {}) | slots_of(value))]
    if is_sparse(value) and kind.__module__.startswith("scipy.sparse"):
        names = _SPARSE_PARTS.get(value.format)
        parts = [getattr(value, name) for name in names] if names else [value.tocoo()]
        return "sparse", [kind.__name__, value.shape, *parts]
    if kind.__module__.startswith("numpy.random"):
        return _generator_parts(value)
    if kind is FunctionType:
        defaults = value.__defaults__, value.__kwdefaults__
        return "function", [value.__code__, value.__globals__, value.__closure__, *defaults]
    return _iterator_parts(value) if kind.__module__ in ("builtins", "itertools") else None


def _type_parts(kind: Any) -> Parts | None:
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return "named_tuple_type", [kind.__module__, kind.__name__, kind._fields]
    if _loaded_class(kind.__module__, kind.__qualname__) is kind:
        return "class", [kind.__module__, kind.__qualname__]
    return ("type", [_TYPE_NAMES[kind]]) if kind in _TYPE_NAMES else None


def _is_record(kind: Any) -> bool:
    """A dataclass whose attributes are all its state, which a base such as `list` would spoil."""
    return dataclasses.is_dataclass(kind) and kind.__new__ is object.__new__


def _loaded_class(module: str, name: str) -> Any:
    """A dataclass or an enum, or else `None`. Nothing is imported."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    is_class = isinstance(found, type)
    return found if is_class and (_is_record(found) or issubclass(found, enum.Enum)) else None


def slots_of(value: Any) -> dict[str, Any]:
    members = (pair for kind in type(value).__mro__ for pair in vars(kind).items())
    names = (name for name, member in members if type(member) is MemberDescriptorType)
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def set_attributes(value: Any, parts: Sequence[Any]) -> Any:
    for name, item in zip(parts[::2], parts[1::2], strict=True):
        object.__setattr__(value, name, item)  # It may be frozen.
    return value


def _record(kind: Any, *parts: Any) -> Any:
    if not _is_record(kind):
        raise ValueError("a dataclass is not defined")
    return set_attributes(object.__new__(kind), parts)


def _member(kind: Any, value: Any) -> Any:
    if not issubclass(kind, enum.Enum):
        raise ValueError("an enum is not defined")
    return kind(value)


def _generator_parts(value: Any) -> Parts | None:
    name = type(value).__name__
    if name == "Generator":
        return name, [value.bit_generator]
    if name == "RandomState":
        return name, [value._bit_generator, value.get_state(legacy=False)]
    if name == "SeedSequence":
        return name, [value.state]
    return (
        ("BitGenerator", [name, value.seed_seq, value.state]) if name in _BIT_GENERATORS else None
    )


def _iterator_parts(value: Any) -> Parts | None:
    name = type(value).__name__
    dicts = [found for found in gc.get_referents(value)[:1] if type(found) is dict]
    if name in _DICT_VIEWS and dicts:
        return "dict_view", [_DICT_VIEWS[name], *dicts]
    if name in _DICT_ITERATORS and dicts:
        return "dict_iterator", [_DICT_ITERATORS[name], *dicts, operator.length_hint(value)]
    try:
        maker, args, *state = value.__reduce__()
    except (TypeError, ValueError):
        return None
    calls = maker is iter and len(args) != 1
    is_known = _ITERATORS.get(getattr(maker, "__name__", "")) is maker and not calls
    return ("iterator", [maker.__name__, args, *state]) if is_known else None


def refill(container: Any, parts: Sequence[Any]) -> None:
    """Make a mutable container hold what one that was taken apart did."""
    kind = type(container)
    if kind is CellType:
        container.cell_contents = next(iter(parts), None)
        if not parts:
            del container.cell_contents
        return
    container.clear()
    if kind is collections.defaultdict:
        container.default_factory, *parts = parts
    if kind in MAPPINGS:
        container.update(dict(zip(parts[::2], parts[1::2], strict=True)))
    elif kind is collections.deque:
        container.extend(parts[1:])
    else:
        (container.update if kind is set else container.extend)(parts)


def _scalar(dtype: Any, data: str) -> Any:
    dtype = np.dtype(dtype)
    return np.frombuffer(bytes.fromhex(data), dtype)[0] if dtype.itemsize else dtype.type()


def _objects(shape: tuple[int, ...], items: list[Any]) -> Any:
    return np.fromiter(items, object, len(items)).reshape(shape)


@functools.lru_cache(maxsize=256)
def _stand_in(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields, rename=True)


def _named_tuple_type(module: str, name: str, fields: tuple[str, ...]) -> Any:
    """The user's own class if its module is loaded. Importing it could run any code."""
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    # Python's own get stand-ins: making a `platform.uname_result` runs a process.
    is_users = module.partition(".")[0] not in sys.stdlib_module_names
    is_same = is_users and isinstance(found, type) and issubclass(found, tuple)
    return (
        found if is_same and getattr(found, "_fields", None) == fields else _stand_in(name, fields)
    )


def _sparse(name: str, shape: tuple[int, ...], *parts: Any) -> Any:
    import scipy.sparse

    form, kind = name[:3], getattr(scipy.sparse, name)
    if not issubclass(kind, (scipy.sparse.sparray, scipy.sparse.spmatrix)):
        raise ValueError(f"{name} is no sparse format")
    if form not in _SPARSE_PARTS:
        return kind(*parts)
    matrix = kind(parts, shape=shape)
    if "indptr" in _SPARSE_PARTS[form]:
        matrix.check_format(full_check=True)  # SciPy's kernels trust the indexes.
    return matrix


def _with_state(made: Any, setter: str, *state: Any) -> Any:
    for one in (one for one in state if one is not None):
        getattr(made, setter)(one)
    return made


def _bit_generator(name: str, seed: Any, state: dict[str, Any]) -> Any:
    made = getattr(np.random, _BIT_GENERATORS[_BIT_GENERATORS.index(name)])(seed)
    made.state = state
    return made


def _iterator(name: str, args: tuple[Any, ...], *state: Any) -> Any:
    if name == "iter" and len(args) != 1:
        raise ValueError("an iterator may not call a function")
    return _with_state(_ITERATORS[name](*args), "__setstate__", *state)


def _dict_iterator(name: str, mapping: dict[Any, Any], left: int) -> Any:
    iterator = iter(_dict_view(name, mapping))
    collections.deque(itertools.islice(iterator, len(mapping) - left), maxlen=0)
    return iterator


def _dict_view(name: str, mapping: dict[Any, Any]) -> Any:
    return getattr(mapping, _DICT_VIEWS[f"dict_{name}"])()


def _function(code: Any, names: Any, closure: Any, defaults: Any, keywords: Any) -> Any:
    made = FunctionType(code, names, None, defaults, closure)
    made.__kwdefaults__ = keywords
    return made


EMPTY: dict[str, Callable[[Any], Any]] = {
    "list": lambda _: [],
    "dict": lambda _: {},
    "Counter": lambda _: collections.Counter(),
    "OrderedDict": lambda _: collections.OrderedDict(),
    "defaultdict": lambda _: collections.defaultdict(),
    "set": lambda _: set(),
    "cell": lambda _: CellType(),
    "deque": lambda parts: collections.deque(maxlen=parts[0]),
}
"""These are made first and filled later, so they may hold themselves."""

DATA: dict[str, Callable[..., Any]] = {
    "tuple": lambda *parts: parts,
    "frozenset": lambda *parts: frozenset(parts),
    "int": lambda text: int(text, 16),
    "float": lambda text: struct.unpack("<d", bytes.fromhex(text))[0],
    "complex": complex,
    "bytes": lambda array: array.tobytes(),
    "range": range,
    "slice": slice,
    "ellipsis": lambda: Ellipsis,
    "Fraction": lambda top, bottom: Fraction(operator.index(top), bottom),
    "Decimal": Decimal,
    "matrix": lambda array: array.view(np.matrix),
    "memmap": lambda array: array,
    "scalar": _scalar,
    "dtype": np.lib.format.descr_to_dtype,
    "objects": _objects,
    "masked": lambda: np.ma.masked,
    "masked_array": lambda data, mask, fill, is_hard: np.ma.array(
        data, mask=mask, fill_value=fill, hard_mask=is_hard
    ),
    "named_tuple": lambda kind, *items: kind._make(items),
    "named_tuple_type": _named_tuple_type,
    "type": _TYPES.__getitem__,
    "sparse": _sparse,
    "Random": lambda state: _with_state(random.Random(), "setstate", state),
    "Generator": lambda bits: np.random.Generator(bits),
    "RandomState": lambda bits, state: _with_state(np.random.RandomState(bits), "set_state", state),
    "SeedSequence": lambda state: np.random.SeedSequence(**state),
    "BitGenerator": _bit_generator,
}

RUNNING: dict[str, Callable[..., Any]] = {
    "iterator": _iterator,
    "dict_view": _dict_view,
    "dict_iterator": _dict_iterator,
    "function": _function,
    "class": _loaded_class,
    "record": _record,
    "member": _member,
}
"""What only a run in progress holds. A function's code must be one that the run already has."""
