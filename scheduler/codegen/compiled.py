"""Generated functions, and the way back from a running one to the graph.

This is the only code that reads a generated function's lines and local variables.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from dataflow.graph.nodes import Node, Value
from dataflow.scheduler.steps import FramePlan

LINE_TABLE = "__line_table__"
"""The global of a generated function that holds its `LineTable`."""

Register = list[Value]
"""The values that one local variable holds. They are all the same object."""


@dataclass(eq=False)
class LineTable:
    """Which node each line of a generated function belongs to, and which loop."""

    nodes: dict[int, Node] = field(default_factory=dict)
    loop: FramePlan | None = None
    """`None` for a chain."""
    caller: FramePlan | None = None
    """For a region of a generated loop, that loop."""
    inlined: dict[Node, FramePlan] = field(default_factory=dict)
    """The inner loop that a node is in, if that loop is written inline."""

    def iterations(self, frame: FrameType, node: Node | None) -> Iterator[tuple[FramePlan, int]]:
        """The loops that a running function is in at this node, outermost first, and how far."""
        for plan, counter in (self.loop, "i"), (node and self.inlined.get(node), "j"):
            if plan and plan.fusion:
                local = frame.f_locals
                iteration = local[counter]
                if plan.fusion.is_over_range and "left" in local:
                    taken = local["left"] - local[f"{counter}_items"].__length_hint__()
                    iteration += max(0, taken - 1)
                yield plan, iteration

    def record_progress(self, frame: FrameType) -> None:
        """Bring the loop's activation up to the iteration at which an error has unwound it."""
        if self.loop and (activation := frame.f_locals["instance"]):
            activation.advance(next(self.iterations(frame, None))[1])


_NOT_GENERATED = LineTable()


def line_table(frame: FrameType) -> LineTable:
    """The table of the function that a Python frame runs. It is empty unless we generated that."""
    table: LineTable = frame.f_globals.get(LINE_TABLE, _NOT_GENERATED)
    return table


@dataclass(frozen=True)
class CompiledLoop:
    """A loop as a function that can pause and resume. `codegen.loops` says how it is called."""

    function: Callable[..., Any]
    saved: list[list[Register]]
    """What it keeps while it is paused: first between two iterations, then at each inner loop."""
