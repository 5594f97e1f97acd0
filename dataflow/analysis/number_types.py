"""Infers what type each value of a loop has, from the types of its variables at one iteration.

A variable keeps its type only if its update gives that type again, so what is inferred holds in all
later iterations too.
"""

import enum
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from dataflow.graph.nodes import Node
from dataflow.ops.base import Call, Constant, Slot, Verbatim
from dataflow.ops.control import Merge, Primitive
from dataflow.ops.definitions import Category, Raising
from dataflow.ops.library import intrinsics, syntax
from dataflow.ops.library.table import COMPARISON_SYMBOLS
from dataflow.values import tensors

_MAX_COUNT, _MAX_STEP = 2**52, 1024


class NumberType(enum.Enum):
    """A value's type, as far as that decides whether ops raise on it."""

    COUNT = enum.auto()
    """A Python integer that only takes small steps, and so always fits a float."""
    INT = enum.auto()
    FLOAT = enum.auto()
    NUMPY_FLOAT = enum.auto()
    """This and the next are NumPy's scalars and arrays."""
    NUMPY_INT64 = enum.auto()
    FIXED = enum.auto()
    """Any number or array of numbers, but for Python's integers, which have no fixed size."""
    TENSOR = enum.auto()
    """It is none of `NUMBERS`, as its library raises on other values than NumPy does."""
    LIST = enum.auto()
    DEQUE = enum.auto()
    SET = enum.auto()
    OTHER = enum.auto()


INTEGERS = frozenset([NumberType.COUNT, NumberType.INT])
FLOATS = frozenset([NumberType.FLOAT, NumberType.NUMPY_FLOAT])
PYTHON_NUMBERS = INTEGERS | {NumberType.FLOAT}
FIXED_SIZE = FLOATS | {NumberType.NUMPY_INT64, NumberType.FIXED}
NUMBERS = INTEGERS | FIXED_SIZE
CONTAINERS = {NumberType.LIST: list, NumberType.DEQUE: deque, NumberType.SET: set}

_OF_PYTHON: dict[type, NumberType] = {kind: name for name, kind in CONTAINERS.items()}
_OF_PYTHON |= {bool: NumberType.COUNT, float: NumberType.FLOAT}
_TESTS = syntax.TRUTH, syntax.NOT, syntax.IS, syntax.IS_NOT, intrinsics.TRUTH


def number_type_of(value: Any) -> NumberType:
    if type(value) is int:
        return NumberType.COUNT if abs(value) < _MAX_COUNT else NumberType.INT
    if library := tensors.library_of(value):
        return NumberType.OTHER if library.traps() else NumberType.TENSOR
    is_numpy = type(value) is np.ndarray or isinstance(value, np.generic)
    if not (is_numpy and value.dtype.kind in "biufc"):
        return _OF_PYTHON.get(type(value), NumberType.OTHER)
    if value.dtype.kind == "f":
        return NumberType.NUMPY_FLOAT
    return NumberType.NUMPY_INT64 if value.dtype == np.int64 else NumberType.FIXED


