"""Rewrites loops and branches into Enter, Merge, Switch, LoopCond, NextIteration and Exit."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from dataflow.graph.nodes import Cond, Graph, Node, Value, While
from dataflow.ops import control
from dataflow.ops.base import Call, Constant, Op, Slot
from dataflow.ops.library import intrinsics
from dataflow.ops.stopping import check_stop


@dataclass(eq=False)
class Lowered:
    """A graph of primitives, and its correspondence to the graph that it was lowered from."""

    graph: Graph
    """A graph with no nested bodies."""
    origin: dict[Node, Node]
    """For each of its nodes, the node that it copies, or the loop or branch that it is part of."""
    values: dict[Value, Value]
    """For each value of the given graph and of its bodies, the value that replaces it."""


def lower(graph: Graph) -> Lowered:
    """The same computation in primitives. The given graph is left as it is."""
    lowering = _Lowering(any(isinstance(node.op, control.Primitive) for node in graph.body))
    parameters = [Value(node) for node in graph.parameters]
    results = lowering.body(graph, parameters, _Region(""))
    flat = Graph(graph.parameters, lowering.nodes, results, graph.signature)
    return Lowered(flat, lowering.origin, lowering.values)


@dataclass(eq=False)
class _Region:
    """Nodes that fire together: the top level, a loop's test or step, or one side of a branch.

    Invariant: each node of a region has an input that is live exactly when the region runs.
    A node with no such input, or control input, gets the region's pivot as a control input.
    """

    prefix: str
    gated: set[Value] = field(default_factory=set)
    pivot: Value | None = None
    predicate: tuple[Value, int, Node] | None = None
    """What to make the pivot from, if one is needed: a predicate, a side, and their origin."""


class _Lowering:
    def __init__(self, hand_wired: bool) -> None:
        self._hand_wired = hand_wired
        self.nodes: list[Node] = []
        self.origin: dict[Node, Node] = {}
        self.values: dict[Value, Value] = {}

    def body(self, graph: Graph, arguments: Sequence[Value], region: _Region) -> list[Value]:
        lowered = self.values
        lowered.update(zip(map(Value, graph.parameters), arguments, strict=True))
        merges = []
        for node in graph.body:
            # Only a hand-wired Merge has an input that comes later: its back edge.
            inputs = [lowered[value] for value in node.inputs if value in lowered]
            after = [lowered[value] for value in node.after]
            if isinstance(node.op, While):
                outputs = self._loop(node, node.op, inputs, after, region)
            elif isinstance(node.op, Cond):
                outputs = self._branch(node, node.op, inputs, after, region)
            else:
                copy = self._add(node.op, inputs, node, node.name, region, after)
                copy.reads, copy.writes, outputs = node.reads, node.writes, copy.outputs
                copy.moved_from = node.moved_from
                if len(inputs) < len(node.inputs):
                    merges.append((copy, node))
            lowered.update(zip(node.outputs, outputs, strict=True))
        for copy, node in merges:
            copy.inputs = tuple(lowered[value] for value in node.inputs)
        return [lowered[value] for value in graph.results]

    def _add(
        self,
        op: Op,
        inputs: Sequence[Value],
        origin: Node,
        name: str,
        region: _Region | None = None,
        after: Iterable[Value] = (),
    ) -> Node:
        check_stop()
        node = Node(op, tuple(inputs), name, origin.source, tuple(after))
        if region and (region.pivot or region.predicate) and not isinstance(op, Constant):
            if region.gated.isdisjoint(node.dependencies):
                node.after += (self._pivot(region),)
            region.gated.update(node.outputs)
        self.nodes.append(node)
        self.origin[node] = origin
        return node

    def _pivot(self, region: _Region) -> Value:
        if region.pivot is None:
            assert region.predicate is not None
            predicate, side, origin = region.predicate
            name = f"{region.prefix}pivot_{str(bool(side)).lower()}"
            region.pivot = Value(self._add(control.Switch(), [predicate] * 2, origin, name), side)
        return region.pivot

    def _anchors(self, inputs: list[Value], region: _Region) -> list[Value]:
        """Among hand-wired frames, any input may be dead or inside a frame: wait for them all."""
        if not self._hand_wired or region.prefix:
            return []
        return [value for value in inputs if not isinstance(value.node.op, Constant)]

    def _loop(
        self, node: Node, op: While, inputs: list[Value], after: list[Value], outer: _Region
    ) -> list[Value]:
        count, prefix = len(op.variables), f"{outer.prefix}{op.loop.name}/"
        after = after + self._anchors(inputs, outer)

        def add(kind: Op, operands: Sequence[Value], i: int, region: _Region | None = None) -> Node:
            return self._add(kind, operands, node, f"{prefix}{kind.kind.lower()}_{i}", region)

        enters = []
        for i, (value, parameter) in enumerate(zip(inputs, op.step.parameters, strict=True)):
            enter = add(control.Enter(op.loop, invariant=i >= count), [value], i, outer)
            enter.after += tuple(after)
            enter.reads = parameter.reads
            enters.append(Value(enter))
        merges = [add(control.Merge(name), [enters[i]], i) for i, name in enumerate(op.variables)]
        variables, invariants = [Value(merge) for merge in merges], enters[count:]

        test = _Region(prefix, {*variables, *invariants}, pivot=variables[0])
        predicate, *waits = self.body(op.test, variables + invariants, test)
        going = self._add(control.LoopCond(), [predicate], node, f"{prefix}loopcond", test, waits)
        going.reads = going.reads.union(*(wait.node.reads for wait in waits))
        switches = [add(control.Switch(), [v, Value(going)], i) for i, v in enumerate(variables)]

        staying = [Value(switch, 1) for switch in switches]
        step = _Region(prefix, set(staying), predicate=(Value(going), 1, node))
        for i, value in enumerate(self.body(op.step, staying + invariants, step)):
            merges[i].inputs += (Value(add(control.NextIteration(), [value], i, step)),)

        exits = [Value(add(control.Exit(), [Value(s, 0)], i)) for i, s in enumerate(switches)]
        outer.gated.update(exits)
        return exits

    def _branch(
        self, node: Node, op: Cond, inputs: list[Value], after: list[Value], outer: _Region
    ) -> list[Value]:
        prefix = f"{outer.prefix}{node.name}/"
        after = after + self._anchors(inputs, outer)
        truth = Call(intrinsics.TRUTH, (Slot(0),))
        decision = self._add(truth, inputs[:1], node, f"{prefix}predicate", outer, after)
        decision.reads = op.tested
        switches = [
            self._add(control.Switch(), [value, Value(decision)], node, f"{prefix}switch_{i}")
            for i, value in enumerate(inputs[1:])
        ]
        sides = []
        for side, graph in enumerate(op.graphs):
            arguments = [Value(switch, side) for switch in switches]
            region = _Region(prefix, set(arguments), predicate=(Value(decision), side, node))
            results = self.body(graph, arguments, region)
            sides.append([self._gate(value, node, region) for value in results])
        merges = [
            Value(self._add(control.Merge(), pair, node, f"{prefix}merge_{i}"))
            for i, pair in enumerate(zip(*sides, strict=True))
        ]
        outer.gated.update(merges)
        return merges

    def _gate(self, value: Value, origin: Node, region: _Region) -> Value:
        if value in region.gated:
            return value
        identity = Call(intrinsics.IDENTITY, (Slot(0),))
        return Value(self._add(identity, [value], origin, f"{region.prefix}result", region))
