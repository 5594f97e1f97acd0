"""Makes a native program of a loop or of a run of calls, for the kinds of value that it has now."""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from dataflow.backends.native import gathering, invariants
from dataflow.backends.native.bodies import BodyTranslator, fusion_of
from dataflow.backends.native.gathering import GatheredRows
from dataflow.backends.native.ir import passes
from dataflow.backends.native.ir.builder import BIT, INT
from dataflow.backends.native.ir.emission import emit
from dataflow.backends.native.ir.instructions import Instr, MutableCell, Opcode, walk
from dataflow.backends.native.kinds import NativeType, NoNativeForm
from dataflow.backends.native.translation import iteration
from dataflow.backends.native.translation.code import (
    AssumedRange,
    Input,
    Precedents,
    ReturnCode,
    Word,
)
from dataflow.backends.native.translation.dependence import Slabs, is_temporary
from dataflow.backends.native.translation.memory import Buffer, NativeCode
from dataflow.backends.native.translation.slots import Phi
from dataflow.backends.native.translation.symbols import MemoryRoot, TaggedUnion, field_types
from dataflow.graph.nodes import Compound, For, Node, Value
from dataflow.ops.base import Call, Constant
from dataflow.ops.library.syntax import Missing
from dataflow.scheduler.steps import FramePlan

MAX_NANOSECONDS = 25_000_000
"""An iteration that takes more would hold up a pause. Its inner loops then run on their own."""
TOO_LONG = "one iteration is too long for a slice, or passes the budget"

_QUICK_NANOSECONDS = 100_000
_MAX_INSTRUCTIONS = 40_000
_MAX_ATTEMPTS = 40
_PADDING = 192
"""Between buffers, so that equal indexes of two do not compete for a place in the cache."""


@dataclass(frozen=True)
class BlockField:
    """A slot's words in the block: its tag, then the fields of that kind."""

    word: int
    kinds: list[NativeType]


ResultPlace = BlockField | int | tuple["ResultPlace", ...]
"""Where a result is. A number is a position in a loop's state."""


@dataclass(frozen=True)
class LoopLayout:
    """What the words of a loop's block mean."""

    variables: dict[int, BlockField] = field(default_factory=dict)
    """Those that the loop rebinds, by position."""
    cursor: int | None = None
    sides: slice = field(default_factory=lambda: slice(0))
    tallies: dict[int, int] = field(default_factory=dict)
    has_budget: bool = False
    gathered: dict[int, GatheredRows] = field(default_factory=dict)
    """For the variables that gather a scan's or a map's results, by position."""
    counters: Sequence[int] = ()
    slabs: Sequence[Slabs] = ()
    """With any, threads may share the iterations."""
    iterations_per_slice: int = 0
    """How many are sure to fit into one, if none of them can stop short."""


@dataclass(frozen=True, eq=False)
class NativeProgram:
    """A function's source, what it assumes, and the meaning of the words in its block."""

    source: str
    words: int
    inputs: list[Input]
    ranges: list[AssumedRange]
    conditions: list[Callable[[Sequence[Any]], bool]]
    disjoint: list[tuple[Hashable, Hashable]]
    locks: list[Callable[[Sequence[Any]], Any]]
    results: list[ResultPlace]
    """Those of the calls, or what a loop's sample needs."""
    loop: LoopLayout
    kept: list[Buffer]
    """The buffers that Python may get. Each is an array of its own."""
    scratch: dict[int, int]
    """The others: an offset in the arena for each one's word."""
    arena_size: int
    reasons: list[str]
    has_journal: bool
    wants_helpers: bool


def translate_calls(
    nodes: Sequence[Node],
    inputs: Sequence[Value],
    results: Sequence[Value],
    values: Sequence[Any],
    precedents: Precedents,
) -> NativeProgram:
    """Raises `NoNativeForm`, as a rule with the node at fault."""

    def attempt(code: NativeCode) -> Callable[[], NativeProgram]:
        translator = BodyTranslator(code)
        for index, value in enumerate(inputs):
            if not isinstance(value.node.op, Constant):
                translator.values[value] = code.input(operator.itemgetter(index), ("input", index))
        code.commit()
        symbols = translator.block(nodes, results)
        ports = [_export(code, ("result", i), x) for i, x in enumerate(symbols)]

        def finish() -> NativeProgram:
            passes.drop_needless_journals(code.ir.body)
            code.commit()
            code.leave(ReturnCode.FINISHED)
            return _assemble(code, ports, LoopLayout())

        return finish

    return _settle(attempt, values, precedents, is_loop=False)


