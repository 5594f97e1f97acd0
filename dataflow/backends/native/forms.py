"""The calls that have a native form, by operation. Any other raises `NoNativeForm`."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from dataflow.backends.native import arrays, indexing, iteration, scalars
from dataflow.backends.native.calls import CallWriter
from dataflow.backends.native.code import Code
from dataflow.backends.native.values import (
    BOOL,
    FLOAT,
    NUMBERS,
    SINGLETONS,
    Array,
    Length,
    NoNativeForm,
    OpaqueRef,
    Position,
    Scalar,
    TaggedUnion,
    example,
    is_none,
    known,
)
from dataflow.graph.nodes import Node
from dataflow.ops.library import syntax

_SYNONYMS = {f"arc{x}": f"a{x}" for x in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")}
_ELEMENTWISE = {
    module + name: {"fabs": "abs", **_SYNONYMS}.get(name, name)
    for module in ("", "math.")
    for name in [*scalars.NAMES, *_SYNONYMS, "fabs"]
}
_REDUCTIONS = {
    "sum": "add",
    "prod": "mul",
    "max": "maximum",
    "min": "minimum",
    "mean": "mean",
    "any": "logical_or",
    "all": "logical_and",
    "argmax": "argmax",
    "argmin": "argmin",
}
_FUSING = _ELEMENTWISE.keys() | _REDUCTIONS.keys() | {"linalg.norm"}


def takes_formulas(node: Node) -> bool:
    """Whether the node can evaluate an operand element by element."""
    return node.operation in _FUSING and not getattr(node.op, "written", ())


def truth(code: Code, value: Any) -> Scalar:
    if is_none(value):
        return Scalar(bool, "False")
    return Scalar(bool, code.let(scalars.cast(code, _number(code, value), BOOL)))


def _array(value: Any) -> Array:
    if not isinstance(value, Array):
        raise NoNativeForm("an operand is not a plain array of real numbers")
    return value


def _number(code: Code, value: Any) -> Scalar:
    if isinstance(value, Array) and not value.shape:
        return arrays.element(code, value, [])
    if not isinstance(value, Scalar):
        raise NoNativeForm("an operand is not a real number")
    return value


def _length(length: Length) -> Scalar:
    return Scalar(int, f"int64({length})", length if isinstance(length, int) else None)


def _elementwise(call: CallWriter, /, *operands: Any) -> Any:
    kernel, code = call.op.kernel, call.code
    name = _ELEMENTWISE[kernel.operation]
    if not all(isinstance(x, Scalar | Array) for x in operands):
        raise NoNativeForm("an operand is neither a real number nor a plain array of them")
    if kernel.module == "math":
        numbers = [Scalar(float, scalars.cast(code, _number(code, x), FLOAT)) for x in operands]
        if len(numbers) != scalars.LIBRARY.get(name, 2 if name == "copysign" else 1):
            raise NoNativeForm("it has no native form with these arguments")
        result = bool if name.startswith("is") else float
        code.work += 8
        return Scalar(result, scalars.compute(code, name, numbers, FLOAT, is_python=True))
    writes = kernel.is_augmented and isinstance(operands[0], Array)
    if (call.op.written and not kernel.is_augmented) or (name == "where" and len(operands) != 3):
        raise NoNativeForm("it has no native form with these arguments")
    sample = call.sample(*operands)
    if name == "clip" and any(isinstance(bound, Array) for bound in operands[1:]):
        name = scalars.CLIP_BY_ARRAYS
    if writes:
        dtype = np.result_type(*map(example, operands))
        indexing.overwrite(code, operands[0], arrays.elementwise(code, name, operands, dtype))
        return operands[0]
    if type(sample) is np.ndarray or any(isinstance(x, Array) for x in operands):
        return call.like(sample, lambda dtype: arrays.elementwise(code, name, operands, dtype))
    code.work += 8 * (name in scalars.LIBRARY)
    dtype, is_python = NUMBERS[type(sample)], not isinstance(sample, np.generic)
    return Scalar(type(sample), scalars.compute(code, name, operands, dtype, is_python=is_python))


def _reduction(call: CallWriter, a: Any, axis: Any = None) -> Any:
    name, along = (
        _REDUCTIONS[call.node.operation],
        None if is_none(axis) else arrays.axis_of(_array(a), axis),
    )
    sample = call.sample(a) if along is None else call.sample(a, axis=axis)
    return call.like(sample, lambda dtype: arrays.reduce(call.code, name, _array(a), along, dtype))


def _norm(call: CallWriter, x: Any) -> Any:
    make = functools.partial(arrays.reduce, call.code, "norm", _array(x), None)
    return call.like(call.sample(x), make)


def _matmul(call: CallWriter, left: Any, right: Any, /) -> Any:
    if call.op.written:
        raise NoNativeForm("it has no native form with these arguments")
    make = functools.partial(arrays.matmul, call.code, _array(left), _array(right))
    return call.like(call.sample(left, right), make)


def _roll(call: CallWriter, a: Any, shift: Any, axis: Any = None) -> Array:
    if is_none(axis) and len(_array(a).shape) != 1:
        raise NoNativeForm("it rolls a flattened array")
    along = 0 if is_none(axis) else arrays.axis_of(_array(a), axis)
    return arrays.roll(call.code, a, known(shift), along)


def _get_item(call: CallWriter, holder: Any, key: Any, /) -> Any:
    if type(holder) is tuple and -len(holder) <= known(key) < len(holder):
        return holder[known(key)]
    return indexing.get_item(call.code, _array(holder), key)


def _set_item(call: CallWriter, holder: Any, key: Any, value: Any, /) -> Any:
    indexing.set_item(call.code, _array(holder), key, value)
    return call.code.constant(None)


def _take(call: CallWriter, a: Any, indices: Any) -> Any:
    if len(_array(a).shape) != 1 or not isinstance(indices, Scalar | Array):
        raise NoNativeForm("it takes from a flattened array")
    return indexing.get_item(call.code, a, indices)


def _unpack(call: CallWriter, values: Any, count: Any, /) -> Any:
    if type(values) is tuple and len(values) == known(count):
        return values
    if _array(values).shape[:1] != (known(count),):
        raise NoNativeForm("it unpacks another number of values")
    return tuple(indexing.get_item(call.code, values, _length(i)) for i in range(known(count)))


def _extreme(call: CallWriter, first: Any, second: Any, /, *others: Any) -> Any:
    """Python's `max` and `min` give one of their arguments, with its own type."""
    code, beats = call.code, "gt" if call.op.kind == "builtins.max" else "lt"
    options = first, second, *others
    if not all(isinstance(option, Scalar) for option in options):
        raise NoNativeForm("an operand is not a real number")
    tag = code.let("int64(0)")
    for index, option in enumerate(options[1:], start=1):
        wins = [scalars.compute(code, beats, [option, best], BOOL) for best in options[:index]]
        test = " | ".join(f"(({tag} == {i}) & {text})" for i, text in enumerate(wins))
        code.line(f"if {test}: {tag} = {index}")
    return TaggedUnion(tag, options)


