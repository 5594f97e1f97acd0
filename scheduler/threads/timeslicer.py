"""A run's claim on the pool: who is working for it, and when it is over."""

import asyncio
import contextvars
import functools
import threading
from collections.abc import Callable

from dataflow.ops.library.syntax import current_loop
from dataflow.ops.stopping import Attendance, Flag, current_attendance, current_stop
from dataflow.scheduler.threads.pool import Pool
from dataflow.scheduler.threads.sharing import share
from dataflow.values.arrays import current_sharing

_TURNS_AS_NEW_WORK = 8
"""A run keeps its place ahead of long ones until it has used up this many turns."""


class Timeslicer:
    """Has pool threads take turns at one run's `work`, and calls `finish` exactly once.

    The run is over when no thread is working for it, none of its async ops is in flight, and it
    has either been stopped or has no turn queued. `work` returns whether it left work undone.
    """

    def __init__(
        self,
        pool: Pool,
        work: Callable[[], bool],
        finish: Callable[[], None],
        stop: Flag,
        attend: Attendance,
        context: contextvars.Context,
    ) -> None:
        self.stop = stop
        self.error: BaseException | None = None
        self.context = context
        self.context.run(current_stop.set, self.stop)
        self.context.run(current_attendance.set, attend)
        self.context.run(current_loop.set, asyncio.get_running_loop())
        self.context.run(current_sharing.set, functools.partial(share, pool))
        self._pool = pool
        self._callbacks: tuple[Callable[[], bool], Callable[[], None]] | None = work, finish
        self._lock = threading.Lock()
        self._working: set[int] = set()
        self._awaiting = 0
        self._turns_used = 0
        self._is_queued = False

    def recruit(self, *, yielded: bool = False) -> None:
        """Ask for one more thread, unless one is on its way."""
        with self._lock:
            if self._is_queued or self.stop or self._callbacks is None:
                return
            self._is_queued = True
        self._pool.submit(self._take_turn, yielded=yielded)

    def halt(self, error: BaseException) -> bool:
        """Stop the run with this error, unless it already has an outcome."""
        with self._lock:
            if self.stop or self._callbacks is None:
                return False
            self.error = error
            self.stop.set()
        return True

    def count_awaiting(self, change: int) -> None:
        with self._lock:
            self._awaiting += change

    def finish_if_over(self) -> None:
        with self._lock:
            if self._working or self._awaiting or (self._is_queued and not self.stop):
                return
            callbacks, self._callbacks = self._callbacks, None
        if callbacks:
            callbacks[1]()

    def abandon(self) -> None:
        """End a stopped run now. The pool replaces the threads that still work for it."""
        with self._lock:
            callbacks, self._callbacks = self._callbacks, None
            self._pool.replace(self._working)
        if callbacks:
            callbacks[1]()

    def _take_turn(self) -> None:
        with self._lock:
            self._is_queued = False
            if self._callbacks is None:
                return
            work = self._callbacks[0]
            self._working.add(threading.get_ident())
        # A copy for each turn: two threads cannot be in one context.
        if self.context.copy().run(work):
            self._turns_used += 1
            self.recruit(yielded=self._turns_used > _TURNS_AS_NEW_WORK)
        with self._lock:
            self._working.discard(threading.get_ident())
        self.finish_if_over()
