"""Arrays as formulas: their elements, their views, elementwise ops, and storing them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from dataflow.backends.native.ir.builder import INT
from dataflow.backends.native.ir.instructions import Instr, MachineType, Opcode, RangeKind, walk
from dataflow.backends.native.ir.vectorizing import is_library_call
from dataflow.backends.native.kinds import INT64, DType, NoNativeForm
from dataflow.backends.native.translation import loop_nests
from dataflow.backends.native.translation.casts import cast
from dataflow.backends.native.translation.memory import UNITS, NativeCode, is_fresh
from dataflow.backends.native.translation.symbols import (
    ArraySymbol,
    Formula,
    MaskedElements,
    PerAxis,
    Scalar,
    Stored,
    held_as,
)

_SLOW = 16
"""A function of C's library takes as long as so many instructions. A division takes half that."""
_RUN = 16
_CACHE_LINE = 64
_NEAR_BYTES = 32 << 10
_MAX_FUSED = 400
"""A formula of more instructions is stored, which keeps each loop quick to compile."""


class AxisSource(NamedTuple):
    """How a view indexes one axis of its array: `start + step * index[axis]`, or just `start`."""

    start: Instr
    axis: int | None = None
    step: int = 1


def element(code: NativeCode, array: ArraySymbol, index: PerAxis) -> Scalar:
    ir, dtype = code.ir, array.dtype
    if isinstance(array, Formula):
        # No memory that it reads is written while it lives, so its elements can be remembered.
        found: Scalar | None = ir.recall(key := (array, index))
        return found or ir.remember(key, array.at(index))
    assert isinstance(array, Stored)
    type, places = _places(code, array, index)
    roots = code.accesses.note(array)
    first, *imag = (ir.load(type, array.address, at, touches=roots) for at in places)
    if dtype.kind in "biu":
        first = ir.convert(first, INT, is_signed=dtype.kind == "i")
    return Scalar(dtype.type, first.differs(0) if dtype.kind == "b" else first, *imag[:1])


def put(code: NativeCode, array: Stored, index: PerAxis, number: Scalar) -> None:
    type, places = _places(code, array, index)
    roots = code.accesses.note(array, is_written=True)
    for at, part in zip(places, number.parts, strict=True):
        code.ir.store(array.address, at, code.ir.convert(part, type), touches=roots)


def _places(code: NativeCode, array: Stored, index: PerAxis) -> tuple[MachineType, list[Instr]]:
    dtype, offset = array.dtype, code.ir.constant(0)
    for axis in array.order:
        offset += index[axis] * array.strides[axis]
    type = held_as(dtype) if dtype.kind in "fc" else UNITS[dtype.itemsize]
    return type, [offset * 2, offset * 2 + 1] if dtype.kind == "c" else [offset]


def cost_of(code: NativeCode, array: ArraySymbol) -> Instr:
    """An element that is alone in its cache line takes several times as long to reach."""
    if isinstance(array, Formula):
        return array.cost
    closest = min(filter(None, array.steps), default=0) * array.dtype.itemsize
    is_far = closest >= _CACHE_LINE and array.most_elements * _CACHE_LINE > _NEAR_BYTES
    return code.ir.constant(_SLOW if is_far else 1)


def reads_of(array: ArraySymbol, *, is_aligned: bool = True) -> tuple[tuple[Stored, bool], ...]:
    if isinstance(array, Formula):
        return tuple((read, aligned and is_aligned) for read, aligned in array.reads)
    assert isinstance(array, Stored)
    return ((array, is_aligned),)


def dense_steps(shape: PerAxis, order: Sequence[int]) -> tuple[int, ...]:
    ranks = {axis: len(order) - place for place, axis in enumerate(order)}
    return tuple(ranks[axis] * (length.high > 1) for axis, length in enumerate(shape))


def generated(
    code: NativeCode,
    dtype: DType,
    shape: PerAxis,
    at: Callable[[PerAxis], Scalar],
    order: Sequence[int] | None = None,
    cost: Instr | None = None,
    **more: Any,
) -> Formula:
    """An array from a function of the index, in C order unless another is given."""
    steps = dense_steps(shape, range(len(shape)) if order is None else order)
    return Formula(dtype, shape, at, steps, code.ir.constant(1) if cost is None else cost, **more)


