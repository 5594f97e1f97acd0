"""Finds the comparisons that can end a plain loop, and how they combine. Forecasts follow them."""

import ast
from collections.abc import Iterator, Sequence
from typing import Any

from dataflow.frontend.conversion import names

MAX_COMPARISONS = 15
_MAX_DEPTH = 8

SYMBOLS = {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="}
_CONNECTIVES = {ast.And: "and", ast.BitAnd: "and", ast.Or: "or", ast.BitOr: "or"}

BranchPath = tuple[tuple[ast.expr, bool], ...]
"""The tests of the `if` statements around a statement, and the side that it is on."""


class Exits:
    """The comparisons that can end a loop statement.

    `logic` says when the loop goes on, in the form that its `frame.entered` event has.
    """

    def __init__(self, loop: ast.For | ast.While) -> None:
        self.comparisons: list[tuple[ast.Compare, int]] = []
        """Each is a link of a chain such as `a < b < c`. A `for` loop's count comes before them."""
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
            case ast.Name(name):
                return self._flag(name, depth + 1)
        return None

    def _link(self, node: Any, index: int) -> int | None:
        operands = [node.left, *node.comparators][index : index + 2]
        # `k % 10 == 0` comes round by itself, and has no trend.
        is_periodic = any(isinstance(getattr(x, "op", None), ast.Mod) for x in operands)
        if type(node.ops[index]) not in SYMBOLS or is_periodic:
            return None
        if (node, index) not in self.comparisons:
            if len(self.comparisons) == MAX_COMPARISONS:
                return None
            self.comparisons.append((node, index))
        return self._offset + self.comparisons.index((node, index))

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


def _is_single(node: ast.Assign) -> bool:
    return [*map(type, node.targets)] == [ast.Name]


def joined(connective: str, parts: list[Any]) -> Any:
    return [connective, *parts] if len(parts) > 1 else next(iter(parts), None)
