"""Kernels for the functions and methods that converted code names. All others are unknown calls."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import BuiltinMethodType
from typing import Any

import numpy as np

from dataflow.ops.base import Kernel, Result
from dataflow.ops.library import numpy_names, table
from dataflow.values.abstract_types import Part, is_immutable

_EFFECT = {"pure": False, "ordered": True}
_WRITES = {"writes_first": True}
_QUICK = {"quick": True}

_Group = tuple[str, str, Result, dict[str, Any]]

_FUNCTIONS: list[_Group] = [
    (
        "builtins",
        "all any ascii bin bool callable chr complex float format hash hex int isinstance "
        "issubclass len oct ord range repr round str",
        Result.IMMUTABLE,
        _QUICK,
    ),
    ("builtins", "abs divmod pow sum", Result.FRESH, _QUICK),
    ("builtins", "max min next", Result.ITEM, _QUICK),
    ("builtins", "dict frozenset list set sorted tuple", Result.COLLECTION, {}),
    ("builtins", "iter reversed", Result.ITERATOR, _QUICK),
    ("builtins", "enumerate zip", Result.TUPLES, _QUICK),
    ("builtins", "slice", Result.FRESH, {}),  # As an index, it picks many items, as an array does.
    ("builtins", "print", Result.IMMUTABLE, _EFFECT),
    ("bisect", "bisect_left bisect_right", Result.IMMUTABLE, _QUICK),
    ("bisect", "insort_left insort_right", Result.IMMUTABLE, _WRITES | _QUICK),
    ("collections", "deque", Result.COLLECTION, {}),
    ("copy", "copy", Result.ANYTHING, {}),  # A sparse matrix's shallow copy shares its data.
    ("copy", "deepcopy", Result.COMPUTED, {}),
    ("fractions", "Fraction", Result.IMMUTABLE, {}),
    ("heapq", "heapify heappop heappush heappushpop heapreplace", Result.ITEM, _WRITES | _QUICK),
    ("itertools", "chain count cycle islice", Result.ITERATOR, _QUICK),
    ("itertools", "combinations pairwise permutations product", Result.TUPLES, {}),
    ("math", "prod", Result.FRESH, _QUICK),
    ("numpy", "finfo iinfo isscalar issubdtype dtype ndim shape size", Result.IMMUTABLE, _QUICK),
    (
        "numpy",
        "bartlett blackman diag_indices hamming hanning indices tril_indices triu_indices",
        Result.COMPUTED,
        {},
    ),
    (
        "numpy",
        "bool complex64 complex128 float16 float32 float64 int8 int16 int32 int64 longdouble "
        "uint8 uint16 uint32 uint64",
        Result.VIEW_OF_ANY,
        _QUICK,
    ),
    ("numpy", "array_split dsplit hsplit meshgrid split vsplit", Result.ANYTHING, {}),
    ("numpy", "ndenumerate ndindex", Result.TUPLES, {}),
    ("numpy.fft", "fftfreq rfftfreq", Result.FRESH, {}),
    ("numpy.random", "RandomState default_rng", Result.GENERATOR, {"pure": False}),
    ("numpy.random", "seed", Result.IMMUTABLE, _EFFECT),
    (
        "random",
        "expovariate gauss randint random randrange seed uniform",
        Result.IMMUTABLE,
        _EFFECT,
    ),
    ("time", "monotonic perf_counter process_time sleep time", Result.IMMUTABLE, _EFFECT),
    ("scipy.linalg", "fractional_matrix_power hessenberg", Result.VIEW_OF_ANY, {}),
    (
        "scipy.sparse",
        "coo_array coo_matrix csc_array csc_matrix csr_array csr_matrix diags diags_array",
        Result.VIEW_OF_ANY,
        {},
    ),
    ("scipy.sparse", "eye eye_array hstack identity issparse kron vstack", Result.FRESH, {}),
]

_CONTAINER_METHODS: list[tuple[str, Result, dict[str, Any]]] = [
    ("count index isdisjoint issubset issuperset", Result.IMMUTABLE, {}),
    ("get", Result.ITEM, {}),
    ("copy difference intersection symmetric_difference union", Result.COLLECTION, {}),
    ("keys values", Result.ITERATOR, {}),
    ("items", Result.TUPLES, {}),
    ("pop popleft setdefault", Result.ITEM, _WRITES),
    ("popitem", Result.ANYTHING, _WRITES),
    (
        "add append appendleft clear discard extend insert remove reverse rotate sort update",
        Result.IMMUTABLE,
        _WRITES,
    ),
]
_METHODS = {
    name: Kernel(
        f"method.{name}",
        table.method_kernel(name, maybe_random=False).function,
        result=result,
        **traits,
    )
    for names, result, traits in _CONTAINER_METHODS
    for name in names.split()
}
_TRAITS = {
    (module, name): {"result": result, **traits}
    for module, names, result, traits in _FUNCTIONS
    for name in names.split()
}
_MODULES = [*dict.fromkeys(module for module, _ in _TRAITS), "cmath"]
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
        return Kernel("python.named_tuple", function, result=Result.HOLDER, inert=True)
    if type(function) is BuiltinMethodType and isinstance(function.__self__, np.ufunc):
        kernel = table.ufunc_kernel(function.__self__, name)
        parameters = ("", *table.positional_names(function)[1:]) if name != "at" else ()
        return None if kernel.unknown else replace(kernel, parameters=parameters)
    for module in _homes(function, name):
        if listed := _listed_kernel(module, name, function):
            return listed
    module = str(getattr(function, "__module__", ""))
    if (
        module.partition(".")[0] == "numpy"
        and getattr(sys.modules.get(module), name, 0) is function
    ):
        return None if table.function_kernel(function).unknown else table.function_kernel(function)
    return None


def _homes(function: Any, name: str) -> Iterator[str]:
    for module in [*_MODULES, "scipy.linalg", "scipy.special"]:
        # Through `vars`: a module's `__getattr__` may warn about the name, or import.
        if module in sys.modules and vars(sys.modules[module]).get(name) is function:
            yield module


@functools.lru_cache(maxsize=4096)
def _listed_kernel(module: str, name: str, function: Callable[..., Any]) -> Kernel | None:
    if (traits := _traits(module, name, function)) is None:
        return None
    names = table.positional_names(function) if module.startswith(("numpy", "scipy")) else ()
    return Kernel(f"{module}.{name}", function, parameters=names, **traits)


def _traits(module: str, name: str, function: Callable[..., Any]) -> dict[str, Any] | None:
    if (module, name) in _TRAITS:
        return _TRAITS[module, name]
    if module in ("math", "cmath"):
        return {"result": Result.IMMUTABLE, **_QUICK}
    if module == "numpy.random" and name in numpy_names.RANDOM_METHODS:
        return _EFFECT | (_WRITES if name == "shuffle" else {})
    if module in ("scipy.linalg", "scipy.special") and not inspect.isclass(function):
        return None if name.startswith(("get", "set")) else {}
    return None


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
    return bool(method_kernels(name, {None, *Part}))


def method_kernels(name: str, parts: set[Part | None]) -> list[Kernel]:
    """What a method does, for each part that has it. `None` stands for an immutable value."""
    of_array = table.method_kernel(name, maybe_random=False)
    kernels = []
    if not of_array.unknown and (Part.ARRAY in parts or None in parts):
        kernels.append(replace(of_array, result=Result.COMPUTED) if name == "tolist" else of_array)
    if Part.GENERATOR in parts and name in numpy_names.RANDOM_METHODS:
        kernels.append(table.method_kernel(name, maybe_random=True))
    if name in _METHODS and not parts.isdisjoint((Part.CONTAINER, Part.ITERATOR)):
        kernels.append(_METHODS[name])
    if None in parts and name in _OF_SCALARS_AND_TEXT and not name.startswith("_"):
        result = Result.COLLECTION if "split" in name else Result.IMMUTABLE
        kernels.append(replace(of_array, pure=True, ordered=False, unknown=False, result=result))
    return kernels
