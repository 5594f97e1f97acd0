"""The kernels that a file may name. None touches a file or a process, or calls what it is given.

Some do call an argument, as `max` does its `key`. So a loadable kernel gives no callable
but a scalar type, and nothing that leads to one, such as a frame.
"""

import functools
import importlib
import string
from collections import deque
from dataclasses import replace
from types import CellType, ModuleType
from typing import Any

import numpy as np

from dataflow.errors import GraphError
from dataflow.ops.base import Kernel
from dataflow.ops.library import intrinsics, known, registry, syntax, table
from dataflow.values.handlers import ValueCategory

TYPE_TESTS = (intrinsics.TYPE, syntax.TYPE)
"""They give a class, so a file may pass their results only to `intrinsics.EXPECT`."""

_OWN = {
    kernel.name: kernel
    for holder in (table.OPERATORS, vars(intrinsics), vars(syntax), syntax.NOTES)
    for kernel in holder.values()
    if isinstance(kernel, Kernel) and kernel.loadable
}
_MODULES = {name.rpartition(".")[0] for name, x in registry.DEFINITIONS.items() if x.loadable}
_MODULES -= {"attribute", "container", "generator", "method", "operator"}
_UFUNC_METHODS = ("accumulate", "at", "outer", "reduce", "reduceat")
_UNSAFE_METHODS = ("format_map", "setflags")
_UNSAFE_ATTRIBUTES = ("base", "cffi", "ctypes", "flags")
_OTHER_METHODS = ("method._asdict", "method._replace", "method.type")
_BUILTIN_DATA = (int, float, complex, range, slice, deque, CellType)
"""Python's other types lead into the interpreter: a generator has a frame, and that has `eval`."""


def loadable_kernel(name: str, *, is_pure: bool) -> Kernel | None:
    """`is_pure` tells an array's method from a random generator's of the same name."""
    if name in _OWN:
        return _OWN[name]
    if name in _CHECKED:
        return _CHECKED[name]
    module, _, last = name.rpartition(".")
    if name in _OTHER_METHODS:
        return table.method_kernel(last, maybe_random=False)
    if last.startswith("_") or not last.isidentifier():
        return None
    if module == "attribute":
        return None if last in _UNSAFE_ATTRIBUTES else _data_attribute(last)
    if module == "method":
        is_safe = known.method_kernels(last, {None, *ValueCategory}) and last not in _UNSAFE_METHODS
        return table.method_kernel(last, maybe_random=not is_pure) if is_safe else None
    method = "__call__"
    if last in _UFUNC_METHODS and module not in _MODULES:
        method, (module, _, last) = last, module.rpartition(".")
    found = vars(importlib.import_module(module)).get(last) if module in _MODULES else None
    if isinstance(found, np.ufunc):
        kernel: Kernel | None = table.ufunc_kernel(found, method)
    else:
        kernel = known.known_kernel(found)
    return kernel if kernel and kernel.name == name and kernel.loadable else None


@functools.lru_cache(maxsize=1024)
def _data_attribute(name: str) -> Kernel:
    def get(holder: Any) -> Any:
        is_internal = type(holder).__module__ == "builtins" or isinstance(holder, ModuleType)
        if not is_internal or isinstance(holder, _BUILTIN_DATA):
            value = getattr(holder, name)
            if not callable(value) or (isinstance(holder, np.dtype) and name == "type"):
                return value
        raise GraphError(f"A loaded graph may read only data, and the attribute {name} is none.")

    return replace(table.attribute_kernel(name), function=get, attribute=None)


def _check_fields(text: str) -> None:
    for _, field, spec, _ in string.Formatter().parse(text):
        if field and "." in field:
            raise GraphError(f"A loaded graph cannot format {{{field}}}. Use an f-string.")
        _check_fields(spec or "")


def _format(text: Any, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(text, str):
        _check_fields(text)
    return text.format(*args, **kwargs)


def _index_trick(name: str, key: Any) -> Any:
    if isinstance(key, str):  # NumPy would look it up among the caller's variables.
        raise GraphError(f"A loaded graph cannot index np.{name} with a string.")
    return INDEX_TRICKS[name][key]


INDEX_TRICKS: dict[str, Any] = {"r_": np.r_, "c_": np.c_, "mgrid": np.mgrid}
"""A file has only their names, so that nothing but `_index_trick` can index them."""

_CHECKED = {
    kernel.name: kernel
    for kernel in (
        replace(table.method_kernel("format", maybe_random=False), function=_format, method=None),
        replace(syntax.INDEX_TRICK, function=_index_trick),
    )
}
"""None has a `method` or an `attribute`, which fused code would use in place of the check."""
