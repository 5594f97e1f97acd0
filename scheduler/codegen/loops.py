"""Writes a synchronous loop as one resumable Python function.

    generated(task, instance, i, limit, at, saved) -> the last variables, or a paused activation

It runs iterations from `i`, and pauses at `limit` or when the task's pause flag is up. `saved`
holds the loop's variables and invariants. If an inner loop pauses, so does this one: `at` is then
that loop's number and `saved` holds the live registers. An inner loop starts with no `instance`,
and gets one only if it pauses. One that holds no other is also written inline, counting in `j`,
for the entries that nobody samples.
"""

import itertools
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dataflow.graph.nodes import For, Graph, Node, Value, While
from dataflow.ops.base import Call, Constant
from dataflow.ops.definitions import Cost
from dataflow.scheduler.codegen.bodies import BodyWriter
from dataflow.scheduler.codegen.compiled import CompiledLoop, Register
from dataflow.scheduler.codegen.regions import RegionRule
from dataflow.scheduler.loops import memos
from dataflow.scheduler.loops.buffers import Buffers
from dataflow.scheduler.steps import FramePlan, Fusion

_GLOBALS = {
    "Buffers": Buffers,
    "keep": memos.keep,
    "keep_operand": memos.keep_operand,
    "chain": itertools.chain,
    "islice": itertools.islice,
    "forever": range(sys.maxsize),
    "floats": frozenset([float, np.float64]),
}


@dataclass
class _Loop:
    """A loop that is being written: the function's own, or an inlined one."""

    plan: str
    fusion: Fusion
    op: While
    state: list[str]
    """Where its variables and invariants are."""
    counter: str
    sides: list[str]

    @property
    def variables(self) -> list[str]:
        return self.state[: len(self.op.variables)]

    def counts(self) -> str:
        return f"({_listed(self.sides)})"


