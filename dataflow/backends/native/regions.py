"""Runs a region's calls as machine code where that proves faster, and in Python elsewhere."""

import itertools
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median
from time import perf_counter
from typing import Any, Protocol

import numpy as np

from dataflow.backends.native import forms, library
from dataflow.backends.native.kinds import NoNativeForm
from dataflow.backends.native.library import Routine
from dataflow.backends.native.machine import Machine, Mismatch, Workspace
from dataflow.backends.native.outlines import NodeOutline, StateEnd
from dataflow.backends.native.program import NativeProgram, translate_calls
from dataflow.backends.native.team import Team
from dataflow.backends.native.translation.calls import is_quiet
from dataflow.backends.native.translation.code import Precedents, ReturnCode
from dataflow.graph.nodes import Node, Value
from dataflow.ops.base import Call
from dataflow.ops.stopping import Flag, Stopped
from dataflow.scheduler.codegen.chains import compile_calls, outside_inputs
from dataflow.scheduler.codegen.regions import Fusibility
from dataflow.scheduler.steps import FramePlan

SLOW = 60e-6
"""Calls that take fewer seconds in Python cannot repay going in and out of native code."""
LARGE = 1 << 20
"""With so many elements among their operands, calls are known to be slow before they have run."""

_MAX_VERSIONS = 6
_TRIAL_CALLS = 5
_SIZE_MARGIN = 4


def fusibility(node: Node) -> Fusibility:
    op = node.op
    if not isinstance(op, Call) or op.kernel.custom or not op.kernel.pure:
        return Fusibility.NOTHING
    if forms.computes(op.kernel):
        return Fusibility.INCLUDE if op.light else Fusibility.SPEED_UP
    is_of_tuple = any(x.node.op.kind.startswith("dataflow.") for x in node.inputs[:1])
    is_known = forms.arranges(op.kernel) and not is_of_tuple
    return Fusibility.INCLUDE if is_known else Fusibility.NOTHING


@dataclass(eq=False)
class SegmentVersion:
    """The code for one kind of operands, and how it has done."""

    program: NativeProgram
    routine: Routine
    python_pace: float = math.inf
    """The fewest seconds for each element of the operands."""
    paces: deque[float] = field(default_factory=lambda: deque(maxlen=_TRIAL_CALLS))
    """The same for each of its latest native calls."""
    hand_backs: int = 0
    """How many more calls have handed their work back than not, lately."""

    @property
    def needs_comparing(self) -> bool:
        """Code from the disk has had no call in Python to be measured against."""
        return len(self.paces) == _TRIAL_CALLS and self.python_pace == math.inf

    @property
    def is_dropped(self) -> bool:
        is_slower = len(self.paces) == _TRIAL_CALLS and median([*self.paces]) > self.python_pace
        return is_slower or self.hand_backs >= _TRIAL_CALLS or bool(self.routine.failure)


class SegmentHost(Protocol):
    """What a run lends to its regions."""

    def team(self) -> Team:
        """That of the calling thread."""

    def note(self, segment: "Segment", version: SegmentVersion, *, is_native: bool) -> None:
        """Learn how a call is about to run."""


