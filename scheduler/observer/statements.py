"""What an observed loop's source says: the comparisons that end it, and what counts its trips."""

import ast
import functools
import itertools
import linecache
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import CodeType, FunctionType
from typing import Any

from dataflow.frontend.conversion import names
from dataflow.frontend.conversion.environment import stored_attribute
from dataflow.frontend.conversion.exits import BranchPath, Exits, joined
from dataflow.frontend.conversion.sources import clone
from dataflow.ops.compiling import parse
from dataflow.scheduler.observer.bytecode import CodeLoop
from dataflow.scheduler.observer.readings import Unreadable, finder, read

LoopStatement = ast.For | ast.While
Setting = tuple[ast.expr | None, BranchPath]
"""A value that a flag is given, if it is known, and the tests that lead there."""

_MAX_DEPTH = 6
_RUN_ONCE = (ast.If, ast.Try, ast.With, ast.match_case)
"""Their bodies run straight after the statements before them."""
_FLAG_TESTS: dict[type, Callable[[Any, Any], bool]] = {
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}


@functools.lru_cache(maxsize=1024)
def find_loop(code: CodeType, loop: CodeLoop) -> tuple[LoopStatement, list[ast.stmt]] | None:
    """A loop's statement, and those that lead up to it. `None` if there is no source."""
    pending: list[tuple[Any, list[ast.stmt]]] = [(_syntax_tree(code, code.co_filename), [])]
    while pending:
        node, before = pending.pop()
        if type(node) is (ast.For if loop.kind == "for" else ast.While):
            header = range(node.lineno, max(node.body[0].lineno, node.lineno + 1))
            if loop.line in header:
                return node, before
        branches = [*getattr(node, "cases", ()), *getattr(node, "handlers", ())]
        pending += [(branch, before) for branch in branches]
        for name in ("body", "orelse", "finalbody"):
            block = getattr(node, name, [])
            earlier = before if name == "body" and isinstance(node, _RUN_ONCE) else []
            pending += [
                (inner, [*earlier, *block[:index]])
                for index, inner in enumerate(block)
                if inner.lineno <= loop.line <= inner.end_lineno
            ]
    return None


@functools.lru_cache(maxsize=256)
def _syntax_tree(code: CodeType, file: str) -> ast.Module:
    """Only the code's own lines are parsed: a library's whole file would hold the GIL for long."""
    first = code.co_firstlineno
    last = max((end for _, end, _, _ in code.co_positions() if end), default=first)
    lines = linecache.getlines(file)[first - 1 : last]
    header = ["if True:\n"] if lines and lines[0][:1] in " \t" else []
    try:
        tree = parse("".join(header + lines))
    except (SyntaxError, ValueError, RecursionError, SystemError):
        return ast.Module([], [])
    return ast.increment_lineno(tree, first - 1 - len(header))


def changed_places(nodes: Sequence[ast.AST]) -> set[str]:
    """The variables and attributes, such as `self.x`, that this code assigns or stores items in."""
    return set().union(*map(_changed_by, nodes))


@functools.lru_cache(maxsize=1 << 14)
def _changed_by(node: ast.AST) -> frozenset[str]:
    stores = (x for x in names.walk([node]) if isinstance(getattr(x, "ctx", None), ast.Store))
    return frozenset(map(_place, stores))


def used_places(node: ast.AST) -> set[str]:
    return {_place(x) for x in ast.walk(node) if isinstance(x, ast.Name | ast.Attribute)}


def roots(places: Iterable[str]) -> set[str]:
    return {place.partition(".")[0] for place in places}


def _place(node: ast.AST) -> str:
    while isinstance(node, ast.Subscript):
        node = node.value
    if isinstance(node, ast.Attribute):
        return f"{_place(node.value)}.{node.attr}"
    return getattr(node, "id", "")


