"""Finds a function's syntax tree, and makes sure that it is the code that would run."""

import __future__

import ast
import copy
import dis
import functools
import inspect
import linecache
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any, TypeVar, cast

from dataflow.forks import fork_safe_lock
from dataflow.frontend.conversion.packages import module_package
from dataflow.ops.compiling import compile_module, parse
from dataflow.values.digest import fingerprint
from dataflow.values.ownership import is_library_file

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Tree = TypeVar("Tree", bound=ast.AST)

SYNTAX_DIGEST = "__dataflow_syntax__"
"""The attribute that stands in for the source of a function that conversion has made."""

compiling = fork_safe_lock()
"""Two threads in Python 3.11's `ast` at once can raise `SystemError`."""

# These depend on what else the file holds, such as which names it imports.
_INCIDENTAL = {"NOP", "PUSH_NULL", "EXTENDED_ARG"}


@functools.lru_cache(maxsize=1024)
def _text(code: CodeType, file: str) -> str:
    linecache.checkcache(file)
    return "".join(linecache.getlines(file))


def read_source(function: FunctionType) -> str:
    """The text of the function's file. It is remembered, as the file may be edited later."""
    code = function.__code__
    linecache.lazycache(code.co_filename, function.__globals__)
    return _text(code, code.co_filename)


def find_definition(function: FunctionType) -> Definition | None:
    """`None` if there is no source, or if it has changed since it was imported."""
    return _definition(function.__code__, read_source(function))


@functools.lru_cache(maxsize=1024)
def _definition(code: CodeType, text: str) -> Definition | None:
    for node, class_name in _definitions_at(text, code.co_firstlineno):
        if getattr(node, "name", "<lambda>") != code.co_name:
            continue
        node = clone(node)
        for part in ast.iter_child_nodes(node) if class_name else ():
            _mangle(part, class_name)
        try:
            compiled = compile_definition(node, code.co_freevars, code)
        except SyntaxError:
            continue
        if _is_rewritten_by_pytest(code) or [*_essence(compiled)] == [*_essence(code)]:
            _spell_out_super(node, code)
            return node
    return None


@functools.lru_cache(maxsize=16)
def _tree(text: str) -> ast.AST:
    try:
        return parse(text)
    except (SyntaxError, ValueError):
        return parse("")


def _definitions_at(text: str, line: int) -> Iterator[tuple[Definition, str]]:
    """Those that start on a line, each with the name of the class around it."""
    pending = [(_tree(text), "")]
    for node, class_name in pending:
        parts = node, *getattr(node, "decorator_list", ())
        first = min(getattr(part, "lineno", 0) for part in parts)
        if isinstance(node, Definition) and first == line:
            yield node, class_name
        if first <= line <= (getattr(node, "end_lineno", None) or line):
            inner = node.name.lstrip("_") if isinstance(node, ast.ClassDef) else class_name
            pending += ((child, inner) for child in ast.iter_child_nodes(node))


def code_digest(function: FunctionType) -> str:
    """What tells a function's code from others, in any version of Python if it has its source.

    A library's function counts by its name alone, so that the library may be upgraded.
    """
    if digest := vars(function).get(SYNTAX_DIGEST):
        return str(digest)
    code = function.__code__
    if module_package(function.__globals__) == "dataflow" or is_library_file(code.co_filename):
        wrapped = getattr(function, "__wrapped__", None)
        return code_digest(wrapped) if type(wrapped) is FunctionType else code.co_name
    with compiling:
        definition = find_definition(function)
    if definition is None:
        return fingerprint([*instructions(code)])
    arguments = [x.arg for x in ast.walk(definition.args) if isinstance(x, ast.arg)]
    body = definition.body if isinstance(definition.body, list) else [definition.body]
    return fingerprint([arguments, syntax_digest(body)])


def syntax_digest(nodes: Sequence[ast.AST]) -> str:
    """Empty fields do not count, as each version of Python adds some."""

    def shape(value: Any) -> Any:
        is_node = isinstance(value, ast.AST)
        return [*map(shape, value)] if type(value) is list else is_node or repr(value)

    rows = (
        (
            type(node).__name__,
            [(k, shape(x)) for k, x in ast.iter_fields(node) if x not in (None, [])],
        )
        for root in nodes
        for node in ast.walk(root)
    )
    return fingerprint(repr([*rows]))


