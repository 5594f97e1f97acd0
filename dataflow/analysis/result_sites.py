"""The sites of a call's result, by the traits of its kernel."""

from collections.abc import Iterable
from typing import Any

from dataflow.analysis.points_to import PointsToGraph, Sites
from dataflow.graph.nodes import Node
from dataflow.ops.base import Call, Verbatim, slots
from dataflow.ops.definitions import Category, Cost, ResultKind
from dataflow.ops.library import syntax
from dataflow.values import nests
from dataflow.values.handlers import ValueCategory

_JOINING = {"add", "sub", "mul", "and", "or", "xor"}
"""The operators that make a container out of containers."""


class CallSites:
    """One call, with the sites of its arguments."""

    def __init__(self, points_to: PointsToGraph, node: Node, call: Call) -> None:
        self._points_to, self._node, self._call = points_to, node, call
        self._kernel, self._name = call.kernel, call.kernel.operation
        given = [*call.args, *call.kwargs.values()]
        sites = [self._argument(template, place) for place, template in enumerate(given)]
        count = min(len(call.args), 1)
        self.first: Sites = set().union(*sites[:count])
        self.others: Sites = set().union(*sites[count:])
        self.all = self.first | self.others
        self.reached = points_to.reach(self.all)

    def sites_at(self, indexes: Iterable[int]) -> Sites:
        return set().union(*(self._points_to.of[self._node.inputs[index]] for index in indexes))

    def _argument(self, template: Any, place: int) -> Sites:
        """A tuple that is written out in the call is a container too, though no op makes it."""
        sites = self.sites_at(slots(template))
        is_key = place == 1 and self._kernel.category is Category.INDEXING
        if not (sites and nests.is_nest(template)) or is_key or self._call.kernel is syntax.DISPLAY:
            return sites
        own = self._points_to.site((self._node, place), ValueCategory.CONTAINER)
        self._points_to.grow(own.items, sites | {own} if _holds_nest(template) else sites)
        return {own} | sites & {self._points_to.bulk}

    @property
    def stored(self) -> Sites:
        """What the call may put into a container that it writes."""
        items = self._points_to.items(self.others)
        takes_pairs = self._name in ("container.update", "or")
        return self.others | items | (self._points_to.items(items) if takes_pairs else set())

    @property
    def makes_object_array(self) -> bool:
        """Such an array holds whatever is put into it, so it counts as an object."""
        call = self._call
        if not call.kernel.module.startswith("numpy") and self._name != "astype":
            return False
        given = [*call.args, *call.kwargs.values()]
        if any(type(x) is str and x in ("O", "object") for x in given):
            return True
        if self._name in ("full", "full_like"):
            return call.kwargs.get("fill_value", [*call.args, 0, 0][1]) is None
        return self._name in ("array", "asarray") and self._points_to.none in self._points_to.reach(
            self.first
        )

    @property
    def is_light(self) -> bool:
        kernel = self._call.kernel
        if kernel.inert or kernel.attribute or kernel.cost is Cost.NOTHING:
            return True
        if self._kernel.category is Category.INDEXING:
            return self._points_to.bulk not in self.others and not self._has_slice()
        return kernel.quick and self._points_to.bulk not in self.all

    def result(self) -> Sites:
        points_to, kernel = self._points_to, self._call.kernel
        match kernel.result:
            case ResultKind.IMMUTABLE:
                return set()
            case ResultKind.FRESH:
                return self._fresh() | self.sites_at(self._call.written) - self._generators()
            case ResultKind.VIEW_OF_FIRST | ResultKind.VIEW_OF_ANY:
                return self._view()
            case ResultKind.ITEM:
                is_choice = (
                    self._name in ("builtins.max", "builtins.min") and len(self._call.args) > 1
                )
                return self.all if is_choice else points_to.items(self.first) | self.others
            case ResultKind.HOLDER:
                return self._holder()
            case ResultKind.COLLECTION:
                items = points_to.items(self.all)
                pairs = (
                    self.all | points_to.items(items) if self._name == "builtins.dict" else set()
                )
                return self._container(items | pairs)
            case ResultKind.ITERATOR | ResultKind.TUPLES:
                items = points_to.items(self.all)
                iterator = points_to.site(self._node, ValueCategory.ITERATOR)
                is_paired = kernel.result is ResultKind.TUPLES
                points_to.grow(iterator.items, self._container(items) if is_paired else items)
                points_to.grow(iterator.backing, self.all)
                return {iterator}
            case ResultKind.COMPUTED:
                return self._computed(set().union(*map(points_to.held, self.reached)))
            case ResultKind.ANYTHING:
                return self._computed(self.reached) | self.reached
            case ResultKind.GENERATOR:
                return {points_to.site(self._node, ValueCategory.GENERATOR)} | self._generators()
            case ResultKind.OUTSIDE:
                return points_to.outside(kernel.abstract_type)
        points_to.escape(self.all)
        return {points_to.object}

    def _holder(self) -> Sites:
        args = self._call.args
        has_none = any(type(x) is list and any(item is None for item in x) for x in args)
        items = self.all | {self._points_to.none} if has_none else self.all
        return self._container(items, nested=any(map(_holds_nest, args)))

    def _generators(self) -> Sites:
        return {site for site in self.all if site.part is ValueCategory.GENERATOR}

    def _has_slice(self) -> bool:
        given = (x.value if type(x) is Verbatim else x for x in nests.leaves(self._call.args[1]))
        return any(type(leaf) is slice or leaf is ... for leaf in nests.leaves([*given]))

    def _array(self) -> Sites:
        call = self._call
        is_number = (
            self._kernel.category is Category.REDUCTION and len(call.args) == 1 and not call.kwargs
        )
        named = {*call.kernel.parameters[: len(call.args)], *call.kwargs}
        is_draw = "size" in call.kernel.parameters and "size" not in named
        is_small = is_number or self.is_light or (is_draw and self._points_to.bulk not in self.all)
        own = self._points_to.site(self._node, ValueCategory.ARRAY)
        return {own} if is_small else {own, self._points_to.bulk}

    def _container(self, items: Sites, *, nested: bool = False) -> Sites:
        own = self._points_to.site(self._node, ValueCategory.CONTAINER)
        self._points_to.grow(own.items, items | {own} if nested else items)
        return {own}

    def _computed(self, held: Sites) -> Sites:
        array = {self._points_to.site(self._node, ValueCategory.ARRAY)} | self._bulk_unless_python()
        return array | self._container((array | held) - {self._points_to.bulk}, nested=True)

    def _bulk_unless_python(self) -> Sites:
        """A comprehension or a `tolist` gives Python's own numbers and lists, as a rule."""
        is_python = self._kernel.module == "python" or self._name == "tolist"
        return set() if is_python else self.all & {self._points_to.bulk}

    def _fresh(self) -> Sites:
        if not self._call.kernel.quick:
            return self._array()
        if self._call.kernel.attribute:
            return set()  # A shape, a dtype or the like.
        # Arithmetic on numbers gives a number. A ufunc also makes an array of a list.
        sites: Sites = set()
        is_ufunc = self._kernel.module not in ("operator", "builtins", "math")
        has_nest = any(type(arg) is Verbatim or nests.is_nest(arg) for arg in self._call.args)
        if is_ufunc or any(site.part is ValueCategory.ARRAY for site in self.reached):
            sites = self._array()
        containers = {
            site
            for site in self.all
            if site.part in (ValueCategory.CONTAINER, ValueCategory.ITERATOR)
        }
        if self._name in _JOINING and not is_ufunc and (containers or has_nest):
            sites |= self._container(self._points_to.items(containers))
        has_start = len(self._call.args) + len(self._call.kwargs) > 1
        if self._name in ("builtins.sum", "math.prod") and has_start:
            sites |= self._computed(self.reached) | self.others
        return sites

    def _view(self) -> Sites:
        call = self._call
        if call.kernel.inert:
            return self.all
        if self._name == "getitem":
            sites = self._points_to.items(self.first)
            if not self.is_light and any(
                site.part is ValueCategory.CONTAINER for site in self.first
            ):
                sites |= self._container(self._points_to.items(self.first))
            return sites if self.is_light else sites | self.first & {self._points_to.bulk}
        if call.kernel.attribute:  # Of a container: a named tuple's field, or a bound method.
            return self.first | self._points_to.items(self.first)
        named = {*call.kernel.parameters[: len(call.args)], *call.kwargs}
        copies = self._name in ("array", "astype") and "copy" not in named
        viewed = set() if copies else self._points_to.reach(self.sites_at(call.viewed))
        return self._array() | {site for site in viewed if site.part is ValueCategory.ARRAY}


def _holds_nest(template: Any) -> bool:
    keys = nests.keys(template) if nests.is_nest(template) else ()
    return any(nests.is_nest(template[key]) for key in keys)
