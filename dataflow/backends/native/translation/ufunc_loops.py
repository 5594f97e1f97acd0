"""Calls NumPy's own inner loops from native code. That is the way to BLAS and LAPACK.

Such a loop needs no GIL, and is the one that the default path would run.
"""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from dataflow.backends.native.ir.builder import ADDRESS, NOTHING
from dataflow.backends.native.ir.instructions import Instr, Opcode
from dataflow.backends.native.kinds import NoNativeForm
from dataflow.backends.native.translation import arrays, loop_nests
from dataflow.backends.native.translation.memory import NativeCode
from dataflow.backends.native.translation.symbols import PerAxis, Stored

_THREADED = 1 << 18
"""From so many instructions on, BLAS may use threads of its own."""


class _UfuncFields(ctypes.Structure):
    """The start of `PyUFuncObject`, which is part of NumPy's stable C interface."""

    _fields_ = (
        ("header", ctypes.c_char * object.__basicsize__),
        ("counts", ctypes.c_int * 4),
        ("functions", ctypes.POINTER(ctypes.c_void_p)),
        ("data", ctypes.POINTER(ctypes.c_void_p)),
    )


@functools.cache
def _inner_loop(ufunc: Any, types: str) -> tuple[int, int]:
    """The address of the function for a signature such as `dd->d`, and of its data."""
    fields = _UfuncFields.from_address(id(ufunc))
    if types not in ufunc.types or not fields.functions[index := ufunc.types.index(types)]:
        raise NoNativeForm("it has no native form for these types")
    return fields.functions[index], (fields.data and fields.data[index]) or 0


def run(
    code: NativeCode,
    ufunc: np.ufunc,
    inputs: Sequence[Stored],
    result: Stored,
    cost: Instr,
    cores: Sequence[int] | None = None,
    lengths: Sequence[Instr] = (),
) -> None:
    """Fill `result`, at a `cost` in instructions for each set of core axes.

    `cores` says how many of each operand's last axes the loop takes as a whole, and `lengths` are
    those of the distinct core axes, in the order of the ufunc's signature.
    """
    ir, cores = code.ir, cores or [0] * (len(inputs) + 1)
    types = f"{''.join(x.dtype.char for x in inputs)}->{result.dtype.char}"
    addresses = _inner_loop(ufunc, types)
    function, data = (code.counter(lambda _, x=x: x, ADDRESS) for x in addresses)  # type: ignore[misc]
    outer = result.shape[: result.ndim - cores[-1]]
    operands = [
        arrays.stored(code, arrays.broadcast(code, x, (*outer, *x.shape[x.ndim - core :])))
        for x, core in zip([*inputs, result], cores, strict=True)
    ]
    order = [axis for axis in result.order if axis < len(outer) and outer[axis].known != 1]
    code.accesses.note(result, is_written=True)
    roots = frozenset().union(*map(code.accesses.note, operands))

    def steps(array: Stored, axes: Sequence[int]) -> list[Instr]:
        """NumPy gives an axis of one element no step, and its loops rely on that."""
        size = array.dtype.itemsize
        return [(array.shape[a] > 1).select(array.strides[a] * size, 0) for a in axes]

    def listed(values: Sequence[Instr]) -> Instr:
        memory = ir.emit(Opcode.STACK, ADDRESS, detail=len(values))
        for place, value in enumerate(values):
            ir.store(memory, place, value)
        return memory

    def call(index: PerAxis, count: Instr) -> None:
        starts, strides = [], []
        for x in operands:
            offset = sum((at * n for at, n in zip(index, x.strides, strict=False)), ir.constant(0))
            starts.append(ir.offset(x.address, offset * x.dtype.itemsize))
            strides += steps(x, order[-1:]) or [ir.constant(0)]
        strides += (step for x in operands for step in steps(x, range(len(outer), x.ndim)))
        arguments = listed(starts), listed([count, *lengths]), listed(strides), data
        ir.emit(Opcode.CALL, NOTHING, function, *arguments, touches=roots)

    def write(window: loop_nests.IndexWindow | None, _: Instr | None) -> None:
        last = order[-1] if order else None
        start, stop = ir.constant(0), ir.constant(1) if last is None else outer[last]
        if window and window.axis == last:
            start, stop = window.start, window.stop

        def visit(index: PerAxis) -> None:
            call(tuple(start if a == last else at for a, at in enumerate(index)), stop - start)

        loop_nests.sweep(code, outer, order[:-1], visit, window, ordered=order)

    if cost.high < _THREADED:
        loop_nests.in_parts(code, outer, order, cost, write)
    else:
        code.calls_blas = True
        loop_nests.charge(code, ir.product([*outer, cost]))
        write(None, None)


def leave_to_numpy(code: NativeCode, cost: Instr) -> None:
    """Outside a loop, a large call gains nothing, and would keep helpers from the ops beside it."""
    if cost.high >= _THREADED and not code.is_loop:
        raise NoNativeForm("the default path makes the same call")
