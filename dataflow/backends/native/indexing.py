"""Reading and writing parts of arrays. Every index is checked, and every write can be undone."""

from typing import Any

import numpy as np

from dataflow.backends.native import arrays, scalars
from dataflow.backends.native.code import JOURNAL_ENTRIES, Code, ReturnCode
from dataflow.backends.native.values import (
    Array,
    Length,
    NoNativeForm,
    Position,
    Scalar,
    is_none,
    known,
)

_MAX_WRITTEN = 1 << 16


def integer(value: Any) -> str:
    if not isinstance(value, Scalar) or value.dtype.kind not in "iu":
        raise NoNativeForm("an index or a count is not an integer")
    return value.text


def get_item(code: Code, array: Array, key: Any) -> Array | Scalar:
    if isinstance(key, Array):
        return _gather(code, array, key)
    view = _view(code, array, key)
    return view if view.shape else arrays.element(code, view, [])


def set_item(code: Code, array: Array, key: Any, value: Any) -> None:
    overwrite(code, _view(code, array, key), value)


def overwrite(code: Code, target: Array, value: Any) -> None:
    if not target.is_writable or not isinstance(value, Array | Scalar):
        raise NoNativeForm("its array is read-only, or its value is not a number or an array")
    if target.size > _MAX_WRITTEN:
        raise NoNativeForm("NumPy is faster on arrays of this size")
    if isinstance(value, Array):
        if len(value.shape) > len(target.shape) or not np.can_cast(
            value.dtype, target.dtype, "same_kind"
        ):
            raise NoNativeForm("its value has more axes than its target, or another kind of type")
        for given, wanted in zip(value.shape[::-1], target.shape[::-1], strict=False):
            if given != 1:
                arrays.match(code, given, wanted)
        value = arrays.copy(code, value)  # It may overlap the target.
        arrays.charge(code, target.size * 8)
    code.writes = True
    code.line(f"if logged > {JOURNAL_ENTRIES - target.size}: {code.leave(ReturnCode.TOO_LONG)}")

    def write(index: arrays.Index) -> None:
        text = scalars.cast(code, arrays.element(code, value, index), target.dtype)
        place = f"{target.text}, {arrays.offset(target, index)}"
        code.line(f"remember_{target.dtype.itemsize}(journal, logged, {place}); logged += 1")
        arrays.put(code, target, index, text)

    arrays.for_each(code, target.shape, write)


def _checked(code: Code, index: Any, length: Length) -> str:
    text = integer(index)
    position = code.let(f"{text} + {length} if {text} < 0 else {text}")
    code.guard(f"not is_within({position}, 0, {length})", "an index is out of range")
    return position


def _view(code: Code, array: Array, key: Any) -> Array:
    parts = list(key) if type(key) is tuple else [key]
    missing = len(array.shape) - sum(not is_none(part) for part in parts)
    if missing < 0:
        raise NoNativeForm("it has too many indexes")
    axes = zip(array.shape, array.bounds, array.strides, strict=True)
    kept: list[tuple[Length, int, int]] = []
    address = array.text
    for part in parts + [slice(None)] * missing:
        if is_none(part):
            kept.append((1, 1, 0))
            continue
        length, bound, stride = next(axes)
        if type(part) is slice:
            start, count, step = _slice(code, part, length)
            kept.append((count, count if isinstance(count, int) else bound, stride * step))
        else:
            start = _checked(code, part, length)
        address += f" + {start} * {stride * array.dtype.itemsize}"
    shape, bounds, strides = zip(*kept, strict=True) if kept else ((), (), ())
    return Array(array.dtype, shape, bounds, code.let(address), strides, array.is_writable)


def _slice(code: Code, part: slice, length: Length) -> tuple[Length, Length, int]:
    """Its first index, its length and its step."""
    ends = [None if is_none(end) else end for end in (part.start, part.stop)]
    step = 1 if is_none(part.step) else known(part.step)
    is_fixed = all(end is None or getattr(end, "known", None) is not None for end in ends)
    if step and is_fixed and isinstance(length, int):
        chosen = range(length)[ends[0] and ends[0].known : ends[1] and ends[1].known : step]
        if chosen:
            return chosen.start, len(chosen), step
    if step <= 0:
        raise NoNativeForm("a slice with changing ends goes backward")
    start, stop = (
        default if end is None else code.let(f"clamp({integer(end)}, {length})")
        for end, default in zip(ends, (0, length), strict=True)
    )
    return start, code.let(f"max(0, ({stop} - {start} + {step - 1}) // {step})"), step


def _gather(code: Code, array: Array, key: Array) -> Array | Scalar:
    if len(array.shape) != 1:
        raise NoNativeForm("an array indexes one with several axes")

    def formula(index: arrays.Index) -> str:
        position = _checked(code, arrays.element(code, key, index), array.shape[0])
        return arrays.element(code, array, [Position(position)]).text

    if not key.shape:
        return Scalar(array.dtype.type, formula([]))
    # Stored at once: a user that took only some of the elements would skip checks.
    return arrays.copy(code, Array(array.dtype, key.shape, key.bounds, formula=formula))
