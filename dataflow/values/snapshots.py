"""Copies of a loop's variables, which stay as they are while the loop goes on."""

import copy
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from dataflow.ops import nests
from dataflow.ops.sorts import is_immutable_type
from dataflow.ops.values import is_dense, is_generator, is_sparse

_COST_OF_OBJECT = 2000
_COST_OF_ITEM = 50
"""In bytes of an array that take as long to copy."""

_SEQUENCES = (list, tuple, deque)
_MAPPINGS = (dict, OrderedDict, defaultdict)
_HEAP_TYPE = 1 << 9


class TooLarge(Exception):
    """Copying would cost more than was allowed."""


class Snapshotter:
    """Copies arrays, containers and plain objects, and runs none of the user's code to do it.

    Anything else, such as a file or an iterator, stays the object that it is. What was one object
    in two variables still is.
    """

    def __init__(self, limit: float) -> None:
        self.limit = limit
        """How many more bytes it may copy."""
        self._copies: dict[int, Any] = {}

    def copy_all(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        before = dict(self._copies)
        try:
            return {name: self._copy(value) for name, value in variables.items()}
        except (TooLarge, RecursionError):
            self._copies = before  # Some of the new ones are half made.
            raise TooLarge from None

    def _charge(self, cost: int) -> None:
        if cost > self.limit:
            raise TooLarge
        self.limit -= cost

    def _copy(self, value: Any) -> Any:
        if is_immutable_type(type(value)):
            return value
        if id(value) not in self._copies:
            self._charge(_COST_OF_OBJECT)
            self._copies[id(value)] = self._duplicate(value)
        return self._copies[id(value)]

    def _duplicate(self, value: Any) -> Any:
        kind = type(value)
        if is_dense(value):
            self._charge(value.nbytes)
            return value.copy(order="K")
        if is_sparse(value) or is_generator(value):
            self._charge(12 * getattr(value, "nnz", 0))
            return copy.deepcopy(value)
        if kind in (set, bytearray):
            self._charge(_COST_OF_ITEM * len(value))
            return kind(value)
        if kind in _MAPPINGS:
            self._charge(_COST_OF_ITEM * len(value))
            duplicate = self._copies[id(value)] = value.copy()
            duplicate.update(zip(value, self._items([*value.values()]), strict=True))
            return duplicate
        if kind in _SEQUENCES or nests.is_nest(value):
            self._charge(_COST_OF_ITEM * len(value))
            if isinstance(value, tuple):
                return nests.rebuild(value, self._items([*value]))
            duplicate = self._copies[id(value)] = [] if kind is list else deque(maxlen=value.maxlen)
            duplicate.extend(self._items([*value]))
            return duplicate
        if not _is_plain_class(kind):
            return value
        duplicate = self._copies[id(value)] = (
            kind() if kind is SimpleNamespace else object.__new__(kind)
        )
        _attributes(duplicate).update(self._copy(_attributes(value)))
        return duplicate

    def _items(self, items: list[Any]) -> list[Any]:
        if all(map(is_immutable_type, set(map(type, items)))):
            return items
        if _COST_OF_OBJECT * len(items) > self.limit:
            raise TooLarge
        return [*map(self._copy, items)]


def _attributes(instance: Any) -> dict[str, Any]:
    attributes: dict[str, Any] = object.__getattribute__(instance, "__dict__")
    return attributes


def _is_plain_class(kind: type) -> bool:
    """Whether its instances are all in their `__dict__`, and own nothing that they must release."""
    bases = kind.__mro__[:-1]
    return kind is SimpleNamespace or (
        kind.__new__ is object.__new__  # type: ignore[comparison-overlap]
        and any("__dict__" in vars(base) for base in bases)
        and not any(vars(base).get("__slots__") or "__del__" in vars(base) for base in bases)
        and all(base.__flags__ & _HEAP_TYPE for base in bases)
    )
