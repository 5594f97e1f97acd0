"""Gives each run its own copy of the inputs and constants that the graph may write into."""

from collections.abc import Callable

from dataflow.graph.nodes import Compound, Graph, Node, Value
from dataflow.ops.base import Call, Constant, Slot
from dataflow.ops.library import intrinsics, table


def copy_written(graph: Graph, needs_copy: Callable[[Node], bool]) -> None:
    """Change the graph in place. A constant in a body is copied each time that body runs."""
    constants = [node for node in graph.body if isinstance(node.op, Constant)]
    written = [node for node in graph.parameters + constants if needs_copy(node)]
    for node in graph.body:
        if isinstance(node.op, Compound):
            for inner in node.op.graphs:
                copy_written(inner, needs_copy)
    if not written:
        return
    originals = {node: Node(node.op, (), node.name, node.source) for node in written}
    # One call copies them all, so that views of one array stay views of one array.
    call = Call(intrinsics.PRIVATE_COPIES, tuple(map(Slot, range(len(written)))))
    copies = Node(call, tuple(map(Value, originals.values())), "copies", written[0].source)
    for index, node in enumerate(written):
        # The node itself becomes the copy, which spares rewiring its users.
        node.op = Call(table.OPERATORS["getitem"], (Slot(0), index))
        node.source = (
            node.source.assigned_to(node.name) if node in graph.parameters else node.source
        )
        node.inputs, node.reads = (Value(copies),), frozenset()
    graph.parameters = [originals.get(node, node) for node in graph.parameters]
    graph.body = [
        *(node for node in originals.values() if isinstance(node.op, Constant)),
        copies,
        *written,
        *(node for node in graph.body if node not in originals),
    ]


def _copies_in(graph: Graph) -> Node | None:
    return next((node for node in graph.body if node.calls(intrinsics.PRIVATE_COPIES)), None)


def copied_inputs(graph: Graph) -> set[Node]:
    """The parameters and the constants, outside any body, of which each run gets a copy."""
    copies = _copies_in(graph)
    return {value.node for value in copies.inputs} if copies else set()


def original_of(node: Node) -> Node | None:
    """For a run's own copy of a parameter or a constant, that node."""
    if isinstance(node.op, Call) and node.inputs:
        copies = node.inputs[0].node
        if copies.calls(intrinsics.PRIVATE_COPIES):
            return copies.inputs[int(node.op.args[1])].node
    return None


def remove_copies(graph: Graph) -> dict[Node, frozenset[int]]:
    """Undo `copy_written` outside any body. Returns what it had copied, with the resources there.

    Those are all that the copy's users read, which may be too many.
    """
    resources = dict.fromkeys(copied_inputs(graph), frozenset[int]())
    originals = {node: original for node in graph.body if (original := original_of(node))}
    for node in graph.body:
        for original in (originals[v.node] for v in node.inputs if v.node in originals):
            resources[original] |= node.reads | node.writes
    for node, original in originals.items():
        node.op, node.inputs = Call(intrinsics.IDENTITY, (Slot(0),)), (Value(original),)
    graph.body = [node for node in graph.body if not node.calls(intrinsics.PRIVATE_COPIES)]
    return resources
