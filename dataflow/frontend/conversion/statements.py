"""Converts assignments and the other simple statements."""

import ast
import importlib
import sys

import numpy as np

from dataflow.frontend.conversion import blocks, calls, inlining, names, opaque
from dataflow.frontend.conversion.activation import Activation, statement
from dataflow.frontend.conversion.environment import is_code
from dataflow.frontend.conversion.expressions import OPERATORS, apply, attribute, decide, subscript
from dataflow.frontend.conversion.symbolic_values import NONE, UNBOUND, Static, SymbolicValue
from dataflow.ops.base import Verbatim
from dataflow.ops.library import intrinsics, syntax, table
from dataflow.values.ownership import is_library_module

_GET_ITEM, _SET_ITEM = table.OPERATORS["getitem"], table.OPERATORS["setitem"]


@statement.register
def _other(node: ast.stmt, activation: Activation) -> None:
    opaque.run_statements([node], activation)


@statement.register(ast.Pass)
@statement.register(ast.Global)
@statement.register(ast.Nonlocal)
def _nothing(node: ast.stmt, activation: Activation) -> None:
    pass


@statement.register
def _expression(node: ast.Expr, activation: Activation) -> None:
    activation.evaluate(node.value)


def is_plain_target(target: ast.expr) -> bool:
    return not any(isinstance(part, ast.Starred) for part in ast.walk(target))


def assign(target: ast.expr, item: SymbolicValue, activation: Activation) -> None:
    if isinstance(target, ast.Name):
        activation.store(target.id, item)
    elif isinstance(target, ast.Subscript):
        holder = activation.evaluate(target.value)
        activation.emit(_SET_ITEM, holder, subscript(target.slice, activation), item)
    elif isinstance(target, ast.Attribute):
        holder = activation.evaluate(target.value)
        activation.emit(syntax.set_attribute_kernel(target.attr), holder, item)
    else:
        assert isinstance(target, ast.Tuple | ast.List)
        count = len(target.elts)
        if not (isinstance(item, tuple) and len(item) == count):
            unpacked = activation.emit(intrinsics.UNPACK, item, count)
            item = tuple(activation.emit(_GET_ITEM, unpacked, index) for index in range(count))
        for part, value in zip(target.elts, item, strict=True):
            assign(part, value, activation)


@statement.register(ast.Assign)
@statement.register(ast.AnnAssign)
def _assignment(node: ast.Assign | ast.AnnAssign, activation: Activation) -> None:
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    if not all(map(is_plain_target, targets)):
        _other(node, activation)
    elif node.value:
        item = activation.evaluate(node.value)
        for target in targets:
            assign(target, item, activation)


@statement.register
def _augmented(node: ast.AugAssign, activation: Activation) -> None:
    target, name = node.target, OPERATORS[type(node.op)]

    def updated(old: SymbolicValue) -> SymbolicValue:
        operand = activation.evaluate(node.value)
        if isinstance(old, Static):  # It is immutable.
            return apply(table.OPERATORS[name], activation, old, operand)
        return activation.emit(table.OPERATORS[f"i{name}"], old, operand)

    if not is_plain_target(target):
        _other(node, activation)
    elif isinstance(target, ast.Name):
        activation.store(target.id, updated(activation.load(target.id)))
    elif isinstance(target, ast.Subscript):
        holder, key = activation.evaluate(target.value), subscript(target.slice, activation)
        activation.emit(_SET_ITEM, holder, key, updated(activation.emit(_GET_ITEM, holder, key)))
    else:
        holder = activation.evaluate(target.value)
        new = updated(attribute(holder, target, activation))
        activation.emit(syntax.set_attribute_kernel(target.attr), holder, new)


