"""The table of supported ops.

A kernel's positional parameters are the op's inputs, and its keyword-only ones are the op's
attributes, under TensorFlow's names and with its defaults. One with several outputs gives a tuple.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from dataflow.ops.base import Kernel
from dataflow.ops.definitions import ResultKind
from dataflow.ops.library import table

Tensor = Any
"""An array, or a NumPy scalar for a tensor of rank 0."""
TensorShape = tuple[int, ...] | None
"""`None` is an unknown rank, and -1 an unknown length."""

_Function = TypeVar("_Function", bound=Callable[..., Any])


class OpImport(NamedTuple):
    """How one of TensorFlow's ops is imported: its kernel, and its inputs and outputs."""

    kernel: Kernel
    signature: inspect.Signature
    outputs: int | str = 1
    """How many it has, or the attribute that says so."""
    checks_from: int | None = None
    """From this position on, its inputs' values decide whether it raises."""


DEFINITIONS: dict[str, OpImport] = {}


def op(
    *names: str, outputs: int | str = 1, checks_from: int | None = None
) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        for name in names:
            kernel = Kernel(f"tensorflow.{name}", function, result=ResultKind.ANYTHING)
            signature = inspect.signature(function)
            DEFINITIONS[name] = OpImport(kernel, signature, outputs, checks_from)
        return function

    return register


def ufuncs(**by_name: np.ufunc) -> None:
    """These keep NumPy's own kernels, so the analyzer knows comparisons and sums among them."""
    for name, ufunc in by_name.items():
        inputs = [inspect.Parameter(x, inspect.Parameter.POSITIONAL_ONLY) for x in "xy"]
        signature = inspect.Signature(inputs[: ufunc.nin])
        DEFINITIONS[name] = OpImport(table.ufunc_kernel(ufunc, "__call__"), signature)


def integers(values: Tensor) -> tuple[int, ...]:
    return tuple(np.ravel(values).tolist())


def integer(value: Tensor) -> int:
    return int(value.item())
