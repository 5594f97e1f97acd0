"""Arithmetic on single numbers, with every cast spelled out and Python's errors as guards."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dataflow.backends.native import zeros
from dataflow.backends.native.code import Code
from dataflow.backends.native.values import (
    BOOL,
    FLOAT,
    INT,
    PYTHON_NUMBERS,
    DType,
    NoNativeForm,
    Scalar,
    example,
)

_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_SMALLEST = "(-9223372036854775807 - 1)"
_EXACT = 2**53

LIBRARY = {
    **dict.fromkeys(["sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"], 1),
    **dict.fromkeys(["asinh", "acosh", "atanh", "exp", "exp2", "expm1", "erf", "erfc"], 1),
    **dict.fromkeys(["log", "log2", "log10", "log1p", "cbrt"], 1),
    **dict.fromkeys(["atan2", "hypot", "pow", "fmod", "logaddexp"], 2),
}
"""The slow functions, and how many arguments each takes. They compute in double precision."""

_OF_FLOATS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "truediv": "{0} / {1}",
    "floordiv": "{0} // {1}",
    "mod": "{0} % {1}",
    "neg": "-{0}",
    "pos": "{0}",
    "abs": "abs({0})",
    "square": "{0} * {0}",
    "sqrt": "sqrt({0})",
    "sign": "1.0 if {0} > 0 else -1.0 if {0} < 0 else abs({0})",
    **{name: f"{name}({{0}})" for name in ("floor", "ceil", "trunc", "rint")},
    **{name: f"{name}({{0}}, {{1}})" for name in ("maximum", "minimum", "copysign")},
}
_OF_INTEGERS = {
    **{name: f"wrapping_{name}({{0}}, {{1}})" for name in ("add", "sub", "mul")},
    "floordiv": "{0} // {1}",
    "mod": "{0} % {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "lshift": "{0} << {1}",
    "rshift": "{0} >> {1}",
    "invert": "~{0}",
    "neg": "wrapping_sub(0, {0})",
    "pos": "{0}",
    "abs": "wrapping_sub(0, {0}) if {0} < 0 else {0}",
    "square": "wrapping_mul({0}, {0})",
    "sign": "int64({0} > 0) - int64({0} < 0)",
    "maximum": "max({0}, {1})",
    "minimum": "min({0}, {1})",
}
_OF_BOOLEANS = {
    **dict.fromkeys(["and", "mul", "minimum", "logical_and"], "{0} & {1}"),
    **dict.fromkeys(["or", "add", "maximum", "logical_or"], "{0} | {1}"),
    **dict.fromkeys(["xor", "logical_xor"], "{0} ^ {1}"),
    **dict.fromkeys(["invert", "logical_not"], "not {0}"),
}
_TESTS = {"isnan": "{0} != {0}", "isinf": "abs({0}) == inf", "isfinite": "abs({0}) < inf"}
_FORMULAS = {"f": _OF_FLOATS, "i": _OF_INTEGERS, "u": _OF_INTEGERS, "b": _OF_BOOLEANS}
_OVERFLOWS = {
    **{name: f"overflows_{name}({{0}}, {{1}})" for name in ("add", "sub", "mul")},
    **dict.fromkeys(["neg", "abs"], f"{{0}} == {_SMALLEST}"),
    "lshift": "({0} << {1}) >> {1} != {0}",
}

CLIP_BY_ARRAYS = "clip by arrays"
"""NumPy has other loops for it than for bounds that are numbers."""

NAMES = frozenset().union(_COMPARISONS, LIBRARY, _TESTS, *_FORMULAS.values(), ["where", "clip"])


def cast(code: Code, value: Scalar, dtype: DType) -> str:
    """A number that does not fit an integer type is left to the default path."""
    text, source = value.text, value.dtype
    if source == dtype:
        return text
    if dtype.kind == "b":
        return f"({text} != 0)"
    if dtype.kind == "f":
        return f"{dtype.name}({text})"
    if not np.can_cast(source, dtype):
        low, high = max(np.iinfo(dtype).min, -(2**62)), min(np.iinfo(dtype).max, 2**62)
        code.guard(f"not {low} <= {text} <= {high}", f"a number does not fit {dtype.name}")
    return f"int64({text})"


def narrowed(text: str, dtype: DType) -> str:
    """Numba widens results, so each is cut back to NumPy's type."""
    if dtype.kind == "b":
        return text
    return f"{dtype.name}({text})" if dtype.kind == "f" else f"int64({dtype.name}({text}))"


