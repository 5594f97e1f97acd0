"""Whole-array ops as loops over elements. Elementwise ones fuse into the op that uses them."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dataflow.backends.native import scalars, zeros
from dataflow.backends.native.code import Code
from dataflow.backends.native.values import (
    FLOAT,
    INT,
    Array,
    DType,
    Length,
    NoNativeForm,
    Position,
    Scalar,
    known,
)

Index = Sequence[Position]

# Beyond these sizes, NumPy's vectorized functions and BLAS beat a plain loop.
_MAX_SLOW_ELEMENTS = 256
_MAX_PRODUCTS = 1 << 16
_MAX_STRIDED_PRODUCTS = 1 << 12

_SUM_HEADROOM_BITS = 40
"""No array has so many elements that terms this far below the largest float could add up to it."""


def charge(code: Code, elements: int) -> None:
    code.work += 12 + elements // 16


def offset(array: Array, index: Index) -> str:
    terms = (f"{at.text} * {stride}" for at, stride in zip(index, array.strides, strict=True))
    return " + ".join(terms) or "0"


def element(code: Code, value: Array | Scalar, index: Index) -> Scalar:
    """One element of a value that is broadcast to the index's axes."""
    if isinstance(value, Scalar):
        return value
    pairs = zip(index[len(index) - len(value.shape) :], value.shape, strict=True)
    index = [Position("0", range(1)) if length == 1 else at for at, length in pairs]
    if value.formula:
        return Scalar(value.dtype.type, value.formula(index))
    load = f"load_{value.dtype.name}({value.text}, {offset(value, index)})"
    return Scalar(value.dtype.type, code.let(load))


def put(code: Code, array: Array, index: Index, text: str) -> None:
    code.line(f"store_{array.dtype.name}({array.text}, {offset(array, index)}, {text})")


def for_each(
    code: Code,
    shape: Sequence[Length],
    write: Callable[[Index], None],
    cuts: frozenset[int] = frozenset(),
) -> None:
    if not shape:
        write([])
        return
    with contextlib.ExitStack() as loops:
        outer = [loops.enter_context(_loop(code, 0, length)) for length in shape[:-1]]
        edges: list[Length] = [0, *sorted(cuts), shape[-1]]
        for start, stop in itertools.pairwise(edges):
            with _loop(code, start, stop) as last:
                write([*outer, last])


@contextlib.contextmanager
def _loop(code: Code, start: Length, stop: Length) -> Iterator[Position]:
    name = code.name()
    span = range(start, stop) if isinstance(start, int) and isinstance(stop, int) else None
    with code.block(f"for {name} in range({start}, {stop}):"):
        yield Position(name, span)


def copy(code: Code, array: Array) -> Array:
    result = code.allocate(array.dtype, array.shape, array.bounds)
    charge(code, array.size)

    def write(index: Index) -> None:
        put(code, result, index, element(code, array, index).text)

    for_each(code, array.shape, write, array.cuts)
    return result


def stored(code: Code, value: Any) -> Any:
    return copy(code, value) if isinstance(value, Array) and value.formula else value


def match(code: Code, first: Length, second: Length) -> None:
    if first != second:
        if isinstance(first, int) and isinstance(second, int):
            raise NoNativeForm("its shapes do not match")
        code.guard(f"{first} != {second}", "its shapes differ")


def elementwise(code: Code, name: str, operands: Sequence[Any], dtype: DType) -> Array:
    arrays = [x for x in operands if isinstance(x, Array)]
    rank = max((len(array.shape) for array in arrays), default=0)
    shape: list[Length] = [1] * rank
    bounds = [1] * rank
    for array in arrays:
        for axis in range(-len(array.shape), 0):
            if shape[axis] == 1:
                shape[axis], bounds[axis] = array.shape[axis], array.bounds[axis]
            elif array.shape[axis] != 1:
                match(code, shape[axis], array.shape[axis])
    result = Array(dtype, tuple(shape), tuple(bounds))
    is_slow = name in scalars.LIBRARY and not (name == "pow" and _is_two(operands[1]))
    if is_slow and result.size > _MAX_SLOW_ELEMENTS:
        raise NoNativeForm("NumPy is faster on arrays of this size")
    charge(code, result.size * (64 if is_slow else 1))
    # A formula that is broadcast would be evaluated many times over.
    inputs = [stored(code, x) if x in arrays and x.shape != result.shape else x for x in operands]
    result.cuts = frozenset().union(*(x.cuts for x in inputs if isinstance(x, Array)))
    result.formula = lambda index: scalars.compute(
        code, name, [element(code, x, index) for x in inputs], dtype
    )
    return result


