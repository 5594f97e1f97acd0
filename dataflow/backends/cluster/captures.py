"""What a function takes from outside itself, read from its bytecode."""

import dis
import functools
import re
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from dataflow.frontend.conversion.environment import ABSENT, stored_attribute
from dataflow.values.ownership import is_users

AttributePath = tuple[str, ...]

_PROCESS_STATE = re.compile(
    r"""numpy\.random\.(mtrand\.)?(?!default_rng)[a-z_]+
    | (random|logging|warnings)\.[a-z]\w*
    | sys\.(?!byteorder|exit|float_info|maxsize)\w+
    | (os|posix|nt)\.(chdir|environ|getenv|putenv)
    | builtins\.(eval|exec|globals|input|print)""",
    re.VERBOSE,
)
"""What a worker's process has its own version of."""


class Unshippable(Exception):
    """Some work would not do on another machine what it does here. The message says why."""


def check_attribute(module: str, name: str) -> None:
    if _PROCESS_STATE.fullmatch(f"{module}.{name}"):
        raise Unshippable(f"it uses {module}.{name}, which belongs to this process")


def captures(function: FunctionType) -> Iterator[tuple[str, Any, AttributePath]]:
    """Each outside name that it reads, with the value and the attributes that it takes in a row."""
    code = function.__code__
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    imported: dict[str, Any] = {}
    for action, name, path in _accesses(code):
        value = ABSENT
        if action in ("STORE_GLOBAL", "DELETE_GLOBAL") or (
            action in ("STORE_DEREF", "DELETE_DEREF") and name in cells
        ):
            raise Unshippable(f"{function.__name__} assigns to {name}, outside itself")
        if action == "IMPORT_NAME":
            package = path[0].partition(".")[0]
            if package in sys.modules and is_users(package):
                raise Unshippable(f"{function.__name__} imports {package} as it runs")
            module = sys.modules.get(path[0] if path[1:] else package, ABSENT)
            imported[name] = ABSENT if path[1:] else module
            value, path = module, path[1:]
        elif action in ("LOAD_GLOBAL", "LOAD_NAME"):
            value = function.__globals__.get(name, ABSENT)
            if value is ABSENT:
                check_attribute("builtins", name)
        elif action == "LOAD_DEREF" and name in cells:
            value = stored_attribute(cells[name], "cell_contents")
        elif action.startswith("LOAD"):
            value = imported.get(name, ABSENT)
        if value is not ABSENT:
            yield name, value, path


@functools.lru_cache(maxsize=1024)
def _accesses(code: CodeType) -> list[tuple[str, str, AttributePath]]:
    """(instruction, variable, attributes). An import's attributes start with its module."""
    found: list[tuple[str, str, AttributePath]] = []
    module, importing = "", AttributePath()
    is_chained = False
    for instruction in dis.get_instructions(code):
        action, name = instruction.opname, instruction.argval
        if action == "EXTENDED_ARG":
            continue
        if action in ("LOAD_ATTR", "LOAD_METHOD") and is_chained:
            found[-1] = (*found[-1][:2], (*found[-1][2], name))
            continue
        is_chained = False
        if action == "IMPORT_NAME":
            module, importing = name, (name,)
        elif action == "IMPORT_FROM":
            importing = module, name
        elif action.endswith(("GLOBAL", "NAME", "DEREF")) or "_FAST" in action:
            names = name if isinstance(name, tuple) else (name,)  # Some instructions are pairs.
            if importing:
                found.append(("IMPORT_NAME", names[0], importing))
            found.append((action, names[-1], ()))
            importing, is_chained = (), True
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return found + [access for nested in inner for access in _accesses(nested)]
