"""Kernels that change a tensor's type: casts and quantization."""

from typing import Any

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper, numpy_helper

from dataflow.frontend.importers.onnx.arithmetic import widened
from dataflow.frontend.importers.onnx.registry import op
from dataflow.ops.definitions import ResultKind

_PLAIN_TYPES = {
    code: np.dtype(helper.tensor_dtype_to_np_dtype(code))
    for code in range(TensorProto.FLOAT, TensorProto.UINT64 + 1)
    if code != TensorProto.STRING
}
_SATURATING = range(TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E5M2FNUZ + 1)
_SPELLINGS = {"inf": "INF", "-inf": "-INF", "nan": "NaN"}


def _is_integral(dtype: Any) -> bool:
    return "int" in dtype.name  # NumPy does not know the kind of int4.


def _parsed(texts: Any, dtype: Any) -> Any:
    """Integers are read as such, since a float holds only 53 bits."""

    def whole(text: str) -> int:
        try:
            return int(text)
        except ValueError:
            return int(float(text))

    if not _is_integral(dtype):
        return np.array([float(text) for text in texts.flat]).reshape(texts.shape)
    wide = np.uint64 if dtype == np.uint64 else np.int64
    return np.array([whole(text) for text in texts.flat], wide).reshape(texts.shape)


def _spelled(x: Any) -> Any:
    if _is_integral(x.dtype) or x.dtype.kind == "b":
        texts = [str(int(number)) for number in x.flat]
    else:
        texts = [_SPELLINGS.get(text := f"{float(number):.8g}", text) for number in x.flat]
    return np.array(texts, object).reshape(x.shape)


@op("Cast", result=ResultKind.VIEW_OF_FIRST)
def cast(x: Any, *, to: int, saturate: int = 1, round_mode: str = "up") -> Any:
    is_text = type(x) is str or x.dtype.kind in "OU"
    if not is_text and to in _PLAIN_TYPES:
        return x.astype(_PLAIN_TYPES[to], copy=False)
    x, dtype = np.asarray(x), np.dtype(helper.tensor_dtype_to_np_dtype(to))
    if to == TensorProto.STRING:
        return x if is_text else _spelled(x)
    x = _parsed(x, dtype) if is_text else x
    if to == TensorProto.FLOAT8E8M0:
        return numpy_helper.to_float8e8m0(x, bool(saturate), round_mode).astype(dtype)
    return (
        numpy_helper.saturate_cast(x, dtype) if saturate and to in _SATURATING else x.astype(dtype)
    )


@op("CastLike", result=ResultKind.VIEW_OF_FIRST)
def cast_like(x: Any, like: Any, *, saturate: int = 1, round_mode: str = "up") -> Any:
    to = helper.np_dtype_to_tensor_dtype(np.asarray(like).dtype)
    return cast(x, to=to, saturate=saturate, round_mode=round_mode)


@op("QuantizeLinear")
def quantize(
    x: Any,
    scale: Any,
    zero: Any = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Any:
    def spread(factors: Any) -> Any:
        if factors.size == 1:
            return factors.reshape(())
        if block_size:
            return factors.take(np.arange(x.shape[axis]) // block_size, axis)
        return factors.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))

    to = output_dtype or TensorProto.UINT8
    to = to if zero is None else helper.np_dtype_to_tensor_dtype(zero.dtype)
    if precision:
        x, scale = cast(x, to=precision), cast(scale, to=precision)
    dtype, ratio = np.dtype(helper.tensor_dtype_to_np_dtype(to)), x / spread(scale)
    shift = 0 if zero is None else spread(zero).astype(np.float32)
    if not _is_integral(dtype):
        return cast(np.where(shift == 0, ratio, ratio + shift), to=to, saturate=saturate)
    limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    # Clipping comes before the cast, which would wrap a large value round.
    return np.clip(np.rint(widened(ratio)) + shift, limits.min, limits.max).astype(dtype)
