"""Moves Python's values into a native function's block, and its results back."""

import contextlib
import copy
import ctypes
import mmap
import sys
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from dataflow.backends.native.gathering import GatheredRows
from dataflow.backends.native.kinds import NUMBERS, ArrayLayout, NativeType, covers, kind_of
from dataflow.backends.native.library import Routine
from dataflow.backends.native.program import BlockField, NativeProgram, ResultPlace
from dataflow.backends.native.team import Team
from dataflow.backends.native.translation.code import Word, share_memory
from dataflow.backends.native.translation.memory import JOURNAL_BYTES, Buffer
from dataflow.ops.library.syntax import Missing
from dataflow.ops.stopping import Flag
from dataflow.values import nests
from dataflow.values.arrays import owner

_CACHE_LINE = 64
_HUGE_PAGE = 2 << 20
_UNASSIGNED = object()
_UNSHARED = (lambda held: sys.getrefcount(held[0]))({0: np.empty(0)})
"""The count of an array that only a dict holds."""


class Mismatch(Exception):
    """The values are not of the kinds that the program was made for."""


class Workspace:
    """Memory that one call needs and the next can use again."""

    def __init__(self) -> None:
        self._arena = np.empty(0, np.uint8)
        self._journal: NDArray[np.uint8] | None = None
        self._latest: dict[Buffer, NDArray[Any]] = {}

    def array(self, buffer: Buffer) -> NDArray[Any]:
        """Last time's, unless Python has come to hold that or a view of it."""
        is_free = buffer in self._latest and sys.getrefcount(self._latest[buffer]) == _UNSHARED
        if not (is_free and self._latest[buffer].base is None):
            self._latest[buffer] = _new_array(buffer)
        return self._latest[buffer]

    def arena(self, size: int) -> int:
        if self._arena.size < size + _CACHE_LINE:
            self._arena = np.empty(size + _CACHE_LINE, np.uint8)
        return -(-_address(self._arena) // _CACHE_LINE) * _CACHE_LINE

    def journal(self) -> int:
        """Only the pages that are used take memory."""
        if self._journal is None:
            pages = mmap.mmap(-1, JOURNAL_BYTES, access=mmap.ACCESS_COPY)
            with contextlib.suppress(AttributeError, OSError):  # Large pages only save time.
                pages.madvise(mmap.MADV_HUGEPAGE, _HUGE_PAGE // 2)
            self._journal = np.frombuffer(pages, np.uint8)
        return _address(self._journal)


class Machine:
    """One call, or one stretch of a loop. Arrays that come in are read and written in place."""

    def __init__(self, program: NativeProgram, state: Sequence[Any]) -> None:
        self.program = program
        self.words = (ctypes.c_int64 * program.words)()
        self._floats = (ctypes.c_double * program.words).from_buffer(self.words)
        self.given = state
        self.inputs: dict[Hashable, Any] = {}
        """The values that it began with, by key."""
        self._things: list[Any] = [None]
        self._arrays: dict[Hashable, NDArray[Any]] = {}
        """Those that it may hold views of, and those that it has given, by `_identity`."""
        try:
            self._take_inputs()
        except Exception as error:
            raise Mismatch from error

    def start(self, workspace: Workspace, interrupt: Flag) -> None:
        """Take the memory that running needs. The function returns soon after the flag is set."""
        program, words = self.program, self.words
        self._workspace, self._interrupt = workspace, interrupt
        words[Word.INTERRUPT] = id(interrupt) + object.__basicsize__  # A list's length is there.
        if program.has_journal:
            words[Word.JOURNAL] = workspace.journal()
        arena = workspace.arena(program.arena_size) if program.scratch else 0
        for word, offset in program.scratch.items():
            words[word] = arena + offset
        self._kept = {buffer: workspace.array(buffer) for buffer in program.kept}
        for buffer, array in self._kept.items():
            words[buffer.word] = self._note(array)
        self._locks = {id(lock): lock for lock in (get(self.given) for get in program.locks)}

    def run(self, routine: Routine, team: Team) -> int:
        assert routine.function is not None
        self.words[Word.TROUBLE], self.words[Word.TEAM] = 0, team.address
        if not (self._locks or self.program.wants_helpers):
            return routine.function(self.words)
        with contextlib.ExitStack() as held:
            for _, lock in sorted(self._locks.items()):
                held.enter_context(lock)
            if self.program.wants_helpers:
                held.enter_context(team.working(routine))
            return routine.function(self.words)

    def branch_off(self, iterations: range) -> "Machine":
        """Another, yet to be started, for some independent iterations. It has counted nothing."""
        other, layout = copy.copy(self), self.program.loop
        other.words = type(self.words).from_buffer_copy(self.words)
        other._floats = type(self._floats).from_buffer(other.words)
        other._things, other._arrays = self._things.copy(), self._arrays.copy()
        other.words[Word.ITERATION], other.words[Word.LIMIT] = iterations.start, iterations.stop
        for word in layout.counters:
            other.words[word] = 0
        for port in layout.variables.values():
            other._assign(port, _UNASSIGNED, Missing)
        return other

    def catch_up(self, other: "Machine") -> None:
        """Take over the work of one that branched off at this one's present iteration."""
        self.words[Word.ITERATION] = other.words[Word.ITERATION]
        for word in self.program.loop.counters:
            self.words[word] += other.words[word]
        for port in self.program.loop.variables.values():
            if (value := other._get(port)) is not _UNASSIGNED:
                self._assign(port, value, port.kinds[other.words[port.word]])

    def state(self) -> list[Any]:
        """A loop's variables and invariants. Arrays that were one, or views of one, stay so."""
        ports = self.program.loop.variables
        return [self._get(ports[i]) if i in ports else x for i, x in enumerate(self.given)]

    def rows(self, gathered: GatheredRows, count: int) -> Any:
        """The results of its first iterations, stacked."""
        return nests.map_leaves(lambda x: x and self._kept[x][:count].copy(), gathered.buffers)

    def results(self, state: Sequence[Any] = ()) -> list[Any]:
        """If it runs again, it may overwrite their arrays."""

        def result(place: ResultPlace) -> Any:
            if isinstance(place, tuple):
                return tuple(map(result, place))
            return state[place] if isinstance(place, int) else self._get(place)

        return [*map(result, self.program.results)]

    def _take_inputs(self) -> None:
        program, state, values = self.program, self.given, self.inputs
        if not all(holds(state) for holds in program.conditions):
            raise Mismatch
        for given in program.inputs:
            value = values[given.key] = given.fetch(state)
            if not covers(given.kind, kind_of(value)):
                raise Mismatch
            self._put(given.word, given.kind, value)
        for index, port in program.loop.variables.items():
            values["state", index] = state[index]
            self._assign(port, state[index], kind_of(state[index]))
        for assumed in program.ranges:
            low, high = assumed.interval
            if not all(low <= int(number) <= high for number in assumed.fetch(state)):
                raise Mismatch
        if any(share_memory(values[a], values[b]) for a, b in program.disjoint):
            raise Mismatch

    def _assign(self, port: BlockField, value: Any, kind: NativeType) -> None:
        tag = self.words[port.word] = [covers(x, kind) for x in port.kinds].index(True)
        self._put(port.word + 1, port.kinds[tag], value)

    def _put(self, word: int, kind: NativeType, value: Any) -> None:
        if isinstance(kind, ArrayLayout):
            axes = zip(kind.strides, value.strides, strict=True)
            strides = [stride // value.itemsize for fixed, stride in axes if fixed is None]
            fields = [self._note(value), *(value.shape[a] for a in sorted(kind.varying)), *strides]
            self.words[word : word + len(fields)] = fields
        elif kind not in NUMBERS:
            self.words[word] = len(self._things)
            self._things.append(value)
        elif NUMBERS[kind].kind == "c":
            self._floats[word : word + 2] = [float(value.real), float(value.imag)]
        elif NUMBERS[kind].kind == "f":
            self._floats[word] = float(value)
        else:
            self.words[word] = int(value)

    def _get(self, port: BlockField) -> Any:
        kind, word = port.kinds[self.words[port.word]], port.word + 1
        if isinstance(kind, ArrayLayout):
            return self._array(kind, word)
        if kind not in NUMBERS:
            return self._things[self.words[word]]
        if NUMBERS[kind].kind == "c":
            return kind(complex(*self._floats[word : word + 2]))
        return kind(self._floats[word] if NUMBERS[kind].kind == "f" else self.words[word])

    def _note(self, array: NDArray[Any]) -> int:
        address = _address(array)
        key = _identity(address, array.dtype, array.shape, array.strides, array.flags.writeable)
        self._arrays.setdefault(key, array)
        return address

    def _array(self, kind: ArrayLayout, word: int) -> Any:
        address, *rest = self.words[word : word + 1 + 2 * len(kind.shape)]
        fields, size = iter(rest), kind.dtype.itemsize
        shape = tuple(next(fields) if a in kind.varying else n for a, n in enumerate(kind.shape))
        strides = tuple((next(fields) if x is None else x) * size for x in kind.strides)
        key = _identity(address, kind.dtype, shape, strides, kind.is_writable)
        if key not in self._arrays:
            self._arrays[key] = self._view(address, kind, shape, strides)
        return self._arrays[key]

    def _view(
        self, address: int, kind: ArrayLayout, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> NDArray[Any]:
        holders = [x for x in self._arrays.values() if address in range(*byte_bounds(x))]
        whole = owner(holders[0]) if all(shape) else None
        if whole is None:
            view = np.empty(shape, kind.dtype)
        elif type(whole) is np.ndarray and whole.flags.owndata and whole.flags.forc:
            # Checkpoints tell the views of one array by their base.
            view = np.ndarray(shape, kind.dtype, whole, address - _address(whole), strides)
        else:
            view = np.asarray(_View(holders, kind, address, shape, strides))
        view.flags.writeable &= kind.is_writable
        return view


def _address(array: NDArray[Any]) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def _identity(
    address: int, dtype: Any, shape: Sequence[int], strides: Sequence[int], is_writable: bool
) -> Hashable:
    steps = (stride * (length > 1) for stride, length in zip(strides, shape, strict=True))
    return address, dtype, shape, *steps, is_writable


def _new_array(buffer: Buffer) -> NDArray[Any]:
    order, axes = buffer.order, tuple(range(len(buffer.shape)))
    if order in (axes, axes[::-1]):
        return np.empty(buffer.shape, buffer.dtype, "C" if order == axes else "F")
    return np.empty([buffer.shape[a] for a in order], buffer.dtype).transpose(np.argsort(order))


class _View:
    """Describes a view to NumPy, and keeps alive the arrays that it may be a part of."""

    def __init__(
        self,
        owners: list[Any],
        kind: ArrayLayout,
        address: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
    ) -> None:
        self.owners = owners
        self.__array_interface__ = {
            "version": 3,
            "typestr": kind.dtype.str,
            "shape": shape,
            "strides": strides,
            "data": (address, not kind.is_writable),
        }
