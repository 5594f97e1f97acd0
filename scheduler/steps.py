"""The pieces of a plan: what the propagator and the executor know about nodes and frames."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from dataflow.analysis.descriptions import changeable_invariants, describe
from dataflow.analysis.frame_structure import Frame
from dataflow.analysis.hidden_state import HiddenState, hidden_state
from dataflow.analysis.loop_exits import Condition
from dataflow.analysis.redundancy import Redundancy, find_redundancy
from dataflow.graph.nodes import For, Node, Value, While
from dataflow.ops.base import Call
from dataflow.scheduler.codegen.regions import FusedRegion
from dataflow.scheduler.telemetry.proof_subjects import ProofSubjects

MISSING = object()
"""Fills the place of an input that has not arrived."""

CONTROL = -1
"""The slot of a control input."""


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Step:
    """What fires as one: a node, or a fused chain of them."""

    node: Node
    role: str
    """A primitive's kind, or `Call`, `Chain`, `Await`, `Token`, `Probe` or `Result`."""
    position: int
    """Its place in program order."""
    inputs: list[Value]
    blank: list[Any]
    """Its inputs before any token has come: constants in place, the rest `MISSING`."""
    arity: int = 0
    """The number of tokens that it gets in an iteration, control inputs included."""
    edges: tuple[list[tuple["Step", int]], ...] = ()
    """For each output, the (step, slot) pairs that it goes to."""
    is_task: bool = False
    """The executor runs it. The propagator fires all other steps itself."""
    runs_unknown_code: bool = False
    """Such code may set context variables, or keep something in its thread. It is ordered."""
    function: Callable[..., Any] | None = None
    """What a task calls, unless it is a chain."""
    chain: Sequence[Node] = ()
    region: FusedRegion | None = None
    """If the chain is one, the run's `RegionRunner` computes it."""
    child: "FramePlan | None" = None
    """For an Enter, the frame that it enters."""

    @property
    def nodes(self) -> Sequence[Node]:
        return self.chain or [self.node]

    @property
    def multiplies(self) -> bool:
        return any(node.operation in ("matmul", "dot") for node in self.nodes)

    @property
    def only_computes(self) -> bool:
        """Whether it is made of a library's pure calls, none of which waits for anything."""
        ops = (node.op for node in self.nodes)
        return all(isinstance(op, Call) and not (op.kernel.custom or op.is_effect) for op in ops)


@dataclass(frozen=True, eq=False, repr=False)
class FramePlan:
    """What the scheduler knows of one loop before it runs: its steps, condition and fusion."""

    frame: Frame
    condition: Condition | None
    enters: list[Step] = field(default_factory=list)
    next_iterations: list[Step] = field(default_factory=list)
    exits: list[Step] = field(default_factory=list)
    is_async: bool = False
    """It has an async op, at any depth."""
    runs_unknown_code: bool = False
    """It has such a step, at any depth."""
    fusion: "Fusion | None" = None
    derived: dict[Any, Any] = field(default_factory=dict)
    """What a back end has made of it."""

    @functools.cached_property
    def description(self) -> dict[str, Any]:
        return describe(self.frame, self.condition)

    @functools.cached_property
    def proof_subjects(self) -> ProofSubjects:
        assert self.condition is not None
        return ProofSubjects(self.frame, self.condition)

    @functools.cached_property
    def window(self) -> int:
        """How many of its iterations may be alive at once."""
        return self.frame.loop.parallel_iterations if self.frame.loop else 1

    @functools.cached_property
    def writes(self) -> bool:
        """Whether anything in it may change a value in place."""
        return any(node.writes for frame in self.frame.walk() for node in frame.nodes)

    @functools.cached_property
    def changeable_invariants(self) -> dict[int, str]:
        return changeable_invariants(self.frame)

    @functools.cached_property
    def hidden_state(self) -> HiddenState:
        return hidden_state(self.frame)

    @property
    def is_map(self) -> bool:
        return self.frame.loop is not None and self.frame.loop.kind == "map"

    @property
    def name(self) -> str:
        return self.frame.name


@dataclass(frozen=True, eq=False, repr=False)
class Fusion:
    """What it takes to run a frame as a generated `while`, and to count as if it had not."""

    node: Node
    """The While node that the frame was lowered from."""
    op: While
    probed: list[Value]
    """The values of that node's test that a sample reports."""
    operands: list[Value]
    """Those of them that are compared."""
    inner: dict[Node, FramePlan]
    """The loops directly inside, by their While nodes."""
    can_overlap: bool
    """It holds work that could use several threads, if that work proves slow."""
    is_wide: bool
    """An iteration holds library calls that could run at once. Only a trial shows if that pays."""
    calls: int
    may_block: bool
    """It holds code that may be waiting for another loop."""
    counted_sides: dict[Node, int]
    """The Cond nodes that hold others, and the side of each whose runs are counted."""
    firings: list[Counter[Node]]
    """How often each control node fires for an entry, a test, a trip, and each counted side."""
    is_optimized: bool

    @functools.cached_property
    def redundancy(self) -> Redundancy:
        return find_redundancy(self.node) if self.is_optimized else Redundancy()

    @functools.cached_property
    def is_over_range(self) -> bool:
        """Whether it is an innermost `for` over a range, whose iterator knows how far it is."""
        if not isinstance(self.op, For) or self.inner:
            return False
        cursor = self.node.inputs[self.op.cursor].node
        return bool(cursor.inputs) and cursor.inputs[0].node.operation == "builtins.range"
