"""Elementwise ops and linear algebra. An op's inputs share a dtype, which its result keeps."""

import functools
import math
from collections.abc import Callable

import numpy as np

from dataflow.frontend.importers.tensorflow.registry import Tensor, op, ufuncs

ufuncs(Add=np.add, AddV2=np.add, Sub=np.subtract, Mul=np.multiply, Pow=np.power, Neg=np.negative)
ufuncs(Less=np.less, LessEqual=np.less_equal, Greater=np.greater, GreaterEqual=np.greater_equal)
ufuncs(Equal=np.equal, NotEqual=np.not_equal, Maximum=np.maximum, Minimum=np.minimum)
ufuncs(LogicalAnd=np.logical_and, LogicalOr=np.logical_or, LogicalNot=np.logical_not)
ufuncs(BitwiseAnd=np.bitwise_and, BitwiseOr=np.bitwise_or, BitwiseXor=np.bitwise_xor)
ufuncs(Invert=np.invert, Abs=np.absolute, ComplexAbs=np.absolute, Sign=np.sign, Conj=np.conjugate)
ufuncs(Square=np.square, Sqrt=np.sqrt, Reciprocal=np.reciprocal, Inv=np.reciprocal)
ufuncs(Exp=np.exp, Expm1=np.expm1, Log=np.log, Log1p=np.log1p)
ufuncs(Floor=np.floor, Ceil=np.ceil, Rint=np.rint, IsNan=np.isnan, IsInf=np.isinf)
ufuncs(Sin=np.sin, Cos=np.cos, Tan=np.tan, Asin=np.arcsin, Acos=np.arccos, Atan=np.arctan)
ufuncs(Sinh=np.sinh, Cosh=np.cosh, Tanh=np.tanh, Asinh=np.arcsinh, Acosh=np.arccosh)
ufuncs(Atanh=np.arctanh, Atan2=np.arctan2, IsFinite=np.isfinite)

_LARGEST_FOR_LGAMMA = 2.5599833278516383e305
"""Beyond it, `math.lgamma` raises."""


def _is_whole(x: Tensor) -> bool:
    return x.dtype.kind in "iu"


def _divisor(y: Tensor) -> Tensor:
    if _is_whole(y) and not y.all():
        raise ZeroDivisionError("Integer division by zero.")
    return y


@op("Div", "RealDiv")
def divide(x: Tensor, y: Tensor) -> Tensor:
    """Integers round towards zero."""
    return (x - truncated_remainder(x, y)) // y if _is_whole(x) else np.divide(x, y)


@op("TruncateDiv")
def truncated_quotient(x: Tensor, y: Tensor) -> Tensor:
    return divide(x, y) if _is_whole(x) else np.trunc(x / y)


@op("Mod", "TruncateMod")
def truncated_remainder(x: Tensor, y: Tensor) -> Tensor:
    return np.fmod(x, _divisor(y))


@op("FloorDiv")
def floor_divide(x: Tensor, y: Tensor) -> Tensor:
    """Floats are divided first: 1 / 0.1 rounds up to 10, where NumPy's `//` gives 9."""
    return x // _divisor(y) if _is_whole(x) else np.floor(x / y)


@op("FloorMod")
def floor_remainder(x: Tensor, y: Tensor) -> Tensor:
    return np.remainder(x, _divisor(y))


@op("DivNoNan")
def divide_or_zero(x: Tensor, y: Tensor) -> Tensor:
    return np.where(y == 0, 0, x / y)


@op("MulNoNan")
def multiply_or_zero(x: Tensor, y: Tensor) -> Tensor:
    return np.where(y == 0, 0, x * y)


@op("Xdivy")
def x_over_y(x: Tensor, y: Tensor) -> Tensor:
    return np.where(x == 0, 0, x / y)


@op("Xlogy")
def x_log_y(x: Tensor, y: Tensor) -> Tensor:
    return np.where(x == 0, 0, x * np.log(y))


@op("AddN", "AccumulateNV2")
def add_all(first: Tensor, *rest: Tensor) -> Tensor:
    return functools.reduce(np.add, rest, first)


