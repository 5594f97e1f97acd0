"""The forms of operators, ufuncs and the functions of `math`."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dataflow.backends.native.ir import vector_math
from dataflow.backends.native.kinds import FLOAT64, NUMBERS, DType, NoNativeForm
from dataflow.backends.native.translation import arrays, indexing, scalars, ufunc_loops
from dataflow.backends.native.translation.calls import OTHER_ARGUMENTS, CallSite, NativeForm
from dataflow.backends.native.translation.casts import cast
from dataflow.backends.native.translation.memory import NativeCode
from dataflow.backends.native.translation.symbols import (
    ArraySymbol,
    MaskedElements,
    Scalar,
    Stored,
    is_none,
)
from dataflow.ops.library import registry

_SYNONYMS = {f"arc{x}": f"a{x}" for x in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")}
_SYNONYMS["fabs"] = "abs"
_UFUNCS = {
    operation: getattr(np, name)
    for name, operation in (registry.OPERATOR_OF_UFUNC | registry.UNARY_OPERATOR_OF_UFUNC).items()
}
_ARITIES = {"where": 3, "clip": 3}
_FEW = 256
"""For more elements, NumPy's own loop beats calling a scalar function of C's for each."""
_LOOP_COST = 64


def apply(call: CallSite, /, *operands: Any, out: Any = None) -> Any:
    kernel, code = call.op.kernel, call.code
    function, operation = kernel.function, kernel.operation
    ufunc = getattr(np, kernel.ufunc) if kernel.ufunc else _UFUNCS.get(operation)
    if kernel.module == "numpy" and ufunc and len(operands) == ufunc.nin + 1 and is_none(out):
        operands, out = operands[:-1], operands[-1]
    if type(out) is tuple and len(out) == 1:
        (out,) = out
    if kernel.is_augmented and not isinstance(operands[0], Scalar):
        function, out = getattr(operator, f"__{operation}__"), operands[0]
    if len(operands) != (ufunc.nin if ufunc else _ARITIES.get(operation, len(operands))):
        raise NoNativeForm(OTHER_ARGUMENTS)
    result = _applied(call, _SYNONYMS.get(operation, operation), function, ufunc, operands)
    if is_none(out):
        return result
    result = arrays.lifted(code, result)
    if not isinstance(out, Stored) or not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise NoNativeForm("its result does not fit the array that it goes into")
    indexing.overwrite(code, out, arrays.broadcast(code, result, out.shape))
    return out


def _applied(
    call: CallSite, name: str, function: Callable[..., Any], ufunc: Any, operands: Sequence[Any]
) -> Any:
    code, sample = call.code, call.sample(*operands, function=function)
    is_of_bools = isinstance(operands[0], ArraySymbol) and operands[0].dtype.kind == "b"
    if any(map(is_none, operands)) or (name == "pow" and is_of_bools):  # Its type goes by values.
        raise NoNativeForm(OTHER_ARGUMENTS)
    dtype = sample.dtype if type(sample) is np.ndarray else NUMBERS[type(sample)]
    if name == "clip" and not all(isinstance(bound, Scalar) for bound in operands[1:]):
        name = scalars.CLIP_BY_ARRAYS
    is_root = name == "pow" and getattr(operands[1], "literal", None) == 0.5
    if is_root and call.op.kernel.operator and dtype.kind == "c" and type(sample) is np.ndarray:
        name, ufunc, operands = "sqrt", np.sqrt, operands[:1]  # As NumPy does. Infinities differ.
    is_python = not isinstance(sample, np.ndarray | np.generic)

    def combine(*numbers: Scalar) -> Scalar:
        return scalars.compute(code, name, numbers, dtype, is_python=is_python)

    try:
        if type(sample) is not np.ndarray:
            numbers = [arrays.as_number(code, operand) for operand in operands]
            return replace(combine(*numbers), type=type(sample))
        if name == "where":
            operands = [operands[0], *(_converted(code, x, dtype) for x in operands[1:])]
        result = arrays.mapped_in_place_of_mask(code, operands, dtype, combine)
        if ufunc is None or not _is_scalar_call(name, result, operands):
            return result
    except scalars.NoFormula:
        if ufunc is None or is_python or dtype.kind not in "fc":
            raise
    return call.like(sample, _by_numpy(code, ufunc, operands, dtype))


def _converted(code: NativeCode, operand: Any, dtype: DType) -> Any:
    return cast(code, operand, dtype) if isinstance(operand, Scalar) else operand


def _is_scalar_call(name: str, result: Any, operands: Sequence[Any]) -> bool:
    """Whether a long loop would call a function of which this machine has no vector form."""
    array = result.dense if isinstance(result, MaskedElements) else result
    if name not in scalars.LIBRARY or array.dtype.kind != "f" or array.most_elements <= _FEW:
        return False
    if name == "pow" and scalars.is_simple_power(getattr(operands[1], "literal", None)):
        return False
    is_single = array.dtype.itemsize == 4
    return not vector_math.variants(name + "f" * is_single, len(operands), 32 if is_single else 64)


def _by_numpy(code: NativeCode, ufunc: Any, operands: Sequence[Any], dtype: DType) -> ArraySymbol:
    given = [arrays.lifted(code, _converted(code, x, dtype)) for x in operands]
    if ufunc.nout != 1 or any(x.dtype.kind == "c" != dtype.kind for x in given):
        raise NoNativeForm("it has no native form for these types")
    inputs = [arrays.stored(code, arrays.converted(code, x, dtype)) for x in given]
    like = arrays.mapped(code, inputs, dtype, lambda first, *_: first)
    result = code.allocate(dtype, like.shape, like.order)
    ufunc_loops.run(code, ufunc, inputs, result, code.ir.constant(_LOOP_COST))
    return result


def outer(call: CallSite, left: Any, right: Any, /) -> Any:
    """A ufunc's `outer` method."""
    code, ufunc = call.code, getattr(call.op.kernel.function, "__self__", None)
    if not isinstance(ufunc, np.ufunc) or ufunc.nin != 2 or ufunc.signature:
        raise NoNativeForm("it has no native form")
    left, right = call.array(left), call.array(right)
    left = arrays.with_axes(code, left, [*range(left.ndim), *[None] * right.ndim])
    name = registry.OPERATOR_OF_UFUNC.get(ufunc.__name__, ufunc.__name__)
    return _applied(call, _SYNONYMS.get(name, name), ufunc, ufunc, [left, right])


