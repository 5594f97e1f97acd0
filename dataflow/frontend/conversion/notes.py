"""Shows samples both sides of the comparisons that can end a converted loop."""

import ast
from collections.abc import Callable, Container, Iterator
from types import CellType
from typing import Any

from dataflow.frontend.conversion import names, rules
from dataflow.frontend.conversion.activation import Activation, Callee, CellVariable
from dataflow.frontend.conversion.environment import ABSENT, stored_attribute
from dataflow.frontend.conversion.exits import Exits
from dataflow.frontend.conversion.helper_tests import path_of, result_of
from dataflow.frontend.conversion.inlining import unbound
from dataflow.frontend.conversion.symbolic_values import (
    NONE,
    Dynamic,
    Origin,
    Static,
    SymbolicValue,
    active_scope,
)
from dataflow.graph.nodes import Cond
from dataflow.ops.base import Verbatim
from dataflow.ops.library import syntax
from dataflow.ops.source import shortened


class Notes:
    """Those of one loop. Hidden variables keep the operands that its test cannot simply read."""

    def __init__(
        self, loop: ast.For | ast.While, activation: Activation, assigned: Container[str] = ()
    ) -> None:
        self._loop, self._activation, self._assigned = loop, activation, assigned
        self._exits = Exits(loop, self._find if rules.current().measured_tests else None)
        self.carried: dict[str, SymbolicValue] = {}
        """The variables that the body sets, with their first values."""
        self.tested: dict[str, SymbolicValue] = {}
        """Those that the test sets."""
        in_test = {*map(id, ast.walk(loop.test))} if isinstance(loop, ast.While) else set()
        for test in self._exits.comparisons:
            for operand in test.operands:
                path, noted = path_of(operand), activation.noted
                is_in_test = id(path[0]) in in_test
                # A variable's latest value tells as well whether it is empty or overflows.
                is_current = is_in_test or test.relation in ("finite", "truth")
                if not self._is_at_hand(operand, is_current):
                    key = noted.setdefault(path, f".{len(noted)}")
                    (self.tested if is_in_test else self.carried)[key] = NONE

    def attach(self, going: SymbolicValue, counted: Dynamic | None = None) -> Dynamic:
        """The loop's predicate, with the notes on it. `counted` has a `for` loop's items."""
        notes, activation = [*self._notes(counted)], self._activation
        logic = Verbatim(self._exits.logic)
        return activation.emit(syntax.CONTINUES, logic, activation.builder.ref(going), *notes)

    def _find(self, name: str) -> Any:
        place = self._activation.find(name)
        if place is None:
            return self._activation.callee.globals.get(name, ABSENT)
        return _likely_value(place, self._activation)

    def _is_at_hand(self, operand: ast.expr, is_current: bool) -> bool:
        if not isinstance(operand, ast.Name) or path_of(operand) != (operand,):
            return isinstance(operand, ast.Constant)
        place = self._activation.find(operand.id)
        is_current = is_current or operand.id not in self._assigned
        return is_current and isinstance(place, Static | Dynamic)

    def _notes(self, counted: Dynamic | None) -> Iterator[Dynamic]:
        activation = self._activation
        if counted and isinstance(self._loop, ast.For):
            text = Verbatim(("iteration", f"len({shortened(ast.unparse(self._loop.iter))})", ()))
            yield activation.emit(syntax.NOTES["count"], text, None, counted)
        for test in self._exits.comparisons:
            used = tuple(sorted(set().union(*map(names.used_names, test.operands))))
            text = Verbatim((*test.texts, used))
            yield activation.emit(
                syntax.NOTES[test.relation], text, *map(self._side, test.operands)
            )

    def _side(self, operand: ast.expr) -> SymbolicValue:
        activation = self._activation
        if key := activation.noted.get(path_of(operand)):
            return activation.variables[key]
        place = activation.find(operand.id) if isinstance(operand, ast.Name) else None
        return place if isinstance(place, Static | Dynamic) else Static(vars(operand)["value"])


def noted_condition(
    function: SymbolicValue, call: Callable[[], SymbolicValue], activation: Activation
) -> SymbolicValue:
    """The condition of a `df.while_loop`, which `call` converts.

    The graph alone shows its comparisons, unless `and`, `or` or `if` puts them into a branch.
    """
    calling = activation.evaluating
    if not (calling and rules.current().whole_conditions):
        return call()
    known, _, _ = unbound(_likely_value(function, activation))
    if not (test := result_of(known, calling)):
        return call()
    notes, before = Notes(ast.While(test, [], []), activation), activation.variables
    activation.variables = before | notes.carried | notes.tested
    going = call()
    if not activation.has_raised and any(isinstance(x.op, Cond) for x in active_scope().nodes):
        going = notes.attach(going)
    activation.variables = before
    return going


def _likely_value(place: object, activation: Activation) -> Any:
    """What it stands for in this call. A wrong guess only leaves a note empty."""
    match place:
        case Static(value):
            return value
        case Dynamic(origin=Origin() as origin):
            return activation.environment.example(origin)
        case Dynamic(closure=Callee() as callee):
            return callee
        case CellVariable(CellType() as cell):
            return stored_attribute(cell, "cell_contents")
    return ABSENT
