"""Finds the calls of a converted loop that would compute what has been computed before.

Any of them may raise, so none is moved. A back end runs each where the direct call does, the first
time, and keeps the result. Errors then come as they would have, and in the same order.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from dataflow.graph.nodes import Cond, Graph, Node, Value, While
from dataflow.graph.traversal import literal_key
from dataflow.ops.base import Call, Constant, Slot, slots
from dataflow.ops.definitions import Category, Cost, ResultKind

_PLAIN_RESULTS = {
    ResultKind.FRESH,
    ResultKind.IMMUTABLE,
    ResultKind.VIEW_OF_FIRST,
    ResultKind.VIEW_OF_ANY,
}
_NEVER_THE_SAME = "empty", "empty_like", "tolist"
"""The last makes new lists inside its result, which a reader may pass on."""


@dataclass(frozen=True)
class Redundancy:
    """What one loop need not compute again, apart from the loops inside it."""

    invariant: set[Node] = field(default_factory=set)
    """The calls that give the same in every iteration."""
    kept: set[Node] = field(default_factory=set)
    """Those of them whose results are worth keeping, and safe to keep."""
    repeats: dict[Node, Node] = field(default_factory=dict)
    """For a call, an equal one that has run before it in the same iteration."""
    parts: set[Node] = field(default_factory=set)
    """The calls that only those which are kept need."""
    operands: set[Node] = field(default_factory=set)
    """The calls whose results an elementwise operator takes."""


def find_redundancy(loop: Node) -> Redundancy:
    assert isinstance(loop.op, While)
    return _Finder(loop, loop.op).found if loop.op.loop.is_plain else Redundancy()


def _is_pure(node: Node) -> bool:
    op = node.op
    if not (isinstance(op, Call) and op.in_order) or op.is_effect or op.written or node.writes:
        return False
    kernel = op.kernel
    is_plain = kernel.result in _PLAIN_RESULTS and kernel.operation not in _NEVER_THE_SAME
    return is_plain and not (kernel.custom or kernel.inert or kernel.check)


def _is_costly(node: Node) -> bool:
    op = node.op
    assert isinstance(op, Call)
    is_trivial = op.kernel.cost is Cost.NOTHING or op.kernel.category is Category.INDEXING
    return not (op.light or is_trivial)


def _may_pass_on(op: Call, index: int) -> bool:
    """Whether an input itself may end up in a result that counts as new, as in `[x] * 2`."""
    kernel, arguments = op.kernel, [*op.args, *op.kwargs.values()]
    if kernel.inert:
        return kernel.result is ResultKind.HOLDER
    if kernel.name in ("builtins.sum", "math.prod"):
        return index in slots(arguments[1:])
    if kernel.operation in ("getitem", "setitem"):
        del arguments[1]
    return index in slots([x for x in arguments if type(x) is not Slot])


def _is_operator(node: Node) -> bool:
    op = node.op
    is_elementwise = isinstance(op, Call) and op.kernel.category is Category.ELEMENTWISE
    return is_elementwise and node.op.kind.startswith(("operator.", "builtins."))


class _Finder:
    def __init__(self, loop: Node, op: While) -> None:
        self.found = Redundancy()
        self._written = loop.writes.union(*(x.writes for g in op.graphs for x in g.nodes))
        self._same: dict[Value, Hashable] = {}
        """A key that values share if they are sure to be equal."""
        self._fixed: set[Hashable] = set()
        self._users: dict[Value, list[tuple[Node, int]]] = defaultdict(list)
        self._held: set[Value] = set()
        self._costly: set[Node] = set()
        count = len(op.variables)
        for index, pair in enumerate(zip(op.test.parameters, op.step.parameters, strict=True)):
            self._same.update(dict.fromkeys(map(Value, pair), index))
            if index >= count or op.step.results[index].node is pair[1]:
                self._fixed.add(index)
        available: dict[Hashable, Node] = {}
        for graph in op.graphs:
            self._visit(graph, available)
        self._choose()

    def _key(self, value: Value) -> Hashable:
        return self._same.get(value, value)

    def _visit(self, graph: Graph, available: dict[Hashable, Node]) -> None:
        self._held.update(graph.results)
        for node in graph.body:
            op, value = node.op, Value(node)
            for index, operand in enumerate(node.inputs):
                self._users[operand].append((node, index))
            if isinstance(op, Constant):
                self._same[value] = "constant", literal_key(op.value)
                self._fixed.add(self._same[value])
            elif isinstance(op, Cond):
                for inner in op.graphs:
                    keys = map(self._key, node.inputs[1:])
                    self._same.update(zip(map(Value, inner.parameters), keys, strict=True))
                    self._visit(inner, dict(available))
            elif isinstance(op, Call) and _is_pure(node):
                self._visit_call(node, op, available)
            changed = self._written if isinstance(op, Cond | While) and node.writes else node.writes
            for key in [key for key, other in available.items() if other.reads & changed]:
                del available[key]

    def _visit_call(self, node: Node, op: Call, available: dict[Hashable, Node]) -> None:
        operands = tuple(map(self._key, node.inputs))
        literals = literal_key((op.args, dict(op.kwargs), op.errstate))
        call = op.kernel.name, op.kernel.function, operands, literals
        first = available.setdefault(call, node)
        self._same[Value(node)] = key = Value(first)
        if _is_costly(node) or any(value.node in self._costly for value in node.inputs):
            self._costly.add(node)
        if self._fixed.issuperset(operands) and not node.reads & self._written:
            self._fixed.add(key)
            self.found.invariant.add(node)
        elif first is not node and _is_costly(node):
            self.found.repeats[node] = first

    def _choose(self) -> None:
        """Of an expression, only the whole is kept."""
        found = self.found
        shareable = {x for x in found.invariant & self._costly if self._is_only_read(x)}
        found.kept.update(x for x in shareable if not self._is_part(x, shareable))
        pairs = {a: b for a, b in found.repeats.items() if all(map(self._is_only_read, (a, b)))}
        found.repeats.clear()
        found.repeats.update({a: b for a, b in pairs.items() if not self._is_part(a, pairs)})
        pending = [*found.kept]
        for node in pending:
            for value in node.inputs:
                users = self._users[value]
                is_needed = value in self._held or any(x not in pending for x, _ in users)
                if _is_pure(value.node) and not is_needed and value.node not in pending:
                    found.parts.add(value.node)
                    pending.append(value.node)
        found.operands.update(
            value.node
            for value, users in self._users.items()
            if any(_is_operator(x) for x, _ in users)
        )

    def _is_part(self, node: Node, wholes: Iterable[Node]) -> bool:
        users = self._users[Value(node)]
        return len(users) == 1 and users[0][0] in wholes and not node.source.variable

    def _is_only_read(self, node: Node) -> bool:
        """Whether nothing can write into its result, keep it, or tell it from an equal one."""
        value = Value(node)
        if value in self._held:
            return False
        for user, index in self._users[value]:
            op = user.op
            if not isinstance(op, Call) or op.is_effect or op.kernel.custom:
                return False
            if op.written and not (user.operation == "setitem" and index in slots(op.args[1])):
                return False
            if user.operation in ("python.is", "python.is_not") or _may_pass_on(op, index):
                return False
            if index in op.viewed and not self._is_only_read(user):
                return False
        return True
