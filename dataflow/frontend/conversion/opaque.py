"""Runs what has no form in a graph as one op: Python's own compiler makes a function of it."""

import ast
import enum
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import CellType, FunctionType
from typing import Any

from dataflow.frontend.conversion import names, rules
from dataflow.frontend.conversion.activation import (
    RESULT,
    RETURNED,
    SKIPS,
    STOPS,
    Activation,
    CellVariable,
)
from dataflow.frontend.conversion.environment import is_code
from dataflow.frontend.conversion.purity import pure_result
from dataflow.frontend.conversion.sources import (
    SYNTAX_DIGEST,
    clone,
    compile_definition,
    syntax_digest,
)
from dataflow.frontend.conversion.symbolic_values import NONE, TRUE, Dynamic, Static, may_be_unbound
from dataflow.ops.base import Kernel, Verbatim
from dataflow.ops.definitions import ResultKind
from dataflow.ops.library import syntax, table


class Ending(enum.Enum):
    """How the statements ended, if not by `return`."""

    FELL_THROUGH = enum.auto()
    BROKE = enum.auto()
    CONTINUED = enum.auto()


_OURS = {
    "_df_unbound": CellType(syntax.UNBOUND),
    "_df_ending": CellType(Ending),
    "_df_check": CellType(lambda: None),
    "_df_error": CellType(NameError),
}
_ENDINGS = """
for _df_again in (False, True):
    if _df_again:
        return _df_ending.CONTINUED
    ...
    return _df_ending.FELL_THROUGH
return _df_ending.BROKE
"""
_AWAITING = (ast.Await, ast.AsyncFor, ast.AsyncWith)


_SYNTAX = {
    **dict.fromkeys([ast.Try, ast.TryStar], "a `try` statement"),
    **dict.fromkeys([ast.With, ast.AsyncWith], "a `with` block"),
    **dict.fromkeys([ast.ListComp, ast.SetComp, ast.DictComp], "this comprehension"),
    ast.Match: "a `match` statement",
    ast.AsyncFor: "an `async for`",
    ast.GeneratorExp: "a generator expression",
    ast.Call: "this call",
}


def _why(node: ast.expr | ast.stmt) -> str:
    kind = "expression" if isinstance(node, ast.expr) else "statement"
    return f"{_SYNTAX.get(type(node), f'this {kind}')} is left to Python"


def run_expression(node: ast.expr, activation: Activation) -> Dynamic:
    returning: list[ast.stmt] = [ast.copy_location(ast.Return(node), node)]
    result = pure_result(node, activation)
    if result is None:
        return _run(returning, node, activation, table.UNKNOWN).left_to_python(_why(node))
    used = sorted(names.used_names(node))
    items = [activation.load(name) for name in used]
    function = _compiled(returning, [node], used, {}, activation)
    kernel = Kernel(f"python.{_label(node)}", function, result=result)
    given = (Verbatim(x.value) if type(x) is Static else x for x in items)
    return activation.emit(kernel, *given).left_to_python(_why(node))


def make_function(
    node: ast.Lambda | ast.FunctionDef | ast.AsyncFunctionDef, at: Activation
) -> Dynamic:
    """The function object itself, for code that cannot inline it."""
    if isinstance(node, ast.Lambda):
        body: list[ast.stmt] = [ast.copy_location(ast.Return(node), node)]
    else:
        body = [node, *parse("return _df", node, node.name)]
    return _run(body, node, at, {"result": ResultKind.CLOSURE, "inert": True}, keeps_names=False)


def run_statements(statements: Sequence[ast.stmt], activation: Activation, why: str = "") -> None:
    first = statements[0]
    loop, broke = parse(_ENDINGS, first)
    prepared = clone if rules.current().unpolled_statements else _with_polls
    vars(loop)["body"][1:2] = map(prepared, statements)
    ending = _run([loop, broke], first, activation, table.UNKNOWN, own=statements)
    ending.left_to_python(why or _why(first))

    def leave(test: Dynamic, *flags: str) -> None:
        def set_flags() -> None:
            activation.variables.update(dict.fromkeys(flags, TRUE))
            if RETURNED in flags:
                activation.variables[RESULT] = ending

        activation.branch(test, set_flags, lambda: NONE)

    if names.can_leave(statements, (ast.Continue,)):
        leave(activation.emit(syntax.IS, ending, Static(Ending.CONTINUED)), SKIPS)
    if names.can_leave(statements, (ast.Break,)):
        leave(activation.emit(syntax.IS, ending, Static(Ending.BROKE)), SKIPS, STOPS)
    if names.can_leave(statements, (ast.Return,)):
        kind = activation.emit(syntax.TYPE, ending)
        leave(activation.emit(syntax.IS_NOT, kind, Verbatim(Ending)), SKIPS, STOPS, RETURNED)


