"""Kernels for the functions and methods that converted code names. All others are unknown calls."""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import replace
from types import BuiltinMethodType
from typing import Any

import numpy as np

from dataflow.ops.base import Kernel
from dataflow.ops.definitions import ResultKind
from dataflow.ops.library import registry, table, tensor_registry
from dataflow.values.abstract_types import is_immutable
from dataflow.values.handlers import ValueCategory

_MODULES = [*dict.fromkeys(name.rpartition(".")[0] for name in registry.DEFINITIONS)]
_MODULES.sort(key=lambda name: name != "scipy.special")  # Files know its `sinc` by that name.
_MODULES.remove("operator")  # Only the operators themselves are known, and not `operator.add`.
_OF_SCALARS_AND_TEXT = {name for kind in (int, float, complex, str, bytes) for name in dir(kind)}


def known_kernel(function: Any) -> Kernel | None:
    """It keeps nothing of the user's alive, so it may be asked about any value."""
    if not callable(function):
        return None
    if isinstance(function, np.ufunc):
        kernel = table.ufunc_kernel(function, "__call__")
        parameters = ("",) * function.nin + ("out",)
        return None if kernel.unknown else replace(kernel, parameters=parameters, quick=True)
    name = getattr(function, "__name__", None)
    if type(name) is not str:
        return None
    if isinstance(function, type) and issubclass(function, tuple) and "_make" in vars(function):
        return Kernel("python.named_tuple", function, result=ResultKind.HOLDER, inert=True)
    if type(function) is BuiltinMethodType and isinstance(function.__self__, np.ufunc):
        kernel = table.ufunc_kernel(function.__self__, name)
        parameters = ("", *table.positional_names(function)[1:]) if name != "at" else ()
        return None if kernel.unknown else replace(kernel, parameters=parameters)
    for module in _MODULES:
        # Through `vars`: a module's `__getattr__` may warn about the name, or import.
        is_home = module in sys.modules and vars(sys.modules[module]).get(name) is function
        if is_home and (listed := _listed_kernel(module, name, function)):
            return listed
    return tensor_registry.function_kernel(function)


@functools.lru_cache(maxsize=4096)
def _listed_kernel(module: str, name: str, function: Callable[..., Any]) -> Kernel | None:
    spelling = f"{module}.{name}"
    definition = registry.definition_of(spelling)
    is_whole_module = spelling not in registry.DEFINITIONS
    if not definition or definition.unknown or (is_whole_module and inspect.isclass(function)):
        return None
    names = table.positional_names(function) if module.startswith(("numpy", "scipy")) else ()
    return table.spell(spelling, function, definition, parameters=names)


def is_harmless(value: Any) -> bool:
    """Whether a static argument can neither be changed, nor do anything when it is called."""
    if is_immutable(value) or value is bytes or value is np.ndarray:
        return True
    if inspect.isclass(value) and value.__module__ in ("numbers", "collections.abc"):
        return True
    if inspect.isclass(value) and issubclass(value, np.generic) and value is not np.object_:
        return True
    kernel = known_kernel(value)
    return kernel is not None and kernel.pure and not kernel.writes_first


def is_method(name: str) -> bool:
    """Whether any kind of plain data has a method of this name that we know."""
    return bool(method_kernels(name, {None, *ValueCategory}))


def method_kernels(name: str, parts: set[ValueCategory | None]) -> list[Kernel]:
    """What a method does, for each part that has it. `None` stands for an immutable value."""
    of_array = table.method_kernel(name, maybe_random=False)
    kernels = []
    if not of_array.unknown and (ValueCategory.ARRAY in parts or None in parts):
        kernels.append(
            replace(of_array, result=ResultKind.COMPUTED) if name == "tolist" else of_array
        )
    if ValueCategory.GENERATOR in parts and f"generator.{name}" in registry.DEFINITIONS:
        kernels.append(table.method_kernel(name, maybe_random=True))
    of_container = registry.DEFINITIONS.get(f"container.{name}")
    if of_container and not parts.isdisjoint((ValueCategory.CONTAINER, ValueCategory.ITERATOR)):
        kernels.append(table.spell(of_array.name, of_array.function, of_container))
    if None in parts and name in _OF_SCALARS_AND_TEXT and not name.startswith("_"):
        result = ResultKind.COLLECTION if "split" in name else ResultKind.IMMUTABLE
        kernels.append(replace(of_array, pure=True, ordered=False, unknown=False, result=result))
    return kernels
