"""All kernels, with the checks and those at the graph's border."""

import functools
from typing import Any

import numpy as np

from dataflow.frontend.importers.tensorflow import (  # noqa: F401  Each adds its ops to the table.
    arithmetic,
    cells,
    indexing,
    networks,
    reductions,
    shapes,
)
from dataflow.frontend.importers.tensorflow.registry import DEFINITIONS, Tensor, TensorShape, op
from dataflow.frontend.importers.tensorflow.tensor_arrays import TensorArray
from dataflow.ops.base import Kernel
from dataflow.ops.definitions import ResultKind

__all__ = ["BY_NAME", "DEFINITIONS", "FED_OR_DEFAULT", "FETCH", "FOR_ANY_SHAPES"]


@op("Assert", outputs=0, checks_from=0)
def check(condition: Tensor, *data: Tensor, summarize: int = 3) -> None:
    if not condition:
        raise AssertionError(f"assertion failed: {' '.join(_excerpt(x, summarize) for x in data)}")


def _excerpt(x: Tensor, limit: int) -> str:
    shown = np.ravel(x)[: None if limit < 0 else limit]
    words = [w.decode(errors="replace") if isinstance(w, bytes) else str(w) for w in shown]
    return f"[{' '.join(words)}{'...' if len(words) < np.size(x) else ''}]"


@op("CheckNumerics", "CheckNumericsV2", checks_from=0)
def check_finite(x: Tensor, *, message: str = "") -> Tensor:
    if not np.isfinite(x).all():
        raise FloatingPointError(f"{message}: the tensor holds NaN or Inf.")
    return x


@op("EnsureShape", checks_from=0)
def check_shape(x: Tensor, *, shape: TensorShape) -> Tensor:
    pairs = zip(shape or (), x.shape, strict=False)
    if shape is not None and (len(shape) != x.ndim or any(a not in (b, -1) for a, b in pairs)):
        raise ValueError(f"Expected the shape {shape}, and got {x.shape}.")
    return x


@op("IdentityN", outputs="T")
def identities(*xs: Any) -> tuple[Any, ...]:
    return xs


def _fetch(value: Any) -> Tensor:
    """A copy, so that the caller can change it and leave constants and inputs as they were."""
    if isinstance(value, TensorArray):
        return np.zeros((), np.float32)  # What a flow is in TensorFlow.
    return np.array(value, object if isinstance(value, bytes) else None, order="C")


def _fed_or_default(fed: Tensor | None, default: Tensor) -> Tensor:
    return default if fed is None else fed


def _compare(ufunc: np.ufunc, x: Tensor, y: Tensor) -> Tensor:
    """Tensors whose shapes do not broadcast are unequal, which one scalar says."""
    if all(a == b or 1 in (a, b) for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False)):
        return ufunc(x, y)
    return np.bool_(ufunc is np.not_equal)


FOR_ANY_SHAPES = {
    name: Kernel(f"tensorflow.{name}", functools.partial(_compare, ufunc), operation=operation)
    for name, ufunc, operation in [("Equal", np.equal, "eq"), ("NotEqual", np.not_equal, "ne")]
}
"""The comparisons with `incompatible_shape_error=False`, as TensorFlow 2 writes `==` and `!=`."""
FETCH = Kernel("tensorflow.Fetch", _fetch)
FED_OR_DEFAULT = Kernel(
    "tensorflow.PlaceholderWithDefault", _fed_or_default, result=ResultKind.VIEW_OF_ANY
)
BY_NAME = {k.name: k for k in (FETCH, FED_OR_DEFAULT, *FOR_ANY_SHAPES.values())}
BY_NAME |= {definition.kernel.name: definition.kernel for definition in DEFINITIONS.values()}
