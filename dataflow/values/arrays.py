"""The kinds of value that a graph carries, and the memory behind them."""

import copy
import operator
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from dataflow.values import nests, tensors
from dataflow.values.handlers import ValueCategory, handler_of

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
    return handler_of(type(value)).category is ValueCategory.GENERATOR


def is_generator_type(kind: type) -> bool:
    """Whether it is one of NumPy's."""
    is_named_so = kind.__name__ in ("Generator", "RandomState") and hasattr(kind, "standard_t")
    return is_named_so and not tensors.package_of(kind.__module__)


def is_mutable(value: object) -> bool:
    """Whether this is data of NumPy's or SciPy's that an op can write into."""
    return is_dense(value) or is_generator_type(type(value)) or is_sparse(value)


def is_writable_tensor(value: object) -> bool:
    library = tensors.library_of(value)
    return library is not None and library.storage(value) is not None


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
    if is_generator_type(type(value)):
        return getattr(value, "bit_generator", None) or value._bit_generator
    if library := tensors.library_of(value):
        storage = library.storage(value)
        return storage_of(storage) if is_dense(storage) else value if storage is None else storage
    value = owner(value)
    if (behind := value.base if is_dense(value) else None) is None:
        return value
    return behind.obj if type(behind) is memoryview else storage_of(behind)


def is_borrowed(array: Any) -> bool:
    """Whether it may have its memory from another library, and no object shows from where."""
    return is_writable_tensor(array) or type(storage_of(array)).__name__ == "PyCapsule"


def bounds_of(array: Any) -> tuple[int, int]:
    library = tensors.library_of(array)
    return library.bounds(array) if library else byte_bounds(array) if array.size else (0, 0)


def memory_groups(values: Iterable[Any]) -> list[list[Any]]:
    """Sorts arrays, tensors and generators, so that two that may overlap are in one group."""
    by_storage: dict[int, list[Any]] = defaultdict(list)
    for value in {id(value): value for value in values}.values():
        by_storage[id(storage_of(value))].append(value)
    groups = [*by_storage.values()]
    if not tensors.is_any_imported() or not any(is_borrowed(group[0]) for group in groups):
        return groups
    return _join_overlapping(groups)


def allocations(views: Iterable[Any]) -> list[list[Any]]:
    """Sorts one such group of NumPy arrays by the block of memory that each lies in.

    An extension's object may be the base of arrays that are far apart, as a decision tree is.
    """
    by_owner: dict[int, list[Any]] = defaultdict(list)
    for view in views:
        by_owner[id(owner(view))].append(view)
    groups = [*by_owner.values()]
    return _join_overlapping(groups) if len(groups) > 1 else groups


def _join_overlapping(groups: list[list[Any]]) -> list[list[Any]]:
    merged, spans = [], []
    for group in groups:
        found = (bounds_of(x) for x in group if is_dense(x) or is_writable_tensor(x))
        if bounds := [(low, high) for low, high in found if low < high]:
            spans.append((min(bounds)[0], max(high for _, high in bounds), group))
        else:
            merged.append(group)
    end = 0
    for low, high, group in sorted(spans, key=lambda span: span[0]):
        if low < end:
            merged[-1] += group
        else:
            merged.append(group)
        end = max(end, high)
    return merged


def can_copy_together(members: Sequence[Any]) -> bool:
    """Whether copies of one such group can take its place."""
    if len({id(storage_of(x)) for x in members}) > 1:
        return False
    own = [*filter(tensors.is_tensor, map(_unwrapped, members))]
    library = tensors.library_of(own[0]) if own else None
    return library is None or (len(own) == len(members) and library.can_copy(own))


def _unwrapped(array: Any) -> Any:
    """NumPy's array, for a tensor that only wraps one."""
    library = tensors.library_of(array)
    return storage if library and is_dense(storage := library.storage(array)) else array


def dense_parts(array: Any) -> list[Any]:
    """A dense array itself, or those that a sparse matrix is made of."""
    return (
        [array] if is_dense(array) else [*filter(is_dense, nests.leaves([*vars(array).values()]))]
    )


def private_copies(*values: Any) -> tuple[Any, ...]:
    """Copies that are safe to write into, and that overlap each other as the originals do.

    A nest is copied with its arrays, if it has any.
    """
    copies: dict[int, Any] = {}
    for members in memory_groups([*filter(is_generator, values), *arrays_in(values)]):
        if can_copy_together(members):
            copies.update(zip(map(id, members), _copy_group(members), strict=True))
    return tuple(_with_copies(value, copies) for value in values)


def _copy_group(members: list[Any]) -> list[Any]:
    arrays = [*map(_unwrapped, members)]
    if library := tensors.library_of(arrays[0]):
        return library.copies(arrays)
    is_plain = not is_dense(arrays[0]) or (len(arrays) == 1 and arrays[0].flags.forc)
    copies = _copy_plain(arrays) if is_plain else _copy_views(arrays)
    for index, (member, array) in enumerate(zip(members, arrays, strict=True)):
        if is_dense(array):
            copies[index].flags.writeable = array.flags.writeable
        if library := tensors.library_of(member):
            copies[index] = library.build(copies[index], member.device)
    return copies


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
    """Those that can be written into."""
    return (x for x in nests.leaves(nest) if is_dense(x) or is_sparse(x) or is_writable_tensor(x))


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
    masked = [view for view in views if getattr(view, "mask", np.False_) is not np.False_]
    masks = dict(zip(map(id, masked), private_copies(*(v.mask for v in masked)), strict=True))
    places: dict[int, tuple[Any, int]] = {}
    for block in allocations(views):
        memory, offsets = shared_memory(block)
        places |= {id(x): (memory, offset) for x, offset in zip(block, offsets, strict=True)}
    copies = []
    for view in views:
        duplicate: Any = np.ndarray(view.shape, view.dtype, *places[id(view)], view.strides)
        if id(view) in masks:
            duplicate = np.ma.array(duplicate, mask=masks[id(view)], fill_value=view.fill_value)
        copies.append(duplicate if type(duplicate) is type(view) else duplicate.view(type(view)))
    return copies
