"""Kernels for Resize, Upsample and GridSample."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from dataflow.frontend.importers.onnx.arithmetic import widened
from dataflow.frontend.importers.onnx.registry import integers, op
from dataflow.ops.definitions import ResultKind

COORDINATE_MODES = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn"),
    *("align_corners", "asymmetric", "tf_crop_and_resize"),
)
ROUNDINGS: dict[str, Callable[[Any], Any]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _positions(mode: str, old: int, new: int, scale: np.float32, region: Any) -> Any:
    """Where each new element lies among the old. Float32 decides ties as other runtimes do."""
    index = np.arange(new, dtype=np.float32)
    match mode:
        case "asymmetric":
            return index / scale
        case "tf_half_pixel_for_nn":
            return (index + 0.5) / scale
        case "align_corners":
            return index * (old - 1) / max(new - 1, 1)
        case "tf_crop_and_resize":
            start, end = region
            if new == 1:
                return index + (start + end) * (old - 1) / 2
            return start * (old - 1) + index * (end - start) * (old - 1) / (new - 1)
        case "pytorch_half_pixel" if new == 1:
            return index
        case "half_pixel_symmetric":
            offset = old / 2 * (1 - new / (scale * old))
            return (offset + (index.astype(np.float64) + 0.5) / scale - 0.5).astype(np.float32)
    return (index + 0.5) / scale - 0.5


def _linear(distance: Any) -> Any:
    return np.maximum(1 - distance, 0)


def _cubic(a: float, distance: Any) -> Any:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _taps(positions: Any, mode: str, a: float, stretch: float = 1) -> tuple[Any, Any]:
    """The indices around each position and their weights, both with a new first axis."""
    weigh, radius = (functools.partial(_cubic, a), 2) if "cubic" in mode else (_linear, 1)
    reach = int(np.ceil(radius * stretch))
    offsets = np.arange(1 - reach, reach + 1).reshape(-1, *[1] * positions.ndim)
    places = np.floor(positions) + offsets
    return places.astype(np.intp), weigh(np.abs(places - positions) / stretch)


def _sizes_and_scales(lengths: Any, scales: Any, sizes: Any, policy: str) -> tuple[Any, Any]:
    if sizes is None or not np.size(sizes):
        if scales is None or np.size(scales) != len(lengths):
            raise ValueError(f"Resize needs {len(lengths)} scales or sizes, and got {scales}.")
        factors = np.asarray(scales, np.float32)
        return (factors * lengths).astype(np.intp), factors
    factors = sizes.astype(np.float32) / lengths
    if policy == "stretch":
        return sizes, factors
    factors[:] = factors.min() if policy == "not_larger" else factors.max()
    return (factors * lengths + 0.5).astype(np.intp), factors


@op("Resize", result=ResultKind.VIEW_OF_FIRST)
def resize(
    x: Any,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    mode: str,
    antialias: int = 0,
    axes: tuple[int, ...] = (),
    coordinate_transformation_mode: str = "asymmetric",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    nearest_mode: str = "",
    version: int,
) -> Any:
    """One axis after another. The defaults are the behaviour of opset 10, which has no `roi`."""
    if version < 11:
        roi, scales = None, roi
    chosen = [np.lib.array_utils.normalize_axis_index(a, x.ndim) for a in axes or range(x.ndim)]
    lengths = np.array([x.shape[axis] for axis in chosen], np.float32)
    sizes, scales = _sizes_and_scales(lengths, scales, sizes, keep_aspect_ratio_policy)
    is_cropping = coordinate_transformation_mode == "tf_crop_and_resize"
    has_regions = is_cropping and roi is not None and roi.size
    regions = roi.astype(np.float32).reshape(2, -1).T if has_regions else [(0, 1)] * len(chosen)
    result, outside, is_narrow = x, np.False_, widened(x).dtype == np.float32
    for axis, new, scale, region in zip(chosen, integers(sizes), scales, regions, strict=True):
        old, along = x.shape[axis], (-1, *[1] * (x.ndim - axis - 1))
        if scale == 1 and tuple(region) == (0, 1):
            continue
        positions = _positions(coordinate_transformation_mode, old, new, scale, region)
        if is_cropping:
            outside = outside | ((positions < 0) | (positions > old - 1)).reshape(along)
        if mode == "nearest":
            rounded = ROUNDINGS[nearest_mode or ("ceil" if scale < 1 else "floor")](positions)
            result = result.take(rounded.astype(np.intp), axis, mode="clip")
            continue
        stretch = max(1 / scale, 1) if antialias else 1
        places, weights = _taps(positions, mode, cubic_coeff_a, stretch)
        if exclude_outside:
            weights = weights * ((places >= 0) & (places < old))
        weights = (weights / weights.sum(0)).astype(np.float32 if is_narrow else np.float64)
        result = sum(
            result.take(place, axis, mode="clip") * weight.reshape(along)
            for place, weight in zip(places, weights, strict=True)
        )
    if outside.any():
        result = np.where(outside, extrapolation_value, result)
    if x.dtype.kind in "iu" and result.dtype.kind == "f":
        # The standard leaves this open. onnxruntime truncates only what is plainly linear.
        is_truncated = mode == "linear" and not antialias
        whole = np.trunc(result.round(3)) if is_truncated else np.rint(result)
        result = np.clip(whole, np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return result.astype(x.dtype, copy=False)


@op("Upsample", result=ResultKind.VIEW_OF_FIRST)
def upsample(x: Any, scales: Any, *, mode: str) -> Any:
    return resize(x, scales, mode=mode, version=10)


def _reflected(positions: Any, length: int, align_corners: int) -> Any:
    low, span = (0, length - 1) if align_corners else (-0.5, length)
    return low + span - np.abs((positions - low) % (2 * span) - span) if span else 0 * positions


@op("GridSample")
def sample_grid(x: Any, grid: Any, *, align_corners: int, mode: str, padding_mode: str) -> Any:
    taps = []
    for length, unit in zip(x.shape[2:], np.moveaxis(widened(grid), -1, 0)[::-1], strict=True):
        positions = (
            (unit + 1) / 2 * (length - 1) if align_corners else ((unit + 1) * length - 1) / 2
        )
        if mode == "nearest":
            if padding_mode == "reflection":
                positions = _reflected(positions, length, align_corners)
            places = np.rint(np.clip(positions, -1, length))[None].astype(np.intp)
            weights = np.ones(places.shape)
        else:
            # Far outside, all taps are alike, and an index must not overflow.
            is_periodic = padding_mode == "reflection"
            places, weights = _taps(
                positions if is_periodic else positions.clip(-3, length + 2), mode, -0.75
            )
            if is_periodic:
                places = _reflected(places, length, align_corners).astype(np.intp)
        if padding_mode == "zeros":
            weights = weights * ((places >= 0) & (places < length))
        taps.append(list(zip(places.clip(0, length - 1), weights, strict=True)))
    batch = np.arange(len(x)).reshape(-1, *[1] * (grid.ndim - 2))
    channels_last, total = np.moveaxis(x, 1, -1), np.zeros(())
    for corner in itertools.product(*taps):
        indices, factors = zip(*corner, strict=True)
        weight = np.prod(factors, axis=0)[..., None]
        total = total + np.where(weight == 0, 0, channels_last[batch, *indices] * weight)
    return np.moveaxis(total, -1, 1).astype(x.dtype)
