"""The values that commonly end a loop by an error. A proof needs more: see `proof_state`."""

from collections.abc import Iterator

from dataflow.analysis.frame_structure import is_back_edge, is_loop_merge
from dataflow.graph.nodes import Node
from dataflow.graph.traversal import reachable
from dataflow.ops.base import Call, slots
from dataflow.ops.control import Enter, Switch
from dataflow.ops.definitions import Raising


def may_raise_on(nodes: list[Node]) -> Iterator[Node]:
    """For an index, a pure op, and a call that can run out of items or of its domain."""
    for node in nodes:
        op = node.op
        if is_back_edge(node) and _is_part_of_itself(node.inputs[0].node):
            yield node.inputs[0].node
        if not isinstance(op, Call):
            continue
        if op.kernel.custom:
            yield from [node] if op.kernel.pure else []
        elif op.in_order and _is_partial(op):
            yield node
        elif op.kernel.raising is Raising.INDEX or (
            op.in_order and op.kernel.raising is Raising.DIVISOR
        ):
            # Only converted code is full of Python's own numbers. NumPy's give inf or NaN.
            yield from (node.inputs[index].node for index in slots(op.args[1:2]))


def _is_partial(call: Call) -> bool:
    traps = "raise" in (call.errstate or {}).values() and not call.kernel.inert
    return traps or call.kernel.raising is Raising.VALUES


def _is_part_of_itself(update: Node) -> bool:
    """Whether a variable is updated as in `rest = rest[1:]`, so that it may run out."""
    op = update.op
    if not (isinstance(op, Call) and op.in_order and update.operation == "getitem"):
        return False
    return any(isinstance(value.node.op, Switch) for value in update.inputs[:1]) and (
        type(getattr(op.args[1], "value", op.args[1])) is slice
    )


def deciders(node: Node) -> Iterator[Node]:
    """The predicates of the Switches that lead to a node through calls alone."""

    def producers(user: Node) -> Iterator[Node]:
        if not isinstance(user.op, Switch | Enter) and not is_loop_merge(user):
            yield from (value.node for value in user.dependencies)

    ancestors = reachable([node], producers)
    return (found.inputs[1].node for found in ancestors if isinstance(found.op, Switch))
