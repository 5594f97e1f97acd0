"""One attempt at a native function: its IR, its block of words, and what it assumes.

The function takes the address of a block of 64-bit *words*, through which all data passes. It
never raises. Where an op might, a *guard* undoes the writes since the last commit and returns, and
the default path does that work.
"""

import contextlib
import enum
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dataflow.backends.native.ir.builder import ADDRESS, BIT, DOUBLE, INT, IRBuilder
from dataflow.backends.native.ir.instructions import Instr, MachineType, Opcode
from dataflow.backends.native.ir.intervals import Interval
from dataflow.backends.native.kinds import (
    NUMBERS,
    ArrayLayout,
    Fetch,
    NativeType,
    NoNativeForm,
    kind_of,
)
from dataflow.backends.native.outlines import NodeOutline
from dataflow.backends.native.translation.symbols import (
    MemoryRoot,
    OpaqueRef,
    Scalar,
    Stored,
    field_types,
    fields_of,
    from_fields,
    integer,
)

_MAX_LITERAL = 64
_ORDINARY: Interval = 0, 2**31 - 1
"""Integers that start out so are assumed to stay so, which spares most checks for overflow."""
_SHAPES_BEFORE_ANY = 2


class Word(enum.IntEnum):
    """The words that every block starts with."""

    ITERATION = 0
    LIMIT = 1
    BUDGET = 2
    INTERRUPT = 3
    """The address of a word that is not 0 when the function should return."""
    TEAM = 4
    JOURNAL = 5
    TROUBLE = 6
    """A part of a parallel loop sets it in place of returning."""


class ReturnCode(enum.IntEnum):
    """Why the function returned. A larger number stands for one of its `reasons`."""

    PAUSED = 0
    ENDED = 1
    """The test has failed, and the default path must end the loop, as that has effects."""
    FINISHED = 2
    """The results are in the block."""
    TOO_LONG = 3


@dataclass(frozen=True)
class Input:
    """A value that a native function reads from its block, and how to fetch it from Python."""

    key: Hashable
    word: int
    kind: NativeType
    fetch: Fetch


@dataclass
class AssumedRange:
    """Some integers of Python's lie in an interval, or the code does not serve."""

    key: Hashable
    fetch: Callable[[Sequence[Any]], Iterable[int]]
    interval: Interval
    tightest: Interval | None
    """What the interval becomes if an index needs it. `None` if it is known to change."""


@dataclass
class Precedents:
    """What earlier programs for the same nodes assumed. One that did not last is not repeated."""

    intervals: dict[Hashable, Interval | None] = field(default_factory=dict)
    layouts: dict[Hashable, list[ArrayLayout]] = field(default_factory=dict)

    def interval(self, key: Hashable, present: Interval) -> Interval | None:
        if self.intervals.get(key, present) != present:
            self.intervals[key] = None
        return self.intervals.get(key, present)

    def layout(self, key: Hashable, present: ArrayLayout) -> ArrayLayout:
        """From its third shape on, an array gets code for lengths up to the next power of two."""
        seen = self.layouts.setdefault(key, [])
        seen[:] = [*(x for x in seen if x.is_like(present) and x.shape != present.shape), present]
        del seen[: -_SHAPES_BEFORE_ANY - 1]
        if len(seen) <= _SHAPES_BEFORE_ANY:
            return present
        for other in seen:
            present = present.joined(other)
        lengths = enumerate(present.shape)
        shape = (1 << (n - 1).bit_length() if axis in present.varying else n for axis, n in lengths)
        return replace(present, shape=tuple(shape))


