"""From the protos of attributes and tensors to plain data and arrays."""

import math
from typing import Any

import numpy as np

from dataflow.errors import FormatError
from dataflow.frontend.importers.tensorflow.registry import Tensor, TensorShape

MAX_FILLED_BYTES = 1 << 28
"""A tensor may list fewer values than its shape holds. This bounds the rest, over a whole graph."""

_TYPES = {
    1: ("float32", "float_val"),
    2: ("float64", "double_val"),
    3: ("int32", "int_val"),
    4: ("uint8", "int_val"),
    5: ("int16", "int_val"),
    6: ("int8", "int_val"),
    7: ("object", "string_val"),
    8: ("complex64", "scomplex_val"),
    9: ("int64", "int64_val"),
    10: ("bool", "bool_val"),
    17: ("uint16", "int_val"),
    18: ("complex128", "dcomplex_val"),
    19: ("float16", "half_val"),
}
"""By `DataType`: NumPy's name, and the field of a `TensorProto` that lists such values."""


class UnsupportedFeature(Exception):
    """Its message names a feature, as one item of a list."""


def dtype_name(code: int) -> str:
    if code not in _TYPES:
        raise UnsupportedFeature(
            "the dtype bfloat16" if code == 14 else f"the dtype with number {code}"
        )
    return _TYPES[code][0]


def attribute(node: Any, name: str, default: Any = None) -> Any:
    """A dtype becomes its name, and a list becomes a tuple."""
    if name not in node.attr:
        return default
    proto = node.attr[name]
    match kind := proto.WhichOneof("value"):
        case "i" | "f" | "b":
            return getattr(proto, kind)
        case "s":
            return proto.s.decode(errors="replace")
        case "type":
            return dtype_name(proto.type)
        case "shape":
            return _shape(proto.shape)
        case "list":
            return tuple(proto.list.i or proto.list.type)
    raise ValueError(f"the attribute {name} of {node.name} holds {kind}")


def _shape(proto: Any) -> TensorShape:
    return None if proto.unknown_rank else tuple(dim.size for dim in proto.dim)


class ConstantReader:
    """Reads the constants of one graph."""

    def __init__(self, file: str) -> None:
        self._file = file
        self._filled = 0

    def read(self, node: Any) -> Tensor:
        tensor = node.attr["value"].tensor
        if not tensor.dtype or (shape := _shape(tensor.tensor_shape)) is None:
            raise ValueError(f"the constant {node.name} has no value")
        dtype, count = np.dtype(dtype_name(tensor.dtype)), math.prod(shape[:65])
        values = _values(tensor, dtype)
        self._filled += max(count - len(values), 0) * dtype.itemsize
        if self._filled > MAX_FILLED_BYTES:
            raise FormatError(
                f"{self._file} is too large: with {node.name}, of shape {shape!s:.80}, its "
                f"constants claim over {MAX_FILLED_BYTES:,} bytes more than the file holds."
            )
        if len(values) > count or (len(values) < count and tensor.tensor_content):
            raise ValueError(f"the constant {node.name} has {len(values)} values for {shape}")
        if len(values) < count:
            last = values[-1] if len(values) else b"" if dtype.hasobject else 0
            listed, values = values, np.empty(count, dtype)
            values[: len(listed)], values[len(listed) :] = listed, last
        array = values.reshape(shape)
        array.flags.writeable = False
        return array if shape or dtype.hasobject else array[()]


def _values(tensor: Any, dtype: Any) -> Tensor:
    if content := tensor.tensor_content:
        stored = np.uint8 if dtype.kind == "b" else dtype.newbyteorder("<")
        return np.frombuffer(content, stored).astype(dtype)
    listed = list(getattr(tensor, _TYPES[tensor.dtype][1]))
    if dtype == np.float16:
        return np.array(listed, np.uint16).view(dtype)
    if dtype.kind == "c":
        return np.array(listed, np.finfo(dtype).dtype).view(dtype)
    return np.array(listed, dtype)
