"""Reductions, scans, segments and searches."""

import functools
import math
from typing import Any

import numpy as np

from dataflow.frontend.importers.tensorflow.arithmetic import divide
from dataflow.frontend.importers.tensorflow.registry import Tensor, integer, integers, op


def _axes(x: Tensor, axes: Tensor) -> tuple[int, ...]:
    """An axis may be listed twice."""
    return tuple({np.lib.array_utils.normalize_axis_index(a, x.ndim) for a in integers(axes)})


def _neutral(ufunc: np.ufunc, dtype: Any) -> Any:
    if ufunc.identity is not None:
        return ufunc.identity
    if dtype.kind == "f":
        return -np.inf if ufunc is np.maximum else np.inf
    return np.iinfo(dtype).min if ufunc is np.maximum else np.iinfo(dtype).max


def _reduce(ufunc: np.ufunc, x: Tensor, axes: Tensor, *, keep_dims: bool = False) -> Tensor:
    start = _neutral(ufunc, x.dtype)
    return ufunc.reduce(x, _axes(x, axes), x.dtype.type, keepdims=keep_dims, initial=start)


def _scan(
    ufunc: np.ufunc, x: Tensor, axis: Tensor, *, exclusive: bool = False, reverse: bool = False
) -> Tensor:
    order = slice(None, None, -1 if reverse else 1)
    totals = ufunc.accumulate(np.moveaxis(x, integer(axis), 0)[order], dtype=x.dtype.type)
    if exclusive:
        totals = np.concatenate([np.full_like(totals[:1], ufunc.identity), totals[:-1]])
    return np.moveaxis(totals[order], 0, integer(axis))


def _unsorted_segments(ufunc: np.ufunc, x: Tensor, ids: Tensor, count: Tensor) -> Tensor:
    """Negative ids are dropped. An empty segment's extreme is finite."""
    start = np.nan_to_num(x.dtype.type(_neutral(ufunc, x.dtype)))
    result = np.full((integer(count), *x.shape[ids.ndim :]), start)
    ufunc.at(result, ids[ids >= 0], x[ids >= 0])
    return result


def _segments(ufunc: np.ufunc, x: Tensor, ids: Tensor) -> Tensor:
    """An empty segment's extreme is zero."""
    result = np.full((ids.max(initial=-1) + 1, *x.shape[1:]), ufunc.identity or 0, x.dtype)
    present, starts = np.unique(ids, return_index=True)
    result[present] = ufunc.reduceat(x, starts, dtype=x.dtype.type)
    return result


_UFUNCS = {"Sum": np.add, "Prod": np.multiply, "Max": np.maximum, "Min": np.minimum}
for _name, _ufunc in _UFUNCS.items():
    op(_name)(functools.partial(_reduce, _ufunc))
    op(f"Segment{_name}")(functools.partial(_segments, _ufunc))
    op(f"UnsortedSegment{_name}")(functools.partial(_unsorted_segments, _ufunc))
op("All")(functools.partial(_reduce, np.logical_and))
op("Any")(functools.partial(_reduce, np.logical_or))
op("Cumsum")(functools.partial(_scan, np.add))
op("Cumprod")(functools.partial(_scan, np.multiply))


@op("SegmentMean")
def segment_mean(x: Tensor, ids: Tensor) -> Tensor:
    counts = np.maximum(np.bincount(ids), 1).reshape(-1, *[1] * (x.ndim - 1))
    return (_segments(np.add, x, ids) / counts).astype(x.dtype)


@op("Mean")
def mean(x: Tensor, axes: Tensor, *, keep_dims: bool = False) -> Tensor:
    # Narrow types are summed in wide ones, where neither the total nor the count overflows.
    wide = np.promote_types(x.dtype, {"i": "i8", "u": "u8"}.get(x.dtype.kind, "f4"))
    total = _reduce(np.add, x.astype(wide, copy=False), axes, keep_dims=keep_dims)
    count = math.prod(x.shape[axis] for axis in _axes(x, axes))
    return divide(total, wide.type(count)).astype(x.dtype)


@op("EuclideanNorm")
def norm(x: Tensor, axes: Tensor, *, keep_dims: bool = False) -> Tensor:
    return np.sqrt(_reduce(np.add, x * x.conj(), axes, keep_dims=keep_dims)).astype(x.dtype)


@op("L2Loss")
def half_sum_of_squares(x: Tensor) -> Tensor:
    return np.sum(x * x) / 2


@op("ArgMax")
def argmax(x: Tensor, axis: Tensor, *, output_type: str = "int64") -> Tensor:
    """A NaN is passed over, where NumPy would choose it."""
    x = np.fmax(x, np.finfo(x.dtype).min) if x.dtype.kind == "f" else x
    return np.argmax(x, integer(axis)).astype(output_type)


@op("ArgMin")
def argmin(x: Tensor, axis: Tensor, *, output_type: str = "int64") -> Tensor:
    x = np.fmin(x, np.finfo(x.dtype).max) if x.dtype.kind == "f" else x
    return np.argmin(x, integer(axis)).astype(output_type)


@op("TopKV2", outputs=2)
def top_k(x: Tensor, k: Tensor, *, index_type: str = "int32") -> tuple[Tensor, Tensor]:
    if not 0 <= integer(k) <= x.shape[-1]:
        raise ValueError(f"Cannot take the top {k} of {x.shape[-1]} values.")
    # Sorting the reverse puts the lower index first among ties. Negating would overflow.
    from_end = np.argsort(x[..., ::-1], kind="stable")[..., ::-1][..., : integer(k)]
    indices = x.shape[-1] - 1 - from_end
    return np.take_along_axis(x, indices, -1), indices.astype(index_type)


@op("Unique", outputs=2)
def unique(x: Tensor, *, out_idx: str = "int32") -> tuple[Tensor, Tensor]:
    """The values come in the order of their first occurrences."""
    _, firsts, inverse = np.unique(x, return_index=True, return_inverse=True, equal_nan=False)
    return x[np.sort(firsts)], np.argsort(np.argsort(firsts))[inverse].astype(out_idx)


@op("ListDiff", outputs=2)
def difference(x: Tensor, y: Tensor, *, out_idx: str = "int32") -> tuple[Tensor, Tensor]:
    kept = np.flatnonzero(np.isin(x, y, invert=True))
    return x[kept], kept.astype(out_idx)


@op("Where")
def where(x: Tensor) -> Tensor:
    return np.argwhere(x).astype(np.int64)