class Code:
    """The function that is being translated, for the values in `state`, which has a `StateEnd`."""

    def __init__(self, state: Sequence[Any], precedents: Precedents) -> None:
        self.state, self.precedents = state, precedents
        self.outline: NodeOutline = state[-1].outline
        self.ir = IRBuilder()
        self.words = len(Word)
        self.inputs: dict[Hashable, Input] = {}
        self.array_keys: dict[Stored, Hashable] = {}
        """The keys of the inputs that are arrays."""
        self.origins: dict[Hashable, Fetch] = {}
        """Where the memory comes from that is not a buffer, by its root's key."""
        self.ranges: dict[Instr, AssumedRange] = {}
        self.conditions: list[Callable[[Sequence[Any]], bool]] = []
        """What else must hold of the values."""
        self.disjoint: dict[tuple[Hashable, Hashable], None] = {}
        """The pairs of inputs that must share no memory."""
        self.locks: list[Fetch] = []
        self.reasons = [outcome.name for outcome in ReturnCode]
        self.calls_blas = False
        """It makes calls that keep all cores busy on their own."""
        self.site: int | None = None
        """The number of the node that is being translated."""
        self.place = ""
        """The same, in words for the user."""
        self._keys: Counter[Hashable] = Counter()

    def key(self) -> Hashable:
        """A new name, which the same place gets in each attempt."""
        self._keys[self.site] += 1
        return self.site, self._keys[self.site]

    # The block.

    def word(self, count: int = 1) -> int:
        self.words += count
        return self.words - count

    def in_prologue(self) -> contextlib.AbstractContextManager[None]:
        return self.ir.inside(self.ir.prologue, is_apart=True)

    def load_word(self, word: int, type: MachineType = INT) -> Instr:
        """What the word held when the function was called."""
        ir = self.ir
        with self.in_prologue():
            stored = ir.load(
                DOUBLE if type.is_float else INT if type is BIT else type, ir.block, word
            )
            return stored.differs(0) if type is BIT else ir.convert(stored, type)

    def store_word(self, word: int, value: Instr) -> None:
        type = DOUBLE if value.type.is_float else INT if value.type is BIT else value.type
        self.ir.store(self.ir.block, word, self.ir.convert(value, type))

    def load_fields(self, word: int, kind: NativeType) -> list[Instr]:
        return [self.load_word(word + i, type) for i, type in enumerate(field_types(kind))]

    def store_fields(self, word: int, symbol: Any, kind: NativeType) -> None:
        for place, value in enumerate(fields_of(symbol, kind)):
            self.store_word(word + place, value)

    # Leaving.

    def guard(self, trouble: Instr, what: str) -> None:
        if trouble.known == 1:
            raise NoNativeForm(what)
        if trouble.known is None:
            self.ir.guard(trouble, self.outcome(f"{self.place}: {what}"))

    def outcome(self, reason: str) -> int:
        if reason not in self.reasons:
            self.reasons.append(reason)
        return self.reasons.index(reason)

    def leave(self, outcome: int) -> None:
        self.ir.emit(Opcode.GUARD, MachineType.NOTHING, self.ir.constant(1, BIT), detail=outcome)

    def is_interrupted(self) -> Instr:
        return self.ir.emit(Opcode.POLL, INT, self.load_word(Word.INTERRUPT, ADDRESS)).differs(0)

    @contextlib.contextmanager
    def guarding_after(self) -> Iterator[None]:
        """Put off the guards inside until its end, unless they are put off already."""
        if self.ir.deferral:
            yield
            return
        with self.ir.deferring() as deferral:
            yield
        if deferral.outcome is not None:
            self.ir.guard(self.ir.get(deferral.flag), deferral.outcome)

    # Values from Python.

    def fetched(self, fetch: Fetch) -> Any:
        try:
            return fetch(self.state)
        except Exception as error:
            raise NoNativeForm("a value that it reads is missing") from error

    def kind_for(self, key: Hashable, value: Any) -> NativeType:
        kind = kind_of(value)
        return self.precedents.layout(key, kind) if isinstance(kind, ArrayLayout) else kind

    def input(self, fetch: Fetch, key: Hashable = None) -> Any:
        key, value = key or self.key(), self.fetched(fetch)
        kind = self.kind_for(key, value)
        word = self.word(len(field_types(kind)))
        self.inputs[key], self.origins[key] = Input(key, word, kind, fetch), fetch
        roots = frozenset([MemoryRoot(key, is_buffer=False)])
        symbol = from_fields(self.ir, kind, self.load_fields(word, kind), roots)
        if isinstance(symbol, Scalar) and symbol.dtype.kind in "iu":
            self.assume_range(key, symbol.value, lambda state: [fetch(state)], (int(value),) * 2)
        if isinstance(symbol, Stored):
            self.array_keys[symbol] = key
        return replace(symbol, fetch=fetch) if isinstance(symbol, OpaqueRef) else symbol

    def counter(self, fetch: Fetch, type: MachineType = INT) -> Instr:
        """An integer or an address of which nothing is assumed."""
        key, word = self.key(), self.word()
        self.inputs[key] = Input(key, word, int, fetch)
        return self.load_word(word, type)

    def constant(self, value: Any) -> Any:
        """Most constants are data, so that another tolerance or count needs no other code."""
        if value is None:
            return OpaqueRef(type(None), self.ir.constant(0), lambda _: None)
        if type(value) is tuple:
            return tuple(map(self.constant, value))
        if type(value) is slice:
            return slice(*self.constant((value.start, value.stop, value.step)))
        if type(value) is bool:
            return Scalar(bool, self.ir.constant(value, BIT), literal=value)
        if type(value) is int and abs(value) <= _MAX_LITERAL:
            return Scalar(int, self.ir.constant(value), literal=value)
        symbol = self.input(self.outline.literal(value))
        return replace(symbol, literal=value) if type(value) in NUMBERS else symbol

    # Assumptions.

    def assume_range(
        self,
        key: Hashable,
        value: Instr,
        fetch: Callable[[Sequence[Any]], Iterable[int]],
        present: Interval,
    ) -> None:
        """`value` is new, and lies between the least and the greatest of what `fetch` gives."""
        if _ORDINARY[0] <= present[0] and present[1] <= _ORDINARY[1]:
            value.low, value.high = _ORDINARY[0], min(value.high, _ORDINARY[1])
        tightest = self.precedents.interval(key, present)
        self.ranges[value] = AssumedRange(key, fetch, (value.low, value.high), tightest)

    def pin(self, value: Instr, *, insists: bool = False) -> Instr:
        """Make the code specific to the integers from which an index or a length is worked out."""
        for source in self.ir.sources(value):
            if assumed := self.ranges.get(source):
                if insists and assumed.tightest is None:
                    present = [*map(int, assumed.fetch(self.state))]
                    assumed.tightest = min(present, default=0), max(present, default=0)
                if assumed.tightest:
                    assumed.interval = assumed.tightest
                    self.precedents.intervals.setdefault(assumed.key, assumed.tightest)
                    self.ir.assume(source, *assumed.tightest)
        return self.ir.refresh(value)

    def known(self, symbol: Any) -> int:
        """An integer or a flag that the code is made for."""
        is_flag = isinstance(symbol, Scalar) and symbol.dtype.kind == "b"
        known = self.pin(symbol.value if is_flag else integer(symbol), insists=True).known
        if known is None:
            raise NoNativeForm("an axis, a step or a length changes as it runs")
        return known

    def exactly(self, symbol: Any, describe: Callable[[Any], Any] = lambda x: x) -> Any:
        """What `describe` gives for an object of Python's. The code is made for that alone."""
        if not isinstance(symbol, OpaqueRef) or (fetch := symbol.fetch) is None:
            raise NoNativeForm("it has no native form with these arguments")
        found = self.fetched(lambda state: describe(fetch(state)))

        def holds(state: Sequence[Any]) -> bool:
            now = describe(fetch(state))
            return type(now) is type(found) and bool(now == found)

        self.conditions.append(holds)
        return found

    def sequence(self, symbol: Any, kinds: Sequence[type] = (tuple,)) -> tuple[Any, ...] | None:
        """The items of a tuple or a list that is written out, or is Python's and of these kinds."""
        if type(symbol) in (tuple, list):
            return tuple(symbol)
        if not isinstance(symbol, OpaqueRef) or (fetch := symbol.fetch) is None:
            return None
        if type(self.fetched(fetch)) not in kinds:
            return None
        _, length = self.exactly(symbol, lambda items: (type(items), len(items)))
        if length > _MAX_LITERAL:
            raise NoNativeForm("its tuple or list is too long")
        return tuple(self.input(part(fetch, lambda x, i=i: x[i])) for i in range(length))

    def may_overlap(self, first: Stored, second: Stored) -> bool:
        """If two arrays from Python do not overlap now, the code is made for such arrays."""
        if first.roots & second.roots:
            return True
        keys = [[x.key for x in array.roots if not x.is_buffer] for array in (first, second)]
        pairs = [(a, b) for a in keys[0] for b in keys[1] if {a, b} <= self.origins.keys()]
        if len(pairs) < len(keys[0]) * len(keys[1]):
            return True  # One is read further on.
        values = {key: self.fetched(self.origins[key]) for pair in pairs for key in pair}
        if any(share_memory(values[a], values[b]) for a, b in pairs):
            return True
        self.disjoint.update(dict.fromkeys(pairs))
        return False


def part(fetch: Fetch, pick: Callable[..., Any]) -> Fetch:
    return lambda state: pick(fetch(state))


def share_memory(first: Any, second: Any) -> bool:
    return type(first) is type(second) is np.ndarray and bool(np.may_share_memory(first, second))
