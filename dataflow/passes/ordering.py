"""Turns program order into control inputs, wherever data alone does not fix the order.

Order is kept per resource: a class of aliases that something writes, a random generator, or the
outside world of ordered ops. Within a body, a write waits for the resource's earlier reads and
writes, and a read for the earlier write. A loop carries one token for each resource that its
iterations share.
"""

from collections import defaultdict
from collections.abc import Container, Iterable
from typing import Protocol

from dataflow.errors import TraceError
from dataflow.graph.nodes import Compound, Cond, Graph, Node, Value, While
from dataflow.ops.base import Call, Constant, Parameter, Token
from dataflow.ops.control import Primitive
from dataflow.ops.source import Source

Resource = int | Node
"""A node is the resource that keeps its own firings in iteration order."""

_ALL_MEMORY = -2


class Memory(Protocol):
    """Names the resources of a graph's values and calls."""

    shared: set[int]
    """Those that a body can get at without being given them."""

    def labels(self, value: Value) -> Iterable[int]: ...

    def reads(self, node: Node) -> Iterable[int]: ...

    def writes(self, node: Node) -> Iterable[int]: ...


def order_effects(graph: Graph, memory: Memory) -> set[int]:
    """Add control inputs and tokens to a graph, in place. Returns the written resources."""
    written: set[int] = set()
    for node in graph.nodes:
        if isinstance(node.op, Call) and node.op.is_required:
            node.writes = frozenset(memory.writes(node))
            written |= node.writes
    if written and any(isinstance(node.op, Primitive) for node in graph.body):
        culprit = next(node for node in graph.nodes if node.writes)
        raise TraceError(
            f"{culprit.source}: {culprit.name} writes in place or is ordered, but hand-wired "
            "frames are ordered by data alone. Write x = x + y for x += y, or use df.while_loop."
        )
    ordering = _Ordering(memory, written)
    ordering.describe(graph)
    if written:
        _Timeline({}).schedule(graph.body)
    return written


def add_barriers(graph: Graph, barriers: Container[Node]) -> None:
    """Have these calls of an ordered graph wait for all before them, and all after for them."""
    nodes = graph.nodes
    before = [(node.reads, node.writes, node.after) for node in nodes]
    tested = {node.op: node.op.tested for node in nodes if isinstance(node.op, Cond)}
    for node in nodes:
        node.writes = frozenset([_ALL_MEMORY] if node in barriers else [])
        if isinstance(node.op, While):
            node.op.variables = list(node.op.variables)  # A copy of a graph shares the list.
    _Ordering(_OneResource(), {_ALL_MEMORY}).describe(graph)
    _Timeline({}).schedule(graph.body)
    for node, (reads, writes, after) in zip(nodes, before, strict=True):
        # A proof reads each value that is written, by the resources that it had before.
        node.reads = reads if isinstance(node.op, Parameter) else node.reads | reads
        node.writes |= writes
        node.after = tuple(dict.fromkeys(after + node.after))
    for op, resources in tested.items():
        op.tested |= resources


class _OneResource:
    """Memory in which any value may overlap any other."""

    def __init__(self) -> None:
        self.shared = {_ALL_MEMORY}

    def labels(self, value: Value) -> Iterable[int]:
        return self.shared

    def reads(self, node: Node) -> Iterable[int]:
        return self.shared if isinstance(node.op, Call) else ()

    writes = reads


def _completion(node: Node) -> list[Value]:
    """The values whose arrival shows that all of a node's reads and effects are over."""
    return node.outputs[-1:] if isinstance(node.op, Cond) else node.outputs


def _is_ordered(node: Node) -> bool:
    return bool(node.reads or node.writes or node.op.is_effect)


class _Timeline:
    """The accesses to each resource so far, as a body is read in program order."""

    def __init__(self, tokens: dict[Resource, Node]) -> None:
        self._write: dict[Resource, list[Value]] = defaultdict(list)
        self._reads: dict[Resource, list[Value]] = defaultdict(list)
        for resource, parameter in tokens.items():
            self._write[resource] = [Value(parameter)]

    def pending(self, resource: Resource) -> list[Value]:
        return self._write[resource] + self._reads[resource]

    def schedule(self, nodes: list[Node]) -> list[Value]:
        """Give the nodes their control inputs. Returns the completion of all that are ordered."""
        done: list[Value] = []
        for node in filter(_is_ordered, nodes):
            completion, after = _completion(node), []
            for resource in node.reads - node.writes:
                after += self._write[resource]
                self._reads[resource] += completion
            own: list[Resource] = [node] if node in self._write else []
            for changed in own + list(node.writes):
                after += self.pending(changed)
                self._write[changed], self._reads[changed] = completion, []
            # A call waits for all its inputs. A loop or a branch may start on only some of them.
            implied = () if isinstance(node.op, Compound) else node.inputs
            node.after = tuple(value for value in dict.fromkeys(after) if value not in implied)
            done += completion
        return done


