"""The six control-flow primitives. The propagator gives them their meaning."""

from dataclasses import dataclass

from dataflow.ops.base import Op
from dataflow.ops.source import Source

KINDS = ("Enter", "Merge", "Switch", "LoopCond", "NextIteration", "Exit")
PARALLEL_ITERATIONS = 10


@dataclass(frozen=True, eq=False, slots=True)
class Loop:
    """What is known about a loop besides its nodes."""

    name: str
    """Unique among its siblings. A frame's name puts its parent's in front."""
    source: Source
    kind: str = "while"
    """`while`, `for`, `scan`, `map`, or `wired` for one that was built from primitives."""
    parallel_iterations: int = PARALLEL_ITERATIONS
    capped: bool = False
    """It has `max_iterations`, so its predicate is `under_cap(condition, count, cap)`."""
    is_plain: bool = False
    """It is a Python statement of a converted function."""
    is_speculative: bool = False
    """It is in code that could as well have been left to Python, so it need not be savable."""
    is_measured: bool = False
    """Calls such as `np.allclose` in its traced test count among its comparisons."""

    @property
    def is_bounded(self) -> bool:
        return self.capped or self.kind in ("for", "scan", "map")


class Primitive(Op):
    """One of the six control-flow ops, which the propagator fires itself."""

    __slots__ = ()


@dataclass(eq=False, slots=True)
class Enter(Primitive):
    """Sends a value into a loop: to its first iteration, or to all if it is invariant."""

    loop: Loop
    invariant: bool = False

    @property
    def is_required(self) -> bool:
        return True  # So that a hand-wired frame that lacks its Exit is there to be reported.


@dataclass(eq=False, slots=True)
class Merge(Primitive):
    """Forwards its first live input."""

    variable: str | None = None
    """The name that events give to the loop variable. The library's own have none."""


class Switch(Primitive):
    """Takes (value, predicate). Sends the value to output 1 if true, else to output 0."""

    __slots__ = ()

    @property
    def outputs(self) -> int:
        return 2


class LoopCond(Primitive):
    """Marks the predicate that keeps a loop going."""

    __slots__ = ()


class NextIteration(Primitive):
    """Sends a value to a Merge in the next iteration."""

    __slots__ = ()


class Exit(Primitive):
    """Sends a value out of a loop."""

    __slots__ = ()
