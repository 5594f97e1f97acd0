"""Converts expressions, apart from calls."""

import ast
import inspect
from collections.abc import Sequence
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from dataflow.frontend.conversion import opaque
from dataflow.frontend.conversion.activation import Activation, expression
from dataflow.frontend.conversion.environment import ABSENT, Same, is_code
from dataflow.frontend.conversion.symbolic_values import (
    FALSE,
    NONE,
    TRUE,
    Dynamic,
    Origin,
    Static,
    SymbolicValue,
    active_scope,
    is_static,
)
from dataflow.ops.base import Kernel, Verbatim
from dataflow.ops.library import known, syntax, table
from dataflow.values.abstract_types import is_immutable
from dataflow.values.ownership import is_library_module

MAX_DEPTH = 40
"""Code that is nested deeper than this many loops and branches runs as one op."""

OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.Mod: "mod",
    ast.FloorDiv: "floordiv",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
    ast.USub: "neg",
    ast.UAdd: "pos",
    ast.Invert: "invert",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.Eq: "eq",
    ast.NotEq: "ne",
}
_TESTS = {ast.Is: syntax.IS, ast.IsNot: syntax.IS_NOT, ast.In: syntax.IN, ast.NotIn: syntax.NOT_IN}
_CONVERSIONS = {ord("s"): str, ord("r"): repr, ord("a"): ascii}

expression.register(ast.expr, opaque.run_expression)


def apply(kernel: Kernel, activation: Activation, *operands: SymbolicValue) -> SymbolicValue:
    """Arithmetic on literals is done now, as Python's compiler does it."""
    numbers = [x.value for x in operands if type(x) is Static and type(x.value) in (int, float)]
    grows = kernel.name.endswith(("pow", "lshift")) and numbers and abs(numbers[-1]) > 64
    if len(numbers) == len(operands) and not grows and all(abs(x) < 1e100 for x in numbers):
        try:
            return Static(kernel.function(*numbers))
        except (ArithmeticError, TypeError, ValueError):
            pass  # It raises when the graph runs, if this code is reached.
    return activation.emit(kernel, *operands)


def truth(item: SymbolicValue, activation: Activation) -> SymbolicValue:
    if isinstance(item, tuple) or (isinstance(item, Static) and not isinstance(item.value, type)):
        return Static(bool(getattr(item, "value", item)))
    return activation.emit(syntax.TRUTH, item)


def decide(node: ast.expr, activation: Activation) -> SymbolicValue:
    """The truth of an expression. No operand's truth is asked for twice."""
    with activation.at(node):
        if active_scope().depth < MAX_DEPTH and isinstance(node, ast.BoolOp):
            outcome = decide(node.values[0], activation)
            for operand in node.values[1:]:
                outcome = _short_circuit(outcome, node.op, operand, activation)
            return outcome
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return _negate(decide(node.operand, activation), activation)
        return truth(activation.evaluate(node), activation)


def _short_circuit(
    first: SymbolicValue, op: ast.boolop, second: ast.expr, activation: Activation
) -> SymbolicValue:
    if isinstance(op, ast.And):
        return activation.branch(first, lambda: decide(second, activation), lambda: FALSE)
    return activation.branch(first, lambda: TRUE, lambda: decide(second, activation))


def _negate(outcome: SymbolicValue, activation: Activation) -> SymbolicValue:
    return (
        Static(not outcome.value)
        if type(outcome) is Static
        else activation.emit(syntax.NOT, outcome)
    )


@expression.register
def _constant(node: ast.Constant, activation: Activation) -> SymbolicValue:
    return Static(node.value)


@expression.register
def _name(node: ast.Name, activation: Activation) -> SymbolicValue:
    return activation.load(node.id)


@expression.register
def _named_expression(node: ast.NamedExpr, activation: Activation) -> SymbolicValue:
    activation.store(node.target.id, item := activation.evaluate(node.value))
    return item


@expression.register
def _binary(node: ast.BinOp, activation: Activation) -> SymbolicValue:
    spine = [node]  # A long sum leans to the left, and must not use up the stack.
    while isinstance(spine[-1].left, ast.BinOp):
        spine.append(spine[-1].left)
    item = activation.evaluate(spine[-1].left)
    for part in reversed(spine):
        kernel = table.OPERATORS[OPERATORS[type(part.op)]]
        with activation.at(part):
            item = apply(kernel, activation, item, activation.evaluate(part.right))
    return item