class _Ordering:
    def __init__(self, memory: Memory, written: set[int]) -> None:
        self._memory = memory
        self._written = written

    def _resources(self, values: Iterable[Value]) -> frozenset[int]:
        if not self._written:
            return frozenset()
        return frozenset(r for value in values for r in self._memory.labels(value)) & self._written

    def describe(self, graph: Graph) -> None:
        """Fill in what each node reads and writes, and order the bodies nested in the graph."""
        for parameter in graph.parameters:
            parameter.reads = self._resources([Value(parameter)])
        starts: list[Node] = []
        for node in graph.body:
            op = node.op
            if not isinstance(op, Compound):
                reads = self._memory.reads(node) if self._written else ()
                node.reads = frozenset(reads) & self._written
                continue
            for inner in op.graphs:
                self.describe(inner)
            inside = [child for inner in op.graphs for child in inner.body]
            shared = self._memory.shared.intersection(r for child in inside for r in child.reads)
            node.reads = self._resources(node.inputs) | shared
            visible = node.reads | self._resources(node.outputs) | self._memory.shared
            node.writes = visible.intersection(r for child in inside for r in child.writes)
            if isinstance(op, Cond):
                op.tested = self._resources(node.inputs[:1])
            if isinstance(op, While):
                starts += self._order_loop(node, op)
            elif _is_ordered(node) or any(map(_is_ordered, inside)):
                for inner in op.graphs:
                    done = _Timeline({}).schedule(inner.body)
                    inner.results.append(_token(inner, done, node.source))
        graph.body[:0] = starts

    def _order_loop(self, node: Node, op: While) -> list[Node]:
        """Order a loop's bodies and add its tokens. Returns the tokens' first values."""
        count = len(op.variables)
        # What an iteration makes for itself, or only adds to a scan's results, is not shared.
        numbered = enumerate(op.step.parameters)
        carried = (p for i, p in numbered if i >= count or op.variables[i] or op.loop.is_plain)
        shared = self._memory.shared.union(*(parameter.reads for parameter in carried))
        chains: list[Resource] = [*sorted(node.writes & shared)]
        if op.loop.kind != "map":
            chains += [child for child in op.step.body if _needs_own_chain(child, shared)]
        test_tokens, step_tokens = ({r: _parameter(node) for r in chains} for _ in op.graphs)

        test = _Timeline(test_tokens)
        done = test.schedule(op.test.body)
        predicate = self._resources(op.test.results)
        done += [value for resource in predicate for value in test.pending(resource)]
        if done:
            op.test.results.append(_token(op.test, done, node.source))
            op.test.results[-1].node.reads = predicate

        step = _Timeline(step_tokens)
        done = step.schedule(op.step.body)
        ends = [step.pending(resource) for resource in chains]
        parameters = [list(test_tokens.values()), list(step_tokens.values())]
        chained = set(chains)
        if any(_is_unchained(child, chained) for child in op.step.body):
            # Nothing waits for this token inside the loop. It only delays the loop's completion.
            for added in parameters:
                added.append(_parameter(node))
            ends.append([Value(parameters[1][-1]), *done])

        for inner, added in zip(op.graphs, parameters, strict=True):
            inner.parameters[count:count] = added
        op.step.results += [_token(op.step, end, node.source) for end in ends]
        op.variables += [None] * len(ends)
        starts = [Node(Constant(None), (), "order", node.source) for _ in ends]
        node.inputs = (*node.inputs[:count], *map(Value, starts), *node.inputs[count:])
        return starts


def _needs_own_chain(node: Node, shared: set[int]) -> bool:
    return node.op.is_effect and not node.writes & shared


def _is_unchained(node: Node, chains: set[Resource]) -> bool:
    return _is_ordered(node) and node not in chains and not (node.reads | node.writes) & chains


def _parameter(loop: Node) -> Node:
    return Node(Parameter(), (), "order", loop.source)


def _token(graph: Graph, after: list[Value], source: Source) -> Value:
    graph.body.append(Node(Token(), (), "order", source, tuple(dict.fromkeys(after))))
    return Value(graph.body[-1])
