"""Writes a graph's calls, branches and inner loops."""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from dataflow.backends.native import arrays, forms
from dataflow.backends.native.calls import CallWriter
from dataflow.backends.native.code import Code, Phi, ReturnCode
from dataflow.backends.native.values import Array, Items, NoNativeForm, Scalar, TaggedUnion
from dataflow.graph.nodes import Cond, For, Graph, Node, Value, While
from dataflow.ops.base import Call, Constant, Token
from dataflow.ops.library import syntax
from dataflow.scheduler.steps import FramePlan, Fusion

MAX_WORK = 1 << 23
"""An iteration that takes more would hold up a pause. Its inner loops then run on their own."""

_MAX_COMBINATIONS = 16


def fusion_of(plan: FramePlan) -> tuple[Fusion, While]:
    assert plan.fusion is not None and isinstance(plan.fusion.node.op, While)
    return plan.fusion, plan.fusion.node.op


class NativeBodyWriter:
    """The writer of a graph's calls, branches and inner loops as source for Numba."""

    def __init__(self, code: Code) -> None:
        self.code = code
        self.values: dict[Value, Any] = {}
        self.counters: list[int] = []
        """The words that count for firings. Each has a local, named by `c` and its number."""
        self.tallies: dict[FramePlan, int] = {}
        """For each inner loop, the first of its words: a flag, then entries, trips and sides."""
        self._sides: dict[tuple[Node, int], int] = {}
        self._inner: dict[Node, FramePlan] = {}
        self._cursors: dict[Value, str] = {}
        """The local that holds the position of each `for` loop's cursor."""

    def count(self, number: int) -> int:
        first = self.code.word(number)
        self.counters += range(first, first + number)
        return first

    def open(self, plan: FramePlan) -> int:
        """Returns the first of the words that count the loop's sides."""
        fusion, _ = fusion_of(plan)
        first = self.count(len(fusion.counted_sides))
        self._sides.update(zip(fusion.counted_sides.items(), itertools.count(first)))
        self._inner.update(fusion.inner)
        return first

    def find(self, value: Value) -> Any:
        if value not in self.values:
            op = value.node.op
            assert isinstance(op, Constant | Token)
            self.values[value] = self.code.constant(op.value if isinstance(op, Constant) else None)
        return self.values[value]

    def variables(self, node: Node, op: While) -> dict[int, Phi]:
        """The slots of the variables that the step rebinds, by position."""
        pairs = enumerate(zip(op.step.results, op.step.parameters, strict=False))
        return {i: self.code.slot((node, i)) for i, (new, old) in pairs if new.node is not old}

    def test(self, plan: FramePlan, state: list[Any], position: str) -> str:
        """Write a loop's test. A `for` loop is at this `position` in its items."""
        fusion, op = fusion_of(plan)
        if isinstance(op, For):
            self._cursors.update({Value(g.parameters[op.cursor]): position for g in op.graphs})
        going = self.graph(op.test, state, [op.test.results[0], *fusion.probed])[0]
        return self._truth((fusion.node, "test"), going)

    def step(self, op: While, state: list[Any], slots: dict[int, Phi]) -> None:
        results = self.graph(op.step, state, op.step.results)
        for index, slot in slots.items():
            self.code.assign(slot, results[index])

    @contextlib.contextmanager
    def loop(self, slots: dict[int, Phi], given: list[Any]) -> Iterator[list[Any]]:
        """Gives the variables and invariants at the start of an iteration."""
        code, outer = self.code, self.code.carried
        code.carried = [*outer, *slots.values()]
        try:
            with code.block("while True:"):
                yield [code.read(slots[i]) if i in slots else x for i, x in enumerate(given)]
        finally:
            code.carried = outer

    def graph(self, graph: Graph, arguments: Sequence[Any], roots: Sequence[Value]) -> list[Any]:
        code = self.code
        self.values.update(zip(map(Value, graph.parameters), arguments, strict=True))
        fused = _fused(graph, roots)
        outer, code.work = code.work, 1
        try:
            for node in graph.body:
                if not isinstance(node.op, Constant | Token):
                    self._node(node, node in fused)
            code.line(f"work += {code.work}")
        finally:
            code.work = outer
        return [*map(self.find, roots)]

    def _node(self, node: Node, is_fused: bool) -> None:
        op, code = node.op, self.code
        place = code.place = f"{op.kind} at {node.source}"
        inputs = [*map(self.find, node.inputs)]
        try:
            if isinstance(op, While):
                outputs = self._inner_loop(node, inputs)
            elif isinstance(op, Cond):
                outputs = self._branch(node, op, inputs)
            elif isinstance(op, Call):
                result = self._call(node, op, inputs)
                outputs = [result if is_fused else arrays.stored(code, result)]
            else:
                raise NoNativeForm("it has no native form")
        except NoNativeForm as error:
            if not error.is_located:
                error.args, error.is_located = (f"{place}: {error}",), True
            raise
        self.values.update(zip(node.outputs, outputs, strict=True))

    def _call(self, node: Node, op: Call, inputs: list[Any]) -> Any:
        code = self.code
        if syntax.is_note(op.kernel):
            return code.constant(None)
        if op.kernel is syntax.CONTINUES:
            return inputs[0]
        if op.kernel is syntax.CURRENT:
            return inputs[0].item(self._cursors[node.inputs[0]])
        if op.kernel is syntax.ADVANCE:
            stops = "".join(f" & (not {self._truth(node, flag)})" for flag in inputs[1:])
            has_more = f"({self._cursors[node.inputs[0]]} < {inputs[0].count})"
            return Scalar(bool, code.let(has_more + stops))
        for value, given in zip(node.inputs, inputs, strict=True):
            if isinstance(given, Items) and given.is_iterator:
                # Native iterators keep no position, so only one loop may use each.
                if not isinstance(value.node.op, Call) or value.node.op.kernel.inert:
                    raise NoNativeForm("it shares an iterator")
                self.values[value] = Items(given.count, _used_up)
        write = functools.partial(CallWriter(code, node).write, forms.FORMS.get(node.operation))
        result = (
            write(inputs) if op.kernel is syntax.DISPLAY else self._dispatch(node, inputs, write)
        )
        if isinstance(result, TaggedUnion):  # Its options may be of one kind.
            code.assign(slot := code.slot((node, "merged")), result)
            return code.read(slot)
        return result

    def _truth(self, key: Hashable, value: Any) -> str:
        text: str = self._dispatch(key, [value], lambda x: forms.truth(self.code, x[0])).text
        return text

    def _dispatch(self, key: Hashable, inputs: list[Any], write: Callable[[list[Any]], Any]) -> Any:
        """Write something once for each combination of kinds that its inputs may have."""
        mixed = {x.tag: x for x in inputs if isinstance(x, TaggedUnion)}
        if not mixed:
            return write(inputs)
        combinations = list(itertools.product(*(range(len(x.options)) for x in mixed.values())))
        if len(combinations) > _MAX_COMBINATIONS:
            raise NoNativeForm("its operands may have too many types")
        code, slot = self.code, self.code.slot(key)

        def case(tags: dict[str, int]) -> None:
            chosen = [x.options[tags[x.tag]] if isinstance(x, TaggedUnion) else x for x in inputs]
            code.assign(slot, arrays.stored(code, write(chosen)))

        cases = [dict(zip(mixed, combination, strict=True)) for combination in combinations]
        tests = [" & ".join(f"({tag} == {i})" for tag, i in tags.items()) for tags in cases]
        self._choose(tests[:-1], lambda index: case(cases[index]))
        return code.read(slot)

    def _choose(self, tests: list[str], write: Callable[[int], None]) -> None:
        """An `if` with an `else`. A case that cannot be written is left to the default path."""
        code, errors = self.code, []
        headers = [f"{'elif' if i else 'if'} {test}:" for i, test in enumerate(tests)]
        for index, header in enumerate([*headers, "else:"]):
            with code.block(header):
                start = len(code.lines)
                try:
                    write(index)
                except NoNativeForm as error:
                    errors.append(error)
                    del code.lines[start:]
                    code.line(
                        code.leave(str(error) if error.is_located else f"{code.place}: {error}")
                    )
        if len(errors) > len(tests):
            raise errors[-1]

    def _branch(self, node: Node, op: Cond, inputs: list[Any]) -> list[Any]:
        code = self.code
        slots = [code.slot((node, port)) for port in range(op.outputs)]

        def side(index: int) -> None:
            if counter := self._sides.get((node, index)):
                code.line(f"c{counter} += 1")
            body = op.graphs[index]
            for slot, result in zip(slots, self.graph(body, inputs[1:], body.results), strict=True):
                code.assign(slot, result)

        self._choose([f"not {self._truth((node, 'test'), inputs[0])}"], side)
        return [*map(code.read, slots)]

    def _inner_loop(self, node: Node, inputs: list[Any]) -> list[Any]:
        code, plan = self.code, self._inner[node]
        fusion, op = fusion_of(plan)
        flag = self.tallies[plan] = code.word()
        entries = self.count(2)
        self.open(plan)
        slots, trips = self.variables(node, op), code.let("int64(0)")
        for index, slot in slots.items():
            code.assign(slot, inputs[index])
        with self.loop(slots, inputs) as state:
            with code.block(f"if not {self.test(plan, state, trips)}:"):
                if oddity := self._oddity(fusion, op):
                    code.place = f"the loop at {node.source}"
                    is_first = f"load_int64(block, {flag})"
                    code.guard(f"({oddity}) and {is_first}", "it ends on a NaN or at its cap")
                code.line("break")
            code.line(f"if (work > {MAX_WORK}) | ({trips} >= budget):")
            code.line(f"    {code.leave(ReturnCode.TOO_LONG)}")
            self.step(op, state, slots)
            code.line(f"{trips} += 1")
        code.line(f"c{entries} += 1; c{entries + 1} += {trips}")
        return [code.read(slots[i]) if i in slots else inputs[i] for i in range(op.outputs)]

    def _oddity(self, fusion: Fusion, op: While) -> str:
        """A test for an ending that must be reported, which only the default path can do."""
        tests = []
        if op.loop.capped:
            tests.append(self._truth((fusion.node, "cap"), self.find(fusion.operands[-1])))
        for value in map(self.find, [] if isinstance(op, For) else fusion.operands):
            options = value.options if isinstance(value, TaggedUnion) else [value]
            for tag, x in enumerate(options):
                if isinstance(x, Scalar) and x.dtype.kind == "f":
                    is_chosen = f"{value.tag} == {tag} and " if len(options) > 1 else ""
                    tests.append(f"({is_chosen}{x.text} != {x.text})")
        return " or ".join(tests)


def _used_up(position: str) -> Array:
    raise NoNativeForm("it shares an iterator")


def _fused(graph: Graph, roots: Sequence[Value]) -> set[Node]:
    """The nodes whose one user can compute them as it goes, with no write in between."""
    users: dict[Node, list[Node]] = defaultdict(list)
    era, writes = {}, 0
    for node in graph.body:
        era[node] = writes
        writes += isinstance(node.op, While | Cond) or bool(getattr(node.op, "written", ()))
        for value in node.inputs:
            users[value.node].append(node)
    kept = {value.node for value in roots}
    return {
        node
        for node, (user, *others) in users.items()
        if not others and node not in kept and era.get(node) == era[user]
        if forms.takes_formulas(user)
    }
