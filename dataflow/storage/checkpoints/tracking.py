"""Names some objects and all that they hold, and notices which of those a run has changed."""

import copy
import enum
import operator
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from types import FunctionType
from typing import Any, NamedTuple

from dataflow.graph.builder import unique
from dataflow.storage.checkpoints import atoms, readings
from dataflow.storage.checkpoints.atoms import is_atom
from dataflow.storage.checkpoints.members import Reading, Uncomparable
from dataflow.storage.checkpoints.objects import (
    NAMESPACES,
    Place,
    contents,
    identity,
    is_iterator,
    is_random,
    is_registered,
    sharer_of,
)
from dataflow.values import nests
from dataflow.values.arrays import is_dense, is_sparse, owner
from dataflow.values.handlers import handler_of
from dataflow.values.instance_types import is_instance_type

PLAIN = (list, dict)
_MAX_NAME = 200
"""A longer name is shortened to its digest, so that a long chain of objects takes linear space."""
_MAX_KEPT_BYTES = 4096
_UNREADABLE = Reading(digest="unreadable")


class Change(NamedTuple):
    """An object that a run has changed."""

    value: Any
    first: Reading
    last: Reading
    undo: list[Any]
    """Its first contents, if they were kept."""


class Readings:
    """Reads each object once, for all who track it. It serves one moment of a run."""

    def __init__(self) -> None:
        self._taken: dict[int, Reading] = {}

    def of(self, value: Any) -> Reading:
        if id(value) not in self._taken:
            try:
                self._taken[id(value)] = readings.read(value)
            except Uncomparable:
                self._taken[id(value)] = _UNREADABLE
        return self._taken[id(value)]


class Way(enum.IntEnum):
    """By what a run comes to an object. The further on, the less a result is likely to need it."""

    GRAPH = enum.auto()
    CODE = enum.auto()
    """Through the variables of code that Python runs itself."""
    OP = enum.auto()
    PURE_OP = enum.auto()


class Route(NamedTuple):
    """How the walk has come to an object."""

    root: str
    is_spared: bool = False
    """Whether the graph is known not to write into the arrays here."""
    is_compared: bool = True
    holder: type | None = None
    """For an object's `__dict__`: the class of that object."""
    owner: tuple[str, Any] | None = None
    """Inside an object of a registered type: that object's name, and its attribute."""
    way: Way = Way.GRAPH


