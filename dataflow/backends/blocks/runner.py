"""Chooses how a run that compiles nothing computes each region.

The bits are those of the whole calls. After any error or warning, the whole calls are made, to
report it.
"""

import contextlib
import contextvars
import threading
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from dataflow.backends.blocks import deferred, spans
from dataflow.backends.blocks.deferred import BlockEvaluator, is_elementwise
from dataflow.backends.blocks.spans import Scratch, SpanProgram
from dataflow.graph.nodes import Node, Value
from dataflow.ops.base import Call, Constant
from dataflow.ops.definitions import Category
from dataflow.ops.stopping import Flag, Stopped
from dataflow.scheduler.codegen.cache import recycles
from dataflow.scheduler.codegen.chains import compile_calls, outside_inputs
from dataflow.scheduler.codegen.regions import FusedRegion, Fusibility
from dataflow.scheduler.loops.buffers import is_unshared
from dataflow.scheduler.loops.slices import LoopActivation
from dataflow.scheduler.steps import FramePlan
from dataflow.scheduler.threads.pool import Pool
from dataflow.scheduler.threads.sharing import share

_MAX_SETBACKS = 4
"""A run gives up on a region whose layout has changed, or that has gained nothing, so often."""
_MAX_IDLE = 200
"""A loop hands over no more regions after so many in a row that were left as they are."""
_MAX_LAYOUTS = 8


def fusibility(node: Node) -> Fusibility:
    op = node.op
    if not isinstance(op, Call) or op.kernel.custom or op.is_effect or op.written or op.errstate:
        return Fusibility.NOTHING
    if is_elementwise(node):
        return Fusibility.INCLUDE if op.light else Fusibility.SPEED_UP
    is_cheap = op.kernel.category in (Category.INDEXING, Category.DESCRIPTION)
    is_of_tuple = any(x.node.op.kind.startswith("dataflow.") for x in node.inputs[:1])
    return Fusibility.INCLUDE if is_cheap and not is_of_tuple else Fusibility.NOTHING


def _has_spare(values: list[Any]) -> bool:
    """Whether the largest is a temporary. NumPy would overwrite it, and so need less memory."""
    sizes = [value.size if type(value) is np.ndarray else 0 for value in values]
    largest = (index for index, size in enumerate(sizes) if size == max(sizes))
    return any(is_unshared(values, i) and values[i].base is None for i in largest)


def _most_elements(values: list[Any]) -> int:
    return max([x.size for x in values if type(x) is np.ndarray], default=0)


def _layout_of(value: Any) -> object:
    return (value.shape, value.strides, value.dtype) if type(value) is np.ndarray else type(value)


def _planned(region: FusedRegion, layout: Hashable, inputs: list[Any]) -> SpanProgram | None:
    """All runs share the programs, and the knowledge that a layout has none."""
    programs: dict[Hashable, SpanProgram | None] = region.derived.setdefault(SpanProgram, {})
    if (program := programs.get(layout)) is None and layout in programs:
        return None
    if program is None or not program.fits(inputs):
        if len(programs) >= _MAX_LAYOUTS:
            programs.clear()
        try:
            program = spans.plan(region.nodes, inputs)
        except spans.Unsuitable:
            program = None
        programs[layout] = program
    return program


def _strict_context() -> contextvars.Context:
    """A copy of this one in which floating-point errors raise, bar underflows that are ignored."""
    context, under = contextvars.copy_context(), np.geterr()["under"]
    context.run(np.seterr, all="raise", under="ignore" if under == "ignore" else "raise")
    return context


