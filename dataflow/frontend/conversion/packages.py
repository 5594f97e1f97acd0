"""Tells the user's installed code, which is converted, from libraries, which are observed."""

import dis
import inspect
from types import FunctionType
from typing import Any

from dataflow.values.ownership import is_standard_file

LIBRARIES = frozenset(
    [
        *("numpy", "scipy", "sklearn", "skimage", "statsmodels", "networkx", "sympy", "mpmath"),
        *("pandas", "polars", "xarray", "dask", "distributed", "joblib", "numba", "matplotlib"),
        *("torch", "jax", "cupy", "autograd", "array_api_compat", "array_api_strict"),
        *("tensorflow", "onnx", "dataflow", "rich", "structlog", "tqdm"),
    ]
)
"""Their loops drive objects and compiled code, of which a graph could tell nothing."""

_NEEDS_ITS_FRAME = frozenset(["_getframe", "currentframe"])
_CALLS_FOLLOWED = 3


def package_of(function: FunctionType) -> str:
    return module_package(function.__globals__)


def module_package(names: dict[str, Any]) -> str:
    return str(names.get("__name__")).partition(".")[0]


def may_be_converted(function: FunctionType) -> bool:
    """Whether an installed function is neither a library's, nor tied to its frame."""
    code = function.__code__
    return not (
        package_of(function) in LIBRARIES
        or is_standard_file(code.co_filename)
        or _NEEDS_ITS_FRAME.intersection(code.co_names)
    )


def may_loop(function: FunctionType, depth: int = _CALLS_FOLLOWED) -> bool:
    """Whether its bytecode has a loop, or that of a function or a method that it names."""
    code = function.__code__
    if any("JUMP_BACKWARD" in dis.opname[opcode] for opcode in code.co_code[::2]):
        return True
    owner = function.__qualname__.rpartition(".")[0]
    holders = [function.__globals__.get(name) for name in (owner, *code.co_names)]
    scopes = [
        function.__globals__,
        *(vars(x) for x in holders if inspect.ismodule(x) or inspect.isclass(x)),
    ]
    named = (scope.get(name) for scope in scopes for name in code.co_names) if depth else ()
    return any(
        type(x) is FunctionType and package_of(x) == package_of(function) and may_loop(x, depth - 1)
        for x in named
    )
