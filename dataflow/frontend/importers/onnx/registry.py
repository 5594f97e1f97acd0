"""The table of the ONNX ops that have a NumPy kernel here."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from dataflow.ops.base import Kernel
from dataflow.ops.definitions import ResultKind
from dataflow.ops.stopping import Function

Attributes = Mapping[str, Any]
TableMaker = Callable[[Attributes], Sequence[Any]]


class Native(NamedTuple):
    """A kernel takes an op's inputs by position, and its attributes by keyword.

    So one parameter serves where a later opset turned an attribute into an input. A kernel with a
    parameter `outputs` is told how many the node has, and gives a tuple of them. One with `version`
    is told the opset in which the op last changed.
    """

    kernel: Kernel
    parameters: frozenset[str] = frozenset()
    accepts: Callable[[Attributes], bool] = lambda _: True
    tables: TableMaker | None = None
    """At load, it turns the attributes that the kernel does not take into further inputs."""


NATIVE: dict[str, Native] = {}
KERNELS: dict[str, Kernel] = {}


def own_kernel(
    name: str, function: Callable[..., Any], result: ResultKind = ResultKind.FRESH, **more: Any
) -> Kernel:
    kernel = KERNELS[f"onnx.{name}"] = Kernel(f"onnx.{name}", function, result=result, **more)
    return kernel


def op(
    *names: str,
    result: ResultKind = ResultKind.FRESH,
    accepts: Callable[[Attributes], bool] = lambda _: True,
    tables: TableMaker | None = None,
) -> Callable[[Function], Function]:
    """Make a function the kernel of these ops, for the attributes that it `accepts`.

    Any input of rank 0 may be a NumPy scalar. No input may be written.
    """

    def register(function: Function) -> Function:
        parameters = frozenset(inspect.signature(function).parameters)
        for name in names:
            NATIVE[name] = Native(own_kernel(name, function, result), parameters, accepts, tables)
        return function

    return register


def integers(values: Any) -> list[int]:
    """An attribute or an input, as a list."""
    return list(values) if type(values) is tuple else values.reshape(-1).tolist()