@expression.register
def _unary(node: ast.UnaryOp, activation: Activation) -> SymbolicValue:
    if isinstance(node.op, ast.Not):
        return decide(node, activation)
    kernel = table.OPERATORS[OPERATORS[type(node.op)]]
    return apply(kernel, activation, activation.evaluate(node.operand))


@expression.register
def _boolean(node: ast.BoolOp, activation: Activation) -> SymbolicValue:
    if active_scope().depth + len(node.values) > MAX_DEPTH:
        return opaque.run_expression(node, activation)

    def from_operand(index: int) -> SymbolicValue:
        item = activation.evaluate(node.values[index])
        if index + 1 == len(node.values):
            return item
        sides = [lambda: from_operand(index + 1), lambda: item]
        return activation.branch(truth(item, activation), *sides[:: -1 if is_or else 1])

    is_or = isinstance(node.op, ast.Or)
    return from_operand(0)


@expression.register
def _conditional(node: ast.IfExp, activation: Activation) -> SymbolicValue:
    if active_scope().depth >= MAX_DEPTH:
        return opaque.run_expression(node, activation)
    return activation.branch(
        decide(node.test, activation),
        lambda: activation.evaluate(node.body),
        lambda: activation.evaluate(node.orelse),
    )


@expression.register
def _comparison(node: ast.Compare, activation: Activation) -> SymbolicValue:
    if active_scope().depth + len(node.ops) > MAX_DEPTH:
        return opaque.run_expression(node, activation)

    def from_link(index: int, left: SymbolicValue) -> SymbolicValue:
        right = activation.evaluate(node.comparators[index])
        outcome = _compare(node.ops[index], left, right, activation)
        if index + 1 == len(node.ops):
            return outcome
        going = truth(outcome, activation)
        return activation.branch(going, lambda: from_link(index + 1, right), lambda: outcome)

    return from_link(0, activation.evaluate(node.left))


def _compare(
    op: ast.cmpop, left: SymbolicValue, right: SymbolicValue, activation: Activation
) -> SymbolicValue:
    if type(op) not in _TESTS:
        return apply(table.OPERATORS[OPERATORS[type(op)]], activation, left, right)
    kernel = _TESTS[type(op)]
    if kernel.inert and is_static(right, None) and isinstance(left, Dynamic) and left.is_argument:
        return Static(kernel is syntax.IS_NOT)  # An argument that is `None` is fixed.
    if kernel.inert and not isinstance(left, Dynamic) and not isinstance(right, Dynamic):
        sides = getattr(left, "value", left), getattr(right, "value", right)
        # One of two functions may be a stand-in, which must then be seen to be used.
        if not _are_twins(*sides):
            return Static(kernel.function(*sides))
    return activation.emit(kernel, left, right)


def _are_twins(first: Any, second: Any) -> bool:
    are_functions = type(first) is type(second) is FunctionType
    return are_functions and first is not second and first.__code__ is second.__code__


def _has_stars(nodes: Sequence[ast.expr | None]) -> bool:
    return any(node is None or isinstance(node, ast.Starred) for node in nodes)


@expression.register(ast.Tuple)
@expression.register(ast.List)
@expression.register(ast.Set)
def _display(node: ast.Tuple | ast.List | ast.Set, activation: Activation) -> SymbolicValue:
    if _has_stars(node.elts) or (isinstance(node, ast.Set) and _are_literals(node.elts)):
        return opaque.run_expression(node, activation)  # A literal set has an order of its own.
    items = [activation.evaluate(part) for part in node.elts]
    if isinstance(node, ast.Tuple):
        return tuple(items)
    listed = activation.emit(syntax.DISPLAY, items)
    return listed if isinstance(node, ast.List) else builtin(set, activation, listed)


def _are_literals(nodes: list[ast.expr]) -> bool:
    return not any(isinstance(part, ast.Name) for node in nodes for part in ast.walk(node))


@expression.register
def _dictionary(node: ast.Dict, activation: Activation) -> SymbolicValue:
    if _has_stars(node.keys):
        return opaque.run_expression(node, activation)
    pairs = zip(filter(None, node.keys), node.values, strict=True)
    return dictionary([tuple(map(activation.evaluate, pair)) for pair in pairs], activation)


