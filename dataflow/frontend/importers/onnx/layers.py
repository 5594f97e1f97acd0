"""Kernels for matrix products, convolution, pooling and batch normalization."""

from typing import Any

import numpy as np

from dataflow.frontend.importers.onnx.arithmetic import widened
from dataflow.frontend.importers.onnx.registry import op
from dataflow.ops.kernels.windows import Sizes, convolved, lowest, padded, pooled, slide, windows_of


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
    axes = slide(x.shape, weights.shape[2:], strides, dilations, pads, auto_pad)
    result = convolved(widened(x), widened(weights), axes, group)
    if bias is not None:
        result += bias.reshape(-1, *[1] * len(axes))
    return result.astype(x.dtype, copy=False)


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
    axes = slide(x.shape, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    largest = pooled(np.maximum, x, axes, lowest(x))
    if outputs == 1:
        return (largest,)
    numbers = np.arange(x.size, dtype=np.int64).reshape(x.shape)
    if storage_order:  # The spatial axes count in column-major order.
        numbers = numbers.reshape(*x.shape[:2], *x.shape[:1:-1])
        numbers = numbers.transpose(0, 1, *range(x.ndim - 1, 1, -1))
    values, numbers = windows_of(x, axes, lowest(x)), windows_of(numbers, axes, -1)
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
    axes = slide(x.shape, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    totals = pooled(np.add, widened(x), axes, 0)
    counted = np.ones((1, 1, *x.shape[2:]), totals.dtype)
    if count_include_pad:
        counted = padded(counted, [(0, 0), (0, 0), *((a.before, a.after) for a in axes)], 1)
        axes = tuple(axis._replace(before=0, after=0) for axis in axes)
    return (totals / pooled(np.add, counted, axes, 0)).astype(x.dtype, copy=False)


@op("LpPool")
def norm_pool(
    x: Any,
    *,
    auto_pad: str,
    kernel_shape: Sizes,
    strides: Sizes = (),
    dilations: Sizes = (),
    pads: Sizes = (),
    ceil_mode: int = 0,
    p: float,
) -> Any:
    axes = slide(x.shape, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return (pooled(np.add, np.abs(widened(x)) ** p, axes, 0) ** (1 / p)).astype(x.dtype, copy=False)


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
    spatial: int = 1,
) -> Any:
    """For inference. A node that trains has more outputs, or `training_mode`."""
    shape = (-1, *[1] * (x.ndim - 2)) if spatial else x.shape[1:]
    factor = (widened(scale) / np.sqrt(widened(variance) + epsilon)).reshape(shape)
    result = (widened(x) - widened(mean).reshape(shape)) * factor + widened(bias).reshape(shape)
    return result.astype(x.dtype, copy=False)
