"""The sites of a call's result, by the traits of its kernel."""

from collections.abc import Iterable
from typing import Any

from dataflow.graph.heap import Heap, Sites
from dataflow.graph.nodes import Node
from dataflow.ops import nests
from dataflow.ops.base import Call, Result, Verbatim, slots
from dataflow.ops.sorts import Part

_JOINING = {"add", "sub", "mul", "and", "or", "xor"}
"""The operators that make a container out of containers."""
_ALWAYS_LIGHT = {"advance", "cursor", "enumerate", "len", "reversed", "zip"}
_REDUCING = {"all", "any", "argmax", "argmin", "det", "item", "max", "mean", "min", "norm", "sum"}


class Application:
    """One call, with the sites of its arguments."""

    def __init__(self, heap: Heap, node: Node, call: Call) -> None:
        self._heap, self._node, self._call = heap, node, call
        self.name = call.kind.rpartition(".")[2]
        self.first = self.sites_of(call.args[:1])
        self.others = self.sites_of((call.args[1:], dict(call.kwargs)))
        self.all = self.first | self.others
        self.reached = heap.reach(self.all)

    def sites_at(self, indexes: Iterable[int]) -> Sites:
        return set().union(*(self._heap.of[self._node.inputs[index]] for index in indexes))

    def sites_of(self, template: object) -> Sites:
        return self.sites_at(slots(template))

    @property
    def is_light(self) -> bool:
        kernel = self._call.kernel
        if kernel.inert or kernel.attribute or self.name in _ALWAYS_LIGHT:
            return True
        if self._call.kind in ("operator.getitem", "operator.setitem"):
            return self._heap.bulk not in self.others and not self._has_slice()
        return kernel.quick and self._heap.bulk not in self.all

    def result(self) -> Sites:
        heap, kernel = self._heap, self._call.kernel
        match kernel.result:
            case Result.IMMUTABLE:
                return set()
            case Result.FRESH:
                return self._fresh() | self.sites_at(self._call.written) - self._generators()
            case Result.VIEW_OF_FIRST | Result.VIEW_OF_ANY:
                return self._view()
            case Result.ITEM:
                is_choice = self.name in ("max", "min") and len(self._call.args) > 1
                return self.all if is_choice else self._items(self.first) | self.others
            case Result.HOLDER:
                is_nested = any(map(_holds_nest, self._call.args))
                return self._container(self.all, nested=is_nested)
            case Result.COLLECTION:
                items = self._items(self.all)
                pairs = self.all | heap.items(items) if self.name == "dict" else set()
                return self._container(items | pairs)
            case Result.ITERATOR | Result.TUPLES:
                items = self._items(self.all)
                iterator = heap.site(self._node, Part.ITERATOR)
                is_paired = kernel.result is Result.TUPLES
                heap.grow(iterator.items, self._container(items) if is_paired else items)
                heap.grow(iterator.backing, self.all)
                return {iterator}
            case Result.COMPUTED:
                return self._computed(set().union(*map(heap.held, self.reached)))
            case Result.ANYTHING:
                return self._computed(self.reached) | self.reached
            case Result.GENERATOR:
                return {heap.site(self._node, Part.GENERATOR)} | self._generators()
            case Result.OUTSIDE:
                return heap.outside(kernel.sort)
        heap.escape(self.all)
        return {heap.object}

    def _generators(self) -> Sites:
        return {site for site in self.all if site.part is Part.GENERATOR}

    def _has_slice(self) -> bool:
        key = self._call.args[1]
        key = key.value if type(key) is Verbatim else key
        return any(type(leaf) is slice or leaf is ... for leaf in nests.leaves(key))

    def _items(self, sites: Sites) -> Sites:
        displayed = self._call.args and nests.is_nest(self._call.args[0])
        return self._heap.items(sites) | (self.all if displayed else set())

    def _array(self) -> Sites:
        call = self._call
        is_number = self.name in _REDUCING and len(call.args) == 1 and not call.kwargs
        named = {*call.kernel.parameters[: len(call.args)], *call.kwargs}
        is_draw = "size" in call.kernel.parameters and "size" not in named
        is_small = is_number or self.is_light or (is_draw and self._heap.bulk not in self.all)
        own = self._heap.site(self._node, Part.ARRAY)
        return {own} if is_small else {own, self._heap.bulk}

    def _container(self, items: Sites, *, nested: bool = False) -> Sites:
        own = self._heap.site(self._node, Part.CONTAINER)
        self._heap.grow(own.items, items | {own} if nested else items)
        return {own}

    def _computed(self, held: Sites) -> Sites:
        array = {self._heap.site(self._node, Part.ARRAY)} | self._bulk_unless_python()
        return array | self._container((array | held) - {self._heap.bulk}, nested=True)

    def _bulk_unless_python(self) -> Sites:
        """A comprehension or a `tolist` gives Python's own numbers and lists, as a rule."""
        is_python = self._call.kind.startswith("python.") or self.name == "tolist"
        return set() if is_python else self.all & {self._heap.bulk}

    def _fresh(self) -> Sites:
        if not self._call.kernel.quick:
            return self._array()
        if self._call.kernel.attribute:
            return set()  # A shape, a dtype or the like.
        # Arithmetic on numbers gives a number. A ufunc also makes an array of a list.
        sites: Sites = set()
        is_ufunc = not self._call.kind.startswith(("operator.", "builtins.", "math."))
        has_nest = any(type(arg) is Verbatim or nests.is_nest(arg) for arg in self._call.args)
        if is_ufunc or any(site.part is Part.ARRAY for site in self.reached):
            sites = self._array()
        containers = {site for site in self.all if site.part in (Part.CONTAINER, Part.ITERATOR)}
        if self.name.removeprefix("i") in _JOINING and not is_ufunc and (containers or has_nest):
            sites |= self._container(self._items(containers))
        if self.name == "sum" and len(self._call.args) + len(self._call.kwargs) > 1:
            sites |= self._computed(self.reached) | self.others
        return sites

    def _view(self) -> Sites:
        call = self._call
        if call.kernel.inert:
            return self.all
        if call.kind == "operator.getitem":
            sites = self._items(self.first)
            if not self.is_light and any(site.part is Part.CONTAINER for site in self.first):
                sites |= self._container(self._heap.items(self.first))
            return sites if self.is_light else sites | self.first & {self._heap.bulk}
        if call.kernel.attribute:  # Of a container: a named tuple's field, or a bound method.
            return self.first | self._heap.items(self.first)
        copies = self.name in ("array", "astype") and "copy" not in call.kwargs
        viewed = set() if copies else self._heap.reach(self.sites_at(call.viewed))
        return self._array() | {site for site in viewed if site.part is Part.ARRAY}


def _holds_nest(template: Any) -> bool:
    keys = nests.keys(template) if nests.is_nest(template) else ()
    return any(nests.is_nest(template[key]) for key in keys)
