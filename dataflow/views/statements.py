"""Which of the user's statements each op belongs to, so that a picture can show those instead."""

import ast
import linecache
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from dataflow.ops.source import Source, Span

Unit = ast.stmt | ast.Lambda
_Place = tuple[str, int, Span | None]


class Statement(NamedTuple):
    """A statement, or the part of one that comes before a frame inside it."""

    key: Hashable
    """Equal for all of its ops, and different in each call of its function."""
    text: str
    is_loop_test: bool = False


class Statements:
    """The statements of a graph. A call is opened up only if there is a frame inside it."""

    def __init__(self, frames: Iterable[Source], ops: Iterable[Source]) -> None:
        self._files: dict[str, dict[int, list[Unit]]] = {}
        self._sites = {path[: n + 1] for path in map(_path, frames) for n in range(len(path))}
        self._sites_in: dict[Hashable, set[Span]] = defaultdict(set)
        for site in self._sites:
            if (span := site[-1][2]) and (unit := self._unit(*site[-1])):
                self._sites_in[site[:-1], unit].add(span)
        self._parts: dict[Hashable, dict[Span, Source]] = defaultdict(dict)
        for calls, source, unit in map(self._locate, ops):
            sites = self._sites_in.get((calls, unit))
            if sites and source.span and not any(_holds(source.span, site) for site in sites):
                self._parts[calls, unit][source.span] = source

    def is_known(self, source: Source) -> bool:
        """Whether its code can be read. A graph from a file has none."""
        if source.span is None:  # So are the ops that we add to a function, such as its copies.
            return bool(self._files.get(source.file))
        return self._locate(source)[2] is not None

    def of(self, op: Source) -> Statement | None:
        """`None` for an op that only serves a frame or a call."""
        calls, source, unit = self._locate(op)
        if isinstance(unit, ast.If | ast.While) and _is_within(source, unit.test):
            return Statement((calls, unit), _text(source.file, unit), isinstance(unit, ast.While))
        is_site = (*calls, _place(source)) in self._sites
        is_header = isinstance(unit, ast.FunctionDef) or (
            isinstance(unit, ast.For) and (calls, unit) in self._sites_in
        )
        if unit is None or is_site or is_header:
            return None
        parts = self._parts.get((calls, unit), {})
        if source.span and source.span in parts:
            whole = max((x for x in parts if _holds(x, source.span)), key=_extent)
            return Statement((calls, whole), parts[whole].expression)
        return Statement((calls, unit), _text(source.file, unit))

    def heading(self, loop: Source) -> str:
        """The first line of a `for` statement. Other loops show their test as a statement."""
        unit = self._unit(*_place(loop))
        return _text(loop.file, unit) if isinstance(unit, ast.For) else ""

    def _locate(self, op: Source) -> tuple[tuple[_Place, ...], Source, Unit | None]:
        chain, path = op.call_chain(), _path(op)
        depth = next((n for n in range(len(path) - 1) if path[: n + 1] not in self._sites), -1)
        return path[:depth], chain[depth], self._unit(*path[depth])

    def _unit(self, file: str, line: int, span: Span | None) -> Unit | None:
        if span is None:
            return None
        if file not in self._files:
            self._files[file] = _units_by_line(file)
        around = (x for x in self._files[file].get(line, ()) if _holds(_span(x), span))
        return min(around, key=lambda unit: _extent(_span(unit)), default=None)


def _units_by_line(file: str) -> dict[int, list[Unit]]:
    found: dict[int, list[Unit]] = defaultdict(list)
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError, RecursionError):
        return found
    for unit in ast.walk(tree):
        if isinstance(unit, Unit):
            for line in range(unit.lineno, _span(unit).end_lineno + 1):
                found[line].append(unit)
    return found


def _text(file: str, unit: Unit | ast.expr) -> str:
    match unit:
        case ast.Lambda():
            return _text(file, unit.body)
        case ast.If(body=[ast.Break() | ast.Continue() | ast.Return(ast.Name() | None) as only]):
            return f"if {_text(file, unit.test)}: {_text(file, only)}"
        case ast.If() | ast.While():
            return f"{type(unit).__name__.lower()} {_text(file, unit.test)}"
        case ast.For():
            return f"for {_text(file, unit.target)} in {_text(file, unit.iter)}"
    if unit.lineno == unit.end_lineno or (hasattr(unit, "body") and isinstance(unit, ast.stmt)):
        return Source(file, unit.lineno).within("", _span(unit), None).expression
    return ast.unparse(unit)


def _place(source: Source) -> _Place:
    return source.file, source.line, source.span


def _path(source: Source) -> tuple[_Place, ...]:
    return (*map(_place, source.call_chain()),)


def _span(node: ast.stmt | ast.expr) -> Span:
    return Span(node.lineno, node.end_lineno or 0, node.col_offset, node.end_col_offset or 0)


def _is_within(source: Source, node: ast.expr) -> bool:
    return source.span is not None and _holds(_span(node), source.span)


def _holds(outer: Span, inner: Span) -> bool:
    """`[::2]` is where a span starts, and `[1::2]` where it ends."""
    return outer[::2] <= inner[::2] and inner[1::2] <= outer[1::2]


def _extent(span: Span) -> tuple[int, int]:
    return span.end_lineno - span.lineno, span.end_col_offset - span.col_offset