def _of_math(call: CallSite, /, *operands: Any) -> Scalar:
    code, name = call.code, call.op.kernel.label
    name = _SYNONYMS.get(name, name)
    numbers = [cast(code, arrays.as_number(code, operand), FLOAT64) for operand in operands]
    if len(numbers) != scalars.LIBRARY.get(name, 2 if name == "copysign" else 1):
        raise NoNativeForm(OTHER_ARGUMENTS)
    result = scalars.compute(code, name, numbers, FLOAT64, is_python=True)
    return replace(result, type=bool if name.startswith("is") else float)


def _part(index: int) -> NativeForm:
    """`real` or `imag`. Those of a complex array are views."""

    def form(call: CallSite, val: Any) -> Any:
        code, sample = call.code, call.sample(val)
        if isinstance(val, Scalar) and val.imag is not None:
            return Scalar(type(sample), val.parts[index])
        array = call.array(val)
        if array.dtype.kind != "c":
            if index:
                raise NoNativeForm("its array is not complex")
            return array
        if not isinstance(array, Stored):
            kind = sample.dtype
            return arrays.mapped(code, [array], kind, lambda x: Scalar(kind.type, x.parts[index]))
        address = code.ir.offset(array.address, code.ir.constant(index * sample.itemsize))
        strides = tuple(stride * 2 for stride in array.strides)
        return replace(array, dtype=sample.dtype, address=address, strides=strides)

    return form


def _conjugate_method(call: CallSite, a: Any, /) -> Any:
    """That of a real array gives the array itself."""
    if isinstance(a, Stored) and a.dtype.kind != "c":
        return a
    return _applied(call, "conjugate", call.op.kernel.function, np.conjugate, [a])


_IN_MATH = [*scalars.LIBRARY, "sqrt", "copysign", "fabs", "isnan", "isinf", "isfinite"]

FORMS: dict[str, NativeForm] = {
    **dict.fromkeys(scalars.NAMES, apply),
    **{f"math.{name}": _of_math for name in _IN_MATH},
    **dict.fromkeys(["conj", "conjugate"], _conjugate_method),
    "real": _part(0),
    "imag": _part(1),
}
