"""Generates a plan's chains and loops when they are first needed, and keeps them."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from dataflow.ops.base import Call
from dataflow.scheduler.codegen.chains import compile_chain
from dataflow.scheduler.codegen.compiled import CompiledLoop
from dataflow.scheduler.codegen.loops import LoopWriter
from dataflow.scheduler.loops.buffers import elementwise_ufunc, is_large
from dataflow.scheduler.steps import FramePlan, Fusion, Step


class CodeCache:
    """The generated code of one plan."""

    def __init__(self) -> None:
        self._chains: dict[Step, Callable[..., Any]] = {}
        self._loops: dict[FramePlan, CompiledLoop] = {}

    def chain(self, step: Step) -> Callable[..., Any]:
        if step not in self._chains:
            self._chains[step] = compile_chain(step.chain)
        return self._chains[step]

    def loop(self, plan: FramePlan) -> CompiledLoop:
        if plan not in self._loops:
            assert plan.fusion is not None
            inner = {node: self.loop(child).function for node, child in plan.fusion.inner.items()}
            plain = LoopWriter(plan, plan.fusion, inner).write()
            function = _choosing(plan, plan.fusion, plain.function)
            self._loops[plan] = replace(plain, function=function)
        return self._loops[plan]


def _choosing(plan: FramePlan, fusion: Fusion, plain: Callable[..., Any]) -> Callable[..., Any]:
    """A loop that computes a large array anew in each iteration runs as code that recycles them."""
    calls = ((index, value.node.op) for index, value in enumerate(fusion.op.step.results))
    computed = [i for i, call in calls if isinstance(call, Call) and _is_arithmetic(call)]
    if fusion.inner or not computed:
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
