"""Generates a loop's function when it is first needed, and picks among its variants."""

import functools
from collections.abc import Callable
from typing import Any

from dataflow.graph.nodes import While
from dataflow.ops.base import Call
from dataflow.scheduler.codegen.loops import LoopWriter
from dataflow.scheduler.loops.buffers import elementwise_ufunc, is_large
from dataflow.scheduler.steps import FramePlan, Fusion


def loop_function(plan: FramePlan) -> Callable[..., Any]:
    fusion = plan.fusion
    assert fusion is not None
    if fusion.function is None:
        inner = {node: loop_function(child) for node, child in fusion.inner.items()}
        fusion.function = _choosing(plan, fusion, LoopWriter(plan, fusion, inner).write())
    return fusion.function


def _choosing(plan: FramePlan, fusion: Fusion, plain: Callable[..., Any]) -> Callable[..., Any]:
    """A loop that computes a large array anew in each iteration runs as code that recycles them."""
    op = fusion.node.op
    assert isinstance(op, While)
    calls = ((index, value.node.op) for index, value in enumerate(op.step.results))
    computed = [i for i, call in calls if isinstance(call, Call) and _is_arithmetic(call)]
    if fusion.inner or not computed:
        return plain
    recycling = functools.cache(lambda: LoopWriter(plan, fusion, {}, recycles=True).write())

    def choose(task: Any, instance: Any, i: int, limit: int, at: int, saved: list[Any]) -> Any:
        is_worthwhile = instance and any(is_large(saved[index]) for index in computed)
        return (recycling() if is_worthwhile else plain)(task, instance, i, limit, at, saved)

    return choose


def _is_arithmetic(call: Call) -> bool:
    in_place = call.kind in ("operator.iadd", "operator.isub")
    return not call.light and (in_place or elementwise_ufunc(call) is not None)
