"""Kernels for matrix products, convolution, pooling and batch normalization."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from dataflow.frontend.importers.onnx.arithmetic import widened
from dataflow.frontend.importers.onnx.layout import padded
from dataflow.frontend.importers.onnx.registry import op

Sizes = tuple[int, ...]

_SMALL = 1 << 13


@op("MatMul")
def matmul(a: Any, b: Any) -> Any:
    return (widened(a) @ widened(b)).astype(a.dtype, copy=False)


@op("Gemm")
def gemm(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Any:
    result = widened(a.mT if transA and a.ndim > 1 else a) @ widened(b.T if transB else b)
    if alpha != 1:
        result = result * alpha
    if c is not None and beta:
        result = result + (widened(c) if beta == 1 else widened(c) * beta)
    return result.astype(a.dtype, copy=False)


class _Axis(NamedTuple):
    """How a window slides along one spatial axis."""

    size: int
    stride: int
    dilation: int
    before: int
    after: int
    overhang: int
    """How far the last window reaches beyond the padding, in `ceil_mode`."""
    positions: int


@functools.lru_cache(maxsize=256)
def _axes(
    shape: Sizes,
    window: Sizes,
    strides: Sizes,
    dilations: Sizes,
    pads: Sizes,
    auto_pad: str,
    ceil: int,
) -> tuple[_Axis, ...]:
    rank = len(shape) - 2
    if len(window) != rank or min((*window, *strides, *dilations)) < 1 or min((0, *pads)) < 0:
        raise ValueError(f"A window of {window} with these steps and pads cannot cover {shape}.")
    axes = []
    for i, length in enumerate(shape[2:]):
        stride, dilation = strides[i] if strides else 1, dilations[i] if dilations else 1
        span = (window[i] - 1) * dilation + 1
        before, after = (pads[i], pads[rank + i]) if pads and auto_pad != "VALID" else (0, 0)
        if auto_pad.startswith("SAME"):
            total = max((length - 1) // stride * stride + span - length, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
        room = before + length + after - span
        last = room // stride
        if ceil and room % stride and (last + 1) * stride < before + length:
            last += 1
        overhang = max(last * stride - room, 0)
        axes.append(_Axis(window[i], stride, dilation, before, after, overhang, max(last + 1, 0)))
    return tuple(axes)


def _windows(x: Any, axes: tuple[_Axis, ...], filler: Any) -> Any:
    """A view with the axes (batch, channel, *place in the window, *place of the window)."""
    x = padded(x, [(0, 0), (0, 0), *((a.before, a.after + a.overhang) for a in axes)], filler)
    pairs = list(zip(axes, x.strides[2:], strict=True))
    shape = (*x.shape[:2], *(a.size for a in axes), *(a.positions for a in axes))
    steps = (*(a.dilation * step for a, step in pairs), *(a.stride * step for a, step in pairs))
    return as_strided(x, shape, x.strides[:2] + steps, writeable=False)


@functools.lru_cache(maxsize=64)
def _window_indices(shape: Sizes, axes: tuple[_Axis, ...]) -> Any:
    """`_windows` of one row as indices into its elements. The padding is at -1."""
    return _windows(np.arange(math.prod(shape)).reshape(1, *shape), axes, -1).ravel()


def _columns(x: Any, axes: tuple[_Axis, ...], size: int) -> Any:
    """A copy of the windows, which have `size` elements for each row of the batch."""
    if not x.size or max(size, x.size) > _SMALL:
        return np.ascontiguousarray(_windows(x, axes, 0))
    # For a frame of a stream, making the view would take longer than the arithmetic.
    rows = np.zeros((len(x), x.size // len(x) + 1), x.dtype)
    rows[:, :-1] = x.reshape(len(x), -1)
    return rows.take(_window_indices(x.shape[1:], axes), 1)


@op("Conv")
def convolve(
    x: Any,
    weights: Any,
    bias: Any = None,
    *,
    auto_pad: str,
    group: int,
    kernel_shape: Sizes = (),
    strides: Sizes = (),
    dilations: Sizes = (),
    pads: Sizes = (),
) -> Any:
    axes = _axes(x.shape, weights.shape[2:], strides, dilations, pads, auto_pad, 0)
    places, depth = [axis.positions for axis in axes], math.prod(weights.shape[1:])
    count = math.prod(places)
    columns = _columns(widened(x), axes, group * depth * count).reshape(len(x), group, depth, count)
    result = widened(weights).reshape(group, -1, depth) @ columns
    if bias is not None:
        result += bias.reshape(group, -1, 1)
    return result.reshape(len(x), len(weights), *places).astype(x.dtype, copy=False)


@op("ConvTranspose")
def convolve_transposed(
    x: Any,
    weights: Any,
    bias: Any = None,
    *,
    auto_pad: str,
    group: int,
    kernel_shape: Sizes = (),
    strides: Sizes = (),
    dilations: Sizes = (),
    pads: Sizes = (),
    output_padding: Sizes = (),
    output_shape: Sizes = (),
) -> Any:
    rank, lengths, window = x.ndim - 2, np.array(x.shape[2:]), weights.shape[2:]
    steps, gaps = np.array(strides or (1,) * rank), np.array(dilations or (1,) * rank)
    reach = (lengths - 1) * steps + 1
    full = reach + (np.array(window) - 1) * gaps + (output_padding or 0)
    before, after = np.reshape(pads or (0,) * 2 * rank, (2, rank))
    if output_shape or auto_pad.startswith("SAME"):
        excess = full - (output_shape[-rank:] or lengths * steps)
        before = np.maximum(excess // 2 if auto_pad == "SAME_UPPER" else excess - excess // 2, 0)
        after = excess - before

    channels = group * weights.shape[1]
    rows = widened(x).reshape(len(x), group, x.shape[1] // group, lengths.prod())
    spread = widened(weights).reshape(group, rows.shape[2], -1).mT @ rows
    spread = spread.reshape(len(x), channels, *window, *lengths)
    result = np.zeros((len(x), channels, *np.maximum(full, full - after)), spread.dtype)
    for place in np.ndindex(*window):
        start = gaps * place
        result[:, :, *map(slice, start, start + reach, steps)] += spread[:, :, *place]
    result = result[:, :, *map(slice, before, full - after)]
    if bias is not None:
        result += widened(bias).reshape(-1, *[1] * rank)
    return result.astype(x.dtype, copy=False)


def _pooled(ufunc: np.ufunc, x: Any, axes: tuple[_Axis, ...], filler: Any) -> Any:
    windows = _windows(x, axes, filler)
    # Whole planes at a time: reducing over a window's short axes is several times slower.
    planes = (windows[:, :, *place] for place in np.ndindex(*(axis.size for axis in axes)))
    result = next(planes).copy()
    for plane in planes:
        ufunc(result, plane, out=result)
    return result


@op("MaxPool")
def max_pool(
    x: Any,
    *,
    auto_pad: str,
    kernel_shape: Sizes,
    strides: Sizes = (),
    dilations: Sizes = (),
    pads: Sizes = (),
    ceil_mode: int = 0,
    storage_order: int = 0,
    outputs: int,
) -> tuple[Any, ...]:
    axes = _axes(x.shape, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    lowest = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf
    largest = _pooled(np.maximum, x, axes, lowest)
    if outputs == 1:
        return (largest,)
    numbers = np.arange(x.size, dtype=np.int64).reshape(x.shape)
    if storage_order:  # The spatial axes count in column-major order.
        numbers = numbers.reshape(*x.shape[:2], *x.shape[:1:-1])
        numbers = numbers.transpose(0, 1, *range(x.ndim - 1, 1, -1))
    values, numbers = _windows(x, axes, lowest), _windows(numbers, axes, -1)
    indices = np.full(largest.shape, -1, np.int64)
    for place in np.ndindex(*kernel_shape):
        is_first = (indices < 0) & ~(values[:, :, *place] < largest)
        np.copyto(indices, numbers[:, :, *place], where=is_first)
    return largest, indices


@op("AveragePool")
def average_pool(
    x: Any,
    *,
    auto_pad: str,
    kernel_shape: Sizes,
    strides: Sizes = (),
    dilations: Sizes = (),
    pads: Sizes = (),
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Any:
    axes = _axes(x.shape, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    totals = _pooled(np.add, widened(x), axes, 0)
    counted = np.ones((1, 1, *x.shape[2:]), totals.dtype)
    if count_include_pad:
        counted = padded(counted, [(0, 0), (0, 0), *((a.before, a.after) for a in axes)], 1)
        axes = tuple(axis._replace(before=0, after=0) for axis in axes)
    return (totals / _pooled(np.add, counted, axes, 0)).astype(x.dtype, copy=False)


@op("BatchNormalization")
def normalize_batch(
    x: Any,
    scale: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    *,
    epsilon: float,
    momentum: float,
    is_test: int = 1,
) -> Any:
    """For inference. A node that trains has more outputs, or `training_mode`."""
    shape = (-1, *[1] * (x.ndim - 2))
    factor = (widened(scale) / np.sqrt(widened(variance) + epsilon)).reshape(shape)
    result = (widened(x) - widened(mean).reshape(shape)) * factor + widened(bias).reshape(shape)
    return result.astype(x.dtype, copy=False)
