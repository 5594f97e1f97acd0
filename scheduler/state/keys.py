"""The correspondence between one plan's primitives and the keys of a `RunState`."""

import functools
from collections.abc import Iterator

from dataflow.analysis.frame_structure import is_loop_merge
from dataflow.analysis.regions import Regions
from dataflow.graph.nodes import Compound, Cond, Node, Value, While
from dataflow.ops.base import Call
from dataflow.ops.control import Enter, Exit, LoopCond, Switch
from dataflow.ops.library import intrinsics
from dataflow.passes.numbering import output_keys
from dataflow.scheduler.plan import Plan
from dataflow.scheduler.state.run_state import Iterations
from dataflow.scheduler.steps import FramePlan


def definition(value: Value) -> Node:
    """The lowered node that made a value, before it entered any loop or branch."""
    node = value.node
    while isinstance(node.op, Enter | Switch):
        node = node.inputs[0].node
    return node


class Keys:
    """What a JIT calls deoptimization tables: where each key of the graph is in the plan."""

    def __init__(self, plan: Plan) -> None:
        self._lowered = lowered = plan.lowered
        self._keys: dict[Node, tuple[str, ...]] = {}
        for node, origin in lowered.origin.items():
            # A loop's or a branch's own key goes to the node that decides it.
            decides = isinstance(node.op, LoopCond) or node.calls(intrinsics.TRUTH)
            if decides or not isinstance(origin.op, Compound):
                self._keys[node] = origin.keys
        for node in plan.graph.nodes:
            for port, key in output_keys(node) if isinstance(node.op, While | Cond) else ():
                values = [Value(node, port)]
                if isinstance(node.op, While):
                    values.append(Value(node.op.test.parameters[port]))
                self._keys.update((lowered.values[value].node, (key,)) for value in values)
        self.loops = {x: lowered.origin[x.enters[0].node] for x in plan.frames.values() if x.enters}
        """The node that each frame was lowered from. For a hand-wired one, its first Enter."""
        self.homes = {
            node: frame.frame.parent if isinstance(node.op, Exit) else frame.frame
            for frame in plan.frames.values()
            for node in frame.frame.nodes
        }
        """The frame in whose iterations each node's result lives."""

    def of(self, node: Node) -> tuple[str, ...]:
        """A lowered node's keys. It has several if the optimizer has merged equal calls."""
        return self._keys.get(node, ())

    def of_loop(self, frame: FramePlan) -> str:
        return "".join(self.loops[frame].keys)

    def reached(self, loops: dict[str, Iterations]) -> dict[str, int]:
        """How far each of these running loops is, by its name."""
        names = {self.of_loop(frame): frame.name for frame in self.loops}
        return {names[key]: min(iterations) for key, iterations in loops.items()}

    def source_of(self, key: str) -> Node:
        """A lowered node that has this key, for messages. A loop's variable has a name."""
        found = [node for node, keys in self._keys.items() if key in keys]
        return next(filter(is_loop_merge, found), found[0])

    def decisions_around(self, node: Node) -> Iterator[tuple[str, bool]]:
        """The way that the branches of its own frame must have gone, for a node to be live."""
        region = self._regions.of_value.get(Value(node))
        if region and isinstance(node.op, Enter):
            region = region.parent
        while region and region.decision:
            predicate, side = region.decision
            yield from ((key, bool(side)) for key in self.of(definition(predicate))[:1])
            region = region.parent

    def is_required(self, node: Node) -> bool:
        """Whether a task counts for more than its result: it is an effect, or decides something."""
        return not isinstance(node.op, Call) or node.op.is_required or node.calls(intrinsics.TRUTH)

    @functools.cached_property
    def _regions(self) -> Regions:
        return Regions(self._lowered.graph)
