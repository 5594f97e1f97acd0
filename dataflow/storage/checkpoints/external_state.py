"""The objects that a run is given: its arguments, its constants, its code and what that refers to.

The same call finds them all again, so a checkpoint holds only their names, and digests that show
them to be the same. Those that the run has changed, such as a generator, are saved and put back.
The names depend neither on the plan nor on Python's version, and as little as can be on the code.
"""

import functools
import importlib
import random
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from types import CellType, FunctionType
from typing import Any, NamedTuple

from dataflow.frontend.conversion.opaque import Ending
from dataflow.frontend.conversion.packages import LIBRARIES
from dataflow.frontend.conversion.sources import SYNTAX_DIGEST
from dataflow.graph.builder import unique
from dataflow.graph.nodes import Graph, Node
from dataflow.ops.base import Call, Constant, Kernel, Slot, Verbatim
from dataflow.ops.definitions import ResultKind
from dataflow.ops.library import syntax
from dataflow.ops.library.custom import custom_op_of, users_function
from dataflow.passes.copies import copied_inputs
from dataflow.storage.checkpoints import atoms, code, readings
from dataflow.storage.checkpoints.objects import (
    Place,
    is_random,
    is_registered,
    shared_generator,
)
from dataflow.storage.checkpoints.tracking import PLAIN, Change, Route, TrackedObjects, Way
from dataflow.values import nests
from dataflow.values.handlers import is_within
from dataflow.values.outside import is_outside, is_outside_module
from dataflow.values.tensor_types import shared_torch_generators
from dataflow.values.tensors.of_torch import pytorch

CONSTANT = "constant"
"""How the names start that are only numbered, and that an edit may therefore shift."""

_CACHE: Any = type(functools.cache(int))
_PLAIN_KINDS = {kind: readings.kind_of(kind()) for kind in PLAIN}
_SYSTEM_ENTROPY = 1 << 96
"""NumPy takes 128 bits from the system for a generator that has no seed."""


class Inputs(NamedTuple):
    """What a run is given, by the names that one format of checkpoint has for it."""

    known: dict[str, Any]
    digests: dict[str, str]
    labels: dict[str, str]


