"""Convolution and pooling, on arrays with the axes (batch, channel, *space)."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

Sizes = tuple[int, ...]

_SMALL = 1 << 13


def padded(x: Any, widths: list[tuple[int, int]], value: Any) -> Any:
    """`np.pad` with a constant, at a tenth of its overhead."""
    if not any(map(any, widths)):
        return x
    pairs = list(zip(x.shape, widths, strict=True))
    result = np.full([length + sum(width) for length, width in pairs], value, x.dtype)
    result[tuple(slice(before, before + length) for length, (before, _) in pairs)] = x
    return result


class WindowAxis(NamedTuple):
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
def slide(
    shape: Sizes,
    window: Sizes,
    strides: Sizes,
    dilations: Sizes,
    pads: Sizes,
    auto_pad: str,
    ceil: int = 0,
) -> tuple[WindowAxis, ...]:
    """How a window covers an array. `pads` and `auto_pad` are as in ONNX."""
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
        axes.append(
            WindowAxis(window[i], stride, dilation, before, after, overhang, max(last + 1, 0))
        )
    return tuple(axes)


def windows_of(x: Any, axes: tuple[WindowAxis, ...], filler: Any) -> Any:
    """A view with the axes (batch, channel, *place in the window, *place of the window)."""
    x = padded(x, [(0, 0), (0, 0), *((a.before, a.after + a.overhang) for a in axes)], filler)
    pairs = list(zip(axes, x.strides[2:], strict=True))
    shape = (*x.shape[:2], *(a.size for a in axes), *(a.positions for a in axes))
    steps = (*(a.dilation * step for a, step in pairs), *(a.stride * step for a, step in pairs))
    return as_strided(x, shape, x.strides[:2] + steps, writeable=False)


@functools.lru_cache(maxsize=64)
def _window_indices(shape: Sizes, axes: tuple[WindowAxis, ...]) -> Any:
    """`windows_of` of one row as indices into its elements. The padding is at -1."""
    return windows_of(np.arange(math.prod(shape)).reshape(1, *shape), axes, -1).ravel()


def _columns(x: Any, axes: tuple[WindowAxis, ...], size: int) -> Any:
    """A copy of the windows, which have `size` elements for each row of the batch."""
    if not x.size or max(size, x.size) > _SMALL:
        return np.ascontiguousarray(windows_of(x, axes, 0))
    # For a frame of a stream, making the view would take longer than the arithmetic.
    rows = np.zeros((len(x), x.size // len(x) + 1), x.dtype)
    rows[:, :-1] = x.reshape(len(x), -1)
    return rows.take(_window_indices(x.shape[1:], axes), 1)


def convolved(x: Any, weights: Any, axes: tuple[WindowAxis, ...], groups: int) -> Any:
    """`weights` have the axes (output channel, input channel of its group, *window)."""
    places, depth = [axis.positions for axis in axes], math.prod(weights.shape[1:])
    count = math.prod(places)
    columns = _columns(x, axes, groups * depth * count).reshape(len(x), groups, depth, count)
    return (weights.reshape(groups, -1, depth) @ columns).reshape(len(x), len(weights), *places)


def pooled(ufunc: np.ufunc, x: Any, axes: tuple[WindowAxis, ...], filler: Any) -> Any:
    """Each window reduced by a ufunc. `filler` stands in the padding."""
    windows = windows_of(x, axes, filler)
    # Whole planes at a time: reducing over a window's short axes is several times slower.
    planes = (windows[:, :, *place] for place in np.ndindex(*(axis.size for axis in axes)))
    result = next(planes).copy()
    for plane in planes:
        ufunc(result, plane, out=result)
    return result


def lowest(x: Any) -> Any:
    """A filler that is never the maximum."""
    return np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf
