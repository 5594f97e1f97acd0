"""Cheaper CPU kernels for common calls. Each checks its argument, or calls the original."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from dataflow.ops.base import Kernel
from dataflow.ops.table import function_kernel


def _reduction(original: Any, ufunc: Any, **fixed: Any) -> Callable[..., Any]:
    reduce = functools.partial(ufunc.reduce, **fixed) if fixed else ufunc.reduce

    def quick(a: Any, axis: Any = None, **keepdims: Any) -> Any:
        # On a subclass, such as a masked array, the original calls the subclass's own method.
        return (reduce if type(a) is np.ndarray else original)(a, axis, **keepdims)

    return quick


def _norm(x: Any) -> Any:
    if type(x) is np.ndarray and x.dtype.char in "fd":
        x = x.ravel("K")
        return np.sqrt(x.dot(x))
    return np.linalg.norm(x)


def _entry(original: Any, quick: Callable[..., Any], *allowed: str) -> tuple[str, Any]:
    kernel = function_kernel(original)
    return kernel.name, (dataclasses.replace(kernel, function=quick), frozenset(allowed))


CHEAPER: dict[str, tuple[Kernel, frozenset[str]]] = dict(
    [
        _entry(np.linalg.norm, _norm, "x"),
        *(
            _entry(original, _reduction(original, ufunc, **fixed), "a", "axis", "keepdims")
            for original, ufunc, fixed in (
                (np.sum, np.add, {}),
                (np.prod, np.multiply, {}),
                (np.max, np.maximum, {}),
                (np.min, np.minimum, {}),
                (np.any, np.logical_or, {"dtype": bool}),
                (np.all, np.logical_and, {"dtype": bool}),
            )
        ),
    ]
)
"""A kernel's name -> the cheaper one, of the same name, and the arguments that it can take."""