def _rounding(name: str) -> Callable[..., Scalar]:
    return lambda call, value, /: scalars.to_integer(call.code, name, _number(call.code, value))


def _conversion(kind: type) -> Callable[..., Scalar]:
    def convert(call: CallWriter, value: Any, /) -> Scalar:
        text = scalars.cast(call.code, _number(call.code, value), NUMBERS[kind])
        return Scalar(kind, call.code.let(text))

    return convert


def _is(call: CallWriter, left: Any, right: Any, /) -> Scalar:
    kinds = [getattr(side, "type", None) for side in (left, right)]
    if not any(kind in SINGLETONS for kind in kinds):
        raise NoNativeForm("it compares identities")
    return Scalar(bool, str(operator.is_(*kinds) == (call.op.kernel is syntax.IS)))


def _bound(call: CallWriter, value: Any, missing: Any, fail: Any, /) -> Any:
    if isinstance(value, OpaqueRef) and value.type is syntax.Missing:
        raise NoNativeForm("a variable has no value yet")
    return value


def _under_cap(call: CallWriter, condition: Any, count: Any, cap: Any, /) -> Scalar:
    code = call.code
    is_under = scalars.compute(code, "lt", [_number(code, count), _number(code, cap)], BOOL)
    return Scalar(bool, code.let(f"{truth(code, condition).text} & {is_under}"))


