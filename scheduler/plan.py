"""Prepares a graph for running: lowers it, fuses what can be fused, and wires up the steps."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal

from dataflow.analysis.frame_structure import Frame, Structure, is_loop_merge
from dataflow.analysis.loop_exits import Condition, find_condition
from dataflow.graph.nodes import Graph, Node, Value, While
from dataflow.graph.signature import are_of_kinds
from dataflow.graph.traversal import reachable, use_counts
from dataflow.graph.verifier import after_pass
from dataflow.ops.base import Call, Constant, Op
from dataflow.ops.control import Exit, LoopCond, NextIteration
from dataflow.ops.stopping import check_stop
from dataflow.passes import optimizer
from dataflow.passes.lowering import Lowered, lower
from dataflow.scheduler.codegen.cache import CodeCache
from dataflow.scheduler.codegen.chains import find_chains, outside_inputs
from dataflow.scheduler.codegen.firings import count_firings
from dataflow.scheduler.codegen.regions import FusedRegion, RegionRule, find_regions
from dataflow.scheduler.overlap import has_independent_calls, has_independent_loops
from dataflow.scheduler.profile import Profile
from dataflow.scheduler.steps import CONTROL, MISSING, FramePlan, Fusion, Step

MAX_FUSED_NODES = 4000
"""A larger loop would hold the GIL for too long while it compiles. It runs as chains."""


class Probe(Op):
    """Gathers what a sample of an iteration reports, and passes on the loop's predicate."""


class Result(Op):
    """Gathers the graph's results."""


def prepare(
    graph: Graph,
    values: Sequence[Any],
    *,
    fuse: bool,
    optimize: bool,
    regions: RegionRule | None = None,
) -> "Plan":
    """The plan for a run with these values of the parameters. A graph keeps its plans."""
    plan = _plan_for(graph, fuse, optimize, regions)
    if are_of_kinds(values, plan.assumed):
        return plan
    return _plan_for(graph.general or graph, fuse, False, regions)


def _plan_for(graph: Graph, fuse: bool, optimize: bool, regions: RegionRule | None) -> "Plan":
    plans: dict[Hashable, Plan] = graph.derived.setdefault(Plan, {})
    if (key := (fuse, optimize, regions)) not in plans:
        is_due = optimize and graph.report is None
        plans[key] = Plan(
            optimizer.optimize(graph) if is_due else graph, fuse=fuse, regions=regions
        )
    return plans[key]


class Plan:
    """Everything about running a graph that does not depend on the run.

    Runs share it, and write only into its `profile` and its cache of `code`.
    """

    def __init__(self, graph: Graph, *, fuse: bool, regions: RegionRule | None = None) -> None:
        after_pass("building or loading", graph)
        lowered = lower(graph)
        after_pass("lowering", lowered.graph)
        structure = Structure(lowered.graph)
        structure.check()
        conditions = {frame: find_condition(frame) for frame in structure.root.walk()}
        probes = {x.node: _probe(x) for x in conditions.values() if x}
        assert graph.signature is not None
        self.signature, self.assumed = graph.signature, graph.assumed
        result = Node(Result(), tuple(lowered.graph.results), "the result", self.signature.source)
        nodes = [*structure.order, *probes.values(), result]
        self.has_speculative_loop = any(x.loop and x.loop.is_speculative for x in conditions)
        """If so, unknown code keeps what it would have had as one op: a single `HomeThread`."""
        frames: dict[Frame, FramePlan] = {}
        for frame, condition in reversed(conditions.items()):
            children = [frames[child] for child in frame.children.values()]
            frames[frame] = _plan_frame(
                frame, condition, children, fuse and lowered, graph.report is not None
            )
        found = find_regions(nodes, use_counts(nodes, []), regions) if fuse and regions else []
        taken = {node for region in found for node in region.nodes}
        steps = _make_steps(nodes, find_chains(nodes, taken) if fuse else [], found, frames)
        for frame, plan in frames.items():
            plan.enters.extend(steps[node] for node in frame.enters)
            plan.next_iterations.extend(steps[node] for node in frame.nodes_of(NextIteration))
            plan.exits.extend(steps[node] for node in frame.nodes_of(Exit))
            if plan.condition and _is_proven_from_writes(plan.condition, frame):
                _hold_for_probe(steps[plan.condition.node], steps[probes[plan.condition.node]])

        # A copy, or the cache of plans would keep its own key alive.
        self.graph = Graph(graph.parameters, graph.body, graph.results, graph.signature)
        self.graph.report = graph.report
        self.root = frames[structure.root]
        self.size = len(nodes)
        self.positions = {node: position for position, node in enumerate(nodes)}
        self.steps = {step.position: step for step in steps.values()}
        self.frames = {frame.name: frames[frame] for frame in conditions}
        self.parameters = [steps[node] for node in graph.parameters]
        self.initial = [s for s in steps.values() if not s.arity and s.role != "Parameter"]
        self.lowered = lowered
        self.code = CodeCache()
        self.code_with_regions = CodeCache(regions) if regions else None
        self.profile = Profile([0.0 if isinstance(node.op, LoopCond) else None for node in nodes])

    @functools.cached_property
    def is_sequential(self) -> bool:
        """Whether it never has two loops computing at once."""
        return not any(map(_may_overlap, self.frames.values()))


