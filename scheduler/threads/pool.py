"""A session's threads: workers that take turns at runs, and a clock that ends the turns."""

import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Container

from dataflow.scheduler.threads import gil
from dataflow.scheduler.tuning import Tuning

WorkItem = Callable[[], None]
Ticker = Callable[[], bool]
"""It returns whether its next tick may come late."""

_HURRIED_TICK = 0.002
"""The seconds between two ticks while new work is waiting."""
_STEADY_SLOWDOWN = 2.5
"""While every ticker can wait. A thread that often lets go of the GIL for an
instant, as NumPy does, is slowed for as long as the clock waits to catch it."""


class Pool:
    """Threads start when first needed. A job must not raise."""

    def __init__(self, size: int, tuning: Tuning | None = None) -> None:
        self.size, self.tuning = size, tuning or Tuning()
        self._pid = os.getpid()
        self._fresh: deque[WorkItem] = deque()
        self._yielded: deque[WorkItem] = deque()
        self._permits: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._workers: list[threading.Thread] = []
        self._jobs = 0
        self._clock: threading.Thread | None = None
        self._tickers: dict[Ticker, None] = {}
        self._has_tickers = threading.Event()
        self._closed = threading.Event()
        self._hurry = threading.Event()
        self._favor_fresh = True
        self._is_steady = self._is_clock_deferred = False

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child, which has none of the pool's threads."""
        return os.getpid() != self._pid

    @property
    def has_waiting(self) -> bool:
        return bool(self._fresh or self._yielded)

    @property
    def jobs(self) -> int:
        """How many are running or waiting."""
        return self._jobs

    def submit(self, job: WorkItem, *, yielded: bool = False) -> None:
        """Queue a job. `yielded` marks work that has had a turn, and so may wait for new work."""
        with self._lock:
            (self._yielded if yielded else self._fresh).append(job)
            self._jobs += 1
            self._add_worker_if_needed()
            if self._jobs > self.size and not yielded and not self._hurry.is_set():
                self._hurry.set()
        self._permits.put(True)

    def replace(self, threads: Container[int]) -> None:
        """Write these threads off. Each ends after its job, and nothing waits for that."""
        with self._lock:
            lost = [thread for thread in self._workers if thread.ident in threads]
            self._workers = [thread for thread in self._workers if thread not in lost]
            self._jobs -= len(lost)
            for thread in lost:
                write_off(thread)
                self._add_worker_if_needed()

    def _add_worker_if_needed(self) -> None:
        if len(self._workers) < min(self._jobs, self.size):
            worker = _thread(self._work, f"dataflow-{len(self._workers)}")
            worker.start()
            self._workers.append(worker)

    def add_ticker(self, ticker: Ticker) -> None:
        with self._lock:
            self._tickers[ticker] = None
            self._start_clock()
            if not self._has_tickers.is_set():
                self._has_tickers.set()
        if self._is_steady:
            self.hurry()

    def defer_clock(self, is_deferred: bool) -> None:
        """Have no ticks for now. Starting their thread costs a short run more than it gains."""
        with self._lock:
            self._is_clock_deferred = is_deferred
            self._start_clock()

    def _start_clock(self) -> None:
        if self._tickers and not (self._clock or self._is_clock_deferred or self._closed.is_set()):
            # It is noted first, as Ctrl-C may come while the main thread waits for it to start.
            self._clock = _thread(self._keep_time, "dataflow-clock")
            self._clock.start()

    def hurry(self) -> None:
        """Have the next tick come at once."""
        self._hurry.set()

    def remove_ticker(self, ticker: Ticker) -> None:
        with self._lock:
            self._tickers.pop(ticker, None)

    def close(self) -> None:
        """End the threads. Every run must have finished or been stopped."""
        with self._lock:
            self._closed.set()
            self._hurry.set()
            self._has_tickers.set()
        for _ in self._workers:
            self._permits.put(False)
        for thread in filter(None, [*self._workers, self._clock]):
            if thread.is_alive():
                thread.join()

    def _work(self) -> None:
        while self._permits.get():
            with self._lock:
                take_fresh = self._fresh and (self._favor_fresh or not self._yielded)
                job = (self._fresh if take_fresh else self._yielded).popleft()
            job()
            del job  # An idle thread must not keep a run's arrays alive.
            with self._lock:
                if threading.current_thread() not in self._workers:
                    return
                self._jobs -= 1

    def _keep_time(self) -> None:
        while self._has_tickers.wait() and not self._closed.is_set():
            with gil.quick_handover():
                while self._has_tickers.is_set() and not self._closed.is_set():
                    slowdown = _STEADY_SLOWDOWN if self._is_steady else 1
                    if self._hurry.wait(self.tuning.tick * slowdown):
                        self._closed.wait(_HURRIED_TICK)
                    self._tick()

    def _tick(self) -> None:
        with self._lock:
            # New work and old take alternate ticks, so neither can starve the other.
            self._favor_fresh = not self._favor_fresh
            if not self._fresh:
                self._hurry.clear()
            tickers = list(self._tickers)
            if not tickers and not self._closed.is_set():
                self._has_tickers.clear()
        can_wait = [ticker() for ticker in tickers]
        self._is_steady = bool(tickers) and all(can_wait) and not self.has_waiting


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _thread(target: WorkItem, name: str) -> threading.Thread:
    return threading.Thread(target=target, name=name, daemon=True)


def write_off(thread: threading.Thread) -> None:
    """Mark a thread that is stuck in a call for which nobody waits any more."""
    thread.name = "dataflow-abandoned"


def abandoned_threads() -> int:
    return sum(thread.name == "dataflow-abandoned" for thread in threading.enumerate())