def translate_loop(
    plan: FramePlan, state: list[Any], taken: int, precedents: Precedents, *, has_budget: bool
) -> NativeProgram:
    """For a loop that has made `taken` iterations.

    Raises `NoNativeForm` if every iteration would meet something that has no native form.
    """
    return _settle(
        lambda code: _LoopTranslator(code, plan, has_budget).translate(taken),
        state,
        precedents,
        is_loop=True,
    )


def _settle(
    attempt: Callable[[NativeCode], Callable[[], NativeProgram]],
    state: Sequence[Any],
    precedents: Precedents,
    *,
    is_loop: bool,
) -> NativeProgram:
    """Translate until the slots hold no new kind."""
    phis: dict[Hashable, Phi] = {}
    for _ in range(_MAX_ATTEMPTS):
        code = NativeCode(state, precedents, phis, is_loop=is_loop)
        finish = attempt(code)
        if sum(1 for _ in walk(code.ir.body)) > _MAX_INSTRUCTIONS:
            raise NoNativeForm("it is too large to compile")
        if not code.slots.is_stale:
            return finish()
    raise NoNativeForm("its variables keep changing their types or their shapes")


def _port(code: NativeCode, phi: Phi) -> BlockField:
    return BlockField(code.word(1 + max(len(field_types(x)) for x in phi.kinds)), phi.kinds)


def _store(code: NativeCode, phi: Phi, port: BlockField) -> None:
    value = code.slots.read(phi)
    tag = value.tag if isinstance(value, TaggedUnion) else code.ir.constant(0)
    code.store_word(port.word, tag)
    for index, option in enumerate(value.options if isinstance(value, TaggedUnion) else [value]):
        with code.ir.only_if(tag.equals(index)):
            code.store_fields(port.word + 1, option, phi.kinds[index])


def _export(code: NativeCode, key: Hashable, symbol: Any) -> ResultPlace:
    """Put a value where Python can read it."""
    if type(symbol) is tuple:
        return tuple(_export(code, (key, index), item) for index, item in enumerate(symbol))
    code.slots.assign(phi := code.slots[key], symbol)
    _store(code, phi, port := _port(code, phi))
    code.slots.escaping |= phi.roots
    return port