class TrackedObjects:
    """Objects by name, with readings of what they held at first.

    What is inside an object has a name too, such as `history/0`. The objects whose ids are in
    `ignored` are tracked elsewhere. Those of `earlier`, the changes of a stopped run, count as that
    run found them, unless they were changed again since.
    """

    keeps_first_contents = False

    def __init__(self, ignored: Container[Any] = (), earlier: Mapping[Any, Change] = {}) -> None:
        self.known: dict[str, Any] = {}
        self.names: dict[Any, str] = {}
        """By each object's `identity`."""
        self.labels: dict[str, str] = {}
        """What a user calls each root."""
        self.routes: dict[str, Route] = {}
        self.first: dict[str, Reading] = {}
        self.plain: dict[str, list[Any]] = {}
        """In place of `first`, for most lists and dicts: the items of such a reading."""
        self.functions: list[FunctionType] = []
        self.unknown: dict[str, str] = {}
        """The objects that cannot be read, and the type that is in the way in each."""
        self.moved_on: dict[str, Change] = {}
        """Those that count as in `earlier`."""
        self.lengths: dict[str, int] = {}
        """How many items each iterator had left at first."""
        self._ignored, self._earlier = ignored, earlier
        self._earlier_readings = {key: change.first for key, change in earlier.items()}
        self._ordered: dict[str, Sequence[Any]] = {}
        self._watched: list[str] = []
        self._undo: dict[str, list[Any]] = {}
        self._touched: dict[str, set[str]] = {}
        self._inherited: set[str] = set()
        self._exposed: set[str] = set()
        """The spared roots that can be reached in another way too."""
        self._registered: list[str] = []
        self._taken: Counter[str] = Counter()

    def add(self, value: Any, label: str, route: Route) -> None:
        """Track an object and all in it, under the name of the route's root."""
        if is_atom(value):
            self.known[route.root], self.routes[route.root] = value, route
        self._walk([(value, route.root, route)])
        if route.root in self.known:
            self.labels[route.root] = label

    def name(self, value: Any, name: str) -> bool:
        """Give an object a name, unless it has one. Returns whether it is new."""
        if (key := identity(value)) in self.names or key in self._ignored:
            return False
        self.known[name], self.names[key] = value, name
        return True

    def settle(self) -> None:
        """End the adding. From here on, changes are noticed."""
        for name in self._registered:  # Last, so that what others hold too is compared.
            route = self.routes[name]._replace(is_compared=False)
            inside = self._inside(name, route)
            self._walk(
                [(x, n, r._replace(owner=route.owner or (name, k))) for k, x, n, r in inside]
            )
        others = {n: self.known[n] for n in self.routes if n not in self.plain}
        arrays = {name: value for name, value in others.items() if is_dense(value)}
        written = {id(owner(array)) for name, array in arrays.items() if not self._is_spared(name)}
        for name, value in others.items():
            if name in arrays and id(owner(value)) not in written and name not in self.moved_on:
                continue
            if not (is_atom(value) or readings.counts_by_kind(value)):
                self._watch(name, value)

    def afresh(self) -> "TrackedObjects":
        """The same objects, and what they hold by now, tracked from this moment."""
        if not (self.moved_on or self.changes(Readings())):
            fresh = copy.copy(self)
            fresh.lengths = dict(self.lengths)
            return fresh
        fresh = TrackedObjects()
        for name, label in self.labels.items():
            fresh.add(self.known[name], label, self.routes[name])
        fresh.settle()
        return fresh

    def first_reading(self, name: str) -> Reading:
        """An array that no run writes is read only when it is first asked for."""
        if name not in self.first:
            value = self.known[name]
            try:
                self.first[name] = readings.read(value)
            except Uncomparable as error:
                self.first[name], self.unknown[name] = _UNREADABLE, error.kind
            change = self._earlier.get(identity(value))
            if change and change.last.equals(self.first[name]) and not is_iterator(value):
                self.first[name], self.moved_on[name] = change.first, change
        return self.first[name]

    def first_items(self, name: str) -> Sequence[Any]:
        """What an object held at first, in an order that is the same in every process."""
        if name not in self._ordered:
            value, reading, holder = (
                self.known[name],
                self.first_reading(name),
                self.routes[name].holder,
            )
            self._ordered[name] = readings.in_order(value, reading, holder, self._earlier_readings)
        return self._ordered[name]

    def changes(self, now: Readings) -> dict[str, Change]:
        found = {}
        for name in self._watched:
            value, first = self.known[name], self.first[name]
            last = now.of(value)
            is_equal = last.digest == first.digest if is_registered(value) else last.equals(first)
            if name in self._inherited or not is_equal:
                found[name] = Change(value, first, last, self._undo.get(name, []))
        for name, items in self.plain.items():
            value = self.known[name]
            is_keyed = type(value) is dict
            is_as_long = len(items) == len(value) * (1 + is_keyed)
            is_same = is_as_long and all(map(operator.is_, _items(value), items))
            if name in self._inherited or not is_same:
                first, last = Reading(items, is_keyed), now.of(value)
                if name in self._inherited or not last.equals(first):
                    found[name] = Change(value, first, last, [items] * self.keeps_first_contents)
        return found

    def touched(self, name: str, change: Change) -> list[str] | None:
        """For a dict or the like: the keys that the run has set or deleted."""
        value, sides = change.value, (change.first.items, change.last.items)
        is_instance = is_instance_type(type(value)) and type(value) is not Place
        has_entries = type(value) is dict or is_registered(value) or isinstance(value, NAMESPACES)
        if not (has_entries or (is_instance and not hasattr(value, "__len__"))):
            return None
        if not all(atoms.are_simple(items[::2]) for items in sides):
            return None
        first, last = (dict(zip(map(repr, x[::2]), x[1::2], strict=True)) for x in sides)
        kept = {k for k in first.keys() & last.keys() if atoms.is_same(first[k], last[k])}
        owners = (self.routes[inner].owner for inner in self.unknown)
        unread = {repr(found[1]) for found in owners if found and found[0] == name}
        return sorted((first.keys() | last.keys()) - kept | unread | self._touched.get(name, set()))

    def inherit(self, changed: Iterable[str], touched: Mapping[str, list[str]]) -> None:
        """Count as changed what the run that is being resumed had changed."""
        self._inherited = set(changed)
        self._touched = {name: set(keys) for name, keys in touched.items()}

    def label(self, name: str) -> str:
        return self.labels[self.routes[name].root]

    def _is_spared(self, name: str) -> bool:
        return self.routes[name].is_spared and self.routes[name].root not in self._exposed

    def _walk(self, entries: list[tuple[Any, str, Route]]) -> None:
        pending = entries[::-1]
        while pending:
            value, name, route = pending.pop()
            if type(value) in PLAIN and self._add_plain(value, name, route, pending):
                continue
            if is_atom(value):
                continue
            if (earlier := self.routes.get(self.names.get(identity(value), ""))) is not None:
                if earlier.is_spared and not route.is_spared:
                    self._exposed.add(earlier.root)
                continue
            if identity(value) in self._ignored:
                continue
            if own := self._root_of_its_own(value, route):
                name, route = own.root, own
                self.labels[name] = name
            if name in self.known or len(name) > _MAX_NAME:
                name = f"{route.root}/#{atoms.hash_texts([name, str(name in self.known)])}"
            if not self.name(value, name):
                continue
            self.routes[name] = route = self.route_to(value, route)
            if type(value) is FunctionType and not route.owner:
                self.functions.append(value)
            is_plain_array = is_dense(value) and not value.dtype.hasobject
            if is_plain_array and route.is_spared and identity(value) not in self._earlier:
                continue
            inside = [*self._inside(name, route)]
            if is_registered(value):
                self._registered.append(name)
                inside = [x for x in inside if isinstance(x[1], NAMESPACES) or sharer_of(x[1])]
            pending += (entry[1:] for entry in reversed(inside))

    def _add_plain(
        self, value: Any, name: str, route: Route, pending: list[tuple[Any, str, Route]]
    ) -> bool:
        """A quicker way to the same names, for the lists and dicts that most large data is in."""
        key, is_keyed = id(value), type(value) is dict
        if key in self.names or key in self._ignored or key in self._earlier or route.holder:
            return False
        if name == route.root or name in self.known or len(name) > _MAX_NAME:
            return False
        items = [*_items(value)]
        self.known[name], self.names[key], self.routes[name] = value, name, route
        self.plain[name] = items
        for index in range(len(items) - 1, -1, -1) if not atoms.are_simple(items) else ():
            if type(items[index]) not in atoms.SIMPLE:
                pending.append((items[index], _inner_name(name, items, index, is_keyed), route))
        return True

    def _root_of_its_own(self, value: Any, route: Route) -> Route | None:
        """Some objects have the same name wherever they are found."""
        if module := sharer_of(value):  # A new process finds it in any state.
            return Route(f"the generator of {module}", is_compared=False)
        if issubclass(type(value), type) and not route.owner:
            return Route(unique(f"the class {value.__qualname__}", self._taken))
        return None

    def route_to(self, value: Any, route: Route) -> Route:
        """A subclass may treat what lies from here on in another way."""
        return route

    def _inside(self, name: str, route: Route) -> Iterator[tuple[Any, Any, str, Route]]:
        """The objects in one, each with its key, its name and its route."""
        value, reading = self.known[name], self.first_reading(name)
        if atoms.are_simple(reading.items):
            return
        items = self.first_items(name)
        is_spared = route.is_spared and (nests.is_nest(value) or is_sparse(value))
        inner = route._replace(is_spared=is_spared, holder=None)
        for index, item in enumerate(items):
            if not is_atom(item):
                key = items[index - 1] if reading.is_keyed and index % 2 else None
                holder = readings.holder_at(value, items, index) if reading.is_keyed else None
                to_item = inner._replace(holder=holder) if holder else inner
                yield key, item, _inner_name(name, items, index, reading.is_keyed), to_item

    def _watch(self, name: str, value: Any) -> None:
        reading = self.first_reading(name)
        self._watched.append(name)
        if name in self.moved_on:
            self._undo[name] = self.moved_on[name].undo
        elif is_iterator(value):
            self.lengths[name] = operator.length_hint(value)
        elif self.keeps_first_contents and _is_cheap_to_keep(value, reading):
            self._undo[name] = [contents(value)]


def _items(plain: Any) -> Iterable[Any]:
    return chain.from_iterable(plain.items()) if type(plain) is dict else plain


def _inner_name(name: str, items: Sequence[Any], index: int, is_keyed: bool) -> str:
    if not is_keyed:
        return f"{name}/{index}"
    has_key = index % 2 and type(items[index - 1]) in (str, int)
    return f"{name}/{items[index - 1]!r}" if has_key else f"{name}/@{index}"


def _is_cheap_to_keep(value: Any, reading: Reading) -> bool:
    if is_dense(value):
        return bool(value.nbytes <= _MAX_KEPT_BYTES)
    has_contents = handler_of(type(value)).state or isinstance(value, (Place, *NAMESPACES))
    return is_random(value) or (bool(has_contents) and not reading.digest)
