"""Arithmetic on single numbers, with every cast spelled out and Python's errors as guards."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dataflow.backends.native.ir.builder import BIT, INT, IRBuilder
from dataflow.backends.native.ir.instructions import SMALLEST, Instr, Opcode
from dataflow.backends.native.kinds import BOOL, FLOAT64, INT64, PYTHON_NUMBERS, DType, NoNativeForm
from dataflow.backends.native.translation import complex_numbers, zeros
from dataflow.backends.native.translation.casts import cast, chosen, is_finite, wrapped
from dataflow.backends.native.translation.code import Code
from dataflow.backends.native.translation.symbols import Scalar, example

_EXACT = 2**53
_MAX_MULTIPLIED = 8
"""Up to this constant exponent, a power is a product."""

LIBRARY = {
    **dict.fromkeys(["sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"], 1),
    **dict.fromkeys(["asinh", "acosh", "atanh", "exp", "exp2", "expm1", "erf", "erfc"], 1),
    **dict.fromkeys(["log", "log2", "log10", "log1p", "cbrt"], 1),
    **dict.fromkeys(["atan2", "hypot", "pow", "fmod"], 2),
}
"""The functions of C's library, and how many arguments each takes."""

_Rule = Callable[..., Instr]
"""It takes the builder and the operands."""


def _operators(**functions: Callable[..., Instr]) -> dict[str, _Rule]:
    return {name: lambda _, *x, f=f: f(*x) for name, f in functions.items()}


def _calls(*names: str) -> dict[str, _Rule]:
    return {name: lambda ir, *x, name=name: ir.math(name, *x) for name in names}


def _log_add_exp(ir: IRBuilder, x: Instr, y: Instr) -> Instr:
    rest = ir.math("log1p", ir.math("exp", -ir.math("fabs", x - y)))
    return x.equals(y).select(x + math.log(2), ir.math("maximum", x, y) + rest)


_COMPARISONS: dict[str, Callable[[Instr, Instr], Instr]] = {
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    "eq": Instr.equals,
    "ne": Instr.differs,
}
_OF_NUMBERS = _operators(
    add=operator.add,
    sub=operator.sub,
    mul=operator.mul,
    neg=operator.neg,
    pos=lambda x: x,
    conjugate=lambda x: x,
    square=lambda x: x * x,
)
_OF_FLOATS: dict[str, _Rule] = {
    **_OF_NUMBERS,
    **_operators(truediv=operator.truediv, reciprocal=lambda x: 1 / x),
    **_calls(*LIBRARY, "sqrt", "floor", "ceil", "trunc", "rint", "copysign"),
    "abs": lambda ir, x: ir.math("fabs", x),
    "sign": lambda ir, x: (x > 0).select(1, (x < 0).select(-1, ir.math("fabs", x))),
    "logaddexp": _log_add_exp,
}
_BITWISE = _operators(**{"and": operator.and_, "or": operator.or_}, xor=operator.xor)
_OF_INTEGERS: dict[str, _Rule] = {
    **_OF_NUMBERS,
    **_BITWISE,
    **_operators(invert=operator.invert, maximum=Instr.at_least, minimum=Instr.at_most),
    **_operators(abs=lambda x: x.at_least(-x), sign=lambda x: x.at_least(-1).at_most(1)),
    **dict.fromkeys(["floor", "ceil", "trunc"], _OF_NUMBERS["pos"]),
}
_OF_BOOLEANS: dict[str, _Rule] = {
    **dict.fromkeys(["and", "mul", "minimum", "logical_and"], _BITWISE["and"]),
    **dict.fromkeys(["or", "add", "maximum", "logical_or"], _BITWISE["or"]),
    **dict.fromkeys(["xor", "logical_xor"], _BITWISE["xor"]),
    **dict.fromkeys(["invert", "logical_not"], _OF_INTEGERS["invert"]),
}
_TESTS: dict[str, _Rule] = {  # A complex number passes them if either part does.
    "isnan": lambda _, x: x.differs(x),
    "isinf": lambda ir, x: ir.math("fabs", x).equals(math.inf),
    "isfinite": lambda ir, x: ~is_finite(ir, x),
}
_RULES = {"f": _OF_FLOATS, "i": _OF_INTEGERS, "u": _OF_INTEGERS, "b": _OF_BOOLEANS}
_CHECKED = {"add": Opcode.ADD, "sub": Opcode.SUB, "mul": Opcode.MUL}

CLIP_BY_ARRAYS = "clip by arrays"
"""NumPy has other loops for it than for bounds that are numbers."""

NAMES = frozenset().union(
    _COMPARISONS, _TESTS, *_RULES.values(), ["where", "clip", "floordiv", "mod", "lshift", "rshift"]
)


class NoFormula(NoNativeForm):
    """The op is not written out here for these types. NumPy may have a loop for it."""


