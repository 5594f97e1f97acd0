"""Slices, gathers and scatters. Unlike a slice's bounds, a gather's indices may not be negative."""

from typing import Any

import numpy as np

from dataflow.frontend.importers.tensorflow.registry import Tensor, integer, integers, op


@op("StridedSlice", checks_from=1)
def strided_slice(
    x: Tensor,
    begin: Tensor,
    end: Tensor,
    strides: Tensor,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Tensor:
    index: list[Any] = []
    bounds = zip(integers(begin), integers(end), integers(strides), strict=True)
    for position, (start, stop, step) in enumerate(bounds):
        bit = 1 << position
        if ellipsis_mask & bit:
            index.append(...)
        elif new_axis_mask & bit:
            index.append(None)
        elif shrink_axis_mask & bit:
            index.append(start)
        else:
            index.append(
                slice(None if begin_mask & bit else start, None if end_mask & bit else stop, step)
            )
    return _tensor(x[tuple(index)], x)


def _tensor(part: Any, whole: Tensor) -> Tensor:
    """One element of an array of strings is bare `bytes`, which has no shape."""
    return np.asarray(part, object) if whole.dtype.hasobject else part


@op("Slice", checks_from=1)
def slice_by_size(x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    index = []
    for start, count, length in zip(integers(begin), integers(size), x.shape, strict=True):
        stop = length if count == -1 else start + count
        if not 0 <= start <= stop <= length:
            raise IndexError(f"A slice of size {size} at {begin} is outside the shape {x.shape}.")
        index.append(slice(start, stop))
    return _tensor(x[tuple(index)], x)


def _checked(indices: Tensor) -> Tensor:
    if (indices < 0).any():
        raise IndexError(f"The index {indices.min()} is negative.")
    return indices


@op("Gather", "GatherV2", checks_from=1)
def gather(x: Tensor, indices: Tensor, axis: Tensor = None, *, batch_dims: int = 0) -> Tensor:
    along = np.lib.array_utils.normalize_axis_index(0 if axis is None else integer(axis), x.ndim)
    if not batch_dims:
        return _tensor(np.take(x, _checked(indices), along), x)
    batch = batch_dims + indices.ndim if batch_dims < 0 else batch_dims
    result = np.empty((*x.shape[:along], *indices.shape[batch:], *x.shape[along + 1 :]), x.dtype)
    for place in np.ndindex(x.shape[:batch]):
        result[place] = np.take(x[place], _checked(indices[place]), along - batch)
    return result


def _places(indices: Tensor) -> tuple[Tensor, ...]:
    return tuple(np.moveaxis(_checked(indices), -1, 0))


@op("GatherNd", checks_from=1)
def gather_places(x: Tensor, indices: Tensor) -> Tensor:
    if not indices.shape[-1]:
        return np.broadcast_to(x, indices.shape[:-1] + x.shape)
    return _tensor(x[_places(indices)], x)


@op("ScatterNd", checks_from=0)
def scatter(indices: Tensor, updates: Tensor, shape: Tensor) -> Tensor:
    return scatter_add(np.zeros(integers(shape), updates.dtype), indices, updates)


@op("TensorScatterAdd", checks_from=1)
def scatter_add(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    result = x.copy()
    np.add.at(result, _places(indices), updates)
    return result


@op("TensorScatterSub", checks_from=1)
def scatter_subtract(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return scatter_add(x, indices, -updates)


@op("TensorScatterUpdate", checks_from=1)
def scatter_update(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    result = x.copy()
    result[_places(indices)] = updates
    return result


@op("DynamicPartition", outputs="num_partitions", checks_from=1)
def partition(x: Tensor, parts: Tensor, *, num_partitions: int) -> tuple[Tensor, ...]:
    if (_checked(parts) >= num_partitions).any():
        raise IndexError(f"There is no partition {parts.max()} among {num_partitions}.")
    return tuple(x[parts == part] for part in range(num_partitions))


@op("DynamicStitch", "ParallelDynamicStitch", checks_from=0)
def stitch(*inputs: Tensor) -> Tensor:
    indices, pieces = inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]
    length = 1 + max(places.max(initial=-1) for places in indices)
    result = np.zeros((length, *pieces[0].shape[indices[0].ndim :]), pieces[0].dtype)
    for places, piece in zip(indices, pieces, strict=True):
        result[_checked(places)] = piece
    return result