class ExternalState(TrackedObjects):
    """The objects that a run was given, with digests that tell them from another call's."""

    keeps_first_contents = True

    def __init__(
        self, graph: Graph, arguments: Sequence[Any], earlier: Mapping[Any, Change] = {}
    ) -> None:
        super().__init__(earlier=earlier)
        self.tallies = TrackedObjects(self.names)
        """What ops only add to. No result depends on it, and so it is an effect, like a log."""
        self._libraries: set[str] = set()
        """The dotted names of what the run uses of libraries."""
        self._ops: dict[int, Way] = {}
        self._way = Way.GRAPH
        for marker in [*syntax.Missing, *Ending]:
            self.name(marker, str(marker))
        copied = copied_inputs(graph)
        in_place = graph.signature.written_in_place if graph.signature else ()
        for index, (node, value) in enumerate(zip(graph.parameters, arguments, strict=True)):
            name = f"the argument {node.name}"
            is_written = node.reads or node in copied or index in in_place
            self._add_root(value, name, Route(name, is_spared=not is_written))
        for node in (node for node in graph.nodes if node.keys and not node.only_describes):
            self._add_node(node, f"{CONSTANT} {node.keys[0]}", is_spared=node not in copied)
        self._add_referents()
        self._add_shared_generators()
        self.settle()
        self._caches = [name for name, value in self.known.items() if type(value) is _CACHE]
        self._misses = self._cache_misses()

    @functools.cached_property
    def digests(self) -> dict[str, str]:
        """Of each root with all in it, as it was when the run began."""
        texts: dict[str, list[str]] = defaultdict(list)
        for name, route in self.routes.items():
            if route.is_compared:
                texts[route.root] += self._texts(name, route)
        return {root: atoms.hash_texts(found) for root, found in texts.items()}

    def uncomparable(self) -> Iterator[tuple[str, str]]:
        """The objects whose state cannot be read: the name of each, and the type in the way."""
        return (pair for pair in self.unknown.items() if self.routes[pair[0]].is_compared)

    def grown_caches(self) -> list[str]:
        """The labels of the cached functions that have been called with something new."""
        now = self._cache_misses()
        return sorted(
            {self.label(name) for name, count in self._misses.items() if now[name] > count}
        )

    def _cache_misses(self) -> dict[str, int]:
        return {name: self.known[name].cache_info().misses for name in self._caches}

    def path_of(self, name: str) -> str:
        path = name.removeprefix(self.routes[name].root)
        attributes = "".join(f".{x}" for x in re.findall(r"/'(?!__\w+__')(\w+)'", path))
        return self.label(name) + (f" (at {attributes})" if attributes else "")

    def route_to(self, value: Any, route: Route) -> Route:
        """A generator without a seed, which only code refers to, may start in any state."""
        route = route._replace(way=self._way) if route.way is not self._way else route
        if self._way is not Way.GRAPH and is_random(value):
            bits = getattr(value, "bit_generator", getattr(value, "_bit_generator", value))
            entropy = getattr(getattr(bits, "seed_seq", None), "entropy", None)
            # Python's own does not show whether it had a seed.
            may_lack_seed = type(value) is random.Random and self._way >= Way.OP
            if may_lack_seed or (type(entropy) is int and entropy >= _SYSTEM_ENTROPY):
                return route._replace(is_compared=False)
        return route

    def _texts(self, name: str, route: Route) -> list[str]:
        value = self.known[name]
        if name in self.plain:
            digest, items = "", self.plain[name]
        elif atoms.is_atom(value):
            return [atoms.text_of(value)]
        elif readings.counts_by_kind(value):
            return [readings.kind_of(value)] if name == route.root else []
        else:
            digest = self.first_reading(name).digest
            # A registered object counts by what it saves.
            items = [type(value)] if is_registered(value) else [*self.first_items(name)]
        texts = [_PLAIN_KINDS.get(type(value)) or readings.kind_of(value), digest, str(len(items))]
        if atoms.are_simple(items):
            return texts + atoms.texts_of(items)
        return texts + [self._reference(item, route.root) for item in items]

    def _reference(self, item: Any, root: str) -> str:
        if type(item) not in PLAIN:
            if atoms.is_atom(item):
                return atoms.text_of(item)
            if readings.counts_by_kind(item):
                return f"<{readings.kind_of(item)}>"
        name = self.names[id(item)]
        return f"&{name.removeprefix(root) if name.partition('/')[0] == root else name}"

    def _add_node(self, node: Node, name: str, *, is_spared: bool) -> None:
        op, label = node.op, f"a value used at {node.source}"
        if isinstance(op, Constant):
            self._add_root(op.value, label, Route(name, is_spared))
        if not isinstance(op, Call):
            return
        if is_within(op.kernel.name, "random", "numpy.random", "scipy", "torch", "cupy.random"):
            self._libraries.add(op.kernel.name)
        place, literals = literals_of(op)
        if place:
            self._add_place(place)
        for index, literal in enumerate(literals):
            self._add_root(literal, label, Route(f"{name} literal {index}"))
        if has_code(op.kernel):
            function = users_function(op.kernel)
            if op.kernel.custom:
                self._ops[id(function)] = Way.PURE_OP if op.kernel.pure else Way.OP
            label = f"the code of {node.text} ({node.source})"
            self._add_root(function, label, Route(f"{name} code"))

    def _add_root(self, value: Any, label: str, route: Route) -> None:
        """One that has a name already gets a stand-in, as it counts which of them is used here."""
        self.add(value, label, route)
        if route.root not in self.known:
            self.add([value], label, route._replace(root=f"{route.root} again"))

    def _add_place(self, place: Place) -> None:
        if place.key not in self.names:
            label = f"the global {place.name}"
            self.add(place, label, Route(unique(label, self._taken)))

    def _add_referents(self) -> None:
        """Follow the functions to their variables, and those to more functions. Ops come last."""
        self._way = Way.CODE
        in_ops: dict[Way, list[FunctionType]] = {Way.OP: [], Way.PURE_OP: []}
        for function in self.functions:
            if custom := custom_op_of(function):
                self._ops[id(custom.function)] = Way.PURE_OP if custom.pure else Way.OP
            if id(function) in self._ops:
                in_ops[self._ops[id(function)]].append(function)
            else:
                self._follow(function, set())
        tallies = list[tuple[Any, str]]()
        for way, functions in in_ops.items():
            self._way, self.functions = way, functions
            for function in self.functions:
                tallies += self._follow(function, code.only_added_to(function))
        self._way = Way.CODE
        for holder, label in tallies:
            self.tallies.add(holder, label, Route(unique(label, self._taken)))
        self.tallies.settle()

    def _follow(self, function: FunctionType, tallies: set[str]) -> list[tuple[Any, str]]:
        """Add what a function refers to. Returns the variables that it leaves out, as `tallies`."""
        variables: list[tuple[str, Any]] = code.cells_of(function)
        if code.is_users_function(function):
            variables += [(name, Place(names, name)) for names, name in code.globals_of(function)]
            self._libraries.update(code.libraries_of(function))
            self._name_code(function)
            for module, digest in code.imports_of(function):
                self.add(digest, f"the module {module}", Route(f"the module {module}"))
        left_out = []
        for name, holder in variables:
            label = f"the {'global' if type(holder) is Place else 'variable'} {name}"
            if name in tallies and _is_plain_tally(holder):
                left_out.append((holder, label))
            elif type(holder) is Place:
                self._add_place(holder)
            elif id(holder) not in self.names:
                self.add(holder, label, Route(unique(label, self._taken)))
        return left_out

    def _add_shared_generators(self) -> None:
        """Those that the run may draw from. The rest of the process counts on the others."""
        for value in (x for x in self.known.values() if type(x) not in PLAIN):
            if not (is_random(value) or is_outside(value)):
                self._libraries.add(code.library_of(value))
        for module in ("random", "numpy"):
            if any(_may_draw(name, module) for name in self._libraries):
                self.add(shared_generator(module), "", Route(""))
        if any(is_within(name, "torch") for name in self._libraries):
            pytorch()  # The run's own code may be about to import it.
        if any(map(_may_draw_with_torch, self._libraries)):
            for generator in shared_torch_generators().values():
                self.add(generator, "", Route(""))
        if any(is_within(name, "cupy.random") for name in self._libraries):
            label = "the generator of cupy"
            self.add(importlib.import_module("cupy.random").get_random_state(), label, Route(label))

    def _name_code(self, function: FunctionType) -> None:
        """A function that the run makes is saved with the names of its code and its globals."""
        if id(function.__globals__) not in self.names:
            self.name(function.__globals__, unique("the globals", self._taken))
        for inner in code.inner_code(function.__code__):
            name = f"code {code.name_of(function)} {inner.co_name}"
            self.name(inner, unique(name, self._taken))


