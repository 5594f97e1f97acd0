"""Decides what each call of a converted function reads and writes, and whether it is an effect.

The same `a @ x` is pure on arrays, and anything at all on the user's own class. What the caller can
see, a call to unknown code or a write to an object of theirs, is a *barrier*: it waits for all ops
before it, and all ops after it wait for it. So is a call that autograd may record, though that is
no effect: gradients are added up in the order of the calls.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from dataflow.analysis import tensor_use
from dataflow.analysis.points_to import PointsToGraph, Sites
from dataflow.analysis.result_sites import CallSites
from dataflow.graph.nodes import OUTSIDE, Compound, Cond, Graph, Node, Value, While
from dataflow.ops.base import Call, Constant
from dataflow.ops.definitions import ResultKind
from dataflow.ops.library import known, syntax
from dataflow.ops.library.custom import op_behind
from dataflow.ops.stopping import check_stop
from dataflow.values.handlers import ValueCategory


class Effects:
    """Marks a graph's calls as pure or not, in place, and then answers for its resources."""

    def __init__(self, graph: Graph, inputs: Mapping[Node, Any]) -> None:
        self._points_to = points_to = PointsToGraph()
        self._reads: dict[Node, Sites] = {}
        self._writes: dict[Node, Sites] = {}
        self._barriers: set[Node] = set()
        self._unknown: set[Node] = set()
        self._traits: dict[Node, tuple[bool, bool]] = {}
        self._needless: set[Node] = set()
        self._mutated: Sites = set()
        self._updated: Sites = set()
        """Those that the graph's own statements write into, with whichever operands."""
        nodes = graph.nodes
        constants = {node: node.op.value for node in nodes if isinstance(node.op, Constant)}
        given = {**inputs, **{n: x for n, x in constants.items() if not known.is_harmless(x)}}
        points_to.add_inputs(given)
        self._recorded_inputs = {site for site in points_to.sites.values() if site.is_recorded}
        # A user's effect is ordered by data alone, but must not get ahead of an `assert`.
        calls = [node.op for node in nodes if isinstance(node.op, Call)]
        self._guards_effects = any(call.kernel.custom and call.is_effect for call in calls)
        self._has_tensors = tensor_use.has_tensors(calls, given)
        for node in nodes if self._has_tensors else ():
            node.op = tensor_use.widened(node.op) if isinstance(node.op, Call) else node.op
        points_to.has_grown = True
        while points_to.has_grown:
            points_to.has_grown, points_to.time = False, 0
            self._visit(graph, in_loop=False)
        self._settle(graph)
        points_to.time = -1  # What a value holds only once it has escaped is among the `shared`.
        self.shared = {OUTSIDE, *_numbers(points_to.escaped)}

    def labels(self, value: Value) -> Iterable[int]:
        return _numbers(self._points_to.reach(self._points_to.of[value]) - {self._points_to.object})

    def reads(self, node: Node) -> Iterable[int]:
        return {OUTSIDE, *_numbers(self._reads[node])} if node in self._reads else ()

    def writes(self, node: Node) -> Iterable[int]:
        return _numbers(self._writes[node]) | ({OUTSIDE} if node in self._barriers else set())

    def has_written_arrays(self, value: Value) -> bool:
        """Whether an argument or a constant is, or holds, an array that the graph may change."""
        sites = self._points_to.of[value]
        for site in (pending := list(sites)):
            pending += site.items.difference(pending)
        written = self._mutated | self._points_to.escaped
        # A copy is one more node in autograd's graph, and changes the order of its sums.
        return any(
            site in (self._updated if site in self._recorded_inputs else written)
            for site in pending
            if site.part is ValueCategory.ARRAY
        )

    def is_own_list(self, value: Value) -> bool:
        """Whether it is sure to come from a display, such as `[]`."""
        made = self._points_to.sites.items()
        displays = {site for (key, _), site in made if _is_display(key)}
        return bool(self._points_to.of[value]) and self._points_to.of[value] <= displays

    def is_mutated(self, value: Value) -> bool:
        """Whether one of the graph's own ops may write into this very object."""
        return not self._points_to.of[value].isdisjoint(self._mutated)

    def _visit(self, graph: Graph, *, in_loop: bool) -> None:
        for node in graph.body:
            check_stop()
            self._points_to.time += not in_loop
            op = node.op
            if isinstance(op, Call):
                self._visit_call(node, op)
            elif isinstance(op, While):
                for inner in op.graphs:
                    for values in (node.inputs, op.step.results):
                        self._flow(map(Value, inner.parameters), values)
                    self._visit(inner, in_loop=True)
                self._flow(node.outputs, map(Value, op.step.parameters))
            elif isinstance(op, Cond):
                for inner in op.graphs:
                    self._flow(map(Value, inner.parameters), node.inputs[1:])
                    self._visit(inner, in_loop=in_loop)
                    self._flow(node.outputs, inner.results)

    def _flow(self, targets: Iterable[Value], sources: Iterable[Value]) -> None:
        for target, source in zip(targets, sources, strict=False):
            self._points_to.grow(self._points_to.of[target], self._points_to.of[source])

    def _visit_call(self, node: Node, call: Call) -> None:
        points_to, kernel = self._points_to, call.kernel
        use = CallSites(points_to, node, call)
        self._reads[node], self._writes[node] = use.reached - {points_to.object}, set()
        self._barriers.discard(node)
        variants = [call]
        if kernel.method and call.in_order:
            kernels = known.method_kernels(kernel.method, {None, *(s.part for s in use.first)})
            variants = [replace(call, kernel=variant) for variant in kernels]
        if self._has_tensors:
            variants = tensor_use.variants_of(call, use, variants)
            known_writes = (x.written for x in variants if not x.kernel.unknown)
            self._updated |= use.sites_at(index for written in known_writes for index in written)
        if kernel.custom and not kernel.ordered:
            result = self._visit_custom(node, use)
            if self._has_tensors and (op := op_behind(kernel)) and op.may_write_tensors:
                self._write(node, {s for s in use.reached if s.part is ValueCategory.ARRAY}, set())
            self._traits[node] = not kernel.pure, False
        elif (
            not variants
            or any(variant.kernel.unknown for variant in variants)
            or (points_to.object in use.reached and not kernel.inert)
            or use.makes_object_array
        ):
            result = self._visit_unknown(node, call, use)
            self._traits[node] = True, kernel.quick and use.is_light
        else:
            result = set().union(*(self._visit_known(node, variant) for variant in variants))
            is_pure = all(variant.kernel.pure for variant in variants)
            is_quick = bool(kernel.method) and not any(
                s.part is ValueCategory.ARRAY for s in use.first
            )
            self._traits[node] = node in self._barriers or not is_pure, use.is_light or is_quick
        if self._has_tensors and tensor_use.note_recording(points_to, call, use, result):
            self._barriers.add(node)
            self._unknown.add(node)
        points_to.grow(points_to.of[Value(node)], result)
        if kernel is syntax.RAISE and self._guards_effects:
            self._barriers.add(node)
            self._traits[node] = False, True
        if kernel is syntax.UNCHANGED and points_to.time < points_to.disturbed_at:
            self._needless.add(node)
        else:
            self._needless.discard(node)

    def _visit_custom(self, node: Node, use: CallSites) -> Sites:
        """Its arrays are lent read-only, and what it returns is taken to be plain data."""
        points_to = self._points_to
        held = set().union(*map(points_to.held, use.all))
        mutable = {
            s
            for s in use.reached
            if s.part not in (ValueCategory.ARRAY, ValueCategory.OBJECT, None)
        }
        written = mutable | {site for site in held if site.part is ValueCategory.ARRAY}
        self._write(node, {site for site in written if not site.is_outside}, set())
        own = {
            points_to.site(node, ValueCategory.ARRAY),
            points_to.site(node, ValueCategory.CONTAINER),
            points_to.bulk,
        }
        result = own | {s for s in use.reached if s.part is ValueCategory.ARRAY or s in mutable}
        result -= {
            site for site in result if site.is_outside or site.part is ValueCategory.GENERATOR
        }
        for site in own | mutable:
            if site.part is ValueCategory.CONTAINER and not site.is_outside:
                points_to.grow(site.items, result)
        return result

    def _visit_unknown(self, node: Node, call: Call, use: CallSites) -> Sites:
        points_to = self._points_to
        is_store = call.kernel.writes_first or (call.kernel.attribute and len(call.args) == 2)
        points_to.escape(use.first)
        points_to.escape(use.others, is_stored=bool(is_store))
        self._barriers.add(node)
        self._unknown.add(node)
        self._writes[node] = points_to.escaped
        return set() if call.kernel.result is ResultKind.IMMUTABLE else {points_to.object}

    def _visit_known(self, node: Node, call: Call) -> Sites:
        points_to = self._points_to
        use = CallSites(points_to, node, call)
        targets = use.sites_at(call.written) - {points_to.bulk, points_to.none}
        if not call.kernel.inert:  # Any use of an iterator may take from it.
            self._write(
                node, {site for site in use.reached if site.part is ValueCategory.ITERATOR}, set()
            )
        self._write(node, targets, use.stored)
        is_untracked = call.written and not targets and not call.kernel.is_augmented
        if call.kernel.ordered or is_untracked:
            self._barriers.add(node)
        return use.result()

    def _write(self, node: Node, targets: Sites, stored: Sites) -> None:
        self._writes[node] |= targets
        self._mutated |= targets
        for site in targets:
            if site.is_outside:
                self._barriers.add(node)
            if site.part is ValueCategory.CONTAINER:
                if site.is_outside and stored:
                    self._points_to.escape(stored, is_stored=True)
                elif not site.is_outside:
                    self._points_to.grow(site.items, stored)
                if site.escapes_at <= self._points_to.time:
                    self._points_to.escape(stored)

    def _settle(self, graph: Graph) -> None:
        used = {v.node for node in graph.body if node not in self._needless for v in node.inputs}
        used.update(value.node for value in graph.results)
        checked = {node.inputs[0].node for node in graph.body if node in self._needless}
        dropped = self._needless | (checked - used)
        graph.body = [node for node in graph.body if node not in dropped]
        for node in graph.body:
            if isinstance(node.op, Call):
                node.op.impure, node.op.light = self._traits[node]
                node.op.runs_unknown_code = node in self._unknown
            elif isinstance(node.op, Compound):
                for inner in node.op.graphs:
                    self._settle(inner)
                node.op = replace(node.op)  # It looks again at what its bodies hold.


def _is_display(key: Any) -> bool:
    return isinstance(key, Node) and isinstance(key.op, Call) and key.op.kernel is syntax.DISPLAY


def _numbers(sites: Iterable[Any]) -> set[int]:
    return {site.number for site in sites if site.part}
