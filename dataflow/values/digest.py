"""Digests that are equal only for values that behave alike in every computation."""

import gc
import hashlib
from collections import deque
from collections.abc import Iterator
from types import CellType
from typing import Any

import numpy as np

from dataflow.values import nests, tensors
from dataflow.values.arrays import (
    bounds_of,
    dense_parts,
    is_dense,
    is_sparse,
    is_writable_tensor,
    memory_groups,
)
from dataflow.values.handlers import handler_of

_PRINTED_EXACTLY = (bool, str, bytes, range, type(None), type(Ellipsis))
_CHECKSUM_FROM = 1 << 16
_COST_OF_ITEM = 1000
_COST_OF_TRANSFER = 20_000
_WEIGHTS = np.frombuffer(hashlib.shake_128(b"weights").digest(4096), np.uint64) | np.uint64(1)


class Opaque(Exception):
    """A value may hold state that its digest would miss."""


class _Detail(bytes):
    """A part that tells apart values which `format_1_digest` takes for one."""


def digest(value: Any) -> str:
    """Hash a nest's types, dtypes, shapes, layouts and bytes, or raise `Opaque`."""
    return _hash(_parts(value, strict=True))


def format_1_digest(value: Any) -> str:
    """The digest that checkpoints of format 1 hold."""
    return _hash(part for part in _parts(value, strict=True) if type(part) is not _Detail)


def fingerprint(value: Any) -> str:
    """A quick digest that notices changes but proves nothing.

    A large array counts by a checksum, and an object of unknown kind by its type.
    """
    return _hash(_parts(value, strict=False))


def _hash(parts: Iterator[Any]) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part)
    return hasher.hexdigest()[:32]


def _checksum(data: Any) -> Iterator[Any]:
    """Read bytes at the speed of memory, several times that of a hash."""
    whole = len(data) - len(data) % _WEIGHTS.nbytes
    blocks = data[:whole].view(np.uint64).reshape(-1, len(_WEIGHTS))
    yield blocks @ _WEIGHTS
    yield blocks[:, 0].copy()  # Flipped sign bits cancel in pairs in the weighted sums.
    yield data[whole:]


def _parts(value: Any, strict: bool) -> Iterator[Any]:
    kind = type(value)
    yield f"<{kind.__name__}>".encode()
    children: Any = ()
    if kind in (float, complex) or (issubclass(kind, np.generic) and kind is not np.void):
        scalar = np.asarray(value)
        yield scalar.dtype.str.encode() + scalar.tobytes()
    elif kind in (np.ndarray, np.matrix, np.memmap, np.void) and not value.dtype.hasobject:
        yield repr((value.dtype.str, value.dtype.fields, value.shape, value.strides)).encode()
        data = np.asarray(value).ravel(order="K").view(np.uint8)
        if strict:
            yield _Detail([value.flags.writeable])
        yield from [data] if strict or len(data) < _CHECKSUM_FROM else _checksum(data)
    elif library := tensors.library_of(value):
        children = ascii(library.outline(value)), np.ascontiguousarray(library.to_numpy(value))
    elif kind is int:
        yield hex(value).encode()  # Decimal printing refuses very long integers.
    elif kind in _PRINTED_EXACTLY or _is_tensors_constant(kind):
        yield ascii(value).encode()
    elif (compared := handler_of(kind).compared(value)) is not None:
        children = compared
        if nests.is_nest(value):
            yield str(len(value)).encode()
        if strict:
            yield _Detail(ascii([len(children), *_traits(value)]).encode())
    elif strict:
        raise Opaque
    for child in children:
        yield from _parts(child, strict)


def _is_tensors_constant(kind: type) -> bool:
    """Whether it is a dtype, a device or a shape."""
    handler = handler_of(kind)
    return handler.is_of_tensors and handler.category is None


def _traits(value: Any) -> list[Any]:
    """What a value's behaviour depends on, besides its parts and its type's name."""
    kind = type(value)
    found = [kind.__module__, kind.__qualname__, getattr(kind, "_fields", None)]
    return [*found, getattr(value, "hardmask", None)] if is_dense(value) else found


def sharing_pattern(values: Any) -> list[tuple[int, int]]:
    """Which of the mutable values in a nest are one object, or lie in one stretch of memory.

    Each gives the number of the first that it shares with, and its offset from that.
    """
    mutables, entered, pending = [], set(), [values]
    for value in pending:
        is_container = type(value) in (list, dict, deque, CellType)
        if is_container or is_dense(value) or is_writable_tensor(value):
            mutables.append(value)
            if not is_container or id(value) in entered:
                continue
            entered.add(id(value))
        if nests.is_nest(value) or type(value) in (deque, CellType):
            pending += gc.get_referents(value)
        elif is_sparse(value):
            pending += dense_parts(value)
    memories = {id(x): i for i, group in enumerate(memory_groups(mutables)) for x in group}
    first: dict[int, tuple[int, int]] = {}
    pattern = list[tuple[int, int]]()
    for value in mutables:
        address = 0 if id(value) in entered else _address(value)
        number, start = first.setdefault(memories[id(value)], (len(pattern), address))
        pattern.append((number, address - start))
    return pattern


def _address(array: Any) -> int:
    return int(array.ctypes.data) if is_dense(array) else bounds_of(array)[0]


def size_in_bytes(value: Any) -> int:
    return sum(map(_leaf_size, nests.leaves(value)))


def digest_cost(value: Any, limit: float) -> float:
    """About how many bytes of an array take as long to digest. Counting stops past `limit`."""
    cost, pending = 0, [value]
    while pending and cost <= limit:
        item = pending.pop()
        if nests.is_nest(item) or type(item) in (deque, CellType):
            cost += _COST_OF_ITEM * (1 if type(item) is CellType else len(item))
            pending += gc.get_referents(item) if cost <= limit else ()
        elif not isinstance(item, type):
            cost += _leaf_size(item)
    return cost


def _leaf_size(leaf: Any) -> int:
    if is_dense(leaf):
        return int(leaf.nbytes)
    if library := tensors.library_of(leaf):
        return library.nbytes(leaf) + (0 if library.is_on_host(leaf) else _COST_OF_TRANSFER)
    return len(leaf) if type(leaf) in (str, bytes) else 12 * (leaf.nnz if is_sparse(leaf) else 1)
