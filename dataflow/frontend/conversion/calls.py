"""Converts calls. The user's own functions are inlined; all others become one op each."""

import ast
import functools
import inspect
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from dataflow.errors import TraceError
from dataflow.frontend.conversion import (
    combinators,
    expressions,
    inlining,
    opaque,
    rules,
    spreading,
)
from dataflow.frontend.conversion.activation import Activation, expression
from dataflow.frontend.conversion.environment import ABSENT
from dataflow.frontend.conversion.purity import pure_result
from dataflow.frontend.conversion.symbolic_values import Builder, Dynamic, Static, SymbolicValue
from dataflow.frontend.tracing.trace import name_of
from dataflow.ops.base import Kernel, Verbatim
from dataflow.ops.library import known, syntax, table
from dataflow.ops.library.custom import custom_op_of
from dataflow.ops.library.read_only_arguments import EVERY_CONTAINER
from dataflow.values import tensors
from dataflow.values.tensors.standard import namespace_of

Keywords = Mapping[str, SymbolicValue]


@expression.register
def _call(node: ast.Call, activation: Activation) -> SymbolicValue:
    return _convert_call(node, activation, is_awaited=False)


@expression.register
def _await(node: ast.Await, activation: Activation) -> SymbolicValue:
    if isinstance(node.value, ast.Call) and has_plain_arguments(node.value, activation):
        return _convert_call(node.value, activation, is_awaited=True)
    return opaque.run_expression(node, activation)


@expression.register
def _attribute(node: ast.Attribute, activation: Activation) -> SymbolicValue:
    """A property is a call in disguise."""
    holder = activation.evaluate(node.value)
    if (found := expressions.stored(holder, node, activation)) is not None:
        return found
    member = expressions.special_method(holder, node.attr, activation)
    if type(member) is property and inlining.is_wanted(member.fget, activation):
        return call(_method_of(holder, member.fget, activation), [holder], {}, activation)
    return activation.emit(table.attribute_kernel(node.attr), holder)


def _convert_call(node: ast.Call, activation: Activation, *, is_awaited: bool) -> SymbolicValue:
    needs_module = isinstance(node.func, ast.Name) and node.func.id == "globals"
    if not needs_module and has_plain_arguments(node, activation):
        return _evaluate_call(node, activation, is_awaited=is_awaited)
    if (
        not (needs_module or activation.names.consumed_at_once(node))
        and activation.may_apply(rules.current().spread_calls)
        and not pure_result(node, activation)
    ):
        converted = activation.attempt(lambda: _evaluate_call(node, activation, is_awaited=False))
        if converted is not None:
            return converted
        return _with_maker(opaque.run_expression(node, activation), activation.peek(node.func))
    return opaque.run_expression(node, activation)


def _evaluate_call(node: ast.Call, activation: Activation, *, is_awaited: bool) -> SymbolicValue:
    if not isinstance(node.func, ast.Attribute):
        callee = activation.evaluate(node.func)
        return call(callee, *arguments(node, activation), activation, is_awaited=is_awaited)
    holder, name = activation.evaluate(node.func.value), node.func.attr
    is_bare = not (node.args or node.keywords)
    given = (
        _given_tensors([holder], activation) if is_bare and name == "__array_namespace__" else []
    )
    if given and hasattr(given[0], name):
        return Static(given[0].__array_namespace__())
    likely = None if is_awaited else _call_likely_method(node, holder, name, activation)
    if likely is not None:
        return likely
    found, first = expressions.stored(holder, node.func, activation), []
    member = ABSENT if found else expressions.special_method(holder, name, activation)
    if inlining.is_wanted(member, activation) or custom_op_of(member):
        # An attribute of the object itself may come to hide the method.
        actual = activation.emit(syntax.METHOD_FUNCTION, holder, name)
        activation.environment.expect(actual, member, ast.unparse(node.func))
        found, first = Static(member), [holder]
    elif found is None and (
        is_awaited
        or (activation.is_async and not known.is_method(name))
        or not has_plain_arguments(node, activation)
    ):
        found = activation.emit(table.attribute_kernel(name), holder)
    args, kwargs = arguments(node, activation)
    if found is not None:
        return call(found, [*first, *args], kwargs, activation, is_awaited=is_awaited)
    kernel = table.method_kernel(name, maybe_random=False)
    result = activation.emit(kernel, activation.builder.ref(holder), *args, **kwargs)
    if known.is_method(name):
        return result
    if member is ABSENT:
        member = inspect.getattr_static(getattr(holder, "made_by", None) or object, name, ABSENT)
    return result.left_to_python(
        inlining.why_not_inlined(Static(member) if callable(member) else result, activation)
    )