def _may_draw(name: str, module: str) -> bool:
    """Whether what has this dotted name may use a module's own generator. Any library may."""
    package = name.partition(".")[0]
    if package == "numpy":
        return module == "numpy" and (name == "numpy" or is_within(name, "numpy.random"))
    if package in ("", "dataflow") or is_outside_module(name) or package in sys.stdlib_module_names:
        return package == module
    return True


def _may_draw_with_torch(name: str) -> bool:
    """PyTorch itself may, and any library that we do not know."""
    package = name.partition(".")[0]
    return package == "torch" or (package not in LIBRARIES and _may_draw(name, "torch"))


def _is_plain_tally(holder: Any) -> bool:
    """Whether adding to what a variable holds runs none of the user's code."""
    held = readings.read(holder).items
    return all(type(x).__module__ in ("builtins", "collections") for x in held)


def literals_of(call: Call) -> tuple[Place | None, list[Any]]:
    """The variable that a call reads or sets, if any, and its other fixed arguments."""
    kernel, place = call.kernel, None
    literals = [x for x in nests.leaves((call.args, dict(call.kwargs))) if type(x) is not Slot]
    literals = [x.value if type(x) is Verbatim else x for x in literals]
    is_named = kernel.attribute and (kernel.result is ResultKind.OUTSIDE or len(call.args) == 2)
    if is_named and type(call.args[0]) is Verbatim and type(literals[0]) is not CellType:
        place = Place(literals.pop(0), str(kernel.attribute))
    elif kernel is syntax.UNKNOWN_GLOBAL:
        place, literals = Place(*literals), []
    # A slice that holds inputs is made anew for each call.
    kept = (x for x in literals if not isinstance(x, syntax.Failure))
    return place, [repr(x) if type(x) is slice else x for x in kept]


def has_code(kernel: Kernel) -> bool:
    """Whether a kernel runs code of the user's, which its name does not stand for."""
    function = getattr(kernel.function, "__wrapped__", kernel.function)
    is_made = hasattr(function, SYNTAX_DIGEST)
    return kernel.custom or is_made or kernel.name.startswith(("python.named_tuple", "call."))
