"""Resumes checkpoints of format 2, which know the same objects by other names and digests.

They looked less deeply into objects, and so a resume compares only what they did.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

from dataflow.frontend.conversion.opaque import Ending
from dataflow.frontend.conversion.sources import code_digest
from dataflow.graph.builder import unique
from dataflow.graph.nodes import Graph, Node
from dataflow.ops.base import Call, Constant, Kernel
from dataflow.ops.library import syntax
from dataflow.ops.library.custom import users_function
from dataflow.storage.checkpoints import old_objects
from dataflow.storage.checkpoints.entries import GIVEN
from dataflow.storage.checkpoints.external_state import (
    CONSTANT,
    Inputs,
    has_code,
    literals_of,
)
from dataflow.storage.checkpoints.objects import Place, is_registered, shared_generator
from dataflow.storage.checkpoints.programs import Program
from dataflow.storage.checkpoints.resuming import Resume
from dataflow.storage.checkpoints.tracking import TrackedObjects
from dataflow.values.abstract_types import is_immutable
from dataflow.values.instance_types import attributes_of

_MAX_DEPTH = 8


class Format2Resume(Resume):
    """A checkpoint of format 2, read and made ready."""

    def find_inputs(self, program: Program) -> Inputs:
        return OldInputs(program.graph, program.arguments).inputs()

    def objects_in(self, tracked: TrackedObjects, variable: str) -> dict[str, Any]:
        names, given = OldNames(), self.inputs
        roots = {name: x for name, x in given.known.items() if "/" not in name}
        if variable != GIVEN:
            names.names, roots = {id(x): "" for x in given.known.values()}, {}
            names.add(tracked.known.get(variable), variable, "")
        for name, value in roots.items():
            if name in given.labels:
                names.add(value, name, "")
        return roots | names.known

    def touched_in(self, value: Any, touched: list[str] | None) -> list[str] | None:
        """A change inside another library's object went unseen, so the restored one is taken."""
        if touched is None or not is_registered(value):
            return touched
        attributes = attributes_of(value).items()
        return touched + [repr(k) for k, x in attributes if not old_objects.is_transparent(x)]


class OldNames:
    """Objects and what is in them, by the names of format 2."""

    def __init__(self) -> None:
        self.known: dict[str, Any] = {}
        self.labels: dict[str, str] = {}
        self.names: dict[int, str] = {}
        self.functions: list[tuple[FunctionType, str]] = []

    def add(self, value: Any, name: str, label: str, depth: int = 0) -> None:
        if is_immutable(value) and not depth:
            self.known[name], self.labels[name] = value, label
        if is_immutable(value) or not self.name(value, name):
            return
        self.labels[name] = label
        if isinstance(value, FunctionType):
            self.functions.append((value, name))
        for key, item in self.items_of(value) if depth < _MAX_DEPTH else ():
            self.add(item, f"{name}/{key}", label, depth + 1)

    def name(self, value: Any, name: str) -> bool:
        if id(value) in self.names:
            return False
        self.known[name], self.names[id(value)] = value, name
        return True

    def items_of(self, value: Any) -> Iterable[tuple[Any, Any]]:
        return old_objects.items_by_key(value)


class OldInputs(OldNames):
    """The objects that a run is given, as format 2 knew them. Format 1 overrides some names."""

    def __init__(self, graph: Graph, arguments: Sequence[Any]) -> None:
        super().__init__()
        self._taken: Counter[str] = Counter()
        self._places: set[Any] = set()
        for marker in [*syntax.Missing, *Ending]:
            self.name(marker, str(marker))
        for node, value in zip(graph.parameters, arguments, strict=True):
            name = f"the argument {node.name}"
            self.add(value, name, name)
        for node, name in self.named_nodes(graph):
            self._add_literals(node, name)
        for function, name in self.functions:
            for item, item_name in self.named_referents(function, name):
                self.name(item, item_name)

    def inputs(self) -> Inputs:
        digests = {
            name: old_objects.digest_at(self.known[name], self.code_of, self.names)
            for name in self.labels
        }
        return Inputs(self.known, digests, self.labels)

    @staticmethod
    def code_of(function: FunctionType) -> Any:
        return code_digest(function)

    def named_nodes(self, graph: Graph) -> Iterable[tuple[Node, str]]:
        nodes = (node for node in graph.nodes if node.keys and not node.only_describes)
        return ((node, f"{CONSTANT} {node.keys[0]}") for node in nodes)

    def has_code(self, kernel: Kernel) -> bool:
        return has_code(kernel)

    def place_name(self, place: Place) -> str:
        return unique(f"the global {place.name}", self._taken)

    def generator_name(self, module: str, prefix: str) -> str:
        return f"the generator of {module}"

    def named_referents(self, function: FunctionType, prefix: str) -> Iterator[tuple[Any, str]]:
        pending: list[tuple[str, Any]] = [("", function)]
        for via, item in pending:
            if item is function or id(item) not in self.names:
                if type(item) is FunctionType:
                    via = code_digest(item)
                    if type(wrapped := vars(item).get("__wrapped__")) is FunctionType:
                        pending.append(("", wrapped))
                yield item, unique(f"{type(item).__name__} {via}", self._taken)
                has_room = len(pending) < old_objects.NAMED_ITEMS
                for label, inner in old_objects.code_referents(item) if has_room else ():
                    pending.append((f"{via} {label}" if type(inner) is CodeType else label, inner))

    def _add_literals(self, node: Node, name: str) -> None:
        op, label = node.op, f"a value used at {node.source}"
        if isinstance(op, Constant):
            self.add(op.value, name, label)
        if not isinstance(op, Call):
            return
        place, literals = literals_of(op)
        if place and place.key not in self._places:
            self._places.add(place.key)
            self.add(place, self.place_name(place), f"the global {place.name}")
        elif not place and op.kernel.name.startswith(("random.", "numpy.random.")):
            module = op.kernel.name.partition(".")[0]
            self.name(shared_generator(module), self.generator_name(module, name))
        for index, literal in enumerate(literals):
            self.add(literal, f"{name} literal {index}", label)
        if self.has_code(op.kernel):
            label = f"the code of {node.text} ({node.source})"
            self.add(users_function(op.kernel), f"{name} code", label)
