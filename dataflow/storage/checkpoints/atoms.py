"""Atoms: the values that never change, and whose identity does not count. And their digests."""

import enum
import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from dataflow.values.abstract_types import is_immutable_type
from dataflow.values.handlers import by_type, is_within

SIMPLE = frozenset([bool, float, int, str, type(None)])
_PRINTED_MODULES = ("datetime", "decimal", "pathlib", "typing")
_MAX_ATOM_DEPTH = 8


@by_type
def _is_atom_type(kind: type) -> bool:
    is_printed = is_within(kind.__module__, *_PRINTED_MODULES) and not issubclass(kind, type)
    return is_printed or (is_immutable_type(kind) and not issubclass(kind, enum.Enum))


def is_atom(value: Any, depth: int = _MAX_ATOM_DEPTH) -> bool:
    kind: type = type(value)
    if kind in SIMPLE:
        return True
    if kind is tuple or kind is frozenset:
        return are_simple(value) or (depth > 0 and all(is_atom(x, depth - 1) for x in value))
    return _is_atom_type(kind)


def are_simple(values: Iterable[Any]) -> bool:
    return SIMPLE.issuperset(map(type, values))


def is_same(first: Any, second: Any) -> bool:
    if first is second or type(first) is not type(second):
        return first is second
    return is_atom(first) and is_atom(second) and text_of(first) == text_of(second)


def text_of(atom: Any) -> str:
    kind = type(atom)
    if kind is int:
        return hex(atom)  # Decimal printing refuses very long integers.
    if kind is tuple or kind is frozenset:
        texts = texts_of(atom) if kind is tuple else sorted(map(text_of, atom))
        return f"{kind.__name__}({','.join(texts)})"
    if issubclass(kind, np.generic):
        # This ignores the print options, and the padding of a long double.
        is_inexact = issubclass(kind, np.inexact)
        digits = map(np.format_float_scientific, (atom.real, atom.imag)) if is_inexact else ()
        return f"{atom.dtype.str} {' '.join(digits) or atom.tobytes().hex()}"
    return ascii(atom)


def texts_of(atoms: Sequence[Any]) -> list[str]:
    """Like `text_of` for each, but quicker."""
    try:
        return [ascii(atoms)] if are_simple(atoms) else [*map(text_of, atoms)]
    except ValueError:
        return [*map(text_of, atoms)]


def hash_texts(texts: Sequence[str]) -> str:
    whole = f"{[*map(len, texts)]}{''.join(texts)}"
    return hashlib.sha256(whole.encode(errors="surrogatepass")).hexdigest()[:32]