class Segment:
    """A region, or a piece of one. An op with no native form divides it, and runs in Python."""

    def __init__(
        self, nodes: Sequence[Node], results: Sequence[Value], loop: FramePlan | None
    ) -> None:
        self.nodes, self._results, self._inputs = nodes, results, outside_inputs(nodes)
        self._loop, self._python = loop, compile_calls(nodes, results, loop)
        self._pieces: list[Segment] = []
        self._versions: list[SegmentVersion] = []
        self._precedents, self._end = Precedents(), StateEnd(NodeOutline(nodes), {})
        self._heat = 0.0
        is_promising = Fusibility.SPEED_UP in map(fusibility, nodes)
        self._least_size: float = LARGE if is_promising else math.inf
        """With fewer elements among its operands, it runs in Python."""
        self._is_warming = is_promising

    def run(self, host: SegmentHost, values: list[Any], stop: Flag) -> Sequence[Any]:
        """It empties the list, so that operands are freed at their last use."""
        size, version = 1, None
        for value in values:
            size += value.size if type(value) is np.ndarray else 0
        if size >= self._least_size and not self._pieces and is_quiet(np.geterr()):
            version, results = self._try_natively(host, values, size, stop)
            if results is not None:
                values.clear()
                return results
        if self._pieces:
            return self._run_pieces(host, values, stop)
        started = perf_counter()
        computed: Sequence[Any] = self._python(values, stop)
        seconds = perf_counter() - started
        if version:
            version.python_pace = min(version.python_pace, seconds / size)
            version.routine.warm(seconds)
        elif self._is_warming and seconds > SLOW:
            self._heat += seconds
            if self._heat >= library.HOT:
                self._least_size, self._is_warming = size // _SIZE_MARGIN, False
        return computed

    def _try_natively(
        self, host: SegmentHost, values: list[Any], size: int, stop: Flag
    ) -> tuple[SegmentVersion | None, list[Any] | None]:
        started = perf_counter()
        if (found := self._find([*values, self._end])) is None:
            return None, None
        version, machine = found
        is_native = version.routine.is_ready() and not (
            version.is_dropped or version.needs_comparing
        )
        host.note(self, version, is_native=is_native)
        if version.is_dropped:
            self._least_size, self._is_warming = size * _SIZE_MARGIN, False
        if not is_native:
            return version, None
        try:
            machine.start(Workspace(), stop)
        except MemoryError:  # The whole calls may need less at a time.
            version.hand_backs += 1
            return version, None
        outcome = machine.run(version.routine, host.team())
        if outcome == ReturnCode.PAUSED:
            raise Stopped
        if outcome != ReturnCode.FINISHED:
            version.hand_backs += 1
            return version, None
        results, version.hand_backs = machine.results(), max(0, version.hand_backs - 1)
        version.paces.append((perf_counter() - started) / size)
        return version, results

    def _find(self, values: list[Any]) -> tuple[SegmentVersion, Machine] | None:
        for version in self._versions:
            try:
                return version, Machine(version.program, values)
            except Mismatch:
                continue
        try:
            if len(self._versions) == _MAX_VERSIONS:
                return None
            program = translate_calls(
                self.nodes, self._inputs, self._results, values, self._precedents
            )
            machine = Machine(program, values)
        except Exception as error:  # A fault in translating must not cost the user a result.
            self._least_size, self._is_warming = math.inf, False
            if isinstance(error, NoNativeForm) and error.node and len(self.nodes) > 1:
                self._divide(self.nodes.index(error.node))
            return None
        self._versions.append(
            version := SegmentVersion(program, library.routine_for(program.source))
        )
        return version, machine

    def _divide(self, at: int) -> None:
        nodes, pieces = self.nodes, []
        for start, end in itertools.pairwise(sorted({0, at, at + 1, len(nodes)})):
            later = {*self._results, *(value for node in nodes[end:] for value in node.inputs)}
            results = [value for value in map(Value, nodes[start:end]) if value in later]
            pieces.append(Segment(nodes[start:end], results, self._loop))
        self._pieces = pieces

    def _run_pieces(self, host: SegmentHost, given: list[Any], stop: Flag) -> list[Any]:
        values = dict(zip(self._inputs, given, strict=True))
        given.clear()
        last = {value: piece for piece in self._pieces for value in piece._inputs}
        for piece in self._pieces:
            is_last = [last[x] is piece and x not in self._results for x in piece._inputs]
            pairs = zip(piece._inputs, is_last, strict=True)
            operands = [values.pop(x) if is_done else values[x] for x, is_done in pairs]
            values.update(zip(piece._results, piece.run(host, operands, stop), strict=True))
        return [values[value] for value in self._results]
