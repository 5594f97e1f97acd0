"""Rules that compute a value once: common subexpressions, and loop invariants."""

from dataflow.analysis.waits import CONNECTIVES
from dataflow.graph.nodes import Compound, Cond, Graph, Node, Value, While
from dataflow.graph.traversal import literal_key, reachable
from dataflow.ops.base import Call, Constant, Parameter
from dataflow.ops.definitions import Category
from dataflow.passes.editor import Editor, Replacement, only
from dataflow.passes.numbering import HOISTED
from dataflow.values.arrays import is_number


def merge_common_subexpressions(node: Node, editor: Editor) -> Replacement:
    """Two equal pure calls become one, unless the caller could get the same array for both."""
    op = node.op
    if isinstance(op, Constant) and is_number(op.value):
        first = editor.seen.setdefault(literal_key(op.value), node)
        return None if first is node else Value(first)
    if not isinstance(op, Call) or op.is_required or node.operation in ("empty", "empty_like"):
        return None
    options = literal_key((dict(op.kwargs), op.errstate)) if op.kwargs or op.errstate else None
    first = editor.seen.setdefault(
        (op.kernel, node.inputs, options, *map(literal_key, op.args)), node
    )
    if first is node or not (editor.is_free(node) and editor.is_free(first)):
        return None
    if editor.escapes(node) and editor.escapes(first):
        return None
    editor.merge(node, into=first)
    return Value(first)


@only("While")
def hoist_invariants(node: Node, editor: Editor) -> Replacement:
    """What is the same in every iteration is computed before the loop.

    The test runs at least once, so its invariants simply move. The step may never run, so its
    invariants move into a branch on a copy of the first test. Nothing leaves a branch.
    """
    op = node.op
    if not isinstance(op, While):
        return None
    if moving := _invariants(op, op.test, editor):
        outside = _copy_out(node, op, op.test, moving, editor)
        editor.added += outside.body
        _feed_back(node, op, op.test, moving, outside.results)
        return node.outputs
    moving = _invariants(op, op.step, editor)
    if not any(_is_worth_a_test(inner, editor) for inner in moving) or not _can_repeat(op.test):
        return None
    first_test = dict(zip(map(Value, op.test.parameters), node.inputs, strict=True))
    editor.added += _serving(node, editor.copy_nodes(op.test.body, first_test))

    taken = _copy_out(node, op, op.step, moving, editor)
    local = set(taken.body)
    captured = list({v: None for inner in taken.body for v in inner.inputs if v.node not in local})
    parameters = {value: Value(_parameter(value)) for value in captured}
    for inner in taken.body:
        inner.inputs = tuple(parameters.get(value, value) for value in inner.inputs)
    taken.parameters = [value.node for value in parameters.values()]
    nothing = editor.constant(None)
    skipped = Graph(
        [*map(_parameter, captured)], [editor.added.pop()], [nothing] * len(taken.results)
    )
    inputs = [first_test[op.predicate], *captured]
    guard = editor.add(Cond((skipped, taken)), inputs, f"{op.loop.name}_runs")
    guard.after, guard.reads = (), frozenset()
    _serving(node, [guard])
    _feed_back(node, op, op.step, moving, guard.outputs)
    return node.outputs


def _invariants(op: While, graph: Graph, editor: Editor) -> list[Node]:
    """The nodes that can leave a body, in order."""
    fixed = set(graph.parameters[len(op.variables) :])
    moving = []
    for node in graph.body:
        if node.op.is_effect or any(
            getattr(x.op, "in_order", 0) for x in Graph([], [node], []).nodes
        ):
            break  # What comes later may raise, and must not do so before this has happened.
        if isinstance(node.op, Constant):
            fixed.add(node)
        elif (
            isinstance(node.op, Call)
            and all(value.node in fixed for value in node.inputs)
            and editor.is_free(node)
            and not editor.escapes(node)
        ):
            fixed.add(node)
            moving.append(node)
    waiting = _waits(op, graph, set(moving))
    staying = set[Node]()
    for node in moving:
        if node in waiting or any(value.node in staying for value in node.inputs):
            staying.add(node)
    return [node for node in moving if node not in staying]


def _waits(op: While, graph: Graph, invariant: set[Node]) -> set[Node]:
    """A clause of the test that the loop cannot change may be waiting for another thread.

    It must then be computed anew each time, as must such a value that the step hands to the test.
    """

    def operands(node: Node) -> list[Node]:
        return [value.node for value in node.inputs]

    tested = {value.node for node in op.test.body for value in node.inputs} | {op.predicate.node}
    carried = zip(op.step.results, op.test.parameters, strict=False)
    ends = [value.node for value, taken in carried if taken in tested] * (graph is op.step)
    clauses = reachable(
        ends or [op.predicate.node], lambda x: operands(x) if x.operation in CONNECTIVES else ()
    )
    return reachable(clauses & invariant, operands)


def _is_worth_a_test(node: Node, editor: Editor) -> bool:
    """Arithmetic on what may be mere scalars does not repay running the test once more."""
    assert isinstance(node.op, Call)
    kernel = node.op.kernel
    is_cheap = kernel.operator and kernel.category in (Category.ELEMENTWISE, Category.INDEXING)
    if kernel.module in ("attribute", "dataflow"):
        return False
    return not is_cheap or any(map(editor.kinds.array, node.inputs))


def _can_repeat(test: Graph) -> bool:
    return len(test.results) == 1 and not any(
        isinstance(node.op, Compound) or node.op.is_effect or node.reads for node in test.body
    )


def _copy_out(node: Node, op: While, graph: Graph, moving: list[Node], editor: Editor) -> Graph:
    """The moving nodes, copied onto the loop's inputs. The results are those that it still uses."""
    copies = dict(zip(map(Value, graph.parameters), node.inputs, strict=True))
    constants = {v.node: None for n in moving for v in n.inputs if isinstance(v.node.op, Constant)}
    body = _serving(node, editor.copy_nodes([*constants, *moving], copies))
    for copy in body:
        copy.moved_from = (op.loop.name, *copy.moved_from)
    return Graph([], body, [copies[Value(inner)] for inner in _still_used(graph, moving)])


def _serving(loop: Node, nodes: list[Node]) -> list[Node]:
    """Mark nodes as made for this loop, so that a resumed run computes them while that runs."""
    for node in nodes:
        node.keys = tuple(HOISTED + key for key in loop.keys)
    return nodes


def _still_used(graph: Graph, moving: list[Node]) -> list[Node]:
    leaving = set(moving)
    used = {v.node for inner in graph.body if inner not in leaving for v in inner.inputs}
    used.update(value.node for value in graph.results)
    return [inner for inner in moving if inner in used]


def _feed_back(
    node: Node, op: While, graph: Graph, moving: list[Node], values: list[Value]
) -> None:
    """Turn the moved nodes that are still used into invariants."""
    other = op.step if graph is op.test else op.test
    for inner, value in zip(_still_used(graph, moving), values, strict=True):
        inner.op, inner.inputs = Parameter(), ()
        graph.parameters.append(inner)
        other.parameters.append(_parameter(value))
    leaving = set(moving)
    graph.body = [inner for inner in graph.body if inner not in leaving]
    node.inputs += tuple(values)


def _parameter(like: Value) -> Node:
    return Node(Parameter(), (), like.node.name, like.node.source)
