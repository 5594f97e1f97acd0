"""Writes a frame as one native function, for the kinds of values that it holds now."""

import operator
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from dataflow.backends.native import iteration
from dataflow.backends.native.bodies import MAX_WORK, NativeBodyWriter, fusion_of
from dataflow.backends.native.code import (
    Buffer,
    Code,
    Input,
    Phi,
    ReturnCode,
    Word,
    load_word,
    store_word,
)
from dataflow.backends.native.values import NativeType, NoNativeForm, held_as, kind_of
from dataflow.graph.nodes import Compound, For, Node, Value
from dataflow.scheduler.steps import FramePlan

_WORK_PER_CALL = MAX_WORK // 4
_MAX_LINES = 3000


@dataclass(frozen=True)
class BlockField:
    """A slot's two words in the block: its tag, then its value."""

    word: int
    kinds: list[NativeType]


@dataclass(frozen=True, eq=False)
class NativeProgram:
    """A function's source, and the meaning of the words in its block."""

    source: str
    words: int
    inputs: list[Input]
    variables: dict[int, BlockField]
    """Those that the loop rebinds, by position."""
    probed: list[BlockField | int]
    """What a sample reports besides the variables, or its position in the state."""
    cursor: int | None
    sides: slice
    tallies: dict[FramePlan, int]
    buffers: list[Buffer]
    arena_size: int
    reasons: list[str]
    writes: bool


def write_program(plan: FramePlan, state: list[Any]) -> NativeProgram:
    """Raises `NoNativeForm` if every iteration would meet something that has no native form."""
    slots: dict[Hashable, Phi] = {}
    while True:
        code = Code(state, slots)
        program = _write(code, plan)
        if len(code.lines) > _MAX_LINES:
            raise NoNativeForm("it is too large to compile")
        if not code.has_grown:
            return program


def _write(code: Code, plan: FramePlan) -> NativeProgram:
    fusion, op = fusion_of(plan)
    writer, cursor = NativeBodyWriter(code), op.cursor if isinstance(op, For) else None
    first_side, slots = writer.open(plan), writer.variables(fusion.node, op)
    code.place = f"the loop at {fusion.node.source}"
    variables, given = {}, list[Any]()
    for index, value in enumerate(code.state):
        if index in slots:
            code.admit(slots[index], kind_of(value))
            variables[index] = BlockField(code.word(2), slots[index].kinds)
            given.append(None)
        elif index == cursor:
            given.append(iteration.remaining(code, lambda state: state[cursor][0]))
        else:
            given.append(code.input(operator.itemgetter(index)))
    code.has_grown = False  # Nothing has been written with fewer kinds than these.

    positions = {Value(node): index for index, node in enumerate(op.test.parameters)}
    probed: list[BlockField | int] = []
    with writer.loop(slots, given) as state:
        code.line("logged = 0; work = 0")
        going = writer.test(plan, state, "i")
        if cursor is not None or not all(map(_leaves_no_trace, op.test.body)):
            code.line(f"if not {going}: {code.leave(ReturnCode.ENDED)}")
        with code.block(f"if (not {going}) | (i >= limit) | (total > last):"):
            for index, value in enumerate(fusion.probed):
                if value in positions:
                    probed.append(positions[value])
                    continue
                slot, has_grown = code.slot(("probed", index)), code.has_grown
                code.assign(slot, writer.find(value))
                code.has_grown = has_grown  # Only the next lines read it.
                probed.append(port := BlockField(code.word(2), slot.kinds))
                _store(code, slot, port)
            code.line(f"if not {going}: {code.leave(ReturnCode.FINISHED)}")
            code.line(code.leave(ReturnCode.PAUSED))
        writer.step(op, state, slots)
        # The block always describes the start of an iteration, so any line may return.
        code.line("i += 1; total += work")
        for index, slot in slots.items():
            _store(code, slot, variables[index])
        for word, name in _running_words(writer).items():
            code.line(store_word(int, word, name))

    prologue = _prologue(code, writer, {slots[i].name: port for i, port in variables.items()})
    return NativeProgram(
        source="\n".join(["def run(block):", *(f"    {text}" for text in prologue), *code.lines]),
        words=code.words,
        inputs=code.inputs,
        variables=variables,
        probed=probed,
        cursor=cursor,
        sides=slice(first_side, first_side + len(fusion.counted_sides)),
        tallies=writer.tallies,
        buffers=code.buffers,
        arena_size=code.arena_size,
        reasons=code.reasons,
        writes=code.writes,
    )


def _leaves_no_trace(node: Node) -> bool:
    """Whether it neither writes nor adds to a count of firings."""
    return not isinstance(node.op, Compound) and not getattr(node.op, "written", ())


def _running_words(writer: NativeBodyWriter) -> dict[int, str]:
    counters = {word: f"c{word}" for word in writer.counters}
    return {int(Word.ITERATION): "i", int(Word.WORK): "total", **counters}


def _store(code: Code, slot: Phi, port: BlockField) -> None:
    for index, kind in enumerate(slot.kinds):
        text = store_word(kind, port.word + 1, slot.local(index))
        if len(slot.kinds) > 1:
            text = f"if {slot.name} == {index}: {text}; {store_word(int, port.word, slot.name)}"
        code.line(text)


def _prologue(code: Code, writer: NativeBodyWriter, ports: dict[str, BlockField]) -> list[str]:
    fixed = {int(w): w.name.lower() for w in (Word.LIMIT, Word.BUDGET, Word.ARENA, Word.JOURNAL)}
    names = fixed | _running_words(writer)
    lines = [f"{name} = {load_word(int, word)}" for word, name in names.items()]
    lines.append(f"logged = 0; last = total + {_WORK_PER_CALL}")
    for slot in code.slots.values():
        port = ports.get(slot.name)
        lines.append(f"{slot.name} = {load_word(int, port.word) if port else 'int64(0)'}")
        for index, kind in enumerate(slot.kinds):
            zero = "False" if held_as(kind).kind == "b" else f"{held_as(kind).name}(0)"
            lines.append(
                f"{slot.local(index)} = {load_word(kind, port.word + 1) if port else zero}"
            )
    return lines + code.prologue