class ObservedExits(Exits):
    """The comparisons that can end an observed loop.

    It also looks inside `try`, and follows a status into the method that sets it.

    In `while solver.status == "running": solver.step()`, the comparison that matters is in `step`.
    """

    def __init__(self, loop: LoopStatement, variables: Mapping[str, Any]) -> None:
        """`variables` are those of the running loop."""
        self._loop, self._variables = loop, variables
        self.borrowed: set[ast.expr] = set()
        """The expressions that stand in a method."""
        self._bodies: dict[tuple[str, str], list[ast.stmt]] = {}
        self._known: dict[ast.expr, Any] = {}
        super().__init__(loop, finder(variables))
        del self._variables, self._find

    @functools.cached_property
    def watched(self) -> set[str]:
        """The names that the loop's ending depends on, in this iteration or a later one."""
        leaving = ast.Break, ast.Return, ast.Raise
        found = {*_used_by(self._loop.test)} if isinstance(self._loop, ast.While) else set()
        pending = dict(self._statements)
        exits = {node for node in pending if names.can_leave([node], leaving)}
        while due := [x for x in pending if x in exits or not found.isdisjoint(_touched(x))]:
            for node, path in [(node, pending.pop(node)) for node in due]:
                found.update(*(_used_by(test) for test, _ in path))
                found.update(() if isinstance(node, leaving) else _used_by(node))
        return found

    @functools.cached_property
    def fed_back(self) -> set[str]:
        """The variables whose next value depends on the last. A status that is polled is not."""
        sources: dict[str, set[str]] = {}
        for node, _ in self._statements:
            parts = [node.value] if isinstance(node, ast.Assign) else [node]
            for name in _touched(node):
                sources.setdefault(name, set()).update(*map(_used_by, parts))
        for middle, name in itertools.product(sources, repeat=2):
            if middle in sources[name]:
                sources[name] |= sources[middle]
        return {name for name, found in sources.items() if name in found}

    def _paths(
        self, block: Sequence[ast.stmt], path: BranchPath
    ) -> Iterator[tuple[ast.stmt, BranchPath]]:
        for node, tests in super()._paths(block, path):
            if isinstance(node, ast.Try):
                yield from self._paths([*node.body, *node.orelse, *node.finalbody], tests)
                for handler in node.handlers:
                    yield from self._paths(handler.body, (*tests, (ast.Constant(None), True)))
            else:
                yield node, tests

    def _logic(self, node: ast.expr, depth: int) -> Any:
        """One test lies on the paths to many exits, so it is worked out once."""
        if node not in self._known:
            self._known[node] = None  # A status that depends on itself tells nothing.
            self._known[node] = self._new_logic(node, depth)
        return self._known[node]

    def _new_logic(self, node: ast.expr, depth: int) -> Any:
        match node if depth < _MAX_DEPTH else None:
            case ast.Attribute() if (found := self._status(node, bool, depth + 1)) is not None:
                return found
            case ast.Compare(place, [op], [ast.Constant(value)]) if type(op) in _FLAG_TESTS:
                holds = functools.partial(_FLAG_TESTS[type(op)], value)
                found = self._status(place, holds, depth + 1)
                if found is not None or not self._is_quantity(place, value):
                    return found
        return super()._logic(node, depth)

    def _is_quantity(self, place: ast.expr, value: Any) -> bool:
        """A whole number that the loop does not compute from itself is a status code."""
        is_computed = not isinstance(place, ast.Name | ast.Attribute | ast.Subscript)
        is_fed_back = isinstance(place, ast.Name) and place.id in self.fed_back
        return type(value) is float or (type(value) is int and (is_computed or is_fed_back))

    def _status(self, place: ast.expr, holds: Callable[[Any], bool], depth: int) -> Any:
        """The logic of a test on a variable or an attribute that is only ever given literals."""
        settings = [*self._settings(place)]
        try:
            values = [ast.literal_eval(value or ast.Name("")) for value, _ in settings]
            current = read(place, self._variables)
        except (Unreadable, ValueError, TypeError):
            computed = settings[0][0] if holds is bool and len(settings) == 1 else None
            return self._logic(computed, depth) if computed else None
        if not (current is None or type(current) in (bool, int, str)):
            return None
        pairs = zip(values, settings, strict=True)
        paths = [path for value, (_, path) in pairs if holds(value) != holds(current)]
        turns = joined("or", [self._of_path(path, depth) for path in paths])
        return ["not", turns] if holds(current) and turns is not None else turns

    def _settings(self, place: ast.expr) -> Iterator[Setting]:
        yield from _settings_in(self._statements, place)
        if not (isinstance(place, ast.Attribute) and isinstance(place.value, ast.Name)):
            return
        holder = place.value.id
        for node, path in (x for x in self._statements if holder in _used_by(x[0])):
            for call in (part for part in names.walk([node]) if isinstance(part, ast.Call)):
                match call.func:
                    case ast.Attribute(ast.Name(name), method) if name == holder:
                        if (holder, method) not in self._bodies:
                            self._bodies[holder, method] = self._method_body(holder, method)
                        body = self._bodies[holder, method]
                        yield from _settings_in([*self._paths(body, path)], place)

    def _method_body(self, holder: str, name: str) -> list[ast.stmt]:
        """In the loop's terms: `self` has the holder's name, and other variables have none."""
        method = stored_attribute(type(self._variables.get(holder)), name)
        if type(method) is not FunctionType or not method.__code__.co_argcount:
            return []
        code, module = method.__code__, method.__globals__
        foreign = (x for x in code.co_names if module.get(x) is not self._variables.get(x))
        body = _borrowed_body(code, code.co_filename, holder, frozenset(foreign))
        self.borrowed.update(_expressions_in(*body))
        return body

    def _add(self, relation: str, operands: tuple[ast.expr, ...], node: ast.expr) -> int | None:
        is_foreign = any(name.startswith(".") for name in names.used_names(node))
        return None if is_foreign else super()._add(relation, operands, node)