def compute(
    code: Code, name: str, operands: Sequence[Scalar], dtype: DType, *, is_python: bool = False
) -> Scalar:
    """An op whose result has this type. Python's numbers raise where NumPy's go on."""
    ir = code.ir
    if name in _COMPARISONS:
        return Scalar(np.bool_, _compare(code, name, *operands))
    if name in _TESTS:
        number = operands[0] if operands[0].dtype.kind in "fc" else cast(code, operands[0], FLOAT64)
        found = [_TESTS[name](ir, part) for part in number.parts]
        return Scalar(np.bool_, (found[0] | found[-1]) ^ (name == "isfinite"))
    if name == "where":
        condition, *sides = map(cast, [code] * 3, operands, [BOOL, dtype, dtype])
        return chosen(condition.value, *sides)
    if name == "abs" and (imag := operands[0].imag) is not None:
        result = Scalar(dtype.type, complex_numbers.magnitude(ir, operands[0].value, imag))
    elif dtype.kind == "c":
        result = _of_complex(code, name, operands, dtype)
    else:
        result = Scalar(dtype.type, _of_reals(code, name, operands, dtype, is_python))
    is_complex = any(x.imag is not None for x in operands)
    if is_python and dtype.kind in "fc" and (name in LIBRARY or name == "sqrt" or is_complex):
        code.guard(~is_finite(ir, *result.parts), "its result is not finite")
    return result


def to_integer(code: Code, rounding: str, number: Scalar) -> Scalar:
    if number.dtype.kind in "iub":
        return Scalar(int, code.ir.convert(number.value, INT))
    ir, value = code.ir, cast(code, number, FLOAT64).value
    code.guard(~(ir.math("fabs", value) < _EXACT), "a number is too large, or not finite")
    return Scalar(int, ir.convert(ir.math(rounding, value), INT))


def is_simple_power(exponent: Any) -> bool:
    """Whether a constant exponent needs no call of `pow`."""
    return exponent in (-1, 0.5, *range(1, _MAX_MULTIPLIED + 1))


def are_python(operands: Sequence[Any]) -> bool:
    return all(isinstance(x, Scalar) and x.type in PYTHON_NUMBERS for x in operands)


def _of_complex(code: Code, name: str, operands: Sequence[Scalar], dtype: DType) -> Scalar:
    if name == "pow" and type(operands[1].literal) is int and operands[1].literal == 2:
        name, operands = "square", operands[:1]
    parts = [(x.parts[0], x.parts[1]) for x in (cast(code, x, dtype) for x in operands)]
    if (result := complex_numbers.arithmetic(code.ir, name, *parts)) is None:
        raise NoFormula(f"it has no native form for {dtype.name} arguments")
    if name == "truediv":
        code.guard(parts[1][0].equals(0) & parts[1][1].equals(0), "it divides by zero")
    return Scalar(dtype.type, *result)


def _of_reals(
    code: Code, name: str, operands: Sequence[Scalar], dtype: DType, is_python: bool
) -> Instr:
    values = [cast(code, operand, dtype).value for operand in operands]
    if name in ("clip", CLIP_BY_ARRAYS):
        raised = _extreme(code, "maximum", values[0], values[1], dtype, name)
        return _extreme(code, "minimum", raised, values[2], dtype, name)
    if name in ("maximum", "minimum"):
        return _extreme(code, name, values[0], values[1], dtype, name)
    if dtype.kind in "iu":
        return wrapped(code.ir, _of_integers(code, name, values, is_python), dtype)
    if dtype.kind == "f" and name == "pow":
        return _power(code, values[0], values[1], operands[1].literal, is_python)
    if name in ("floordiv", "mod") or (name == "truediv" and is_python):
        code.guard(values[1].equals(0), "it divides by zero")
    if dtype.kind == "f" and name in ("floordiv", "mod"):
        return _float_divmod(code.ir, *values)[name == "mod"]
    return _rule(name, dtype)(code.ir, *values)


def _rule(name: str, dtype: DType) -> _Rule:
    if name not in _RULES[dtype.kind]:
        raise NoFormula(f"it has no native form for {dtype.name} arguments")
    return _RULES[dtype.kind][name]


def _extreme(code: Code, name: str, x: Instr, y: Instr, dtype: DType, whole: str) -> Instr:
    """A `maximum` or a `minimum`, as the op `whole` or as half of it."""
    if dtype.kind != "f":
        return _rule(name, dtype)(code.ir, x, y)
    rule = zeros.tie_rule(name, dtype, is_clipping=whole != name)
    if rule is None or whole == CLIP_BY_ARRAYS:
        code.guard(zeros.are_opposite(code.ir, x, y), "it compares 0.0 with -0.0")
    elif rule is not zeros.TieRule.BY_SIGN:
        tied, other = (x, y) if rule is zeros.TieRule.FIRST else (y, x)
        wins = other > tied if name == "maximum" else other < tied
        return (wins | other.differs(other)).select(other, tied)
    return code.ir.math(name, x, y)


