"""Python's rules of scope: which names a piece of code binds, uses and captures."""

import ast
from collections.abc import Callable, Iterable, Iterator

from dataflow.frontend.conversion.sources import Definition

Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
LoopSyntax = ast.For | ast.AsyncFor | ast.While

_EAGER = frozenset(["all", "any", "dict", "list", "max", "min", "set", "sorted", "sum", "tuple"])
_NAMED = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.ExceptHandler)


def body_of(definition: Definition) -> list[ast.stmt]:
    if isinstance(definition, ast.Lambda):
        return [ast.copy_location(ast.Return(definition.body), definition.body)]
    return definition.body


def parameters_of(definition: Definition) -> list[str]:
    given = definition.args
    every = [*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg]
    return [parameter.arg for parameter in every if parameter]


def _children(node: ast.AST) -> Iterable[ast.AST]:
    """Those that run in the node's own scope, or in that of a comprehension."""
    if type(node) in (ast.Name, ast.Constant):
        return ()
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, Definition | ast.ClassDef):
        inner = {*map(id, node.body if isinstance(node.body, list) else [node.body])}
        return [child for child in children if id(child) not in inner]
    return children


def walk(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Like `ast.walk`, but it stays out of the bodies of functions and classes."""
    pending = list(nodes)
    for node in pending:
        yield node
        pending += _children(node)


def _bindings(nodes: Iterable[ast.AST]) -> Iterator[tuple[str, ast.AST]]:
    found = list(walk(nodes))
    targets = (ast.walk(node.target) for node in found if isinstance(node, ast.comprehension))
    private = {id(part) for target in targets for part in target}
    for node in found:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            yield from [] if id(node) in private else [(node.id, node)]
        elif isinstance(node, (*_NAMED, ast.MatchAs, ast.MatchStar)) and node.name:
            yield node.name, node
        elif isinstance(node, ast.MatchMapping) and node.rest:
            yield node.rest, node
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0], node


def bound_names(nodes: Iterable[ast.AST]) -> list[str]:
    """In the order of the source."""
    found = sorted(_bindings(nodes), key=lambda pair: _start(pair[1]))
    return list(dict.fromkeys(name for name, _ in found))


def declared(nodes: Iterable[ast.AST], kind: type[ast.Global | ast.Nonlocal]) -> set[str]:
    return {name for node in nodes if isinstance(node, kind) for name in node.names}


def used_names(node: ast.AST) -> set[str]:
    """The names of the scope around a node that it, or a function inside it, refers to."""
    if isinstance(node, ast.Name):
        return {node.id}
    if isinstance(node, Comprehension):
        targets = (ast.walk(generator.target) for generator in node.generators)
        own = {part.id for target in targets for part in target if isinstance(part, ast.Name)}
        inside = set().union(*map(used_names, ast.iter_child_nodes(node)))
        return inside - own | used_names(node.generators[0].iter)
    names = set().union(*map(used_names, _children(node)))
    if isinstance(node, ast.ClassDef):
        names.update(*map(used_names, node.body))
    elif isinstance(node, Definition):
        body = body_of(node)
        shared = declared(walk(body), ast.Nonlocal)
        own = {*parameters_of(node), *bound_names(body), *declared(walk(body), ast.Global)}
        names |= set().union(*map(used_names, body)) - own | shared
    return names


def can_leave(nodes: Iterable[ast.AST], kinds: tuple[type, ...]) -> bool:
    """Whether this code holds a `return`, or a `break` or `continue` for a loop around it."""
    for node in nodes:
        if isinstance(node, kinds):
            return True
        if isinstance(node, LoopSyntax):
            inside = (ast.Return,) if ast.Return in kinds else ()
            if can_leave(node.body, inside) or can_leave(node.orelse, kinds):
                return True
        elif not isinstance(node, ast.expr) and can_leave(_children(node), kinds):
            return True
    return False


class Names:
    """The variables of one function."""

    def __init__(self, definition: Definition, is_builtin: Callable[[str], bool]) -> None:
        body = body_of(definition)
        nodes = list(walk(body))
        self.globals = declared(nodes, ast.Global)
        shared = self.globals | declared(nodes, ast.Nonlocal)
        self.locals = {*parameters_of(definition), *bound_names(body)} - shared
        self.rebound = shared.intersection(bound_names(body))
        inside = list(ast.walk(definition))
        self.deleted = {node.name for node in inside if isinstance(node, ast.ExceptHandler)}
        self.deleted |= {n.id for n in inside if isinstance(n, ast.Name) and type(n.ctx) is ast.Del}
        self._is_builtin = is_builtin
        self.boxed = self._find_boxed(body, nodes)
        """Those that may change after a closure has captured them. They live in real cells."""

    def consumed_at_once(self, call: ast.Call) -> list[ast.expr]:
        """The generator and the key function in a call such as `max(... for ..., key=lambda)`."""
        name = call.func.id if isinstance(call.func, ast.Name) else ""
        if name not in _EAGER or name in self.locals or not self._is_builtin(name):
            return []
        keys = [k.value for k in call.keywords if k.arg == "key" and name != "dict"]
        return [
            *(
                arg
                for arg in call.args
                if isinstance(arg, ast.GeneratorExp) and len(call.args) == 1
            ),
            *(key for key in keys if isinstance(key, ast.Lambda)),
        ]

    def _find_boxed(self, body: list[ast.stmt], nodes: list[ast.AST]) -> set[str]:
        calls = (node for node in nodes if isinstance(node, ast.Call))
        at_once = {id(part) for call in calls for part in self.consumed_at_once(call)}
        deferred = (Definition, ast.ClassDef, ast.GeneratorExp)
        closures = [n for n in nodes if isinstance(n, deferred) and id(n) not in at_once]
        if not closures:
            return set()
        # A statement binds its targets last, so a closure anywhere in it may come first.
        simple = [n for n in nodes if isinstance(n, ast.stmt) and not hasattr(n, "body")]
        ends = {id(part): _end(statement) for statement in simple for part in ast.walk(statement)}
        latest: dict[str, tuple[int, int]] = {}
        for name, node in _bindings(body):
            end = ends.get(id(node)) or _end(node)
            latest[name] = max(end, latest.get(name, end))
        loops = [node for node in nodes if isinstance(node, LoopSyntax)]
        boxed = set()
        for closure in closures:
            around = (_start(loop) for loop in loops if _end(loop) >= _end(closure))
            since = min([_start(closure), *around])
            boxed |= {name for name in used_names(closure) if latest.get(name, since) > since}
            boxed |= declared(ast.walk(closure), ast.Nonlocal)
        walruses = (
            n.target.id for c in closures for n in walk([c]) if isinstance(n, ast.NamedExpr)
        )
        return boxed.union(walruses) & self.locals


def _start(node: ast.AST) -> tuple[int, int]:
    return vars(node)["lineno"], vars(node)["col_offset"]


def _end(node: ast.AST) -> tuple[int, int]:
    return vars(node)["end_lineno"], vars(node)["end_col_offset"]