def _len(call: CallWriter, value: Any, /) -> Scalar:
    if type(value) is not tuple and not _array(value).shape:
        raise NoNativeForm("its array has no axis")
    return _length(len(value) if type(value) is tuple else value.shape[0])


def _zeros(call: CallWriter, shape: Any, /) -> Array:
    lengths = tuple(map(known, shape if type(shape) is tuple else [shape]))
    if min(lengths, default=1) < 1:
        raise NoNativeForm("its array is empty")
    return arrays.filled(Array(FLOAT, lengths, lengths), "float64(0)")


def _new_array(call: CallWriter, items: Any, /) -> Array:
    if type(items) not in (tuple, list) or not items:
        raise NoNativeForm("it has no native form with these arguments")
    numbers = [_number(call.code, item) for item in items]
    dtype = np.result_type(*(number.dtype for number in numbers))
    array = call.code.allocate(dtype, (len(numbers),), (len(numbers),))
    arrays.charge(call.code, array.size)
    for index, number in enumerate(numbers):
        arrays.put(call.code, array, [Position(str(index))], scalars.cast(call.code, number, dtype))
    return array


def _zeros_like(call: CallWriter, a: Any, /) -> Array:
    return arrays.filled(_array(a), scalars.cast(call.code, Scalar(bool, "False"), a.dtype))


FORMS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys(_REDUCTIONS, _reduction),
    **dict.fromkeys(["matmul", "dot"], _matmul),
    **dict.fromkeys(["builtins.max", "builtins.min"], _extreme),
    **dict.fromkeys(["python.is", "python.is_not"], _is),
    **dict.fromkeys(["python.truth", "builtins.bool"], lambda call, x, /: truth(call.code, x)),
    **dict.fromkeys(["python.display", "dataflow.identity"], lambda _, x, /: x),
    "copy": lambda call, a, /: arrays.copy(call.code, _array(a)),
    **{f"math.{name}": _rounding(name) for name in ("floor", "ceil", "trunc")},
    **{kind.__name__: _conversion(kind) for kind in (np.float32, np.float64)},
    "builtins.int": _rounding("trunc"),
    "builtins.round": _rounding("rint"),
    "builtins.float": _conversion(float),
    "builtins.len": _len,
    "builtins.range": lambda call, first, /, *rest: iteration.of_range(call.code, first, *rest),
    "builtins.enumerate": lambda c, items, start=None: iteration.of_enumerate(c.code, items, start),
    "builtins.zip": lambda c, a, /, *b, strict=None: iteration.of_zip(c.code, a, *b, strict=strict),
    "builtins.reversed": lambda call, items, /: iteration.of_reversed(call.code, items),
    "python.cursor": lambda call, items, /: iteration.items_of(call.code, items),
    "python.not": lambda call, x, /: Scalar(bool, call.code.let(f"not {truth(call.code, x).text}")),
    "python.bound": _bound,
    "getitem": _get_item,
    "setitem": _set_item,
    "attribute.shape": lambda _, a, /: tuple(map(_length, _array(a).shape)),
    "T": lambda _, a, /: arrays.transposed(_array(a)),
    "linalg.norm": _norm,
    "roll": _roll,
    "take": _take,
    "array": _new_array,
    "zeros": _zeros,
    "zeros_like": _zeros_like,
    "dataflow.unpack": _unpack,
    "dataflow.under_cap": _under_cap,
}
