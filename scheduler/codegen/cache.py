"""Generates a plan's chains and loops when they are first needed, and keeps them."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from dataflow.graph.nodes import Value
from dataflow.ops.base import Call
from dataflow.scheduler.codegen.chains import compile_calls
from dataflow.scheduler.codegen.compiled import CompiledLoop
from dataflow.scheduler.codegen.loops import LoopWriter
from dataflow.scheduler.codegen.regions import RegionRule
from dataflow.scheduler.loops.buffers import elementwise_ufunc, is_large
from dataflow.scheduler.steps import FramePlan, Fusion, Step


class CodeCache:
    """The generated code of one plan. With a rule, loops hand regions to a back end."""

    def __init__(self, regions: RegionRule | None = None) -> None:
        self._regions = regions
        self._chains: dict[Step, Callable[..., Any]] = {}
        self._loops: dict[FramePlan, CompiledLoop] = {}

    def chain(self, step: Step) -> Callable[..., Any]:
        if step not in self._chains:
            self._chains[step] = compile_calls(step.chain, [Value(step.node)])
        return self._chains[step]

    def loop(self, plan: FramePlan) -> CompiledLoop:
        if plan not in self._loops:
            assert plan.fusion is not None
            inner = {node: self.loop(child).function for node, child in plan.fusion.inner.items()}
            code = LoopWriter(plan, plan.fusion, inner, regions=self._regions).write()
            if not self._regions:
                code = replace(code, function=_choosing(plan, plan.fusion, code.function))
            self._loops[plan] = code
        return self._loops[plan]


def recycles(plan: FramePlan, state: list[Any]) -> bool:
    """Whether a loop in this state runs as the code that reuses its dead arrays."""
    return plan.fusion is not None and any(is_large(state[i]) for i in _recycled(plan.fusion))


def _recycled(fusion: Fusion) -> list[int]:
    """The variables of an innermost loop that each iteration computes anew."""
    calls = ((index, value.node.op) for index, value in enumerate(fusion.op.step.results))
    computed = [i for i, call in calls if isinstance(call, Call) and _is_arithmetic(call)]
    return [] if fusion.inner else computed


def _choosing(plan: FramePlan, fusion: Fusion, plain: Callable[..., Any]) -> Callable[..., Any]:
    """A loop that computes a large array anew in each iteration runs as code that recycles them."""
    if not (computed := _recycled(fusion)):
        return plain
    recycling = functools.cache(
        lambda: LoopWriter(plan, fusion, {}, recycles=True).write().function
    )

    def choose(task: Any, instance: Any, i: int, limit: int, at: int, saved: list[Any]) -> Any:
        is_worthwhile = instance and any(is_large(saved[index]) for index in computed)
        return (recycling() if is_worthwhile else plain)(task, instance, i, limit, at, saved)

    return choose


def _is_arithmetic(call: Call) -> bool:
    in_place = call.kernel.is_augmented and call.kernel.operation in ("add", "sub")
    return not call.light and (in_place or elementwise_ufunc(call) is not None)
