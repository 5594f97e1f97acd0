"""Tells by its syntax that an expression only computes, provided that its variables hold data."""

import ast

from dataflow.frontend.conversion import names
from dataflow.frontend.conversion.activation import Activation, CellVariable
from dataflow.frontend.conversion.environment import ABSENT
from dataflow.frontend.conversion.symbolic_values import Dynamic, may_be_unbound
from dataflow.ops.base import Call, Kernel, Slot
from dataflow.ops.definitions import ResultKind
from dataflow.ops.library import known
from dataflow.values.handlers import ValueCategory
from dataflow.values.ownership import is_library_module

_NEVER_PURE = (ast.Await, ast.Yield, ast.YieldFrom, ast.NamedExpr)
_DISPLAYS = (ast.List, ast.Tuple, ast.Set, ast.Dict)


def pure_result(node: ast.expr, activation: Activation) -> ResultKind | None:
    """What the expression's value is made of, or `None` if it may have an effect."""
    parts = list(ast.walk(node))
    calls = [part for part in parts if isinstance(part, ast.Call)]
    at_once = {id(part) for call in calls for part in activation.names.consumed_at_once(call)}
    inner = {part.id for part in parts if isinstance(part, ast.Name) and _is_bound(part)}
    inner |= {part.arg for part in parts if isinstance(part, ast.arg)}
    is_pure = (
        not any(isinstance(part, _NEVER_PURE) or getattr(part, "is_async", 0) for part in parts)
        and all(id(p) in at_once for p in parts if isinstance(p, ast.Lambda | ast.GeneratorExp))
        and all(_is_at_hand(name, node, activation) for name in names.used_names(node))
        and all(_kernels(call, inner, activation) for call in calls)
    )
    if not is_pure:
        return None
    return ResultKind.COMPUTED if _is_computed(node, inner, activation) else ResultKind.ANYTHING


def _is_bound(name: ast.Name) -> bool:
    return not isinstance(name.ctx, ast.Load)


def _is_at_hand(name: str, place: ast.expr, activation: Activation) -> bool:
    """Whether reading the name ahead of the expression is the same as reading it inside."""
    found = activation.find(name)
    if isinstance(found, CellVariable) and isinstance(found.cell, Dynamic):
        return found.is_filled()
    if found is not None and not isinstance(found, CellVariable) and may_be_unbound(found):
        return False
    value = activation.peek(ast.copy_location(ast.Name(name, ast.Load()), place))
    if value is ABSENT:
        return found is not None or name in activation.callee.globals
    return is_library_module(value) or known.is_harmless(value)


def _kernels(call: ast.Call, inner: set[str], activation: Activation) -> list[Kernel]:
    """What the call may be, if all of that is pure. Otherwise nothing."""
    is_inner = not inner.isdisjoint(names.used_names(call.func))
    function = ABSENT if is_inner else activation.peek(call.func)
    if function is not ABSENT:
        kernels = [known.known_kernel(function)]
    elif isinstance(call.func, ast.Attribute) and not _is_fixed(call.func, is_inner, activation):
        kernels = [*known.method_kernels(call.func.attr, {None, *ValueCategory})]
    else:
        return []
    if any(keyword.arg is None for keyword in call.keywords):
        return []
    args = (Slot(0),) * (len(call.args) + (function is ABSENT))
    kwargs = {str(keyword.arg): Slot(0) for keyword in call.keywords}
    plain = (k for k in kernels if k and not k.is_of_tensors)  # Its graph would not show them.
    pure = [k for k in plain if not Call(k, args, kwargs).is_required]
    return pure if len(pure) == len(kernels) else []


def _is_fixed(method: ast.Attribute, is_inner: bool, activation: Activation) -> bool:
    return not is_inner and is_library_module(activation.peek(method.value))


def _is_computed(node: ast.expr, inner: set[str], activation: Activation) -> bool:
    """Whether the value is new, and so no view of an array that a variable holds."""

    def check(part: ast.expr) -> bool:
        return _is_computed(part, inner, activation)

    match node:
        case ast.Constant() | ast.Compare() | ast.UnaryOp() | ast.JoinedStr():
            return True
        case ast.BinOp(left, _, right):
            return all(check(side) for side in (left, right) if isinstance(side, _DISPLAYS))
        case ast.List(items) | ast.Tuple(items) | ast.Set(items):
            return all(map(check, items))
        case (
            ast.ListComp(item) | ast.SetComp(item) | ast.GeneratorExp(item) | ast.DictComp(_, item)
        ):
            return check(item)
        case ast.IfExp(_, first, second):
            return check(first) and check(second)
        case ast.Call(function, args, keywords):
            kinds = {kernel.result for kernel in _kernels(node, inner, activation)}
            given = [*args, *(keyword.value for keyword in keywords)]
            if isinstance(function, ast.Attribute):
                is_inner = not inner.isdisjoint(names.used_names(function))
                given += [] if _is_fixed(function, is_inner, activation) else [function.value]
            return kinds <= {ResultKind.FRESH, ResultKind.IMMUTABLE} or all(map(check, given))
    return False
