"""Converts the body of a called function in place, so that its loops are frames too."""

import ast
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import FunctionType
from typing import Any

from dataflow.conversion import blocks, expressions, names, opaque
from dataflow.conversion.activation import RESULT, Activation, Box, Callee, Conversion, expression
from dataflow.conversion.items import NONE, Fixed, Item, Origin, Ref, active_scope
from dataflow.conversion.outside import Same
from dataflow.conversion.purity import pure_result
from dataflow.conversion.sources import Definition, find_definition
from dataflow.ops.source import Source, is_library_file
from dataflow.tracing.decorators import custom_op_of

MAX_CALL_DEPTH = 16
MAX_OPS = 20_000
"""Past either, a helper is called as one op."""

ORIGINAL = "__dataflow_function__"
"""The attribute of a `@df.function` that holds its conversions."""

_INTROSPECTING = {"dir": 0, "eval": 1, "exec": 1, "locals": 0, "vars": 0}
"""With this many arguments, these look into their caller's frame."""
_Parameter = inspect.Parameter


def decorated(function: Any) -> Any:
    """The conversions of a `@df.function`. Another decorator may have copied the attribute."""
    found = vars(function).get(ORIGINAL) if type(function) is FunctionType else None
    return found if found and found.wrapper is function else None


def is_wanted(function: Any, activation: Activation) -> bool:
    """Whether a function is the user's own, and not a library's or an op."""
    if type(function) is not FunctionType or custom_op_of(function):
        return False
    package = package_of(function)
    is_own = package == activation.conversion.package
    is_foreign = package == "dataflow" or is_library_file(function.__code__.co_filename)
    return bool(decorated(function)) or is_own or not is_foreign


def package_of(function: FunctionType) -> str:
    return str(function.__globals__.get("__name__")).partition(".")[0]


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
    outside, name = conversion.outside, function.__name__
    outside.assume(Origin(f"the code of {name}", lambda _: function), _code_and_defaults)
    if (definition := find_definition(function)) is None:
        return None
    code = function.__code__
    positional = reversed(code.co_varnames[: code.co_argcount])
    defaults = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
    defaults |= function.__kwdefaults__ or {}
    return Callee(
        definition,
        name if name.isidentifier() else "loop",
        code,
        function.__globals__,
        dict(zip(code.co_freevars, map(Box, function.__closure__ or ()), strict=True)),
        lambda key: outside.constant(defaults[key], key) if key in defaults else None,
    )


def _code_and_defaults(function: FunctionType) -> list[Same]:
    """Reloading a module in a notebook replaces these in the function that is already there."""
    keywords = (function.__kwdefaults__ or {}).values()
    return [*map(Same, [function.__code__, function.__defaults__, *keywords])]


def inline(
    item: Item,
    args: Sequence[Item],
    kwargs: Mapping[str, Item],
    caller: Activation,
    is_awaited: bool,
) -> Item | None:
    """The call's result, or `None` if it must be one op."""
    conversion = caller.conversion
    callee = item.closure if isinstance(item, Ref) else None
    if isinstance(item, Fixed) and is_wanted(item.value, caller):
        found = decorated(item.value)
        callee = callee_of(found.original if found else item.value, conversion)
    if (
        callee is None
        or callee.definition in conversion.stack
        or len(conversion.stack) >= MAX_CALL_DEPTH
        or conversion.builder.size >= MAX_OPS
        or active_scope().depth >= expressions.MAX_DEPTH
        or isinstance(callee.definition, ast.AsyncFunctionDef) != is_awaited
        or obstacle(callee.definition)
    ):
        return None
    return enter(callee, args, kwargs, conversion, conversion.builder.source)


