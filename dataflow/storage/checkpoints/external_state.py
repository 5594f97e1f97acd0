"""The objects that a run is given: its arguments, its constants and the globals that it names.

The same call finds them all again, so a checkpoint holds only their names, and digests that show
them to be the same. Those that the run has changed, such as a generator, are saved and put back.
The names depend neither on the plan nor on Python's version, and as little as can be on the code.
"""

import functools
import itertools
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from types import CellType, CodeType, FunctionType
from typing import Any

import numpy as np

from dataflow.frontend.conversion.opaque import Ending
from dataflow.frontend.conversion.sources import SYNTAX_DIGEST, code_digest
from dataflow.graph.builder import unique
from dataflow.graph.nodes import Graph, Node
from dataflow.ops.base import Call, Constant, Kernel, Slot, Verbatim
from dataflow.ops.definitions import ResultKind
from dataflow.ops.library import syntax
from dataflow.ops.library.custom import users_function
from dataflow.storage.checkpoints.objects import (
    NAMED_ITEMS,
    Place,
    code_referents,
    is_random,
    is_same,
)
from dataflow.storage.checkpoints.tracking import TrackedObjects
from dataflow.values import nests

CONSTANT = "constant"
"""How the names start that are only numbered, and that an edit may therefore shift."""


class ExternalState(TrackedObjects):
    """The objects that a run was given, with digests that tell which of them it has changed."""

    def __init__(self, graph: Graph, arguments: Sequence[Any]) -> None:
        super().__init__()
        self._taken: Counter[str] = Counter()
        self._places: set[tuple[int, str]] = set()
        for marker in [*syntax.Missing, *Ending]:
            self.name(marker, str(marker))
        in_place = graph.signature.written_in_place if graph.signature else ()
        for index, (node, value) in enumerate(zip(graph.parameters, arguments, strict=True)):
            name = f"the argument {node.name}"
            self.add(value, name, name, is_spared=index not in in_place)
        for node, name in self.named_nodes(graph):
            self._add_literals(node, name)
        # Last, so that an object which both an op and the graph use is checked and put back.
        for function, name in self.functions:
            for item, item_name in self.named_referents(function, name):
                if self.name(item, item_name) and is_random(item):
                    self.mutable.append(item_name)
        self.settle()

    @functools.cached_property
    def digests(self) -> dict[str, str]:
        """As they were when the run began. A registered object counts by what it saves."""
        names = (name for name in self.labels if name not in self.owners)
        return {name: self.first.get(name) or self.digest(name) for name in names}

    def is_among(self, name: str, objects: dict[str, Any]) -> bool:
        """Whether this is one of the very same objects, or was found inside one."""
        paths = itertools.accumulate(name.split("/"), lambda path, key: f"{path}/{key}")
        return any(
            path in objects and is_same(objects[path], self.known.get(path)) for path in paths
        )

    def named_nodes(self, graph: Graph) -> Iterable[tuple[Node, str]]:
        """The nodes whose literals count, and what the names of those start with."""
        nodes = (node for node in graph.nodes if node.keys and not node.only_describes)
        return ((node, f"{CONSTANT} {node.keys[0]}") for node in nodes)

    def has_code(self, kernel: Kernel) -> bool:
        """Whether a kernel runs code of the user's, which its name does not stand for."""
        function = getattr(kernel.function, "__wrapped__", kernel.function)
        is_made = hasattr(function, SYNTAX_DIGEST) or kernel.name.startswith(
            ("python.named_tuple", "call.")
        )
        return kernel.custom or is_made

    def place_name(self, place: Place) -> str:
        return unique(f"the global {place.name}", self._taken)

    def generator_name(self, module: str, prefix: str) -> str:
        """The name of a module's own random generator."""
        return f"the generator of {module}"

    def named_referents(self, function: FunctionType, prefix: str) -> Iterator[tuple[Any, str]]:
        """The code, cells and generators that a function leads to. The rest is its own affair."""
        pending: list[tuple[str, Any]] = [("", function)]
        for via, item in pending:
            if item is function or id(item) not in self.names:
                if type(item) is FunctionType:
                    via = code_digest(item)
                    if type(wrapped := vars(item).get("__wrapped__")) is FunctionType:
                        pending.append(("", wrapped))
                yield item, unique(f"{type(item).__name__} {via}", self._taken)
                for label, inner in code_referents(item) if len(pending) < NAMED_ITEMS else ():
                    # A code object goes by the digest of the function that it is part of.
                    pending.append((f"{via} {label}" if type(inner) is CodeType else label, inner))

    def _add_literals(self, node: Node, name: str) -> None:
        op, label = node.op, f"a value used at {node.source}"
        if isinstance(op, Constant):
            self.add(op.value, name, label, is_spared=True)
        if not isinstance(op, Call):
            return
        kernel = op.kernel
        literals = [x for x in nests.leaves((op.args, dict(op.kwargs))) if type(x) is not Slot]
        literals = [x.value if type(x) is Verbatim else x for x in literals]
        is_named = kernel.attribute and (kernel.result is ResultKind.OUTSIDE or len(op.args) == 2)
        if is_named and type(op.args[0]) is Verbatim and type(literals[0]) is not CellType:
            self._add_place(Place(literals.pop(0), str(kernel.attribute)))
        elif kernel is syntax.UNKNOWN_GLOBAL:
            self._add_place(Place(*literals))
            literals = []
        elif kernel.name.startswith(("random.", "numpy.random.")):
            shared: Any = random.random if kernel.name.startswith("random.") else np.random.rand
            generator = self.generator_name(kernel.name.partition(".")[0], name)
            if self.name(shared.__self__, generator):
                self.mutable.append(generator)
        literals = [x for x in literals if not isinstance(x, syntax.Failure)]
        for index, literal in enumerate(literals):
            # A slice that holds inputs is made anew for each call.
            literal = repr(literal) if type(literal) is slice else literal
            self.add(literal, f"{name} literal {index}", label, is_spared=False)
        if self.has_code(kernel):
            label = f"the code of {node.text} ({node.source})"
            self.add(users_function(kernel), f"{name} code", label, is_spared=False)

    def _add_place(self, place: Place) -> None:
        if (place.key, place.name) not in self._places:
            self._places.add((place.key, place.name))
            self.add(place, self.place_name(place), f"the global {place.name}", is_spared=False)
