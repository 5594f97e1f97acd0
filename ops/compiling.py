"""Parses and compiles source again, without the compiler's warnings.

Importing the user's file has already shown those that are theirs, and the others are about code
that we generated. `warnings.catch_warnings` would silence other threads too, so a filter singles
out our own file names.
"""

import ast
import warnings
from types import CodeType

_UNNAMED = "<dataflow source>"


def parse(text: str) -> ast.Module:
    _ignore_warnings()
    return ast.parse(text, _UNNAMED)


def compile_module(source: str | ast.Module, file: str, flags: int = 0) -> CodeType:
    _ignore_warnings()
    return _moved(compile(source, _UNNAMED, "exec", flags, dont_inherit=True), file)


def _ignore_warnings() -> None:
    """Each time, as the application may have put a filter of its own in front."""
    warnings.filterwarnings("ignore", module=_UNNAMED)


def _moved(code: CodeType, file: str) -> CodeType:
    constants = (_moved(x, file) if type(x) is CodeType else x for x in code.co_consts)
    return code.replace(co_filename=file, co_consts=tuple(constants))