def enter(
    callee: Callee,
    args: Sequence[Item],
    kwargs: Mapping[str, Item],
    conversion: Conversion,
    caller: Source | None,
) -> Item | None:
    """Convert the callee's body. `None` if the arguments do not fit it."""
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
    if any(item is None for item in given.values()):
        return None
    conversion.stack.append(callee.definition)
    activation = Activation(conversion, callee, caller)
    for name, item in given.items():
        activation.store(name, _keywords(name, item, activation) if type(item) is dict else item)
    blocks.convert_block(names.body_of(callee.definition), activation)
    conversion.stack.pop()
    return NONE if activation.has_raised else activation.variables[RESULT]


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


def _keywords(name: str, items: dict[str, Item], activation: Activation) -> Ref:
    made = expressions.dictionary([(Fixed(key), item) for key, item in items.items()], activation)
    nodes = list(ast.walk(activation.callee.definition))
    spread = {id(node.value) for node in nodes if isinstance(node, ast.keyword) and not node.arg}
    uses = (node for node in nodes if isinstance(node, ast.Name) and node.id == name)
    return replace(made, keywords=items) if all(id(use) in spread for use in uses) else made


def define(node: Definition, activation: Activation) -> Ref:
    """A nested function that has no decorators, and only simple defaults."""
    given = node.args
    positional = [*given.posonlyargs, *given.args][::-1]
    pairs = [*zip(positional, given.defaults[::-1], strict=False)]
    pairs += [(p, x) for p, x in zip(given.kwonlyargs, given.kw_defaults, strict=True) if x]
    defaults = {parameter.arg: activation.evaluate(default) for parameter, default in pairs}
    name = getattr(node, "name", activation.callee.name)
    callee = _nested(node, name, activation)
    made = opaque.make_function(node, activation)
    return replace(made, closure=replace(callee, defaults=defaults.get))


def is_simple(node: Definition) -> bool:
    """Whether defining the function runs no code, so that it can be done twice or not at all."""
    defaults = filter(None, [*node.args.defaults, *node.args.kw_defaults])
    return not getattr(node, "decorator_list", ()) and all(
        isinstance(x.operand if isinstance(x, ast.UnaryOp) else x, ast.Constant)
        or isinstance(x, ast.Name)
        for x in defaults
    )


def _nested(node: Definition, name: str, activation: Activation) -> Callee:
    places = {used: activation.find(used) for used in names.used_names(node)}
    free = {used: place for used, place in places.items() if place is not None}
    return replace(activation.callee, definition=node, name=name, free=free)


@expression.register
def _lambda(node: ast.Lambda, activation: Activation) -> Item:
    return define(node, activation) if is_simple(node) else opaque.run_expression(node, activation)


@expression.register
def _list_comprehension(node: ast.ListComp, activation: Activation) -> Item:
    """One that calls the user's functions becomes the loop that it stands for."""
    awkward = ast.NamedExpr, ast.Await, ast.Lambda, ast.GeneratorExp
    if (
        any(isinstance(part, awkward) or getattr(part, "is_async", 0) for part in ast.walk(node))
        or pure_result(node, activation)
        or active_scope().depth + 2 * len(node.generators) >= expressions.MAX_DEPTH
    ):
        return opaque.run_expression(node, activation)
    template = "def _(_df_items): _df_list = []; _df_list.append(...); return _df_list"
    (definition,) = opaque.parse(template, node)
    assert isinstance(definition, ast.FunctionDef)
    inner: Any = definition.body[1]
    inner.value.args = [node.elt]
    first = ast.copy_location(ast.Name("_df_items", ast.Load()), node)
    for clause in reversed(node.generators):
        for test in reversed(clause.ifs):
            inner = ast.copy_location(ast.If(test, [inner], []), test)
        items = first if clause is node.generators[0] else clause.iter
        inner = ast.copy_location(ast.For(clause.target, items, [inner], [], None), node)
    definition.body[1], definition.name = inner, activation.builder.source.function
    items_given = activation.evaluate(node.generators[0].iter)
    callee = _nested(definition, activation.callee.name, activation)
    result = enter(callee, [items_given], {}, activation.conversion, activation.caller)
    assert result is not None
    return result
