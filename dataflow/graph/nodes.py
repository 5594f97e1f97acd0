"""Nodes, values and graphs. Loops and branches are nodes whose bodies are graphs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dataflow.errors import GraphError
from dataflow.graph.printer import to_text
from dataflow.graph.signature import ArrayKind, Signature, are_of_kinds
from dataflow.ops.base import Call, Kernel, Op, Token
from dataflow.ops.control import Loop
from dataflow.ops.library import syntax
from dataflow.ops.source import Source

OUTSIDE = -1
"""The resource that stands for everything outside the graph."""


class Value(NamedTuple):
    """One output of a node."""

    node: "Node"
    port: int = 0


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """One op, applied to its inputs."""

    op: Op
    inputs: tuple[Value, ...]
    name: str
    source: Source
    after: tuple[Value, ...] = ()
    """Control inputs: the node waits for them without taking their values."""
    reads: frozenset[int] = frozenset()
    """The resources (written arrays, generators, the outside world) that it depends on."""
    writes: frozenset[int] = frozenset()
    """The resources that it may change."""
    gives: frozenset[int] | None = None
    """The resources that its results may be or hold, if traced code has called converted code."""
    moved_from: tuple[str, ...] = ()
    """The loops that it was hoisted out of, outermost first."""
    keys: tuple[str, ...] = ()
    """What a checkpoint calls it, and the equal nodes that it has replaced."""

    @property
    def outputs(self) -> list[Value]:
        count = self.op.outputs
        return [Value(self, 0)] if count == 1 else [Value(self, port) for port in range(count)]

    @property
    def dependencies(self) -> tuple[Value, ...]:
        return self.inputs + self.after

    @property
    def operation(self) -> str:
        """`sum` for `np.sum` and for `x.sum`. Nothing for a user's op, or for what is no call."""
        return self.op.kernel.operation if isinstance(self.op, Call) else ""

    def calls(self, kernel: Kernel) -> bool:
        """Whether it is a call of this very kernel."""
        return isinstance(self.op, Call) and self.op.kernel is kernel

    @property
    def only_describes(self) -> bool:
        """Whether it computes nothing, and tells samples which comparisons can end a loop."""
        op = self.op
        return isinstance(op, Call) and (op.kernel is syntax.CONTINUES or syntax.is_note(op.kernel))

    @property
    def text(self) -> str:
        """What a message calls it: the user's expression, or failing that, the function."""
        op = self.op
        if not isinstance(op, Call) or not self.source.function:
            return self.name  # It is a primitive or an input, or has its name from a file.
        return op.kernel.label if op.kernel.custom else self.source.expression or op.kernel.label

    def __repr__(self) -> str:
        return f"<{self.op.kind} {self.name} at {self.source}>"

    def __str__(self) -> str:
        return f"{self.name} ({self.source})"


@dataclass(eq=False, repr=False)
class Graph:
    """A traced function, or the body of one of its loops or branches."""

    parameters: list[Node]
    body: list[Node]
    """Its own nodes in program order, without its parameters and without nested bodies."""
    results: list[Value]
    signature: Signature | None = None
    """How a whole graph is called. A nested body has none."""
    assumed: dict[int, ArrayKind] = field(default_factory=dict)
    """What optimizing took these parameters to be."""
    general: "Graph | None" = None
    """The graph to run in its place for other arguments."""
    report: Any = None
    """What optimizing did, if it made this graph."""
    is_numbered: bool = False
    """Its nodes have `keys`, so passes must leave it every value that a checkpoint may hold."""
    derived: dict[Any, Any] = field(default_factory=dict, init=False)
    """What later stages have made of it, such as plans. They lead back to it through the user's
    globals, so a weak table elsewhere would keep it alive."""

    @property
    def nodes(self) -> list[Node]:
        """Every node, those of nested bodies included."""
        return list(self._walk())

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> list[Any]:
        """The parameters' values for a call."""
        if self.signature is None:
            raise GraphError("This graph is the body of a loop or a branch. Run the whole graph.")
        return self.signature.bind(self.signature.in_place(args, kwargs) if kwargs else args)

    def fitting(self, values: Sequence[Any]) -> "Graph":
        """The graph itself, unless it was optimized for parameters of other kinds."""
        return self if are_of_kinds(values, self.assumed) else self.general or self

    def _walk(self) -> Iterator[Node]:
        yield from self.parameters
        for node in self.body:
            yield node
            if isinstance(node.op, Compound):
                for graph in node.op.graphs:
                    yield from graph._walk()

    def __repr__(self) -> str:
        name = f" {self.signature.name}" if self.signature else ""
        return f"<Graph{name} of {len(self.nodes)} nodes>"

    def __str__(self) -> str:
        return to_text(self)

    def _repr_html_(self) -> str:
        """How a notebook draws it. This is the one import that points up."""
        from dataflow.views.drawing import for_notebook

        return for_notebook(self)


