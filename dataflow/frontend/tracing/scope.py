"""The state of a trace: one scope for the function, and one for each body inside it."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from dataflow.errors import TraceError
from dataflow.frontend.tracing.constants import Constants, ConstantSnapshot, ConstantUse
from dataflow.frontend.tracing.examples import Examples
from dataflow.frontend.tracing.objects import SharedObjects
from dataflow.graph.builder import GraphBuilder
from dataflow.graph.nodes import Node, Value
from dataflow.graph.signature import Guard
from dataflow.ops.base import Call, Constant
from dataflow.ops.source import Source
from dataflow.values.arrays import is_mutable, owner
from dataflow.values.digest import fingerprint

LogEntry = tuple[Source, Call | Constant | ConstantUse]
"""Something that the traced code baked into the graph, and the line that did."""


class Trace:
    """What all scopes of one pass over a function share."""

    def __init__(self, constants: Constants) -> None:
        self.constants = constants
        self.examples = Examples()
        self.objects = SharedObjects()
        self.facts: dict[tuple[Node, str], Any] = {}
        self.errstate = np.geterr()
        self.in_order = False
        """Some of it was converted from source, under these `guards`."""
        self.guards: list[Guard] = []
        self.is_optimized = False
        """The traced part of such a graph is left to the optimizer all the same."""
        self.refusal: tuple[Source, TraceError] | None = None
        """The last error that a tracer raised: NumPy may have replaced it with its own."""


class _Active(threading.local):
    # Not a context variable: a run started inside a trace would carry that to its threads.
    scope: "Scope | None" = None


_active = _Active()


def current_scope() -> "Scope | None":
    return _active.scope


class Scope(GraphBuilder):
    """A builder that the calling thread's tracers and converted code add their nodes to."""

    parent: "Scope | None"

    def __init__(self, trace: Trace, parent: "Scope | None" = None) -> None:
        super().__init__(parent)
        self.trace = trace
        self.is_rehearsal: bool = parent.is_rehearsal if parent else False
        """Its graph will be thrown away."""
        self.lasting: set[int] = set()
        """The owners of arrays that were made outside this body, by `id`."""
        self.log: list[LogEntry] = []
        self._constants: dict[int, tuple[Node, ConstantSnapshot | None]] = {}

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        previous, _active.scope = _active.scope, self
        try:
            yield
        finally:
            _active.scope = previous

    def stand_in(self, outer: Value) -> Node:
        parameter = super().stand_in(outer)
        self.trace.examples.outer[parameter] = outer
        return parameter

    def constant(self, value: Any, source: Source) -> Value:
        if not is_mutable(value):
            op = Constant(value)
            self.log.append((source, op))
            return Value(self.add(op, (), source, "constant"))
        use = ConstantUse(value, fingerprint(value), source)
        self.log.append((source, use))
        # An array belongs to the scope whose code creates it. If it is written, that decides
        # whether each iteration gets a copy of its own.
        home = self
        while home.parent is not None and id(owner(value)) in home.lasting:
            home = home.parent
        node, kept = home._constants.get(id(value), (None, None))
        if node is None or (kept and not kept.is_current()):
            kept = None if self.is_rehearsal else self.trace.constants.keep(use)
            node = home.add(kept.op if kept else Constant(value), (), source, "constant")
            home._constants[id(value)] = node, kept
        return self.capture(Value(node), home)
