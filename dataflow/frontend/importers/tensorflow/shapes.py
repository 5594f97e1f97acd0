"""Ops that make tensors, measure them, or rearrange all their elements."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from dataflow.frontend.importers.tensorflow.registry import Tensor, integer, integers, op

Pieces = tuple[Tensor, ...]


@op("Shape")
def shape_of(x: Tensor, *, out_type: str = "int32") -> Tensor:
    return np.array(x.shape, out_type)


@op("ShapeN", outputs="N")
def shapes_of(*xs: Tensor, out_type: str = "int32") -> Pieces:
    return tuple(np.array(x.shape, out_type) for x in xs)


@op("Size")
def size_of(x: Tensor, *, out_type: str = "int32") -> Tensor:
    return np.dtype(out_type).type(x.size)


@op("Rank")
def rank_of(x: Tensor) -> Tensor:
    return np.int32(x.ndim)


@op("Fill")
def fill(shape: Tensor, value: Tensor) -> Tensor:
    return np.full(integers(shape), value)


@op("ZerosLike")
def zeros_like(x: Tensor) -> Tensor:
    return np.zeros_like(x)


@op("OnesLike")
def ones_like(x: Tensor) -> Tensor:
    return np.ones_like(x)


@op("Range")
def arange(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    if delta == 0 or (start > limit if delta > 0 else start < limit):
        raise ValueError(f"Range cannot go from {start} to {limit} in steps of {delta}.")
    if start.dtype.kind != "f":
        return np.arange(integer(start), integer(limit), integer(delta), dtype=start.dtype)
    return start + np.arange(math.ceil(abs((limit - start) / delta)), dtype=start.dtype) * delta


@op("LinSpace")
def linspace(start: Tensor, stop: Tensor, count: Tensor) -> Tensor:
    if integer(count) < 1:
        raise ValueError(f"LinSpace needs a positive count, and got {count}.")
    if integer(count) == 1:
        return start.reshape(1)
    steps = np.arange(integer(count) - 1, dtype=start.dtype)
    return np.append(start + (stop - start) / len(steps) * steps, stop)


@op("OneHot")
def one_hot(indices: Tensor, depth: Tensor, on: Tensor, off: Tensor, *, axis: int = -1) -> Tensor:
    is_hot = np.expand_dims(indices, -1) == np.arange(integer(depth))
    return np.where(np.moveaxis(is_hot, -1, axis), on, off)


@op("Reshape")
def reshape(x: Tensor, shape: Tensor) -> Tensor:
    lengths = integers(shape)
    if 0 in lengths and -1 in lengths:  # NumPy finds this ambiguous. TensorFlow skips the zeros.
        rest = math.prod(filter(None, x.shape)) // math.prod(n for n in lengths if n > 0)
        lengths = tuple(rest if n == -1 else n for n in lengths)
    return x.reshape(lengths)


@op("ExpandDims")
def expand_dims(x: Tensor, axis: Tensor) -> Tensor:
    return np.expand_dims(x, integer(axis))


@op("Squeeze")
def squeeze(x: Tensor, *, squeeze_dims: tuple[int, ...] = ()) -> Tensor:
    return np.squeeze(x, squeeze_dims or None)


@op("Transpose")
def transpose(x: Tensor, order: Tensor) -> Tensor:
    return np.transpose(x, integers(order))


@op("InvertPermutation")
def invert_permutation(order: Tensor) -> Tensor:
    return np.argsort(order).astype(order.dtype)


@op("BroadcastTo")
def broadcast_to(x: Tensor, shape: Tensor) -> Tensor:
    return np.broadcast_to(x, integers(shape))


@op("BroadcastArgs")
def broadcast_shapes(first: Tensor, second: Tensor) -> Tensor:
    return np.array(np.broadcast_shapes(integers(first), integers(second)), first.dtype)


@op("Tile")
def tile(x: Tensor, multiples: Tensor) -> Tensor:
    if multiples.size != x.ndim:
        raise ValueError(f"Cannot tile shape {x.shape} by {integers(multiples)}.")
    return np.tile(x, integers(multiples))


@op("Pack")
def pack(*xs: Tensor, axis: int = 0) -> Tensor:
    return np.stack(xs, axis)


@op("Unpack", outputs="num")
def unpack(x: Tensor, *, num: int, axis: int = 0) -> Pieces:
    if x.shape[axis] != num:
        raise ValueError(f"Cannot unpack axis {axis} of shape {x.shape} into {num} tensors.")
    rows = np.moveaxis(x, axis, 0)
    return tuple(rows[index, ...] for index in range(num))


@op("Concat")
def concat(axis: Tensor, *xs: Tensor) -> Tensor:
    return np.concatenate(xs, integer(axis))


@op("ConcatV2")
def concat_axis_last(first: Tensor, *rest: Tensor) -> Tensor:
    return concat(rest[-1], first, *rest[:-1])


@op("Split", outputs="num_split")
def split(axis: Tensor, x: Tensor, *, num_split: int) -> Pieces:
    return tuple(np.split(x, num_split, integer(axis)))


@op("SplitV", outputs="num_split")
def split_by_sizes(x: Tensor, sizes: Tensor, axis: Tensor) -> Pieces:
    length = x.shape[integer(axis)]
    lengths = np.where(sizes == -1, length - sizes[sizes != -1].sum(), sizes)
    if lengths.sum() != length or (lengths < 0).any():
        raise ValueError(f"Cannot split a length of {length} into {integers(sizes)}.")
    return tuple(np.split(x, np.cumsum(lengths)[:-1], integer(axis)))


@op("Pad", "PadV2")
def pad(x: Tensor, paddings: Tensor, value: Tensor = 0) -> Tensor:
    return np.pad(x, paddings, constant_values=value) if x.ndim else x


@op("MirrorPad")
def mirror_pad(x: Tensor, paddings: Tensor, *, mode: str) -> Tensor:
    return np.pad(x, paddings, "reflect" if mode == "REFLECT" else "symmetric")


@op("ReverseV2")
def reverse(x: Tensor, axes: Tensor) -> Tensor:
    return np.flip(x, integers(axes))


@op("Reverse")
def reverse_by_mask(x: Tensor, mask: Tensor) -> Tensor:
    return reverse(x, np.flatnonzero(mask))


@op("ReverseSequence")
def reverse_sequences(x: Tensor, lengths: Tensor, *, seq_dim: int, batch_dim: int = 0) -> Tensor:
    rows = np.moveaxis(x, (batch_dim, seq_dim), (0, 1))
    steps, ends = np.arange(rows.shape[1]), lengths[:, None]
    flipped = rows[np.arange(len(rows))[:, None], np.where(steps < ends, ends - 1 - steps, steps)]
    return np.moveaxis(flipped, (0, 1), (batch_dim, seq_dim))


@op("Roll")
def roll(x: Tensor, shifts: Tensor, axes: Tensor) -> Tensor:
    return np.roll(x, integers(shifts), integers(axes))


@op("Diag")
def diagonal_tensor(x: Tensor) -> Tensor:
    return np.diag(x.ravel()).reshape(x.shape * 2)


@op("DiagPart")
def tensor_diagonal(x: Tensor) -> Tensor:
    half = x.shape[: x.ndim // 2]
    return np.diagonal(x.reshape(math.prod(half), -1)).reshape(half)


@op("MatrixDiag")
def diagonal_matrices(x: Tensor) -> Tensor:
    return set_diagonals(np.zeros((*x.shape, x.shape[-1]), x.dtype), x)


@op("MatrixDiagPart")
def matrix_diagonals(x: Tensor) -> Tensor:
    return np.diagonal(x, axis1=-2, axis2=-1)


@op("MatrixSetDiag")
def set_diagonals(x: Tensor, diagonals: Tensor) -> Tensor:
    result, places = x.copy(), np.arange(min(x.shape[-2:]))
    result[..., places, places] = diagonals
    return result


def _band_places(rows: int, columns: int, k: Tensor, align: str) -> Iterator[tuple[Any, Any]]:
    """Each diagonal's index in the matrices, and in the packed form, where the highest is first."""
    low, high = integers(k)[0], integers(k)[-1]
    longest = min(rows + min(high, 0), columns - max(low, 0))
    for row, offset in enumerate(range(high, low - 1, -1)):
        steps = np.arange(min(rows + min(offset, 0), columns - max(offset, 0)))
        start = 0 if align.split("_")[offset < 0] == "LEFT" else longest - len(steps)
        packed = (..., start + steps) if low == high else (..., row, start + steps)
        yield (..., steps - min(offset, 0), steps + max(offset, 0)), packed


