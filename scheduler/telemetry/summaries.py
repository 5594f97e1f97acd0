"""Short descriptions of values, in strict JSON. Their cost does not grow with the value."""

import math
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import numpy as np

from dataflow.events import encode_number
from dataflow.values import nests, tensors
from dataflow.values.arrays import is_dense, is_number, is_sparse
from dataflow.values.tensors.standard import TensorLibrary, namespace_of

MAX_ELEMENTS = 1 << 12
_LISTED_UP_TO = 8

_MAPPINGS = (dict, defaultdict, OrderedDict, Counter)
CONTAINERS = (list, tuple, set, deque, *_MAPPINGS)


def has_summary(value: Any) -> bool:
    """Whether its summary says more than its type."""
    is_plain = type(value) in (bool, int, float, complex, *CONTAINERS)
    return is_plain or issubclass(type(value), np.generic) or is_array(value)


def is_array(value: Any) -> bool:
    return is_dense(value) or tensors.is_tensor(value)


def items_of(name: str, value: Any) -> dict[str, Any]:
    """The parts of a variable that bundles a few others, as `state = x, error` does."""
    if not nests.is_nest(value) or len(value) > _LISTED_UP_TO:
        return {}
    if type(value) is dict and not all(type(key) is str for key in value):
        return {}
    parts = ((key, value[key]) for key in nests.keys(value))
    return {f"{name}[{key!r}]": x for key, x in parts if is_number(x) or is_array(x)}


def summarize(value: Any, *, find_nan: bool = False) -> dict[str, Any]:
    """With `find_nan`, a large array is read whole for a NaN that its sample would miss."""
    if isinstance(value, np.generic) or type(value) in (bool, int, float, complex):
        return {"dtype": type(value).__name__, "value": _scalar(value)}
    if not is_dense(value):
        if library := tensors.library_of(value):
            return _summarize_tensor(value, library, find_nan=find_nan)
        if (behind := tensors.untraced(value)) is not value:
            return summarize(behind, find_nan=find_nan)
        if is_sparse(value):
            return {"dtype": value.dtype.name, "shape": list(value.shape), "stored": int(value.nnz)}
        if type(value) in CONTAINERS:
            return {"type": type(value).__name__, "length": len(value)}
        return {"type": type(value).__name__}
    array = np.asarray(value)
    if array.ndim == 0:
        return summarize(array[()])
    summary: dict[str, Any] = {"dtype": array.dtype.type.__name__, "shape": list(array.shape)}
    if array.size and array.dtype.kind in "biufc":
        summary.update(_statistics(array))
        if find_nan and not summary["nonfinite"] and is_nan(array):
            summary.update(min="nan", max="nan", mean="nan", nonfinite=1)
        if array.size <= _LISTED_UP_TO:
            summary["values"] = [_scalar(item) for item in array.ravel().tolist()]
    return summary


def sample_of(tensor: Any, library: TensorLibrary) -> tuple[Any, int]:
    """A small tensor's elements, or an even sample of a large one's. And the stride of that."""
    stride = library.size(tensor) // MAX_ELEMENTS | 1
    return library.sample(tensor, stride), stride


def _summarize_tensor(tensor: Any, library: TensorLibrary, *, find_nan: bool) -> dict[str, Any]:
    items, stride = sample_of(tensor, library)
    summary = summarize(items) | {"dtype": library.dtype_name(tensor)}
    if "nonfinite" in summary:
        summary |= {"shape": list(tensor.shape), "nonfinite": stride * summary["nonfinite"]}
        if find_nan and stride > 1 and not summary["nonfinite"] and _has_nan(tensor, library):
            summary.update(min="nan", max="nan", mean="nan", nonfinite=1)
    return summary


def _has_nan(tensor: Any, library: TensorLibrary) -> bool:
    if "float" not in library.dtype_name(tensor):
        return False
    if library.is_on_host(tensor):
        return bool(np.isnan(library.to_numpy(tensor)).any())
    xp = namespace_of(tensor)
    return bool(xp.any(xp.isnan(library.detached(tensor))))


def summarize_table(value: Any) -> dict[str, Any]:
    """A summary that also has the range of a list or a dict of numbers, unless that is long."""
    items = [*(value.values() if type(value) in _MAPPINGS else value)] if _is_short(value) else []
    numbers = [x for x in items if type(x) in (int, float, np.float64) and abs(x) < 1e300]
    if not numbers:
        return summarize(value)
    return summarize(value) | {"min": float(min(numbers)), "max": float(max(numbers))}


def _is_short(value: Any) -> bool:
    return type(value) in (list, *_MAPPINGS) and len(value) <= MAX_ELEMENTS


def compare(left: Any, symbol: str | None, right: Any, *, find_nan: bool = False) -> dict[str, Any]:
    """One of a sample's `comparisons`."""
    one, other = (summarize(side, find_nan=find_nan) for side in (left, right))
    return {
        "left": one.get("value", one),
        "op": symbol,
        "right": other.get("value", other),
        "dtype": max(one.get("dtype", ""), other.get("dtype", ""), key=_says_more),
    }


def _says_more(dtype: str) -> int:
    """As in NumPy's promotion, a Python number gives way to the other side's dtype."""
    return {"": 0, "bool": 1, "int": 2, "float": 3}.get(dtype, 4)


def length(items: Any) -> int | None:
    """How many trips a `for` loop over these takes, if that can be told without using them."""
    if type(items) is range:
        return max(0, -((items.start - items.stop) // items.step))  # `len` overflows.
    if tensors.is_tensor(items):
        return next(iter(items.shape), None)
    is_sized = type(items) in (list, tuple, str, bytes, dict, set) or is_dense(items)
    return len(items) if is_sized else None


def is_nan(value: Any) -> bool:
    """It is asked whenever an inner loop ends, so it does not wait for a device."""
    if isinstance(value, float | np.floating):
        return math.isnan(value)
    if library := tensors.library_of(value):
        return library.is_on_host(value) and _has_nan(value, library)
    return is_dense(value) and value.dtype.kind == "f" and bool(np.isnan(value).any())


def _scalar(value: Any) -> Any:
    if isinstance(value, float | np.floating):
        return encode_number(float(value))
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, int | np.integer) and not isinstance(value, np.timedelta64):
        whole = int(value)
        return whole if whole.bit_length() < 1024 else "inf" if whole > 0 else "-inf"
    return str(value)[:80]


def _statistics(array: Any) -> dict[str, Any]:
    """Of a large array, these describe an even sample."""
    stride = array.size // MAX_ELEMENTS | 1
    items = (
        array.ravel()[::stride] if stride == 1 or array.flags.c_contiguous else array.flat[::stride]
    )
    with np.errstate(all="ignore"):
        items = np.abs(items) if items.dtype.kind == "c" else items
        items = np.ascontiguousarray(items, np.float64)
        low, high = float(np.minimum.reduce(items)), float(np.maximum.reduce(items))
        mean = float(np.add.reduce(items)) / len(items)
        least = low if low > 0 else float(np.abs(items[items != 0]).min(initial=np.inf))
    finite = math.isfinite(low) and math.isfinite(high)
    return {
        "min": encode_number(low),
        "max": encode_number(high),
        "mean": encode_number(mean),
        "least": encode_number(least),
        "checksum": zlib.crc32(items.data),
        "nonfinite": 0 if finite else stride * int(np.count_nonzero(~np.isfinite(items))),
    }
