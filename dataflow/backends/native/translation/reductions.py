"""Sums, extremes and the like, along any axes. Their operands are fused into their loops."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dataflow.backends.native.ir.builder import DOUBLE
from dataflow.backends.native.ir.instructions import LARGEST, Instr, Opcode
from dataflow.backends.native.ir.teamwork import MAX_PARTS
from dataflow.backends.native.kinds import BOOL, COMPLEX128, FLOAT64, INT64, DType, NoNativeForm
from dataflow.backends.native.translation import arrays, loop_nests, scalars, zeros
from dataflow.backends.native.translation.casts import cast, chosen, is_finite, number_of
from dataflow.backends.native.translation.loop_nests import IndexWindow
from dataflow.backends.native.translation.memory import NativeCode
from dataflow.backends.native.translation.symbols import (
    ArraySymbol,
    Formula,
    PerAxis,
    Scalar,
    integer_range,
)

_SUM_HEADROOM_BITS = 40
"""No array has so many elements that terms this far below the largest float could add up to it."""


class Monoid(NamedTuple):
    """How terms are combined, and the term that changes nothing."""

    identity: Scalar
    combine: Callable[[Scalar, Scalar], Scalar]
    is_associative: bool = True


def identity_of(code: NativeCode, name: str, dtype: DType) -> Scalar:
    ends = (-math.inf, math.inf) if dtype.kind == "f" else (0, 1)
    low, high = integer_range(dtype) if dtype.kind in "iu" else ends
    values = {"maximum": low, "minimum": high, "mul": 1, "logical_and": 1}
    return number_of(code.ir, values.get(name, 0), dtype)


def reduce(
    code: NativeCode, name: str, array: ArraySymbol, axes: Collection[int], dtype: DType
) -> ArraySymbol:
    """Combine along some axes with a binary op, in this type."""
    array = arrays.converted(code, array, dtype)
    if name == "add" and dtype.kind in "fc":
        return _float_sum(code, array, axes)
    if name in ("maximum", "minimum"):
        return _extreme(code, name, array, axes)
    is_exact = dtype.kind not in "fc"
    if not is_exact and len(axes) > 1:
        raise NoNativeForm("whether a product over several axes overflows depends on its order")

    def combine(total: Scalar, term: Scalar) -> Scalar:
        return scalars.compute(code, name, [total, term], dtype)

    return _once(
        code, _fold(code, array, axes, Monoid(identity_of(code, name, dtype), combine, is_exact))
    )


def count(code: NativeCode, mask: ArraySymbol, axes: Collection[int]) -> ArraySymbol:
    return reduce(code, "add", arrays.converted(code, mask, BOOL), axes, INT64)


def position_of_extreme(
    code: NativeCode, name: str, array: ArraySymbol, axes: Sequence[int]
) -> ArraySymbol:
    """`argmax` or `argmin`, in two passes that can be vectorized."""
    ir, array = code.ir, arrays.stored(code, array)
    best = with_kept_axes(code, _extreme(code, name, array, axes, minds_zeros=False), axes)
    strides = code.dense_strides(tuple(array.shape[axis] for axis in axes), range(len(axes)))

    def position(index: PerAxis) -> Scalar:
        terms = (index[axis] * stride for axis, stride in zip(axes, strides, strict=True))
        return Scalar(np.int64, sum(terms, ir.constant(0)))

    def if_best(x: Scalar, extreme: Scalar, at: Scalar) -> Scalar:
        return Scalar(np.int64, x.value.equals(extreme.value).select(at.value, LARGEST))

    positions = arrays.generated(code, INT64, array.shape, position, array.order)
    found = arrays.mapped(code, [array, best, positions], INT64, if_best)
    return reduce(code, "minimum", found, axes, INT64)


def with_kept_axes(code: NativeCode, result: ArraySymbol, axes: Collection[int]) -> ArraySymbol:
    """As `keepdims` has it."""
    others = iter(range(result.ndim))
    ndim = result.ndim + len(axes)
    return arrays.with_axes(
        code, result, [None if a in axes else next(others) for a in range(ndim)]
    )


def _once(code: NativeCode, result: ArraySymbol) -> ArraySymbol:
    """Compute a reduction now, into memory or for one number into a register."""
    if result.shape:
        return arrays.stored(code, result)
    number = arrays.element(code, result, ())
    return arrays.lifted(code, number)


def _float_sum(code: NativeCode, array: ArraySymbol, axes: Collection[int]) -> ArraySymbol:
    """A sum in double precision, which is at least as good as NumPy's pairwise one of float32.

    NumPy adds in another order, so it may overflow where this would not. The terms are therefore
    scaled up by a power of two, which is exact, until any that could be at fault overflows here.
    """
    ir, dtype = code.ir, array.dtype
    wide = COMPLEX128 if dtype.kind == "c" else FLOAT64
    scale = 2.0 ** (np.finfo(FLOAT64).maxexp - np.finfo(dtype).maxexp + _SUM_HEADROOM_BITS)

    def by_parts(function: Callable[..., Instr], *numbers: Scalar) -> Scalar:
        first, *imag = map(function, *(number.parts for number in numbers))
        return Scalar(wide.type, first, *imag[:1])

    def add(total: Scalar, term: Scalar) -> Scalar:
        return by_parts(lambda x, y: ir.derive(Opcode.ACCUMULATE, DOUBLE, x, y), total, term)

    def unscaled(total: Scalar) -> Scalar:
        code.guard(~is_finite(ir, *total.parts), "a sum is not finite, or close to overflowing")
        return cast(code, by_parts(lambda x: x * (1 / scale), total), dtype)

    terms = arrays.mapped(
        code, [array], wide, lambda x: by_parts(lambda y: y * scale, cast(code, x, wide))
    )
    totals = _fold(code, terms, axes, Monoid(number_of(ir, 0, wide), add))
    return _once(code, arrays.mapped(code, [totals], dtype, unscaled))


def _extreme(
    code: NativeCode,
    name: str,
    array: ArraySymbol,
    axes: Collection[int],
    *,
    minds_zeros: bool = True,
) -> ArraySymbol:
    ir, dtype = code.ir, array.dtype
    if dtype.kind == "c":
        raise NoNativeForm("it orders complex numbers")
    code.guard(ir.product(array.shape[axis] for axis in axes).equals(0), "its array is empty")

    opcode, winner = (Opcode.MAX, math.inf) if name == "maximum" else (Opcode.MIN, -math.inf)

    def combine(total: Scalar, term: Scalar) -> Scalar:
        if dtype.kind != "f":
            return scalars.compute(code, name, [total, term], dtype)
        loser = "minnum" if name == "maximum" else "maxnum"  # These take a number over a NaN.
        ordered = ir.math(loser, term.value, ir.constant(winner, term.value.type))
        return Scalar(dtype.type, ir.apply(opcode, total.value, ordered))

    extremes = _fold(code, array, axes, Monoid(identity_of(code, name, dtype), combine))
    if dtype.kind != "f":
        return _once(code, extremes)

    def checked(outer: PerAxis) -> Scalar:
        """A NaN has passed for an infinity. Which of two zeros NumPy gives depends on its order."""
        extreme = arrays.element(code, extremes, outer)

        def visit(inner: PerAxis) -> None:
            term = arrays.element(code, array, _merged(outer, inner, axes)).value
            is_tie = zeros.are_opposite(ir, extreme.value, term) & minds_zeros
            code.guard(is_tie | term.differs(term), "it has a NaN, or compares 0.0 with -0.0")

        is_doubtful = (extreme.value.equals(0) & minds_zeros) | extreme.value.equals(winner)
        with ir.only_if(is_doubtful), code.guarding_after():
            loop_nests.sweep(code, array.shape, _among(array.order, axes), visit, ordered=axes)
        return extreme

    cost = arrays.cost_of(code, extremes) + 2
    return _once(
        code, arrays.generated(code, dtype, extremes.shape, checked, extremes.order, cost=cost)
    )


def _among(order: Sequence[int], axes: Collection[int]) -> list[int]:
    return [axis for axis in order if axis in axes]


def _merged(outer: PerAxis, inner: PerAxis, axes: Collection[int]) -> PerAxis:
    """`outer` has only the axes that are kept, and `inner` has all."""
    kept = iter(outer)
    return tuple(at if axis in axes else next(kept) for axis, at in enumerate(inner))


def _fold(
    code: NativeCode, terms: ArraySymbol, axes: Collection[int], monoid: Monoid
) -> ArraySymbol:
    """The loops follow memory: totals are in registers if its closest axis is reduced."""
    ir, kept = code.ir, [axis for axis in range(terms.ndim) if axis not in axes]
    shape = tuple(terms.shape[axis] for axis in kept)
    order = [kept.index(axis) for axis in _among(terms.order, kept)]
    if not kept:
        return arrays.lifted(code, _total_in_parts(code, terms, monoid))
    if _is_inner(terms, axes):
        cost = ir.product(terms.shape[axis] for axis in axes) * (arrays.cost_of(code, terms) + 1)
        return arrays.generated(
            code,
            terms.dtype,
            shape,
            lambda outer: _total(code, terms, outer, axes, monoid),
            order,
            cost=cost + 16,
        )
    start = arrays.generated(code, terms.dtype, shape, lambda _: monoid.identity, order)
    totals = arrays.stored(code, start)

    def visit(index: PerAxis) -> None:
        outer = tuple(index[axis] for axis in kept)
        total = arrays.element(code, totals, outer)
        arrays.put(code, totals, outer, monoid.combine(total, arrays.element(code, terms, index)))

    def write(window: IndexWindow | None, _: Instr) -> None:
        loop_nests.sweep(code, terms.shape, terms.order, visit, window, ordered=axes)

    cost = arrays.cost_of(code, terms) + 3
    loop_nests.in_parts(code, terms.shape, terms.order, cost, write, ordered=axes)
    return totals


def _is_inner(terms: ArraySymbol, axes: Collection[int]) -> bool:
    long = [axis for axis in terms.order if terms.shape[axis].high > 1]
    return not long or long[-1] in axes


def _total(
    code: NativeCode,
    terms: ArraySymbol,
    outer: PerAxis,
    axes: Collection[int],
    monoid: Monoid,
    window: IndexWindow | None = None,
) -> Scalar:
    ir, cells = code.ir, [*map(code.ir.cell, monoid.identity.parts)]

    def so_far() -> Scalar:
        first, *imag = map(ir.get, cells)
        return Scalar(terms.dtype.type, first, *imag[:1])

    def visit(inner: PerAxis) -> None:
        term = arrays.element(code, terms, _merged(outer, inner, axes))
        for cell, part in zip(cells, monoid.combine(so_far(), term).parts, strict=True):
            ir.set(cell, part)

    loop_nests.sweep(code, terms.shape, _among(terms.order, axes), visit, window, ordered=axes)
    return so_far()


def _total_in_parts(code: NativeCode, terms: ArraySymbol, monoid: Monoid) -> Scalar:
    axes, cost = range(terms.ndim), arrays.cost_of(code, terms) + 1
    ordered = () if monoid.is_associative else axes
    if not loop_nests.is_shared(code, terms.shape, terms.order, cost, ordered):
        loop_nests.charge(code, code.ir.product([*terms.shape, cost]))
        with code.guarding_after():
            return _total(code, terms, (), axes, monoid)
    subtotals = code.allocate(terms.dtype, (code.ir.constant(MAX_PARTS),))

    def write(window: IndexWindow | None, part: Instr) -> None:
        arrays.put(code, subtotals, (part,), _total(code, terms, (), axes, monoid, window))

    parts = loop_nests.in_parts(code, terms.shape, terms.order, cost, write)
    return _total(code, replace(subtotals, shape=(parts,)), (), [0], monoid)


def running(code: NativeCode, name: str, array: ArraySymbol, axis: int) -> ArraySymbol:
    """`cumsum` or `cumprod`, in NumPy's order."""
    result, ir = arrays.copied(code, array), code.ir
    shape = tuple((n - 1).at_least(0) if a == axis else n for a, n in enumerate(array.shape))

    def visit(index: PerAxis) -> None:
        following = tuple(at + 1 if a == axis else at for a, at in enumerate(index))
        terms = [arrays.element(code, result, at) for at in (index, following)]
        arrays.put(code, result, following, scalars.compute(code, name, terms, array.dtype))

    def write(window: IndexWindow | None, _: Instr) -> None:
        loop_nests.sweep(code, shape, result.order, visit, window, ordered=[axis])

    loop_nests.in_parts(code, shape, result.order, ir.constant(8), write, ordered=[axis])
    return result


def where_picked(code: NativeCode, mask: Any, array: ArraySymbol, name: str) -> Formula:
    """The array, with a reduction's identity wherever the mask is false."""
    identity = identity_of(code, name, array.dtype)
    return arrays.mapped(
        code, [mask, array], array.dtype, lambda m, x: chosen(m.value, x, identity)
    )
