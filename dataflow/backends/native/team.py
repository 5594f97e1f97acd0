"""Has the pool's idle threads help with the parts of a native function's loops."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator

from dataflow.backends.native.ir.teamwork import MAX_PARTS, TEAM_WORDS, TeamPhase, TeamWord
from dataflow.backends.native.library import Routine
from dataflow.scheduler.threads.pool import Pool
from dataflow.scheduler.threads.sharing import team_size


class Team:
    """One thread's helpers. `ir.teamwork` says how they share a loop."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self._words = (ctypes.c_int64 * TEAM_WORDS)()
        self.address = ctypes.addressof(self._words)
        self._ranks: set[int] = set()
        """Those of the helpers that are there, or on their way."""

    @contextlib.contextmanager
    def working(self, routine: Routine) -> Iterator[None]:
        """Helpers stay for the length of a call, unless other work waits for their threads."""
        pool = self.pool
        size = min(team_size(pool), MAX_PARTS)
        is_needed_elsewhere = pool.jobs > pool.size
        self._words[TeamWord.PHASE] = TeamPhase.LEAVE if is_needed_elsewhere else TeamPhase.STAY
        for rank in range(1, size):
            if rank not in self._ranks and pool.jobs < pool.size:
                self._ranks.add(rank)
                pool.submit(functools.partial(self._help, routine, rank, size), yielded=True)
        try:
            yield
        finally:
            self._words[TeamWord.PHASE] = TeamPhase.LINGER

    def _help(self, routine: Routine, rank: int, size: int) -> None:
        assert routine.helper is not None
        routine.helper(self._words, rank, size)
        self._ranks.discard(rank)
