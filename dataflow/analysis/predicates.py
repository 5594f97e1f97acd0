"""Functions that compare without a comparison operator, such as `np.allclose`.

In a loop's condition, each has a *measure*: a way to turn its arguments into the two sides of a
comparison, whose trend can then be followed like any other's.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dataflow.graph.nodes import Node
from dataflow.ops.base import Call
from dataflow.ops.library import tensor_registry
from dataflow.ops.library.registry import OPERATOR_OF_UFUNC
from dataflow.ops.library.table import COMPARISON_SYMBOLS, comparison_symbol

MEASURED_BY = {"close": "<=", "close_numbers": "<=", "finite": "<=", "truth": "!="}
"""The operator of each measure's comparison. `truth` is that of a value, as in `while heap`."""


class Predicate(NamedTuple):
    """A function whose result is that of a comparison."""

    measure: str
    """It may be a mere operator, as for `np.greater`."""
    parameters: Mapping[str, float | None]
    """Those that the measure takes, and their defaults."""
    connective: str | None = None
    """What stands around the comparison in a loop's logic."""

    def operands(self, args: Sequence[Any], kwargs: Mapping[Any, Any]) -> list[Any] | None:
        """The measure's operands in a call. `None` if one is missing."""
        given = {**self.parameters, **dict(zip(self.parameters, args, strict=False)), **kwargs}
        found = [given[name] for name in self.parameters]
        return None if any(operand is None for operand in found) else found

    def logic(self, index: int | None) -> Any:
        return [self.connective, index] if self.connective and index is not None else index


_TOLERANCES = {"a": None, "b": None, "rtol": 1e-5, "atol": 1e-8}
_FINITE, _NOT_FINITE = Predicate("finite", {"x": None}), Predicate("finite", {"x": None}, "not")
_OF_OPERATORS = {
    name: Predicate(symbol, {"a": None, "b": None}) for name, symbol in COMPARISON_SYMBOLS.items()
}
_OF_ARRAYS = {
    "allclose": Predicate("close", _TOLERANCES, "all"),
    "isclose": Predicate("close", _TOLERANCES),
    "isfinite": _FINITE,
    **dict.fromkeys(["isinf", "isnan"], _NOT_FINITE),
    **{name: _OF_OPERATORS[x] for name, x in OPERATOR_OF_UFUNC.items() if x in _OF_OPERATORS},
}
"""By NumPy's names, which are the standard's too."""
_PREDICATES = [
    *((getattr(np, name), predicate) for name, predicate in _OF_ARRAYS.items()),
    (
        math.isclose,
        Predicate("close_numbers", {"a": None, "b": None, "rel_tol": 1e-9, "abs_tol": 0}),
    ),
    (math.isfinite, _FINITE),
    *((function, _NOT_FINITE) for function in (math.isinf, math.isnan)),
]
_OF_PYTORCH = _OF_ARRAYS | _OF_OPERATORS | {"equal": _OF_OPERATORS["eq"]._replace(connective="all")}
"""Its functions, and the methods of its tensors. Its `equal` is NumPy's `array_equal`."""


def predicate_of(function: Any) -> Predicate | None:
    if callable(function) and (kernel := tensor_registry.function_kernel(function)):
        return (_OF_PYTORCH if kernel.module == "torch" else _OF_ARRAYS).get(kernel.label)
    return next((predicate for known, predicate in _PREDICATES if function is known), None)


def of_method(name: str | None, count: int) -> Predicate | None:
    """Any object may have a method of that name, so the number of arguments, with it, must fit."""
    found = _OF_PYTORCH.get(name or "")
    return found if found and [*found.parameters.values()].count(None) == count else None


def measured(node: Node) -> tuple[Predicate, list[Any]] | None:
    """The predicate that a node calls, if any, and the arguments that its measure takes."""
    if not isinstance(call := node.op, Call):
        return None
    found = predicate_of(call.kernel.function) or of_method(call.kernel.method, len(call.args))
    operands = found and found.operands(call.args, call.kwargs)
    return (found, operands) if found and operands else None


def relation_of(node: Node) -> tuple[str, Sequence[Any]]:
    """The operator or the measure of one of a condition's comparisons, and its operands."""
    assert isinstance(node.op, Call)
    if symbol := comparison_symbol(node.op.kernel):
        return symbol, node.op.args[-2:]
    if found := measured(node):
        return found[0].measure, found[1]
    return node.op.kernel.label, node.op.args[1:]  # It is a note.


def side_texts(relation: str, operands: Sequence[str]) -> tuple[str, str]:
    """How the two sides are written, for a measure or an operator and the text of its operands."""
    first = operands[0]
    if relation.startswith("close"):
        second = f"({operands[1]})" if " " in operands[1] else operands[1]
        return f"abs({first} - {second})", "tolerance"
    if relation == "finite":
        return f"abs({first})", "largest float"
    return first, "0" if relation == "truth" else operands[1]
