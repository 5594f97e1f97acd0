"""What functions, classes and modules consist of, and which variables their code refers to.

The user's code counts by its syntax and by all that it leads to. A library's counts by its name.
"""

import ast
import builtins
import contextlib
import dis
import enum
import functools
import inspect
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    ModuleType,
)
from typing import Any, NamedTuple

from dataflow.frontend.conversion.packages import package_of
from dataflow.frontend.conversion.sources import (
    SYNTAX_DIGEST,
    code_digest,
    compiling,
    find_definition,
    instructions,
    syntax_digest,
)
from dataflow.values.instance_types import loaded
from dataflow.values.ownership import is_library_file, is_library_module, is_users

_READS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_WRITES = ("STORE_GLOBAL", "DELETE_GLOBAL")
_ATTRIBUTE_USES = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR")
_REFLECTION = frozenset(["eval", "exec", "globals"])
_ADDING = ("add", "append", "extend")
_BOOKKEEPING = (
    "_abc_impl",
    "_is_protocol",
    "_is_runtime_protocol",
    "__annotate_func__",
    "__annotate__",
)
_FIELD_TABLES = ("__dataclass_fields__", "__pydantic_fields__", "__attrs_attrs__")
_NO_DEFAULT = ("_MISSING_TYPE", "PydanticUndefinedType", "_Nothing")
_NAMED_TUPLE_METHODS = ("__new__", "_asdict", "_make", "_replace")


def is_users_function(function: FunctionType) -> bool:
    is_ours = package_of(function) == "dataflow" and SYNTAX_DIGEST not in vars(function)
    return not (is_ours or is_library_file(function.__code__.co_filename))


def counts_by_name(code: Any) -> bool:
    """Whether a function, a class or a module is a library's, and the same in every process."""
    if isinstance(code, ModuleType):
        return is_library_module(code)
    if isinstance(code, type):
        return not is_users(code.__module__)
    if is_users_function(code):
        return False
    is_public = loaded(str(code.__module__), code.__qualname__) is code
    return (is_public and not is_users(code.__module__)) or not (code.__closure__ or vars(code))


def name_of(code: Any) -> str:
    """What tells a function, a class or a module from others, apart from what it holds.

    It leaves out the user's modules, as a script is `__main__` only to itself, and a library's
    inner ones, which an upgrade may move.
    """
    if isinstance(code, ModuleType):
        return code.__name__ if is_library_module(code) else "module"
    if isinstance(code, type):
        package = "" if is_users(code.__module__) else code.__module__.partition(".")[0]
        return f"{package} {code.__qualname__}"
    if is_users_function(code):
        return code_digest(code)
    if package_of(code) == "dataflow":
        return "dataflow"
    body = [*instructions(code.__code__)] if code.__code__.co_name == "<lambda>" else ""
    name = code.__qualname__ if counts_by_name(code) else code.__code__.co_qualname
    return f"{package_of(code)} {name} {body}"


def namespace_of(code: Any) -> dict[str, Any]:
    """The attributes that the user has given to a function, a class or a module."""
    names = dict(vars(code))
    if isinstance(code, enum.EnumType):
        names = {k: x for k, x in names.items() if _is_special(k) or not k.endswith("_")}
        names |= code.__members__
    is_class = isinstance(code, type)
    generated = _NAMED_TUPLE_METHODS if is_class and "_fields" in names else ()
    return {
        name: item
        for name, item in sorted(names.items())
        if name not in (*_BOOKKEEPING, *generated)
        and type(item) not in (GetSetDescriptorType, MemberDescriptorType)
        and (not _is_special(name) or (is_class and _is_written_method(item)))
    }


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _is_written_method(item: Any) -> bool:
    """Those that Python generates, as for a dataclass, differ between its versions."""
    function = inspect.unwrap(item) if callable(item) or type(item) is classmethod else None
    if type(function) is not FunctionType:
        return callable(function) and not inspect.isbuiltin(function)
    return is_users_function(function) and "__create_fn__" not in function.__code__.co_qualname


def members_of(code: Any) -> dict[str, Any]:
    """All that a function, a class or a module holds, but for the variables that it refers to."""
    if counts_by_name(code):
        return {}
    if isinstance(code, ModuleType):
        return namespace_of(code)
    if isinstance(code, type):
        bases = {f"base {i}": base for i, base in enumerate([type(code), *code.__bases__])}
        return namespace_of(code) | dict(_defaults_of(code)) | bases
    wrapped = {"__wrapped__": vars(code).get("__wrapped__")}
    if _is_only_a_wrapper(code):
        return wrapped | {"registry": vars(code).get("registry")}
    defaults = {"__defaults__": code.__defaults__, "__kwdefaults__": code.__kwdefaults__}
    return namespace_of(code) | wrapped | defaults


def _defaults_of(kind: type) -> Iterator[tuple[str, Any]]:
    """What a generated `__init__` was made from, in the order of its parameters."""
    for table in filter(None, map(vars(kind).get, _FIELD_TABLES)):
        fields = table if isinstance(table, Mapping) else {field.name: field for field in table}
        for name, field in fields.items():
            defaults = (getattr(field, part, None) for part in ("default", "default_factory"))
            # A marker for "no default" differs between the versions of its library.
            for index, default in enumerate(defaults):
                is_marker = type(default).__name__ in _NO_DEFAULT
                yield f"field {name} {index}", None if is_marker else default