def _is_two(value: Any) -> bool:
    return isinstance(value, Scalar) and value.known == 2


def filled(like: Array, text: str) -> Array:
    return Array(like.dtype, like.shape, like.bounds, formula=lambda _: text)


def axis_of(array: Array, axis: Any) -> int:
    if not -len(array.shape) <= known(axis) < len(array.shape):
        raise NoNativeForm("its axis is out of range")
    return known(axis) % len(array.shape)


def roll(code: Code, array: Array, shift: int, axis: int) -> Array:
    length = array.shape[axis]
    if not isinstance(length, int) or not length:
        raise NoNativeForm("the length of its axis changes")
    source, shift = stored(code, array), shift % length

    def formula(index: Index) -> str:
        at, span = index[axis].text, index[axis].span
        wrapped, moved = f"{at} + {length - shift}", f"{at} - {shift}"
        if span and (span.stop <= shift or span.start >= shift):
            text = wrapped if span.stop <= shift else moved
        else:
            text = f"{wrapped} if {at} < {shift} else {moved}"
        rolled = [*index[:axis], Position(code.let(text)), *index[axis + 1 :]]
        return element(code, source, rolled).text

    charge(code, array.size)
    cuts = frozenset([shift] if shift and axis == len(array.shape) - 1 else [])
    return Array(array.dtype, array.shape, array.bounds, formula=formula, cuts=cuts)


def transposed(array: Array) -> Array:
    shape, bounds, strides = array.shape[::-1], array.bounds[::-1], array.strides[::-1]
    return replace(array, shape=shape, bounds=bounds, strides=strides)


def reduce(code: Code, name: str, array: Array, axis: int | None, dtype: DType) -> Array:
    """Combine along one axis or all, with a binary op. `mean` and `norm` end a sum."""
    axes = [a for a in range(len(array.shape)) if axis in (None, a)]
    kept = [a for a in range(len(array.shape)) if a not in axes]
    lengths = [array.shape[a] for a in axes]
    if kept and axis != len(array.shape) - 1 and array.size > _MAX_STRIDED_PRODUCTS:
        raise NoNativeForm("NumPy is faster on arrays of this size")
    count = " * ".join(map(str, lengths)) or "1"
    if name in ("maximum", "minimum", "mean", "argmax", "argmin"):
        code.guard(f"{count} == 0", "its array is empty")
    charge(code, array.size * 2)

    def formula(outer: Index) -> str:
        def term(inner: Index) -> Scalar:
            places = dict(zip(kept + axes, [*outer, *inner], strict=True))
            return element(code, array, [places[a] for a in sorted(places)])

        if name.startswith("arg"):
            return _position_of_extreme(code, name, lengths, term)
        if name not in ("mean", "norm"):
            return _fold(code, name, lengths, term, dtype)
        if name == "mean":
            text = f"{_float_sum(code, lengths, term, dtype)} / ({count})"
        else:
            squares = _fold(
                code, "add", lengths, lambda i: _times(code, [term(i)] * 2, dtype), dtype
            )
            text = f"sqrt({squares})"
        return code.let(scalars.narrowed(text, dtype))

    shape, bounds = (tuple(sizes[a] for a in kept) for sizes in (array.shape, array.bounds))
    return Array(dtype, shape, tuple(map(int, bounds)), formula=formula)


def _times(code: Code, factors: list[Scalar], dtype: DType) -> Scalar:
    return Scalar(dtype.type, scalars.compute(code, "mul", factors, dtype))