def compute(
    code: Code, name: str, operands: Sequence[Scalar], dtype: DType, *, is_python: bool = False
) -> str:
    """Write an op whose result has this type. Python's numbers raise where NumPy's go on."""
    if name in _COMPARISONS:
        return _compare(code, name, *operands)
    if name in _TESTS:
        return code.let(_TESTS[name].format(cast(code, operands[0], FLOAT)))
    if name == "where":
        true, false = (cast(code, operand, dtype) for operand in operands[1:])
        return code.let(f"{true} if {cast(code, operands[0], BOOL)} else {false}")
    if name in ("clip", CLIP_BY_ARRAYS):
        raised = Scalar(dtype.type, _extreme(code, "maximum", operands[:2], dtype, name))
        return _extreme(code, "minimum", [raised, operands[2]], dtype, name)
    if name in ("maximum", "minimum"):
        return _extreme(code, name, operands, dtype, name)
    if name == "pow" and dtype.kind in "iu":
        return _integer_power(code, operands[0], operands[1], dtype, is_python)
    texts = [cast(code, operand, dtype) for operand in operands]
    formula = _formula(name, operands, dtype)
    if name in ("floordiv", "mod") or (name == "truediv" and is_python):
        code.guard(f"{texts[1]} == 0", "it divides by zero")
    if name == "pow" and operands[1].known is None and not is_python:
        # For this exponent, some of NumPy's loops take a square root, which differs on these two.
        is_odd = f"({texts[0]} == -inf) | {zeros.are_opposite(texts[0], '0.0')}"
        code.guard(f"({texts[1]} == 0.5) & ({is_odd})", "it takes the root of -0.0 or of -inf")
    if dtype.kind in "iu":
        _guard_integers(code, name, texts, is_python)
    result = code.let(narrowed(formula.format(*texts), dtype))
    if is_python and (name in LIBRARY or name == "sqrt"):
        code.guard(f"not abs({result}) < inf", "its result is not finite")
    return result


def to_integer(code: Code, rounding: str, value: Scalar) -> Scalar:
    if value.type is int:
        return value
    number = code.let(cast(code, value, FLOAT))
    code.guard(f"not abs({number}) < {_EXACT}", "a number is too large, or not finite")
    return Scalar(int, code.let(f"int64({rounding}({number}))"))


def are_python(operands: Sequence[Any]) -> bool:
    return all(isinstance(x, Scalar) and x.type in PYTHON_NUMBERS for x in operands)


def _extreme(code: Code, name: str, operands: Sequence[Scalar], dtype: DType, whole: str) -> str:
    """A `maximum` or a `minimum`, as the op `whole` or as half of it."""
    texts = [cast(code, operand, dtype) for operand in operands]
    formula = _formula(name, operands, dtype)
    if dtype.kind == "f":
        exact = zeros.extreme_formula(name, dtype, is_clipping=whole != name)
        if exact and whole != CLIP_BY_ARRAYS:
            formula = exact
        else:
            code.guard(zeros.are_opposite(*texts), "it compares 0.0 with -0.0")
    return code.let(narrowed(formula.format(*texts), dtype))


def _formula(name: str, operands: Sequence[Scalar], dtype: DType) -> str:
    if name == "pow" and operands[1].known == 2:
        return "{0} * {0}"
    if dtype.kind == "f" and LIBRARY.get(name) == len(operands):
        return f"{name}({{0}}, {{1}})" if len(operands) == 2 else f"{name}({{0}})"
    if name not in _FORMULAS[dtype.kind]:
        raise NoNativeForm(f"it has no native form for these {dtype.name} arguments")
    return _FORMULAS[dtype.kind][name]


def _guard_integers(code: Code, name: str, texts: list[str], is_python: bool) -> None:
    if name in ("floordiv", "mod"):
        code.guard(f"({texts[1]} == -1) & ({texts[0]} == {_SMALLEST})", "a quotient overflows")
    if name in ("lshift", "rshift"):
        code.guard(f"not 0 <= {texts[1]} < 64", "a shift is out of range")
    if is_python and name in _OVERFLOWS:
        code.guard(_OVERFLOWS[name].format(*texts), "an integer outgrows 64 bits")


def _compare(code: Code, name: str, left: Scalar, right: Scalar) -> str:
    dtype = np.result_type(example(left), example(right))
    if dtype.kind != "f":
        dtype = INT
    elif are_python([left, right]):
        for side in (left, right):
            if side.type is int:  # Python compares an integer with a float exactly.
                code.guard(f"not -{_EXACT} <= {side.text} <= {_EXACT}", "an integer is too large")
    return code.let(f"{cast(code, left, dtype)} {_COMPARISONS[name]} {cast(code, right, dtype)}")


def _integer_power(code: Code, base: Scalar, times: Scalar, dtype: DType, is_python: bool) -> str:
    def multiply(name: str, factor: str) -> str:
        factors = [Scalar(dtype.type, name), Scalar(dtype.type, factor)]
        return f"{name} = {compute(code, 'mul', factors, dtype, is_python=is_python)}"

    power, square = code.let("int64(1)"), code.let(cast(code, base, dtype))
    left = code.let(cast(code, times, dtype))
    code.guard(f"{left} < 0", "an integer's exponent is negative")
    with code.block(f"while {left}:"):
        with code.block(f"if {left} & 1:"):
            code.line(multiply(power, square))
        code.line(f"{left} >>= 1")
        with code.block(f"if {left}:"):
            code.line(multiply(square, square))
    return power
