"""Writes out the test that a helper makes, in the terms of the loop that calls it.

With `def close(a, b): return abs(a - b) < 1e-9`, the call `close(x, old)` becomes
`abs(x - old) < 1e-9`. The result is only read for its comparisons, and is never run.
"""

import ast
import builtins
import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from dataflow.frontend.conversion import names
from dataflow.frontend.conversion.activation import Callee, NodePath
from dataflow.frontend.conversion.environment import ABSENT, stored_attribute
from dataflow.frontend.conversion.sources import Definition, find_definition
from dataflow.values.ownership import is_users

_MAX_STATEMENTS = 12

Bindings = dict[str, ast.expr]


def path_of(node: ast.expr) -> NodePath:
    """The calls that lead into the helper that an expression is from, and then its original."""
    path: NodePath = vars(node).get("path", (node,))
    return path


def value_of(node: ast.Name, find: Callable[[str], Any]) -> Any:
    """What a name stands for now, or `ABSENT`. `find` knows the names of the loop itself."""
    value = vars(node).get("find", find)(node.id)
    return vars(builtins).get(node.id, ABSENT) if value is ABSENT else value


def look_up(node: ast.expr, find: Callable[[str], Any]) -> Any:
    """The same for a dotted name."""
    if isinstance(node, ast.Attribute) and (holder := look_up(node.value, find)) is not ABSENT:
        return stored_attribute(holder, node.attr)
    return value_of(node, find) if isinstance(node, ast.Name) else ABSENT


def written_out(node: ast.Call | ast.Attribute, find: Callable[[str], Any]) -> ast.expr | None:
    """What a call or a property gives, if that is a short function of the user's."""
    named = node.func if isinstance(node, ast.Call) else node
    function, args = look_up(named, find), [*getattr(node, "args", ())]
    if function is ABSENT and isinstance(named, ast.Attribute):
        function = inspect.getattr_static(type(look_up(named.value, find)), named.attr, None)
        if (type(function) is property) == isinstance(node, ast.Call):
            return None
        function, args = getattr(function, "fget", function), [named.value, *args]
    elif not isinstance(node, ast.Call):
        return None
    return result_of(function, node, args)


def result_of(function: Any, call: ast.expr, args: list[ast.expr] | None = None) -> ast.expr | None:
    """What such a function gives. Without `args`, it is in the terms of its own parameters."""
    if type(function) is FunctionType:
        function = vars(function).get("__wrapped__", function)
    if type(function) is FunctionType and is_users(function.__module__):
        definition = find_definition(function)
    else:
        definition = function.definition if type(function) is Callee else None
    if definition is None:
        return None
    given, body = {} if args is None else _bind(definition, args, call), names.body_of(definition)
    if given is None or sum(isinstance(x, ast.stmt) for x in names.walk(body)) > _MAX_STATEMENTS:
        return None
    return _Helper(function, definition, path_of(call)).result(body, given)


def _bind(definition: Definition, args: list[ast.expr], call: ast.expr) -> Bindings | None:
    taken, keywords = definition.args, getattr(call, "keywords", ())
    if any(isinstance(x, ast.Starred) for x in args) or any(x.arg is None for x in keywords):
        return None
    positional = [*taken.posonlyargs, *taken.args]
    defaults = [
        *zip(positional[::-1], taken.defaults[::-1], strict=False),
        *zip(taken.kwonlyargs, taken.kw_defaults, strict=True),
    ]
    return {
        **{parameter.arg: x for parameter, x in defaults if isinstance(x, ast.Constant)},
        **{parameter.arg: x for parameter, x in zip(positional, args, strict=False)},
        **{keyword.arg: keyword.value for keyword in keywords},
    }


class _Helper:
    def __init__(self, function: Any, definition: Definition, calls: NodePath) -> None:
        self._function, self._calls = function, calls
        self._own = {
            *names.parameters_of(definition),
            *names.bound_names(names.body_of(definition)),
        }

    def result(self, block: Sequence[ast.stmt], known: Bindings) -> ast.expr | None:
        """What these statements return. `known` has the expressions of the helper's variables."""
        for index, node in enumerate(block):
            match node:
                case ast.Return(value):
                    result: ast.expr = self._spelled(value or ast.Constant(None), known)
                    return result
                case ast.Assign([ast.Name(name)], value):
                    known = known | {name: self._spelled(value, known)}
                case ast.If(test, body, orelse) if names.can_leave([node], (ast.Return,)):
                    yes, no = (
                        self.result([*x, *block[index + 1 :]], known) for x in (body, orelse)
                    )
                    return yes and no and ast.IfExp(self._spelled(test, known), yes, no)
                case _ if names.can_leave([node], (ast.Return,)):
                    return None
                case _:
                    bound = names.bound_names([node])
                    known = {name: x for name, x in known.items() if name not in bound}
        return ast.Constant(None)

    def _spelled(self, node: Any, known: Bindings) -> Any:
        if isinstance(node, list):
            return [self._spelled(item, known) for item in node]
        if not isinstance(node, ast.AST):
            return node
        if isinstance(node, ast.Name) and node.id in known:
            return known[node.id]
        made = copy.copy(node)
        for field, value in ast.iter_fields(node):
            setattr(made, field, self._spelled(value, known))
        vars(made)["path"] = (*self._calls, node)
        if isinstance(node, ast.Name) and node.id in self._own:
            vars(made)["find"] = lambda name: ABSENT
        elif isinstance(node, ast.Name) and type(self._function) is FunctionType:
            vars(made)["find"] = functools.partial(_outer_value, self._function)
        return made


def _outer_value(function: FunctionType, name: str) -> Any:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if name in cells:
        return stored_attribute(cells[name], "cell_contents")
    return function.__globals__.get(name, ABSENT)