def _power(code: Code, base: Instr, exponent: Instr, literal: Any, is_python: bool) -> Instr:
    ir = code.ir
    if literal in range(1, _MAX_MULTIPLIED + 1):
        return math.prod([base] * (int(literal) - 1), start=base)
    if literal == -1:
        return 1 / base
    if literal in (0.5, None) and not is_python:
        # For this exponent, some of NumPy's loops take a square root, which differs on these two.
        is_odd = base.equals(-math.inf) | (base.equals(0) & zeros.is_negative(ir, base))
        code.guard(exponent.equals(0.5) & is_odd, "it takes the root of -0.0 or of -inf")
    return ir.math("sqrt", base) + 0.0 if literal == 0.5 else ir.math("pow", base, exponent)


def _float_divmod(ir: IRBuilder, x: Instr, y: Instr) -> tuple[Instr, Instr]:
    rest, zero = ir.math("fmod", x, y), ir.constant(0, x.type)
    is_past = rest.differs(0) & ((y < 0) ^ (rest < 0))
    quotient = (x - rest) / y
    quotient = is_past.select(quotient - 1, quotient)
    whole = ir.math("floor", quotient)
    whole = (quotient - whole > 0.5).select(whole + 1, whole)
    return (
        quotient.equals(0).select(ir.math("copysign", zero, x / y), whole),
        rest.equals(0).select(ir.math("copysign", zero, y), is_past.select(rest + y, rest)),
    )


def _of_integers(code: Code, name: str, values: list[Instr], is_python: bool) -> Instr:
    ir, x, y = code.ir, values[0], values[-1]

    def must_fit(trouble: Instr) -> None:
        if is_python:
            code.guard(trouble, "an integer outgrows 64 bits")

    if name == "pow":
        return _integer_power(code, x, y, is_python)
    if name in ("floordiv", "mod"):
        is_undefined = y.equals(0) | (y.equals(-1) & x.equals(SMALLEST))
        code.guard(is_undefined, "it divides by zero, or a quotient overflows")
        y = is_undefined.select(1, y)  # A guard in a loop over an array may come too late.
        quotient, rest = x / y, ir.apply(Opcode.REM, x, y)
        is_past = rest.differs(0) & ((rest < 0) ^ (y < 0))
        if name == "floordiv":
            return is_past.select(quotient - 1, quotient)
        rest = is_past.select(rest + y, rest)
        return rest.at_least(0).at_most(y.high - 1) if y.low > 0 else rest
    if name in ("lshift", "rshift"):
        code.guard((y < 0) | (y > 63), "a shift is out of range")
        y = y.at_least(0).at_most(63)
        shifted = ir.apply(Opcode.SHL if name == "lshift" else Opcode.SHR, x, y)
        if name == "lshift" and shifted.may_wrap:
            must_fit(ir.apply(Opcode.SHR, shifted, y).differs(x))
        return shifted
    if name in _CHECKED:
        must_fit(ir.derive(Opcode.OVERFLOWS, BIT, x, y, detail=_CHECKED[name]))
    elif name in ("neg", "abs"):
        must_fit(x.equals(SMALLEST))
    return _rule(name, INT64)(ir, *values)


def _integer_power(code: Code, base: Instr, times: Instr, is_python: bool) -> Instr:
    def multiply(x: Instr, y: Instr) -> Instr:
        return _of_integers(code, "mul", [x, y], is_python)

    ir = code.ir
    code.guard(times < 0, "an integer's exponent is negative")
    if times.known is not None and times.known <= _MAX_MULTIPLIED:
        result = ir.constant(1)
        for _ in range(times.known):
            result = multiply(result, base)
        return result
    power, square, left = map(ir.cell, (ir.constant(1), base, times))
    with ir.loop(0, 63):
        ir.break_if((bits := ir.get(left)) <= 0)
        with ir.only_if((bits & 1).differs(0)):
            ir.set(power, multiply(ir.get(power), ir.get(square)))
        ir.set(left, ir.apply(Opcode.SHR, bits, 1))
        with ir.only_if(bits > 1):
            ir.set(square, multiply(ir.get(square), ir.get(square)))
    return ir.get(power)


def _compare(code: Code, name: str, left: Scalar, right: Scalar) -> Instr:
    dtype = np.result_type(example(left), example(right))
    if dtype.kind not in "fc":
        dtype = INT64
    elif are_python([left, right]):
        for side in (left, right):
            if side.type is int:  # Python compares an integer with a float exactly.
                code.guard(
                    (side.value < -_EXACT) | (side.value > _EXACT), "an integer is too large"
                )
    x, y = cast(code, left, dtype), cast(code, right, dtype)
    if x.imag is None or y.imag is None:
        return _COMPARISONS[name](x.value, y.value)
    if name not in ("eq", "ne"):
        raise NoNativeForm("it orders complex numbers")
    return (x.value.equals(y.value) & x.imag.equals(y.imag)) ^ (name == "ne")
