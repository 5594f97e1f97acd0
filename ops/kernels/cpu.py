"""Cheaper CPU kernels for common calls. Each checks its argument, or calls the original."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dataflow.ops.base import Kernel
from dataflow.ops.library.table import function_kernel, method_kernel, ufunc_kernel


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


def _method(name: str, ufunc: Any, **fixed: Any) -> tuple[str, Any]:
    kernel = method_kernel(name, maybe_random=False)
    reduce = functools.partial(ufunc.reduce, **fixed) if fixed else ufunc.reduce

    def quick(a: Any) -> Any:
        return reduce(a, None) if type(a) is np.ndarray else kernel.function(a)

    return kernel.name, (
        dataclasses.replace(kernel, function=quick, method=None),
        frozenset(["self"]),
    )


def _sqrt(x: Any) -> Any:
    """Both are rounded correctly, and a ufunc takes long to set up for one number."""
    return np.float64(math.sqrt(x)) if type(x) is np.float64 and x >= 0 else np.sqrt(x)


def _flip(m: Any) -> Any:
    return m[::-1] if type(m) is np.ndarray and m.ndim == 1 else np.flip(m)


def is_plain_roll(a: Any, shift: Any, axis: Any = None) -> bool:
    return (
        type(a) is np.ndarray
        and a.flags.c_contiguous
        and a.size > 0
        and type(shift) is int
        and (axis is None or (type(axis) is int and -a.ndim <= axis < a.ndim))
    )


def roll_into(out: Any, a: Any, shift: int, axis: int | None = None) -> Any:
    """One long copy moves nearly every item to its place, and a short one mends the edge."""
    inner = 1 if axis is None else math.prod(a.shape[axis:][1:])
    length = a.size if axis is None else a.shape[axis] * inner
    step = shift * inner % length
    source, target = a.reshape(-1), out.reshape(-1)
    if 2 * step <= length:
        target[step:] = source[: a.size - step]
        out.reshape(-1, length)[:, :step] = a.reshape(-1, length)[:, length - step :]
    else:
        target[: step - length] = source[length - step :]
        out.reshape(-1, length)[:, step:] = a.reshape(-1, length)[:, : length - step]
    return out


def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if is_plain_roll(a, shift, axis):
        return roll_into(np.empty_like(a), a, shift, axis)
    return np.roll(a, shift, axis)


def _entry(original: Any, quick: Callable[..., Any], *allowed: str) -> tuple[str, Any]:
    kernel = function_kernel(original)
    return kernel.name, (dataclasses.replace(kernel, function=quick), frozenset(allowed))


_REDUCTIONS: list[tuple[Any, Any, dict[str, Any]]] = [
    (np.sum, np.add, {}),
    (np.prod, np.multiply, {}),
    (np.max, np.maximum, {}),
    (np.min, np.minimum, {}),
    (np.any, np.logical_or, {"dtype": bool}),
    (np.all, np.logical_and, {"dtype": bool}),
]
_SQRT = dataclasses.replace(ufunc_kernel(np.sqrt, "__call__"), function=_sqrt)

CHEAPER: dict[str, tuple[Kernel, frozenset[str]]] = dict(
    [
        _entry(np.linalg.norm, _norm, "x"),
        _entry(np.flip, _flip, "m"),
        _entry(np.roll, roll, "a", "shift", "axis"),
        (_SQRT.name, (_SQRT, frozenset(["", "0"]))),
        *(
            _entry(original, _reduction(original, ufunc, **fixed), "a", "axis", "keepdims")
            for original, ufunc, fixed in _REDUCTIONS
        ),
        *(_method(original.__name__, ufunc, **fixed) for original, ufunc, fixed in _REDUCTIONS),
    ]
)
"""A kernel's name -> the cheaper one, of the same name, and the arguments that it can take."""
