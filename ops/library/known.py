"""Kernels for the functions and methods that converted code names. All others are unknown calls."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import BuiltinMethodType
from typing import Any

import numpy as np

from dataflow.ops.base import Kernel, ResultKind
from dataflow.ops.library import numpy_names, table
from dataflow.values.abstract_types import is_immutable
from dataflow.values.handlers import ValueCategory

_EFFECT = {"pure": False, "ordered": True}
_WRITES = {"writes_first": True}
_QUICK = {"quick": True}

_Group = tuple[str, str, ResultKind, dict[str, Any]]

_FUNCTIONS: list[_Group] = [
    (
        "builtins",
        "all any ascii bin bool callable chr complex float format hash hex int isinstance "
        "issubclass len oct ord range repr round str",
        ResultKind.IMMUTABLE,
        _QUICK,
    ),
    ("builtins", "abs divmod pow sum", ResultKind.FRESH, _QUICK),
    ("builtins", "max min next", ResultKind.ITEM, _QUICK),
    ("builtins", "dict frozenset list set sorted tuple", ResultKind.COLLECTION, {}),
    ("builtins", "iter reversed", ResultKind.ITERATOR, _QUICK),
    ("builtins", "enumerate zip", ResultKind.TUPLES, _QUICK),
    (
        "builtins",
        "slice",
        ResultKind.FRESH,
        {},
    ),  # As an index, it picks many items, as an array does.
    ("builtins", "print", ResultKind.IMMUTABLE, _EFFECT),
    ("bisect", "bisect_left bisect_right", ResultKind.IMMUTABLE, _QUICK),
    ("bisect", "insort_left insort_right", ResultKind.IMMUTABLE, _WRITES | _QUICK),
    ("collections", "deque", ResultKind.COLLECTION, {}),
    ("copy", "copy", ResultKind.ANYTHING, {}),  # A sparse matrix's shallow copy shares its data.
    ("copy", "deepcopy", ResultKind.COMPUTED, {}),
    ("fractions", "Fraction", ResultKind.IMMUTABLE, {}),
    (
        "heapq",
        "heapify heappop heappush heappushpop heapreplace",
        ResultKind.ITEM,
        _WRITES | _QUICK,
    ),
    ("itertools", "chain count cycle islice", ResultKind.ITERATOR, _QUICK),
    ("itertools", "combinations pairwise permutations product", ResultKind.TUPLES, {}),
    ("math", "prod", ResultKind.FRESH, _QUICK),
    (
        "numpy",
        "finfo iinfo isscalar issubdtype dtype ndim shape size",
        ResultKind.IMMUTABLE,
        _QUICK,
    ),
    (
        "numpy",
        "bartlett blackman diag_indices hamming hanning indices tril_indices triu_indices",
        ResultKind.COMPUTED,
        {},
    ),
    (
        "numpy",
        "bool complex64 complex128 float16 float32 float64 int8 int16 int32 int64 longdouble "
        "uint8 uint16 uint32 uint64",
        ResultKind.VIEW_OF_ANY,
        _QUICK,
    ),
    ("numpy", "array_split dsplit hsplit meshgrid split vsplit", ResultKind.ANYTHING, {}),
    ("numpy", "ndenumerate ndindex", ResultKind.TUPLES, {}),
    ("numpy.fft", "fftfreq rfftfreq", ResultKind.FRESH, {}),
    ("numpy.random", "RandomState default_rng", ResultKind.GENERATOR, {"pure": False}),
    ("numpy.random", "seed", ResultKind.IMMUTABLE, _EFFECT),
    (
        "random",
        "expovariate gauss randint random randrange seed uniform",
        ResultKind.IMMUTABLE,
        _EFFECT,
    ),
    ("time", "monotonic perf_counter process_time sleep time", ResultKind.IMMUTABLE, _EFFECT),
    ("scipy.linalg", "fractional_matrix_power hessenberg", ResultKind.VIEW_OF_ANY, {}),
    (
        "scipy.sparse",
        "coo_array coo_matrix csc_array csc_matrix csr_array csr_matrix diags diags_array",
        ResultKind.VIEW_OF_ANY,
        {},
    ),
    ("scipy.sparse", "eye eye_array hstack identity issparse kron vstack", ResultKind.FRESH, {}),
]

_CONTAINER_METHODS: list[tuple[str, ResultKind, dict[str, Any]]] = [
    ("count index isdisjoint issubset issuperset", ResultKind.IMMUTABLE, {}),
    ("get", ResultKind.ITEM, {}),
    ("copy difference intersection symmetric_difference union", ResultKind.COLLECTION, {}),
    ("keys values", ResultKind.ITERATOR, {}),
    ("items", ResultKind.TUPLES, {}),
    ("pop popleft setdefault", ResultKind.ITEM, _WRITES),
    ("popitem", ResultKind.ANYTHING, _WRITES),
    (
        "add append appendleft clear discard extend insert remove reverse rotate sort update",
        ResultKind.IMMUTABLE,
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
        return Kernel("python.named_tuple", function, result=ResultKind.HOLDER, inert=True)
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
        return {"result": ResultKind.IMMUTABLE, **_QUICK}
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
    return bool(method_kernels(name, {None, *ValueCategory}))


def method_kernels(name: str, parts: set[ValueCategory | None]) -> list[Kernel]:
    """What a method does, for each part that has it. `None` stands for an immutable value."""
    of_array = table.method_kernel(name, maybe_random=False)
    kernels = []
    if not of_array.unknown and (ValueCategory.ARRAY in parts or None in parts):
        kernels.append(
            replace(of_array, result=ResultKind.COMPUTED) if name == "tolist" else of_array
        )
    if ValueCategory.GENERATOR in parts and name in numpy_names.RANDOM_METHODS:
        kernels.append(table.method_kernel(name, maybe_random=True))
    if name in _METHODS and not parts.isdisjoint((ValueCategory.CONTAINER, ValueCategory.ITERATOR)):
        kernels.append(_METHODS[name])
    if None in parts and name in _OF_SCALARS_AND_TEXT and not name.startswith("_"):
        result = ResultKind.COLLECTION if "split" in name else ResultKind.IMMUTABLE
        kernels.append(replace(of_array, pure=True, ordered=False, unknown=False, result=result))
    return kernels
