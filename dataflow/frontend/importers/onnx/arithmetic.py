"""Kernels for elementwise ops and reductions."""

import functools
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from dataflow.frontend.importers.onnx.registry import NATIVE, Native, integers, op, own_kernel
from dataflow.ops.definitions import ResultKind
from dataflow.ops.library import table

_OPERATORS = {
    "Add": "add",
    "Sub": "sub",
    "Mul": "mul",
    "Neg": "neg",
    "Less": "lt",
    "LessOrEqual": "le",
    "Greater": "gt",
    "GreaterOrEqual": "ge",
}
_UFUNCS: dict[str, np.ufunc] = {
    "Abs": np.absolute,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Cos": np.cos,
    "Equal": np.equal,
    "Exp": np.exp,
    "Floor": np.floor,
    "IsNaN": np.isnan,
    "Log": np.log,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Reciprocal": np.reciprocal,
    "Round": np.rint,
    "Sin": np.sin,
    "Sqrt": np.sqrt,
    "Tanh": np.tanh,
    "Xor": np.logical_xor,
}
# The op table's own kernels, so that the optimizer and the analyzer know them.
NATIVE.update({name: Native(table.OPERATORS[ours]) for name, ours in _OPERATORS.items()})
NATIVE.update({name: Native(table.ufunc_kernel(f, "__call__")) for name, f in _UFUNCS.items()})
NATIVE["Where"] = Native(table.function_kernel(np.where))


def widened(x: Any) -> Any:
    """Floats of under 32 bits as float32, since sums of them lose too much."""
    return x.astype(np.float32) if x.dtype.itemsize < 4 and x.dtype.kind not in "biu" else x


def _align(first: Any, second: Any, axis: int) -> Any:
    """Before opset 7, a second operand was broadcast from `axis` on, and not from the end."""
    return second.reshape(second.shape + (1,) * (first.ndim - axis % first.ndim - second.ndim))


ALIGN = own_kernel("Align", _align, ResultKind.VIEW_OF_ANY)


@op("Div")
def divide(a: Any, b: Any) -> Any:
    if a.dtype.kind not in "iu":
        return a / b
    return (a - np.fmod(a, b)) // b  # ONNX rounds towards zero, and NumPy down.


@op("Pow")
def power(base: Any, exponent: Any) -> Any:
    if base.dtype.kind in "iu" and np.any(exponent < 0):
        exponent = exponent.astype(np.float64)  # NumPy refuses negative integer powers.
    return np.power(base, exponent).astype(base.dtype, copy=False)


@op("Relu")
def relu(x: Any) -> Any:
    return np.maximum(x, x.dtype.type(0))


@op("PRelu")
def prelu(x: Any, slope: Any) -> Any:
    """`onnx.reference` multiplies a zero too, which an infinite slope makes NaN."""
    return np.where(x < 0, x * slope, x)


@op("Sigmoid")
def sigmoid(x: Any) -> Any:
    return (1 / (1 + np.exp(-widened(x)))).astype(x.dtype, copy=False)


@op("Softsign")
def softsign(x: Any) -> Any:
    return x / (1 + abs(x))


@op("Clip")
def clip(x: Any, min: Any = None, max: Any = None) -> Any:
    """A bound that is left out is the dtype's last finite value."""
    if min is None or max is None:
        limits = (ml_dtypes.iinfo if x.dtype.kind in "iu" else ml_dtypes.finfo)(x.dtype)
        min, max = limits.min if min is None else min, limits.max if max is None else max
    low, high = (np.asarray(bound).astype(x.dtype).reshape(()) for bound in (min, max))
    return np.minimum(np.maximum(x, low), high)


def _variadic(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda *operands: functools.reduce(ufunc, operands)


for _name, _ufunc in (("Max", np.maximum), ("Min", np.minimum), ("Sum", np.add)):
    op(_name, result=ResultKind.VIEW_OF_FIRST)(_variadic(_ufunc))


def _reduction(reduce: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(x: Any, axes: Any = None, *, keepdims: int, noop_with_empty_axes: int = 0) -> Any:
        chosen = () if axes is None else tuple(integers(axes))
        axis = chosen if chosen or noop_with_empty_axes else None
        return reduce(widened(x), axis=axis, keepdims=bool(keepdims)).astype(x.dtype, copy=False)

    return kernel


def _mean(x: Any, **options: Any) -> Any:
    total = np.add.reduce(x, **options)
    return total / (x.size // max(total.size, 1))


def _log_sum_exp(x: Any, **options: Any) -> Any:
    x = x.astype(np.result_type(x, np.float32), copy=False)
    largest = x.max(options["axis"], keepdims=True, initial=-np.inf)
    shift = np.where(np.isfinite(largest), largest, 0)
    logs = np.log(np.exp(x - shift).sum(**options))
    return logs + shift.reshape(logs.shape)


op("ReduceLogSum")(_reduction(lambda x, **options: np.log(x.sum(**options))))
op("ReduceLogSumExp")(_reduction(_log_sum_exp))
op("ReduceSumSquare")(_reduction(lambda x, **options: np.square(x).sum(**options)))
op("ReduceSum")(_reduction(np.add.reduce))
op("ReduceProd")(_reduction(np.multiply.reduce))
op("ReduceMean")(_reduction(_mean))


def _along_axis(normalize: Callable[[Any, int], Any]) -> Callable[..., Any]:
    def kernel(x: Any, *, axis: int, version: int) -> Any:
        if not x.size:
            return x.copy()
        rows = widened(x)
        if version < 13:  # All axes from `axis` on counted as one.
            rows, axis = rows.reshape(*x.shape[:axis], -1), -1
        return normalize(rows, axis).reshape(x.shape).astype(x.dtype, copy=False)

    return kernel


def _softmax(x: Any, axis: int) -> Any:
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def _log_softmax(x: Any, axis: int) -> Any:
    shifted = x - x.max(axis, keepdims=True)
    others = np.exp(shifted) - _hardmax(x, axis)  # Adding the largest term, 1, would drown them.
    return shifted - np.log1p(others.sum(axis, keepdims=True))


def _hardmax(x: Any, axis: int) -> Any:
    chosen = np.zeros_like(x)
    np.put_along_axis(chosen, x.argmax(axis, keepdims=True), 1, axis)
    return chosen


op("Softmax")(_along_axis(_softmax))
op("LogSoftmax")(_along_axis(_log_softmax))
op("Hardmax")(_along_axis(_hardmax))
