"""Digests that are equal only for values that behave alike in every computation."""

import gc
import hashlib
from collections import deque
from collections.abc import Iterator
from types import CellType
from typing import Any

import numpy as np

from dataflow.values import nests
from dataflow.values.arrays import dense_parts, is_dense, is_sparse, storage_of
from dataflow.values.handlers import handler_of

_PRINTED_EXACTLY = (bool, str, bytes, range, type(None), type(Ellipsis))
_CHECKSUM_FROM = 1 << 16
_COST_OF_ITEM = 1000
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
    elif kind is int:
        yield hex(value).encode()  # Decimal printing refuses very long integers.
    elif kind in _PRINTED_EXACTLY:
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


def _traits(value: Any) -> list[Any]:
    """What a value's behaviour depends on, besides its parts and its type's name."""
    kind = type(value)
    found = [kind.__module__, kind.__qualname__, getattr(kind, "_fields", None)]
    return [*found, getattr(value, "hardmask", None)] if is_dense(value) else found


def sharing_pattern(values: Any) -> list[tuple[int, int]]:
    """Which of the mutable values in a nest are one object, or lie in one stretch of memory.

    Each gives the number of the first that it shares with, and its offset from that.
    """
    first: dict[int, tuple[int, int]] = {}
    pattern, pending = list[tuple[int, int]](), [values]
    for value in pending:
        if is_dense(value) or type(value) in (list, dict, deque, CellType):
            address = value.ctypes.data if is_dense(value) else 0
            number, start = first.setdefault(id(storage_of(value)), (len(pattern), address))
            pattern.append((number, address - start))
            if is_dense(value) or number < len(pattern) - 1:
                continue
        if nests.is_nest(value) or type(value) in (deque, CellType):
            pending += gc.get_referents(value)
        elif is_sparse(value):
            pending += dense_parts(value)
    return pattern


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
    return len(leaf) if type(leaf) in (str, bytes) else 12 * (leaf.nnz if is_sparse(leaf) else 1)
