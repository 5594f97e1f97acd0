"""Activations, losses, normalization, convolution and pooling."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dataflow.frontend.importers.tensorflow.registry import Tensor, op

Extents = tuple[int, ...]

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


@op("Sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    return 1 / (1 + np.exp(-x))


@op("Relu")
def relu(x: Tensor) -> Tensor:
    return np.maximum(x, 0)


@op("Relu6")
def relu6(x: Tensor) -> Tensor:
    return np.minimum(relu(x), 6)


@op("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.2) -> Tensor:
    return np.where(x > 0, x, x * alpha)


@op("Elu")
def elu(x: Tensor) -> Tensor:
    return np.where(x < 0, np.expm1(x), x)


@op("Selu")
def selu(x: Tensor) -> Tensor:
    return _SELU_SCALE * np.where(x < 0, _SELU_ALPHA * np.expm1(x), x)


@op("Softplus")
def softplus(x: Tensor) -> Tensor:
    return np.logaddexp(x, 0)


@op("Softsign")
def softsign(x: Tensor) -> Tensor:
    return x / (1 + np.abs(x))


def _shifted(x: Tensor) -> Tensor:
    return x - x.max(-1, keepdims=True, initial=-np.inf)


@op("Softmax")
def softmax(x: Tensor) -> Tensor:
    powers = np.exp(_shifted(x))
    return powers / powers.sum(-1, keepdims=True)


@op("LogSoftmax")
def log_softmax(x: Tensor) -> Tensor:
    shifted = _shifted(x)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


@op("SoftmaxCrossEntropyWithLogits", outputs=2)
def cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    return -(labels * log_softmax(logits)).sum(-1), softmax(logits) - labels


@op("SparseSoftmaxCrossEntropyWithLogits", outputs=2)
def sparse_cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    is_label = labels[:, None] == np.arange(logits.shape[1])
    if not is_label.any(-1).all():
        raise IndexError(f"Labels must be from 0 to {logits.shape[1] - 1}.")
    return -log_softmax(logits)[is_label], softmax(logits) - is_label


def _channel_axis(data_format: str) -> int:
    return 1 if data_format.startswith("NC") else -1


@op("BiasAdd", "BiasAddV1")
def add_bias(x: Tensor, bias: Tensor, *, data_format: str = "NHWC") -> Tensor:
    return x + (bias.reshape(-1, *[1] * (x.ndim - 2)) if data_format == "NCHW" else bias)


@op("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3", outputs=3)
def batch_norm(
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-4,
    exponential_avg_factor: float = 1.0,
    data_format: str = "NHWC",
    is_training: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """The op's further outputs serve only its gradient."""
    values = np.moveaxis(x, _channel_axis(data_format), -1).astype(scale.dtype, copy=False)
    running = [mean, variance]
    if is_training:
        rows, share = values.reshape(-1, len(scale)), exponential_avg_factor
        mean, variance = rows.mean(0), rows.var(0)
        unbiased = variance * (len(rows) / max(len(rows) - 1, 1))
        pairs = zip(running, (mean, unbiased), strict=True)
        running = [new if share == 1 else (1 - share) * old + share * new for old, new in pairs]
    result = (values - mean) * (scale / np.sqrt(variance + epsilon)) + offset
    return np.moveaxis(result, -1, _channel_axis(data_format)).astype(x.dtype), *running


def _spatial(sizes: Extents, data_format: str, each: int = 1) -> Extents:
    return sizes[2 * each :] if _channel_axis(data_format) == 1 else sizes[each:-each]


def _windows(
    x: Tensor,
    window: Extents,
    strides: Extents,
    padding: str,
    data_format: str,
    explicit: Extents = (),
    dilations: Extents = (),
    fill: Any = 0,
) -> Tensor:
    """A view of the padded input, with the axes (batch, *position, channel, *window)."""
    x = np.moveaxis(x, _channel_axis(data_format), -1)
    steps, gaps = _spatial(strides, data_format), _spatial(dilations or (1,) * x.ndim, data_format)
    spans = [(size - 1) * gap + 1 for size, gap in zip(window, gaps, strict=True)]
    if padding == "SAME":
        axes = zip(x.shape[1:-1], steps, spans, strict=True)
        totals = [max(span - (length % step or step), 0) for length, step, span in axes]
        margins = [(total // 2, total - total // 2) for total in totals]
    else:
        flat = _spatial(explicit or (0, 0) * x.ndim, data_format, each=2)
        margins = list(zip(flat[::2], flat[1::2], strict=True))
    padded = np.pad(x, [(0, 0), *margins, (0, 0)], constant_values=fill)
    views = sliding_window_view(padded, spans, tuple(range(1, x.ndim - 1)))
    return views[tuple(slice(None, None, step) for step in (1, *steps, 1, *gaps))]


@op("Conv2D", "Conv3D")
def convolve(
    x: Tensor,
    filters: Tensor,
    *,
    strides: Extents,
    padding: str,
    explicit_paddings: Extents = (),
    data_format: str = "NHWC",
    dilations: Extents = (),
) -> Tensor:
    window, rank = filters.shape[:-2], x.ndim - 1
    views = _windows(x, window, strides, padding, data_format, explicit_paddings, dilations)
    groups = views.shape[rank] // filters.shape[-2]
    weights = np.split(np.moveaxis(filters, -2, 0), groups, -1)
    pairs = zip(np.split(views, groups, rank), weights, strict=True)
    result = np.concatenate([np.tensordot(part, weight, rank) for part, weight in pairs], -1)
    return np.moveaxis(result, -1, _channel_axis(data_format))


@op("DepthwiseConv2dNative")
def convolve_each_channel(
    x: Tensor,
    filters: Tensor,
    *,
    strides: Extents,
    padding: str,
    explicit_paddings: Extents = (),
    data_format: str = "NHWC",
    dilations: Extents = (),
) -> Tensor:
    window = filters.shape[:2]
    views = _windows(x, window, strides, padding, data_format, explicit_paddings, dilations)
    result = np.einsum("nhwcij,ijcm->nhwcm", views, filters)
    return np.moveaxis(result.reshape(*result.shape[:3], -1), -1, _channel_axis(data_format))


def _pooled_window(ksize: Extents, data_format: str) -> tuple[Extents, Extents]:
    """The window, and its axes in the result of `_windows`."""
    if ksize[0] != 1 or ksize[_channel_axis(data_format)] != 1:
        raise ValueError("Pooling across the batch or the channels is not supported.")
    return _spatial(ksize, data_format), tuple(range(2 - len(ksize), 0))


@op("MaxPool", "MaxPool3D")
def max_pool(
    x: Tensor,
    *,
    ksize: Extents,
    strides: Extents,
    padding: str,
    explicit_paddings: Extents = (),
    data_format: str = "NHWC",
) -> Tensor:
    window, axes = _pooled_window(ksize, data_format)
    lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    views = _windows(x, window, strides, padding, data_format, explicit_paddings, fill=lowest)
    return np.moveaxis(views.max(axes), -1, _channel_axis(data_format))


@op("AvgPool", "AvgPool3D")
def average_pool(
    x: Tensor, *, ksize: Extents, strides: Extents, padding: str, data_format: str = "NHWC"
) -> Tensor:
    """The padding does not count."""
    window, axes = _pooled_window(ksize, data_format)
    totals, counts = (
        _windows(values, window, strides, padding, data_format).sum(axes)
        for values in (x, np.ones_like(x[:1]))
    )
    return np.moveaxis(totals / counts, -1, _channel_axis(data_format))
