"""The values on which it depends whether a loop ends by an error."""

from collections.abc import Iterator

from dataflow.analysis.frame_structure import is_back_edge, is_loop_merge
from dataflow.graph.nodes import Node
from dataflow.graph.traversal import reachable
from dataflow.ops.base import Call, slots
from dataflow.ops.control import Enter, Switch
from dataflow.ops.library import syntax

_INDEXING = {"operator.getitem", "operator.setitem", "numpy.take", "method.take"}
# Python's own numbers raise where NumPy's give inf or NaN, and only converted code is full of them.
_DIVIDING = {"truediv", "floordiv", "mod", "itruediv", "ifloordiv", "imod", "divmod"}
_PARTIAL = {"pow", "ipow", "int", "round", "chr", "cholesky", "inv", "solve"}
_PARTIAL_MODULES = ("math.", "cmath.", "scipy.linalg.")
_TAKING = {"next", "pop", "popleft", "popitem", "remove", "index", "delitem", "delete", "heappop"}


def may_raise_on(nodes: list[Node]) -> Iterator[Node]:
    """For a `raise`, an index, a pure op, and a call that can run out of items or of its domain."""
    for node in nodes:
        op = node.op
        if is_back_edge(node) and _is_part_of_itself(node.inputs[0].node):
            yield node.inputs[0].node
        if not isinstance(op, Call):
            continue
        if op.kernel is syntax.RAISE:
            # What the message is made of does not decide whether it is raised.
            yield from _deciders(node)
        elif op.kernel.custom:
            yield from [node] if op.kernel.pure else []
        elif op.in_order and _is_partial(op):
            yield node
        elif op.kind in _INDEXING or (op.in_order and _name(op) in _DIVIDING):
            yield from (node.inputs[index].node for index in slots(op.args[1:2]))


def _name(call: Call) -> str:
    return call.kind.rpartition(".")[2]


def _is_partial(call: Call) -> bool:
    traps = "raise" in (call.errstate or {}).values() and not call.kernel.inert
    return traps or _name(call) in _PARTIAL | _TAKING or call.kind.startswith(_PARTIAL_MODULES)


def _is_part_of_itself(update: Node) -> bool:
    """Whether a variable is updated as in `rest = rest[1:]`, so that it may run out."""
    op = update.op
    if not (isinstance(op, Call) and op.in_order and op.kind == "operator.getitem"):
        return False
    return any(isinstance(value.node.op, Switch) for value in update.inputs[:1]) and (
        type(getattr(op.args[1], "value", op.args[1])) is slice
    )


def _deciders(node: Node) -> Iterator[Node]:
    """The predicates of the Switches that lead to a node through calls alone."""

    def producers(user: Node) -> Iterator[Node]:
        if not isinstance(user.op, Switch | Enter) and not is_loop_merge(user):
            yield from (value.node for value in user.dependencies)

    ancestors = reachable([node], producers)
    return (found.inputs[1].node for found in ancestors if isinstance(found.op, Switch))