@dataclass(eq=False)
class Compound(Op):
    """An op with two bodies. It is an effect, or required, if anything inside it is."""

    graphs: tuple[Graph, Graph]
    _is_effect: bool = field(init=False, repr=False)
    _is_required: bool = field(init=False, repr=False)

    def __post_init__(self) -> None:
        ops = [node.op for graph in self.graphs for node in graph.body]
        self._is_effect = any(op.is_effect for op in ops)
        self._is_required = any(op.is_required for op in ops)

    @property
    def is_effect(self) -> bool:
        return self._is_effect

    @property
    def is_required(self) -> bool:
        return self._is_required

    @property
    def outputs(self) -> int:
        return len(self.graphs[1].results)

    def captures(self, inputs: Sequence[Value]) -> dict[int, Value]:
        """Those of the node's inputs that its bodies take unchanged, by parameter position."""
        raise NotImplementedError


@dataclass(eq=False)
class While(Compound):
    """A loop. Its inputs, and both bodies' parameters, are its variables, then its invariants.

    The test gives the predicate, and then whatever the step must wait for. The step gives the
    next variables. The node's outputs are the last ones.
    """

    loop: Loop
    variables: list[str | None]
    """The variables' names. Counters and tokens that the library added have none."""

    @property
    def test(self) -> Graph:
        return self.graphs[0]

    @property
    def step(self) -> Graph:
        return self.graphs[1]

    @property
    def predicate(self) -> Value:
        """The value of the test that says whether the loop goes on."""
        last = self.test.results[0]
        return last.node.inputs[0] if last.node.only_describes else last

    def carries_order(self, variable: int) -> bool:
        """Whether a variable has no value, and only keeps the iterations' effects in order."""
        return isinstance(self.step.results[variable].node.op, Token)

    def captures(self, inputs: Sequence[Value]) -> dict[int, Value]:
        return dict(enumerate(inputs[len(self.variables) :], start=len(self.variables)))


class For(While):
    """Python's `for`: a loop whose test takes the next item from a cursor, one of its invariants.

    Back ends run it as a `for` of their own. To all other code it is a `While`.
    """

    @property
    def kind(self) -> str:
        return "While"

    @property
    def cursor(self) -> int:
        """The cursor's position among the inputs."""
        return self.test.parameters.index(self.predicate.node.inputs[0].node)

    @property
    def has_broken(self) -> Value | None:
        """The flag that `break` sets, as a value of the test."""
        return next(iter(self.predicate.node.inputs[1:]), None)

    @property
    def item(self) -> Node | None:
        """The node of the step that gives the iteration's item."""
        return next((node for node in self.step.body if node.calls(syntax.CURRENT)), None)


def loop_op(graphs: tuple[Graph, Graph], loop: Loop, variables: list[str | None]) -> While:
    """The op for a loop of any kind."""
    return (For if loop.kind == "for" else While)(graphs, loop, variables)


@dataclass(eq=False)
class Cond(Compound):
    """A branch. Its inputs are the predicate, then both bodies' parameters.

    `graphs` holds the false body first, as a Switch does its outputs.
    """

    tested: frozenset[int] = frozenset()
    """The resources that the truth of its predicate depends on."""

    def captures(self, inputs: Sequence[Value]) -> dict[int, Value]:
        return dict(enumerate(inputs[1:]))