def as_array(code: NativeCode, value: Any) -> ArraySymbol:
    """An operand that must be an array, though not in memory."""
    if isinstance(value, MaskedElements):
        return _compressed(code, value)
    if not isinstance(value, ArraySymbol):
        raise NoNativeForm("an operand is not a plain array of numbers")
    return value


def as_number(code: NativeCode, value: Any) -> Scalar:
    if isinstance(value, ArraySymbol) and not value.shape:
        return element(code, value, ())
    if not isinstance(value, Scalar):
        raise NoNativeForm("an operand is not a number")
    return value


def lifted(code: NativeCode, value: Any) -> ArraySymbol:
    """An array, or a number as an array with no axes."""
    if isinstance(value, Scalar):
        return generated(code, value.dtype, (), lambda _: value)
    return as_array(code, value)


# Views.


def rearranged(
    code: NativeCode, array: ArraySymbol, shape: PerAxis, sources: Sequence[AxisSource]
) -> ArraySymbol:
    """A view, with a source for each axis of the array. It is broadcast along unused axes."""
    ir = code.ir
    array = checked(code, array)
    if isinstance(array, Stored):
        strides, offset = [ir.constant(0)] * len(shape), ir.constant(0)
        for source, stride in zip(sources, array.strides, strict=True):
            offset += source.start * stride
            if source.axis is not None:
                strides[source.axis] += stride * source.step
        address = ir.offset(array.address, offset * array.dtype.itemsize)
        return replace(array, shape=shape, address=address, strides=tuple(strides))
    assert isinstance(array, Formula)
    formula, steps = array, [0] * len(shape)
    for source, step in zip(sources, array.steps, strict=True):
        if source.axis is not None:
            steps[source.axis] += step * (shape[source.axis].high > 1)

    def at(index: PerAxis) -> Scalar:
        inner = (x.start if x.axis is None else x.start + index[x.axis] * x.step for x in sources)
        return element(code, formula, tuple(inner))

    reads = reads_of(array, is_aligned=False)
    return Formula(array.dtype, shape, at, tuple(steps), array.cost, reads)


def with_axes(code: NativeCode, array: ArraySymbol, axes: Sequence[int | None]) -> ArraySymbol:
    """A view with the array's axes in this order. `None` adds one, and those left out are at 0."""
    zero, one = code.ir.constant(0), code.ir.constant(1)
    if [*axes] == [*range(array.ndim)]:
        return array
    shape = tuple(one if axis is None else array.shape[axis] for axis in axes)
    places = [axes.index(axis) if axis in axes else None for axis in range(array.ndim)]
    return rearranged(code, array, shape, [AxisSource(zero, place) for place in places])


def match(code: NativeCode, first: Instr, second: Instr) -> None:
    code.guard((first - second).differs(0), "its shapes do not match")


def broadcast(code: NativeCode, array: ArraySymbol, shape: PerAxis) -> ArraySymbol:
    """A length that varies must equal the other, even when it happens to be 1."""
    if (added := len(shape) - array.ndim) < 0:
        raise NoNativeForm("its shapes do not match")
    axes = [None if n.known == 1 else added + axis for axis, n in enumerate(array.shape)]
    for axis, length in zip(axes, array.shape, strict=True):
        if axis is not None:
            match(code, length, shape[axis])
    is_repeated = any(length.known != 1 for a, length in enumerate(shape) if a not in axes)
    if not (added or is_repeated):
        return array
    if is_repeated and cost_of(code, array).high > 2:
        array = stored(code, array)  # Or each element would be computed many times over.
    return rearranged(code, array, shape, [AxisSource(code.ir.constant(0), a) for a in axes])


def common_shape(code: NativeCode, shapes: Sequence[PerAxis]) -> PerAxis:
    shape = [code.ir.constant(1)] * max(map(len, shapes), default=0)
    for other in shapes:
        for axis in range(-len(other), 0):
            if shape[axis].known == 1 or other[axis].known not in (None, 1):
                shape[axis] = other[axis]
    return tuple(shape)


def is_same_view(first: Stored, second: Stored) -> bool:
    """Whether two arrays of one shape have each element in the same place."""
    axes = zip(first.strides, second.strides, first.shape, strict=False)
    return (first.address, first.dtype, first.ndim) == (
        second.address,
        second.dtype,
        second.ndim,
    ) and all((a - b).known == 0 or length.known == 1 for a, b, length in axes)


