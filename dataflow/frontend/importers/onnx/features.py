"""Kernels for the ops of `ai.onnx.ml` that prepare features. One vector counts as one row."""

from typing import Any

import numpy as np

from dataflow.frontend.importers.onnx.registry import Attributes, op

Floats = tuple[float, ...]
Integers = tuple[int, ...]
Strings = tuple[str, ...]


@op("Scaler")
def rescale(x: Any, *, offset: Floats = (0.0,), scale: Floats = (1.0,)) -> Any:
    return ((x - np.array(offset, np.float32)) * np.array(scale, np.float32)).astype(np.float32)


@op("Normalizer")
def normalize_rows(x: Any, *, norm: str) -> Any:
    """MAX divides by the largest value, and not by the largest magnitude."""
    x = x.astype(np.result_type(x, np.float32), copy=False)
    if norm == "MAX":
        divisors = x.max(-1, keepdims=True)
    else:
        divisors = np.linalg.norm(x, 1 if norm == "L1" else 2, -1, keepdims=True)
    return (x / np.where(divisors == 0, 1, divisors)).astype(np.float32)


@op("Imputer")
def impute(
    x: Any,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Integers = (),
    replaced_value_float: float,
    replaced_value_int64: int,
) -> Any:
    replaced = replaced_value_float if imputed_value_floats else replaced_value_int64
    is_missing = np.isnan(x) if np.isnan(replaced) else x == replaced
    return np.where(is_missing, np.array(imputed_value_floats or imputed_value_int64s, x.dtype), x)


@op("OneHotEncoder")
def encode_one_hot(
    x: Any, *, cats_int64s: Integers = (), cats_strings: Strings = (), zeros: int
) -> Any:
    values = np.asarray(x, object) if cats_strings else np.asarray(x).astype(np.int64)
    is_hot = values[..., None] == np.array(cats_strings or cats_int64s, values.dtype)
    if not zeros and (unknown := values[~is_hot.any(-1)]).size:
        raise ValueError(f"OneHotEncoder has no category {unknown[0]!r}.")
    return is_hot.astype(np.float32)


@op("FeatureVectorizer")
def join_features(*parts: Any, inputdimensions: Integers) -> Any:
    """Each part is cut, or filled up with zeros, to its width."""
    blocks = []
    for part, width in zip(map(np.atleast_2d, parts), inputdimensions, strict=True):
        rows = part.reshape(len(part), np.prod(part.shape[1:]))[:, :width]
        blocks.append(np.pad(rows.astype(np.float32), [(0, 0), (0, width - rows.shape[1])]))
    return np.hstack(blocks)


def _has_a_nan_key(given: Attributes) -> bool:
    return bool(np.isnan(given.get("keys_floats", ())).any())


@op("LabelEncoder", accepts=_has_a_nan_key)
def encode_floats(
    x: Any,
    *,
    keys_floats: Floats,
    values_floats: Floats = (),
    values_int64s: Integers = (),
    values_strings: Strings = (),
    default_float: float,
    default_int64: int,
    default_string: str,
) -> Any:
    """For keys that include NaN, which `onnx.reference` never finds."""
    values: Any
    if values_floats:
        values = np.array([*values_floats, default_float], np.float32)
    elif values_int64s:
        values = np.array([*values_int64s, default_int64], np.int64)
    else:
        values = np.array([*values_strings, default_string], object)
    places = {repr(key + 0.0): place for place, key in enumerate(keys_floats)}
    return values[[places.get(repr(float(key) + 0.0), -1) for key in x.flat]].reshape(x.shape)