def _run(
    body: list[ast.stmt],
    node: ast.expr | ast.stmt,
    activation: Activation,
    traits: dict[str, Any],
    *,
    own: Sequence[ast.stmt] | None = None,
    keeps_names: bool = True,
) -> Dynamic:
    """Emit the call, and take back the variables that it binds. `own` is the user's part."""
    bound = names.bound_names(own or body) if keeps_names else []
    used = set(bound).union(*map(names.used_names, own or body))
    used -= set() if keeps_names else {getattr(node, "name", "")}
    places = {name: place for name in sorted(used) if (place := activation.find(name)) is not None}
    boxes = {name: place.cell for name, place in places.items() if isinstance(place, CellVariable)}
    given = {name: place for name, place in places.items() if not isinstance(place, CellVariable)}
    kept = [name for name in bound if name in given]

    if kept:
        (guard,) = parse("try: ...\nfinally: ...", node)
        saves = [_save(name, index, node) for index, name in enumerate(kept)]
        vars(guard).update(body=body, finalbody=saves)
        body = [guard]
    for name in (name for name, item in given.items() if may_be_unbound(item)):
        body[:0] = parse("if _df is _df_unbound: del _df", node, name)
    if shared := [name for name in bound if name in boxes]:
        body.insert(0, ast.copy_location(ast.Nonlocal(shared), node))
    if module_names := [name for name in bound if name not in places]:
        body.insert(0, ast.copy_location(ast.Global(module_names), node))

    parameters = [*given, *["_df_kept"] * bool(kept)]
    is_async = awaits(body) or (keeps_names and _uses_asyncio(own or body, activation))
    function = _compiled(body, own or [node], parameters, boxes, activation, is_async=is_async)
    cells = [cell for cell in boxes.values() if isinstance(cell, Dynamic)]
    saved = [activation.emit(syntax.DISPLAY, [syntax.UNBOUND] * len(kept))] if kept else []
    label = _label(node) if keeps_names else "function"
    kernel = Kernel(f"python.{label}", function, is_async=is_async, **traits)
    result = activation.emit(kernel, *cells, *given.values(), *saved)
    for index, name in enumerate(kept):
        value = activation.emit(table.OPERATORS["getitem"], *saved, index)
        is_doubtful = may_be_unbound(given[name]) or name in activation.names.deleted
        activation.variables[name] = replace(value, may_be_unbound=is_doubtful)
    return result


def _compiled(
    body: list[ast.stmt],
    own: Sequence[ast.expr | ast.stmt],
    parameters: list[str],
    boxes: dict[str, Dynamic | CellType],
    activation: Activation,
    *,
    is_async: bool = False,
) -> Callable[..., Any]:
    """A function of the cells that the graph makes, and then of the parameters.

    `own` is the user's part of the body.
    """
    node = own[0]
    (definition,) = parse(f"{'async ' * is_async}def opaque(): ...", node)
    assert isinstance(definition, ast.FunctionDef | ast.AsyncFunctionDef)
    definition.args.args = [ast.copy_location(ast.arg(name), node) for name in parameters]
    definition.body = body
    callee = activation.callee
    # The observer reads a loop's source from there on, to find where its counter starts.
    definition.lineno = min(callee.code.co_firstlineno, definition.lineno)
    code = compile_definition(definition, [*boxes, *_OURS], callee.code).replace(
        co_name=callee.name
    )
    fixed = _OURS | {name: cell for name, cell in boxes.items() if not isinstance(cell, Dynamic)}
    made, module = [name for name in boxes if name not in fixed], callee.globals

    def with_cells(*cells: CellType) -> FunctionType:
        every = fixed | dict(zip(made, cells, strict=True))
        return FunctionType(code, module, closure=tuple(every[name] for name in code.co_freevars))

    function: Callable[..., Any] = with_cells(*(CellType() for _ in made))
    vars(function)[SYNTAX_DIGEST] = syntax_digest(own)
    if not made:
        return function
    wrapper = lambda *args: with_cells(*args[: len(made)])(*args[len(made) :])  # noqa: E731
    vars(wrapper)["__wrapped__"] = function  # A checkpoint looks there for what the code uses.
    return wrapper


def parse(template: str, place: ast.expr | ast.stmt, name: str = "_df") -> list[ast.stmt]:
    """Our own statements, on the user's line, with `name` in place of `_df`."""
    tree = ast.parse(template)
    for node in ast.walk(tree):
        ast.copy_location(node, place)
        if isinstance(node, ast.Name) and node.id == "_df":
            node.id = name
    return tree.body


def _save(name: str, index: int, place: ast.expr | ast.stmt) -> ast.stmt:
    return parse(f"try: _df_kept[{index}] = _df\nexcept _df_error: pass", place, name)[0]


def _with_polls(statement: ast.stmt) -> ast.stmt:
    """The calls do nothing. They give the op the bytecode by which an old checkpoint knows it."""
    statement = clone(statement)
    for node in list(names.walk([statement])):
        if isinstance(node, ast.For | ast.While):
            node.body[:0] = parse("_df_check()", node)
    return statement


def awaits(body: Sequence[ast.stmt]) -> bool:
    nodes = names.walk(body)
    return any(isinstance(node, _AWAITING) or getattr(node, "is_async", 0) for node in nodes)


def _uses_asyncio(body: Sequence[ast.stmt], activation: Activation) -> bool:
    """Such code works only on the event loop's own thread, even if it awaits nothing."""
    used = set().union(*map(names.used_names, body)) if activation.is_async else set()
    places = {name: activation.find(name) for name in used}
    values = [place.value for place in places.values() if isinstance(place, Static)]
    values += [activation.callee.globals.get(name) for name in used if places[name] is None]
    return any(map(syntax.is_of_asyncio, filter(is_code, values)))


def _label(node: ast.AST) -> str:
    return type(node).__name__.lower()
