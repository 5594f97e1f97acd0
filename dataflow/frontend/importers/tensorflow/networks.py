"""Activations, losses, normalization, convolution and pooling."""

import numpy as np

from dataflow.frontend.importers.tensorflow.registry import Tensor, op
from dataflow.ops.kernels.windows import WindowAxis, convolved, lowest, pooled, slide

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


def _slide(
    x: Tensor,
    window: Extents,
    strides: Extents,
    padding: str,
    data_format: str,
    explicit: Extents = (),
    dilations: Extents = (),
) -> tuple[Tensor, tuple[WindowAxis, ...]]:
    """The input with its channels first, and how the window covers that."""

    def spatial(sizes: Extents) -> Extents:
        return tuple(sizes[2:] if _channel_axis(data_format) == 1 else sizes[1:-1])

    x = np.moveaxis(x, _channel_axis(data_format), 1)
    pads = spatial(explicit[::2]) + spatial(explicit[1::2])
    mode = "SAME_UPPER" if padding == "SAME" else "NOTSET"
    return x, slide(x.shape, window, spatial(strides), spatial(dilations), pads, mode)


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
    x, axes = _slide(
        x, filters.shape[:-2], strides, padding, data_format, explicit_paddings, dilations
    )
    result = convolved(
        x, np.moveaxis(filters, (-1, -2), (0, 1)), axes, x.shape[1] // filters.shape[-2]
    )
    return np.moveaxis(result, 1, _channel_axis(data_format))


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
    x, axes = _slide(
        x, filters.shape[:2], strides, padding, data_format, explicit_paddings, dilations
    )
    weights = np.moveaxis(filters.reshape(*filters.shape[:2], 1, -1), (-1, -2), (0, 1))
    return np.moveaxis(convolved(x, weights, axes, x.shape[1]), 1, _channel_axis(data_format))


def _pooled_window(ksize: Extents, data_format: str) -> Extents:
    return tuple(ksize[2:] if _channel_axis(data_format) == 1 else ksize[1:-1])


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
    """A NaN is passed over."""
    window = _pooled_window(ksize, data_format)
    x, axes = _slide(x, window, strides, padding, data_format, explicit_paddings)
    return np.moveaxis(pooled(np.fmax, x, axes, lowest(x)), 1, _channel_axis(data_format))


@op("AvgPool", "AvgPool3D")
def average_pool(
    x: Tensor, *, ksize: Extents, strides: Extents, padding: str, data_format: str = "NHWC"
) -> Tensor:
    """The padding does not count."""
    x, axes = _slide(x, _pooled_window(ksize, data_format), strides, padding, data_format)
    means = pooled(np.add, x, axes, 0) / pooled(np.add, np.ones_like(x[:1, :1]), axes, 0)
    return np.moveaxis(means, 1, _channel_axis(data_format))
