"""Tensors: the arrays of PyTorch, JAX, CuPy and the array API standard's own strict library.

All go by the names of their types, so no library is imported before the user has a value of it.
"""

import sys
from typing import Any

from dataflow.values.handlers import by_type, is_within, named, tensors_are_known
from dataflow.values.tensors.of_cupy import CuPy
from dataflow.values.tensors.of_jax import Jax
from dataflow.values.tensors.of_strict import Strict
from dataflow.values.tensors.of_torch import PyTorch
from dataflow.values.tensors.standard import TensorLibrary

LIBRARIES = {library.package: library for library in (PyTorch(), Jax(), CuPy(), Strict())}

_is_box = named("autograd", "ArrayBox")


@by_type
def library_of_type(kind: type) -> TensorLibrary | None:
    return next((library for library in LIBRARIES.values() if library.has_type(kind)), None)


def library_of(value: Any) -> TensorLibrary | None:
    """The library of a dense tensor whose elements can be read. `None` for any other value."""
    library = library_of_type(type(value))
    return library if library and tensors_are_known.get() and library.is_plain(value) else None


def library_for(tensor: Any) -> TensorLibrary:
    """That of a tensor of any sort."""
    library = library_of_type(type(tensor))
    assert library is not None
    return library


def is_tensor(value: Any) -> bool:
    return library_of(value) is not None


def gradient_of(value: Any) -> Any:
    library = library_of(value)
    return library and library.gradient(value)


def is_tensor_like(value: Any) -> bool:
    """Whether it is a tensor of any sort, or stands for one."""
    return bool(library_of_type(type(value))) or is_traced_type(type(value))


def is_any_imported() -> bool:
    return not sys.modules.keys().isdisjoint((*LIBRARIES, "autograd"))


def package_of(module: Any) -> str | None:
    """The library of tensors or of gradients that a module's name belongs to."""
    name = str(module).removeprefix("array_api_compat.").replace("jaxlib", "jax", 1)
    return next((x for x in (*LIBRARIES, "autograd") if is_within(name, x)), None)


@by_type
def is_traced_type(kind: type) -> bool:
    """Whether JAX or autograd put its instances in place of arrays, to differentiate a function."""
    return _is_box(kind) or any(map(named("jax", "Tracer"), kind.__mro__))


def untraced(value: Any) -> Any:
    """The array or the number behind such a stand-in, if it has one. Else the value itself."""
    while _is_box(type(value)):
        value = value._value
    found = value.to_concrete_value() if is_traced_type(type(value)) else None
    return value if found is None else found
