"""Reading and writing parts of arrays. Every index is checked, and every write can be undone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dataflow.backends.native.ir.builder import INT, split_constant
from dataflow.backends.native.ir.instructions import Instr
from dataflow.backends.native.kinds import BOOL, INT64, NoNativeForm
from dataflow.backends.native.translation import arrays, loop_nests
from dataflow.backends.native.translation.arrays import AxisSource
from dataflow.backends.native.translation.casts import cast, chosen
from dataflow.backends.native.translation.memory import NativeCode
from dataflow.backends.native.translation.symbols import (
    ArraySymbol,
    Cut,
    Formula,
    MaskedElements,
    OpaqueRef,
    PerAxis,
    Scalar,
    Stored,
    Subscript,
    integer,
    is_none,
)

_CACHED_LENGTH = 1 << 18
_MISS_NANOSECONDS = 40


def get_item(code: NativeCode, array: ArraySymbol, key: Any) -> Any:
    if _is_whole_mask(code, array, key):
        return MaskedElements(key, arrays.checked(code, array))
    view, picks, is_element = _view(code, array, key)
    if picks is None:
        return arrays.element(code, view, ()) if is_element else view
    source = arrays.stored(code, view)
    return arrays.generated(
        code,
        array.dtype,
        picks.shape,
        lambda index: arrays.element(code, source, picks.locate(index)),
        cost=sum((arrays.cost_of(code, x) for x in picks.positions), code.ir.constant(4)),
        reads=tuple(
            r for x in (source, *picks.positions) for r in arrays.reads_of(x, is_aligned=False)
        ),
        may_fail=any(isinstance(x, Formula) and x.may_fail for x in picks.positions),
    )


def item_of(code: NativeCode, items: Sequence[Any], index: Instr) -> Any:
    """Of a short sequence whose items are numbers of one type, or tuples of such."""
    position = _checked(code, index, code.ir.constant(len(items)))
    if position.known is not None and items:
        return items[position.known]
    rows = [code.sequence(x) if type(x) is not list else None for x in items]
    if len(lengths := {row and len(row) for row in rows}) == 1 and all(lengths):
        columns = zip(*filter(None, rows), strict=True)
        return tuple(item_of(code, column, position) for column in columns)
    if len({getattr(x, "type", None) for x in items}) != 1 or not isinstance(items[0], Scalar):
        raise NoNativeForm("its items are not all numbers of one type")
    found = items[0]
    for place, item in enumerate(items[1:], start=1):
        found = chosen(position.equals(place), item, found)
    return Scalar(found.type, found.value, found.imag)


def set_item(code: NativeCode, array: Any, key: Any, value: Any) -> None:
    array = _writable(array)
    if _is_whole_mask(code, array, key):
        return _set_masked(code, array, key, value)
    view, picks, is_element = _view(code, array, key, is_written=True)
    assert isinstance(view, Stored)
    if picks is not None:
        return _scatter(code, view, picks, value)
    return overwrite(code, view, arrays.as_number(code, value) if is_element else value)


def overwrite(code: NativeCode, target: Any, value: Any) -> None:
    """All guards come before the first element is written."""
    target = _writable(target)
    source = _assigned(code, value, target, target.shape)
    if isinstance(source, Stored) and arrays.is_same_view(source, target):
        return
    if _is_disturbed(code, source, target):
        source = arrays.copied(code, source, target.order)
    code.save(target)
    arrays.fill(code, target, source)


def _writable(array: Any) -> Stored:
    if not isinstance(array, Stored) or not array.is_writable:
        raise NoNativeForm("it writes into something other than a plain, writable array")
    return array


def _assigned(code: NativeCode, value: Any, target: Stored, shape: PerAxis) -> ArraySymbol:
    """A value as it goes into the target: of its type, broadcast, and with no guard left."""
    if isinstance(value, Scalar):
        value = cast(code, value, target.dtype)
    source = arrays.checked(code, arrays.converted(code, arrays.lifted(code, value), target.dtype))
    spare = max(0, source.ndim - len(shape))
    if any(length.known != 1 for length in source.shape[:spare]):
        raise NoNativeForm("its shapes do not match")
    return arrays.broadcast(code, arrays.with_axes(code, source, range(spare, source.ndim)), shape)


def _is_disturbed(code: NativeCode, source: ArraySymbol, target: Stored) -> bool:
    """Whether writing one element of the target may change another element of the source."""
    return target.most_elements > 1 and any(
        not (is_aligned and arrays.is_same_view(read, target)) and code.may_overlap(read, target)
        for read, is_aligned in arrays.reads_of(source)
    )


# Masks.


def _is_whole_mask(code: NativeCode, array: ArraySymbol, key: Any) -> bool:
    if not (isinstance(key, ArraySymbol) and key.dtype == BOOL and key.ndim == array.ndim > 0):
        return False
    for lengths in zip(key.shape, array.shape, strict=True):
        arrays.match(code, *lengths)
    return True


def _set_masked(code: NativeCode, target: Stored, mask: ArraySymbol, value: Any) -> None:
    is_in_place = isinstance(value, MaskedElements) and value.mask is mask
    if is_in_place or isinstance(value, Scalar):
        new = _assigned(code, value.dense if is_in_place else value, target, target.shape)
        merged = arrays.mapped(
            code, [mask, new, target], target.dtype, lambda m, x, y: chosen(m.value, x, y)
        )
        return overwrite(code, target, merged)
    positions = arrays.positions_of(code, mask)

    def locate(index: PerAxis) -> PerAxis:
        return arrays.unraveled(code, positions, index[0], target.shape)

    if arrays.lifted(code, value).ndim > 1:
        raise NoNativeForm("its shapes do not match")
    return _scatter(code, target, _Picks([positions], positions.shape, locate), value)


# Slices and index arrays.


@dataclass(frozen=True)
class _Picks:
    """The index arrays of a key, checked and broadcast, and the shape of what they pick."""

    positions: list[ArraySymbol]
    shape: PerAxis
    locate: Callable[[PerAxis], PerAxis]
    """From an index of the result to one of the view."""


def _checked(code: NativeCode, index: Instr, length: Instr) -> Instr:
    ir = code.ir
    if not (index.low >= 0 and index.high < length.low):
        index = index if ir.deferral else code.pin(index)
    if not ir.deferral and index.high > length.high > _CACHED_LENGTH:
        ir.charge(ir.constant(_MISS_NANOSECONDS))  # It comes from data, and may lead anywhere.
    position = (index < 0).select(index + length, index)
    is_outside = (position < 0) | (position >= length)
    code.guard(is_outside, "an index is out of range")
    return is_outside.select(0, position)  # A guard in a loop over an array may come too late.


def _parts(code: NativeCode, array: ArraySymbol, key: Any) -> tuple[list[Any], bool]:
    """A part for each axis, with the `None`s between them, and whether there was an `...`."""
    items = None if type(key) is list else code.sequence(key)
    parts = [key] if items is None else [*items]
    dots = [
        place
        for place, part in enumerate(parts)
        if isinstance(part, OpaqueRef)
        and not is_none(part)
        and code.exactly(part, type) is type(...)
    ]
    missing = array.ndim + len(dots) - sum(not is_none(part) for part in parts)
    if missing < 0 or len(dots) > 1:
        raise NoNativeForm("it has too many indexes")
    at = dots[0] if dots else len(parts)
    return [*parts[:at], *[slice(None)] * missing, *parts[at + 1 :]], bool(dots)


def _view(
    code: NativeCode, array: ArraySymbol, key: Any, *, is_written: bool = False
) -> tuple[ArraySymbol, _Picks | None, bool]:
    """The view that a key's numbers and slices give, with whole axes for its arrays.

    Also returns what those arrays pick, and whether NumPy would give a number.
    """
    parts, has_dots = _parts(code, array, key)
    parts = [arrays.as_array(code, x) if isinstance(x, MaskedElements) else x for x in parts]
    shape: list[Instr] = []
    sources: list[AxisSource] = []
    picking: dict[int, ArraySymbol] = {}
    subscripts: set[Subscript] = set()
    for part in parts:
        if is_none(part):
            shape.append(code.ir.constant(1))
            continue
        length = array.shape[len(sources)]
        if type(part) is slice:
            start, length, step = _slice(code, part, length)
            sources.append(AxisSource(start, len(shape), step))
        elif isinstance(part, ArraySymbol) and part.ndim:
            picking[len(shape)] = _positions(code, part, length, is_written)
            sources.append(AxisSource(code.ir.constant(0), len(shape)))
        else:
            subscripts.add(Subscript(len(sources), *split_constant(integer(part))))
            sources.append(AxisSource(_checked(code, integer(part), length)))
            continue
        shape.append(length)
    view = arrays.rearranged(code, array, tuple(shape), sources)
    if isinstance(array, Stored) and isinstance(view, Stored) and not array.cut:
        view = replace(view, cut=Cut(array, frozenset(subscripts)))
    if not picking:
        return view, None, not (shape or has_dots)
    places = [i for i, x in enumerate(parts) if isinstance(x, ArraySymbol | Scalar)]
    are_adjacent = places[-1] - places[0] == len(places) - 1
    if has_dots and len(places) > 1:
        raise NoNativeForm("it mixes `...` with index arrays")
    return view, _picks(code, view, picking, min(picking) if are_adjacent else 0), False


def _positions(code: NativeCode, part: ArraySymbol, length: Instr, at_once: bool) -> ArraySymbol:
    if part.dtype == BOOL and part.ndim == 1:
        arrays.match(code, part.shape[0], length)
        return arrays.positions_of(code, part)
    if part.dtype.kind not in "iu":
        raise NoNativeForm("an index is neither a vector of booleans nor an array of integers")
    code.guard(length.equals(0) & code.ir.product(part.shape).differs(0), "its axis is empty")
    checked = arrays.mapped(
        code, [part], INT64, lambda x: Scalar(np.int64, _checked(code, x.value, length))
    )
    return arrays.stored(code, checked) if at_once else checked


def _picks(
    code: NativeCode, view: ArraySymbol, picking: dict[int, ArraySymbol], first: int
) -> _Picks:
    """The axes of the index arrays go before the `first` of the others."""
    common = arrays.common_shape(code, [x.shape for x in picking.values()])
    positions = {axis: arrays.broadcast(code, x, common) for axis, x in picking.items()}
    others = [length for axis, length in enumerate(view.shape) if axis not in picking]

    def locate(index: PerAxis) -> PerAxis:
        inner, rest = (
            index[first:][: len(common)],
            iter(index[:first] + index[first + len(common) :]),
        )
        return tuple(
            arrays.element(code, positions[axis], inner).value if axis in positions else next(rest)
            for axis in range(view.ndim)
        )

    shape = (*others[:first], *common, *others[first:])
    if any(length.low == 0 for length in others):  # NumPy checks the indexes all the same.
        positions = {axis: arrays.stored(code, x) for axis, x in positions.items()}
    return _Picks([*positions.values()], shape, locate)


def _scatter(code: NativeCode, view: Stored, picks: _Picks, value: Any) -> None:
    """In NumPy's order, so that the last of several values for one place stays."""
    source, axes = _assigned(code, value, view, picks.shape), range(len(picks.shape))
    if any(code.may_overlap(read, view) for read, _ in arrays.reads_of(source)):
        source = arrays.copied(code, source)

    def visit(index: PerAxis) -> None:
        place = picks.locate(index)
        code.save(_element_view(code, view, place))
        arrays.put(code, view, place, arrays.element(code, source, index))

    work = code.ir.product(picks.shape) * (arrays.cost_of(code, source) + 16)
    loop_nests.charge(code, work)
    loop_nests.sweep(code, picks.shape, axes, visit, ordered=axes)


def _element_view(code: NativeCode, array: Stored, index: Sequence[Instr]) -> Stored:
    return arrays.stored(code, arrays.rearranged(code, array, (), [*map(AxisSource, index)]))


def _slice(code: NativeCode, part: slice, length: Instr) -> tuple[Instr, Instr, int]:
    """Its first index, its length and its step."""
    step = 1 if is_none(part.step) else code.known(part.step)
    if not 0 < abs(step) < 2**32:
        raise NoNativeForm("a slice has no step, or a huge one")
    before = code.ir.constant(0 if step > 0 else -1)
    lowest, highest = before, length + before

    def clamped(end: Any, default: Instr) -> Instr:
        if is_none(end):
            return default
        index = code.pin(code.ir.convert(integer(end), INT))
        inside = (index < 0).select((index + length).at_least(lowest), index.at_most(highest))
        code.ir.assume(inside, lowest.low, highest.high)
        return inside

    start = clamped(part.start, lowest if step > 0 else highest)
    stop = clamped(part.stop, highest if step > 0 else lowest)
    distance = stop - start if step > 0 else start - stop
    return start, (distance.at_least(0) + (abs(step) - 1)) / abs(step), step
