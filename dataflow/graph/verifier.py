"""Checks the invariants that every pass relies on, and must keep."""

from dataflow.errors import GraphError
from dataflow.graph.nodes import Compound, Cond, Graph, Node, Value, While
from dataflow.ops.base import Call, Parameter, slots
from dataflow.ops.control import Merge, NextIteration

is_enabled = False
"""Whether `after_pass` checks. The tests turn it on; a user's run does not pay for it."""


def after_pass(name: str, graph: Graph) -> None:
    """Verify what a pass has left, if that is turned on, and blame the pass for any fault."""
    if is_enabled:
        try:
            verify(graph)
        except GraphError as error:
            raise AssertionError(f"After {name}: {error}") from None


def verify(graph: Graph) -> None:
    """Raise `GraphError` at the first node that breaks an invariant.

    Each node stands in one body, once, after the nodes that it depends on. Only a Merge looks
    ahead, to a NextIteration. A body takes values from outside only through its parameters.
    """
    _verify_body(graph, set())


def _verify_body(graph: Graph, seen: set[Node]) -> None:
    own, defined = set(graph.body), set[Node]()
    for position, node in enumerate([*graph.parameters, *graph.body]):
        _require(node not in seen, node, "stands in the graph twice")
        is_listed = position < len(graph.parameters)
        _require(isinstance(node.op, Parameter) == is_listed, node, "is in the wrong list")
        for value in node.dependencies:
            is_back_edge = isinstance(node.op, Merge) and isinstance(value.node.op, NextIteration)
            _verify_use(node, value, own if is_back_edge else defined)
        if isinstance(node.op, Call):
            used = set(slots((node.op.args, dict(node.op.kwargs))))
            _require(used == set(range(len(node.inputs))), node, "lacks an input or a slot")
        seen.add(node)
        defined.add(node)
        if isinstance(node.op, Compound):
            _verify_interface(node, node.op)
            for body in node.op.graphs:
                _verify_body(body, seen)
    for value in graph.results:
        _verify_use("a result", value, defined)


def _verify_use(user: Node | str, value: Value, defined: set[Node]) -> None:
    name = value.node.name
    _require(value.node in defined, user, f"uses {name}, which is not before it in its body")
    _require(0 <= value.port < value.node.op.outputs, user, f"uses an output that {name} lacks")


def _verify_interface(node: Node, op: Compound) -> None:
    given = len(node.inputs) - isinstance(op, Cond)
    fits = all(len(body.parameters) == given for body in op.graphs)
    _require(fits, node, "has a body whose parameters are not its inputs")
    if isinstance(op, While):
        _require(bool(op.test.results), node, "has a test that gives no predicate")
        fits = len(op.step.results) == len(op.variables) <= given
        _require(fits, node, "has a step that does not give one value for each variable")
    else:
        _require(len(op.graphs[0].results) == op.outputs, node, "has sides that do not match")


def _require(holds: bool, subject: Node | str, problem: str) -> None:
    if not holds:
        raise GraphError(f"The graph is malformed: {subject} {problem}.")
