"""The objects that a run is given: its arguments, its constants and the globals that it names.

The same call finds them all again, so a checkpoint holds only their names, and digests that show
them to be the same. Those that the run has changed, such as a generator, are saved and put back.
"""

import functools
import itertools
import random
from collections.abc import Sequence
from types import CellType, FunctionType
from typing import Any

import numpy as np

from dataflow.frontend.conversion.opaque import Ending
from dataflow.graph.nodes import Node
from dataflow.ops.base import Call, Constant, ResultKind, Slot, Verbatim
from dataflow.ops.library import syntax
from dataflow.ops.library.custom import users_function
from dataflow.scheduler.plan import Plan
from dataflow.scheduler.snapshots import MARKERS
from dataflow.storage.checkpoints.objects import (
    NAMED_ITEMS,
    Place,
    code_referents,
    contents,
    digest_of,
    is_container,
    is_random,
    is_same,
    items_of,
    may_change,
    refill,
)
from dataflow.values import nests
from dataflow.values.abstract_types import is_immutable

_MAX_DEPTH = 8


class ExternalState:
    """The objects that a run was given, with digests that tell which of them it has changed."""

    def __init__(self, plan: Plan, arguments: Sequence[Any]) -> None:
        markers = [*syntax.Missing, *Ending]
        self.known: dict[str, Any] = MARKERS | {str(marker): marker for marker in markers}
        self.labels: dict[str, str] = {}
        """What a user calls each object that must be the same when the run is resumed."""
        self._names = {id(value): name for name, value in self.known.items()}
        self._mutable: list[str] = []
        self._holders: dict[int, int] = {}
        self._functions: list[tuple[FunctionType, str]] = []
        for step, value in zip(plan.parameters, arguments, strict=True):
            name = f"the argument {step.node.name}"
            self._add(value, name, name, is_spared=True)
        for node, position in plan.positions.items():
            self._add_literals(node, f"op {position}")
        # Last, so that an object which both an op and the graph use is checked and put back.
        for function, name in self._functions:
            self._add_code(function, name)
        self._first = {name: self._digest(name) for name in self._mutable}

    @functools.cached_property
    def digests(self) -> dict[str, str]:
        """As they were when the run began."""
        return {name: self._first.get(name) or self._digest(name) for name in self.labels}

    def changed(self) -> list[str]:
        return [name for name in self._mutable if self._digest(name) != self._first[name]]

    def is_among(self, name: str, objects: dict[str, Any]) -> bool:
        """Whether this is one of the very same objects, or was found inside one."""
        paths = itertools.accumulate(name.split("/"), lambda path, key: f"{path}/{key}")
        return any(
            path in objects and is_same(objects[path], self.known.get(path)) for path in paths
        )

    def put_back(self, changes: dict[str, Any], digests: dict[str, str]) -> None:
        """`digests` are the first run's, so that later checkpoints are held to the same start."""
        for name, saved in changes.items():
            refill(self.known[name], saved)
        self.digests = digests
        self._first |= {name: digests.get(name, "") for name in changes}

    def _name(self, value: Any, name: str) -> bool:
        """Returns whether the object is new."""
        if id(value) in self._names:
            return False
        self.known[name], self._names[id(value)] = value, name
        return True

    def _add(self, value: Any, name: str, label: str, *, is_spared: bool, depth: int = 0) -> None:
        """A run never writes into the `spared` arrays."""
        if is_immutable(value) and not depth:
            self.known[name], self.labels[name] = value, label
        if is_immutable(value) or not self._name(value, name):
            return
        self.labels[name] = label
        if may_change(value, is_spared):
            self._mutable.append(name)
        if isinstance(value, FunctionType):
            self._functions.append((value, name))
        for key, item in items_of(value) if depth < _MAX_DEPTH else ():
            spares = is_spared and nests.is_nest(value)
            self._add(item, f"{name}/{key}", label, is_spared=spares, depth=depth + 1)

    def _add_literals(self, node: Node, name: str) -> None:
        op, label = node.op, f"a value used at {node.source}"
        if isinstance(op, Constant):
            self._add(op.value, name, label, is_spared=True)
        if not isinstance(op, Call):
            return
        kernel = op.kernel
        literals = [x for x in nests.leaves((op.args, dict(op.kwargs))) if type(x) is not Slot]
        literals = [x.value if type(x) is Verbatim else x for x in literals]
        is_named = kernel.attribute and (kernel.result is ResultKind.OUTSIDE or len(op.args) == 2)
        if is_named and type(op.args[0]) is Verbatim and type(literals[0]) is not CellType:
            self._add_place(literals.pop(0), str(kernel.attribute))
        elif kernel is syntax.UNKNOWN_GLOBAL:
            self._add_place(*literals)
            literals = []
        elif kernel.name.startswith(("random.", "numpy.random.")):
            shared: Any = random.random if kernel.name.startswith("random.") else np.random.rand
            self._add_unchecked(shared.__self__, f"{name} generator")
        literals = [x for x in literals if not isinstance(x, syntax.Failure)]
        for index, literal in enumerate(literals):
            # A slice that holds inputs is made anew for each call.
            literal = repr(literal) if type(literal) is slice else literal
            self._add(literal, f"{name} literal {index}", label, is_spared=False)
        if kernel.custom or kernel.name.startswith(("python.", "call.")):
            label = f"the code of {node.text} ({node.source})"
            self._add(users_function(kernel), f"{name} code", label, is_spared=False)

    def _add_place(self, holder: Any, attribute: str) -> None:
        place = Place(holder, attribute)
        name = f"global {self._holders.setdefault(place.key, len(self._holders))} {attribute}"
        if name not in self.known:
            self._add(place, name, f"the global {attribute}", is_spared=False)

    def _add_unchecked(self, generator: Any, name: str) -> None:
        if self._name(generator, name):
            self._mutable.append(name)

    def _add_code(self, function: FunctionType, name: str) -> None:
        """What an op's code refers to is its own affair, apart from its random generators."""
        pending: list[Any] = [function]
        for index, item in enumerate(pending):
            if is_random(item):
                self._add_unchecked(item, f"{name} {index}")
            elif self._name(item, f"{name} {index}") or item is function:
                pending += code_referents(item) if len(pending) < NAMED_ITEMS else ()

    def _digest(self, name: str) -> str:
        value = self.known[name]
        if not (is_container(value) or nests.is_nest(value)):
            return digest_of(value)
        items = [x if is_immutable(x) else [self._names.get(id(x), x)] for x in contents(value)]
        return digest_of(sorted(map(digest_of, items)) if type(value) is set else items)
