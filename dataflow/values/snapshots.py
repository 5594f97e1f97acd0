"""Copies of a loop's variables, which stay as they are while the loop goes on."""

import contextlib
import copy
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

from dataflow.values import nests, tensors
from dataflow.values.abstract_types import is_immutable_type
from dataflow.values.arrays import is_dense, is_generator, is_sparse

_COST_OF_OBJECT = 2000
_COST_OF_ITEM = 50
"""In bytes of an array that take as long to copy."""

_MAPPINGS = (OrderedDict, defaultdict, dict)
_BASES = (*_MAPPINGS, list, deque, set, SimpleNamespace, object)
_HEAP_TYPE = 1 << 9


class NotCopied(Exception):
    """Copying would cost more than was allowed, or has failed."""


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
        except Exception:  # Another thread may be changing a value. No run fails for its state.
            self._copies = before  # Some of the new ones are half made.
            raise NotCopied from None

    def _charge(self, cost: int) -> None:
        if cost > self.limit:
            raise NotCopied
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
        if library := tensors.library_of(value):
            self._charge(library.nbytes(value))
            return library.snapshot(value)
        if tensors.library_of_type(kind) and getattr(value, "requires_grad", False):
            return value.detach()  # A sparse one. A copy must keep no autograd graph alive.
        if is_sparse(value) or is_generator(value):
            self._charge(12 * getattr(value, "nnz", 0))
            return copy.deepcopy(value)
        if kind is bytearray:
            self._charge(len(value))
            return bytearray(value)
        if isinstance(value, tuple) and nests.is_nest(value):
            self._charge(_COST_OF_ITEM * len(value))
            return nests.rebuild(value, self._items([*value]))
        base: Any = next(base for base in kind.__mro__ if base in _BASES)
        if (duplicate := _blank(kind, base)) is None:
            return value
        self._copies[id(value)] = duplicate
        if base not in (SimpleNamespace, object):
            self._charge(_COST_OF_ITEM * base.__len__(value))
            self._copy_items(value, duplicate, base)
        if kind is not base or kind is SimpleNamespace:
            self._copy_attributes(value, duplicate)
        return duplicate

    def _copy_items(self, value: Any, duplicate: Any, base: Any) -> None:
        """The methods are the base's, as a subclass's are the user's code."""
        if base in _MAPPINGS:
            keys, items = [*base.keys(value)], self._items([*base.values(value)])
            for key, item in zip(keys, items, strict=True):
                base.__setitem__(duplicate, key, item)
            if base is defaultdict:
                base.__init__(duplicate, object.__getattribute__(value, "default_factory"))
        elif base is set:
            base.update(duplicate, value)
        else:
            bound = [object.__getattribute__(value, "maxlen")] if base is deque else []
            base.__init__(duplicate, self._items([*base.__iter__(value)]), *bound)

    def _copy_attributes(self, value: Any, duplicate: Any) -> None:
        classes = [*map(vars, type(value).__mro__)]
        if any("__dict__" in members for members in classes):
            _attributes(duplicate).update(self._copy(_attributes(value)))
        for members in (members for members in classes if "__slots__" in members):
            for slot in (x for x in members.values() if type(x) is MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # It is not set.
                    slot.__set__(duplicate, self._copy(slot.__get__(value)))

    def _items(self, items: list[Any]) -> list[Any]:
        if all(map(is_immutable_type, set(map(type, items)))):
            return items
        if _COST_OF_OBJECT * len(items) > self.limit:
            raise NotCopied
        return [*map(self._copy, items)]


def _attributes(instance: Any) -> dict[str, Any]:
    attributes: dict[str, Any] = object.__getattribute__(instance, "__dict__")
    return attributes


def _blank(kind: type, base: Any) -> Any:
    """An empty instance. `None` if the class has compiled state, or something to release."""
    added = [x for x in kind.__mro__ if x not in base.__mro__]
    if kind is object or any(
        not x.__flags__ & _HEAP_TYPE or "__new__" in vars(x) or "__del__" in vars(x) for x in added
    ):
        return None
    try:
        return base.__new__(kind)
    except TypeError:  # Cython's types look like Python's own, but the interpreter can tell.
        return None
