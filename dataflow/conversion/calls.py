"""Converts calls. The user's own functions are inlined; all others become one op each."""

import ast
import functools
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from dataflow.conversion import combinators, expressions, inlining, opaque
from dataflow.conversion.activation import Activation, expression
from dataflow.conversion.items import Fixed, Item, Ref
from dataflow.conversion.outside import ABSENT
from dataflow.errors import TraceError
from dataflow.ops import known, syntax, table
from dataflow.ops.base import Kernel
from dataflow.ops.loans import EVERY_CONTAINER
from dataflow.tracing.decorators import custom_op_of

Keywords = Mapping[str, Item]


@expression.register
def _call(node: ast.Call, activation: Activation) -> Item:
    return _convert_call(node, activation, is_awaited=False)


@expression.register
def _await(node: ast.Await, activation: Activation) -> Item:
    if isinstance(node.value, ast.Call) and has_plain_arguments(node.value, activation):
        return _convert_call(node.value, activation, is_awaited=True)
    return opaque.run_expression(node, activation)


@expression.register
def _attribute(node: ast.Attribute, activation: Activation) -> Item:
    """A property is a call in disguise."""
    holder = activation.evaluate(node.value)
    if (found := expressions.stored(holder, node, activation)) is not None:
        return found
    member = expressions.special_method(holder, node.attr, activation)
    if type(member) is property and inlining.is_wanted(member.fget, activation):
        return call(_method_of(holder, member.fget, activation), [holder], {}, activation)
    return activation.emit(table.attribute_kernel(node.attr), holder)


def _convert_call(node: ast.Call, activation: Activation, *, is_awaited: bool) -> Item:
    needs_module = isinstance(node.func, ast.Name) and node.func.id == "globals"
    if needs_module or not has_plain_arguments(node, activation):
        return opaque.run_expression(node, activation)
    if not isinstance(node.func, ast.Attribute):
        callee = activation.evaluate(node.func)
        return call(callee, *arguments(node, activation), activation, is_awaited=is_awaited)
    holder, name = activation.evaluate(node.func.value), node.func.attr
    found, first = expressions.stored(holder, node.func, activation), []
    member = ABSENT if found else expressions.special_method(holder, name, activation)
    if inlining.is_wanted(member, activation) or custom_op_of(member):
        # An attribute of the object itself may come to hide the method.
        actual = activation.emit(syntax.METHOD_FUNCTION, holder, name)
        activation.outside.expect(actual, member, ast.unparse(node.func))
        found, first = Fixed(member), [holder]
    elif found is None and (is_awaited or (activation.is_async and not known.is_method(name))):
        found = activation.emit(table.attribute_kernel(name), holder)
    args, kwargs = arguments(node, activation)
    if found is None:
        kernel = table.method_kernel(name, maybe_random=False)
        return activation.emit(kernel, activation.builder.ref(holder), *args, **kwargs)
    return call(found, [*first, *args], kwargs, activation, is_awaited=is_awaited)


def _method_of(holder: Item, function: Any, activation: Activation) -> Fixed:
    assert isinstance(holder, Ref) and holder.origin
    kind = type(activation.outside.example(holder.origin))
    text = f"the class of {holder.origin.text}"
    activation.outside.assume(holder.origin, type)
    activation.outside.expect(activation.emit(syntax.TYPE, holder), kind, text)
    return Fixed(function)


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
        and all(isinstance(item, Ref) and item.keywords is not None for item in spread)
        and len(set(given)) == len(given)
    )


def arguments(node: ast.Call, activation: Activation) -> tuple[list[Item], dict[str, Item]]:
    args: list[Item] = []
    kwargs: dict[str, Item] = {}
    for arg in node.args:
        item: Any = activation.evaluate(arg.value if isinstance(arg, ast.Starred) else arg)
        args += item if isinstance(arg, ast.Starred) else [item]
    for keyword in node.keywords:
        item = activation.evaluate(keyword.value)
        kwargs |= {keyword.arg: item} if keyword.arg else item.keywords
    return args, kwargs


def call(
    callee: Item,
    args: Sequence[Item],
    kwargs: Keywords,
    activation: Activation,
    *,
    is_awaited: bool = False,
) -> Item:
    callee, args, kwargs = _unwrapped(callee, args, kwargs, activation)
    function = callee.value if isinstance(callee, Fixed) else None
    emit = activation.emit
    if (custom := custom_op_of(function)) and (custom.is_async or not is_awaited):
        return emit(custom.kernel(EVERY_CONTAINER), *args, **kwargs)
    if (result := inlining.inline(callee, args, kwargs, activation, is_awaited)) is not None:
        return result
    if is_awaited:
        return emit(syntax.AWAIT_CALL, callee, *args, **kwargs)
    if (result := combinators.convert(function, args, kwargs, activation, call)) is not None:
        return result
    if kernel := known.known_kernel(function):
        return _call_known(kernel, args, kwargs, activation)
    _refuse_settings(function, activation)
    if activation.is_async:
        return emit(syntax.CALL_BESIDE_LOOP, callee, *args, **kwargs)
    if function is None or not callable(function):
        return emit(syntax.CALL, activation.builder.ref(callee), *args, **kwargs)
    name = getattr(function, "__name__", type(function).__name__)
    return emit(Kernel(f"call.{name}", function, **table.UNKNOWN), *args, **kwargs)


def _unwrapped(
    callee: Item, args: Sequence[Item], kwargs: Keywords, activation: Activation
) -> tuple[Item, Sequence[Item], Keywords]:
    """See through partials, bound methods and callable objects."""
    constant = activation.outside.constant
    while isinstance(callee, Fixed) and type(callee.value) in (functools.partial, MethodType):
        wrapper = callee.value
        if type(wrapper) is not MethodType:
            given = {name: constant(x, name) for name, x in wrapper.keywords.items()}
            args = [*(constant(arg, "an argument of a partial") for arg in wrapper.args), *args]
            callee, kwargs = Fixed(wrapper.func), given | dict(kwargs)
        elif inlining.is_wanted(wrapper.__func__, activation):
            callee, args = Fixed(wrapper.__func__), [constant(wrapper.__self__, "self"), *args]
        else:
            break
    method = expressions.special_method(callee, "__call__", activation)
    if type(method) is FunctionType and inlining.is_wanted(method, activation):
        return _method_of(callee, method, activation), [callee, *args], kwargs
    return callee, args, kwargs


def _call_known(kernel: Kernel, args: Sequence[Item], kwargs: Keywords, at: Activation) -> Item:
    function = kernel.function
    if isinstance(function, np.ufunc) and len(args) > function.nin + 1:
        kernel = replace(kernel, **table.UNKNOWN)  # Several outputs, given by position.
    result = at.emit(kernel, *args, **kwargs)
    if args and any(function is wrapper for wrapper in (enumerate, reversed, zip)):
        return replace(result, counted=getattr(args[0], "counted", None) or args[0])
    return result


def _refuse_settings(function: Any, activation: Activation) -> None:
    """These change a setting of the thread that calls them, and ops run on many threads."""
    decimal = sys.modules.get("decimal")
    if function is np.seterr or (decimal and function in (decimal.getcontext, decimal.setcontext)):
        block = "np.errstate(...)" if function is np.seterr else "decimal.localcontext(...)"
        raise TraceError(
            f"{activation.builder.source}: {function.__name__} sets up only the thread that calls "
            f"it, so later ops would not see it. Use `with {block}:`, or call it before the run."
        )
