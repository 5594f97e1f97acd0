"""Conversions between the types of numbers."""

import math

import numpy as np

from dataflow.backends.native.ir.builder import BIT, DOUBLE, INT, IRBuilder
from dataflow.backends.native.ir.instructions import Instr
from dataflow.backends.native.kinds import DType, NoNativeForm
from dataflow.backends.native.translation.code import Code
from dataflow.backends.native.translation.memory import UNITS
from dataflow.backends.native.translation.symbols import Scalar, held_as, integer_range

_MAX_CONVERTED = 2**62


def cast(code: Code, number: Scalar, dtype: DType, *, wraps: bool = False) -> Scalar:
    """A number that does not fit an integer type is left to the default path.

    With `wraps`, an integer loses its high bits instead, as an array's elements do.
    """
    ir, value, source = code.ir, number.value, number.dtype
    if source == dtype:
        return Scalar(dtype.type, value, number.imag)
    if dtype.kind == "b":
        is_true = value.differs(0)
        return Scalar(
            np.bool_, is_true if number.imag is None else is_true | number.imag.differs(0)
        )
    if dtype.kind == "c":
        type = held_as(dtype)
        imag = ir.constant(0, type) if number.imag is None else ir.convert(number.imag, type)
        return Scalar(dtype.type, ir.convert(value, type), imag)
    if source.kind == "c":
        raise NoNativeForm("it drops the imaginary part of a number")
    if dtype.kind == "f" or value.type is BIT:
        return Scalar(dtype.type, ir.convert(value, held_as(dtype)))
    if wraps and value.type is INT:
        return Scalar(dtype.type, wrapped(ir, value, dtype))
    low, high = integer_range(dtype)
    if value.type.is_float:
        value, low, high = (
            ir.convert(value, DOUBLE),
            max(low, -_MAX_CONVERTED),
            min(high, _MAX_CONVERTED),
        )
    fits = (value >= low) & (value <= high)
    code.guard(~fits, f"a number does not fit {dtype.name}")
    return Scalar(dtype.type, ir.convert(fits.select(value, 0), INT))


def wrapped(ir: IRBuilder, value: Instr, dtype: DType) -> Instr:
    """An integer cut back to a narrower type, as NumPy's are when they overflow."""
    low, high = integer_range(dtype)
    if low <= value.low and value.high <= high:
        return value
    return ir.convert(ir.convert(value, UNITS[dtype.itemsize]), INT, is_signed=dtype.kind == "i")


def number_of(ir: IRBuilder, value: float, dtype: DType) -> Scalar:
    type = held_as(dtype)
    return Scalar(
        dtype.type, ir.constant(value, type), ir.constant(0, type) if dtype.kind == "c" else None
    )


def chosen(condition: Instr, if_true: Scalar, if_false: Scalar) -> Scalar:
    """One of two numbers of the same type."""
    parts = [*map(condition.select, if_true.parts, if_false.parts)]
    return Scalar(if_true.type, parts[0], *parts[1:2])


def is_finite(ir: IRBuilder, *parts: Instr) -> Instr:
    result = ir.constant(1, BIT)
    for part in parts:
        result &= ir.math("fabs", part) < math.inf
    return result
