"""The kernel table: the stable name and the traits of everything that a trace can call."""

import functools
import inspect
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from dataflow.ops.base import Kernel, ResultKind
from dataflow.ops.library import intrinsics
from dataflow.ops.library import numpy_names as names

BINARY_SYMBOLS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "truediv": "/",
    "floordiv": "//",
    "mod": "%",
    "pow": "**",
    "matmul": "@",
    "and": "&",
    "or": "|",
    "xor": "^",
    "lshift": "<<",
    "rshift": ">>",
}
COMPARISON_SYMBOLS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
UNARY_SYMBOLS = {"neg": "-", "pos": "+", "invert": "~"}

OPERATOR_OF_UFUNC = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "truediv",
    "floor_divide": "floordiv",
    "remainder": "mod",
    "power": "pow",
    "matmul": "matmul",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "left_shift": "lshift",
    "right_shift": "rshift",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "equal": "eq",
    "not_equal": "ne",
}

UNKNOWN: dict[str, Any] = {
    "pure": False,
    "ordered": True,
    "unknown": True,
    "result": ResultKind.VIEW_OF_ANY,
}


def _operator(name: str, **traits: Any) -> tuple[str, Kernel]:
    function = getattr(operator, f"__{name}__")
    return name, Kernel(f"operator.{name}", function, quick=True, **traits)


OPERATORS = dict(
    [
        *(
            _operator(name, operator=f"{{0}} {symbol} {{1}}")
            for name, symbol in (BINARY_SYMBOLS | COMPARISON_SYMBOLS).items()
        ),
        *(_operator(name, operator=f"{symbol}{{0}}") for name, symbol in UNARY_SYMBOLS.items()),
        *(_operator(f"i{name}", writes_first=True) for name in BINARY_SYMBOLS),
        _operator("abs"),
        _operator("getitem", operator="{0}[{1}]", result=ResultKind.VIEW_OF_FIRST),
        _operator("setitem", writes_first=True),
        ("divmod", Kernel("builtins.divmod", divmod)),
        ("round", Kernel("builtins.round", round)),
        ("modular_pow", Kernel("builtins.pow", pow)),
    ]
)


def comparison_symbol(kernel: Kernel) -> str | None:
    """`<` for `a < b` and for `np.less(a, b)`, and `None` for what is no comparison."""
    if kernel is intrinsics.UNDER_CAP:
        return "<"  # Between its last two arguments.
    module, _, name = kernel.name.rpartition(".")
    if module == "note":
        return COMPARISON_SYMBOLS.get(name, "<")
    if module == "numpy":
        name = OPERATOR_OF_UFUNC.get(name, "")
    return None if kernel.custom else COMPARISON_SYMBOLS.get(name)


def positional_names(function: Any) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return ()
    return tuple(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)


@functools.lru_cache(maxsize=4096)
def function_kernel(function: Callable[..., Any]) -> Kernel:
    """The kernel for a function that dispatched to a tracer."""
    name = f"{function.__module__}.{function.__name__}"
    short = name.removeprefix("numpy.")
    traits: dict[str, Any] = UNKNOWN
    if short in names.FRESH_FUNCTIONS:
        traits = {}
    elif short in names.VIEW_FUNCTIONS:
        traits = {"result": ResultKind.VIEW_OF_ANY}
    elif short in names.WRITING_FUNCTIONS:
        traits = {"writes_first": True}
    elif short in names.IMPURE_FUNCTIONS:
        traits = {"pure": False, "ordered": True}
    return Kernel(name, function, parameters=positional_names(function), **traits)


@functools.lru_cache(maxsize=4096)
def ufunc_kernel(ufunc: np.ufunc, method: str) -> Kernel:
    """The kernel for a ufunc or one of its methods. NumPy has moved any `out` to the keywords."""
    suffix = "" if method == "__call__" else f".{method}"
    function = getattr(ufunc, method) if suffix else ufunc
    for module in ("numpy", "numpy.strings", "scipy.special"):
        if getattr(sys.modules.get(module), ufunc.__name__, None) is ufunc:
            name = f"{module}.{ufunc.__name__}{suffix}"
            return Kernel(name, function, writes_first=method == "at")
    return Kernel(f"ufunc.{ufunc.__name__}{suffix}", function, **UNKNOWN)


@functools.lru_cache(maxsize=4096)
def method_kernel(name: str, *, maybe_random: bool) -> Kernel:
    """The kernel for a method of the first argument, which may or may not be a generator."""

    def call(receiver: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(receiver, name)(*args, **kwargs)

    home: type = np.ndarray
    traits: dict[str, Any]
    if maybe_random and name in names.RANDOM_METHODS:
        home, traits = np.random.Generator, {"pure": False, "writes_first": True}
    elif name in names.FRESH_METHODS:
        traits = {}
    elif name in names.VIEW_METHODS:
        traits = {"result": ResultKind.VIEW_OF_FIRST}
    elif name in names.WRITING_METHODS:
        traits = {"writes_first": True}
    else:
        return Kernel(f"method.{name}", call, method=name, **UNKNOWN)
    parameters = positional_names(getattr(home, name, None))
    return Kernel(f"method.{name}", call, parameters=parameters, method=name, **traits)


@functools.lru_cache(maxsize=4096)
def attribute_kernel(name: str) -> Kernel:
    result = ResultKind.FRESH if name in names.DESCRIBING_ATTRIBUTES else ResultKind.VIEW_OF_FIRST
    getter = operator.attrgetter(name)
    return Kernel(f"attribute.{name}", getter, result=result, attribute=name, quick=True)