def _call_likely_method(
    node: ast.Call, holder: SymbolicValue, name: str, at: Activation
) -> SymbolicValue | None:
    """Convert a looping method of an object that the run makes, for if it proves to be that one."""
    maker = holder.made_by if isinstance(holder, Dynamic) else None
    method = inspect.getattr_static(maker, name, None) if maker else None
    if not (
        at.may_apply(rules.current().methods_of_new_objects) and inlining.is_wanted(method, at)
    ):
        return None

    def convert() -> SymbolicValue:
        bound = at.emit(table.attribute_kernel(name), holder)
        args, kwargs = arguments(node, at)
        return at.branch(
            at.emit(syntax.IS_METHOD, bound, Verbatim(method), holder),
            lambda: call(Static(method), [holder, *args], kwargs, at),
            lambda: _call_unknown(bound, args, kwargs, at),
        )

    return at.attempt(convert)


def _with_maker(result: Dynamic, function: Any) -> Dynamic:
    return replace(result, made_by=function) if isinstance(function, type) else result


def _method_of(holder: SymbolicValue, function: Any, activation: Activation) -> Static:
    assert isinstance(holder, Dynamic) and holder.origin
    kind = type(activation.environment.example(holder.origin))
    text = f"the class of {holder.origin.text}"
    activation.environment.assume(holder.origin, type)
    activation.environment.expect(activation.emit(syntax.TYPE, holder), kind, text)
    return Static(function)


def has_plain_arguments(node: ast.Call, activation: Activation) -> bool:
    """Whether it is known which arguments there are, and each can be converted by itself."""

    def variable(part: ast.expr) -> Any:
        return activation.find(part.id) if isinstance(part, ast.Name) else None

    starred = (variable(arg.value) for arg in node.args if isinstance(arg, ast.Starred))
    spread = [variable(keyword.value) for keyword in node.keywords if keyword.arg is None]
    given = [keyword.arg for keyword in node.keywords if keyword.arg]
    given += [name for item in spread for name in getattr(item, "keywords", None) or ()]
    return (
        not activation.names.consumed_at_once(node)
        and all(isinstance(item, tuple) for item in starred)
        and all(isinstance(item, Dynamic) and item.keywords is not None for item in spread)
        and len(set(given)) == len(given)
    )


def arguments(node: ast.Call, activation: Activation) -> tuple[list[Any], dict[str, SymbolicValue]]:
    """Those with `*` and `**` are taken apart now if their items are known, and else copied."""
    args: list[Any] = []
    kwargs: dict[str, SymbolicValue] = {}
    is_plain, lone = has_plain_arguments(node, activation), None
    for arg in node.args:
        item: Any = activation.evaluate(arg.value if isinstance(arg, ast.Starred) else arg)
        if not isinstance(arg, ast.Starred):
            args.append(item)
        elif isinstance(item, tuple):
            args += item
        elif len(node.args) > 1:
            args.append(spreading.Starred(expressions.builtin(tuple, activation, item)))
        else:
            lone = item  # Python takes it apart only after it has evaluated the keywords.
    for index, keyword in enumerate(node.keywords):
        item = activation.evaluate(keyword.value)
        if keyword.arg or is_plain:
            kwargs |= {keyword.arg: item} if keyword.arg else item.keywords
        else:
            kwargs[f"{spreading.MAPPING}{index}"] = activation.emit(syntax.SPREAD_MAPPING, item)
    if lone is not None:
        args.append(spreading.Starred(expressions.builtin(tuple, activation, lone)))
    return args, kwargs


def call(
    callee: SymbolicValue,
    args: Sequence[SymbolicValue],
    kwargs: Keywords,
    activation: Activation,
    *,
    is_awaited: bool = False,
) -> SymbolicValue:
    callee, args, kwargs = _unwrapped(callee, args, kwargs, activation)
    function = callee.value if isinstance(callee, Static) else None
    emit, is_spread = activation.emit, spreading.is_spread(args, kwargs)
    custom = None if is_spread else custom_op_of(function)
    if custom and (custom.is_async or not is_awaited):
        return emit(custom.kernel(EVERY_CONTAINER), *args, **kwargs)
    if (result := inlining.inline(callee, args, kwargs, activation, is_awaited)) is not None:
        return result
    if is_awaited:
        made = emit(syntax.AWAIT_CALL, callee, *args, **kwargs)
        return made.left_to_python(inlining.why_not_inlined(callee, activation))
    if not is_spread:
        if (result := combinators.convert(function, args, kwargs, activation, call)) is not None:
            return result
        if _is_array_namespace(function) and not kwargs and (x := _given_tensors(args, activation)):
            return Static(namespace_of(x[0]))
        if kernel := known.known_kernel(function):
            return _call_known(kernel, args, kwargs, activation)
    _refuse_seterr_in_errstate(function, activation.builder)
    made = _with_maker(_call_unknown(callee, args, kwargs, activation), function)
    return made.left_to_python(inlining.why_not_inlined(callee, activation))


