"""Digests that are equal only for values that behave alike in every computation."""

import gc
import hashlib
from collections import deque
from collections.abc import Iterator
from types import CellType
from typing import Any

import numpy as np

from dataflow.values import nests
from dataflow.values.arrays import is_dense, is_sparse
from dataflow.values.handlers import handler_of

_PRINTED_EXACTLY = (bool, str, bytes, range, type(None), type(Ellipsis))
_CHECKSUM_FROM = 1 << 16
_COST_OF_ITEM = 1000
_WEIGHTS = np.frombuffer(hashlib.shake_128(b"weights").digest(4096), np.uint64) | np.uint64(1)


class Opaque(Exception):
    """A value may hold state that its digest would miss."""


def digest(value: Any) -> str:
    """Hash a nest's types, dtypes, shapes, layouts and bytes, or raise `Opaque`."""
    return _hash(_parts(value, strict=True))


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
        yield from [data] if strict or len(data) < _CHECKSUM_FROM else _checksum(data)
    elif kind is int:
        yield hex(value).encode()  # Decimal printing refuses very long integers.
    elif kind in _PRINTED_EXACTLY:
        yield ascii(value).encode()
    elif (compared := handler_of(kind).compared(value)) is not None:
        children = compared
        if nests.is_nest(value):
            yield str(len(value)).encode()
    elif strict:
        raise Opaque
    for child in children:
        yield from _parts(child, strict)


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
