"""Chooses how a run that compiles nothing computes each region.

The bits are those of the whole calls. After any error or warning, the whole calls are made, to
report it.
"""

import sys
import threading
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from dataflow.backends.blocks import deferred, spans
from dataflow.backends.blocks.deferred import BlockEvaluator, is_elementwise, is_large
from dataflow.backends.blocks.spans import Scratch, SpanProgram
from dataflow.graph.nodes import Node, Value
from dataflow.ops.base import Call
from dataflow.ops.definitions import Category
from dataflow.ops.stopping import Flag, Stopped
from dataflow.scheduler.codegen.cache import recycles
from dataflow.scheduler.codegen.chains import compile_calls
from dataflow.scheduler.codegen.regions import FusedRegion, Fusibility
from dataflow.scheduler.loops.slices import LoopActivation
from dataflow.scheduler.steps import FramePlan
from dataflow.scheduler.threads.pool import Pool
from dataflow.scheduler.threads.sharing import share

_MAX_SETBACKS = 4
"""A run gives spans up for a region that it has had to plan anew, or to repeat, so often."""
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


def _references(values: list[Any], index: int) -> int:
    return sys.getrefcount(values[index])


_ONLY_OURS = _references([object()], 0)


def _has_spare(values: list[Any]) -> bool:
    """Whether the largest is a temporary. NumPy would overwrite it, and so need less memory."""
    sizes = [value.size if type(value) is np.ndarray else 0 for value in values]
    largest = (index for index, size in enumerate(sizes) if size == max(sizes))
    return any(_references(values, i) == _ONLY_OURS and values[i].base is None for i in largest)


def _most_elements(values: list[Any]) -> int:
    return max([x.size for x in values if type(x) is np.ndarray], default=0)


def _layout_of(value: Any) -> object:
    return (value.shape, value.strides, value.dtype) if type(value) is np.ndarray else type(value)


class BlockRunner:
    """The `RegionRunner` of the runs that compile nothing."""

    region_rule = staticmethod(fusibility)

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._setbacks: Counter[FusedRegion] = Counter()
        self._idle: Counter[FramePlan | None] = Counter()
        self._scratch: dict[tuple[SpanProgram, int], Scratch] = {}

    def takes_regions(self, loop: LoopActivation) -> bool:
        """A loop that recycles its arrays is faster as it is."""
        is_slow = loop.task.call_seconds >= self._pool.tuning.short_call / 4
        if not is_slow or self._idle[loop.plan] > _MAX_IDLE:
            return False
        return _most_elements(loop.saved) >= spans.SMALL and not recycles(loop.plan, loop.saved)

    def run_region(
        self, region: FusedRegion, loop: FramePlan | None, inputs: list[Any], stop: Flag
    ) -> Sequence[Any]:
        size = _most_elements(inputs)
        if size >= spans.SMALL and not (size >= deferred.LARGE and _has_spare(inputs)):
            try:
                result = self._in_blocks(region, inputs, stop)
            except Exception:
                self._setbacks[region] += 1
            else:
                if result is not None:
                    self._idle[loop] = 0
                    return [result]
        self._idle[loop] += 1
        if BlockRunner not in region.derived:
            region.derived[BlockRunner] = compile_calls(
                region.nodes, [Value(region.nodes[-1])], loop
            )
        results: Sequence[Any] = region.derived[BlockRunner](inputs, stop)
        return results

    def _in_blocks(self, region: FusedRegion, inputs: list[Any], stop: Flag) -> Any:
        """`None` if that would gain nothing."""
        program = self._setbacks[region] < _MAX_SETBACKS and self._program(region, inputs)
        if not (program or any(map(is_large, inputs))):
            return None
        with _raising():
            if not program:
                return BlockEvaluator(self._pool, stop).evaluate(region.nodes, inputs)
            result = np.empty(program.shape, program.dtype)
            compute = program.bind(inputs, result)

            def work(block: slice) -> None:
                if stop:
                    raise Stopped
                if (key := (program, threading.get_ident())) not in self._scratch:
                    self._scratch[key] = program.scratch()
                compute(block, self._scratch[key])

            if is_large(result):
                share(self._pool, work, program.blocks)
            else:
                for block in program.blocks:
                    work(block)
            return result

    def _program(self, region: FusedRegion, inputs: list[Any]) -> SpanProgram | None:
        programs: dict[Hashable, SpanProgram | None] = region.derived.setdefault(SpanProgram, {})
        layout = tuple(map(_layout_of, inputs))
        program = programs.get(layout)
        if layout in programs and not (program and any(inputs[i] != x for i, x in program.pinned)):
            return program
        self._setbacks[region] += 1
        if len(programs) >= _MAX_LAYOUTS:
            programs.clear()
        try:
            with _raising():
                program = spans.plan(region.nodes, inputs)
        except spans.Unsuitable:
            program = None
        programs[layout] = program
        return program


def _raising() -> np.errstate:
    """Whatever the caller would hear of is an error."""
    return np.errstate(**{kind: "raise" for kind, mode in np.geterr().items() if mode != "ignore"})  # type: ignore[arg-type]
