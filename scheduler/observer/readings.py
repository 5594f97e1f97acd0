"""Evaluates an expression of an observed loop, if that can have no side effect.

Only plain numbers, arrays and detached tensors are computed with, and only listed functions are
called. No property, operator or other code of the user's ever runs.
"""

import ast
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dataflow.frontend.conversion.environment import ABSENT, stored_attribute
from dataflow.frontend.conversion.expressions import OPERATORS
from dataflow.frontend.conversion.helper_tests import value_of
from dataflow.ops.base import Call, Kernel, Slot
from dataflow.ops.library import known, table, tensor_registry
from dataflow.values import tensors
from dataflow.values.arrays import is_number, is_sparse
from dataflow.values.handlers import ValueCategory

_MAX_ITEMS = 10_000
_MAX_EXPONENT = 1024

_SIZED = (list, tuple, dict, set, deque, frozenset, str, bytes, range, np.ndarray)
_ARRAY_ATTRIBUTES = frozenset(["T", "imag", "ndim", "real", "shape", "size"])
_ARRAY_METHODS = frozenset(["all", "any", "dot", "item", "max", "mean", "min", "ravel", "sum"])
_FUNCTIONS = {
    "builtins": "abs float int max min range round sum",
    "math": "dist exp fabs hypot log log10 log2 sqrt",
    "numpy": "all amax amin any count_nonzero dot max mean min ravel sum vdot",
    "numpy.linalg": "norm vector_norm",
    "scipy.linalg": "norm",
}
_CLOCKS = (time.monotonic, time.perf_counter, time.time)
_KEYWORDS = frozenset(["axis", "check_finite", "dim", "ord", "p"])
_ERRORS = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


class Unreadable(Exception):
    """An expression has no value now, or getting it might run code that we do not know."""


def read(node: ast.expr, variables: Mapping[str, Any]) -> Any:
    try:
        with np.errstate(all="ignore"):
            return _value(node, variables)
    except _ERRORS as error:
        raise Unreadable from error


def read_name(dotted: str, variables: Mapping[str, Any]) -> Any:
    """The value of `x` or `self.x`, or else `ABSENT`."""
    name, _, attribute = dotted.partition(".")
    value = variables.get(name, ABSENT)
    return stored_attribute(value, attribute) if attribute and value is not ABSENT else value


def finder(variables: Mapping[str, Any]) -> Callable[[str], Any]:
    return lambda name: variables.get(name, ABSENT)


def _value(node: ast.expr | None, variables: Mapping[str, Any]) -> Any:
    def plain(part: ast.expr | None) -> Any:
        return _checked(_value(part, variables))

    match node:
        case None:
            return None
        case ast.Constant(value):
            return value
        case ast.Name() if (value := value_of(node, finder(variables))) is not ABSENT:
            return value
        case ast.Attribute(holder, name):
            return _attribute(_value(holder, variables), name)
        case ast.Tuple(parts):
            return tuple(map(plain, parts))
        case ast.Slice(lower, upper, step):
            return slice(plain(lower), plain(upper), plain(step))
        case ast.Subscript(holder, key):
            items = _value(holder, variables)
            return (items if type(items) in (list, tuple, dict) else _checked(items))[plain(key)]
        case ast.BinOp(left, ast.MatMult(), right):
            matrix = _value(left, variables)
            # Other uses of a sparse matrix may sort it in place.
            is_compressed = is_sparse(matrix) and type(matrix).__name__[:4] in ("csr_", "csc_")
            return (matrix if is_compressed else _checked(matrix)) @ plain(right)
        case ast.BinOp(left, op, right):
            return _apply(op, plain(left), plain(right))
        case ast.Compare(left, [op], [right]):
            return _apply(op, plain(left), plain(right))
        case ast.UnaryOp(op, operand):
            return _apply(op, plain(operand))
        case ast.Call():
            return _call(node, variables)
    raise Unreadable