def dictionary(pairs: list[Any], activation: Activation) -> Dynamic:
    return builtin(dict, activation, activation.emit(syntax.DISPLAY, pairs))


def builtin(function: Any, activation: Activation, *args: SymbolicValue) -> Dynamic:
    kernel = known.known_kernel(function)
    assert kernel is not None
    return activation.emit(kernel, *args)


@expression.register
def _text(node: ast.JoinedStr, activation: Activation) -> SymbolicValue:
    """Made of known calls, so that a graph with an f-string can be saved."""
    parts = tuple(activation.evaluate(part) for part in node.values)
    if len(parts) < 2:
        return parts[0] if parts else Static("")
    join = table.method_kernel("join", maybe_random=False)
    return activation.emit(join, activation.builder.ref(Static("")), parts)


@expression.register
def _field(node: ast.FormattedValue, activation: Activation) -> SymbolicValue:
    item = activation.evaluate(node.value)
    spec = activation.evaluate(node.format_spec) if node.format_spec else Static("")
    if node.conversion in _CONVERSIONS:
        item = builtin(_CONVERSIONS[node.conversion], activation, item)
    return builtin(format, activation, item, spec)


def subscript(node: ast.expr, activation: Activation) -> Any:
    """An index, as an argument for the builder."""
    if isinstance(node, ast.Slice):
        bounds = node.lower, node.upper, node.step
        return slice(*(activation.evaluate(bound) if bound else NONE for bound in bounds))
    if isinstance(node, ast.Tuple) and not _has_stars(node.elts):
        return tuple(subscript(part, activation) for part in node.elts)
    return activation.evaluate(node)


@expression.register
def _item(node: ast.Subscript, activation: Activation) -> SymbolicValue:
    if isinstance(node.slice, ast.Tuple) and _has_stars(node.slice.elts):
        return opaque.run_expression(node, activation)
    holder, key = activation.evaluate(node.value), subscript(node.slice, activation)
    if isinstance(holder, tuple) and type(key) is Static and type(key.value) is int:
        if -len(holder) <= key.value < len(holder):
            item: SymbolicValue = holder[key.value]
            return item
    elif type(holder) is Static and any(holder.value is x for x in (np.r_, np.c_, np.mgrid)):
        return activation.emit(syntax.INDEX_TRICK, Verbatim(holder.value), key)
    return activation.emit(table.OPERATORS["getitem"], holder, key)


def attribute(holder: SymbolicValue, node: ast.Attribute, activation: Activation) -> SymbolicValue:
    found = stored(holder, node, activation)
    return activation.emit(table.attribute_kernel(node.attr), holder) if found is None else found


def stored(
    holder: SymbolicValue, node: ast.Attribute, activation: Activation
) -> SymbolicValue | None:
    """An attribute of a module, a class or an object from outside, unless code computes it."""
    name, text, environment = node.attr, ast.unparse(node), activation.environment
    if isinstance(holder, Dynamic) and holder.origin:
        is_known = environment.has_attributes(holder.origin)
        return environment.attribute(holder, holder.origin, name, text) if is_known else None
    if not isinstance(holder, Static) or is_immutable(value := holder.value):
        return None
    if is_library_module(value) or isinstance(value, np.ufunc):
        origin = Origin(text, lambda _: getattr(value, name, ABSENT))
        found = environment.example(origin)
        is_numpys = isinstance(value, ModuleType) and value.__name__ in ("math", "numpy")
        if found is not ABSENT and (callable(found) or is_code(found) or is_numpys):
            environment.assume(origin, Same)
            return Static(found)
    return environment.attribute(Verbatim(value), Origin(text, lambda _: value), name, text)


def special_method(holder: SymbolicValue, name: str, activation: Activation) -> Any:
    """What the class of an object from outside defines under this name, or else `ABSENT`."""
    if not (
        isinstance(holder, Dynamic)
        and holder.origin
        and activation.environment.has_attributes(holder.origin)
    ):
        return ABSENT
    environment, get = activation.environment, holder.origin.get
    if isinstance(type(environment.example(holder.origin)).__getattribute__, FunctionType):
        return ABSENT
    text = f"{holder.origin.text}.{name}"
    origin = Origin(text, lambda values: inspect.getattr_static(type(get(values)), name, ABSENT))
    environment.assume(origin, Same)
    return environment.example(origin)
