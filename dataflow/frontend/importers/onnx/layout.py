"""Kernels for the ops that move, pick or count elements."""

import functools
import itertools
import math
from typing import Any

import numpy as np

from dataflow.frontend.importers.onnx.registry import integers, op
from dataflow.ops.definitions import ResultKind
from dataflow.ops.kernels.windows import padded

_VIEW = ResultKind.VIEW_OF_FIRST


@op("Shape")
def shape_of(x: Any, *, start: int = 0, end: int | None = None) -> Any:
    return np.array(np.shape(x)[start:end], np.int64)


@op("Size")
def size_of(x: Any) -> Any:
    return np.int64(np.size(x))


@op("Reshape", result=_VIEW)
def reshape(x: Any, shape: Any, *, allowzero: int = 0) -> Any:
    lengths = integers(shape)
    if not allowzero and 0 in lengths:
        lengths = [length or x.shape[axis] for axis, length in enumerate(lengths)]
    return x.reshape(lengths)


@op("Flatten", result=_VIEW)
def flatten(x: Any, *, axis: int) -> Any:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op("Squeeze", result=_VIEW)
def squeeze(x: Any, axes: Any = None) -> Any:
    return x.squeeze(None if axes is None else tuple(integers(axes)) or None)


@op("Unsqueeze", result=_VIEW)
def unsqueeze(x: Any, axes: Any) -> Any:
    axes = integers(axes)
    if len(axes) == 1 and 0 <= axes[0] <= x.ndim:  # Several times as fast as the general way.
        return x.reshape((*x.shape[: axes[0]], 1, *x.shape[axes[0] :]))
    return np.expand_dims(x, axes)


@op("Transpose", result=_VIEW)
def transpose(x: Any, *, perm: tuple[int, ...] | None = None) -> Any:
    return x.transpose(perm)


@op("Expand", result=_VIEW)
def expand(x: Any, shape: Any) -> Any:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(integers(shape))))


@op("Concat")
def concat(*parts: Any, axis: int = 1) -> Any:
    return np.concatenate(parts, axis)


@op("Gather", result=_VIEW)
def gather(x: Any, indices: Any, *, axis: int) -> Any:
    if not indices.ndim:  # `take` would first copy all of an array that is a strided view.
        return x[(slice(None),) * (axis % x.ndim) + (int(indices), ...)]
    return x.take(indices, axis)


@op("Slice", result=_VIEW)
def slice_of(x: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    starts, ends = integers(starts), integers(ends)
    axes = range(len(starts)) if axes is None else integers(axes)
    steps = [1] * len(starts) if steps is None else integers(steps)
    key = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        # Going backwards from before the first element, Python takes none, and ONNX takes that one.
        key[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(key)]


@op("Split", result=_VIEW)
def split_up(
    x: Any, split: Any = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> tuple[Any, ...]:
    length = x.shape[axis]
    sizes = [] if split is None else integers(split)
    if sizes and (sum(sizes) != length or len(sizes) < outputs):
        raise ValueError(f"Cannot split an axis of {length} into {outputs} parts of {sizes}.")
    sizes = sizes or [-(-length // max(num_outputs, outputs))] * outputs
    before = (slice(None),) * (axis % x.ndim)
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return tuple(x[(*before, slice(*pair))] for pair in bounds)


@op("Pad", result=_VIEW)
def pad(x: Any, pads: Any, value: Any = None, axes: Any = None, *, mode: str) -> Any:
    pads = integers(pads)
    axes = range(x.ndim) if axes is None else integers(axes)
    widths, kept = [(0, 0)] * x.ndim, [slice(None)] * x.ndim
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        widths[axis] = max(before, 0), max(after, 0)
        kept[axis] = slice(max(-before, 0), min(after, 0) or None)  # A negative width crops.
    if not x.ndim:
        return x
    if mode != "constant":
        x = x[tuple(kept)]
        for axis, width in enumerate(widths):
            x = x.take(_sources(x.shape[axis], width, mode), axis) if any(width) else x
        return x
    if value is None or not np.size(value):
        value = "" if x.dtype.kind in "OU" else 0
    return padded(x, widths, np.ravel(value)[0])[tuple(kept)]


@functools.lru_cache(maxsize=16)
def _sources(length: int, width: tuple[int, int], mode: Any) -> Any:
    """Where each element of a padded axis comes from."""
    return np.pad(np.arange(length), width, mode)


@op("Scatter")
def scatter(x: Any, indices: Any, updates: Any, *, axis: int) -> Any:
    key = list(np.indices(indices.shape, sparse=True))
    key[axis] = indices
    result = x.copy()
    result[tuple(key)] = updates
    return result


@op("OneHot")
def one_hot(indices: Any, depth: Any, values: Any, *, axis: int) -> Any:
    count, indices = int(depth.item()), indices.astype(np.int64)
    is_hot = np.where(indices < 0, indices + count, indices)[..., None] == np.arange(count)
    return values[np.moveaxis(is_hot, -1, axis).astype(np.intp)]