class LoopWriter(BodyWriter):
    """The writer of a whole loop as one Python function that can pause and resume."""

    def __init__(
        self,
        plan: FramePlan,
        fusion: Fusion,
        inner: Mapping[Node, Callable[..., Any]],
        *,
        recycles: bool = False,
        regions: RegionRule | None = None,
    ) -> None:
        """`inner` has the functions of the loops directly inside."""
        super().__init__(Graph([], [fusion.node], []).nodes, len(fusion.inner), regions)
        self.expressions.recycles = recycles
        self._fusion, self._inner = fusion, inner
        self.table.loop = plan
        self._resumed: list[list[str]] = []
        self._sites: list[list[Register]] = []
        self._invariants: dict[str, Value] = {}
        self._prologue = ["buffers = Buffers()"] if recycles else []
        self._loop: _Loop
        self.expressions.namespace |= {"plan": plan, **_GLOBALS}

    def write(self) -> CompiledLoop:
        op = self._fusion.op
        state = _without_tokens(op, [self.registers.new() for _ in op.test.parameters])
        loop = self._loop = self._begin("plan", self._fusion, state, "i")
        places = list(zip(state, map(Value, op.test.parameters), strict=True))
        self._invariants = dict(places[len(op.variables) :])
        self.registers.holders.update(self._invariants.keys())
        paused = f"return {_suspend(loop, 'instance')}"
        if isinstance(op, For):
            self.enter(op.test, state, [])
            self.line(f"i_items = {state[op.cursor]}[0]")
            items = f"chain([None], i_items) if at else () if {self._stop_flag(op)} else i_items"
            report = self._for(loop, op, f"islice({items}, limit - i)", "break")
            self.line(f"if (pause or i == limit) and not {self._stop_flag(op)}: {paused}")
        else:
            report = self._while(loop, "range(i, limit)", paused)
            self.line("else:")
            self.line(f"    i = limit; {paused}")
        self.line("tally = instance or task.tallies[plan]")
        self.line(f"if instance: instance.finish(i, {loop.counts()}, {report})")
        self._count_unseen(loop, report, "tally", "elif")
        self.line(f"return ({_listed(loop.variables)})")

        body, self.lines = self.lines, []
        self.line("stop = task.stop; pause = task.pause; fewest = task.fewest_to_inline")
        self.line("probing = instance and instance.probing")
        self.line(f"if not at: [{_targets(state)}] = saved")
        for site, names in enumerate(self._resumed, start=1):
            self.line(f"elif at == {site}: [{_listed(names)}] = saved")
        for text in ["saved.clear()", *self._prologue, *(f"{name} = 0" for name in loop.sides)]:
            self.line(text)
        self.lines += body
        function = self.compile("task, instance, i, limit, at, saved")
        return CompiledLoop(function, [[[value] for _, value in places], *self._sites])

    def _begin(self, plan: str, fusion: Fusion, state: list[str], counter: str) -> _Loop:
        op = fusion.op
        sides = [f"{counter}{index}" for index in range(len(fusion.counted_sides))]
        self.counters.update(zip(fusion.counted_sides.items(), sides, strict=True))
        self.registers.wish(op.step.results, state[: len(op.variables)])
        self.kept.update(state[: len(op.variables)] if op.loop.is_plain else ())
        self.light.difference_update(state)
        self.memo, self.redundancy = f"{counter}_memo", fusion.redundancy
        if self._region_rule:  # Within a region, these cost less than they would to keep.
            repeats = {a: b for a, b in fusion.redundancy.repeats.items() if not _is_one_pass(a)}
            self.redundancy = replace(fusion.redundancy, repeats=repeats)
        if fusion.redundancy.kept:
            self.line(
                "j_memo = {}" if counter == "j" else "i_memo = instance.memo if instance else {}"
            )
        if fusion.redundancy.repeats:
            self._prologue.append("earlier = {}")
        return _Loop(plan, fusion, op, state, counter, sides)

    def _while(self, loop: _Loop, iterations: str, paused: str) -> str:
        """Write the loop statement. Returns the report of its last test."""
        op, probed, predicate = loop.op, loop.fusion.probed, loop.op.predicate
        variables = [Value(node) for node in op.test.parameters[: len(op.variables)]]
        self.line(f"for {loop.counter} in {iterations}:")
        self.depth += 1
        self.statement(f"if pause: {paused}")
        self.unchecked = 0  # Stopping a run also pauses its loops.
        self.body(self.enter(op.test, loop.state, [*variables, predicate, *probed]))
        going, freed = self.condition(loop.fusion.node, predicate)
        self.statement(f"if not {going}: break")
        report = f"({self.listing(variables + probed)})"
        self._step(loop, report, freed + self.registers.release([*variables, *probed]))
        self.depth -= 1
        return report

    def _for(self, loop: _Loop, op: For, items: str, paused: str) -> str:
        """The same for a loop whose test only takes the next item from its cursor."""
        report = f"({_listed(loop.variables)}{self.listing(loop.fusion.probed)})"
        # A range's iterator knows how far it is, so the counter is worked out only when needed.
        is_range, left = loop.fusion.is_over_range, f"{loop.counter}_items.__length_hint__()"
        if is_range:
            self.line(f"left = {left}")
        count = f"{loop.counter} += left - {left}"
        header = len(self.lines)
        self.line("")
        self.depth += 1
        self.unchecked = 0
        item = self._step(loop, report, [])
        self.lines[header] += f"for {item} in {items}:"
        if not is_range:
            self.line(f"{loop.counter} += 1")
        if (flag := self._stop_flag(op)) != "False":
            self.line(f"if {flag}: break")
        self.line(
            f"if pause: {count}; {paused}"
            if is_range and paused != "break"
            else f"if pause: {paused}"
        )
        self.depth -= 1
        if is_range:
            self.line(count)
        return report

    def _step(self, loop: _Loop, report: str, freed: list[str]) -> str:
        """Returns the name that a `for` loop's item must be put in."""
        if loop.counter == "i":
            self.statement(f"if probing: probing = instance.sample(i, {report})")
        step, item = loop.op.step, "item"
        nodes = self.enter(step, loop.state, step.results)
        if isinstance(loop.op, For) and (node := loop.op.item):
            name = self.registers.place(Value(node), self.registers.choose(Value(node)))
            self.light.add(name)
            # The sample, and a resumed iteration, need the registers as they are.
            if loop.counter == "i" and (self.sites or name in loop.state):
                self.statement(f"{name} = item")
            else:
                item = name
        self.clear(freed)
        self.body(nodes)
        self.deliver(loop.variables, step.results)
        return item

    def _stop_flag(self, op: For) -> str:
        return self.find(op.has_broken) if op.has_broken else "False"

    def _count_unseen(self, loop: _Loop, report: str, tally: str, keyword: str) -> None:
        """Count an entry that has no sampler, unless it ended so oddly that it needs one."""
        if doubt := self._doubt(loop):
            self.line(f"{keyword} ({doubt}) and task.run.is_odd_exit({loop.plan}, {report}):")
            self.line(
                f"    task.finish_unseen({loop.plan}, {loop.counter}, {loop.counts()}, {report})"
            )
        indent = "    " if doubt or keyword == "elif" else ""
        if indent:
            self.line("else:")
        self.line(f"{indent}{tally}.left -= 1; {tally}.trips += {loop.counter}")
        for index, name in enumerate(loop.sides):
            self.line(f"{indent}if {name}: {tally}.sides[{index}] += {name}")

    def _doubt(self, loop: _Loop) -> str:
        """A quick test that holds whenever the loop may have ended on a NaN or at its cap."""
        if loop.op.loop.capped:
            return "True"
        probed = [] if loop.op.loop.is_bounded else loop.fusion.operands
        names = {self.find(v): None for v in probed if not isinstance(v.node.op, Constant)}
        test = "type({0}) is not int and (type({0}) not in floats or {0} != {0})"
        return " or ".join(map(test.format, names))

    def inner_loop(self, node: Node, op: While) -> None:
        self.flush()
        registers, count = self.registers, len(op.variables)
        plan = self._fusion.inner[node]
        assert plan.fusion is not None
        inputs = [self.find(value) for value in node.inputs]
        freed = registers.release(node.inputs[:count])
        live = registers.live
        self._resumed.append(live)
        self._sites.append([registers.values_in(x) or [self._invariants[x]] for x in live])
        self.sites_written += 1
        site, name = self.sites_written, self.name_of(plan)
        targets = _without_tokens(
            op, self.choose_targets(node.outputs, [[x] for x in inputs[:count]])
        )
        self._prologue.append(f"t{site} = task.tallies[{name}]")
        paused = "return " + _suspend(self._loop, "instance", site, live, "{}")

        self.line(f"if not at or at == {site}:" if self.may_be_skipped else "if True:")
        self.depth += 1
        self.is_inside_site = True
        is_inlined = not plan.fusion.inner
        self.line(f"if at or t{site}.left <= fewest:" if is_inlined else "if True:")
        function = self.name_of(self._inner[node])
        limit = f"task.quiet_limit if t{site}.left > 0 else 0"
        self.line("    if at: at = False; out = instance.resume_child()")
        self.line(f"    else: out = {function}(task, None, 0, {limit}, False, [{_listed(inputs)}])")
        self.line(f"    if type(out) is not tuple: {paused.format('out')}")
        self.line(f"    [{_targets(targets)}] = out; out = None")
        if is_inlined:
            self.line("else:")
            self.depth += 1
            self.move(targets, inputs[:count])
            outer = self.memo, self.redundancy
            self._inline(
                plan, self._begin(name, plan.fusion, targets + inputs[count:], "j"), paused
            )
            self.memo, self.redundancy = outer
            self.depth -= 1
        for value, target in zip(node.outputs, targets, strict=True):
            registers.place(value, target)
        self.light.difference_update(targets)
        self.clear(freed + targets + registers.release(node.inputs[count:]))
        self.is_inside_site = False
        self.depth -= 1

    def _inline(self, plan: FramePlan, loop: _Loop, parent_paused: str) -> None:
        nodes = [loop.fusion.node, *(node for graph in loop.op.graphs for node in graph.nodes)]
        self.table.inlined.update(dict.fromkeys(nodes, plan))
        paused = parent_paused.format(_suspend(loop, "None"))
        for name in loop.sides:
            self.line(f"{name} = 0")
        if isinstance(loop.op, For):
            self.enter(loop.op.test, loop.state, [])
            self.line(f"j = 0; j_items = {loop.state[loop.op.cursor]}[0]")
            report = self._for(loop, loop.op, "j_items", paused)
        else:
            report = self._while(loop, "forever", paused)
        self._count_unseen(loop, report, f"t{self.sites_written}", "if")


def _is_one_pass(node: Node) -> bool:
    """Whether it is one cheap elementwise call, on named values or their slices."""
    op, given = node.op, [value.node for value in node.inputs]
    is_cheap = isinstance(op, Call) and op.kernel.cost is Cost.MEMORY and bool(op.kernel.ufunc)
    return is_cheap and all(
        not isinstance(x.op, Call) or x.op.light or x.operation == "getitem" for x in given
    )


def _suspend(
    loop: _Loop, instance: str, site: int = 0, saved: list[str] | None = None, child: str = "None"
) -> str:
    names = _listed(loop.state if saved is None else saved)
    place = f"{loop.plan}, {loop.counter}, {site or False}"
    return f"task.suspend({instance}, {place}, [{names}], {loop.counts()}, {child})"


def _without_tokens(op: While, names: list[str]) -> list[str]:
    """A variable that only carries order is always `None`, and needs no register."""
    tokens = {*filter(op.carries_order, range(len(op.variables)))}
    return ["None" if index in tokens else name for index, name in enumerate(names)]


def _targets(names: list[str]) -> str:
    return _listed(["_" if name == "None" else name for name in names])


def _listed(names: list[str]) -> str:
    return "".join(f"{name}, " for name in names)
