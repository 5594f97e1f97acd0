"""The source of one native function, as it is being written.

The function takes the address of a block of 64-bit *words*, through which all data passes. It
never raises. Where an op might, a *guard* undoes the iteration's writes and returns, and the
default path runs that iteration. The source holds only our own names and numbers.
"""

import contextlib
import enum
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from dataflow.backends.native.values import (
    Array,
    ArrayLayout,
    DType,
    Fetch,
    Length,
    NativeType,
    NoNativeForm,
    OpaqueRef,
    Scalar,
    TaggedUnion,
    dense_strides,
    held_as,
    kind_of,
    kind_of_symbol,
    symbol,
)

JOURNAL_ENTRIES = 1 << 20
"""How many elements one iteration may overwrite."""

_MAX_KINDS = 4
_MAX_LITERAL = 64
_MAX_ELEMENTS = 1 << 23


class Word(enum.IntEnum):
    """The words that every block starts with."""

    ITERATION = 0
    LIMIT = 1
    BUDGET = 2
    WORK = 3
    ARENA = 4
    JOURNAL = 5


class ReturnCode(enum.IntEnum):
    """Why the function returned. A larger number stands for one of its `reasons`."""

    PAUSED = 0
    ENDED = 1
    """The test has failed, and the default path must end the loop, as that has effects."""
    FINISHED = 2
    """The test has failed, and its values are in the block."""
    TOO_LONG = 3


@dataclass(frozen=True)
class Input:
    """A value that a native function reads from its block, and how to fetch it from Python."""

    word: int
    kind: NativeType
    fetch: Fetch


@dataclass(frozen=True)
class Buffer:
    """A place in the arena, for the result of one op."""

    offset: int
    dtype: DType
    shape: tuple[int, ...]


@dataclass
class Phi:
    """Where values from several places meet: one local for each kind, and a tag."""

    name: str
    kinds: list[NativeType] = field(default_factory=list)

    def local(self, index: int) -> str:
        return f"{self.name}_{index}"


class Code:
    """One attempt at the source. `slots` outlasts it: attempts go on until none gains a kind."""

    def __init__(self, state: list[Any], slots: dict[Hashable, Phi]) -> None:
        self.state = state
        self.slots = slots
        self.has_grown = False
        self.prologue: list[str] = []
        self.lines: list[str] = []
        self.depth = 1
        self.words = len(Word)
        self.inputs: list[Input] = []
        self.buffers: list[Buffer] = []
        self.arena_size = 0
        self.carried: list[Phi] = []
        """The variables of the loops around the present line."""
        self.reasons = [outcome.name for outcome in ReturnCode]
        self.writes = False
        """It overwrites elements, and so needs a journal of their old values."""
        self.place = ""
        """The op that is being written, in words for the user."""
        self.work = 0
        """The cost of the body that is being written, in about the time of one scalar op."""
        self._names = 0

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(header)
        self.depth += 1
        try:
            self.line("pass")
            yield
        finally:
            self.depth -= 1

    def name(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def let(self, text: str) -> str:
        name = self.name()
        self.line(f"{name} = {text}")
        return name

    def word(self, count: int = 1) -> int:
        self.words += count
        return self.words - count

    def leave(self, why: ReturnCode | str) -> str:
        """The statement that returns, with the present iteration undone."""
        if isinstance(why, str) and why not in self.reasons:
            self.reasons.append(why)
        number = self.reasons.index(why) if isinstance(why, str) else int(why)
        return f"return undo(journal, logged, {number})"

    def guard(self, trouble: str, what: str) -> None:
        self.line(f"if {trouble}: {self.leave(f'{self.place}: {what}')}")

    def input(self, fetch: Fetch) -> Scalar | OpaqueRef | Array:
        try:
            kind = kind_of(fetch(self.state))
        except Exception as error:
            raise NoNativeForm("a value that it reads is missing") from error
        word, name = self.word(), self.name()
        self.inputs.append(Input(word, kind, fetch))
        self.prologue.append(f"{name} = {load_word(kind, word)}")
        return symbol(kind, name, fetch)

    def constant(self, value: Any) -> Any:
        """Most constants are data, so that another tolerance or count needs no other code."""
        if value is None:
            return OpaqueRef(type(None), "0", lambda _: None)
        if type(value) is tuple:
            return tuple(map(self.constant, value))
        if type(value) is slice:
            return slice(*self.constant((value.start, value.stop, value.step)))
        if type(value) is bool:
            return Scalar(bool, str(value))
        if kind_of(value) is not int:
            return self.input(lambda _: value)
        is_small = abs(value) <= _MAX_LITERAL
        return Scalar(
            int, f"int64({value})" if is_small else self.input(lambda _: value).text, value
        )

    def slot(self, key: Hashable) -> Phi:
        return self.slots.setdefault(key, Phi(f"s{len(self.slots)}"))

    def admit(self, slot: Phi, kind: NativeType) -> int:
        if kind not in slot.kinds:
            if len(slot.kinds) == _MAX_KINDS:
                raise NoNativeForm("a variable keeps changing its type or its shape")
            slot.kinds.append(kind)
            self.has_grown = True
        return slot.kinds.index(kind)

    def assign(self, slot: Phi, value: Any) -> None:
        options = value.options if isinstance(value, TaggedUnion) else (value,)
        for tag, option in enumerate(options):
            index = self.admit(slot, kind_of_symbol(option))
            text = f"{slot.local(index)} = {option.text}; {slot.name} = {index}"
            self.line(f"if {value.tag} == {tag}: {text}" if len(options) > 1 else text)

    def read(self, slot: Phi) -> Any:
        """A copy of the slot's value, which later assignments leave alone."""
        options = tuple(symbol(k, self.let(slot.local(i))) for i, k in enumerate(slot.kinds))
        return options[0] if len(options) == 1 else TaggedUnion(self.let(slot.name), options)

    def allocate(self, dtype: DType, shape: tuple[Length, ...], bounds: tuple[int, ...]) -> Array:
        """An op's earlier results live on only in loop variables, so it avoids just those."""
        array = Array(dtype, shape, bounds, strides=dense_strides(bounds))
        if array.size > _MAX_ELEMENTS:
            raise NoNativeForm("its arrays are too large for an iteration to fit in a slice")
        held = [
            slot.local(index)
            for slot in self.carried
            for index, kind in enumerate(slot.kinds)
            if isinstance(kind, ArrayLayout) and kind.dtype == dtype
        ]
        # The padding keeps equal indexes of two buffers from competing for a cache line.
        size = array.size * dtype.itemsize // 64 * 64 + 192
        name = array.text = self.let(f"arena + {self.arena_size}")
        if held:
            is_taken = " | ".join(f"is_within({address}, {name}, {size})" for address in held)
            self.line(f"while {is_taken}: {name} += {size}")
        for _ in range(len(held) + 1):
            self.buffers.append(Buffer(self.arena_size, dtype, bounds))
            self.arena_size += size
        return array


def load_word(kind: NativeType, word: int) -> str:
    dtype = held_as(kind)
    if dtype.kind == "f":
        return f"{dtype.name}(load_float64(block, {word}))"
    return f"load_int64(block, {word})" + (" != 0" if dtype.kind == "b" else "")


def store_word(kind: NativeType, word: int, text: str) -> str:
    name = "float64" if held_as(kind).kind == "f" else "int64"
    return f"store_{name}(block, {word}, {name}({text}))"