def _assemble(
    code: NativeCode,
    results: list[ResultPlace],
    loop: LoopLayout,
) -> NativeProgram:
    ir, roots = code.ir, code.slots.escaping
    opcodes = {instr.opcode for instr in walk(ir.body)}
    if Opcode.JOURNAL in opcodes:
        with ir.inside(ir.epilogue, is_apart=True):
            code.undo()
    passes.remove_unused([ir.prologue, ir.body, ir.epilogue])
    scratch = [buffer for buffer in code.buffers if buffer.root not in roots]
    sizes: dict[Hashable, int] = {x.root: x.size // 64 * 64 + _PADDING for x in scratch}
    offsets = passes.place_buffers(ir.body, sizes)
    return NativeProgram(
        source=emit(ir),
        words=code.words,
        inputs=[*code.inputs.values()],
        ranges=[*code.ranges.values()],
        conditions=code.conditions,
        disjoint=[*code.disjoint],
        locks=code.locks,
        results=results,
        loop=loop,
        kept=[buffer for buffer in code.buffers if buffer.root in roots],
        scratch={x.word: offsets[x.root] for x in scratch if x.root in offsets},
        arena_size=max((offset + sizes[root] for root, offset in offsets.items()), default=0),
        reasons=code.reasons,
        has_journal=Opcode.JOURNAL in opcodes,
        wants_helpers=Opcode.PARALLEL in opcodes and not code.calls_blas,
    )


class _LoopTranslator:
    """One attempt at a loop. Wherever it returns, its block describes the start of an iteration."""

    def __init__(self, code: NativeCode, plan: FramePlan, has_budget: bool) -> None:
        self._code, self._plan, self._has_budget = code, plan, has_budget
        self._body = BodyTranslator(code, has_budget=has_budget)
        self._fusion, self._op = fusion_of(plan)
        self._cursor = self._op.cursor if isinstance(self._op, For) else None
        self._gathered: dict[int, GatheredRows] = {}
        for node, index in gathering.links_of(self._op).items():
            self._body.links[node] = functools.partial(self._gather, index)
        self._position: Instr
        self._slots = self._body.variables(self._fusion.node, self._op)
        self._ports: dict[int, BlockField] = {}
        is_counted = self._cursor is not None and not self._body.links
        self._carries_nothing = is_counted and all(is_temporary(self._op, x) for x in self._slots)

    def translate(self, taken: int) -> Callable[[], NativeProgram]:
        code, ir, body = self._code, self._code.ir, self._body
        first_side = body.open(self._plan)
        code.place = f"the loop at {self._fusion.node.source}"
        body.precomputed = invariants.fetches(self._fusion, code.outline)
        given = [self._enter(index, taken) for index in range(len(self._op.test.parameters))]
        done, spent = ir.cell(code.load_word(Word.ITERATION)), MutableCell(INT)
        with ir.loop(0, math.inf), body.carrying(self._slots, given) as state:
            code.commit()
            ir.set(spent, ir.constant(0))
            position = self._position = ir.get(done)
            position.low, position.high = 0, 2**62
            iteration = ir.branch(ir.constant(1, BIT)).blocks[0]
            with ir.inside(iteration):
                probed = self._test(state, position)
                tested = len(iteration)
                body.step(self._op, state, self._slots)
            ir.set(done, position + 1)
            for word, cell in body.counters.items():
                code.store_word(word, ir.get(cell))
        with ir.inside(ir.epilogue, is_apart=True):
            code.store_word(Word.ITERATION, ir.get(done))
            for index, port in self._ports.items():
                _store(code, self._slots[index], port)

        def finish() -> NativeProgram:
            least, most = passes.duration(iteration)
            if self._plan.is_map and most > _QUICK_NANOSECONDS:
                raise NoNativeForm("its iterations may be slow enough to run on several threads")
            if least > MAX_NANOSECONDS:
                raise NoNativeForm(TOO_LONG)
            is_sure = most <= MAX_NANOSECONDS and not passes.has_guard(iteration[tested:])
            if most > MAX_NANOSECONDS:
                passes.meter(ir, iteration, spent, MAX_NANOSECONDS, ReturnCode.TOO_LONG)
            passes.drop_needless_journals(iteration)
            may_share = self._carries_nothing and not (code.locks or _uses_threads(code))
            layout = LoopLayout(
                variables=self._ports,
                cursor=self._cursor,
                sides=slice(first_side, first_side + len(self._fusion.counted_sides)),
                tallies=body.tallies,
                has_budget=self._has_budget,
                gathered=self._gathered,
                counters=[*body.counters],
                slabs=code.accesses.slabs(code.array_keys) if may_share else (),
                iterations_per_slice=int(MAX_NANOSECONDS / most) if is_sure else 0,
            )
            return _assemble(code, probed, layout)

        return finish

    def _enter(self, index: int, taken: int) -> Any:
        """The symbol of an invariant. A variable goes into its slot instead."""
        code, key, fetch = self._code, ("state", index), operator.itemgetter(index)
        if index == self._cursor:
            return iteration.remaining(code, lambda state: state[index][0], taken)
        if index not in self._slots:
            return code.input(fetch, key)
        phi, root = self._slots[index], MemoryRoot(key, is_buffer=False)
        code.slots.admit(phi, code.kind_for(key, code.state[index]), frozenset([root]))
        if self._carries_nothing:  # So that a thread can tell whether it has assigned to it.
            code.slots.admit(phi, Missing, frozenset())
        code.origins[key] = fetch
        port = self._ports[index] = _port(code, phi)
        for option, kind in enumerate(phi.kinds):
            code.slots.put(
                phi, code.load_word(port.word), option, code.load_fields(port.word + 1, kind)
            )
        return None

    def _gather(self, index: int, link: Call, inputs: list[Any]) -> None:
        self._gathered[index] = gathering.gather(self._code, link, inputs, self._position)

    def _test(self, state: list[Any], position: Instr) -> list[ResultPlace]:
        """Returns where the values are that a sample reports besides the variables."""
        code, test = self._code, self._op.test
        going = self._body.test(self._plan, state, position)
        if self._cursor is not None or not all(map(_leaves_no_trace, test.body)):
            code.ir.guard(~going, ReturnCode.ENDED)
        is_due = position >= code.load_word(Word.LIMIT)
        positions = {Value(node): index for index, node in enumerate(test.parameters)}
        with code.ir.only_if(~going | is_due | (code.is_interrupted() & (position > 0))):
            probed = [
                positions[x] if x in positions else _export(code, ("probed", i), self._body.find(x))
                for i, x in enumerate(self._fusion.probed)
            ]
            code.ir.guard(~going, ReturnCode.FINISHED)
            code.leave(ReturnCode.PAUSED)
        return probed


def _uses_threads(code: NativeCode) -> bool:
    return code.calls_blas or any(x.opcode is Opcode.PARALLEL for x in walk(code.ir.body))


def _leaves_no_trace(node: Node) -> bool:
    """Whether it neither writes nor adds to a count of firings."""
    return not isinstance(node.op, Compound) and not getattr(node.op, "written", ())
