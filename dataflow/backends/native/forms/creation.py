"""The forms that make new arrays: filled, copied, converted or joined."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dataflow.backends.native.forms import shapes
from dataflow.backends.native.kinds import BOOL, FLOAT64, INT64, DType, NoNativeForm
from dataflow.backends.native.translation import arrays
from dataflow.backends.native.translation.arrays import AxisSource
from dataflow.backends.native.translation.calls import OTHER_ARGUMENTS, CallSite, NativeForm
from dataflow.backends.native.translation.casts import cast, chosen, number_of
from dataflow.backends.native.translation.symbols import (
    ArraySymbol,
    PerAxis,
    Scalar,
    Stored,
    integer,
)


def _new_shape(call: CallSite, shape: Any) -> PerAxis:
    lengths = shapes.lengths_of(call, shape)
    for length in lengths:
        call.code.guard(length < 0, "a length is negative")
    return tuple(lengths)


def _filled(
    call: CallSite, dtype: DType, shape: PerAxis, value: Any, order: Sequence[int] | None = None
) -> ArraySymbol:
    """With no value, it is left as it is."""
    code = call.code
    if value is None:
        return code.allocate(dtype, shape, order)
    is_given = not isinstance(value, int)
    number = (
        cast(code, arrays.as_number(code, value), dtype)
        if is_given
        else number_of(code.ir, value, dtype)
    )
    return arrays.generated(code, dtype, shape, lambda _: number, order)


def _constant(value: int | None) -> NativeForm:
    def form(call: CallSite, shape: Any, dtype: Any = None) -> ArraySymbol:
        return _filled(call, call.dtype(dtype, FLOAT64), _new_shape(call, shape), value)

    return form


def _constant_like(value: int | None) -> NativeForm:
    return lambda call, a, /, dtype=None: _full_like(call, a, value, dtype)


def _full(call: CallSite, shape: Any, fill_value: Any, dtype: Any = None) -> ArraySymbol:
    default = arrays.as_number(call.code, fill_value).dtype
    return _filled(call, call.dtype(dtype, default), _new_shape(call, shape), fill_value)


def _full_like(call: CallSite, a: Any, fill_value: Any, dtype: Any = None) -> ArraySymbol:
    array = arrays.checked(call.code, call.array(a))
    return _filled(call, call.dtype(dtype, array.dtype), array.shape, fill_value, array.order)


def _eye(call: CallSite, n: Any, /, *, dtype: Any = None) -> ArraySymbol:
    code, kind, shape = call.code, call.dtype(dtype, FLOAT64), _new_shape(call, (n, n))
    return arrays.generated(
        code, kind, shape, lambda at: cast(code, Scalar(np.bool_, at[0].equals(at[1])), kind)
    )


def _arange(call: CallSite, first: Any, second: Any = None, /, *, dtype: Any = None) -> ArraySymbol:
    code, ends = call.code, [x for x in (first, second) if x is not None]
    if any(getattr(end, "type", None) not in (int, np.int64) for end in ends):
        raise NoNativeForm(OTHER_ARGUMENTS)
    *_, start, stop = code.ir.constant(0), *(code.pin(integer(end)) for end in ends)
    for end in (start, stop):
        code.guard((end < -(2**53)) | (end > 2**53), "a range is too long")
    shape = ((stop - start).at_least(0),)
    counting = arrays.generated(code, INT64, shape, lambda at: Scalar(np.int64, start + at[0]))
    if (kind := call.dtype(dtype, INT64)) not in (INT64, FLOAT64):
        raise NoNativeForm(OTHER_ARGUMENTS)
    return arrays.converted(code, counting, kind)


def _new(call: CallSite, array: ArraySymbol, dtype: DType, order: Sequence[int]) -> ArraySymbol:
    """A copy, which is made only when it must be."""
    copy = arrays.mapped(call.code, [array], dtype, lambda x: cast(call.code, x, dtype, wraps=True))
    return replace(copy, spacing=arrays.dense_steps(array.shape, order))


def _copy(call: CallSite, a: Any, /) -> Any:
    if isinstance(a, Scalar) and issubclass(a.type, np.generic) and call.op.kernel.method:
        return a
    array = call.array(a)
    is_method = call.op.kernel.module == "method"
    return _new(call, array, array.dtype, range(array.ndim) if is_method else array.order)


def _astype(call: CallSite, a: Any, dtype: Any, /) -> ArraySymbol:
    array = call.array(a)
    return _new(call, array, call.dtype(dtype, FLOAT64), array.order)


def _array(call: CallSite, items: Any, /, dtype: Any = None) -> ArraySymbol:
    code = call.code
    if type(items) not in (tuple, list):
        array = arrays.lifted(code, items)
        kind = call.dtype(dtype, array.dtype)
        if isinstance(items, Scalar):
            return arrays.lifted(code, cast(code, items, kind))
        is_kept = call.node.operation == "asarray" and kind == array.dtype
        return array if is_kept else _new(call, array, kind, array.order)
    rows = [_array(call, item, dtype) for item in items]
    return _joined(
        call,
        [_with_axis(call, row, 0) for row in rows],
        0,
        range(rows[0].ndim + 1) if rows else None,
    )


def _with_axis(call: CallSite, array: ArraySymbol, at: int) -> ArraySymbol:
    return arrays.with_axes(call.code, array, [*range(at), None, *range(at, array.ndim)])


def _joined(
    call: CallSite, pieces: Sequence[ArraySymbol], axis: int, order: Sequence[int] | None = None
) -> Stored:
    code, zero = call.code, call.code.ir.constant(0)
    if not pieces or any(piece.ndim != pieces[0].ndim for piece in pieces):
        raise NoNativeForm("its arrays do not match")
    dtype, first = np.result_type(*(piece.dtype for piece in pieces)), pieces[0]
    total = sum((piece.shape[axis] for piece in pieces), zero)
    shape = (*first.shape[:axis], total, *first.shape[axis + 1 :])
    order = arrays.common_order(pieces, first.ndim) if order is None else order
    result, start = code.allocate(dtype, shape, order), zero
    for piece in pieces:
        for other in (a for a in range(first.ndim) if a != axis):
            arrays.match(code, piece.shape[other], shape[other])
        sources = [AxisSource(start if a == axis else zero, a) for a in range(first.ndim)]
        window = arrays.stored(code, arrays.rearranged(code, result, piece.shape, sources))
        arrays.fill(code, window, arrays.converted(code, piece, dtype))
        start += piece.shape[axis]
    return result


def _pieces(call: CallSite, listed: Any, ndim: int = 0) -> list[ArraySymbol]:
    """Each with at least so many axes."""
    if not (items := call.code.sequence(listed)):
        raise NoNativeForm(OTHER_ARGUMENTS)
    pieces = [_array(call, x) if type(x) in (tuple, list) else x for x in items]
    pieces = [arrays.lifted(call.code, x) if ndim else call.array(x) for x in pieces]
    return [
        arrays.with_axes(call.code, x, [*[None] * (ndim - x.ndim), *range(x.ndim)]) for x in pieces
    ]


def _concatenate(call: CallSite, listed: Any, /, axis: Any = 0) -> Stored:
    pieces = _pieces(call, listed)
    named = call.code.constant(0) if isinstance(axis, int) else axis
    return _joined(call, pieces, call.axis(named, pieces[0].ndim))


def _stack(call: CallSite, listed: Any, /, axis: Any = 0) -> Stored:
    pieces = _pieces(call, listed)
    at = 0 if isinstance(axis, int) else call.axis(axis, pieces[0].ndim + 1)
    if any(piece.ndim != pieces[0].ndim for piece in pieces):
        raise NoNativeForm("its arrays do not match")
    return _joined(call, [_with_axis(call, piece, at) for piece in pieces], at)


def _hstack(call: CallSite, listed: Any, /) -> Stored:
    pieces = _pieces(call, listed, 1)
    return _joined(call, pieces, min(1, pieces[0].ndim - 1))


def _triangle(keeps: Callable[[Any, Any], Any]) -> NativeForm:
    def form(call: CallSite, m: Any, k: Any = None) -> ArraySymbol:
        code, array = call.code, call.array(m)
        if array.ndim < 2:
            raise NoNativeForm("its array is not a matrix")
        shift, zero = 0 if k is None else code.known(k), number_of(code.ir, 0, array.dtype)
        mask = arrays.generated(
            code, BOOL, array.shape[-2:], lambda at: Scalar(np.bool_, keeps(at[1] - at[0], shift))
        )
        return arrays.mapped(
            code, [mask, array], array.dtype, lambda m, x: chosen(m.value, x, zero)
        )

    return form


def _diag(call: CallSite, v: Any) -> ArraySymbol:
    code, array = call.code, call.array(v)
    if array.ndim != 1:
        return shapes.diagonal(call, array)
    mask = arrays.generated(
        code, BOOL, array.shape * 2, lambda at: Scalar(np.bool_, at[0].equals(at[1]))
    )
    zero = number_of(code.ir, 0, array.dtype)
    return arrays.mapped(code, [mask, array], array.dtype, lambda m, x: chosen(m.value, x, zero))


def _flat_nonzero(call: CallSite, a: Any) -> Stored:
    mask = arrays.converted(call.code, shapes.flattened(call, a), BOOL)
    return arrays.copied(call.code, arrays.positions_of(call.code, mask))


FORMS: dict[str, NativeForm] = {
    **{name: _constant(x) for name, x in {"zeros": 0, "ones": 1, "empty": None}.items()},
    **{
        f"{name}_like": _constant_like(x)
        for name, x in {"zeros": 0, "ones": 1, "empty": None}.items()
    },
    "full": _full,
    "full_like": _full_like,
    **dict.fromkeys(["eye", "identity"], _eye),
    "arange": _arange,
    "copy": _copy,
    "astype": _astype,
    **dict.fromkeys(["array", "asarray"], _array),
    "concatenate": _concatenate,
    "stack": _stack,
    "hstack": _hstack,
    "vstack": lambda call, listed, /: _joined(call, _pieces(call, listed, 2), 0),
    "triu": _triangle(lambda offset, k: offset >= k),
    "tril": _triangle(lambda offset, k: offset <= k),
    "diag": _diag,
    "flatnonzero": _flat_nonzero,
}
