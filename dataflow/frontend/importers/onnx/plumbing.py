"""The kernels that the importer adds around a model's loops and outputs."""

from typing import Any

import numpy as np
from onnx import helper

from dataflow.frontend.importers.onnx.registry import own_kernel
from dataflow.ops.definitions import ResultKind


def _output(value: Any) -> Any:
    """A copy, as the value may be a view of an initializer, an input or another output."""
    if type(value) is list:
        return list(map(_output, value))
    if value is None or type(value) is dict:
        return value
    array = np.array(value, order="C")
    return array.astype(object) if array.dtype.kind == "U" else array


def _scalar(value: Any) -> Any:
    return value if isinstance(value, np.generic) else value.reshape(())[()]


def _length(value: Any, axis: int) -> int:
    return int(value.shape[axis]) if axis < getattr(value, "ndim", 0) else 0


def _common_length(axes: tuple[int, ...], *inputs: Any) -> int:
    """The trips of a Scan, or of a SequenceMap, whose inputs that are no sequences do not count."""
    if axes:
        lengths = {x.shape[axis] for x, axis in zip(inputs, axes, strict=True)}
    else:
        lengths = {len(x) for x in inputs if type(x) is list}
    if len(lengths) != 1:
        raise ValueError(f"The inputs to loop over need one length, and have {sorted(lengths)}.")
    return int(lengths.pop())


def _slice_at(x: Any, index: Any, axis: int, backwards: int) -> Any:
    return x[(slice(None),) * (axis % x.ndim) + (-1 - index if backwards else index, ...)]


def _item_or_whole(value: Any, index: Any) -> Any:
    return value[index] if type(value) is list else value


def _listed(link: Any) -> list[Any]:
    items = []
    while link is not None:
        link, item = link
        items.append(item)
    return items[::-1]


def _stacked(link: Any, axis: int, backwards: int, element: int, shape: tuple[int, ...]) -> Any:
    """A scan output. `element` and `shape` describe an item, for when there is none."""
    items = _listed(link)
    if items:
        return np.stack(items[::-1] if backwards else items, axis)
    empty = np.empty((0, *shape), helper.tensor_dtype_to_np_dtype(element))
    return np.moveaxis(empty, 0, axis) if -empty.ndim <= axis < empty.ndim else empty


def _lengthened(x: Any, length: int) -> Any:
    return np.concatenate([x, np.zeros((length - len(x), *x.shape[1:]), x.dtype)])


OUTPUT = own_kernel("Output", _output)
SCALAR = own_kernel("Scalar", _scalar)
LENGTH = own_kernel("Length", _length)
COMMON_LENGTH = own_kernel("CommonLength", _common_length)
SLICE_AT = own_kernel("SliceAt", _slice_at, ResultKind.VIEW_OF_FIRST)
ITEM_OR_WHOLE = own_kernel("ItemOrWhole", _item_or_whole, ResultKind.VIEW_OF_FIRST)
LISTED = own_kernel("Listed", _listed, ResultKind.VIEW_OF_FIRST)
STACKED = own_kernel("Stacked", _stacked)
LENGTHENED = own_kernel("Lengthened", _lengthened)
