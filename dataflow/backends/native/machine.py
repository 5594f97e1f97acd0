"""Moves a loop's state into a native function's block, and back into Python objects."""

import bisect
import ctypes
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from dataflow.backends.native.code import JOURNAL_ENTRIES, Word
from dataflow.backends.native.program import BlockField, NativeProgram
from dataflow.backends.native.values import NUMBERS, ArrayLayout, NativeType, kind_of
from dataflow.values.arrays import owner

_thread = threading.local()


class Mismatch(Exception):
    """The state is not of the kinds that the program was written for."""


class Machine:
    """One stretch of native iterations. Arrays that come in are read and written in place."""

    def __init__(self, program: NativeProgram, state: list[Any]) -> None:
        self.program = program
        self.words = (ctypes.c_int64 * program.words)()
        self._floats = (ctypes.c_double * program.words).from_buffer(self.words)
        self._state = state
        self._things: list[Any] = [None]
        self._arrays: list[tuple[int, NativeType, NDArray[Any]]] = []
        for given in program.inputs:
            try:
                value = given.fetch(state)
            except Exception as error:
                raise Mismatch from error
            if kind_of(value) != given.kind:
                raise Mismatch
            self._put(given.word, given.kind, value)
        for index, port in program.variables.items():
            if (kind := kind_of(state[index])) not in port.kinds:
                raise Mismatch
            self.words[port.word] = port.kinds.index(kind)
            self._put(port.word + 1, kind, state[index])

    def start(self) -> None:
        """Take the memory that running needs."""
        if self.program.writes:
            if not hasattr(_thread, "journal"):
                _thread.journal = np.empty(2 * JOURNAL_ENTRIES, np.int64)
            self.words[Word.JOURNAL] = _thread.journal.ctypes.data
        if self.program.arena_size:
            self._arena = np.empty(self.program.arena_size + 64, np.uint8)
            self._padding = -self._arena.ctypes.data % 64
            self.words[Word.ARENA] = self._arena.ctypes.data + self._padding

    def run(self, function: Callable[[int], int], limit: int) -> int:
        self.words[Word.LIMIT] = limit
        return function(ctypes.addressof(self.words))

    def state(self) -> list[Any]:
        """The variables and invariants. Arrays that were one, or views of one, stay so."""
        return self._read_state({})

    def report(self, variables: int) -> tuple[Any, ...]:
        """What a sample takes. Its arrays last only until the next call."""
        state = self._read_state(None)
        probed = (
            state[x] if isinstance(x, int) else self._get(x, None) for x in self.program.probed
        )
        return (*state[:variables], *probed)

    def _read_state(self, copies: dict[Any, NDArray[Any]] | None) -> list[Any]:
        ports = self.program.variables
        return [self._get(ports[i], copies) if i in ports else x for i, x in enumerate(self._state)]

    def _put(self, word: int, kind: NativeType, value: Any) -> None:
        if isinstance(kind, ArrayLayout):
            address = self.words[word] = value.ctypes.data
            self._arrays.append((address, kind, value))
        elif kind not in NUMBERS:
            self.words[word] = len(self._things)
            self._things.append(value)
        elif NUMBERS[kind].kind == "f":
            self._floats[word] = float(value)
        else:
            self.words[word] = int(value)

    def _get(self, port: BlockField, copies: dict[Any, NDArray[Any]] | None) -> Any:
        kind, word = port.kinds[self.words[port.word]], port.word + 1
        if isinstance(kind, ArrayLayout):
            return self._array(kind, self.words[word], copies)
        if kind not in NUMBERS:
            return self._things[self.words[word]]
        return kind(self._floats[word] if NUMBERS[kind].kind == "f" else self.words[word])

    def _array(
        self, kind: ArrayLayout, address: int, copies: dict[Any, NDArray[Any]] | None
    ) -> Any:
        offset = address - self.words[Word.ARENA]
        if not 0 <= offset < self.program.arena_size:
            return self._given_array(kind, address)
        strides = [stride * kind.dtype.itemsize for stride in kind.strides]
        if copies is None:
            return np.ndarray(kind.shape, kind.dtype, self._arena, self._padding + offset, strides)
        buffers = self.program.buffers
        buffer = buffers[bisect.bisect_right(buffers, offset, key=lambda b: b.offset) - 1]
        if buffer not in copies:
            start = self._padding + buffer.offset
            whole = copies[buffer] = np.ndarray(
                buffer.shape, buffer.dtype, self._arena, start
            ).copy()
            copies[buffer.offset, kind_of(whole)] = whole
        if (offset, kind) not in copies:
            start = offset - buffer.offset
            copies[offset, kind] = np.ndarray(
                kind.shape, kind.dtype, copies[buffer], start, strides
            )
        return copies[offset, kind]

    def _given_array(self, kind: ArrayLayout, address: int) -> Any:
        for start, layout, array in self._arrays:
            if start == address and layout == kind:
                return array
        strides = [stride * kind.dtype.itemsize for stride in kind.strides]
        holders = [x for _, _, x in self._arrays if address in range(*byte_bounds(x))]
        whole = owner(holders[0])
        if type(whole) is np.ndarray and whole.flags.owndata and whole.flags.forc:
            # Checkpoints tell the views of one array by their base.
            view = np.ndarray(kind.shape, kind.dtype, whole, address - whole.ctypes.data, strides)
            view.flags.writeable &= kind.is_writable
        else:
            view = np.asarray(_View(holders, kind, address, strides))
        self._arrays.append((address, kind, view))
        return view


class _View:
    """Describes a view to NumPy, and keeps alive the arrays that it may be a part of."""

    def __init__(
        self, owners: list[Any], kind: ArrayLayout, address: int, strides: list[int]
    ) -> None:
        self.owners = owners
        self.__array_interface__ = {
            "version": 3,
            "typestr": kind.dtype.str,
            "shape": kind.shape,
            "strides": tuple(strides),
            "data": (address, not kind.is_writable),
        }
