"""The handlers of functions, of what wraps or binds them, and of modules. No file holds code."""

import builtins
import functools
import importlib
import math
import sys
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from dataflow.errors import RestoreError
from dataflow.values.handlers import ValueCategory, handler_of, is_within, named, of_a_run
from dataflow.values.instance_types import DATA_PACKAGES, loaded

FUNCTION = "function"

_STATISTICS = ("max", "mean", "median", "min", "nanmean", "nanmedian", "std", "sum", "var")
_PURE = {
    "builtins": [getattr(builtins, name) for name in ("abs", "len", "max", "min", "sum")],
    "math": [*filter(callable, vars(math).values())],
    "numpy": [getattr(np, name) for name in _STATISTICS],
}
_ACTIVATIONS = ("abs", "cos", "exp", "relu", "sigmoid", "sin", "tanh")
_MODULES = (
    *("itertools", "math", "numpy", "pandas", "random", "scipy", "time", *DATA_PACKAGES),
    *("array_api_compat.torch", "array_api_strict", "cupy", "jax", "jax.numpy"),
    *("torch", "torch.nn", "torch.nn.functional"),
)
"""Those that a loop may hold, as after an `import` in its function."""
_PRIVATELY_BOUND = ("scipy.integrate", "scipy.interpolate", "scipy.optimize", "scipy.stats._qmc")
"""Their objects keep private methods as attributes. Elsewhere, one such compiles its argument."""
_PURE_PACKAGES = (
    *("sklearn.feature_selection", "sklearn.metrics"),
    *("torch.amp.grad_scaler", "torch.nn.functional", "torch.utils.data._utils.collate"),
)


def _is_pure(function: Any, module: str) -> bool:
    """Whether a file may name a library's function: it must do nothing but compute."""
    if type(function) is FunctionType:
        return is_within(function.__module__, *_PURE_PACKAGES)
    if is_within(module, "torch") and type(function) is BuiltinFunctionType:
        return module == "torch._C._nn" or (module == "torch" and function.__name__ in _ACTIVATIONS)
    return type(function) is np.ufunc or any(function is x for x in _PURE.get(module, ()))


def _library_parts(function: Any) -> list[str] | None:
    name, is_ufunc = function.__name__, type(function) is np.ufunc
    for module in ["numpy", "scipy.special"] if is_ufunc else [str(function.__module__)]:
        if _is_pure(function, module) and loaded(module, name) is function:
            return [module, name]
    return None


def _library_function(module: str, name: str) -> Any:
    if module == "scipy.special" and module not in sys.modules:
        import scipy.special  # noqa: F401
    if not _is_pure(function := loaded(module, name), module):
        raise RestoreError(f"The file holds {module:.80}.{name:.80}, which is not known here.")
    return function


def _function(code: Any, names: Any, closure: Any, defaults: Any, keywords: Any) -> Any:
    made = FunctionType(code, names, None, defaults, closure)
    made.__kwdefaults__ = keywords
    return made


def _may_be_bound(receiver: Any, name: str) -> bool:
    """Whether a file may name a library's method. Those of an array can write to any path."""
    handler = handler_of(type(receiver))
    is_data = handler.empty or handler.category is ValueCategory.GENERATOR
    is_known = is_data or handler.tag in ("Random", "bar")
    module = type(receiver).__module__
    if name.startswith("_"):
        return name[:2] != "__" and is_within(module, *_PRIVATELY_BOUND)
    return bool(is_known or is_within(module, *DATA_PACKAGES))


def _bound_parts(method: Any) -> list[Any] | None:
    receiver, name = method.__self__, getattr(method, "__name__", "__")
    is_found = _may_be_bound(receiver, name) and getattr(receiver, name, None) == method
    return [receiver, name] if is_found else None


def _bound(receiver: Any, name: str) -> Any:
    if not _may_be_bound(receiver, name):
        raise ValueError(f"{name} may not be bound")
    return getattr(receiver, name)


def _partial(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if not _may_be_partial(function):
        raise ValueError("a library's class may not be given arguments")
    return functools.partial(function, *args, **keywords)


def _may_be_partial(function: Any) -> bool:
    """A library's constructor may do anything with its arguments: SciPy's compile some."""
    return not isinstance(function, type) or not is_within(function.__module__, *DATA_PACKAGES)


def _module_parts(module: ModuleType) -> list[str] | None:
    return [module.__name__] if module.__name__ in _MODULES else None


HANDLERS = [
    of_a_run(
        "module",
        ModuleType,
        _module_parts,
        lambda name: importlib.import_module(_MODULES[_MODULES.index(name)]),
    ),
    of_a_run(
        "library_function",
        lambda kind: kind in (np.ufunc, FunctionType, BuiltinFunctionType, type(np.mean)),
        _library_parts,
        _library_function,
    ),
    # Its code must be one that the run already has.
    of_a_run(
        FUNCTION,
        FunctionType,
        lambda x: [x.__code__, x.__globals__, x.__closure__, x.__defaults__, x.__kwdefaults__],
        _function,
    ),
    of_a_run(
        "bound",
        lambda kind: kind is MethodType or issubclass(kind, BuiltinFunctionType),
        _bound_parts,
        _bound,
        members=lambda x: {
            "self": x.__self__,
            "function": getattr(x, "__func__", None) or x.__name__,
        },
    ),
    of_a_run("method", MethodType, lambda x: [x.__func__, x.__self__], MethodType),
    of_a_run(
        "partial",
        functools.partial,
        lambda x: [x.func, x.args, x.keywords] if _may_be_partial(x.func) else None,
        _partial,
        members=lambda x: {"function": x.func, "args": x.args, "keywords": x.keywords},
    ),
    of_a_run(
        "vectorize",
        named("numpy", "vectorize"),
        members=lambda x: {
            name: getattr(x, name) for name in ("pyfunc", "otypes", "excluded", "signature")
        },
    ),
]
