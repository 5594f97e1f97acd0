"""Copies arrays with their strides, and with the memory that they share.

Pickle makes each view an array of its own in C order. That would part aliases, and change the
order in which a sum is rounded.
"""

from pickle import PickleBuffer
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from dataflow.values.arrays import owner

AnyArray = NDArray[Any]


class MemoryLayout(NamedTuple):
    """Where an array's elements lie in a block of memory."""

    shape: tuple[int, ...]
    dtype: Any
    strides: tuple[int, ...]
    offset: int
    """From the lowest address of its owner."""
    is_writeable: bool


def is_plain(value: Any) -> bool:
    return type(value) is type(owner(value)) is np.ndarray and not value.dtype.hasobject


def raw(array: AnyArray) -> AnyArray:
    """The bytes that an array spans, as a view that leads back to it."""
    low, high = byte_bounds(array)
    interface = {"data": (low, False), "shape": (high - low,), "typestr": "|u1", "version": 3}
    if not array.size:
        return np.empty(0, np.uint8)
    return np.asarray(SimpleNamespace(__array_interface__=interface, base=array))


def layout_of(array: AnyArray) -> MemoryLayout:
    offset = array.ctypes.data - byte_bounds(owner(array))[0] if array.size else 0
    return MemoryLayout(array.shape, array.dtype, array.strides, offset, array.flags.writeable)


def reduce(array: AnyArray) -> tuple[Any, ...]:
    if owner(array) is not array:
        return _view, (owner(array), layout_of(array))
    return _owner, (PickleBuffer(raw(array).data), layout_of(array), array.flags.owndata)


def _view(memory: AnyArray, layout: MemoryLayout) -> AnyArray:
    return _lay_over(raw(memory), layout)


def _owner(data: bytearray, layout: MemoryLayout, owns_data: bool) -> AnyArray:
    if not (owns_data and data):
        return _lay_over(data, layout)
    array: AnyArray = np.ndarray(layout.shape, layout.dtype, strides=layout.strides)
    raw(array)[:] = np.frombuffer(data, np.uint8)
    array.flags.writeable = layout.is_writeable
    return array


def _lay_over(buffer: Any, layout: MemoryLayout) -> AnyArray:
    shape, dtype, strides, offset, is_writeable = layout
    array: AnyArray = np.ndarray(shape, dtype, buffer, offset, None if 0 in shape else strides)
    array.flags.writeable = is_writeable
    return array
