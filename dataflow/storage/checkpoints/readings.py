"""Reads one object's state, so that it can be compared: with a later one, or in another process.

Stored checkpoints hold digests of these readings, so a change to them needs a new format.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from dataflow.storage.checkpoints import code
from dataflow.storage.checkpoints.atoms import are_simple, hash_texts, is_atom, text_of, texts_of
from dataflow.storage.checkpoints.members import Reading, Uncomparable, flat, split
from dataflow.storage.checkpoints.objects import (
    NAMESPACES,
    sharer_of,
)
from dataflow.values import instance_types
from dataflow.values.handlers import by_type, is_within
from dataflow.values.outside import is_outside

_MAX_SORTED_ITEMS = 40
_INCIDENTAL = {
    "networkx": ("__networkx_cache__",),
    "scipy.sparse": ("_has_canonical_format", "_has_sorted_indices"),
    "scipy.sparse.linalg": ("_MatrixLinearOperator__adj", "_adj"),
    "sklearn.feature_extraction": ("_stop_words_id",),
}
"""By package: the attributes that hold caches or ids, and tell nothing of how an object behaves."""


def read(value: Any) -> Reading:
    """Raises `Uncomparable` for an object of unknown kind."""
    reading, parts = split(value)
    if parts is None:
        return reading
    if are_simple(parts):
        return reading._replace(digest=hash_texts(texts_of(parts)))
    digest, found = _deep_digest(parts)
    more = flat((f"code {i}", x) for i, x in enumerate(found)) if reading.is_keyed else found
    return Reading([*reading.items, *more], reading.is_keyed, digest)


def in_order(
    value: Any,
    reading: Reading,
    holder: type | None = None,
    earlier: Mapping[Any, Reading] = {},
) -> Sequence[Any]:
    """A reading's items in an order that is the same in every process.

    `holder` is the class of the object whose `__dict__` this is, if any. `earlier` has, by id,
    the readings that count in place of some objects' present ones.
    """
    if isinstance(value, set | frozenset) and not reading.is_keyed:
        return sorted(reading.items, key=lambda item: _sort_key(item, earlier))
    if holder and type(value) is dict:
        entries = zip(reading.items[::2], reading.items[1::2], strict=True)
        incidental = _incidental_attributes(holder)
        kept = (pair for pair in entries if pair[0] not in incidental)
        return flat(sorted(kept, key=lambda pair: str(pair[0])))
    return reading.items


def holder_at(value: Any, items: Sequence[Any], index: int) -> type | None:
    """An object's class, if this item of it is its `__dict__`."""
    key = items[index - 1] if index % 2 and type(value) is not dict else None
    return type(value) if type(key) is str and key == instance_types.ATTRIBUTES else None


@by_type
def _incidental_attributes(kind: type) -> frozenset[str]:
    found = {"__orig_class__"}
    for base in filter(code.counts_by_name, kind.__mro__):
        found.update(k for k, x in vars(base).items() if type(x) is functools.cached_property)
        for package, names in _INCIDENTAL.items():
            found.update(names if is_within(base.__module__, package) else ())
    return frozenset(found)


def kind_of(value: Any) -> str:
    """What an object is, apart from what it holds."""
    if issubclass(type(value), NAMESPACES):
        return code.name_of(value)
    return "outside" if is_outside(value) else _name_of_type(type(value))


_name_of_type = by_type(code.name_of)


def counts_by_kind(value: Any) -> bool:
    """Whether `kind_of` says all that there is to compare."""
    is_code = issubclass(type(value), NAMESPACES)
    return code.counts_by_name(value) if is_code else is_outside(value)


def _sort_key(value: Any, earlier: Mapping[Any, Reading] = {}, depth: int = 3) -> str:
    """Objects that tie are taken in any order. That may refuse a resume, but never mixes one up."""
    if is_atom(value):
        return text_of(value)
    inner: list[str] = []
    if depth and not issubclass(type(value), (*NAMESPACES, set, frozenset)):
        try:
            items = (earlier.get(id(value)) or split(value)[0]).items
        except Uncomparable:
            items = ()
        inner = sorted(_sort_key(item, earlier, depth - 1) for item in items[:_MAX_SORTED_ITEMS])
    return hash_texts([kind_of(value), *inner])


def _deep_digest(parts: Sequence[Any]) -> tuple[str, list[Any]]:
    """The digest of some values with all that they hold, but for code and modules' own generators.

    Those are returned, to be read by themselves.
    """
    texts: list[str] = []
    found: list[Any] = []
    pending: list[tuple[Any, type | None]] = [([*parts], None)]
    numbers = {id(x): -1 for x in getattr(parts, "excluded", ()) if not is_atom(x)}
    for value, holder in pending:
        texts.append(kind_of(value))
        if counts_by_kind(value):
            continue
        if issubclass(type(value), NAMESPACES) or sharer_of(value):
            found.append(value)
            continue
        reading, inner = split(value)
        items = [*in_order(value, reading, holder), *(inner or ())]
        texts.append(str(len(items)))
        if are_simple(items):
            texts += texts_of(items)
            continue
        for index, item in enumerate(items):
            if is_atom(item):
                texts.append(text_of(item))
                continue
            if id(item) not in numbers:
                numbers[id(item)] = len(pending)
                pending.append((item, holder_at(value, items, index)))
            texts.append(f"#{numbers[id(item)]}")
    return hash_texts(texts), found
