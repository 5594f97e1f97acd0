"""The forms of a random generator's methods. They draw through NumPy's own C functions."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from dataflow.backends.native.forms import shapes
from dataflow.backends.native.ir.builder import ADDRESS, DOUBLE, INT, NOTHING
from dataflow.backends.native.ir.instructions import Instr, MachineType, Opcode
from dataflow.backends.native.kinds import FLOAT64, INT64, DType, NoNativeForm
from dataflow.backends.native.translation import arrays, loop_nests
from dataflow.backends.native.translation.calls import CallSite, NativeForm
from dataflow.backends.native.translation.casts import cast, is_finite
from dataflow.backends.native.translation.code import part
from dataflow.backends.native.translation.symbols import PerAxis, Scalar, integer, is_none

_BIT_GENERATORS = [
    getattr(np.random, x) for x in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
]
"""Their whole state lies at the end of the Python object."""
_DRAW_COST = 40


@functools.cache
def _address(name: str) -> int:
    """NumPy exports these functions for compiled callers."""
    try:
        function = getattr(ctypes.CDLL(np.random._generator.__file__), f"random_{name}")
    except (AttributeError, OSError):
        raise NoNativeForm("this build of NumPy does not export its random functions") from None
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _state_of(generator: Any) -> Any:
    """The bit generator's memory as an array, so that the journal can save it."""
    bits = generator.bit_generator
    start, end = bits.ctypes.state_address, id(bits) + type(bits).__basicsize__
    if not id(bits) < start < end:
        raise ValueError("The state is not inside the object.")
    return np.frombuffer((ctypes.c_char * (end - start)).from_address(start), np.uint8)


def _drawn(
    call: CallSite,
    generator: Any,
    size: Any,
    dtype: DType,
    draw: Callable[[Callable[..., Instr]], Instr],
) -> Any:
    """`draw` makes one number. It gets a function that calls one of NumPy's, given its name."""
    code, ir = call.code, call.code.ir
    is_plain = code.exactly(generator, type) is np.random.Generator
    if (
        not is_plain
        or code.exactly(generator, lambda x: type(x.bit_generator)) not in _BIT_GENERATORS
    ):
        raise NoNativeForm("its generator is not a Generator with one of NumPy's bit generators")
    shape = None if is_none(size) else tuple(shapes.lengths_of(call, size))
    for length in shape or ():
        code.guard(length < 0, "a length is negative")
    state = arrays.stored(code, code.input(part(generator.fetch, _state_of)))
    bits = code.counter(
        part(generator.fetch, lambda x: x.bit_generator.ctypes.bit_generator.value), ADDRESS
    )
    code.locks.append(part(generator.fetch, lambda x: x.bit_generator.lock))

    def invoke(name: str, type: MachineType, *arguments: Instr) -> Instr:
        address = _address(name)
        function = code.counter(lambda _: address, ADDRESS)
        return ir.emit(Opcode.CALL, type, function, bits, *arguments, touches=state.roots)

    result = None if shape is None else code.allocate(dtype, shape)
    code.save(state)
    if result is None:
        return Scalar(float if dtype == FLOAT64 else np.int64, draw(invoke))

    def visit(index: PerAxis) -> None:
        arrays.put(code, result, index, Scalar(dtype.type, draw(invoke)))

    loop_nests.charge(code, ir.product(result.shape) * _DRAW_COST)
    loop_nests.sweep(code, result.shape, result.order, visit, ordered=result.order)
    return result


def _parameter(call: CallSite, symbol: Any, default: float, *, is_scale: bool = False) -> Instr:
    code = call.code
    if symbol is None:
        return code.ir.constant(default, DOUBLE)
    if not isinstance(symbol, Scalar):
        raise NoNativeForm("a parameter is not a number")
    value = cast(code, symbol, FLOAT64).value
    is_allowed = is_finite(code.ir, value) & (value > 0 if is_scale else value.equals(value))
    code.guard(~is_allowed, "a parameter is not finite, or a scale is not positive")
    return value


def _floats(call: CallSite, generator: Any, size: Any, name: str, *parameters: Instr) -> Any:
    return _drawn(call, generator, size, FLOAT64, lambda invoke: invoke(name, DOUBLE, *parameters))


def _standard(name: str) -> NativeForm:
    return lambda call, generator, /, size=None: _floats(call, generator, size, f"standard_{name}")


def _located(name: str) -> NativeForm:
    def form(
        call: CallSite, rng: Any, /, loc: Any = None, scale: Any = None, size: Any = None
    ) -> Any:
        parameters = _parameter(call, loc, 0), _parameter(call, scale, 1, is_scale=True)
        return _floats(call, rng, size, name, *parameters)

    return form


def _exponential(call: CallSite, rng: Any, /, scale: Any = None, size: Any = None) -> Any:
    return _floats(call, rng, size, "exponential", _parameter(call, scale, 1, is_scale=True))


def _gamma(call: CallSite, rng: Any, /, shape: Any, scale: Any = None, size: Any = None) -> Any:
    parameters = (_parameter(call, x, 1, is_scale=True) for x in (shape, scale))
    return _floats(call, rng, size, "gamma", *parameters)


def _uniform(
    call: CallSite, rng: Any, /, low: Any = None, high: Any = None, size: Any = None
) -> Any:
    start = _parameter(call, low, 0)
    width = _parameter(call, Scalar(float, _parameter(call, high, 1) - start), 1, is_scale=True)
    return _floats(call, rng, size, "uniform", start, width)


def _integers(call: CallSite, rng: Any, /, low: Any, high: Any = None, size: Any = None) -> Any:
    ir = call.code.ir
    start, stop = (ir.constant(0), integer(low)) if is_none(high) else (integer(low), integer(high))
    call.code.guard(stop <= start, "its range is empty")

    def draw(invoke: Callable[..., Instr]) -> Instr:
        drawn, one, unmasked = (
            ir.emit(Opcode.STACK, ADDRESS, detail=1),
            ir.constant(1),
            ir.constant(0),
        )
        invoke("bounded_uint64_fill", NOTHING, start, stop - start - 1, one, unmasked, drawn)
        return ir.load(INT, drawn, 0)

    return _drawn(call, rng, size, INT64, draw)


FORMS: dict[str, NativeForm] = {
    "generator.random": _standard("uniform"),
    **{f"generator.standard_{name}": _standard(name) for name in ("normal", "exponential")},
    **{f"generator.{name}": _located(name) for name in ("normal", "laplace", "logistic", "gumbel")},
    "generator.exponential": _exponential,
    "generator.gamma": _gamma,
    "generator.uniform": _uniform,
    "generator.integers": _integers,
}
