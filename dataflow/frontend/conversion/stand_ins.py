"""Spares converting again for an argument such as `lambda x: a @ x`, which each call makes anew.

The graph is made for a *stand-in*, a copy of the function, and reads the real one's cells through
further parameters. It serves only if it has inlined the stand-in, and holds no part of it.
"""

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType
from typing import Any

from dataflow.frontend.reachability import objects_within
from dataflow.graph.nodes import Graph
from dataflow.ops.base import Call, Constant, fill

_PLAIN = bool, int, float, str, type(None)
_MAX_CODES = 256


class Sightings:
    """The functions that one converted function has been given."""

    def __init__(self) -> None:
        self._first: dict[CodeType, weakref.ref[FunctionType]] = {}
        self._refused: set[CodeType] = set()

    def fresh(self, values: Sequence[Any]) -> list[int]:
        """The positions of the functions whose code has come before in another function."""
        found = []
        for index, value in enumerate(values):
            if type(value) is FunctionType and not vars(value) and _defaults(value) is not None:
                code = value.__code__
                if len(self._first) < _MAX_CODES:
                    self._first.setdefault(code, weakref.ref(value))
                first = self._first.get(code)
                if first and first() is not value and code not in self._refused:
                    found.append(index)
        return found

    def refuse(self, functions: Iterable[FunctionType]) -> None:
        self._refused.update(function.__code__ for function in functions)


@dataclass(frozen=True)
class IsLike:
    """The guard that an argument differs from a function in its cells at most."""

    index: int
    function: FunctionType

    def __call__(self, values: Sequence[Any]) -> bool:
        given, known = values[self.index], self.function
        is_same_code = given.__code__ is known.__code__ and given.__globals__ is known.__globals__
        return is_same_code and _defaults(given) == _defaults(known)


def _defaults(function: FunctionType) -> str | None:
    """As text, unless one is more than a plain constant."""
    positional, keywords = function.__defaults__ or (), function.__kwdefaults__ or {}
    is_plain = all(type(value) in _PLAIN for value in (*positional, *keywords.values()))
    return repr((positional, keywords)) if is_plain else None


def with_cells(values: Sequence[Any], positions: Iterable[int]) -> list[Any]:
    """The values, and then the cells of the functions at these positions."""
    return [*values, *(cell for index in positions for cell in values[index].__closure__ or ())]


def stand_in(function: FunctionType) -> FunctionType:
    cells = tuple(_copy_of(cell) for cell in function.__closure__ or ())
    name, defaults = function.__name__, function.__defaults__
    made = FunctionType(function.__code__, function.__globals__, name, defaults, cells)
    made.__kwdefaults__, made.__qualname__ = function.__kwdefaults__, function.__qualname__
    return made


def _copy_of(cell: CellType) -> CellType:
    try:
        return CellType(cell.cell_contents)
    except ValueError:
        return CellType()


def are_used(graph: Graph, stand_ins: Iterable[FunctionType]) -> bool:
    """Whether an op could get at one of them, or at a cell of one. It empties those cells."""
    parts: list[Any] = [part for one in stand_ins for part in (one, *(one.__closure__ or ()))]
    for cell in (part for part in parts if type(part) is CellType):
        cell.cell_contents = None  # The graph's guards would keep one call's data alive.
    roots: list[Any] = []
    for node in graph.nodes:
        if isinstance(op := node.op, Call):
            roots += op.kernel.function, fill((op.args, dict(op.kwargs)), [None] * len(node.inputs))
        elif isinstance(op, Constant):
            roots.append(op.value)
    found = objects_within(roots)
    return found is None or any(id(part) in found for part in parts)