@functools.lru_cache(maxsize=256)
def _borrowed_body(
    code: CodeType, file: str, holder: str, foreign: frozenset[str]
) -> list[ast.stmt]:
    found = ast.walk(_syntax_tree(code, file))
    definition = next((node for node in found if isinstance(node, ast.FunctionDef)), None)
    body = clone(definition).body if definition else []
    for node in (part for statement in body for part in ast.walk(statement)):
        if isinstance(node, ast.Name) and node.id == code.co_varnames[0]:
            node.id = holder
        elif isinstance(node, ast.Name) and (node.id in code.co_varnames or node.id in foreign):
            node.id = f".{node.id}"
    return body


@functools.lru_cache(maxsize=256)
def _expressions_in(*statements: ast.stmt) -> list[ast.expr]:
    return [x for node in statements for x in ast.walk(node) if isinstance(x, ast.expr)]


@functools.lru_cache(maxsize=256)
def simple_statements(loop: LoopStatement) -> list[ast.stmt]:
    """Those of a loop's body, at any depth, that hold no others."""
    return [x for x in names.walk(loop.body) if isinstance(x, ast.stmt) and not hasattr(x, "body")]


def _settings_in(
    statements: list[tuple[ast.stmt, BranchPath]], place: ast.expr
) -> Iterator[Setting]:
    text = _place(place)
    for node, path in statements:
        if text in _changed_by(node):
            is_plain = isinstance(node, ast.Assign) and any(
                not isinstance(x, ast.Subscript) and _place(x) == text for x in node.targets
            )
            yield (vars(node)["value"] if is_plain else None), path


_used_by = functools.lru_cache(maxsize=1 << 14)(names.used_names)


@functools.lru_cache(maxsize=1 << 14)
def _touched(node: ast.stmt) -> set[str]:
    """A call whose result is not used is there to change its receiver or its arguments."""
    calls = (part for part in names.walk([node]) if isinstance(part, ast.Expr))
    return roots(changed_places([node])).union(*map(names.used_names, calls))