def _is_only_a_wrapper(function: FunctionType) -> bool:
    """Ours, or a generic function. Their cells hold caches."""
    is_generic = function.__code__.co_qualname.startswith("singledispatch.")
    return not is_users_function(function) and (is_generic or package_of(function) == "dataflow")


def cells_of(function: FunctionType) -> list[tuple[str, Any]]:
    if counts_by_name(function) or _is_only_a_wrapper(function):
        return []
    return [*zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)]


def inner_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield constant
            yield from inner_code(constant)


class _Uses(NamedTuple):
    paths: list[tuple[str, ...]]
    """Each global with the attributes that follow it, as ("np", "linalg", "norm")."""
    assigned: set[str]
    imports: list[tuple[int, str]]
    strings: set[str]


@functools.lru_cache(maxsize=4096)
def _uses(outermost: CodeType) -> _Uses:
    paths: list[list[str]] = []
    uses = _Uses([], set(), [], set())
    for code in [outermost, *inner_code(outermost)]:
        steps = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
        uses.strings.update(x for x in code.co_consts if type(x) is str)
        path: list[str] = []
        for index, step in enumerate(steps):
            if step.opname in _ATTRIBUTE_USES:
                path.append(step.argval)
                continue
            path = []
            if step.opname in _READS + _WRITES:
                paths.append(path := [step.argval])
                uses.assigned.update(path if step.opname in _WRITES else ())
            elif step.opname == "IMPORT_NAME":
                level, names = (x.argval for x in steps[index - 2 : index])
                inner = [f"{step.argval}.{name}".lstrip(".") for name in names or ()]
                uses.imports.extend((level, name) for name in [step.argval, *inner])
    uses.paths.extend(sorted({tuple(path) for path in paths if path[0].isidentifier()}))
    return uses


def globals_of(function: FunctionType) -> Iterator[tuple[dict[str, Any], str]]:
    """The globals that a function of the user's names, in its module or another of theirs."""
    uses, own = _uses(function.__code__), function.__globals__
    for name, *attributes in uses.paths:
        names = own
        if name not in own and name not in uses.assigned and hasattr(builtins, name):
            if name in _REFLECTION:
                yield from ((own, x) for x in sorted(own) if _may_be_looked_up(own[x], x, uses))
            continue
        while attributes and _is_users_module(names.get(name)):
            names, name = vars(names[name]), attributes.pop(0)
        if not (_is_special(name) or is_library_module(names.get(name))):
            yield names, name


def libraries_of(function: FunctionType) -> Iterator[str]:
    """The dotted names of what a function imports, and takes from libraries' modules."""
    uses = _uses(function.__code__)
    yield from (name for level, name in uses.imports if not level)
    for name, *attributes in uses.paths:
        value = function.__globals__.get(name)
        while attributes and _is_users_module(value):
            value = vars(value).get(attributes.pop(0))
        if is_library_module(value):
            yield ".".join([library_of(value), *attributes])


def library_of(value: Any) -> str:
    """The dotted name of the library's code that a value is, or is an instance of. Else empty."""
    if isinstance(value, ModuleType):
        return value.__name__ if is_library_module(value) else ""
    is_code = issubclass(type(value), type | FunctionType | BuiltinFunctionType)
    return _library_name(value.__module__ if is_code else type(value).__module__)


@functools.lru_cache(maxsize=1024)
def _library_name(module: str | None) -> str:
    return "" if is_users(module) else f"{module}.code"


def _may_be_looked_up(value: Any, name: str, uses: _Uses) -> bool:
    """A guess for code that finds globals by their names: all code, and what it spells out."""
    is_spelled = name in uses.strings and not _is_special(name)
    return is_spelled or (isinstance(value, FunctionType | type) and not counts_by_name(value))


def _is_users_module(value: Any) -> bool:
    return isinstance(value, ModuleType) and not is_library_module(value)


def imports_of(function: FunctionType) -> Iterator[tuple[str, str]]:
    """The user's modules that a function imports as it runs, each with a digest of its file."""
    package = str(function.__globals__.get("__package__") or "").split(".")
    for level, name in _uses(function.__code__).imports:
        parts = [*(package[: len(package) - level + 1] if level else ()), *name.split(".")]
        parts = [*filter(None, parts)]
        if (path := _users_file(parts)) is not None:
            with contextlib.suppress(OSError, SyntaxError, ValueError), compiling:
                yield ".".join(parts), syntax_digest(ast.parse(path.read_bytes()).body)


def _users_file(parts: list[str]) -> Path | None:
    """Where a module is, which is found without importing it."""
    if not parts or is_library_module(sys.modules.get(parts[0])):
        return None
    folders, origin = sys.path, None
    for part in parts:
        if (spec := PathFinder.find_spec(part, folders)) is None:
            return None
        folders, origin = [*(spec.submodule_search_locations or ())], spec.origin
    return Path(origin) if origin and not is_library_file(origin) else None


def only_added_to(function: FunctionType) -> set[str]:
    """The outer variables that a function never reads, as in `calls.append(x)` or `count += 1`."""
    with compiling:
        definition = find_definition(function)
    nodes = [*ast.walk(definition)] if definition else []
    targets: set[ast.expr] = set()
    for node in nodes:
        match node:
            case ast.Call(ast.Attribute(target, method)) if method in _ADDING:
                targets.add(target)
            case ast.AugAssign(target, ast.Add()):
                targets.add(target.value if isinstance(target, ast.Subscript) else target)
    names = [node for node in nodes if isinstance(node, ast.Name)]
    return {x.id for x in names} - {x.id for x in names if x not in targets}
