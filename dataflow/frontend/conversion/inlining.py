"""Converts the body of a called function in place, so that its loops are frames too."""

import ast
import contextlib
import functools
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import FunctionType, MethodType
from typing import Any

from dataflow.frontend.conversion import (
    blocks,
    expressions,
    names,
    opaque,
    packages,
    rules,
    spreading,
)
from dataflow.frontend.conversion.activation import (
    RESULT,
    Activation,
    Callee,
    CellVariable,
    Conversion,
    expression,
)
from dataflow.frontend.conversion.environment import GuardedEnvironment, Same
from dataflow.frontend.conversion.sources import Definition, find_definition
from dataflow.frontend.conversion.symbolic_values import (
    NONE,
    Dynamic,
    Origin,
    Static,
    SymbolicValue,
    active_scope,
)
from dataflow.graph.nodes import While
from dataflow.ops.library.custom import custom_op_of
from dataflow.ops.source import Source
from dataflow.values.ownership import is_library_file, is_users

MAX_CALL_DEPTH = 16
MAX_OPS = 20_000
"""Past either, a helper is called as one op."""

ORIGINAL = "__dataflow_function__"
"""The attribute of a `@df.function` that holds its conversions."""

_INTROSPECTING = {"dir": 0, "eval": 1, "exec": 1, "locals": 0, "vars": 0}
"""With this many arguments, these look into their caller's frame."""
_ARITHMETIC = (
    "numpy.",
    *(f"operator.{i}{x}" for i in ("", "i") for x in ("add", "sub", "mul", "true")),
)
_Parameter = inspect.Parameter


def decorated(function: Any) -> Any:
    """The conversions of a `@df.function`. Another decorator may have copied the attribute."""
    found = vars(function).get(ORIGINAL) if type(function) is FunctionType else None
    return found if found and found.wrapper is function else None


def undecorated(function: Any) -> Any:
    return found.original if (found := decorated(function)) else function


def unbound(function: Any) -> tuple[Any, list[Any], dict[str, Any]]:
    """The function behind a method or a partial, and the arguments that they add."""
    first: list[Any] = []
    keywords: dict[str, Any] = {}
    while type(function) in (MethodType, functools.partial):
        if type(function) is MethodType:
            function, first = function.__func__, [function.__self__, *first]
        else:
            first, keywords = [*function.args, *first], function.keywords | keywords
            function = function.func
    return function, first, keywords


def is_wanted(function: Any, activation: Activation) -> bool:
    """Whether a function is the user's own, and not a library's or an op."""
    if type(function) is not FunctionType or custom_op_of(function):
        return False
    return _is_surely_wanted(function, activation) or _is_installed_helper(function, activation)


def _is_surely_wanted(function: FunctionType, activation: Activation) -> bool:
    package = packages.package_of(function)
    is_own = package == activation.conversion.package
    file = function.__code__.co_filename
    # A library's decorator may compile its wrappers under a made-up file name.
    is_generated = (
        rules.current().installed_helpers and package in packages.LIBRARIES and file[:1] == "<"
    )
    is_foreign = package == "dataflow" or is_library_file(file) or is_generated
    return bool(decorated(function)) or is_own or not is_foreign


def _is_installed_helper(function: FunctionType, activation: Activation) -> bool:
    """One that loops is converted, and with it what it calls in its own package."""
    return (
        activation.may_apply(rules.current().installed_helpers)
        and packages.may_be_converted(function)
        and (_is_neighbor(function, activation) or packages.may_loop(function))
    )


def _is_neighbor(function: FunctionType, activation: Activation) -> bool:
    is_inside = packages.package_of(function) == packages.module_package(activation.callee.globals)
    return is_inside and activation.conversion.attempts > 0


def _computes(loop: While) -> bool:
    """A loop that only walks over its items and calls things is a library's plumbing."""
    kinds = (node.op.kind for node in loop.step.nodes)
    return loop.loop.kind == "while" or any(kind.startswith(_ARITHMETIC) for kind in kinds)


