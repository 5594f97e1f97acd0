"""Has the pool's idle threads take some of a native loop's independent iterations.

Threads claim *chunks* of iterations in order, and run the same function on blocks of their own. If
one stops short, the later chunks are undone, so the loop is again at the start of an iteration.
"""

import threading
from collections import defaultdict
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataflow.backends.native.library import Routine
from dataflow.backends.native.machine import Machine, Workspace
from dataflow.backends.native.team import Team
from dataflow.backends.native.translation.code import Word, share_memory
from dataflow.backends.native.translation.dependence import Slabs
from dataflow.ops.stopping import Flag
from dataflow.scheduler.threads.pool import Pool
from dataflow.scheduler.threads.sharing import share, team_size

CHUNK_SECONDS = 3e-3

_FEWEST_CHUNKS = 3
"""Less work does not repay waking a thread."""
_APART_BYTES = 128
"""Chunks are at least so wide, or two threads would keep writing to one cache line."""
_COPIED_PER_SECOND = 1e9
"""With more bytes of slabs to save, saving them would take much of what a thread gains."""


@dataclass(eq=False)
class Pace:
    """The seconds that an iteration has lately taken, in any run."""

    seconds: float = 0.0


@dataclass(eq=False)
class _Chunk:
    iterations: range
    saved: list[tuple[NDArray[Any], NDArray[Any]]] = field(default_factory=list)
    """Its slabs, and what they held before."""
    machine: Machine | None = None
    """The one that has run it."""


class IterationSharing:
    """The sharing of one stretch of a loop."""

    def __init__(self, machine: Machine, routine: Routine, pool: Pool, pause: Flag) -> None:
        self._leader, self._routine, self._pool, self._pause = machine, routine, pool, pause
        self._layout = machine.program.loop
        self._workspaces: dict[int, Workspace] = defaultdict(Workspace)
        self._lock = threading.Lock()
        self._chunks: dict[int, _Chunk] = {}
        """Those that the leader has not taken over, by their first iteration."""
        self._unclaimed, self._fewest = range(0), 1

    def run_ahead(self, count: int, pace: Pace) -> None:
        """Move the leader on toward its limit, if that is safe and faster than running it.

        The stretch began with `count` iterations left.
        """
        words, size = self._leader.words, team_size(self._pool)
        self._unclaimed = range(words[Word.ITERATION], min(words[Word.LIMIT], count))
        left = len(self._unclaimed)
        is_long = left > 1 and left * pace.seconds > _FEWEST_CHUNKS * CHUNK_SECONDS
        if size == 1 or not is_long or not all(map(self._is_private, self._layout.slabs)):
            return
        arrays = [(self._leader.inputs[x.key], x.axis) for x in self._layout.slabs]
        self._fewest = max(_APART_BYTES // (abs(x.strides[axis]) or 1) for x, axis in arrays) or 1
        slab_bytes = sum(x.nbytes / (x.shape[axis] or 1) for x, axis in arrays)
        if most := self._layout.iterations_per_slice:
            self._fewest = min(self._fewest, most)
        elif slab_bytes > pace.seconds * _COPIED_PER_SECOND:
            return
        share(self._pool, lambda rank: self._work(rank, size, pace), range(size))
        for chunk in self._chunks.values():
            for slab, before in chunk.saved:
                slab[...] = before
        self._chunks.clear()

    def _indexes(self, slabs: Slabs) -> range:
        indexes: range = slabs.indexes(self._leader.given)
        return range(indexes.start + slabs.offset, indexes.stop + slabs.offset, indexes.step)

    def _is_private(self, slabs: Slabs) -> bool:
        """Whether no memory of one slab is in another, or in another input."""
        inputs, indexes = self._leader.inputs, self._indexes(slabs)
        array, others = inputs[slabs.key], (inputs[key] for key in slabs.others)
        return min(indexes[0], indexes[-1]) >= 0 and not any(share_memory(array, x) for x in others)

    def _work(self, rank: int, size: int, pace: Pace) -> None:
        # Chunks that cannot stop short need no undoing, and are brief enough not to be paused.
        is_sure, team = bool(self._layout.iterations_per_slice), Team(self._pool)
        while chunk := self._claim(size, pace.seconds):
            started, iterations = perf_counter(), chunk.iterations
            for slabs in () if is_sure else self._layout.slabs:
                indexes = self._indexes(slabs)[iterations.start : iterations.stop]
                low, high = sorted([indexes[0], indexes[-1]])
                slab = np.moveaxis(self._leader.inputs[slabs.key], slabs.axis, 0)[low : high + 1]
                chunk.saved.append((slab, slab.copy("K")))
            with self._lock:
                machine = self._leader.branch_off(iterations)
            machine.start(self._workspaces[rank], Flag() if is_sure else self._pause)
            machine.run(self._routine, team)
            if done := machine.words[Word.ITERATION] - iterations.start:
                pace.seconds = (perf_counter() - started) / done
            self._settle(chunk, machine)

    def _claim(self, size: int, seconds: float) -> _Chunk | None:
        """Chunks shrink toward the end, so that the threads finish together."""
        with self._lock:
            if self._pause or not (left := self._unclaimed):
                return None
            count = int(CHUNK_SECONDS / seconds)
            count = min(count, max(count // 6, len(left) // (size + 1)))
            count = max(self._fewest, min(count, self._layout.iterations_per_slice or count))
            chunk, self._unclaimed = _Chunk(left[:count]), left[count:]
            self._chunks[left.start] = chunk
            return chunk

    def _settle(self, chunk: _Chunk, machine: Machine) -> None:
        """The leader takes over all that has been done without a gap."""
        with self._lock:
            chunk.machine, words = machine, self._leader.words
            if machine.words[Word.ITERATION] < chunk.iterations.stop:
                self._unclaimed = range(0)
            while (ahead := self._chunks.get(words[Word.ITERATION])) and ahead.machine:
                self._leader.catch_up(ahead.machine)
                del self._chunks[ahead.iterations.start]
