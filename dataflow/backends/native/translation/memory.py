"""The memory of a native function: buffers for results, and the journal that undoes writes."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from dataflow.backends.native.ir.builder import ADDRESS, BIT, INT, NOTHING
from dataflow.backends.native.ir.instructions import Instr, MachineType, MutableCell, Opcode
from dataflow.backends.native.kinds import DType, NoNativeForm
from dataflow.backends.native.translation.code import Code, Precedents, ReturnCode, Word
from dataflow.backends.native.translation.dependence import Accesses
from dataflow.backends.native.translation.slots import Phi, SlotTable
from dataflow.backends.native.translation.symbols import MemoryRoot, PerAxis, Stored

JOURNAL_BYTES = 64 << 20
"""How much one iteration may overwrite, if a guard can follow."""

_MAX_BUFFER_BYTES = 1 << 36
_MAX_VARYING_BYTES = 1 << 28
_FOOTER_WORDS = 4
"""After a saved row come its address, its length, its stride and the size of an element."""
UNITS = {1: MachineType.BYTE, 2: MachineType.SHORT, 4: MachineType.HALF_INT, 8: INT}


@dataclass(frozen=True, eq=False)
class Buffer:
    """Memory for the result of one op. Its address is in a word of the block."""

    root: MemoryRoot
    word: int
    dtype: DType
    shape: tuple[int, ...]
    """The most that the lengths can be."""
    order: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class NativeCode(Code):
    """The function that is being translated, with its slots and its memory."""

    def __init__(
        self,
        state: Sequence[object],
        precedents: Precedents,
        phis: dict[Hashable, Phi],
        *,
        is_loop: bool,
    ) -> None:
        super().__init__(state, precedents)
        self.is_loop = is_loop
        self.slots = SlotTable(self.ir, phis)
        self.buffers: list[Buffer] = []
        self.accesses = Accesses()
        self._writes: list[frozenset[MemoryRoot] | None] = []
        self._overwritten: list[Stored] = []
        self._logged = MutableCell(INT)
        self._forgetting: list[Instr] = []

    def allocate(self, dtype: DType, shape: PerAxis, order: Sequence[int] | None = None) -> Stored:
        """An op's earlier results live on only in loop variables, so it avoids just those."""
        ir, root = self.ir, MemoryRoot(self.key(), is_buffer=True)
        order = tuple(range(len(shape)) if order is None else order)
        holders, bounds = self.slots.holders(root), tuple(length.high for length in shape)
        copies = [Buffer(root, self.word(), dtype, bounds, order) for _ in range(len(holders) + 1)]
        is_fixed = all(length.known is not None for length in shape)
        if copies[0].size > (_MAX_BUFFER_BYTES if is_fixed else _MAX_VARYING_BYTES):
            raise NoNativeForm("the size of its result is not known to be within bounds")
        self.buffers += copies
        ir.emit(Opcode.ALLOCATE, NOTHING, detail=root)
        address = self.load_word(copies[-1].word, ADDRESS)
        for buffer in copies[:-1]:
            start, is_taken = self.load_word(buffer.word, ADDRESS), ir.constant(0, BIT)
            for held in holders:
                distance = ir.convert(held, INT) - ir.convert(start, INT)
                is_taken |= (distance >= 0) & (distance < buffer.size)
            address = is_taken.select(address, start)
        return Stored(dtype, shape, address, self.dense_strides(shape, order), frozenset([root]))

    def dense_strides(self, shape: PerAxis, order: Sequence[int]) -> PerAxis:
        inner = {axis: order[place + 1 :] for place, axis in enumerate(order)}
        return tuple(self.ir.product(shape[a] for a in inner[axis]) for axis in range(len(shape)))

    def note_loop(self) -> None:
        """A loop begins, whose later trips may come after any write."""
        self._writes.append(None)

    def version(self, array: Stored) -> int:
        """A number that goes up wherever an array may change."""
        is_own = is_fresh(array)
        return sum(x is None or not (is_own and x.isdisjoint(array.roots)) for x in self._writes)

    def may_change_later(self, array: Stored) -> bool:
        """Whether a later iteration may write into it. Ask once all of one is translated."""
        return any(self.may_overlap(array, target) for target in self._overwritten)

    def commit(self) -> None:
        """No guard undoes the writes that came before this."""
        self.ir.set(self._logged, self.ir.constant(0))
        self._forgetting = self.ir.branch(self.ir.constant(1, BIT)).blocks[0]

    def save(self, target: Stored) -> None:
        """Put an array's elements into the journal, unless they are new since the last commit."""
        self._writes.append(target.roots)
        ir, view = self.ir, (target.address, target.dtype, target.shape, target.strides)
        if is_fresh(target) or ir.recall(view):
            return
        ir.remember(view, True)
        self._overwritten.append(target)
        fields = [ir.convert(target.address, INT), *target.shape, *target.strides]
        fields = [value for value in fields if value.known is None]
        latest = [MutableCell(INT) for _ in fields]
        with ir.inside(self._forgetting, is_apart=True):
            ir.set(latest[0], ir.constant(0))
        with ir.inside(ir.emit(Opcode.JOURNAL, NOTHING, blocks=([],)).blocks[0]):
            # An inner loop that keeps writing to one place saves it only once.
            is_other = ir.constant(0, BIT)
            for cell, value in zip(latest, fields, strict=True):
                is_other |= ir.get(cell).differs(value)
                ir.set(cell, value)
            with ir.only_if(is_other):
                axes = [axis for axis in target.order if target.shape[axis].known != 1]
                self._save_rows(target, target.address, axes)

    def _save_rows(self, target: Stored, address: Instr, axes: list[int]) -> None:
        ir, size, zero = self.ir, target.dtype.itemsize, self.ir.constant(0)
        length, stride = ir.constant(1), zero
        if axes:
            length, stride = target.shape[axes[0]], target.strides[axes[0]]
        if len(axes) > 1:
            with ir.count(zero, length) as index:
                self._save_rows(target, ir.offset(address, index * stride * size), axes[1:])
            return
        start, padded = ir.get(self._logged), (length * size + 7) & -8
        ir.set(self._logged, end := start + padded + 8 * _FOOTER_WORDS)
        with ir.only_if(end > JOURNAL_BYTES):
            ir.set(self._logged, start)
            self.leave(ReturnCode.TOO_LONG)
        row = ir.offset(self.load_word(Word.JOURNAL, ADDRESS), start)
        if stride.known == 1 or not axes:
            ir.emit(Opcode.COPY, NOTHING, row, address, length * size, touches=target.roots)
        else:
            with ir.count(zero, length) as i:
                ends = ir.offset(row, i * size), ir.offset(address, i * stride * size)
                ir.emit(Opcode.COPY, NOTHING, *ends, ir.constant(size), touches=target.roots)
        for place, value in enumerate([address, length, stride * size, ir.constant(size)]):
            ir.store(ir.offset(row, padded), place, value)

    def undo(self) -> None:
        """Put back all that was saved since the last commit, latest first."""
        ir, journal = self.ir, self.load_word(Word.JOURNAL, ADDRESS)
        with ir.loop(0, math.inf):
            ir.break_if((end := ir.get(self._logged)).equals(0))
            footer = ir.offset(journal, end - 8 * _FOOTER_WORDS)
            address = ir.load(ADDRESS, footer, 0)
            length, stride, size = (ir.load(INT, footer, place) for place in (1, 2, 3))
            ir.set(self._logged, start := end - 8 * _FOOTER_WORDS - ((length * size + 7) & -8))
            with ir.count(ir.constant(0), length) as i:
                saved = ir.offset(journal, start + i * size)
                ir.emit(Opcode.COPY, NOTHING, ir.offset(address, i * stride), saved, size)


def is_fresh(array: Stored) -> bool:
    """Whether it was made since the last commit. A loop's variable always has an input's root."""
    return all(root.is_buffer for root in array.roots)
