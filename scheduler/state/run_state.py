"""What a run holds, in the terms of the graph as the front end made it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from dataflow.graph.nodes import Node

Iterations = dict[int, "RunState"]
"""A running loop: the iterations that have begun and not ended, and the next, by number."""


@dataclass(eq=False)
class RunState:
    """How far the root frame, or one iteration of a loop, has come.

    Nodes and their results go by their keys, which `passes.numbering` gives. An iteration that has
    not begun holds only the loop's variables.
    """

    done: set[str] = field(default_factory=set)
    """The calls and loops that are over, or that a branch has passed by."""
    values: dict[str, Any] = field(default_factory=dict)
    """The results that something still needs."""
    decisions: dict[str, bool] = field(default_factory=dict)
    """Which way the loop's test, and its branches, have gone."""
    loops: dict[str, Iterations] = field(default_factory=dict)
    optional: set[str] = field(default_factory=set)
    """After an edit: the new nodes. One whose input was not kept waits for the next iteration."""
    redo: dict[str, Callable[[Any, Any], Any]] = field(default_factory=dict)
    """After an edit: the nodes that are done, and run again if their inputs are at hand. Each has a
    function that picks between the new result and the saved one."""

    @property
    def has_begun(self) -> bool:
        return bool(self.done or self.loops)

    def copy(self) -> "RunState":
        loops = {key: {n: x.copy() for n, x in loop.items()} for key, loop in self.loops.items()}
        return RunState({*self.done}, {**self.values}, {**self.decisions}, loops, {*self.optional})

    def walk(self) -> Iterator["RunState"]:
        """This state and all inside it."""
        yield self
        for loop in self.loops.values():
            for state in loop.values():
                yield from state.walk()


@dataclass(frozen=True)
class Gone:
    """Stands for the result of a node that was done, and that nothing needed any more."""

    node: Node

    def __bool__(self) -> bool:
        return False