class NumberTypes:
    """The types of a loop's lowered nodes, given those of its variables and its invariants."""

    def __init__(self, nodes: Sequence[Node], given: Mapping[Node, NumberType]) -> None:
        self._of = dict(given)
        has_changed = True
        while has_changed:
            has_changed = False
            for node in nodes:
                before, inferred = self._of.get(node), self._infer(node, node in given)
                if (joined := _join([before, inferred])) and joined is not before:
                    self._of[node], has_changed = joined, True

    def of(self, node: Node) -> NumberType:
        return self._find(node) or NumberType.OTHER

    def of_argument(self, node: Node, template: Any) -> NumberType:
        if type(template) is Slot:
            return self.of(node.inputs[template.index].node)
        return number_type_of(template.value if type(template) is Verbatim else template)

    def _find(self, node: Node) -> NumberType | None:
        return (
            number_type_of(node.op.value) if isinstance(node.op, Constant) else self._of.get(node)
        )

    def _infer(self, node: Node, is_variable: bool) -> NumberType | None:
        op, inputs = node.op, [value.node for value in node.inputs]
        if isinstance(op, Merge):
            return _join(self._of.get(x) if is_variable else self._find(x) for x in inputs)
        if isinstance(op, Primitive):
            return self._find(inputs[0])
        return self._result(node, op) if isinstance(op, Call) else NumberType.OTHER

    def _result(self, node: Node, call: Call) -> NumberType:
        kernel, name = call.kernel, call.kernel.operation
        operands = [self.of_argument(node, template) for template in call.args]
        if kernel in _TESTS or name == "builtins.len":
            return NumberType.COUNT
        if kernel in (intrinsics.IDENTITY, syntax.BOUND):
            return operands[0]
        if kernel is syntax.DISPLAY:
            return NumberType.LIST if operands == [NumberType.LIST] else NumberType.OTHER
        if name in ("builtins.float", "builtins.int"):
            return NumberType.FLOAT if name == "builtins.float" else NumberType.INT
        if name == "getitem":
            return operands[0] if operands[0] in FIXED_SIZE else NumberType.OTHER
        if call.kwargs or not operands:
            return NumberType.OTHER
        if kernel.module == "operator" and kernel.category is Category.ELEMENTWISE:
            return _of_operator(name, operands, any(map(_is_small, call.args)))
        keeps_numbers = kernel.raising in (Raising.SHAPES, Raising.OPTIONS, Raising.ADDITIONS) and (
            kernel.module in ("numpy", "numpy.linalg") or operands[0] in FIXED_SIZE
        )
        is_numeric = NUMBERS.issuperset(operands) and NumberType.INT not in operands
        is_data = kernel.category is not Category.DESCRIPTION and name != "item"
        return NumberType.FIXED if keeps_numbers and is_numeric and is_data else NumberType.OTHER


def _is_small(template: Any) -> bool:
    return type(template) is int and abs(template) <= _MAX_STEP


def is_tensor_arithmetic(name: str, operands: Iterable[NumberType]) -> bool:
    """Whether an operator gives a tensor, and raises for no value of those operands that are."""
    types = set(operands)
    is_product = name in ("mul", "truediv", "neg") and types <= NUMBERS | {NumberType.TENSOR}
    return NumberType.TENSOR in types and (is_product or name in ("add", "sub"))


def _of_operator(name: str, operands: list[NumberType], has_small_literal: bool) -> NumberType:
    types = set(operands)
    if is_tensor_arithmetic(name, types):
        return NumberType.TENSOR
    if name in COMPARISON_SYMBOLS and types <= NUMBERS:
        return NumberType.COUNT if types <= PYTHON_NUMBERS else NumberType.FIXED
    if types == {NumberType.LIST} and name == "add":
        return NumberType.LIST
    if not types <= NUMBERS:
        # Whatever can be added to such a number gives one again.
        is_closed = name in ("add", "sub") and not types.isdisjoint(FIXED_SIZE)
        return NumberType.FIXED if is_closed else NumberType.OTHER
    if name == "pow":  # Of Python's numbers, that may be an integer, a float or a complex.
        return NumberType.OTHER if types <= PYTHON_NUMBERS else NumberType.FIXED
    if types <= INTEGERS and name != "truediv":
        is_step = name in ("add", "sub") and has_small_literal and NumberType.INT not in types
        return NumberType.COUNT if is_step else NumberType.INT
    if types <= PYTHON_NUMBERS:
        return NumberType.FLOAT
    if NumberType.FIXED in types:
        return NumberType.FIXED
    is_float = name == "truediv" or not types.isdisjoint(FLOATS)
    return NumberType.NUMPY_FLOAT if is_float else NumberType.NUMPY_INT64


def _join(types: Iterable[NumberType | None]) -> NumberType | None:
    found = {one for one in types if one is not None}
    if len(found) <= 1:
        return next(iter(found), None)
    if found <= INTEGERS:
        return NumberType.INT
    return NumberType.FIXED if found <= FIXED_SIZE else NumberType.OTHER
