"""Which mutable objects each value of a converted function may be, and what each call does to them.

A *site* stands for all the objects that one op creates, or that come from one place outside. Sites
flow along the graph and into containers until nothing changes. An immutable value has none.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from dataflow.graph.nodes import Node, Value
from dataflow.values.abstract_types import AbstractType, abstract_type_of, overlap_groups
from dataflow.values.arrays import is_generator
from dataflow.values.handlers import ValueCategory

NEVER = float("inf")


@dataclass(eq=False, slots=True)
class AllocationSite:
    """All the mutable objects that one op creates, or that come from one place outside."""

    part: ValueCategory | None
    number: int
    is_outside: bool = False
    """The caller can see what is written into it."""
    items: set["AllocationSite"] = field(default_factory=set)
    backing: set["AllocationSite"] = field(default_factory=set)
    """For an iterator: what it reads from."""
    escapes_at: float = NEVER
    """From this time on, code outside the graph may refer to it."""
    is_recorded: bool = False
    """It may be a tensor whose uses autograd records."""


Sites = set[AllocationSite]


class PointsToGraph:
    """The sites that each value may refer to, and those that each container may hold.

    `time` is the place in the program of the op in hand. All ops of a loop have the same.
    """

    def __init__(self) -> None:
        self.time = 0
        self.has_grown = False
        self.sites: dict[Any, AllocationSite] = {}
        self.of: dict[Value, Sites] = defaultdict(set)
        self.object = self.site("object", ValueCategory.OBJECT)
        self.bulk = self.site("bulk", None)
        """Marks a value that may be a whole array, and not merely a number or a row of one."""
        self.none = self.site("none", None)
        """Marks an item of a list that may be `None`."""
        self.disturbed_at = NEVER
        """From this time on, what is outside may have changed since the run began."""
        self._escaped: Sites = set()

    def site(
        self, key: Any, part: ValueCategory | None, *, is_outside: bool = False
    ) -> AllocationSite:
        if (key, part) not in self.sites:
            self.sites[key, part] = AllocationSite(part, len(self.sites), is_outside)
        return self.sites[key, part]

    def grow(self, sites: Sites, more: Iterable[AllocationSite]) -> None:
        before = len(sites)
        sites.update(more)
        self.has_grown |= len(sites) > before

    def add_inputs(self, inputs: Mapping[Node, Any]) -> None:
        """Give sites to arguments and constants. Those whose arrays overlap share one."""
        abstract_types = {node: abstract_type_of(value) for node, value in inputs.items()}
        groups = overlap_groups(list(inputs.values()), list(abstract_types.values()))
        for (node, value), group in zip(inputs.items(), groups, strict=True):
            if is_generator(value):
                self.of[Value(node)].add(self.site(("input", group), ValueCategory.GENERATOR))
            else:
                array = self.site(("input", group), ValueCategory.ARRAY)
                self.of[Value(node)] |= self._described(abstract_types[node], array)

    def outside(self, abstract_type: AbstractType) -> Sites:
        """The sites of a value that is read from outside, where it had this type at first."""
        array = self.site("outside", ValueCategory.ARRAY, is_outside=True)
        return self._described(abstract_type, array) | self._put_outside()

    def _described(self, abstract_type: AbstractType, array: AllocationSite) -> Sites:
        sites = set()
        for part in sorted(
            abstract_type, key=_spelled
        ):  # Sites get the same numbers in every process.
            if part is ValueCategory.ARRAY:
                sites |= {array, self.bulk}
            elif part in (ValueCategory.TENSOR, ValueCategory.RECORDED):
                self.has_grown |= part is ValueCategory.RECORDED and not array.is_recorded
                array.is_recorded |= part is ValueCategory.RECORDED
            elif part is ValueCategory.OBJECT:
                sites.add(self.object)
            elif part is ValueCategory.GENERATOR:
                sites.add(self.site("outside", part, is_outside=True))
            else:
                container = self.site((part, array), ValueCategory.CONTAINER, is_outside=True)
                container.items |= self._described(part, array)
                sites.add(container)
        return sites

    def _put_outside(self) -> Sites:
        if self.time < self.disturbed_at:
            return set()
        unseen = self.site("outside", ValueCategory.ARRAY, is_outside=True)
        return {unseen, *(site for site in self._escaped if site.escapes_at <= self.time)}

    def escape(self, sites: Sites, *, is_stored: bool = False) -> None:
        """Outside code gets these sites. If they are `stored` there, even objects may come back."""
        if self.time < self.disturbed_at:
            self.disturbed_at, self.has_grown = self.time, True
        for site in self.reach(sites):
            if self.time < site.escapes_at and site.part and (is_stored or site is not self.object):
                site.escapes_at, self.has_grown = self.time, True
                self._escaped.add(site)

    @property
    def escaped(self) -> Sites:
        return self._escaped - {self.object}

    def items(self, sites: Sites) -> Sites:
        """What indexing or iterating may give. An item of an array may be a view of it."""
        found = {site for site in sites if site.part in (ValueCategory.ARRAY, ValueCategory.OBJECT)}
        for site in sites:
            found |= self.held(site)
        return found

    def held(self, site: AllocationSite) -> Sites:
        if site.part is not ValueCategory.CONTAINER:
            return site.items
        if site.is_outside:
            return site.items | self._put_outside()
        return site.items | {self.object} if site.escapes_at <= self.time else site.items

    def reach(self, sites: Iterable[AllocationSite]) -> Sites:
        """These sites and all that they hold, at any depth."""
        found = set(sites)
        pending = [
            site for site in found if site.part in (ValueCategory.CONTAINER, ValueCategory.ITERATOR)
        ]
        while pending:
            site = pending.pop()
            new = (self.held(site) | site.backing) - found
            found |= new
            pending += new
        return found


def _spelled(part: ValueCategory | AbstractType) -> str:
    return part.name if isinstance(part, ValueCategory) else str(sorted(map(_spelled, part)))