def _may_overlap(plan: FramePlan) -> bool:
    children = list(plan.frame.children.values())
    if plan.fusion or plan.is_map:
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
    writes = any(node.writes for inner in frame.walk() for node in inner.nodes)
    return writes and not (condition.effects or is_bounded)


def _hold_for_probe(condition: Step, probe: Step) -> None:
    """Start the loop's step only after its sample, so that no write can tear the digest."""
    (edges,) = condition.edges
    probe.edges[0].extend(edge for edge in edges if edge[0] is not probe)
    edges[:] = [edge for edge in edges if edge[0] is probe]


def _make_steps(
    nodes: list[Node],
    chains: Sequence[Sequence[Node]],
    regions: list[FusedRegion],
    frames: dict[Frame, FramePlan],
) -> dict[Node, Step]:
    region_of = {region.nodes[-1]: region for region in regions}
    by_tail = {chain[-1]: chain for chain in [*chains, *(region.nodes for region in regions)]}
    absorbed = {node: Value(tail) for tail, chain in by_tail.items() for node in chain[:-1]}
    entered = {node: plan for frame, plan in frames.items() for node in frame.enters}
    steps: dict[Node, Step] = {}
    wires: list[tuple[Value, Step, int]] = []
    for position, node in enumerate(nodes):
        if node in absorbed or isinstance(node.op, Constant):
            continue
        check_stop()
        chain = by_tail.get(node, ())
        inputs = outside_inputs(chain) if chain else list(node.inputs)
        awaited = (absorbed.get(v.node, v) for x in chain or [node] for v in x.after)
        after = {value: None for value in awaited if value.node is not node}
        slots = [*enumerate(inputs), *((CONTROL, value) for value in after)]
        slots = [(slot, value) for slot, value in slots if not isinstance(value.node.op, Constant)]
        role, function = ("Chain", None) if chain else _role(node.op)
        step = steps[node] = Step(
            node,
            role,
            position,
            inputs,
            blank=[op.value if isinstance(op := v.node.op, Constant) else MISSING for v in inputs],
            # A variable gets the Enter's token in the first iteration, then the NextIteration's.
            arity=1 if is_loop_merge(node) else len(slots),
            edges=tuple([] for _ in range(node.op.outputs)),
            is_task=bool(chain or function),
            runs_unknown_code=any(map(_runs_unknown_code, chain or [node])),
            function=function,
            chain=chain,
            region=region_of.get(node),
            child=entered.get(node),
        )
        wires += ((value, step, slot) for slot, value in slots)
    for value, step, slot in wires:
        steps[value.node].edges[value.port].append((step, slot))
    return steps


def _role(op: Op) -> tuple[str, Callable[..., Any] | None]:
    if isinstance(op, Call):
        return "Await" if op.kernel.is_async else "Call", op.on_inputs()
    # LoopCond is a task, so that even a loop with no kernel in it passes through the executor.
    return op.kind, bool if isinstance(op, LoopCond) else None


def _runs_unknown_code(node: Node) -> bool:
    return isinstance(node.op, Call) and node.op.may_do_anything


def _plan_frame(
    frame: Frame,
    condition: Condition | None,
    children: list[FramePlan],
    fused_from: Lowered | Literal[False],
    is_optimized: bool,
) -> FramePlan:
    is_async = any(child.is_async for child in children) or any(
        isinstance(node.op, Call) and node.op.kernel.is_async for node in frame.nodes
    )
    is_unknown = any(x.runs_unknown_code for x in children) or any(
        map(_runs_unknown_code, frame.nodes)
    )
    fusion = None
    if fused_from and condition and not is_async:
        fusion = _fusion(frame, condition, children, fused_from, is_optimized)
    return FramePlan(
        frame, condition, is_async=is_async, runs_unknown_code=is_unknown, fusion=fusion
    )


def _fusion(
    frame: Frame,
    condition: Condition,
    children: list[FramePlan],
    lowered: Lowered,
    is_optimized: bool,
) -> Fusion | None:
    origin = lowered.origin
    inner = {child.fusion.node: child for child in children if child.fusion}
    if len(inner) < len(children) or len(frame.nodes) > MAX_FUSED_NODES:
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
        op=node.op,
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
        is_optimized=is_optimized,
    )
