"""How generated code finds its way in a `for` loop, which it runs as Python's own."""

from collections.abc import Mapping
from typing import Any

from dataflow.graph.nodes import Node, While
from dataflow.scheduler.steps import FramePlan, Fusion


def advance_of(op: While) -> Node:
    """The call that is a `for` loop's whole test."""
    return op.test.results[0].node.inputs[0].node


def is_over_range(fusion: Fusion) -> bool:
    """Only a loop with no other inside it counts, as the local `left` serves one at a time."""
    op = fusion.node.op
    if not isinstance(op, While) or op.loop.kind != "for" or fusion.inner:
        return False
    cursor = advance_of(op).inputs[0].node
    made = fusion.node.inputs[op.test.parameters.index(cursor)].node
    return bool(made.inputs) and made.inputs[0].node.op.kind == "builtins.range"


def iteration_in(variables: Mapping[str, Any], plan: FramePlan, counter: str) -> int:
    """The iteration that a running loop is in, given the locals of its generated function."""
    assert plan.fusion is not None
    iteration: int = variables[counter]
    if is_over_range(plan.fusion) and "left" in variables:
        iteration += max(0, variables["left"] - variables[f"{counter}_items"].__length_hint__() - 1)
    return iteration