def _is_array_namespace(function: Any) -> bool:
    return function is getattr(sys.modules.get("array_api_compat"), "array_namespace", ABSENT)


def _given_tensors(items: Sequence[SymbolicValue], at: Activation) -> list[Any]:
    """Their values, if all are tensors of one library that the run is given. Each run checks it."""
    origins = [item.origin for item in items if isinstance(item, Dynamic) and item.origin]
    values = [*map(at.environment.example, origins)]
    libraries = {*map(tensors.library_of, values)}
    if len(values) < len(items) or len(libraries) != 1 or None in libraries:
        return []
    for origin in origins:
        at.environment.assume(origin, tensors.library_of)
    return values


def _call_unknown(
    callee: SymbolicValue, args: Sequence[SymbolicValue], kwargs: Keywords, at: Activation
) -> Dynamic:
    function = callee.value if isinstance(callee, Static) else None
    if spreading.is_spread(args, kwargs):
        if at.is_async:
            callee, args = Static(syntax.CALL_BESIDE_LOOP.function), [callee, *args]
        return spreading.emit_call(syntax.CALL_SPREAD, callee, args, kwargs, at.builder)
    if at.is_async:
        return at.emit(syntax.CALL_BESIDE_LOOP, callee, *args, **kwargs)
    if function is None or not callable(function):
        return at.emit(syntax.CALL, at.builder.ref(callee), *args, **kwargs)
    name = getattr(function, "__name__", type(function).__name__)
    return at.emit(Kernel(f"call.{name}", function, **table.UNKNOWN), *args, **kwargs)


def _unwrapped(
    callee: SymbolicValue, args: Sequence[SymbolicValue], kwargs: Keywords, activation: Activation
) -> tuple[SymbolicValue, Sequence[SymbolicValue], Keywords]:
    """See through partials, bound methods and callable objects."""
    constant = activation.environment.constant
    found = inlining.decorated(callee.value) if isinstance(callee, Static) else None
    if found and type(found.original) is not FunctionType:
        callee = constant(found.original, name_of(found.original))
    while isinstance(callee, Static) and type(callee.value) in (functools.partial, MethodType):
        wrapper = callee.value
        if type(wrapper) is not MethodType:
            if wrapper.keywords and spreading.is_spread((), kwargs):
                break  # Only the run can tell which of its keywords the call replaces.
            given = {name: constant(x, name) for name, x in wrapper.keywords.items()}
            args = [*(constant(arg, "an argument of a partial") for arg in wrapper.args), *args]
            callee, kwargs = Static(wrapper.func), given | dict(kwargs)
        elif inlining.is_wanted(wrapper.__func__, activation):
            callee, args = Static(wrapper.__func__), [constant(wrapper.__self__, "self"), *args]
        else:
            break
    method = expressions.special_method(callee, "__call__", activation)
    if type(method) is FunctionType and inlining.is_wanted(method, activation):
        return _method_of(callee, method, activation), [callee, *args], kwargs
    return callee, args, kwargs


def _call_known(
    kernel: Kernel, args: Sequence[SymbolicValue], kwargs: Keywords, at: Activation
) -> SymbolicValue:
    function = kernel.function
    if isinstance(function, np.ufunc) and len(args) > function.nin + 1:
        kernel = replace(kernel, **table.UNKNOWN)  # Several outputs, given by position.
    result = at.emit(kernel, *args, **kwargs)
    if args and any(function is wrapper for wrapper in (enumerate, reversed, zip)):
        return replace(result, counted=getattr(args[0], "counted", None) or args[0])
    return result


def _refuse_seterr_in_errstate(function: Any, builder: Builder) -> None:
    """Each op of such a block has its own `np.errstate`, which would undo the call at once."""
    if function is np.seterr and builder.errstate:
        raise TraceError(
            f"{builder.source}: later ops would not see this np.seterr, as it is inside a `with "
            "np.errstate(...)`. Use a second such block in its place."
        )
