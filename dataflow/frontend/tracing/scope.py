"""The graph under construction: one scope for the function, and one for each body inside it."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dataflow.errors import TraceError
from dataflow.frontend.tracing.constants import Constants, ConstantSnapshot, ConstantUse
from dataflow.frontend.tracing.examples import Examples
from dataflow.frontend.tracing.objects import SharedObjects
from dataflow.graph.nodes import Graph, Node, Value
from dataflow.graph.signature import Guard
from dataflow.graph.traversal import needed
from dataflow.ops.base import Call, Constant, Op, Parameter
from dataflow.ops.source import Source
from dataflow.ops.stopping import check_stop
from dataflow.values.arrays import is_mutable, owner
from dataflow.values.digest import fingerprint

MAX_DEPTH = 64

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
        self.refusal: tuple[Source, TraceError] | None = None
        """The last error that a tracer raised: NumPy may have replaced it with its own."""


class _Active(threading.local):
    # Not a context variable: a run started inside a trace would carry that to its threads.
    scope: "Scope | None" = None


_active = _Active()


def current_scope() -> "Scope | None":
    return _active.scope


class Scope:
    """The nodes of one function, loop body or branch, while they are being added."""

    def __init__(self, trace: Trace, parent: "Scope | None" = None) -> None:
        self.trace = trace
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else 0
        self.is_rehearsal: bool = parent.is_rehearsal if parent else False
        """Its graph will be thrown away."""
        self.node_names: Counter[str] = parent.node_names if parent else Counter()
        self.frame_names: Counter[str] = parent.frame_names if parent else Counter()
        self.lasting: set[int] = set()
        """The owners of arrays that were made outside this body, by `id`."""
        self.log: list[LogEntry] = []
        self.parameters: list[Node] = []
        self.captures: dict[Value, Node] = {}
        self.nodes: list[Node] = []
        self._constants: dict[int, tuple[Node, ConstantSnapshot | None]] = {}

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        previous, _active.scope = _active.scope, self
        try:
            yield
        finally:
            _active.scope = previous

    def add(self, op: Op, inputs: Sequence[Value], source: Source, name: str = "") -> Node:
        check_stop()
        name = unique(name or op.kind.rpartition(".")[2], self.node_names)
        node = Node(op, tuple(inputs), name, source)
        self.nodes.append(node)
        return node

    def add_parameter(self, name: str, source: Source) -> Value:
        self.parameters.append(Node(Parameter(), (), name, source))
        return Value(self.parameters[-1])

    def encloses(self, inner: "Scope | None") -> bool:
        while inner is not None and inner is not self:
            inner = inner.parent
        return inner is self

    def capture(self, value: Value, home: "Scope") -> Value:
        """The local stand-in for a value of an enclosing scope."""
        if home is self or self.parent is None:
            return value
        outer = self.parent.capture(value, home)
        if outer not in self.captures:
            self.captures[outer] = Node(Parameter(), (), outer.node.name, outer.node.source)
            self.trace.examples.outer[self.captures[outer]] = outer
        return Value(self.captures[outer])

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

    def unique_frame_name(self, name: str) -> str:
        return unique(name, self.frame_names)


def unique(name: str, taken: Counter[str]) -> str:
    """`name`, or else the first free one of `name_2`, `name_3` and so on."""
    taken[name] += 1
    if taken[name] == 1:
        return name
    while (numbered := f"{name}_{taken[name]}") in taken:
        taken[name] += 1
    taken[numbered] = 1
    return numbered


def close_bodies(
    scopes: tuple[Scope, Scope], results: tuple[list[Value], list[Value]]
) -> tuple[tuple[Graph, Graph], list[Value]]:
    """The two bodies of a loop or a branch, and the outer values that either one needs."""
    first, second = graphs = [
        Graph(list(scope.parameters), needed(scope.nodes, values), values)
        for scope, values in zip(scopes, results, strict=True)
    ]
    used = {value.node for graph in graphs for value in graph.results}
    used.update(value.node for graph in graphs for node in graph.body for value in node.inputs)
    captured = {outer: None for s in scopes for outer, node in s.captures.items() if node in used}
    for scope, graph in zip(scopes, graphs, strict=True):
        graph.parameters += [
            scope.captures.get(outer) or Node(Parameter(), (), outer.node.name, outer.node.source)
            for outer in captured
        ]
    return (first, second), list(captured)
