"""Writes a result as a file that `np.load` reads without pickle."""

import datetime
import json
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from dataflow.targets import TargetError
from dataflow.values import nests, tensors
from dataflow.values.handlers import handler_of
from dataflow.values.user_types import REGISTERED, saved_state


def check_path(path: Path) -> None:
    """Refuse a path before there is a result to lose."""
    if path.suffix.lower() not in (".npz", ".npy"):
        raise TargetError(f"Cannot tell the format of {path}. End it in .npz or .npy.")
    if not os.access(path.parent, os.W_OK):
        raise TargetError(f"Cannot write {path}: its folder is missing or read-only. Check -o.")


def write(value: Any, path: Path) -> dict[str, np.ndarray]:
    """Replace a `.npz` or `.npy` file in one step. Returns the arrays by their keys."""
    arrays: dict[str, np.ndarray] = {}
    for key, array in _entries(value, None):
        while key in arrays:  # As with the keys 1 and "1".
            key += "_"
        arrays[key] = array
    is_archive = path.suffix.lower() == ".npz"
    if not is_archive and len(arrays) != 1:
        raise TargetError(f"The result has {len(arrays)} arrays, and {path} holds one. Use .npz.")
    draft = path.with_name(f".{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            if is_archive:
                # `np.savez` would take a key such as "file" for one of its own parameters.
                with zipfile.ZipFile(file, "w") as archive:
                    for key, array in arrays.items():
                        with archive.open(f"{key}.npy", "w", force_zip64=True) as entry:
                            np.save(entry, array, allow_pickle=False)
            else:
                np.save(file, next(iter(arrays.values())), allow_pickle=False)
        draft.replace(path)
    except OSError as error:
        reason = error.strerror or error
        raise TargetError(f"Cannot write {path}: {reason}. Check -o and the free space.") from error
    finally:
        draft.unlink(missing_ok=True)
    return arrays


def _entries(value: Any, key: str | None) -> Iterator[tuple[str, np.ndarray]]:
    """`result` for one value, `result_0` for a tuple's first, and a dict's or a field's name."""
    prefix, own = ("", "result") if key is None else (f"{key}.", key)
    if isinstance(value, dict) or (nests.is_nest(value) and hasattr(value, "_fields")):
        for name, item in (value if isinstance(value, dict) else value._asdict()).items():
            yield from _entries(item, f"{prefix}{name}")
    elif type(value) is list and len({type(item) for item in value}) < 2 and _is_flat(value):
        yield own, _as_array(value, own)
    elif nests.is_nest(value):
        for index, item in enumerate(value):
            yield from _entries(item, f"{own}_{index}")
    elif handler_of(type(value)).tag == REGISTERED:
        yield from _entries(saved_state(value), key)
    elif handler_of(type(value)).tag in ("pandas.DataFrame", "pandas.Series"):
        yield from _columns(value, prefix, own)
    elif hasattr(value, "tocsr"):  # The keys are those that `scipy.sparse.load_npz` reads.
        matrix = value.tocsr()
        yield f"{prefix}format", np.array(b"csr")
        for name in ("shape", "data", "indices", "indptr"):
            yield prefix + name, np.asarray(getattr(matrix, name))
    elif isinstance(value, np.ma.MaskedArray):
        yield own, np.asarray(value)
        yield f"{own}.mask", np.ma.getmaskarray(value)
    else:
        yield own, _as_array(value, own)


def _columns(table: Any, prefix: str, own: str) -> Iterator[tuple[str, np.ndarray]]:
    """A data frame's or a series' index, level by level, and then its values."""
    index = table.index
    for level, name in enumerate(index.names):
        default = f"index_{level}" if index.nlevels > 1 else "index"
        key = f"{prefix}{default if name is None else name}"
        yield key, _column(index.get_level_values(level), key)
    columns = [(f"{prefix}{k}", v) for k, v in table.items()] if table.ndim == 2 else [(own, table)]
    for key, column in columns:
        yield key, _column(column, key)


def _column(column: Any, key: str) -> np.ndarray:
    if getattr(column.dtype, "tz", None):
        return np.asarray(column.array.tz_convert(None))
    array, is_missing = np.asarray(column), np.asarray(column.isna())
    if not array.dtype.hasobject:
        return array
    is_text = all(isinstance(item, str) for item in array[~is_missing])
    items = np.where(is_missing, "" if is_text else np.nan, array).tolist()
    return _as_array(items, key)


def _is_flat(items: list[Any]) -> bool:
    return all(isinstance(item, int | float | complex | str | np.generic) for item in items)


def _as_array(value: Any, key: str) -> np.ndarray:
    if value is None:
        return np.empty(0)
    if isinstance(value, np.random.Generator):
        value = json.dumps(value.bit_generator.state, default=np.ndarray.tolist)
    if isinstance(value, datetime.date | datetime.time | PurePath):
        value = str(value)
    if library := tensors.library_of(value):
        return np.array(library.to_numpy(value))
    array = np.array(None) if tensors.is_tensor_like(value) else np.asarray(value)
    if not array.dtype.hasobject:
        return array
    if all(isinstance(item, int) for item in array.flat):  # They are too large for 64 bits.
        return array.astype(str)
    raise TargetError(
        f"Cannot write {key}, a {type(value).__name__}, as an array. Return arrays, numbers and "
        "text, in tuples, lists and dicts."
    )