def _fold(
    code: Code, name: str, lengths: Sequence[Length], term: Callable[[Index], Scalar], dtype: DType
) -> str:
    if name == "add" and dtype.kind == "f":
        return code.let(scalars.narrowed(_float_sum(code, lengths, term, dtype), dtype))
    if name == "mul" and dtype.kind == "f" and len(lengths) > 1:
        raise NoNativeForm("whether a product over several axes overflows depends on its order")
    is_extreme = name in ("maximum", "minimum")
    if is_extreme:
        start = term([Position("0", range(1))] * len(lengths))
    else:
        start = Scalar(bool, str(name in ("mul", "logical_and")))
    total = Scalar(dtype.type, code.let(scalars.cast(code, start, dtype)))

    def write(index: Index) -> None:
        if is_extreme and dtype.kind == "f":
            text = scalars.narrowed(f"{name}({total.text}, {term(index).text})", dtype)
        else:
            text = scalars.compute(code, name, [total, term(index)], dtype)
        code.line(f"{total.text} = {text}")

    def check_sign(index: Index) -> None:
        code.guard(zeros.are_opposite(total.text, term(index).text), "it compares 0.0 with -0.0")

    for_each(code, lengths, write)
    if is_extreme and dtype.kind == "f":  # Which zero NumPy gives depends on its order.
        with code.block(f"if {total.text} == 0:"):
            for_each(code, lengths, check_sign)
    return code.let(scalars.narrowed(total.text, dtype))


def _float_sum(
    code: Code, lengths: Sequence[Length], term: Callable[[Index], Scalar], dtype: DType
) -> str:
    """A sum in double precision, which is at least as good as NumPy's pairwise one of float32.

    NumPy adds in another order, so it may overflow where this would not. The terms are therefore
    scaled up by a power of two, which is exact, until any that could be at fault overflows here.
    """
    scale = 2.0 ** (np.finfo(FLOAT).maxexp - np.finfo(dtype).maxexp + _SUM_HEADROOM_BITS)
    total = code.let("float64(0)")

    def write(index: Index) -> None:
        scaled = f"{scalars.cast(code, term(index), FLOAT)} * {scale!r}"
        code.line(f"{total} = add_in_any_order({total}, {scaled})")

    for_each(code, lengths, write)
    code.guard(f"not abs({total}) < inf", "a sum is not finite, or close to overflowing")
    return code.let(f"{total} * {1 / scale!r}")


def _position_of_extreme(
    code: Code, name: str, lengths: Sequence[Length], term: Callable[[Index], Scalar]
) -> str:
    if math.prod(n for n in lengths if isinstance(n, int)) > _MAX_STRIDED_PRODUCTS:
        raise NoNativeForm("NumPy is faster on arrays of this size")
    best = code.let(term([Position("0", range(1))] * len(lengths)).text)
    found, seen = code.let("int64(0)"), code.let("int64(0)")

    def write(index: Index) -> None:
        new, loses = term(index).text, "<=" if name == "argmax" else ">="
        # The first NaN wins, as in NumPy.
        code.line(f"if {best} == {best} and not {new} {loses} {best}:")
        code.line(f"    {best} = {new}; {found} = {seen}")
        code.line(f"{seen} += 1")

    for_each(code, lengths, write)
    return found


def matmul(code: Code, left: Array, right: Array, dtype: DType) -> Array:
    if not {len(left.shape), len(right.shape)} <= {1, 2} or dtype.kind == "b":
        raise NoNativeForm("it multiplies booleans, or stacks of matrices")
    left, right = stored(code, left), stored(code, right)
    match(code, left.shape[-1], right.shape[0])
    products, rows = left.size * math.prod(right.bounds[1:]), len(left.shape) - 1
    is_dense = left.strides[-1] == right.strides[0] == 1 and len(right.shape) == 1
    if products > (_MAX_PRODUCTS if is_dense and dtype in (FLOAT, INT) else _MAX_STRIDED_PRODUCTS):
        raise NoNativeForm("BLAS is faster on arrays of this size")
    charge(code, products * 2)

    def formula(outer: Index) -> str:
        def term(inner: Index) -> Scalar:
            first = element(code, left, [*outer[:rows], *inner])
            return _times(code, [first, element(code, right, [*inner, *outer[rows:]])], dtype)

        return _fold(code, "add", right.shape[:1], term, dtype)

    shape, bounds = left.shape[:-1] + right.shape[1:], left.bounds[:-1] + right.bounds[1:]
    return Array(dtype, shape, bounds, formula=formula)
