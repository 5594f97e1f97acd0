"""The forms that index an array, describe it, or arrange its elements in another way."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from dataflow.backends.native.ir.instructions import Instr, Opcode
from dataflow.backends.native.kinds import INT64, NoNativeForm
from dataflow.backends.native.translation import arrays, indexing
from dataflow.backends.native.translation.arrays import AxisSource
from dataflow.backends.native.translation.calls import OTHER_ARGUMENTS, CallSite, NativeForm
from dataflow.backends.native.translation.symbols import (
    ArraySymbol,
    Formula,
    OpaqueRef,
    PerAxis,
    Scalar,
    Stored,
    integer,
    is_none,
)
from dataflow.values.arrays import is_sparse_type


def _get_item(call: CallSite, holder: Any, key: Any, /) -> Any:
    code = call.code
    if type(holder) is tuple and type(key) is slice:
        ends = (key.start, key.stop, key.step)
        first, last, step = (None if is_none(end) else code.known(end) for end in ends)
        if step != 0:
            return holder[first:last:step]
    if (items := code.sequence(holder, (tuple, list))) is not None:
        return indexing.item_of(code, items, code.pin(integer(key)))
    return indexing.get_item(code, call.array(holder), _without_lists(call, key))


def _set_item(call: CallSite, holder: Any, key: Any, value: Any, /) -> Any:
    indexing.set_item(call.code, holder, _without_lists(call, key), value)
    return call.code.constant(None)


def _without_lists(call: CallSite, key: Any) -> Any:
    """A key, with an index array for each list of integers, as in `a[[i, j]]`."""
    if type(key) is tuple:
        return tuple(_without_lists(call, part) for part in key)
    if type(key) is not list or not key:
        return key
    code, indexes = call.code, [Scalar(np.int64, integer(item)) for item in key]
    shape = (code.ir.constant(len(key)),)
    return arrays.generated(code, INT64, shape, lambda at: indexing.item_of(code, indexes, at[0]))


def _fill_diagonal(call: CallSite, a: Any, val: Any) -> Any:
    if not (isinstance(a, Stored) and a.is_writable and isinstance(val, Scalar)):
        raise NoNativeForm(OTHER_ARGUMENTS)
    return _fill(call, replace(arrays.stored(call.code, diagonal(call, a)), is_writable=True), val)


def _fill(call: CallSite, a: Any, value: Any, /) -> Any:
    indexing.overwrite(call.code, a, arrays.as_number(call.code, value))
    return call.code.constant(None)


def _take(call: CallSite, a: Any, indices: Any, axis: Any = None) -> Any:
    if not isinstance(indices, Scalar | ArraySymbol) or indices.dtype.kind != "i":
        raise NoNativeForm(OTHER_ARGUMENTS)
    array = flattened(call, a) if is_none(axis) else call.array(a)
    before = 0 if is_none(axis) else call.axis(axis, array.ndim)
    taken = indexing.get_item(call.code, array, (*[slice(None)] * before, indices))
    return (
        arrays.copied(call.code, taken, range(taken.ndim)) if isinstance(taken, Stored) else taken
    )


# Descriptions.


def shape_of(call: CallSite, a: Any, /) -> tuple[Scalar, ...]:
    code = call.code
    if isinstance(a, OpaqueRef) and is_sparse_type(code.exactly(a, type)):
        return tuple(Scalar(int, code.ir.constant(n)) for n in code.exactly(a, lambda x: x.shape))
    return tuple(Scalar(int, length) for length in call.array(a).shape)


def _size(call: CallSite, a: Any, /) -> Scalar:
    return Scalar(int, call.code.ir.product(call.array(a).shape))


def _len(call: CallSite, value: Any, /) -> Scalar:
    if (items := call.code.sequence(value, (tuple, list))) is not None:
        return Scalar(int, call.code.ir.constant(len(items)))
    if not (array := call.array(value)).shape:
        raise NoNativeForm("its array has no axis")
    return Scalar(int, array.shape[0])


def _dtype(call: CallSite, a: Any, /) -> Any:
    is_numpy_number = isinstance(a, Scalar) and issubclass(a.type, np.generic)
    dtype = (a if is_numpy_number else call.array(a)).dtype
    return call.code.input(lambda _: dtype)


# Views.


def _transpose(call: CallSite, a: Any, /, *order: Any, axes: Any = None) -> ArraySymbol:
    array, named = call.array(a), axes if not order else order[0] if len(order) == 1 else order
    chosen = call.axes(named, array.ndim)
    if len(chosen) != array.ndim or (call.op.kernel.module == "numpy" and len(order) > 1):
        raise NoNativeForm(OTHER_ARGUMENTS)
    return arrays.with_axes(call.code, array, chosen[::-1] if is_none(named) else chosen)


def _swap_axes(call: CallSite, a: Any, axis1: Any, axis2: Any) -> ArraySymbol:
    array = call.array(a)
    first, second = call.axis(axis1, array.ndim), call.axis(axis2, array.ndim)
    axes = [{first: second, second: first}.get(axis, axis) for axis in range(array.ndim)]
    return arrays.with_axes(call.code, array, axes)


def _expand_dims(call: CallSite, a: Any, axis: Any) -> ArraySymbol:
    array = call.array(a)
    at = call.axis(axis, array.ndim + 1)
    return arrays.with_axes(call.code, array, [*range(at), None, *range(at, array.ndim)])


def _squeeze(call: CallSite, a: Any, axis: Any = None) -> ArraySymbol:
    array = call.array(a)
    dropped = call.axes(axis, array.ndim)
    if is_none(axis):
        dropped = [x for x in dropped if call.code.known(Scalar(int, array.shape[x])) == 1]
    for length in (array.shape[x] for x in dropped):
        call.code.guard(length.differs(1), "its axis does not have one element")
    return arrays.with_axes(call.code, array, [x for x in range(array.ndim) if x not in dropped])


def _flip(call: CallSite, m: Any, axis: Any = None) -> ArraySymbol:
    array = call.array(m)
    if not array.ndim:
        raise NoNativeForm("its array has no axis")
    flipped, zero = call.axes(axis, array.ndim), call.code.ir.constant(0)
    sources = [
        AxisSource(length - 1, a, -1) if a in flipped else AxisSource(zero, a)
        for a, length in enumerate(array.shape)
    ]
    return arrays.rearranged(call.code, array, array.shape, sources)


def diagonal(call: CallSite, a: Any) -> ArraySymbol:
    if (array := call.array(a)).ndim != 2:
        raise NoNativeForm("its array is not a matrix")
    length, source = array.shape[0].at_most(array.shape[1]), AxisSource(call.code.ir.constant(0), 0)
    view = arrays.rearranged(call.code, array, (length,), [source, source])
    return replace(view, is_writable=False) if isinstance(view, Stored) else view


def lengths_of(call: CallSite, shape: Any) -> list[Instr]:
    items = call.code.sequence(shape)
    return [call.code.pin(integer(x)) for x in ([shape] if items is None else items)]


def _reshape(call: CallSite, a: Any, /, *lengths: Any, shape: Any = None) -> ArraySymbol:
    if (shape is None) == (not lengths) or (call.op.kernel.module == "numpy" and len(lengths) > 1):
        raise NoNativeForm(OTHER_ARGUMENTS)
    code, array = call.code, call.array(a)
    wanted = lengths_of(
        call, shape if not lengths else lengths[0] if len(lengths) == 1 else lengths
    )
    size, given = code.ir.product(array.shape), [x for x in wanted if x.known != -1]
    if len(wanted) - len(given) > 1:
        raise NoNativeForm(OTHER_ARGUMENTS)
    for length in given:
        code.guard((length < 0) | (length > array.most_elements), "a length is out of range")
    if len(given) < len(wanted):
        code.guard((rest := code.ir.product(given)).equals(0), "a length cannot be worked out")
        wanted = [size / rest if x.known == -1 else x for x in wanted]
    arrays.match(code, code.ir.product(wanted), size)
    return reshaped(call, array, tuple(wanted))


def reshaped(call: CallSite, array: ArraySymbol, shape: PerAxis) -> ArraySymbol:
    """A view if NumPy would give one, and a copy if not."""
    code = call.code
    old, new = ([a for a, n in enumerate(x) if n.known != 1] for x in (array.shape, shape))
    pairs = zip(old, new, strict=False)
    if len(old) == len(new) and all((array.shape[a] - shape[b]).known == 0 for a, b in pairs):
        kept = dict(zip(new, old, strict=True))
        return arrays.with_axes(code, array, [*map(kept.get, range(len(shape)))])
    if isinstance(array, Stored) and not is_dense(call, array):
        if (strides := _strides_of_view(array, shape)) is not None:
            return replace(array, shape=shape, strides=tuple(map(code.ir.constant, strides)))
    elif isinstance(array, Stored):
        return replace(array, shape=shape, strides=code.dense_strides(shape, range(len(shape))))
    return reshaped(call, arrays.copied(code, array, range(array.ndim)), shape)


def is_dense(call: CallSite, array: Stored) -> bool:
    """Whether it is known to be in C order, with no gaps."""
    dense = call.code.dense_strides(array.shape, range(array.ndim))
    axes = zip(array.strides, dense, array.shape, strict=True)
    return all((a - b).known == 0 or length.known == 1 for a, b, length in axes)


def _strides_of_view(array: Stored, shape: PerAxis) -> tuple[int, ...] | None:
    old, strides, new = ([x.known for x in xs] for xs in (array.shape, array.strides, shape))
    if None in old + strides + new:
        raise NoNativeForm("whether it makes a view depends on lengths that vary")
    probe: Any = as_strided(np.empty(1, np.uint8), old, strides)  # type: ignore[arg-type]
    try:
        return tuple(probe.reshape(new, copy=False).strides)
    except ValueError:
        return None


def flattened(call: CallSite, a: Any) -> ArraySymbol:
    array = call.array(a)
    return array if array.ndim == 1 else _ravel(call, array)


def _ravel(call: CallSite, a: Any) -> ArraySymbol:
    array = call.array(a)
    if isinstance(array, Stored) and not is_dense(call, array):
        if any(x.known is None for x in (*array.shape, *array.strides)):
            raise NoNativeForm("whether it makes a view depends on lengths that vary")
        return _flatten(call, array)
    return reshaped(call, array, (call.code.ir.product(array.shape),))


def _flatten(call: CallSite, a: Any, /) -> ArraySymbol:
    array = call.array(a)
    return _ravel(call, arrays.copied(call.code, array, range(array.ndim)))


def _roll(call: CallSite, a: Any, shift: Any, axis: Any = None) -> Formula:
    code, array = call.code, arrays.stored(call.code, a)
    if is_none(axis) and array.ndim != 1:
        raise NoNativeForm("it rolls a flattened array")
    along = 0 if is_none(axis) else call.axis(axis, array.ndim)
    length = code.known(Scalar(int, array.shape[along]))
    steps, size = code.pin(integer(shift)), max(1, length)
    if steps.known is None:
        rest = code.ir.apply(Opcode.REM, steps, size)
        amount = (rest < 0).select(rest + size, rest)
    else:
        amount = code.ir.constant(steps.known % size)

    def at(index: PerAxis) -> Scalar:
        moved = (index[along] < amount).select(index[along] + length, index[along]) - amount
        return arrays.element(code, array, (*index[:along], moved, *index[along + 1 :]))

    cuts = frozenset([] if amount.known is None else [(along, amount.known)])
    reads = arrays.reads_of(array, is_aligned=False)
    return arrays.generated(code, array.dtype, array.shape, at, array.order, cuts=cuts, reads=reads)


def _unpack(call: CallSite, values: Any, count: Any, /) -> Any:
    code, wanted = call.code, call.code.known(count)
    if (items := code.sequence(values)) is None:
        array = call.array(values)
        code.guard(_len(call, array).value.differs(wanted), "it unpacks another number of values")
        items = tuple(indexing.get_item(code, array, code.constant(i)) for i in range(wanted))
    if len(items) != wanted:
        raise NoNativeForm("it unpacks another number of values")
    return items


FORMS: dict[str, NativeForm] = {
    "getitem": _get_item,
    "setitem": _set_item,
    "in_place.fill": _fill,
    "fill_diagonal": _fill_diagonal,
    "take": _take,
    **dict.fromkeys(["attribute.shape", "shape"], shape_of),
    **dict.fromkeys(["attribute.size", "size"], _size),
    "attribute.ndim": lambda call, a, /: call.code.constant(call.array(a).ndim),
    "attribute.dtype": _dtype,
    "builtins.len": _len,
    **dict.fromkeys(["T", "transpose"], _transpose),
    "swapaxes": _swap_axes,
    "expand_dims": _expand_dims,
    "squeeze": _squeeze,
    "flip": _flip,
    "diagonal": diagonal,
    "reshape": _reshape,
    "ravel": _ravel,
    "flatten": _flatten,
    "roll": _roll,
    "dataflow.unpack": _unpack,
}
