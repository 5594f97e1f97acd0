"""Kernels for sequences, which are lists, optionals, which may be `None`, maps and strings."""

import re
from typing import Any

import numpy as np

from dataflow.frontend.importers.onnx.registry import integers, op
from dataflow.ops.definitions import ResultKind

_ANY = ResultKind.VIEW_OF_ANY


def _position(sequence: list[Any], position: Any, last: int) -> int:
    index: int = position.item()
    if not -len(sequence) <= index <= last:
        raise IndexError(f"A sequence of {len(sequence)} has no position {index}.")
    return index + len(sequence) if index < 0 else index


@op("SequenceEmpty")
def empty(*, dtype: int = 0) -> list[Any]:
    return []


@op("SequenceConstruct", result=_ANY)
def construct(*items: Any) -> list[Any]:
    return list(items)


@op("SequenceLength")
def length(sequence: list[Any]) -> Any:
    return np.int64(len(sequence))


@op("SequenceAt", result=_ANY)
def item_at(sequence: list[Any], position: Any) -> Any:
    return sequence[_position(sequence, position, len(sequence) - 1)]


@op("SequenceInsert", result=_ANY)
def insert(sequence: list[Any], item: Any, position: Any = None) -> list[Any]:
    if position is None:
        return [*sequence, item]
    index = _position(sequence, position, len(sequence))
    return [*sequence[:index], item, *sequence[index:]]


@op("SequenceErase", result=_ANY)
def erase(sequence: list[Any], position: Any = None) -> list[Any]:
    index = _position(sequence, np.int64(-1) if position is None else position, len(sequence) - 1)
    return sequence[:index] + sequence[index + 1 :]


@op("ConcatFromSequence")
def concat(sequence: list[Any], *, axis: int, new_axis: int) -> Any:
    return np.stack(sequence, axis) if new_axis else np.concatenate(sequence, axis)


@op("SplitToSequence", result=_ANY)
def split_up(x: Any, split: Any = None, *, axis: int, keepdims: int) -> list[Any]:
    if split is not None and split.ndim:
        return np.split(x, np.cumsum(integers(split)), axis)[:-1]
    size = 1 if split is None else split.item()
    parts = np.split(x, range(0, x.shape[axis], size), axis)[1:]
    return parts if keepdims or split is not None else [part.squeeze(axis) for part in parts]


@op("Optional", result=_ANY)
def optional(value: Any = None, *, type: None = None) -> Any:
    return value


@op("OptionalHasElement")
def has_element(value: Any = None) -> Any:
    return np.bool_(value is not None)


@op("OptionalGetElement", result=_ANY)
def element(value: Any) -> Any:
    if value is None:
        raise ValueError("The optional is empty.")
    return value


@op("ZipMap")
def zip_map(
    x: Any, *, classlabels_int64s: tuple[int, ...] = (), classlabels_strings: tuple[str, ...] = ()
) -> list[dict[Any, float]]:
    labels = classlabels_int64s or classlabels_strings
    return [dict(zip(labels, row, strict=True)) for row in np.atleast_2d(x).tolist()]


@op("StringNormalizer")
def normalize_strings(
    x: Any,
    *,
    case_change_action: str,
    is_case_sensitive: int,
    stopwords: tuple[str, ...] = (),
    locale: str = "",
) -> Any:
    """For an English `locale`, which `onnx.reference` would set for the whole process."""
    fold: Any = str if is_case_sensitive else str.lower
    change: Any = {"LOWER": str.lower, "UPPER": str.upper, "NONE": str}[case_change_action]
    dropped = set(map(fold, stopwords))
    words = [change(word) for word in x.flat if fold(word) not in dropped]
    return np.array(words or [""], object).reshape(*x.shape[:-1], -1)


@op("RegexFullMatch")
def full_match(x: Any, *, pattern: str = "") -> Any:
    """As in RE2, classes such as `\\w` hold only ASCII."""
    texts, matches = np.asarray(x), re.compile(pattern, re.ASCII).fullmatch
    return np.array([bool(matches(text)) for text in texts.flat], bool).reshape(texts.shape)


@op("StringSplit")
def split_strings(
    x: Any, *, delimiter: str = "", maxsplit: int = -1, outputs: int
) -> tuple[Any, Any]:
    texts = np.asarray(x)
    trimmed = texts.flat if delimiter else map(str.strip, texts.flat)
    rows = [text.split(delimiter or None, maxsplit) if text else [] for text in trimmed]
    counts = np.array([len(row) for row in rows], np.int64)
    width = counts.max(initial=0)
    parts = np.array([row + [""] * (width - len(row)) for row in rows], object)
    return parts.reshape(*texts.shape, width), counts.reshape(texts.shape)
