"""The kinds of value that a graph carries, and the memory behind them."""

import copy
import operator
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from dataflow.values import nests

NUMBERS = (bool, int, float, complex, np.number, np.bool_, np.datetime64)

current_sharing: ContextVar[Callable[[Callable[[Any], None], Sequence[Any]], object]] = ContextVar(
    "current_sharing", default=lambda work, parts: [*map(work, parts)]
)
"""Calls a function for each of some parts. Within a run, idle threads take some."""

_PART_BYTES = 4 << 20

# These tests use `type`, as a tracer may answer `isinstance` for the value it stands for.


def is_number(value: object) -> bool:
    return type(value) in NUMBERS or issubclass(type(value), NUMBERS[4:])


def is_dense(value: object) -> bool:
    return issubclass(type(value), np.ndarray)


def is_sparse(value: object) -> bool:
    return is_sparse_type(type(value))


def is_sparse_type(kind: type) -> bool:
    sparse = sys.modules.get("scipy.sparse")  # Unless the user imported it, there are none.
    if sparse is None:
        return False
    # Another thread may be half way through importing it.
    return issubclass(kind, (vars(sparse).get("sparray", ()), vars(sparse).get("spmatrix", ())))


def is_generator(value: object) -> bool:
    return is_generator_type(type(value))


def is_generator_type(kind: type) -> bool:
    return kind.__name__ in ("Generator", "RandomState") and hasattr(kind, "standard_t")


def is_mutable(value: object) -> bool:
    """Whether this is data that an op can write into."""
    return is_dense(value) or is_generator(value) or is_sparse(value)


def is_data(value: object) -> bool:
    """Whether tracing follows this value. Strings, `None` and other objects are static."""
    return is_number(value) or is_mutable(value)


def owner(value: Any) -> Any:
    """The object that all views of this value's memory lead back to."""
    found = value
    if is_dense(value):
        while (value := getattr(value, "base", None)) is not None:
            if is_dense(value):
                found = value
    return found


def storage_of(value: Any) -> Any:
    """What two values have in common if a write into one may show in the other.

    For an array that is its owner, or the buffer behind that. For a generator it is its bits.
    """
    if is_generator(value):
        return getattr(value, "bit_generator", None) or value._bit_generator
    value = owner(value)
    behind = value.base if is_dense(value) else None
    return value if behind is None else behind.obj if type(behind) is memoryview else behind


def dense_parts(array: Any) -> list[Any]:
    """A dense array itself, or those that a sparse matrix is made of."""
    return (
        [array] if is_dense(array) else [*filter(is_dense, nests.leaves([*vars(array).values()]))]
    )


def private_copies(*values: Any) -> tuple[Any, ...]:
    """Copies that are safe to write into, and that overlap each other as the originals do.

    A nest is copied with its arrays, if it has any.
    """
    groups: dict[int, dict[int, Any]] = defaultdict(dict)
    for value in [*filter(is_generator, values), *arrays_in(values)]:
        groups[id(storage_of(value))][id(value)] = value
    copies = {}
    for group in groups.values():
        members = list(group.values())
        is_plain = not is_dense(members[0]) or (len(members) == 1 and members[0].flags.forc)
        copied = _copy_plain(members) if is_plain else _copy_views(members)
        for original, duplicate in zip(members, copied, strict=True):
            if is_dense(original):
                duplicate.flags.writeable = original.flags.writeable
            copies[id(original)] = duplicate
    return tuple(_with_copies(value, copies) for value in values)


def _copy_plain(members: list[Any]) -> list[Any]:
    """Most of the time for a large array goes to paging its copy in, which threads can share."""
    array = members[0]
    if type(array) is not np.ndarray or array.nbytes < 2 * _PART_BYTES or array.dtype.hasobject:
        return copy.deepcopy(members)
    duplicate = np.empty_like(array)
    flat = (np.array_split(x.ravel("K"), array.nbytes // _PART_BYTES) for x in (duplicate, array))
    current_sharing.get()(lambda pair: np.copyto(*pair), [*zip(*flat, strict=True)])
    return [duplicate]


def arrays_in(nest: Any) -> Iterator[Any]:
    return (leaf for leaf in nests.leaves(nest) if is_dense(leaf) or is_sparse(leaf))


def _with_copies(value: Any, copies: dict[int, Any]) -> Any:
    if id(value) not in copies and nests.is_nest(value):
        items = [value[key] for key in nests.keys(value)]
        new = [_with_copies(item, copies) for item in items]
        is_same = all(map(operator.is_, items, new))
        copies[id(value)] = value if is_same else nests.rebuild(value, new)
    return copies.get(id(value), value)


def shared_memory(views: Sequence[Any]) -> tuple[Any, list[int]]:
    """A copy of the stretch of memory that the views span, as bytes, and where each one starts."""
    bounds = [byte_bounds(view) for view in views if view.size] or [(0, 0)]
    start, end = min(low for low, _ in bounds), max(high for _, high in bounds)
    memory = np.zeros(end - start, np.uint8)
    offsets = [view.ctypes.data - start if view.size else 0 for view in views]
    for view, offset in zip(views, offsets, strict=True):
        if view.size:
            np.ndarray(view.shape, view.dtype, memory, offset, view.strides)[...] = np.asarray(view)
    return memory, offsets


def _copy_views(views: Sequence[Any]) -> list[Any]:
    """Lay the same views over a copy of their memory."""
    if not any(view.size for view in views) or any(view.dtype.hasobject for view in views):
        return copy.deepcopy(list(views))
    memory, offsets = shared_memory(views)
    masked = [view for view in views if getattr(view, "mask", np.False_) is not np.False_]
    masks = dict(zip(map(id, masked), private_copies(*(v.mask for v in masked)), strict=True))
    copies = []
    for view, offset in zip(views, offsets, strict=True):
        duplicate: Any = np.ndarray(view.shape, view.dtype, memory, offset, view.strides)
        if id(view) in masks:
            duplicate = np.ma.array(duplicate, mask=masks[id(view)], fill_value=view.fill_value)
        copies.append(duplicate if type(duplicate) is type(view) else duplicate.view(type(view)))
    return copies