# Elementwise ops.


def mapped(
    code: NativeCode, operands: Sequence[Any], dtype: DType, combine: Callable[..., Scalar]
) -> Formula:
    """`combine` of the elements of broadcast operands. It gets numbers as they are."""
    given = [x if isinstance(x, Scalar) else as_array(code, x) for x in operands]
    given = [
        stored(code, x) if isinstance(x, Formula) and x.cost.low > _MAX_FUSED else x for x in given
    ]
    shape = common_shape(code, [x.shape for x in given if isinstance(x, ArraySymbol)])
    inputs = [x if isinstance(x, Scalar) else broadcast(code, x, shape) for x in given]
    arrays = [x for x in inputs if isinstance(x, ArraySymbol)]
    formulas = [x for x in arrays if isinstance(x, Formula)]
    cost, may_fail = _try_out(code, inputs, combine)

    def at(index: PerAxis) -> Scalar:
        return combine(*(x if isinstance(x, Scalar) else element(code, x, index) for x in inputs))

    return generated(
        code,
        dtype,
        shape,
        at,
        common_order(arrays, len(shape)),
        cost=sum((cost_of(code, x) for x in dict.fromkeys(arrays)), code.ir.constant(cost)),
        reads=tuple(dict.fromkeys(read for x in arrays for read in reads_of(x))),
        may_fail=may_fail or any(x.may_fail for x in formulas),
        cuts=frozenset().union(*(x.cuts for x in formulas)),
    )


def mapped_in_place_of_mask(
    code: NativeCode, operands: Sequence[Any], dtype: DType, combine: Callable[..., Scalar]
) -> Formula | MaskedElements:
    """The same, but elements that were all picked by one mask stay in their places."""
    masks = {getattr(x, "mask", None) for x in operands if not isinstance(x, Scalar)}
    if len(masks) != 1 or (mask := masks.pop()) is None:
        return mapped(code, operands, dtype, combine)
    dense = mapped(code, [getattr(x, "dense", x) for x in operands], dtype, combine)
    # A guard must not fail for an element that was not picked.
    return mapped(code, operands, dtype, combine) if dense.may_fail else MaskedElements(mask, dense)


def converted(code: NativeCode, array: ArraySymbol, dtype: DType) -> ArraySymbol:
    if array.dtype == dtype:
        return array
    return mapped(code, [array], dtype, lambda x: cast(code, x, dtype, wraps=True))


def _try_out(
    code: NativeCode, inputs: Sequence[Any], combine: Callable[..., Scalar]
) -> tuple[int, bool]:
    """What one element costs and whether it has guards, from code that is thrown away."""
    ir, scratch = code.ir, list[Instr]()

    def anything(array: ArraySymbol) -> Scalar:
        return element(code, Stored(array.dtype, (), ir.block, (), frozenset()), ())

    with ir.inside(scratch), ir.deferring() as deferral:
        numbers = [x if isinstance(x, Scalar) else anything(x) for x in inputs]
        before = len(scratch)
        combine(*numbers)
    return sum(map(_instruction_cost, walk(scratch[before:]))), deferral.outcome is not None


def _instruction_cost(instr: Instr) -> int:
    if is_library_call(instr):
        return _SLOW
    is_division = instr.opcode in (Opcode.DIV, Opcode.REM) or instr.detail == "sqrt"
    return _SLOW // 2 if is_division else 1


def common_order(arrays: Sequence[ArraySymbol], ndim: int) -> tuple[int, ...]:
    """The order that NumPy gives a result, from those of the operands."""
    plain = tuple(range(ndim))
    if all(array.order == plain for array in arrays):
        return plain
    probes = [
        as_strided(np.empty(1, np.uint8), [1 + bool(step) for step in x.steps], x.steps)
        for x in arrays
    ]
    strides = np.nditer([*probes, None]).operands[-1].strides  # It reads no element.
    return tuple(sorted(plain, key=lambda axis: -strides[axis]))


# Storing.