@op("SquaredDifference")
def squared_difference(x: Tensor, y: Tensor) -> Tensor:
    difference = x - y
    return difference * np.conjugate(difference)


@op("Rsqrt")
def reciprocal_root(x: Tensor) -> Tensor:
    return 1 / np.sqrt(x)


@op("Round")
def round_to_even(x: Tensor) -> Tensor:
    return x if _is_whole(x) else np.rint(x)


@op("ClipByValue")
def clip(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return np.maximum(np.minimum(x, high), low)


@op("ApproximateEqual")
def is_near(x: Tensor, y: Tensor, *, tolerance: float = 1e-5) -> Tensor:
    return np.abs(x - y) < tolerance


@op("LeftShift")
def shift_left(x: Tensor, y: Tensor) -> Tensor:
    return x << np.clip(y, 0, 8 * x.itemsize - 1)


@op("RightShift")
def shift_right(x: Tensor, y: Tensor) -> Tensor:
    return x >> np.clip(y, 0, 8 * x.itemsize - 1)


def _each(function: Callable[[float], float], x: Tensor) -> Tensor:
    return np.vectorize(function, otypes=[np.float64])(x).astype(x.dtype)


@op("Erf")
def erf(x: Tensor) -> Tensor:
    return _each(math.erf, x)


@op("Erfc")
def erfc(x: Tensor) -> Tensor:
    return _each(math.erfc, x)


@op("Lgamma")
def log_gamma(x: Tensor) -> Tensor:
    is_infinite = ((x <= 0) & (x == np.floor(x))) | (x > np.float64(_LARGEST_FOR_LGAMMA))
    return _each(math.lgamma, np.where(is_infinite, np.inf, x))


@op("Cast")
def cast(x: Tensor, *, DstT: str) -> Tensor:
    keeps_imaginary = np.dtype(DstT).kind == "c"
    return (x if keeps_imaginary else x.real).astype(DstT)


@op("Complex")
def make_complex(real: Tensor, imaginary: Tensor) -> Tensor:
    result = np.empty(np.broadcast(real, imaginary).shape, np.result_type(real, np.complex64))
    result.real, result.imag = real, imaginary
    return result


@op("Real")
def real_part(x: Tensor) -> Tensor:
    return x.real


@op("Imag")
def imaginary_part(x: Tensor) -> Tensor:
    return x.imag


@op("Select")
def select(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """A vector picks whole rows, where broadcasting would have it pick columns."""
    if condition.ndim == 1 and x.ndim > 1:
        condition = condition.reshape(-1, *[1] * (x.ndim - 1))
    return np.where(condition, x, y)


@op("SelectV2")
def select_broadcast(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return np.where(condition, x, y)


@op("MatMul")
def matmul(a: Tensor, b: Tensor, *, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    if (a.ndim, b.ndim) != (2, 2):
        raise ValueError(f"MatMul takes two matrices, and got shapes {a.shape} and {b.shape}.")
    return (a.T if transpose_a else a) @ (b.T if transpose_b else b)


def _adjoint(x: Tensor, is_wanted: bool) -> Tensor:
    return x.mT.conj() if is_wanted else x


@op("BatchMatMul", "BatchMatMulV2")
def batch_matmul(x: Tensor, y: Tensor, *, adj_x: bool = False, adj_y: bool = False) -> Tensor:
    return _adjoint(x, adj_x) @ _adjoint(y, adj_y)


@op("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return np.einsum(equation, *operands)


@op("MatrixInverse")
def inverse(x: Tensor, *, adjoint: bool = False) -> Tensor:
    return np.linalg.inv(_adjoint(x, adjoint))


@op("MatrixSolve")
def solve(a: Tensor, b: Tensor, *, adjoint: bool = False) -> Tensor:
    return np.linalg.solve(_adjoint(a, adjoint), b)


@op("MatrixDeterminant")
def determinant(x: Tensor) -> Tensor:
    return np.linalg.det(x)


@op("Cholesky")
def cholesky(x: Tensor) -> Tensor:
    return np.linalg.cholesky(x)
