"""Converts blocks, and the statements that decide which of their parts run.

`continue`, `break` and `return` set flags, and whatever follows them is put under a branch.
"""

import ast
from collections.abc import Sequence

from dataflow.frontend.conversion import names, opaque, rules
from dataflow.frontend.conversion.activation import (
    RESULT,
    RETURNED,
    SKIPS,
    STOPS,
    Activation,
    statement,
)
from dataflow.frontend.conversion.expressions import MAX_DEPTH, decide
from dataflow.frontend.conversion.symbolic_values import (
    FALSE,
    NONE,
    TRUE,
    Dynamic,
    active_scope,
    is_static,
)

_JUMPS = ast.Break, ast.Continue, ast.Return


def convert_block(statements: Sequence[ast.stmt], activation: Activation) -> None:
    following = 0
    for index, node in enumerate(statements):
        if index < following:
            continue
        with activation.at(node):
            if active_scope().depth >= MAX_DEPTH:
                return opaque.run_statements(
                    statements[index:], activation, "the code is nested too deeply"
                )
            section = _critical_section(statements, index)
            following = index + max(len(section), 1)
            if section:
                opaque.run_statements(section, activation, "it holds a lock")
            elif isinstance(node, ast.If) and _has_one_way_on(node):
                return _convert_if(node, statements[following:], activation)
            else:
                statement(node, activation)
            skips = activation.variables[SKIPS]
            if activation.has_raised or is_static(skips, True):
                return None
            if isinstance(skips, Dynamic) and following < len(statements):
                return unless(skips, statements[following:], activation)
    return None


def _critical_section(statements: Sequence[ast.stmt], start: int) -> Sequence[ast.stmt]:
    """Those from one that takes a lock to one that releases it. A stop between two would not."""
    first = statements[start]
    head = first.test if isinstance(first, ast.If) else first
    is_taker = isinstance(first, ast.Expr | ast.Assign | ast.If)
    if is_taker and rules.current().whole_critical_sections and (locks := _called(head, "acquire")):
        for end in range(start, len(statements)):
            if locks & _called(statements[end], "release"):
                section = statements[start : end + 1]
                # One op that awaits would do all of its work on the event loop.
                return () if opaque.awaits(section) else section
    return ()


def _called(node: ast.AST, method: str) -> set[str]:
    """The objects on which a piece of code names a method."""
    attributes = (x for x in ast.walk(node) if isinstance(x, ast.Attribute) and x.attr == method)
    return {ast.unparse(attribute.value) for attribute in attributes}


def unless(flag: Dynamic, statements: Sequence[ast.stmt], activation: Activation) -> None:
    """Convert statements that run only if a flag is down, and with it `SKIPS`."""

    def go_on() -> None:
        activation.variables[SKIPS] = FALSE
        convert_block(statements, activation)

    activation.branch(flag, lambda: NONE, go_on)


def _falls_through(block: Sequence[ast.stmt]) -> bool:
    last = block[-1] if block else None
    if isinstance(last, ast.If):
        return _falls_through(last.body) or _falls_through(last.orelse)
    return not isinstance(last, (*_JUMPS, ast.Raise))


def _has_one_way_on(node: ast.If) -> bool:
    """Then the rest of the block can go into that side, where it needs no flag."""
    sides = _falls_through(node.body), _falls_through(node.orelse)
    return sum(sides) == 1 and names.can_leave([node], _JUMPS)


def _convert_if(node: ast.If, rest: Sequence[ast.stmt], activation: Activation) -> None:
    def side(block: list[ast.stmt]) -> None:
        convert_block([*block, *rest] if _falls_through(block) else block, activation)

    outcome = decide(node.test, activation)
    activation.branch(outcome, lambda: side(node.body), lambda: side(node.orelse))


@statement.register
def _if(node: ast.If, activation: Activation) -> None:
    _convert_if(node, [], activation)


@statement.register
def _continue(node: ast.Continue, activation: Activation) -> None:
    activation.variables[SKIPS] = TRUE


@statement.register
def _break(node: ast.Break, activation: Activation) -> None:
    activation.variables.update({SKIPS: TRUE, STOPS: TRUE})


@statement.register
def _return(node: ast.Return, activation: Activation) -> None:
    result = activation.evaluate(node.value) if node.value else NONE
    activation.variables.update({SKIPS: TRUE, STOPS: TRUE, RETURNED: TRUE, RESULT: result})
