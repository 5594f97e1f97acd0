"""What a loop's ending depends on: the facts that its events must carry."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from dataflow.analysis.frame_structure import Frame
from dataflow.analysis.predicates import measured
from dataflow.analysis.raising import deciders, may_raise_on
from dataflow.graph.nodes import OUTSIDE, Node, Value
from dataflow.graph.traversal import reachable
from dataflow.ops.base import Call
from dataflow.ops.control import Enter, Exit, LoopCond, Switch
from dataflow.ops.library import intrinsics, syntax
from dataflow.ops.library.table import comparison_symbol

MAX_COMPARISONS = 16


@dataclass(eq=False)
class Condition:
    """A loop's exit condition: its comparisons, and the variables that it depends on."""

    node: Node
    """The loop's LoopCond."""
    deciders: list[Node]
    """That, and the predicates that lead to a `raise` or to another way out."""
    roots: list[Node]
    """Those, and the values that commonly end a loop by an error."""
    comparisons: list[Node]
    wanted: Value | None
    """In a capped loop: the user's own condition, before the cap is applied."""
    variables: list[Node]
    watched: list[int]
    """The variables that the ending depends on, in this iteration or a later one."""
    written_invariants: list[Node]
    """The Enters of arrays that the ending depends on, and that the loop writes into."""
    effects: list[Node]


def find_condition(frame: Frame) -> Condition | None:
    conditions = frame.nodes_of(LoopCond)
    if not conditions or frame.loop is None:
        return None
    (condition,) = conditions
    inside = [node for inner in frame.walk() for node in inner.nodes]
    # A hand-wired loop may also leave through a Switch on another predicate.
    exits = [node.inputs[0].node for node in frame.nodes_of(Exit)]
    deciding = [condition, *(n.inputs[1].node if isinstance(n.op, Switch) else n for n in exits)]
    deciding += (x for node in inside if node.calls(syntax.RAISE) for x in deciders(node))
    roots = [*deciding, *may_raise_on(inside)]
    relevant, relevant_writes = dependencies(frame, roots)
    variables, predicate = frame.variables, condition.inputs[0].node
    cap = predicate.inputs[0].node if predicate.only_describes else predicate
    return Condition(
        node=condition,
        deciders=deciding,
        roots=roots,
        comparisons=_comparisons(frame, condition),
        wanted=cap.inputs[0] if frame.loop.capped else None,
        variables=variables,
        watched=[index for index, merge in enumerate(variables) if merge in relevant],
        written_invariants=[
            node
            for node in frame.enters
            if isinstance(node.op, Enter) and node.op.invariant and node.reads & relevant_writes
        ],
        effects=[node for node in inside if node.op.is_effect],
    )


def dependencies(frame: Frame, roots: Iterable[Node]) -> tuple[set[Node], set[int]]:
    """The nodes that the roots depend on in any iteration, and the resources that lead there."""
    writers = defaultdict(list)
    for node in (node for inner in frame.walk() for node in inner.nodes):
        for resource in node.writes:
            writers[resource].append(node)
    written, own_enters = set(writers), set(frame.enters)

    def influences(node: Node) -> Iterator[Node]:
        for resource in node.reads - {OUTSIDE}:
            yield from writers.pop(resource, ())
        if node not in own_enters:
            yield from (value.node for value in node.inputs if not _is_note(value.node))
            yield from gates(node)

    return reachable(roots, influences), written - writers.keys()


def gates(node: Node) -> list[Node]:
    """The predicates that decide whether a node runs. Other control inputs only decide when."""
    return [value.node.inputs[1].node for value in node.after if isinstance(value.node.op, Switch)]


def _is_note(node: Node) -> bool:
    return isinstance(node.op, Call) and syntax.is_note(node.op.kernel)


def _comparisons(frame: Frame, condition: Node) -> list[Node]:
    """The comparisons that this iteration's predicate is computed from."""
    if (last := condition.inputs[0].node).only_describes:
        going, *notes = (value.node for value in last.inputs)
        return [*notes, going] if going.calls(intrinsics.UNDER_CAP) else notes

    def operands(node: Node) -> Iterator[Node]:
        if node is condition or isinstance(node.op, Call):
            yield from (value.node for value in node.inputs)

    test = reachable([condition], operands)
    return [
        node
        for node in frame.nodes
        if node in test
        and isinstance(node.op, Call)
        and (
            (len(node.op.args) >= 2 and comparison_symbol(node.op.kernel))
            or (frame.loop and frame.loop.is_measured and measured(node))
        )
    ][:MAX_COMPARISONS]
