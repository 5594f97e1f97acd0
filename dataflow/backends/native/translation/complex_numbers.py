"""Arithmetic on complex numbers, by the formulas that NumPy uses."""

import math

from dataflow.backends.native.ir.builder import DOUBLE, IRBuilder
from dataflow.backends.native.ir.instructions import Instr

Parts = tuple[Instr, Instr]


def arithmetic(ir: IRBuilder, name: str, *operands: Parts) -> Parts | None:
    """`None` if the op has no formula here."""
    (a, b), (c, d) = operands[0], operands[-1]
    match name:
        case "add":
            return a + c, b + d
        case "sub":
            return a - c, b - d
        case "mul" | "square" if ir.deferral:
            # NumPy's loops over arrays fuse these, which decides between infinity and NaN.
            return ir.math("fmuladd", a, c, -(b * d)), ir.math("fmuladd", a, d, b * c)
        case "mul" | "square":
            return a * c - b * d, a * d + b * c
        case "truediv":
            return _quotient(ir, (a, b), (c, d))
        case "neg":
            return -a, -b
        case "pos":
            return a, b
        case "conjugate":
            return a, -b
    return None


def _quotient(ir: IRBuilder, dividend: Parts, divisor: Parts) -> Parts:
    """Smith's method, which divides by the divisor's larger part first, to avoid overflow."""
    (a, b), (c, d) = dividend, divisor
    is_flat = ir.math("fabs", c) >= ir.math("fabs", d)
    large, small = is_flat.select(c, d), is_flat.select(d, c)
    ratio = small / large
    scale = 1 / (large + small * ratio)
    real = is_flat.select(a + b * ratio, a * ratio + b)
    return real * scale, is_flat.select(b - a * ratio, b * ratio - a) * scale


def magnitude(ir: IRBuilder, real: Instr, imag: Instr) -> Instr:
    """Very large and very small parts are first scaled by a power of two, which is exact."""
    x, y = (ir.math("fabs", ir.convert(part, DOUBLE)) for part in (real, imag))
    is_large, is_small = (x > 2.0**500) | (y > 2.0**500), (x < 2.0**-500) & (y < 2.0**-500)
    one = ir.constant(1, DOUBLE)
    scale = is_large.select(2.0**-600, is_small.select(2.0**600, one))
    unscale = is_large.select(2.0**600, is_small.select(2.0**-600, one))
    root = ir.math("sqrt", (x * scale) * (x * scale) + (y * scale) * (y * scale)) * unscale
    is_infinite = x.equals(math.inf) | y.equals(math.inf)  # Even beside a NaN.
    return ir.convert(is_infinite.select(math.inf, root), real.type)
