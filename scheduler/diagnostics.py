"""Says where in the user's program a run failed or stalled."""

import traceback
from types import FrameType

from dataflow.errors import GraphError
from dataflow.graph.nodes import Node
from dataflow.scheduler.codegen.compiled import line_table
from dataflow.scheduler.steps import MISSING, FramePlan
from dataflow.scheduler.tokens.frame_state import Iteration

FrameIteration = tuple[str, int]
"""A frame's name, and an iteration."""


def annotate(error: BaseException, node: Node, iteration: Iteration) -> tuple[Node, str]:
    """Add a note with the op, the user's line, the frame and the iteration. Returns op and frame.

    `node` and `iteration` locate the task. If it was generated code, the traceback says more.
    """
    places = _places(iteration)
    for frame, line in traceback.walk_tb(error.__traceback__):
        table = line_table(frame)
        node = table.nodes.get(line, node)
        for plan, number in table.iterations(frame, node):
            places.insert(0, (plan.name, number))
    for name in node.moved_from:  # It was hoisted, and stands for that loop's first iteration.
        places.insert(0, (f"{places[0][0]}/{name}" if places else name, 0))
    code, is_named = node.source.code, node.text == node.name and not node.source.span
    op = f"{node.name} ({node.op.kind})" if is_named else f"`{node.text}`"
    # Not `add_note`, which a frozen dataclass refuses.
    vars(error).setdefault("__notes__", []).append(
        f"Raised by the op {op} at {node.source}, {_describe(places)}."
        + (f"\n    {code}" if code else "")
    )
    return node, places[0][0] if places else ""


def frame_and_op_at(entry: FrameType | None) -> tuple[FramePlan | None, Node | None]:
    """The loop and the op that a Python frame is running, as far as it is of generated code."""
    if entry is None:
        return None, None
    table = line_table(entry)
    return table.loop or table.caller, table.nodes.get(entry.f_lineno)


def record_progress(error: BaseException) -> None:
    """Bring the generated loops that an error unwound up to the iteration that they were in."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        line_table(frame).record_progress(frame)


def stall_error(start: Iteration) -> GraphError:
    """Name a node that waits for a token, here or in a child frame, when none can come."""
    iterations = [start]
    for iteration in iterations:
        if iteration.waiting:
            firing = min(iteration.waiting.values(), key=lambda firing: firing.step.position)
            pairs = zip(firing.step.inputs, firing.inputs, strict=False)
            missing = [value for value, token in pairs if token is MISSING]
            awaited = missing or firing.step.node.dependencies
            return GraphError(
                f"The graph has stalled: {firing.step.node}, {_describe(_places(iteration))}, "
                f"waits for its input {' or '.join(str(value.node) for value in awaited)}, which "
                "will never come. Each iteration needs every value: carry it with merge() and "
                "next_iteration(), or enter it with invariant=True."
            )
        iterations += [it for child in iteration.children.values() for it in child.live.values()]
    # No step has part of its inputs, so some frame lacks an Enter that has none of them.
    frame = next(c for it in iterations for c in it.children.values() if c.enters_missing)
    enter = next(step for step in frame.plan.enters if step.node not in frame.counts)
    return GraphError(
        f"The graph has stalled: {enter.node} of {frame.plan.frame} waits for its input "
        f"{enter.inputs[0].node}, which will never come."
    )


def _places(iteration: Iteration) -> list[FrameIteration]:
    """An iteration and those around it, innermost first."""
    places = []
    while (parent := iteration.frame.parent) is not None:
        places.append((iteration.frame.plan.name, iteration.number))
        iteration = parent
    return places


def _describe(places: list[FrameIteration]) -> str:
    described = [f"in frame {name}, iteration {number}" for name, number in places]
    return ", ".join(described) or "in the root frame"
