"""Writes a synchronous loop as one resumable Python function.

    generated(task, instance, i, limit, at, saved) -> the last variables, or a paused Instance

It runs iterations from `i`, and pauses at `limit` or when the task's pause flag is up. `saved`
holds the loop's variables and invariants. If an inner loop pauses, so does this one: `at` is then
that loop's number and `saved` holds every register. On resuming, all code before that loop is
skipped. An inner loop starts with no `instance`, and gets one only if it pauses.
"""

from collections.abc import Callable
from typing import Any

from dataflow.graph.nodes import Cond, Graph, Node, Value, While
from dataflow.graph.traversal import use_counts
from dataflow.scheduler.codegen import Writer
from dataflow.scheduler.steps import FramePlan, Fusion

FRAME_PLAN = "__frame_plan__"
"""The global of a generated loop that holds its frame's plan."""

_ALL_REGISTERS = "@registers"


def loop_function(plan: FramePlan) -> Callable[..., Any]:
    fusion = plan.fusion
    assert fusion is not None
    if fusion.function is None:
        fusion.function = _LoopWriter(plan, fusion).write()
    return fusion.function


class _LoopWriter(Writer):
    def __init__(self, plan: FramePlan, fusion: Fusion) -> None:
        super().__init__()
        self.namespace[FRAME_PLAN] = plan
        self._fusion = fusion
        self._counters = {node: f"n{index}" for index, node in enumerate(fusion.per_branch)}
        self._branch_counts = f"({''.join(f'{name}, ' for name in self._counters.values())})"
        self._sites = 0
        self._guard_end = -1

    def statement(self, text: str) -> None:
        """Write a line that resuming skips."""
        if not self._fusion.inner:
            self.line(text)
            return
        if self._guard_end != len(self.lines):
            self.line("if not at:")
        self.line(f"    {text}")
        self._guard_end = len(self.lines)

    def write(self) -> Callable[..., Any]:
        op = self._fusion.node.op
        assert isinstance(op, While)
        state = [Value(node) for node in op.test.parameters]
        names = [self.allocate(value) for value in state]
        self.line("for i in range(i, limit):")
        self.depth += 1
        self.statement("if pause: break")
        self.has_seen_stop = not self._fusion.inner  # Stopping a run also pauses its loops.
        self._test(op, state)
        self._step(op, state, names)
        self.depth -= 1
        self.line("else:")
        self.line("    i = limit")
        self.line(f"return {self._suspend('0', ', '.join(names), 'None')}")

        body, self.lines = self.lines, []
        self._prologue(", ".join(names), self.registers[len(names) :])
        self.lines += [text.replace(_ALL_REGISTERS, ", ".join(self.registers)) for text in body]
        return self.compile("task, instance, i, limit, at, saved")

    def _prologue(self, state: str, scratch: list[str]) -> None:
        self.line("stop = task.stop; pause = task.pause")
        self.line("probing = instance and instance.probing")
        self.statement(f"[{state}] = saved")
        if self._fusion.inner:
            self.statement(" = ".join(["out", *scratch, "None"]))
            self.line("else:")
            self.line(f"    [{', '.join(self.registers)}] = saved")
        self.line("saved.clear()")
        if self._counters:
            self.line(" = ".join([*self._counters.values(), "0"]))

    def _suspend(self, at: str, saved: str, child: str) -> str:
        counts = self._branch_counts
        return f"task.suspend(instance, {FRAME_PLAN}, i, {at}, [{saved}], {counts}, {child})"

    def _test(self, op: While, state: list[Value]) -> None:
        predicate, probed = op.test.results[0], self._fusion.probed
        variables = state[: len(op.variables)]
        self._body(op.test, [*state, predicate, *probed])
        report = f"({self.listing(variables + probed)})"
        self.statement(f"if not {self.located(self._fusion.node, self.find(predicate))}:")
        self.statement(f"    if instance: instance.finish(i, {self._branch_counts}, {report})")
        self.statement(f"    elif task.run.is_odd_exit({FRAME_PLAN}, {report}):")
        self.statement(
            f"        task.finish_unseen({FRAME_PLAN}, i, {self._branch_counts}, {report})"
        )
        self.statement("    else:")
        self.statement(f"        tally = task.tallies[{FRAME_PLAN}]")
        for index, count in enumerate(["1", "i", *self._counters.values()], start=1):
            self.statement(f"        tally[{index}] += {count}")
        self.statement(f"    return ({self.listing(variables)})")
        self.statement(f"if probing: probing = instance.sample(i, {report})")
        self.clear(self.release([predicate, *probed]))
        self.has_seen_stop = False

    def _step(self, op: While, state: list[Value], names: list[str]) -> None:
        count = len(op.variables)
        parameters = [Value(node) for node in op.step.parameters]
        for value, name in zip(parameters, names, strict=True):
            self.place(value, name)
        self.release(state[:count])  # The invariants stay held by the test's parameters.
        self._body(op.step, op.step.results, parameters)
        self._move(names[:count], op.step.results)

    def _move(self, targets: list[str], values: list[Value]) -> None:
        moves = [(a, b) for a, b in zip(targets, map(self.find, values), strict=True) if a != b]
        if moves:
            self.statement(" = ".join(", ".join(side) for side in zip(*moves, strict=True)))
        self.clear([name for name in self.release(values) if name not in targets])

    def _body(self, graph: Graph, roots: list[Value], droppable: list[Value] | None = None) -> None:
        self.uses.update(use_counts(graph.body, roots))
        self.drop_unused(droppable or [])
        for node in graph.body:
            if isinstance(node.op, While):
                self._inner_loop(node)
            elif isinstance(node.op, Cond):
                self._branch(node, node.op)
            else:
                self.call(node)
        self.flush()

    def _inner_loop(self, node: Node) -> None:
        self.flush()
        self._sites += 1
        site, plan = self._sites, self._fusion.inner[node]
        function, inputs = self.name_of(loop_function(plan)), self.listing(node.inputs)
        targets = "".join(f"{self.allocate(value)}, " for value in node.outputs)
        self.line(f"if not at or at == {site}:")
        self.line("    if at:")
        self.line("        at = 0; out = instance.resume_child()")
        self.line("    else:")
        self.line(f"        tally = task.tallies[{self.name_of(plan)}]")
        limit = "task.quiet_limit if tally[1] < tally[0] else 0"
        self.line(f"        out = {function}(task, None, 0, {limit}, 0, [{inputs}])")
        self.line("    if type(out) is not tuple:")
        self.line(f"        return {self._suspend(str(site), _ALL_REGISTERS, 'out')}")
        self.line(f"    {targets} = out; out = None")
        self.clear(self.release(node.inputs))
        self.drop_unused(node.outputs)

    def _branch(self, node: Node, op: Cond) -> None:
        self.flush()
        if node in self._counters:
            self.statement(f"{self._counters[node]} += 1")
        targets = [self.allocate(value) for value in node.outputs]
        taken = self.located(node, self.find(node.inputs[0]))
        for side in (1, 0):
            header, first_site = len(self.lines), self._sites + 1
            self.line("")
            self.depth += 1
            self.line("pass")
            graph = op.graphs[side]
            parameters = [Value(parameter) for parameter in graph.parameters]
            for parameter, value in zip(parameters, node.inputs[1:], strict=True):
                self.place(parameter, self.find(value))
            self._body(graph, graph.results, parameters)
            self._move(targets, graph.results)
            self.depth -= 1
            resumes_here = f"{first_site} <= at <= {self._sites}"
            if self._fusion.inner:
                test = (
                    f"if {resumes_here} if at else {taken}"
                    if side
                    else f"elif not at or {resumes_here}"
                )
            else:
                test = f"if {taken}" if side else "else"
            self.lines[header] += f"{test}:"
        self._guard_end = -1
        self.clear(self.release(node.inputs))
        self.drop_unused(node.outputs)
