"""The forms that count or add up values by bin, and `linspace`, which makes the bins' edges."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dataflow.backends.native.forms import shapes
from dataflow.backends.native.ir.builder import DOUBLE, INT
from dataflow.backends.native.ir.instructions import Instr
from dataflow.backends.native.ir.teamwork import MAX_PARTS
from dataflow.backends.native.kinds import FLOAT64, INT64, NoNativeForm
from dataflow.backends.native.translation import arrays, loop_nests, reductions
from dataflow.backends.native.translation.calls import OTHER_ARGUMENTS, CallSite, NativeForm
from dataflow.backends.native.translation.casts import cast, is_finite, number_of
from dataflow.backends.native.translation.memory import NativeCode
from dataflow.backends.native.translation.symbols import (
    ArraySymbol,
    PerAxis,
    Scalar,
    integer,
    is_none,
)

_BIN_COST = 24


def _double(code: NativeCode, symbol: Any) -> Instr:
    if getattr(symbol, "type", None) not in (int, float, np.int64, np.float64):
        raise NoNativeForm(OTHER_ARGUMENTS)
    return cast(code, symbol, FLOAT64).value


def _evenly_spaced(code: NativeCode, first: Instr, last: Instr, count: Instr) -> ArraySymbol:
    """With the rounding of NumPy's, on which it depends into which bin a value falls."""
    ir = code.ir
    code.guard(count < 2, "it has fewer than two points")
    step = (last - first) / ir.convert(count - 1, DOUBLE)
    code.guard(step.equals(0), "its points are not apart")

    def at(index: PerAxis) -> Scalar:
        point = ir.convert(index[0], DOUBLE) * step + first
        return Scalar(np.float64, index[0].equals(count - 1).select(last, point))

    return arrays.generated(code, FLOAT64, (count,), at, cost=ir.constant(4))


def _linspace(call: CallSite, start: Any, stop: Any, num: Any, *, dtype: Any = None) -> ArraySymbol:
    code = call.code
    if call.dtype(dtype, FLOAT64) != FLOAT64:
        raise NoNativeForm(OTHER_ARGUMENTS)
    return _evenly_spaced(code, _double(code, start), _double(code, stop), code.pin(integer(num)))


def _tally(
    code: NativeCode,
    values: ArraySymbol,
    weights: ArraySymbol | None,
    bins: int,
    bin_of: Callable[[Instr], Instr],
) -> ArraySymbol:
    """Each part of the loop has bins of its own, and one more for the values that fall in none."""
    ir, dtype = code.ir, INT64 if weights is None else FLOAT64
    cost, is_few = arrays.cost_of(code, values) + _BIN_COST, bins * MAX_PARTS < values.most_elements
    ordered = [] if is_few else [0]
    rows = MAX_PARTS if loop_nests.is_shared(code, values.shape, [0], cost, ordered) else 1
    shape, zero = (ir.constant(rows), ir.constant(bins + 1)), number_of(ir, 0, dtype)
    totals = arrays.stored(code, arrays.generated(code, dtype, shape, lambda _: zero))

    def write(window: loop_nests.IndexWindow | None, part: Instr) -> None:
        def visit(index: PerAxis) -> None:
            place = part, bin_of(arrays.element(code, values, index).value)
            amount = 1 if weights is None else arrays.element(code, weights, index).value
            total = arrays.element(code, totals, place).value + amount
            arrays.put(code, totals, place, Scalar(dtype.type, total))

        loop_nests.sweep(code, values.shape, [0], visit, window, ordered=[0])

    loop_nests.in_parts(code, values.shape, [0], cost, write, ordered=ordered)
    whole = [arrays.AxisSource(ir.constant(0), axis) for axis in (0, 1)]
    counted = arrays.rearranged(code, totals, (shape[0], ir.constant(bins)), whole)
    return reductions.reduce(code, "add", counted, [0], dtype)


def _weights(call: CallSite, weights: Any, like: ArraySymbol) -> ArraySymbol | None:
    if is_none(weights):
        return None
    if (array := call.array(weights)).dtype != FLOAT64 or array.ndim != like.ndim:
        raise NoNativeForm("its weights are not float64, or of another shape")
    for lengths in zip(array.shape, like.shape, strict=True):
        arrays.match(call.code, *lengths)
    return shapes.flattened(call, array)


def _bincount(call: CallSite, x: Any, /, weights: Any = None, minlength: Any = None) -> ArraySymbol:
    code, values = call.code, call.array(x)
    if values.ndim != 1 or values.dtype.kind not in "iu" or minlength is None:
        raise NoNativeForm("it needs a vector of integers and a `minlength`")
    bins = code.known(minlength)
    code.guard(values.shape[0].equals(0) | (bins < 1), "its array is empty")

    def bin_of(value: Instr) -> Instr:
        is_outside = (value < 0) | (value >= bins)
        code.guard(is_outside, "a value is negative, or beyond `minlength`")
        return is_outside.select(bins, value)

    return _tally(code, values, _weights(call, weights, values), bins, bin_of)


def _histogram(
    call: CallSite, a: Any, bins: Any = None, range: Any = None, *, weights: Any = None
) -> tuple[ArraySymbol, ArraySymbol]:
    code, ir, array = call.code, call.code.ir, arrays.stored(call.code, a)
    count = 10 if bins is None else code.known(bins)
    if array.dtype != FLOAT64 or count < 1:
        raise NoNativeForm("it needs an array of float64 and a number of bins")
    values = shapes.flattened(call, array)
    if is_none(range):
        extremes = (
            reductions.reduce(code, x, values, [0], FLOAT64) for x in ("minimum", "maximum")
        )
        first, last = (arrays.element(code, extreme, ()).value for extreme in extremes)
    elif len(ends := code.sequence(range) or ()) == 2:
        first, last = (_double(code, end) for end in ends)
    else:
        raise NoNativeForm(OTHER_ARGUMENTS)
    scale, size = count / (last - first), ir.math("fabs", first) + ir.math("fabs", last)
    # The guess at a bin is then off by one at most.
    is_coarse = is_finite(ir, size, scale) & ((last - first) * 2.0**40 > size * count)
    code.guard(~is_coarse, "its range is not finite, or too narrow")
    edges = arrays.stored(code, _evenly_spaced(code, first, last, ir.constant(count + 1)))

    def bin_of(value: Instr) -> Instr:
        is_inside = (value >= first) & (value <= last)
        guess = ir.convert(is_inside.select((value - first) * scale, 0), INT).at_most(count - 1)
        left, right = (arrays.element(code, edges, (guess + i,)).value for i in (0, 1))
        found = (value < left).select(guess - 1, (value >= right).select(guess + 1, guess))
        return is_inside.select(found.at_most(count - 1), count)

    return _tally(code, values, _weights(call, weights, array), count, bin_of), edges


FORMS: dict[str, NativeForm] = {
    "linspace": _linspace,
    "bincount": _bincount,
    "histogram": _histogram,
}
