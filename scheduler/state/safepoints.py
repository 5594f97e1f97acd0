"""Decides when a run stands still to be saved.

No new task starts until those in flight have ended. One of them may take long, or wait for another
that is held back, so an attempt is given up after a while, and the next is more patient. A call
that keeps nothing else waiting costs the run no time, however long it takes.
"""

from collections.abc import Callable

from dataflow.scheduler.tuning import Tuning

_EXTRA_PATIENCE = 20
"""How much longer an attempt waits while it costs nothing. It must still end, as a call may be
waiting for the very iteration that is held back."""


class Safepoint:
    """The state of a run's next stop for a checkpoint: when it is due, and who is still busy."""

    def __init__(self, tuning: Tuning) -> None:
        self._tuning, self._clock = tuning, tuning.clock
        self.busy: set[int] = set()
        """The threads that are running a task."""
        self.has_overlapped = False
        """Whether a tick of this attempt has found two of them."""
        self._due = self._clock() + tuning.checkpoint_interval
        self._patience = tuning.patience
        self._wanted_since: float | None = None
        self._idle_since: float | None = None
        self._held_since: float | None = None
        self._requests: list[Callable[[bool], None]] = []

    @property
    def is_wanted(self) -> bool:
        if self._wanted_since is None and ((now := self._clock()) >= self._due):
            self._wanted_since = now
        return self._wanted_since is not None

    @property
    def is_overdue(self) -> bool:
        since = self._wanted_since
        return since is not None and self._clock() - since > self._tuning.longest_postponement

    def request(self, on_done: Callable[[bool], None]) -> None:
        self._requests.append(on_done)

    def may_drain(self) -> bool:
        """Whether there is still time to finish the iterations that have begun."""
        allowed = self._tuning.patience * (1 if self._requests else 4)
        since = self._wanted_since
        return since is not None and self._clock() - since < allowed

    def tick(self) -> bool:
        """Returns whether the run needs a thread now: to be saved, or to go on unsaved."""
        now = self._clock()
        self.has_overlapped |= self._wanted_since is not None and len(self.busy) > 1
        if self._wanted_since is None and (now >= self._due or self._requests):
            self._wanted_since = now
        elif self.busy and self._is_out_of_patience(now):
            self._patience *= 2
            self._end(now + self._patience, cost=0.0)
        else:
            return self._wanted_since is not None and not self.busy
        return True

    def wait(self) -> None:
        """A thread leaves work undone for the sake of the checkpoint."""
        self._idle_since = self._idle_since or self._clock()

    def hold_iteration(self) -> None:
        """A loop's next iteration is held back, at no cost. Each task that ends says so anew."""
        self._held_since = self._clock()

    def hold(self, save: Callable[[], bool]) -> None:
        """Save a run that stands still."""
        started, requests = self._idle_since or self._clock(), list(self._requests)
        is_saved = save()
        self._end(now := self._clock(), cost=now - started)
        self._answer(requests, is_saved)

    def postpone(self) -> None:
        """It is still wanted, but no thread is idle for it."""
        self._idle_since = self._held_since = None

    def close(self) -> None:
        self._answer(list(self._requests), False)

    def _is_out_of_patience(self, now: float) -> bool:
        # Each is read once, as the clock's thread does not hold the executor's lock.
        if idle_since := self._idle_since:
            return now - idle_since > self._patience
        held_since = self._held_since
        return held_since is not None and now - held_since > self._patience * _EXTRA_PATIENCE

    def _end(self, now: float, cost: float) -> None:
        tuning = self._tuning
        self._due = now + max(tuning.checkpoint_interval, cost / tuning.checkpoint_share)
        self._wanted_since = self._idle_since = self._held_since = None
        self.has_overlapped = False

    def _answer(self, requests: list[Callable[[bool], None]], is_saved: bool) -> None:
        del self._requests[: len(requests)]
        for on_done in requests:
            on_done(is_saved)
