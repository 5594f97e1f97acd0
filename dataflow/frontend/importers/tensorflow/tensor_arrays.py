"""TensorArrays as immutable values.

TensorFlow keeps the elements behind the handle, and orders the ops by passing on a dummy float,
the flow. Here the flow is the array itself, and the handle is unused. So loops carry, digest and
checkpoint an array like any other variable, and no two runs share one.

The elements are the leaves of a tree of tuples. A write copies one path, of at most seven tuples.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from dataflow.frontend.importers.tensorflow.registry import (
    Tensor,
    TensorShape,
    integer,
    integers,
    op,
)

WRITERS = {f"TensorArray{name}V3" for name in ("Write", "Scatter", "Split")}
READERS = {f"TensorArray{name}V3" for name in ("Read", "Gather", "Concat", "Size")}

_BITS = 5
_WIDTH = 1 << _BITS
_EMPTY = (None,) * _WIDTH


class TensorArray(NamedTuple):
    """An immutable TensorArray. A write gives a new one."""

    dtype: str
    size: int
    element_shape: TensorShape
    can_grow: bool
    has_one_shape: bool
    height: int = 1
    tree: Any = None


def _find(array: TensorArray, index: int) -> Tensor | None:
    found = None if index >> (_BITS * array.height) else array.tree
    for level in reversed(range(array.height)):
        if found is None:
            break
        found = found[(index >> (_BITS * level)) % _WIDTH]
    return found


def _with_leaf(tree: Any, height: int, index: int, leaf: Tensor) -> Any:
    if not height:
        return leaf
    children, place = list(tree or _EMPTY), (index >> (_BITS * (height - 1))) % _WIDTH
    children[place] = _with_leaf(children[place], height - 1, index, leaf)
    return tuple(children)


def _common_shape(first: TensorShape, second: TensorShape) -> TensorShape:
    if first is None or second is None or first == second:
        return second if first is None else first
    pairs = list(zip(first, second, strict=False))
    if len(first) != len(second) or any(a != b and min(a, b) >= 0 for a, b in pairs):
        raise ValueError(f"A TensorArray's elements have the shape {first}, and not {second}.")
    return tuple(map(max, pairs))


def _zeros(array: TensorArray, shape: TensorShape, *leading: int) -> Tensor:
    if shape is None or -1 in shape:
        raise ValueError(
            "A TensorArray was read where nothing was written, and its element shape is unknown."
        )
    return np.zeros((*leading, *shape), array.dtype)


def _outside(array: TensorArray, index: int) -> IndexError:
    return IndexError(f"The index {index} is outside a TensorArray of size {array.size}.")


def _get(array: TensorArray, index: int, shape: TensorShape) -> Tensor:
    if not 0 <= index < array.size:
        raise _outside(array, index)
    found = _find(array, index)
    return _zeros(array, shape) if found is None else found


def _put(array: TensorArray, index: int, value: Tensor) -> TensorArray:
    if index < 0 or (index >= array.size and not array.can_grow):
        raise _outside(array, index)
    if _find(array, index) is not None:
        raise ValueError(f"The index {index} of a TensorArray was written twice.")
    if value.dtype != array.dtype:
        raise TypeError(f"A TensorArray of {array.dtype} cannot hold {value.dtype}.")
    shape = _common_shape(array.element_shape, value.shape)
    height, tree = array.height, array.tree
    while index >> (_BITS * height):
        height, tree = height + 1, tree and (tree, *_EMPTY[1:])
    return array._replace(
        size=max(array.size, index + 1),
        element_shape=shape if array.has_one_shape else array.element_shape,
        height=height,
        tree=_with_leaf(tree, height, index, value),
    )


def _put_all(array: TensorArray, indices: Iterable[int], values: Iterable[Tensor]) -> TensorArray:
    for index, value in zip(indices, values, strict=True):
        array = _put(array, index, value)
    return array


@op("TensorArrayV3", outputs=2)
def create(
    size: Tensor,
    *,
    dtype: str,
    element_shape: TensorShape = None,
    dynamic_size: bool = False,
    identical_element_shapes: bool = False,
) -> tuple[None, TensorArray]:
    if size < 0:
        raise ValueError(f"A TensorArray cannot have the size {size}.")
    array = TensorArray(dtype, integer(size), element_shape, dynamic_size, identical_element_shapes)
    return None, array


@op("TensorArraySizeV3")
def size_of(handle: None, array: TensorArray) -> Tensor:
    return np.int32(array.size)


@op("TensorArrayWriteV3", checks_from=1)
def write(handle: None, index: Tensor, value: Tensor, array: TensorArray) -> TensorArray:
    return _put(array, integer(index), value)


@op("TensorArrayScatterV3", checks_from=1)
def scatter(handle: None, indices: Tensor, values: Tensor, array: TensorArray) -> TensorArray:
    return _put_all(array, integers(indices), (values[row, ...] for row in range(len(values))))


@op("TensorArraySplitV3", checks_from=1)
def split(handle: None, values: Tensor, lengths: Tensor, array: TensorArray) -> TensorArray:
    if lengths.sum() != len(values) or not (array.can_grow or array.size == len(lengths)):
        raise ValueError(
            f"Cannot split {len(values)} rows by {lengths} into a TensorArray of size {array.size}."
        )
    return _put_all(array, range(len(lengths)), np.split(values, np.cumsum(lengths))[:-1])


@op("TensorArrayReadV3", checks_from=1)
def read(handle: None, index: Tensor, array: TensorArray) -> Tensor:
    return _get(array, integer(index), array.element_shape)


@op("TensorArrayGatherV3", checks_from=1)
def gather(
    handle: None, indices: Tensor, array: TensorArray, *, element_shape: TensorShape = None
) -> Tensor:
    shape = _common_shape(array.element_shape, element_shape)
    elements = [_get(array, index, shape) for index in integers(indices)]
    return np.stack(elements) if elements else _zeros(array, shape, 0)


@op("TensorArrayConcatV3", outputs=2)
def concat(
    handle: None, array: TensorArray, *, element_shape_except0: TensorShape = None
) -> tuple[Tensor, Tensor]:
    elements = [_get(array, index, array.element_shape) for index in range(array.size)]
    whole = np.concatenate(elements) if elements else _zeros(array, element_shape_except0, 0)
    return whole, np.array([len(element) for element in elements], np.int64)


@op("TensorArrayCloseV3", outputs=0)
def close(handle: None) -> None:
    """An array is freed after its last use in any case."""
