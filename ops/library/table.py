"""Makes the kernels of operators, NumPy's functions, methods and attributes from the registry."""

import functools
import inspect
import operator
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from dataflow.errors import TraceError
from dataflow.ops.base import Kernel
from dataflow.ops.definitions import Category, Cost, OpDef, Raising, ResultKind
from dataflow.ops.library import registry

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

_OPERATOR_OF_UFUNC = registry.OPERATOR_OF_UFUNC | registry.UNARY_OPERATOR_OF_UFUNC
_UFUNC_MODULES = ("numpy", "numpy.strings", "scipy.special")
_METHOD_PARAMETERS = {
    **dict.fromkeys(["conj", "conjugate"], ("self", "out")),
    **dict.fromkeys(["toarray", "todense"], ("self", "order", "out")),
}
"""For the methods that take an `out` by position, which no signature of `np.ndarray` shows."""

UNKNOWN: dict[str, Any] = {
    name: getattr(registry.UNKNOWN, name) for name in ("pure", "ordered", "unknown", "result")
}
"""The traits of a call that may do anything."""


def spell(
    name: str, function: Callable[..., Any], like: OpDef | None = None, **more: Any
) -> Kernel:
    """The kernel of one spelling, with the traits of its own entry unless it is `like` another."""
    definition = like or registry.definition_of(name) or registry.UNKNOWN
    return Kernel(name, function, **vars(definition) | more)


def _operator(name: str, text: str | None = None) -> Kernel:
    return spell(f"operator.{name}", getattr(operator, f"__{name}__"), operator=text)


def _in_place(name: str) -> Kernel:
    plain, function = registry.DEFINITIONS[f"operator.{name}"], getattr(operator, f"__i{name}__")
    return spell(f"operator.i{name}", function, plain, writes_first=True, ufunc="")


OPERATORS = {
    **{
        k: _operator(k, f"{{0}} {x} {{1}}")
        for k, x in (BINARY_SYMBOLS | COMPARISON_SYMBOLS).items()
    },
    **{name: _operator(name, f"{symbol}{{0}}") for name, symbol in UNARY_SYMBOLS.items()},
    **{f"i{name}": _in_place(name) for name in BINARY_SYMBOLS},
    "abs": _operator("abs"),
    "getitem": _operator("getitem", "{0}[{1}]"),
    "setitem": _operator("setitem"),
    "divmod": spell("builtins.divmod", divmod),
    "round": spell("builtins.round", round),
    "modular_pow": spell("builtins.pow", pow),
}


def operation_spelled(name: str) -> str:
    """The operator that a ufunc's name stands for, as `sub` for `subtract`, or else that name."""
    return _OPERATOR_OF_UFUNC.get(name, name)


def comparison_symbol(kernel: Kernel) -> str | None:
    """`<` for `a < b` and for `np.less(a, b)`, and `None` for what is no comparison."""
    # A cap is compared in the last two arguments, and a count is below its limit.
    if kernel.operation in ("dataflow.under_cap", "note.count"):
        return "<"
    return COMPARISON_SYMBOLS.get(kernel.operation.removeprefix("note."))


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
    definition = registry.DEFINITIONS.get(name) if name.startswith("numpy.") else None
    return spell(
        name, function, definition or registry.UNKNOWN, parameters=positional_names(function)
    )


@functools.lru_cache(maxsize=4096)
def ufunc_kernel(ufunc: np.ufunc, method: str) -> Kernel:
    """The kernel for a ufunc or one of its methods. NumPy has moved any `out` to the keywords."""
    name, suffix = ufunc.__name__, "" if method == "__call__" else f".{method}"
    function = getattr(ufunc, method) if suffix else ufunc
    homes = (x for x in _UFUNC_MODULES if getattr(sys.modules.get(x), name, None) is ufunc)
    if (module := next(homes, None)) is None:
        return spell(f"ufunc.{name}{suffix}", function)
    spelling = f"{module}.{name}{suffix}"
    operation = operation_spelled(spelling.removeprefix("numpy."))
    is_elementwise = not suffix and ufunc.signature is None
    is_total = is_elementwise and module == "numpy" and operation != "pow"  # 2 ** -1, in integers.
    return Kernel(
        spelling,
        function,
        operation=operation,
        category=Category.ELEMENTWISE if is_elementwise else Category.OTHER,
        writes_first=method == "at",
        ufunc=name if is_elementwise and module == "numpy" else "",
        cost=OPERATORS[operation].cost
        if operation in _OPERATOR_OF_UFUNC.values()
        else Cost.COMPUTATION,
        raising=Raising.SHAPES if is_total else Raising.UNKNOWN,
        loadable=True,
    )


@functools.lru_cache(maxsize=4096)
def method_kernel(name: str, *, maybe_random: bool) -> Kernel:
    """The kernel for a method of the first argument, which may or may not be a generator."""

    def call(receiver: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(receiver, name)(*args, **kwargs)

    entries = registry.DEFINITIONS
    if drawn := maybe_random and entries.get(f"generator.{name}"):
        definition, home = drawn, getattr(np.random.Generator, name, None)
    elif f"method.{name}" in entries:
        definition, home = of_receiver(entries[f"method.{name}"]), getattr(np.ndarray, name, None)
    else:
        # If the receiver proves to be a container, this is how it may raise and what it costs.
        definition, home = replace(entries.get(f"container.{name}", OpDef()), **UNKNOWN), None
        definition = replace(definition, writes_first=False)
    parameters = _METHOD_PARAMETERS.get(name) or positional_names(home)
    if name == "resize":
        return spell(f"method.{name}", _resize, definition)
    return spell(f"method.{name}", call, definition, parameters=parameters, method=name)


def _resize(receiver: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return receiver.resize(*args, **kwargs)
    except ValueError as error:
        if "referenced" not in str(error):
            raise
    raise TraceError(
        "NumPy resizes an array in place only if nothing else refers to it, and a run does. Make "
        "a new array, or pass refcheck=False if this one has no views."
    )


@functools.lru_cache(maxsize=4096)
def attribute_kernel(name: str) -> Kernel:
    view = OpDef(result=ResultKind.VIEW_OF_FIRST, spares_sparse=True, loadable=True)
    definition = of_receiver(registry.DEFINITIONS.get(f"attribute.{name}", view))
    traits = {"attribute": name, "quick": True, "cost": Cost.NOTHING}
    return spell(f"attribute.{name}", operator.attrgetter(name), definition, **traits)


def of_receiver(definition: OpDef) -> OpDef:
    is_view = definition.result is ResultKind.VIEW_OF_ANY
    return replace(definition, result=ResultKind.VIEW_OF_FIRST) if is_view else definition