def why_not_inlined(item: SymbolicValue, activation: Activation) -> str:
    """Why a call of this is one op."""
    function = item.value if isinstance(item, Static) else item
    if isinstance(function, Dynamic | tuple):
        closure = getattr(function, "closure", None)
        return (
            closure and _hindrance(closure, activation)
        ) or "what it calls is known only when it runs"
    function = undecorated(getattr(function, "__func__", function))
    name = getattr(function, "__name__", type(function).__name__)
    if type(function) is not FunctionType or not _is_surely_wanted(function, activation):
        package = str(getattr(function, "__module__", None) or "builtins").partition(".")[0]
        is_own = isinstance(function, type) and is_users(package)
        return f"{name} is a class" if is_own else f"{name} is library code, of {package}"
    if (definition := find_definition(function)) is None:
        return f"the source of {name} cannot be read, or has changed since it was imported"
    return (
        _hindrance(_callee(function, definition, activation.environment), activation)
        or f"the call does not fit {name}"
    )


def _hindrance(callee: Callee, caller: Activation) -> str | None:
    conversion = caller.conversion
    if callee.definition in conversion.stack:
        return f"{callee.name} is recursive"
    if len(conversion.stack) >= MAX_CALL_DEPTH or active_scope().depth >= expressions.MAX_DEPTH:
        return "the code is nested too deeply"
    if conversion.builder.size >= MAX_OPS:
        return f"the graph has {MAX_OPS:,} ops already"
    problem = obstacle(callee.definition)
    return problem and f"{callee.name} {problem[1]}"


def obstacle(definition: Definition) -> tuple[int, str] | None:
    """The line of something that keeps a function from being converted, and what it is."""
    for node in names.walk(names.body_of(definition)):
        if isinstance(node, ast.Yield | ast.YieldFrom):
            return node.lineno, "is a generator"
        name = (
            node.func.id if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else ""
        )
        if isinstance(node, ast.Call) and len(node.args) == _INTROSPECTING.get(name):
            return node.lineno, f"calls {name}(), which needs its variables by name"
    return None


def callee_of(function: FunctionType, conversion: Conversion) -> Callee | None:
    """`None` if its source cannot be found."""
    environment, name = conversion.environment, function.__name__
    environment.assume(Origin(f"the code of {name}", lambda _: function), _code_and_defaults)
    definition = find_definition(function)
    return _callee(function, definition, environment) if definition else None


def _callee(
    function: FunctionType, definition: Definition, environment: GuardedEnvironment
) -> Callee:
    code, name = function.__code__, function.__name__
    positional = reversed(code.co_varnames[: code.co_argcount])
    defaults = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
    defaults |= function.__kwdefaults__ or {}
    return Callee(
        definition,
        name if name.isidentifier() else "loop",
        code,
        function.__globals__,
        {
            name: CellVariable(cell, argument=environment.cells.get(id(cell)))
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
        },
        lambda key: environment.constant(defaults[key], key) if key in defaults else None,
        frozenset(defaults),
        function.__qualname__,
    )


def _code_and_defaults(function: FunctionType) -> list[Same]:
    """Reloading a module in a notebook replaces these in the function that is already there."""
    keywords = (function.__kwdefaults__ or {}).values()
    return [*map(Same, [function.__code__, function.__defaults__, *keywords])]


def inline(
    item: SymbolicValue,
    args: Sequence[SymbolicValue],
    kwargs: Mapping[str, SymbolicValue],
    caller: Activation,
    is_awaited: bool,
) -> SymbolicValue | None:
    """The call's result, or `None` if it must be one op."""
    conversion = caller.conversion

    def convert(callee: Callee | None) -> SymbolicValue | None:
        if (
            callee is None
            or isinstance(callee.definition, ast.AsyncFunctionDef) != is_awaited
            or _hindrance(callee, caller)
        ):
            return None
        return enter(callee, args, kwargs, conversion, conversion.builder.source, caller)

    if not (isinstance(item, Static) and is_wanted(item.value, caller)):
        return convert(item.closure if isinstance(item, Dynamic) else None)
    function = undecorated(item.value)
    if type(function) is not FunctionType:
        return None
    if _is_surely_wanted(item.value, caller) or _is_neighbor(function, caller):
        return convert(callee_of(function, conversion))
    return caller.attempt(lambda: convert(callee_of(function, conversion)), _computes)


