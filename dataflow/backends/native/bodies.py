"""Translates a graph's calls, branches and inner loops."""

import contextlib
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from dataflow.backends.native import forms, fusion
from dataflow.backends.native.forms.python import truth
from dataflow.backends.native.ir.builder import BIT, INT
from dataflow.backends.native.ir.instructions import Instr, MutableCell
from dataflow.backends.native.kinds import Fetch, NoNativeForm
from dataflow.backends.native.translation import arrays
from dataflow.backends.native.translation.calls import CallSite
from dataflow.backends.native.translation.code import ReturnCode, Word
from dataflow.backends.native.translation.memory import NativeCode
from dataflow.backends.native.translation.slots import Phi
from dataflow.backends.native.translation.symbols import Items, Scalar, TaggedUnion
from dataflow.graph.nodes import Cond, For, Graph, Node, Value, While
from dataflow.ops.base import Call, Constant, Token
from dataflow.ops.library import syntax
from dataflow.scheduler.steps import FramePlan, Fusion

_MAX_COMBINATIONS = 16


def fusion_of(plan: FramePlan) -> tuple[Fusion, While]:
    assert plan.fusion is not None and isinstance(plan.fusion.node.op, While)
    return plan.fusion, plan.fusion.node.op


class BodyTranslator:
    """The translator of nodes. Under a budget, inner loops leave when they reach it."""

    def __init__(self, code: NativeCode, *, has_budget: bool = False) -> None:
        self.code = code
        self.values: dict[Value, Any] = {}
        self.counters: dict[int, MutableCell] = {}
        """What counts firings, by the word that it is stored in."""
        self.tallies: dict[int, int] = {}
        """By an inner loop's number, its first word: a flag, then entries, trips and sides."""
        self.precomputed: dict[Node, Fetch | None] = {}
        """The calls that Python makes beforehand. `None` marks one that only others of them use."""
        self.links: dict[Node, Callable[[Call, list[Any]], None]] = {}
        """What gathers the outermost loop's results."""
        self._has_budget = has_budget
        self._repeats: dict[Node, Node] = {}
        self._sides: dict[tuple[Node, int], int] = {}
        self._inner: dict[Node, FramePlan] = {}
        self._cursors: dict[Value, Instr] = {}
        """The position of each `for` loop's cursor."""

    def open(self, plan: FramePlan) -> int:
        """Returns the first of the words that count the loop's sides."""
        fused, _ = fusion_of(plan)
        first = self._counters(len(fused.counted_sides))
        self._sides.update(zip(fused.counted_sides.items(), itertools.count(first)))
        self._inner.update(fused.inner)
        self._repeats.update(fused.redundancy.repeats)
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
        return {
            index: self.code.slots[node, index]
            for index, (new, old) in pairs
            if new.node is not old and not op.carries_order(index) and new.node not in self.links
        }

    def test(self, plan: FramePlan, state: list[Any], position: Instr) -> Instr:
        """A loop's test. A `for` loop is at this `position` in its items."""
        fused, op = fusion_of(plan)
        if isinstance(op, For):
            self._cursors.update({Value(g.parameters[op.cursor]): position for g in op.graphs})
        going = self.graph(op.test, state, [op.test.results[0], *fused.probed])[0]
        return self._truth((fused.node, "test"), going)

    def step(self, op: While, state: list[Any], slots: dict[int, Phi]) -> None:
        results = self.graph(op.step, state, op.step.results)
        for index, slot in slots.items():
            self.code.slots.assign(slot, results[index])

    @contextlib.contextmanager
    def carrying(self, slots: dict[int, Phi], given: list[Any]) -> Iterator[list[Any]]:
        """Gives the variables and invariants at the start of an iteration."""
        table, outer = self.code.slots, self.code.slots.carried
        table.carried = [*outer, *slots.values()]
        table.escaping.update(*(slot.roots for slot in slots.values()))
        try:
            yield [table.read(slots[i]) if i in slots else x for i, x in enumerate(given)]
        finally:
            table.carried = outer

    def graph(self, graph: Graph, arguments: Sequence[Any], roots: Sequence[Value]) -> list[Any]:
        self.values.update(zip(map(Value, graph.parameters), arguments, strict=True))
        return self.block(graph.body, roots)

    def block(self, nodes: Sequence[Node], roots: Sequence[Value]) -> list[Any]:
        readings = fusion.count_readings(nodes, [*roots, *map(Value, self._repeats.values())])
        for node in nodes:
            if self.precomputed.get(node, True) and not isinstance(node.op, Constant | Token):
                self._node(node, readings.get(node))
        return [*map(self.find, roots)]

    def _counters(self, number: int) -> int:
        code, first = self.code, self.code.word(number)
        for word in range(first, first + number):
            so_far = code.load_word(word)
            with code.in_prologue():
                self.counters[word] = code.ir.cell(so_far)
        return first

    def _count(self, word: int, amount: Instr | int = 1) -> None:
        self.code.ir.set(self.counters[word], self.code.ir.get(self.counters[word]) + amount)

    def _node(self, node: Node, readings: int | None) -> None:
        op, code = node.op, self.code
        place = code.place = f"{op.kind} at {node.source}"
        code.site = code.outline.numbers[node]
        try:
            fetch = self.precomputed.get(node)
            inputs = [] if fetch else [*map(self.find, node.inputs)]
            if fetch:
                outputs = [code.input(fetch)]
            elif isinstance(op, While):
                outputs = self._inner_loop(node, inputs)
            elif isinstance(op, Cond):
                outputs = self._branch(node, op, inputs)
            elif isinstance(op, Call):
                result = self._call(node, op, inputs)
                is_fused = fusion.may_stay_unstored(result, readings)
                outputs = [result if is_fused else arrays.settled(code, result)]
            else:
                raise NoNativeForm("it has no native form")
        except NoNativeForm as error:
            if error.node is None:
                error.args, error.node = (f"{place}: {error}",), node
            raise
        self.values.update(zip(node.outputs, outputs, strict=True))

    def _call(self, node: Node, op: Call, inputs: list[Any]) -> Any:
        code = self.code
        if node in self._repeats:
            return self.values[Value(self._repeats[node])]
        if node in self.links:
            self.links[node](op, inputs)
            return inputs[0]
        if syntax.is_note(op.kernel):
            return code.constant(None)
        if op.kernel is syntax.CONTINUES:
            return inputs[0]
        if op.kernel is syntax.CURRENT:
            return inputs[0].item(self._cursors[node.inputs[0]])
        if op.kernel is syntax.ADVANCE:
            has_more = self._cursors[node.inputs[0]] < inputs[0].count
            for flag in inputs[1:]:
                has_more &= ~self._truth(node, flag)
            return Scalar(bool, has_more)
        for value, given in zip(node.inputs, inputs, strict=True):
            if isinstance(given, Items) and given.is_iterator:
                # Native iterators keep no position, so only one loop may use each.
                if not isinstance(value.node.op, Call) or value.node.op.kernel.inert:
                    raise NoNativeForm("it shares an iterator")
                self.values[value] = Items(given.count, _used_up)

        def translate(chosen: list[Any]) -> Any:
            return CallSite(code, node).translate(forms.form_of(op.kernel), chosen)

        if op.kernel is syntax.DISPLAY:
            return translate(inputs)
        result = self._dispatch(node, inputs, translate)
        if isinstance(result, TaggedUnion):  # Its options may be of one kind.
            code.slots.assign(slot := code.slots[node, "merged"], result)
            return code.slots.read(slot)
        return result

    def _truth(self, key: Hashable, value: Any) -> Instr:
        holds: Instr = self._dispatch(key, [value], lambda x: truth(self.code, x[0])).value
        return holds

    def _dispatch(self, key: Hashable, inputs: list[Any], make: Callable[[list[Any]], Any]) -> Any:
        """Translate something once for each combination of kinds that its inputs may have."""
        mixed = {x.tag: x for x in inputs if isinstance(x, TaggedUnion)}
        if not mixed:
            return make(inputs)
        combinations = list(itertools.product(*(range(len(x.options)) for x in mixed.values())))
        if len(combinations) > _MAX_COMBINATIONS:
            raise NoNativeForm("its operands may have too many types")
        code, slot = self.code, self.code.slots[key]
        cases = [dict(zip(mixed, combination, strict=True)) for combination in combinations]

        def case(index: int) -> None:
            tags = cases[index]
            chosen = [x.options[tags[x.tag]] if isinstance(x, TaggedUnion) else x for x in inputs]
            code.slots.assign(slot, arrays.settled(code, make(chosen)))

        def matches(tags: dict[Instr, int]) -> Instr:
            holds = code.ir.constant(1, BIT)
            for tag, option in tags.items():
                holds &= tag.equals(option)
            return holds

        self._choose([*map(matches, cases[:-1])], case)
        return code.slots.read(slot)

    def _choose(self, tests: list[Instr], translate: Callable[[int], None]) -> None:
        """`if`s and an `else`. A case with no native form is left to the default path."""
        code, ir, errors = self.code, self.code.ir, []

        def attempt(index: int) -> None:
            block = ir.branch(ir.constant(1, BIT)).blocks[0]
            try:
                with ir.inside(block):
                    translate(index)
            except NoNativeForm as error:
                errors.append(error)
                block.clear()
                code.leave(code.outcome(str(error) if error.node else f"{code.place}: {error}"))

        with contextlib.ExitStack() as otherwise:
            for index, test in enumerate(tests):
                with ir.side(branch := ir.branch(test), True):
                    attempt(index)
                otherwise.enter_context(ir.side(branch, False))
            attempt(len(tests))
        if len(errors) > len(tests):
            raise errors[-1]

    def _branch(self, node: Node, op: Cond, inputs: list[Any]) -> list[Any]:
        slots = self.code.slots

        def side(index: int) -> list[Any]:
            if counter := self._sides.get((node, index)):
                self._count(counter)
            return self.graph(op.graphs[index], inputs[1:], op.graphs[index].results)

        def assign(index: int) -> None:
            for port, result in enumerate(side(index)):
                slots.assign(slots[node, port], result)

        is_taken = self._truth((node, "test"), inputs[0])
        if is_taken.known is not None:
            return side(is_taken.known)
        self._choose([~is_taken], assign)
        return [slots.read(slots[node, port]) for port in range(op.outputs)]

    def _inner_loop(self, node: Node, inputs: list[Any]) -> list[Any]:
        code, ir, plan = self.code, self.code.ir, self._inner[node]
        fused, op = fusion_of(plan)
        flag = self.tallies[code.outline.loops.index(plan)] = code.word()
        entries = self._counters(2)
        self.open(plan)
        slots, trips = self.variables(node, op), ir.cell(ir.constant(0))
        for index, slot in slots.items():
            code.slots.assign(slot, inputs[index])
        code.note_loop()
        fewest, most = 0.0, math.inf
        if isinstance(op, For):
            count = inputs[op.cursor].count
            fewest, most = 0 if op.has_broken else max(0, count.low), max(0, count.high)
        with ir.loop(fewest, most), self.carrying(slots, inputs) as state:
            position = ir.get(trips)
            position.low, position.high = 0, int(min(most, 2**62))
            going = self.test(plan, state, position)
            with ir.only_if(~going):
                oddity = self._oddity(fused, op) & code.load_word(flag, BIT)
                code.place = f"the loop at {node.source}"
                code.guard(oddity, "it ends on a NaN or at its cap")
            ir.break_if(~going)
            if self._has_budget:
                ir.guard(position >= code.load_word(Word.BUDGET, INT), ReturnCode.TOO_LONG)
            self.step(op, state, slots)
            ir.set(trips, position + 1)
        self._count(entries)
        self._count(entries + 1, ir.get(trips))
        return [code.slots.read(slots[i]) if i in slots else inputs[i] for i in range(op.outputs)]

    def _oddity(self, fused: Fusion, op: While) -> Instr:
        """A test for an ending that must be reported, which only the default path can do."""
        is_odd = self.code.ir.constant(0, BIT)
        if op.loop.capped:
            is_odd = self._truth((fused.node, "cap"), self.find(fused.operands[-1]))
        for value in map(self.find, [] if isinstance(op, For) else fused.operands):
            for tag, x in enumerate(value.options if isinstance(value, TaggedUnion) else [value]):
                if isinstance(x, Scalar) and x.dtype.kind == "f":
                    is_chosen = value.tag.equals(tag) if isinstance(value, TaggedUnion) else 1
                    is_odd |= x.value.differs(x.value) & is_chosen
        return is_odd


def _used_up(position: Instr) -> Any:
    raise NoNativeForm("it shares an iterator")
