"""Notices which of some objects a run has changed, saves those, and puts their contents back."""

import operator
from collections.abc import Container, Iterable, Mapping
from types import FunctionType
from typing import Any

from dataflow.frontend.conversion.sources import code_digest
from dataflow.storage.checkpoints.objects import (
    contents,
    digest_of,
    entries_of,
    is_container,
    is_iterator,
    is_registered,
    is_transparent,
    items_of,
    may_change,
    refill,
)
from dataflow.values import nests
from dataflow.values.abstract_types import is_immutable
from dataflow.values.python_types import pairs, set_attributes, unpaired

_MAX_DEPTH = 8


class TrackedObjects:
    """Objects by name, with digests of what they held at first.

    What is inside an object has a name too, such as `history/0`. The objects whose ids are in
    `ignored` are tracked elsewhere.
    """

    def __init__(self, ignored: Container[int] = ()) -> None:
        self.known: dict[str, Any] = {}
        self.labels: dict[str, str] = {}
        """What a user calls each object whose contents count."""
        self.names: dict[int, str] = {}
        self.functions: list[tuple[FunctionType, str]] = []
        self.mutable: list[str] = []
        self.first: dict[str, str] = {}
        self.owners: dict[str, tuple[str, str]] = {}
        """For what is inside an object of a registered type: that object, and its attribute."""
        self.lengths: dict[str, int] = {}
        """How many items each iterator had left at first."""
        self._roots: list[tuple[str, bool]] = []
        self._ignored = ignored
        self._first_entries: dict[str, dict[str, str]] = {}
        self._touched: dict[str, set[str]] = {}

    def add(self, value: Any, name: str, label: str, is_spared: bool, depth: int = 0) -> None:
        """Track an object and all in it. A run never writes into arrays that are `spared`."""
        if is_immutable(value) and not depth:
            self.known[name], self.labels[name] = value, label
        if is_immutable(value) or not self.name(value, name):
            return
        self.labels[name] = label
        if not depth:
            self._roots.append((name, is_spared))
        if may_change(value, is_spared):
            self.mutable.append(name)
        if isinstance(value, FunctionType):
            self.functions.append((value, name))
        for key, item in self.items_of(value) if depth < _MAX_DEPTH else ():
            if is_registered(value) or name in self.owners:
                self.owners[f"{name}/{key}"] = self.owners.get(name, (name, key))
            self.add(item, f"{name}/{key}", label, is_spared and nests.is_nest(value), depth + 1)

    def name(self, value: Any, name: str) -> bool:
        """Give an object a name, unless it has one. Returns whether it is new."""
        if id(value) in self.names or id(value) in self._ignored:
            return False
        self.known[name], self.names[id(value)] = value, name
        return True

    def settle(self) -> None:
        """Take the digests that later contents are compared with."""
        self.first = {name: self.digest(name) for name in self.mutable}
        self._first_entries = {name: self._entry_digests(name) for name in self.mutable}
        iterators = (name for name in self.mutable if is_iterator(self.known[name]))
        self.lengths = {name: operator.length_hint(self.known[name]) for name in iterators}

    def afresh(self) -> "TrackedObjects":
        """The same objects, and what they hold by now, tracked from this moment."""
        fresh = TrackedObjects()
        for name, is_spared in self._roots:
            fresh.add(self.known[name], name, self.labels[name], is_spared)
        for name in self.mutable:
            if name not in fresh.known and fresh.name(self.known[name], name):
                fresh.mutable.append(name)
        fresh.settle()
        return fresh

    def changed(self) -> list[str]:
        return [name for name in self.mutable if self.digest(name) != self.first[name]]

    def touched(self, names: Iterable[str]) -> dict[str, list[str]]:
        """For those that are dicts or the like: the keys that the run has set or deleted."""
        found = {}
        for name in (name for name in names if entries_of(self.known[name]) is not None):
            differing = self._entry_digests(name).items() ^ self._first_entries[name].items()
            found[name] = sorted({key for key, _ in differing} | self._touched.get(name, set()))
        return found

    def inherit(self, changed: Iterable[str], touched: Mapping[str, list[str]]) -> None:
        """Count as changed what the run that is being resumed had changed."""
        self.first |= dict.fromkeys(self.first.keys() & changed, "")
        self._touched = {name: set(keys) for name, keys in touched.items()}

    def put_back(self, name: str, saved: Any, touched: Container[str] | None = None) -> None:
        """Give an object the saved contents. With `touched`, only those keys of it change."""
        value = self.known[name]
        if touched is None or (fresh := entries_of(value)) is None:
            return refill(value, saved)
        kept = {key: item for key, item in fresh.items() if repr(key) not in touched}
        if is_registered(value):
            refill(value, saved)
            set_attributes(value, {key: x for key, x in kept.items() if is_transparent(x)})
        else:
            refill(value, pairs(unpaired(saved) | kept))

    def digest(self, name: str) -> str:
        value = self.known[name]
        if not (is_container(value) or nests.is_nest(value)):
            return digest_of(value, self.code_of)
        items = [*map(self._by_name, contents(value))]
        if type(value) is set:
            items = sorted(digest_of(item, self.code_of) for item in items)
        return digest_of(items, self.code_of)

    @staticmethod
    def code_of(function: FunctionType) -> Any:
        """What tells a function from others."""
        return code_digest(function)

    def items_of(self, value: Any) -> Iterable[tuple[Any, Any]]:
        """What is inside an object. A dict's items go by their keys, which outlast an edit."""
        if (entries := entries_of(value)) is None:
            return items_of(value)
        named = [(repr(key), item) for key, item in entries.items()]
        return named + [pair for pair in items_of(value) if pair[0] == "attributes"]

    def _by_name(self, item: Any) -> Any:
        return item if is_immutable(item) else [self.names.get(id(item), item)]

    def _entry_digests(self, name: str) -> dict[str, str]:
        entries = entries_of(self.known[name]) or {}
        return {repr(k): digest_of(self._by_name(x), self.code_of) for k, x in entries.items()}