def enter(
    callee: Callee,
    args: Sequence[SymbolicValue],
    kwargs: Mapping[str, SymbolicValue],
    conversion: Conversion,
    caller: Source | None,
    calling: Activation | None = None,
) -> SymbolicValue | None:
    """Convert the callee's body. `None` if the arguments do not fit it."""
    given: dict[str, Any] | None
    if spreading.is_spread(args, kwargs):
        given = spreading.bind(callee, args, kwargs, conversion.builder)
    elif (given := _bind(callee, args, kwargs)) is None:
        return None
    conversion.stack.append(callee.definition)
    activation = Activation(conversion, callee, caller)
    for name, item in given.items():
        activation.store(name, _keywords(name, item, activation) if type(item) is dict else item)
    with calling.noting_in(activation) if calling else contextlib.nullcontext():
        blocks.convert_block(names.body_of(callee.definition), activation)
    conversion.stack.pop()
    return NONE if activation.has_raised else activation.variables[RESULT]


def _bind(
    callee: Callee, args: Sequence[SymbolicValue], kwargs: Mapping[str, SymbolicValue]
) -> dict[str, Any] | None:
    signature = _signature(callee.definition)
    try:
        given = signature.bind_partial(*args, **kwargs).arguments
    except TypeError:
        return None
    for name, parameter in signature.parameters.items():
        if parameter.kind is _Parameter.VAR_POSITIONAL:
            given.setdefault(name, ())
        elif parameter.kind is _Parameter.VAR_KEYWORD:
            given.setdefault(name, {})
        elif name not in given:
            given[name] = callee.defaults(name)
    return None if any(item is None for item in given.values()) else given


def _signature(definition: Definition) -> inspect.Signature:
    given = definition.args
    groups: dict[Any, Sequence[ast.arg | None]] = {
        _Parameter.POSITIONAL_ONLY: given.posonlyargs,
        _Parameter.POSITIONAL_OR_KEYWORD: given.args,
        _Parameter.VAR_POSITIONAL: [given.vararg],
        _Parameter.KEYWORD_ONLY: given.kwonlyargs,
        _Parameter.VAR_KEYWORD: [given.kwarg],
    }
    return inspect.Signature(
        [_Parameter(p.arg, kind) for kind in groups for p in groups[kind] if p]
    )


def _keywords(name: str, items: dict[str, SymbolicValue], activation: Activation) -> Dynamic:
    made = expressions.dictionary([(Static(key), item) for key, item in items.items()], activation)
    nodes = list(ast.walk(activation.callee.definition))
    spread = {id(node.value) for node in nodes if isinstance(node, ast.keyword) and not node.arg}
    uses = (node for node in nodes if isinstance(node, ast.Name) and node.id == name)
    return replace(made, keywords=items) if all(id(use) in spread for use in uses) else made


def define(node: Definition, activation: Activation) -> Dynamic:
    """A nested function that has no decorators, and only simple defaults."""
    given = node.args
    positional = [*given.posonlyargs, *given.args][::-1]
    pairs = [*zip(positional, given.defaults[::-1], strict=False)]
    pairs += [(p, x) for p, x in zip(given.kwonlyargs, given.kw_defaults, strict=True) if x]
    defaults = {parameter.arg: activation.evaluate(default) for parameter, default in pairs}
    name = getattr(node, "name", activation.callee.name)
    callee = nested(node, name, activation)
    made = opaque.make_function(node, activation)
    return replace(
        made, closure=replace(callee, defaults=defaults.get, optional=frozenset(defaults))
    )


def is_simple(node: Definition) -> bool:
    """Whether defining the function runs no code, so that it can be done twice or not at all."""
    defaults = filter(None, [*node.args.defaults, *node.args.kw_defaults])
    return not getattr(node, "decorator_list", ()) and all(
        isinstance(x.operand if isinstance(x, ast.UnaryOp) else x, ast.Constant)
        or isinstance(x, ast.Name)
        for x in defaults
    )


def nested(node: Definition, name: str, activation: Activation) -> Callee:
    places = {used: activation.find(used) for used in names.used_names(node)}
    free = {used: place for used, place in places.items() if place is not None}
    return replace(activation.callee, definition=node, name=name, free=free, qualified_name=name)


@expression.register
def _lambda(node: ast.Lambda, activation: Activation) -> SymbolicValue:
    return define(node, activation) if is_simple(node) else opaque.run_expression(node, activation)