def fill(code: NativeCode, target: Stored, source: ArraySymbol) -> None:
    """The two have one shape and type, and the target's other elements do not matter to it."""
    cuts = source.cuts if isinstance(source, Formula) else ()

    def visit(index: PerAxis) -> None:
        put(code, target, index, element(code, source, index))

    if not target.shape:
        return visit(())
    loop_nests.in_parts(
        code,
        target.shape,
        target.order,
        cost_of(code, source) + cost_of(code, target) + 1,
        lambda window, _: loop_nests.sweep(
            code, target.shape, target.order, visit, window, cuts=cuts
        ),
        may_stop=is_fresh(target),
    )
    return None


def copied(code: NativeCode, array: ArraySymbol, order: Sequence[int] | None = None) -> Stored:
    result = code.allocate(array.dtype, array.shape, array.order if order is None else order)
    fill(code, result, array)
    return result


def stored(code: NativeCode, value: Any) -> Stored:
    array = as_array(code, value)
    return array if isinstance(array, Stored) else copied(code, array)


def checked(code: NativeCode, array: ArraySymbol) -> ArraySymbol:
    """An array with no guard left in it, so that it does not matter which elements are used."""
    return stored(code, array) if isinstance(array, Formula) and array.may_fail else array


def settled(code: NativeCode, value: Any) -> Any:
    """Any value, with the arrays in it in memory."""
    if type(value) in (tuple, list):
        return type(value)(settled(code, item) for item in value)
    return stored(code, value) if isinstance(value, Formula | MaskedElements) else value


def positions_of(code: NativeCode, mask: ArraySymbol) -> Stored:
    """Where a mask is true, counted in C order. Until it changes, that is worked out once."""
    ir, axes, flags = code.ir, range(mask.ndim), stored(code, mask)
    found: Stored | None = ir.recall(key := (flags, code.version(flags)))
    if found:
        return found
    zero, size = ir.constant(0), ir.product(mask.shape)
    if mask.ndim != 1:
        flags = replace(copied(code, flags, axes), shape=(size,), strides=(ir.constant(1),))
    result, count = code.allocate(INT64, (size + 1,)), ir.cell(zero)

    def flag(at: Instr) -> Instr:
        return ir.convert(element(code, flags, (at,)).value, INT)

    def one_by_one(start: Instr, stop: Instr) -> None:
        """Each position is stored, and kept only if the mask is true, which needs no branch."""
        with ir.count(start, stop) as at:
            put(code, result, (place := ir.get(count),), Scalar(np.int64, at))
            ir.set(count, place + flag(at))

    loop_nests.charge(code, size * 6)
    with ir.count(zero, size / _RUN) as block:  # Masks tend to be all true or all false for long.
        start, picked = block * _RUN, ir.cell(zero)
        with ir.count(zero, ir.constant(_RUN)) as at:
            ir.set(picked, ir.get(picked) + flag(start + at))
        with ir.side(branch := ir.branch(ir.get(picked).equals(_RUN)), True):
            ir.set(count, (place := ir.get(count)) + _RUN)
            with ir.count(zero, ir.constant(_RUN), RangeKind.INDEPENDENT) as at:
                put(code, result, (place + at,), Scalar(np.int64, start + at))
        with ir.side(branch, False), ir.only_if(ir.get(picked) > 0):
            one_by_one(start, start + _RUN)
    one_by_one(size / _RUN * _RUN, size)
    length = ir.get(count)
    length.low, length.high = 0, size.high
    ir.remember(key, positions := replace(result, shape=(length,)))
    return positions


def unraveled(code: NativeCode, positions: Stored, at: Instr, shape: PerAxis) -> PerAxis:
    """The index that one of a mask's positions stands for."""
    position, index = element(code, positions, (at,)).value, []
    code.ir.assume(position, 0, code.ir.product(shape).high)
    for length in shape[:0:-1]:
        index.append(code.ir.apply(Opcode.REM, position, length))
        position /= length
    return position, *reversed(index)


def _compressed(code: NativeCode, picked: MaskedElements) -> Formula:
    positions, dense = positions_of(code, picked.mask), picked.dense

    def at(index: PerAxis) -> Scalar:
        return element(code, dense, unraveled(code, positions, index[0], dense.shape))

    cost, reads = cost_of(code, dense) + 4 * dense.ndim, reads_of(dense, is_aligned=False)
    return generated(code, dense.dtype, positions.shape, at, cost=cost, reads=reads)