class _RegionState:
    """What one thread of a run keeps for one region."""

    def __init__(self, region: FusedRegion, pool: Pool, stop: Flag) -> None:
        self._region, self._pool, self._stop = region, pool, stop
        given = enumerate(outside_inputs(region.nodes))
        self._varying = [index for index, x in given if not isinstance(x.node.op, Constant)]
        self._layout: list[object] | None = None
        self._program: SpanProgram | None = None
        self._scratch: dict[int, Scratch] = {}
        self._contexts: dict[str, contextvars.Context] = {}
        """For spans, which hold only floats. One is far quicker to enter than `np.errstate`."""
        self._changes = 0
        self.setbacks = 0
        """How many calls in a row have gained nothing."""

    def in_blocks(self, inputs: list[Any]) -> Any:
        """`None` if that would gain nothing, or if the caller might hear of an error."""
        size = _most_elements(inputs)
        is_large = size >= deferred.LARGE
        self.setbacks += 1
        if size < spans.SMALL or (is_large and _has_spare(inputs)):
            return None
        under = np.geterr()["under"]
        if (strict := self._contexts.get(under)) is None:
            strict = self._contexts[under] = _strict_context()
        with contextlib.suppress(Exception):
            if self._changes < _MAX_SETBACKS and strict.run(self._finds_program, inputs):
                result, self.setbacks = strict.run(self._on_spans, inputs), 0
                return result
            if is_large:
                evaluator = BlockEvaluator(self._pool, self._stop)
                result = _strict_context().run(evaluator.evaluate, self._region.nodes, inputs)
                self.setbacks *= not evaluator.has_divided
                return result
        return None

    def _finds_program(self, inputs: list[Any]) -> bool:
        layout = [_layout_of(inputs[index]) for index in self._varying]
        if layout != self._layout or (self._program and not self._program.fits(inputs)):
            self._program = _planned(self._region, tuple(layout), inputs)
            self._layout, self._scratch = layout, {}
            self._changes += 1
        return self._program is not None

    def _on_spans(self, inputs: list[Any]) -> Any:
        program = self._program
        assert program is not None
        numbers, result = program.numbers(inputs), np.empty(program.shape, program.dtype)

        def work(block: slice) -> None:
            if self._stop:
                raise Stopped
            if (thread := threading.get_ident()) not in self._scratch:
                self._scratch[thread] = program.scratch()
            program.compute(inputs, numbers, result, block, self._scratch[thread])

        if result.size >= deferred.LARGE:
            share(self._pool, work, program.blocks)
        else:
            for block in program.blocks:
                work(block)
        return result


class BlockRunner:
    """The `RegionRunner` of one run that compiles nothing."""

    region_rule = staticmethod(fusibility)

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._states: dict[tuple[FusedRegion, int], _RegionState] = {}
        self._idle: dict[FramePlan | None, int] = defaultdict(int)
        """How many of each loop's regions in a row were left as they are."""

    def takes_regions(self, loop: LoopActivation) -> bool:
        """A loop that recycles its arrays is faster as it is."""
        if loop.task.call_seconds < self._pool.tuning.short_call / 4:
            return False
        size, derived = _most_elements(loop.saved), loop.plan.derived
        if self._idle.pop(loop.plan, 0) > _MAX_IDLE:
            derived[BlockRunner] = size  # Only larger arrays get another try, in any run.
        is_large = size >= spans.SMALL and size > derived.get(BlockRunner, 0)
        return is_large and not recycles(loop.plan, loop.saved)

    def run_region(
        self, region: FusedRegion, loop: FramePlan | None, inputs: list[Any], stop: Flag
    ) -> Sequence[Any]:
        if (state := self._states.get(key := (region, threading.get_ident()))) is None:
            state = self._states[key] = _RegionState(region, self._pool, stop)
        if state.setbacks < _MAX_SETBACKS and (result := state.in_blocks(inputs)) is not None:
            self._idle[loop] *= bool(state.setbacks)
            return [result]
        self._idle[loop] += 1
        if BlockRunner not in region.derived:
            region.derived[BlockRunner] = compile_calls(
                region.nodes, [Value(region.nodes[-1])], loop
            )
        results: Sequence[Any] = region.derived[BlockRunner](inputs, stop)
        return results

    def release(self) -> None:
        self._states.clear()