@statement.register
def _delete(node: ast.Delete, activation: Activation) -> None:
    for target in node.targets:
        if isinstance(target, ast.Name) and activation.is_plain_local(target.id):
            activation.load(target.id)
            activation.store(target.id, UNBOUND)
        elif isinstance(target, ast.Subscript) and is_plain_target(target):
            holder = activation.evaluate(target.value)
            activation.emit(syntax.DELETE_ITEM, holder, subscript(target.slice, activation))
        else:
            _other(ast.copy_location(ast.Delete([target]), node), activation)


@statement.register
def _raise(node: ast.Raise, activation: Activation) -> None:
    """The error is made by the op that raises it, so that making it counts as no effect."""
    error = node.exc
    if error is None:
        return _other(node, activation)
    kind = activation.peek(error.func) if isinstance(error, ast.Call) else None
    if (
        isinstance(error, ast.Call)
        and _is_error(kind)
        and calls.has_plain_arguments(error, activation)
    ):
        args, kwargs = calls.arguments(error, activation)
        made = [Verbatim(kind), tuple(args), [(Static(key), x) for key, x in kwargs.items()]]
    else:
        made = [activation.evaluate(error), NONE, NONE]
    activation.emit(syntax.RAISE, *made, activation.evaluate(node.cause) if node.cause else UNBOUND)
    activation.has_raised = True
    return None


def _is_error(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, BaseException)


@statement.register
def _assert(node: ast.Assert, activation: Activation) -> None:
    def fail() -> None:
        args = (activation.evaluate(node.msg),) if node.msg else ()
        activation.emit(syntax.RAISE, Verbatim(AssertionError), args, [], UNBOUND)
        activation.has_raised = True

    if not sys.flags.optimize:
        activation.branch(decide(node.test, activation), lambda: NONE, fail)


@statement.register(ast.FunctionDef)
@statement.register(ast.AsyncFunctionDef)
def _definition(node: ast.FunctionDef | ast.AsyncFunctionDef, activation: Activation) -> None:
    if inlining.is_simple(node) and activation.is_plain_local(node.name):
        activation.store(node.name, inlining.define(node, activation))
    else:
        _other(node, activation)


@statement.register
def _with(node: ast.With, activation: Activation) -> None:
    """`np.errstate` with literal settings goes onto the ops inside. Any other block is one op."""
    manager = node.items[0].context_expr
    if not (
        isinstance(manager, ast.Call)
        and len(node.items) == 1
        and not (node.items[0].optional_vars or manager.args)
        and activation.peek(manager.func) is np.errstate
        and all(k.arg and isinstance(k.value, ast.Constant) for k in manager.keywords)
    ):
        return _other(node, activation)
    settings = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in manager.keywords}
    if "all" in settings:
        settings = dict.fromkeys(np.geterr(), settings.pop("all")) | settings
    builder, before = activation.builder, activation.builder.errstate
    builder.errstate = {**(before or {}), **settings} or None
    blocks.convert_block(node.body, activation)
    builder.errstate = before
    return None


@statement.register(ast.Import)
@statement.register(ast.ImportFrom)
def _import(node: ast.Import | ast.ImportFrom, activation: Activation) -> None:
    """A module that is already loaded, or is NumPy's or SciPy's, is fixed like a global one."""
    found = [_imported(node, alias) for alias in node.names]
    bound = names.bound_names([node])
    if len(bound) != len(found) or not all(map(is_code, found)):
        return _other(node, activation)
    for name, value in zip(bound, found, strict=True):
        activation.store(name, Static(value))
    return None


def _imported(node: ast.Import | ast.ImportFrom, alias: ast.alias) -> object:
    is_from = isinstance(node, ast.ImportFrom)
    path = str(getattr(node, "module", alias.name))
    package = path.partition(".")[0]
    if getattr(node, "level", 0) or not (path in sys.modules or package in ("numpy", "scipy")):
        return None
    try:
        module = importlib.import_module(path)
    except ImportError:
        return None
    if is_from:
        return getattr(module, alias.name, None) if is_library_module(module) else None
    return module if alias.asname else sys.modules[package]
