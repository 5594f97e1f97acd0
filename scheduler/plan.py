"""Prepares a graph for running: lowers it, fuses what can be fused, and wires up the steps."""

import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

from dataflow.analysis.frame_structure import Frame, Structure, is_loop_merge
from dataflow.analysis.loop_exits import Condition, find_condition
from dataflow.graph.nodes import Graph, Node, Value, While
from dataflow.graph.signature import plain_kind
from dataflow.graph.traversal import reachable
from dataflow.graph.verifier import after_pass
from dataflow.ops.base import Call, Constant, Op
from dataflow.ops.control import Exit, LoopCond, NextIteration
from dataflow.ops.stopping import check_stop
from dataflow.passes import optimizer
from dataflow.passes.lowering import Lowered, lower
from dataflow.scheduler.codegen.chains import find_chains, outside_inputs
from dataflow.scheduler.codegen.firings import count_firings
from dataflow.scheduler.overlap import has_independent_calls, has_independent_loops
from dataflow.scheduler.steps import CONTROL, MISSING, FramePlan, Fusion, Step

MAX_FUSED_NODES = 4000
"""A larger loop would hold the GIL for too long while it compiles. It runs as chains."""


class Probe(Op):
    """Gathers what a sample of an iteration reports, and passes on the loop's predicate."""


class Result(Op):
    """Gathers the graph's results."""


_plans: "weakref.WeakKeyDictionary[Graph, dict[tuple[bool, bool], Plan]]" = (
    weakref.WeakKeyDictionary()
)


def prepare(graph: Graph, values: Sequence[Any], *, fuse: bool, optimize: bool) -> "Plan":
    """The plan for a run with these values of the parameters. A graph keeps its plans."""
    plan = _plan_for(graph, fuse, optimize)
    if any(plain_kind(values[index]) != kind for index, kind in plan.assumed.items()):
        plan = _plan_for(graph.general or graph, fuse, optimize=False)
    return plan


def _plan_for(graph: Graph, fuse: bool, optimize: bool) -> "Plan":
    plans = _plans.setdefault(graph, {})
    if (fuse, optimize) not in plans:
        is_due = optimize and graph.report is None
        plans[fuse, optimize] = Plan(optimizer.optimize(graph) if is_due else graph, fuse=fuse)
    return plans[fuse, optimize]


class Plan:
    """Everything about running a graph that does not depend on the run."""

    def __init__(self, graph: Graph, *, fuse: bool) -> None:
        after_pass("building or loading", graph)
        lowered = lower(graph)
        after_pass("lowering", lowered.graph)
        structure = Structure(lowered.graph)
        structure.check()
        frames = {frame: FramePlan(frame, find_condition(frame)) for frame in structure.root.walk()}
        probes = {
            plan.condition.node: _probe(plan.condition)
            for plan in frames.values()
            if plan.condition
        }
        assert graph.signature is not None
        self.signature, self.assumed = graph.signature, graph.assumed
        result = Node(Result(), tuple(lowered.graph.results), "the result", self.signature.source)
        nodes = [*structure.order, *probes.values(), result]
        chains = find_chains(nodes) if fuse else []
        steps = _make_steps(nodes, chains)
        self.has_speculative_loop = any(x.loop and x.loop.is_speculative for x in frames)
        if self.has_speculative_loop:
            # Code that could have been one op keeps what it would have had then: a single thread.
            for step in steps.values():
                step.is_thread_bound = any(map(_runs_unknown_code, step.chain or [step.node]))
        for frame, plan in reversed(frames.items()):
            _describe_frame(plan, steps, [frames[child] for child in frame.children.values()])
            if plan.condition and _is_proven_from_writes(plan.condition, frame):
                _hold_for_probe(steps[plan.condition.node], steps[probes[plan.condition.node]])
            if fuse and not plan.is_async:
                plan.fusion = _fusion(frame, frames, lowered)

        # A copy, or the cache of plans would keep its own key alive.
        self.graph = Graph(graph.parameters, graph.body, graph.results, graph.signature)
        self.root = frames[structure.root]
        self.size = len(nodes)
        self.positions = {node: position for position, node in enumerate(nodes)}
        self.steps = {step.position: step for step in steps.values()}
        self.frames = {frame.name: plan for frame, plan in frames.items()}
        self.parameters = [steps[node] for node in graph.parameters]
        self.initial = [s for s in steps.values() if not s.arity and s.role != "Parameter"]

    @functools.cached_property
    def is_sequential(self) -> bool:
        """Whether it never has two loops computing at once."""
        return not any(map(_may_overlap, self.frames.values()))


def _may_overlap(plan: FramePlan) -> bool:
    loop, children = plan.frame.loop, list(plan.frame.children.values())
    if plan.fusion or (loop and loop.kind == "map"):
        return plan.fusion is None or plan.fusion.can_overlap
    return any(
        reachable(second.enters, lambda node: (v.node for v in node.dependencies)).isdisjoint(
            first.enters
        )
        for first, second in itertools.pairwise(children)
    )


def probed_values(condition: Condition) -> list[Value]:
    """What a sample needs besides the variables and the written invariants."""
    operands = [value for node in condition.comparisons for value in node.inputs]
    return [*operands, condition.wanted] if condition.wanted else operands