def _checked(value: Any) -> Any:
    """The value, if computing with it runs none of the user's code."""
    if library := tensors.library_of(value):
        return library.detached(value)
    kind = type(value)
    if kind is np.ndarray:
        is_plain = value.dtype.kind in "biufc" and value.size > 0  # Empty ones give warnings.
    elif kind in (list, tuple):
        is_plain = len(value) <= _MAX_ITEMS and all(map(_is_scalar, value))
    else:
        is_plain = _is_scalar(value)
    if not is_plain:
        raise Unreadable
    return value


def _is_scalar(value: Any) -> bool:
    is_numpys = type(value).__module__ in ("builtins", "numpy")
    return (is_number(value) and is_numpys) or value is None or type(value) in (str, slice)


def _attribute(holder: Any, name: str) -> Any:
    if name in _ARRAY_ATTRIBUTES and (type(holder) is np.ndarray or _is_scalar(holder)):
        return getattr(holder, name)
    if name in _ARRAY_ATTRIBUTES and tensors.is_tensor(holder):
        return getattr(_checked(holder), name)
    if name == "grad" and tensors.is_tensor(holder):
        return tensors.gradient_of(holder)
    if (value := stored_attribute(holder, name)) is ABSENT:
        raise Unreadable
    return value


def _apply(op: ast.AST, *operands: Any) -> Any:
    grows = isinstance(op, ast.Pow | ast.LShift) and type(operands[1]) is int
    if (grows and operands[1] > _MAX_EXPONENT) or any(type(x) in (list, str) for x in operands):
        raise Unreadable
    return table.OPERATORS[OPERATORS[type(op)]].function(*operands)


def _call(node: ast.Call, variables: Mapping[str, Any]) -> Any:
    args = [_value(arg, variables) for arg in node.args]
    keywords = {str(k.arg): _checked(_value(k.value, variables)) for k in node.keywords}
    if not _KEYWORDS.issuperset(keywords):
        raise Unreadable
    if isinstance(node.func, ast.Attribute):
        holder, name = _value(node.func.value, variables), node.func.attr
        if _is_listed_method(holder, name, len(args)):
            return getattr(_checked(holder), name)(*map(_checked, args), **keywords)
    function = _value(node.func, variables)
    if (
        function is len
        and len(args) == 1
        and (type(args[0]) in _SIZED or tensors.is_tensor(args[0]))
    ):
        return len(args[0])
    if not (_is_listed(function, len(args)) or _only_reads(known.known_kernel(function), args)):
        raise Unreadable
    return function(*map(_checked, args), **keywords)


def _is_listed_method(holder: Any, name: str, count: int) -> bool:
    if name in _ARRAY_METHODS:
        return count <= 1 and (type(holder) is np.ndarray or tensors.is_tensor(holder))
    kernels = tensor_registry.method_kernels(name, {ValueCategory.ARRAY})
    is_known = name not in ("numpy", "sort") and any(_only_reads(x, [holder]) for x in kernels)
    return is_known and count <= 1 and tensors.is_tensor(holder)


def _only_reads(kernel: Kernel | None, args: list[Any]) -> bool:
    """Whether it is an operation on tensors that neither writes nor draws."""
    if kernel is None or not (kernel.is_of_tensors and any(map(tensors.is_tensor, args))):
        return False
    return not Call(kernel, (Slot(0),) * len(args)).is_required


def _is_listed(function: Any, count: int) -> bool:
    """NumPy's functions may take `out` by position, so the number of arguments counts."""
    if type(function) is np.ufunc:
        return count == function.nin and vars(np).get(function.__name__) is function
    if any(function is clock for clock in _CLOCKS):
        return True
    return any(
        vars(sys.modules[module]).get(name) is function and (count <= 2 or module == "builtins")
        for module, names in _FUNCTIONS.items()
        if module in sys.modules
        for name in names.split()
    )
