"""The objects that enter a run's outermost loops, and that those loops may change in place.

A run that resumes after an edit makes them anew, with the code before the loop. Other objects may
hold them or be views of them, so they stay the objects that they are, and take the saved contents.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

from dataflow.graph.builder import unique
from dataflow.ops.base import Call, Constant, Parameter
from dataflow.ops.control import Exit, Merge
from dataflow.ops.library import syntax
from dataflow.scheduler.state.keys import definition
from dataflow.scheduler.steps import FramePlan, Step
from dataflow.storage.checkpoints.tracking import Route, TrackedObjects
from dataflow.values.abstract_types import is_immutable
from dataflow.values.arrays import is_dense, is_sparse

GIVEN = "(given)"
"""Stands for a variable's name, for all the objects that the run was given."""


class LoopEntry:
    """What has entered one loop, by the names of the variables that held it before."""

    def __init__(self, loop: FramePlan, external: Callable[[], TrackedObjects]) -> None:
        self.objects: dict[str, TrackedObjects] = {}
        self.cursor: list[Any] = []
        """That of a `for` loop."""
        self._external = external
        inside = (node.writes for frame in loop.frame.walk() for node in frame.nodes)
        self._written = frozenset[int]().union(*inside)
        taken: Counter[str] = Counter()
        self._names = {step: unique(_name_of(step), taken) for step in loop.enters}

    def take(self, enter: Step, value: Any) -> None:
        if self._written:
            self.track_given()
        is_array = is_dense(value) or is_sparse(value)
        is_read_only = is_array and not enter.node.reads & self._written
        if definition(enter.node.inputs[0]).calls(syntax.CURSOR):
            self.cursor = value
        elif self._written and not (is_read_only or is_immutable(value)):
            self.track(self._names[enter], value)

    def track_given(self) -> TrackedObjects:
        """What the code before the loop has done to them is not the loop's doing."""
        if GIVEN not in self.objects:
            self.objects[GIVEN] = self._external().afresh()
        return self.objects[GIVEN]

    def track(self, name: str, value: Any) -> TrackedObjects:
        if name not in self.objects:
            self.objects[name] = tracked = TrackedObjects(self._external().names)
            tracked.add(value, name, Route(name))
            tracked.settle()
        return self.objects[name]


def _name_of(enter: Step) -> str:
    origin = definition(enter.node.inputs[0])
    if origin.calls(syntax.NEW_CELL) and isinstance(origin.op, Call) and origin.op.args:
        return str(origin.op.args[0])
    if isinstance(origin.op, Parameter):
        return origin.name
    if isinstance(origin.op, Exit):
        merge = origin.inputs[0].node.inputs[0].node.op  # By way of the Switch.
        if isinstance(merge, Merge) and merge.variable:
            return merge.variable
    return origin.source.variable or ("" if isinstance(origin.op, Constant) else origin.op.kind)
