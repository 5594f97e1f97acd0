"""Where a loop may keep state that is in none of its variables. Suspicions look there too."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from dataflow.analysis.frame_structure import Frame
from dataflow.graph.nodes import Node
from dataflow.ops.base import Call, Constant, Verbatim
from dataflow.ops.control import Enter
from dataflow.ops.definitions import ResultKind
from dataflow.ops.library import syntax


class HiddenState(NamedTuple):
    """The places that a loop's code could change without the analysis of its writes knowing."""

    unwritten: list[int]
    """The positions among its Enters of the invariants that no op is known to write into."""
    cursor: int | None
    """That of a `for` loop's cursor."""
    attributes: list[tuple[Any, str]]
    """The globals and the like that it reads, each as a holder and a name."""
    literals: list[Any]
    """The objects that are part of its code, such as a helper's default."""
    code: list[Any]
    """The functions and objects that its effects call."""


def hidden_state(frame: Frame) -> HiddenState:
    nodes = [node for inner in frame.walk() for node in inner.nodes]
    calls = [node.op for node in nodes if isinstance(node.op, Call)]
    advanced = {node.inputs[0].node for node in frame.nodes if node.calls(syntax.ADVANCE)}
    invariants = {
        index: enter
        for index, enter in enumerate(frame.enters)
        if isinstance(enter.op, Enter) and enter.op.invariant
    }
    return HiddenState(
        unwritten=[index for index, enter in invariants.items() if not enter.reads],
        cursor=next((index for index, enter in invariants.items() if enter in advanced), None),
        attributes=[
            (call.args[0].value, call.kernel.attribute)
            for call in calls
            if call.kernel.attribute and type(call.args[0]) is Verbatim
        ],
        literals=[
            call.args[0].value
            for call in calls
            if call.kernel.result is ResultKind.OUTSIDE and not call.kernel.attribute
            if type(call.args[0]) is Verbatim
        ],
        code=[code for node in nodes if node.op.is_effect for code in _called(node)],
    )


def _called(node: Node) -> Iterator[Any]:
    if isinstance(node.op, Call):
        yield node.op.kernel.function
        yield from (x.node.op.value for x in node.inputs if isinstance(x.node.op, Constant))
        yield from (x.value for x in node.op.args if type(x) is Verbatim and callable(x.value))