@op("MatrixSetDiagV3")
def set_band(x: Tensor, diagonals: Tensor, k: Tensor, *, align: str = "RIGHT_LEFT") -> Tensor:
    result = x.copy()
    for place, packed in _band_places(x.shape[-2], x.shape[-1], k, align):
        result[place] = diagonals[packed]
    return result


@op("MatrixDiagV3")
def band_matrices(
    x: Tensor,
    k: Tensor,
    rows: Tensor,
    columns: Tensor,
    padding: Tensor,
    *,
    align: str = "RIGHT_LEFT",
) -> Tensor:
    low, high = integers(k)[0], integers(k)[-1]
    least = [x.shape[-1] - min(high, 0), x.shape[-1] + max(low, 0)]
    least = [max(least)] * 2 if rows < 0 and columns < 0 else least
    sizes = (
        n if given < 0 else int(given) for n, given in zip(least, (rows, columns), strict=True)
    )
    shape = (*x.shape[: -1 if low == high else -2], *sizes)
    return set_band(np.full(shape, padding, x.dtype), x, k, align=align)


@op("MatrixDiagPartV3")
def packed_band(x: Tensor, k: Tensor, padding: Tensor, *, align: str = "RIGHT_LEFT") -> Tensor:
    (*batch, rows, columns), low, high = x.shape, integers(k)[0], integers(k)[-1]
    longest = min(rows + min(high, 0), columns - max(low, 0))
    result = np.full([*batch, *[high - low + 1] * (low < high), longest], padding, x.dtype)
    for place, packed in _band_places(rows, columns, k, align):
        result[packed] = x[place]
    return result


op("MatrixSetDiagV2")(functools.partial(set_band, align="LEFT_LEFT"))
op("MatrixDiagV2")(functools.partial(band_matrices, align="LEFT_LEFT"))
op("MatrixDiagPartV2")(functools.partial(packed_band, align="LEFT_LEFT"))


@op("MatrixBandPart")
def band(x: Tensor, below: Tensor, above: Tensor) -> Tensor:
    x = x if below < 0 else np.triu(x, -integer(below))
    return x if above < 0 else np.tril(x, integer(above))