def instructions(code: CodeType) -> Iterator[Any]:
    """The bytecode, names and constants of some code, without its lines."""
    yield code.co_code, code.co_names
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from instructions(constant)
        else:
            yield sorted(map(repr, constant)) if type(constant) is frozenset else repr(constant)


def clone(tree: Tree) -> Tree:
    """A deep copy that needs no stack: a long sum is a deep tree."""
    copies: list[Any] = [copy.copy(tree)]

    def copied(value: Any) -> Any:
        if type(value) is list:
            return [*map(copied, value)]
        if isinstance(value, ast.AST):
            original, value = value, type(value).__new__(type(value))
            vars(value).update(vars(original))
            copies.append(value)
        return value

    for node in copies:
        vars(node).update({field: copied(value) for field, value in ast.iter_fields(node)})
    return cast(Tree, copies[0])


def compile_definition(node: Definition, free: Sequence[str], like: CodeType) -> CodeType:
    """The code of a function that has these free variables, in the file of `like`."""
    node = copy.copy(node)
    node.args = copy.copy(node.args)
    node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    if not isinstance(node, ast.Lambda):
        node.decorator_list, node.name = [], "<converted>"
        vars(node)["type_params"] = []
    outer: Any = ast.parse("def outer(): pass")
    outer.body[0].args.args = [ast.arg(name) for name in free]
    outer.body[0].body = [ast.Expr(node) if isinstance(node, ast.Lambda) else node]
    flags = like.co_flags & __future__.annotations.compiler_flag
    module = compile_module(ast.fix_missing_locations(outer), like.co_filename, flags)
    return [*_inner_code(next(_inner_code(module)))][-1]


def _inner_code(code: CodeType) -> Iterator[CodeType]:
    return (constant for constant in code.co_consts if type(constant) is CodeType)


def _is_rewritten_by_pytest(code: CodeType) -> bool:
    return "@pytest_ar" in code.co_names or any(map(_is_rewritten_by_pytest, _inner_code(code)))


def _essence(code: CodeType) -> Iterator[Any]:
    yield code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    for instruction in dis.get_instructions(code):
        name, value = instruction.opname.replace("LOAD_METHOD", "LOAD_ATTR"), instruction.argval
        if type(value) is CodeType:
            # A class's body holds its qualified name, which depends on where it was compiled.
            yield from _essence(value) if value.co_flags & inspect.CO_OPTIMIZED else ()
        elif name not in _INCIDENTAL:
            is_jump = instruction.opcode in dis.hasjrel
            yield name, None if is_jump else value if type(value) is frozenset else repr(value)


def _mangle(node: ast.AST, class_name: str) -> None:
    """Rename `__private` as the compiler does inside a class."""

    def mangled(name: Any) -> Any:
        is_private = name and name.startswith("__") and not name.endswith("__")
        return f"_{class_name}{name}" if is_private else name

    if isinstance(node, ast.Global | ast.Nonlocal):
        node.names = [*map(mangled, node.names)]
    for field in () if isinstance(node, ast.keyword) else ("id", "attr", "arg", "name"):
        if type(getattr(node, field, None)) is str:
            setattr(node, field, mangled(getattr(node, field)))
    for child in () if isinstance(node, ast.ClassDef) else ast.iter_child_nodes(node):
        _mangle(child, class_name)


def _spell_out_super(node: Definition, code: CodeType) -> None:
    """`super()` finds its arguments in its caller's frame, which a graph does not have."""
    pending: list[ast.AST] = [node] if "__class__" in code.co_freevars and code.co_argcount else []
    for part in pending:
        if isinstance(part, ast.Call) and ast.unparse(part) == "super()":
            names = "__class__", code.co_varnames[0]
            part.args = [ast.copy_location(ast.Name(name, ast.Load()), part) for name in names]
        pending += (c for c in ast.iter_child_nodes(part) if not isinstance(c, ast.ClassDef))
