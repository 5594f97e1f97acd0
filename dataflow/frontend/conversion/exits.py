"""Finds the comparisons that can end a plain loop, and how they combine. Forecasts follow them."""

import ast
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from dataflow.analysis.predicates import (
    MEASURED_BY,
    Predicate,
    of_method,
    predicate_of,
    side_texts,
)
from dataflow.frontend.conversion import names, rules
from dataflow.frontend.conversion.activation import NodePath
from dataflow.frontend.conversion.environment import ABSENT
from dataflow.frontend.conversion.helper_tests import look_up, path_of, written_out
from dataflow.ops.source import shortened

MAX_COMPARISONS = 15
_MAX_DEPTH = 8

SYMBOLS = {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="}
_CONNECTIVES = {ast.And: "and", ast.BitAnd: "and", ast.Or: "or", ast.BitOr: "or"}

BranchPath = tuple[tuple[ast.expr, bool], ...]
"""The tests of the `if` statements around a statement, and the side that it is on."""


class ExitTest(NamedTuple):
    """A comparison that can end a loop. One from a helper is written in the loop's terms."""

    relation: str
    """An operator, or a measure such as `close`."""
    operands: tuple[ast.expr, ...]
    node: ast.expr
    """Where the loop makes it, or calls the helper that does."""

    @property
    def texts(self) -> tuple[str, str]:
        return side_texts(self.relation, [shortened(ast.unparse(x)) for x in self.operands])


class Exits:
    """The comparisons that can end a loop statement.

    `logic` says when the loop goes on, in the form that its `frame.entered` event has.
    """

    def __init__(self, loop: ast.For | ast.While, find: Callable[[str], Any] | None) -> None:
        """`find` gives the likely value of a name. Without it, only operators are found."""
        self.comparisons: list[ExitTest] = []
        """A `for` loop's count comes before them."""
        self._find = find
        self._indexes: dict[tuple[NodePath, NodePath], int] = {}
        self._offset = int(isinstance(loop, ast.For))
        self._statements = list(self._paths(loop.body, ()))
        parts: list[Any] = [0] if isinstance(loop, ast.For) else []
        if isinstance(loop, ast.While) and not isinstance(loop.test, ast.Constant):
            parts.append(self._logic(loop.test, 0))
        for node, path in self._statements:
            if isinstance(node, ast.Break | ast.Return | ast.Raise):
                parts.append(["not", self._of_path(path, 0)])
            elif not isinstance(node, ast.If) and names.can_leave([node], (ast.Break, ast.Return)):
                parts.append(None)
        self.logic = joined("and", parts)

    def _paths(
        self, block: Sequence[ast.stmt], path: BranchPath
    ) -> Iterator[tuple[ast.stmt, BranchPath]]:
        for node in block:
            if isinstance(node, ast.If):
                yield from self._paths(node.body, (*path, (node.test, True)))
                yield from self._paths(node.orelse, (*path, (node.test, False)))
            elif isinstance(node, ast.With):
                yield from self._paths(node.body, path)
            else:
                yield node, path

    def _of_path(self, path: BranchPath, depth: int) -> Any:
        sides = ((self._logic(test, depth), side) for test, side in path)
        return joined("and", [logic if side else ["not", logic] for logic, side in sides])

    def _logic(self, node: ast.expr, depth: int) -> Any:
        def of(*operands: ast.expr) -> list[Any]:
            return [self._logic(operand, depth + 1) for operand in operands]

        match node if depth < _MAX_DEPTH else None:
            case ast.Compare(_, ops):
                return joined("and", [self._link(node, index) for index in range(len(ops))])
            case ast.BoolOp(op, values):
                return [_CONNECTIVES[type(op)], *of(*values)]
            case ast.BinOp(left, ast.BitAnd() | ast.BitOr() as op, right):
                return [_CONNECTIVES[type(op)], *of(left, right)]
            case ast.UnaryOp(ast.Not() | ast.Invert(), operand):
                return ["not", *of(operand)]
            case ast.Call(
                ast.Name("any" | "all" as name) | ast.Attribute(_, "any" | "all" as name), [x]
            ):
                return [name, *of(x)]
            case ast.Call(ast.Attribute(operand, "any" | "all" as name), []):
                return [name, *of(operand)]
            case ast.Name(name) if path_of(node) == (node,):
                if (found := self._flag(name, depth + 1)) is not None:
                    return found
        return self._measured(node, depth + 1) if depth < _MAX_DEPTH else None

    def _measured(self, node: ast.expr, depth: int) -> Any:
        """The logic of a test that has no comparison operator of its own."""
        if self._find is None:
            return None
        match node:
            case ast.IfExp(test, yes, no):
                return self._choice(self._logic(test, depth), yes, no, depth)
            case ast.Call(ast.Name("bool") | ast.Attribute(_, "asarray"), [operand]):
                return self._logic(operand, depth)
            case ast.Call(ast.Attribute(_, "logical_and" | "logical_or" | "logical_not" as name)):
                return [name.removeprefix("logical_"), *(self._logic(x, depth) for x in node.args)]
            case ast.Call(ast.Name("len"), [operand]):
                return self._truth(operand)
            case ast.Call() if called := _called_predicate(node, self._find):
                found, args = called
                given = found.operands(args, {x.arg: x.value for x in node.keywords})
                if given is None or any(isinstance(x, ast.Starred) for x in args):
                    return None
                operands = (x if isinstance(x, ast.expr) else ast.Constant(x) for x in given)
                return found.logic(self._add(found.measure, tuple(operands), node))
            case ast.Call() | ast.Attribute() if inner := written_out(node, self._find):
                return self._logic(inner, depth)
            case ast.Call(ast.Attribute(holder, "empty"), []):
                return ["not", self._truth(holder)]
        return self._truth(node) if isinstance(node, ast.Name | ast.Attribute) else None

    def _choice(self, test: Any, yes: ast.expr, no: ast.expr, depth: int) -> Any:
        """That of `yes if test else no`, which is what a helper with an early `return` gives."""
        ways = []
        for taken, value in ((test, yes), (["not", test], no)):
            if not isinstance(value, ast.Constant):
                ways.append(["and", taken, self._logic(value, depth)])
            elif value.value:
                ways.append(taken)
        return joined("or", ways)

    def _truth(self, node: ast.expr) -> int | None:
        """Most such values are mere flags, so they leave room for the comparisons."""
        has_room = 2 * len(self.comparisons) < MAX_COMPARISONS
        return self._add("truth", (node,), node) if has_room else None

    def _link(self, node: Any, index: int) -> int | None:
        operands = (node.left, *node.comparators)[index : index + 2]
        # `k % 10 == 0` comes round by itself, and has no trend.
        is_periodic = any(isinstance(getattr(x, "op", None), ast.Mod) for x in operands)
        symbol = SYMBOLS.get(type(node.ops[index]))
        return self._add(symbol, operands, node) if symbol and not is_periodic else None

    def _add(self, relation: str, operands: tuple[ast.expr, ...], node: ast.expr) -> int | None:
        """The index of a comparison. A test lies on the paths to many exits, and is added once."""
        key = path_of(node), path_of(operands[0])
        if key not in self._indexes and len(self.comparisons) < MAX_COMPARISONS:
            self._indexes[key] = self._offset + len(self.comparisons)
            self.comparisons.append(ExitTest(relation, operands, path_of(node)[0]))
        return self._indexes.get(key)

    def _flag(self, name: str, depth: int) -> Any:
        """Look through `done = error < tol`, and through `if error < tol: done = True`."""
        setting = [
            (node, path)
            for node, path in self._statements
            if not isinstance(node, ast.If) and name in names.bound_names([node])
        ]
        values = [
            node.value for node, _ in setting if isinstance(node, ast.Assign) and _is_single(node)
        ]
        if not values or len(values) < len(setting):
            return None
        literals = {bool(value.value) for value in values if isinstance(value, ast.Constant)}
        if len(literals) == 1 and all(isinstance(value, ast.Constant) for value in values):
            is_set = joined("or", [self._of_path(path, depth) for _, path in setting])
            return is_set if literals.pop() else ["not", is_set]
        return self._logic(values[0], depth) if len(values) == 1 else None


def _called_predicate(
    call: ast.Call, find: Callable[[str], Any]
) -> tuple[Predicate, list[ast.expr]] | None:
    """It comes with its arguments. A method of what has no value yet goes by its name."""
    function, is_whole = look_up(call.func, find), rules.current().whole_conditions
    if (found := predicate_of(function)) and (is_whole or found.measure in MEASURED_BY):
        return found, call.args
    if is_whole and function is ABSENT and isinstance(call.func, ast.Attribute):
        found = of_method(call.func.attr, len(call.args) + 1)
        if found and not written_out(call, find):
            return found, [call.func.value, *call.args]
    return None


def _is_single(node: ast.Assign) -> bool:
    return [*map(type, node.targets)] == [ast.Name]


def joined(connective: str, parts: list[Any]) -> Any:
    return [connective, *parts] if len(parts) > 1 else next(iter(parts), None)
