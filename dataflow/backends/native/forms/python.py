"""The forms of Python's built-in functions and syntax."""

import operator
from dataclasses import replace
from typing import Any

import numpy as np

from dataflow.backends.native.ir.builder import BIT
from dataflow.backends.native.kinds import BOOL, FLOAT64, NUMBERS, SINGLETONS, NoNativeForm
from dataflow.backends.native.translation import arrays, iteration, scalars
from dataflow.backends.native.translation.calls import CallSite, NativeForm
from dataflow.backends.native.translation.casts import cast, chosen
from dataflow.backends.native.translation.memory import NativeCode
from dataflow.backends.native.translation.symbols import OpaqueRef, Scalar, TaggedUnion, is_none
from dataflow.ops.library import syntax


def truth(code: NativeCode, value: Any) -> Scalar:
    if is_none(value):
        return Scalar(bool, code.ir.constant(0, BIT))
    return Scalar(bool, cast(code, arrays.as_number(code, value), BOOL).value)


def _extreme(call: CallSite, first: Any, /, *others: Any) -> Any:
    """Python's `max` and `min` give one of their arguments, with its own type."""
    code, beats = call.code, "gt" if call.op.kind == "builtins.max" else "lt"
    options = (first, *others) if others else code.sequence(first, (tuple, list))
    if not options or not all(isinstance(option, Scalar) for option in options):
        raise NoNativeForm("an operand is not a number")
    first = options[0]
    if all(option.type is first.type for option in options):
        for option in options[1:]:
            wins = scalars.compute(code, beats, [option, first], BOOL).value
            if first.dtype.kind in "iu":  # This keeps their intervals.
                pick = first.value.at_least if beats == "gt" else first.value.at_most
                first = Scalar(first.type, pick(option.value))
            else:
                first = chosen(wins, option, first)
        return first
    tag = code.ir.constant(0)
    for index, option in enumerate(options[1:], start=1):
        wins = code.ir.constant(0, BIT)
        for place, best in enumerate(options[:index]):
            wins |= tag.equals(place) & scalars.compute(code, beats, [option, best], BOOL).value
        tag = wins.select(index, tag)
    return TaggedUnion(tag, options)


def _rounding(name: str) -> NativeForm:
    def form(call: CallSite, value: Any, /) -> Scalar:
        call.sample(value)
        return scalars.to_integer(call.code, name, arrays.as_number(call.code, value))

    return form


def _conversion(kind: type) -> NativeForm:
    def form(call: CallSite, value: Any, /) -> Scalar:
        return replace(
            cast(call.code, arrays.as_number(call.code, value), NUMBERS[kind]), type=kind
        )

    return form


def _complex(call: CallSite, real: Any, imag: Any) -> Scalar:
    code = call.code
    return Scalar(
        complex, *(cast(code, arrays.as_number(code, x), FLOAT64).value for x in (real, imag))
    )


def _is(call: CallSite, left: Any, right: Any, /) -> Scalar:
    kinds = [getattr(side, "type", None) for side in (left, right)]
    if not any(kind in SINGLETONS for kind in kinds):
        raise NoNativeForm("it compares identities")
    holds = operator.is_(*kinds) == (call.op.kernel is syntax.IS)
    return Scalar(bool, call.code.ir.constant(holds, BIT))


def _bound(call: CallSite, value: Any, missing: Any, fail: Any, /) -> Any:
    if isinstance(value, OpaqueRef) and value.type is syntax.Missing:
        raise NoNativeForm("a variable has no value yet")
    return value


def _under_cap(call: CallSite, condition: Any, count: Any, cap: Any, /) -> Scalar:
    code, sides = call.code, [arrays.as_number(call.code, x) for x in (count, cap)]
    return Scalar(
        bool, truth(code, condition).value & scalars.compute(code, "lt", sides, BOOL).value
    )


_NUMPY_TYPES = [kind for kind in NUMBERS if issubclass(kind, np.number)]

FORMS: dict[str, NativeForm] = {
    **dict.fromkeys(["builtins.max", "builtins.min"], _extreme),
    **dict.fromkeys(["python.is", "python.is_not"], _is),
    **dict.fromkeys(["python.truth", "builtins.bool"], lambda call, x, /: truth(call.code, x)),
    **dict.fromkeys(["python.display", "dataflow.identity"], lambda _, x, /: x),
    **{f"math.{name}": _rounding(name) for name in ("floor", "ceil", "trunc")},
    **{kind.__name__: _conversion(kind) for kind in _NUMPY_TYPES},
    "builtins.int": _rounding("trunc"),
    "builtins.round": _rounding("rint"),
    "builtins.float": _conversion(float),
    "builtins.complex": _complex,
    "builtins.range": lambda call, first, /, *rest: iteration.of_range(call.code, first, *rest),
    "builtins.enumerate": lambda c, items, start=None: iteration.of_enumerate(c.code, items, start),
    "builtins.zip": lambda c, a, /, *b, strict=None: iteration.of_zip(c.code, a, *b, strict=strict),
    "builtins.reversed": lambda call, items, /: iteration.of_reversed(call.code, items),
    "python.cursor": lambda call, items, /: iteration.items_of(call.code, items),
    "python.not": lambda call, x, /: Scalar(bool, ~truth(call.code, x).value),
    "python.bound": _bound,
    "dataflow.under_cap": _under_cap,
}
