"""The forms of reductions, and of running sums and products."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dataflow.backends.native.forms import shapes
from dataflow.backends.native.kinds import DType, NoNativeForm
from dataflow.backends.native.translation import arrays, indexing, reductions, scalars
from dataflow.backends.native.translation.calls import OTHER_ARGUMENTS, CallSite, NativeForm
from dataflow.backends.native.translation.memory import NativeCode
from dataflow.backends.native.translation.symbols import (
    ArraySymbol,
    MaskedElements,
    Scalar,
    is_none,
)

_Reducer = Callable[[NativeCode, ArraySymbol, Sequence[int], DType], ArraySymbol]

COMBINERS = {
    "sum": "add",
    "prod": "mul",
    **dict.fromkeys(["max", "amax"], "maximum"),
    **dict.fromkeys(["min", "amin"], "minimum"),
    "any": "logical_or",
    "all": "logical_and",
}


def _map(code: NativeCode, name: str, dtype: DType, *operands: Any) -> ArraySymbol:
    return arrays.mapped(code, operands, dtype, lambda *x: scalars.compute(code, name, x, dtype))


def _along(call: CallSite, a: Any, axis: Any, keepdims: Any, reducer: _Reducer) -> Any:
    array = call.array(a)
    axes, keeps = sorted(call.axes(axis, array.ndim)), call.flag(keepdims)
    dtype = np.asarray(call.sample(array)).dtype
    result = reducer(call.code, array, axes, dtype)
    result = reductions.with_kept_axes(call.code, result, axes) if keeps else result
    return result if result.shape else arrays.element(call.code, result, ())


def _combining(name: str) -> NativeForm:
    def reducer(code: NativeCode, a: ArraySymbol, axes: Sequence[int], dtype: DType) -> ArraySymbol:
        return reductions.reduce(code, name, a, axes, dtype)

    def form(call: CallSite, a: Any, axis: Any = None, *, keepdims: Any = None) -> Any:
        is_total = (
            is_none(axis) and keepdims is None and name in ("add", "logical_or", "logical_and")
        )
        if isinstance(a, MaskedElements) and is_total:
            a = reductions.where_picked(call.code, a.mask, a.dense, name)
        return _along(call, a, axis, keepdims, reducer)

    return form


def _average(
    code: NativeCode, array: ArraySymbol, axes: Sequence[int], dtype: DType, fewer: int = 0
) -> ArraySymbol:
    count = code.ir.product(array.shape[axis] for axis in axes) - fewer
    code.guard(count <= 0, "its array is empty")
    total = reductions.reduce(code, "add", array, axes, dtype)
    return _map(code, "truediv", dtype, total, Scalar(int, count))


def _mean(call: CallSite, a: Any, axis: Any = None, *, keepdims: Any = None) -> Any:
    if not (isinstance(a, MaskedElements) and is_none(axis) and keepdims is None):
        return _along(call, a, axis, keepdims, _average)
    code, dtype, axes = call.code, call.sample(a).dtype, range(a.mask.ndim)
    count = arrays.element(code, reductions.count(code, a.mask, axes), ())
    code.guard(count.value.equals(0), "its array is empty")
    terms = reductions.where_picked(code, a.mask, a.dense, "add")
    total = arrays.element(code, reductions.reduce(code, "add", terms, axes, dtype), ())
    return scalars.compute(code, "truediv", [total, count], dtype)


def _squares(code: NativeCode, array: ArraySymbol, dtype: DType) -> ArraySymbol:
    """The squared magnitudes, in a real type."""

    def square(number: Scalar) -> Scalar:
        parts = number.parts
        return Scalar(dtype.type, sum((x * x for x in parts[1:]), parts[0] * parts[0]))

    array = array if array.dtype.kind == "c" else arrays.converted(code, array, dtype)
    return arrays.mapped(code, [array], dtype, square)


def _spread(
    call: CallSite, a: Any, axis: Any = None, *, ddof: Any = None, keepdims: Any = None
) -> Any:
    """`var` or `std`."""
    fewer = 0 if ddof is None else call.code.known(ddof)

    def reducer(code: NativeCode, a: ArraySymbol, axes: Sequence[int], dtype: DType) -> ArraySymbol:
        a, inexact = arrays.stored(code, a), a.dtype if a.dtype.kind in "fc" else dtype
        mean = reductions.with_kept_axes(code, _average(code, a, axes, inexact), axes)
        squares = _squares(code, _map(code, "sub", inexact, a, mean), dtype)
        variance = _average(code, squares, axes, dtype, fewer)
        return _map(code, "sqrt", dtype, variance) if call.node.operation == "std" else variance

    return _along(call, a, axis, keepdims, reducer)


def _norm(call: CallSite, x: Any, ord: Any = None, axis: Any = None, keepdims: Any = None) -> Any:
    order = None if is_none(ord) else getattr(ord, "literal", None)

    def reducer(code: NativeCode, a: ArraySymbol, axes: Sequence[int], dtype: DType) -> ArraySymbol:
        is_euclidean = is_none(ord) and (is_none(axis) or 1 <= len(axes) <= 2)
        if is_euclidean or (order == 2 and len(axes) == 1):
            total = reductions.reduce(code, "add", _squares(code, a, dtype), axes, dtype)
            return _map(code, "sqrt", dtype, total)
        if order not in (1, np.inf) or len(axes) != 1:
            raise NoNativeForm(OTHER_ARGUMENTS)
        name = "add" if order == 1 else "maximum"
        return reductions.reduce(code, name, _map(code, "abs", dtype, a), axes, dtype)

    return _along(call, x, axis, keepdims, reducer)


def _position(name: str) -> NativeForm:
    def form(call: CallSite, a: Any, axis: Any = None, *, keepdims: Any = None) -> Any:
        if not (is_none(axis) or isinstance(axis, Scalar)):
            raise NoNativeForm(OTHER_ARGUMENTS)
        return _along(
            call,
            a,
            axis,
            keepdims,
            lambda c, x, axes, _: reductions.position_of_extreme(c, name, x, axes),
        )

    return form


def _count_nonzero(call: CallSite, a: Any, axis: Any = None, *, keepdims: Any = None) -> Any:
    result = _along(call, a, axis, keepdims, lambda c, x, axes, _: reductions.count(c, x, axes))
    is_whole = isinstance(result, Scalar) and is_none(axis)
    return Scalar(type(call.sample(a)), result.value) if is_whole else result


def _running(name: str) -> NativeForm:
    def form(call: CallSite, a: Any, axis: Any = None) -> ArraySymbol:
        array = shapes.flattened(call, a) if is_none(axis) else call.array(a)
        array = arrays.converted(call.code, array, call.sample(array).dtype)
        along = 0 if is_none(axis) else call.axis(axis, array.ndim)
        return reductions.running(call.code, name, array, along)

    return form


def _diff(call: CallSite, a: Any, *, axis: Any = None) -> ArraySymbol:
    code, array = call.code, call.array(a)
    if not array.ndim or array.dtype.kind == "b" or (axis is not None and is_none(axis)):
        raise NoNativeForm(OTHER_ARGUMENTS)
    before = [slice(None)] * (array.ndim - 1 if axis is None else call.axis(axis, array.ndim))
    ends, array = (slice(1, None), slice(-1)), arrays.checked(code, array)
    sides = (indexing.get_item(code, array, (*before, code.constant(end))) for end in ends)
    return _map(code, "sub", array.dtype, *sides)


def _trace(call: CallSite, a: Any) -> Scalar:
    diagonal = shapes.diagonal(call, a)
    total = reductions.reduce(call.code, "add", diagonal, [0], call.sample(a).dtype)
    return arrays.element(call.code, total, ())


FORMS: dict[str, NativeForm] = {
    **{operation: _combining(name) for operation, name in COMBINERS.items()},
    **dict.fromkeys(["var", "std"], _spread),
    "mean": _mean,
    "linalg.norm": _norm,
    "argmax": _position("maximum"),
    "argmin": _position("minimum"),
    "count_nonzero": _count_nonzero,
    "cumsum": _running("add"),
    "cumprod": _running("mul"),
    "diff": _diff,
    "trace": _trace,
}