def _probe(condition: Condition) -> Node:
    state = map(Value, condition.variables + condition.written_invariants)
    inputs = (*state, *probed_values(condition), Value(condition.node))
    return Node(Probe(), inputs, f"{condition.node.name}_probe", condition.node.source)


def _is_proven_from_writes(condition: Condition, frame: Frame) -> bool:
    is_bounded = frame.loop is not None and frame.loop.is_bounded
    return condition.depends_on_writes and not (condition.effects or is_bounded)


def _hold_for_probe(condition: Step, probe: Step) -> None:
    """Start the loop's step only after its sample, so that no write can tear the digest."""
    (edges,) = condition.edges
    probe.edges[0].extend(edge for edge in edges if edge[0] is not probe)
    edges[:] = [edge for edge in edges if edge[0] is probe]


def _make_steps(nodes: list[Node], chains: list[list[Node]]) -> dict[Node, Step]:
    by_tail = {chain[-1]: chain for chain in chains}
    absorbed = {node for chain in chains for node in chain[:-1]}
    steps = {
        node: _make_step(node, position, by_tail.get(node))
        for position, node in enumerate(nodes)
        if node not in absorbed and not isinstance(node.op, Constant)
    }
    for step in steps.values():
        members = step.chain or [step.node]
        after = {v: None for node in members for v in node.after if v.node not in absorbed}
        for slot, value in [*enumerate(step.inputs), *((CONTROL, value) for value in after)]:
            if value.node in steps:
                steps[value.node].edges[value.port].append((step, slot))
                step.arity += 1
        if is_loop_merge(step.node):
            step.arity = 1  # The Enter's token in the first iteration, then the NextIteration's.
    return steps


def _make_step(node: Node, position: int, chain: list[Node] | None) -> Step:
    check_stop()
    inputs = outside_inputs(chain) if chain else list(node.inputs)
    blank = [op.value if isinstance(op := v.node.op, Constant) else MISSING for v in inputs]
    step = Step(node, node.op.kind, position, inputs, blank, chain=chain)
    step.edges = tuple([] for _ in range(node.op.outputs))
    if chain:
        step.role = "Chain"
    elif isinstance(node.op, Call):
        step.role = "Await" if node.op.kernel.is_async else "Call"
        step.function = node.op.on_inputs()
    elif isinstance(node.op, LoopCond):
        # A task, so that even a loop with no kernel in it passes through the executor.
        step.function, step.seconds = bool, 0.0
    step.is_task = bool(chain or step.function)
    return step


def _runs_unknown_code(node: Node) -> bool:
    return isinstance(node.op, Call) and node.op.runs_unknown_code and not node.op.kernel.is_async


def _describe_frame(plan: FramePlan, steps: dict[Node, Step], children: list[FramePlan]) -> None:
    frame = plan.frame
    plan.enters = [steps[node] for node in frame.enters]
    plan.next_iterations = [steps[node] for node in frame.nodes_of(NextIteration)]
    plan.exits = [steps[node] for node in frame.nodes_of(Exit)]
    for step in plan.enters:
        step.child = plan
    plan.is_thread_bound = any(child.is_thread_bound for child in children) or any(
        steps[node].is_thread_bound for node in frame.nodes if node in steps
    )
    plan.is_async = any(child.is_async for child in children) or any(
        isinstance(node.op, Call) and node.op.kernel.is_async for node in frame.nodes
    )


def _fusion(frame: Frame, plans: dict[Frame, FramePlan], lowered: Lowered) -> Fusion | None:
    condition, origin = plans[frame].condition, lowered.origin
    children = [plans[child] for child in frame.children.values()]
    inner = {child.fusion.node: child for child in children if child.fusion}
    if not condition or len(inner) < len(children) or len(frame.nodes) > MAX_FUSED_NODES:
        return None
    node = origin[condition.node]
    if not isinstance(node.op, While):
        return None  # It was wired by hand.

    test = node.op.test
    in_test = {lowered.values[v]: v for n in test.parameters + test.body for v in n.outputs}
    probed = [*map(Value, condition.written_invariants), *probed_values(condition)]
    counted_sides, firings = count_firings(frame, node, origin)
    return Fusion(
        node=node,
        probed=[in_test[value] for value in probed],
        operands=[in_test[value] for value in probed_values(condition)],
        inner=inner,
        can_overlap=(
            node.op.loop.kind == "map"
            or (has_independent_loops(node.op.step) if node.op.loop.is_plain else len(inner) > 1)
            or any(child.fusion and child.fusion.can_overlap for child in children)
            or any(isinstance(n.op, Call) and n.op.kernel.custom for n in frame.nodes)
        ),
        is_wide=has_independent_calls(node.op.step),
        calls=sum(isinstance(n.op, Call) for n in frame.nodes),
        may_block=any(
            isinstance(n.op, Call)
            and (n.op.kernel.custom or (n.op.is_effect and n.op.kernel.ordered))
            for inside in frame.walk()
            for n in inside.nodes
        ),
        counted_sides=counted_sides,
        firings=firings,
    )
