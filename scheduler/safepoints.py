"""Decides when a run stands still to be saved.

No new task starts until those in flight have ended. One of them may take long, or wait for another
that is held back, so an attempt is given up after a while, and the next is more patient.
"""

from collections.abc import Callable

from dataflow.scheduler.tuning import Tuning


class Safepoint:
    """The state of a run's next stop for a checkpoint: when it is due, and who is still busy."""

    def __init__(self, tuning: Tuning) -> None:
        self._tuning = tuning
        self.is_wanted = False
        self.busy: set[int] = set()
        """The threads that are running a task."""
        self._due = self._tuning.clock() + self._tuning.checkpoint_interval
        self._patience = tuning.patience
        self._idle_since: float | None = None
        self._requests: list[Callable[[bool], None]] = []

    def request(self, on_done: Callable[[bool], None]) -> None:
        self._requests.append(on_done)

    def tick(self) -> bool:
        """Returns whether the run needs a thread now: to be saved, or to go on unsaved."""
        now = self._tuning.clock()
        if not self.is_wanted and (now >= self._due or self._requests):
            self.is_wanted = True
        elif self._idle_since and self.busy and now - self._idle_since > self._patience:
            self._patience *= 2
            self._end(now, cost=0.0)
        else:
            return self.is_wanted and not self.busy
        return True

    def wait(self) -> None:
        """A thread leaves work undone because another is still busy."""
        self._idle_since = self._idle_since or self._tuning.clock()

    def hold(self, save: Callable[[], bool]) -> None:
        """Save a run that stands still."""
        started, requests = self._idle_since or self._tuning.clock(), list(self._requests)
        is_saved = save()
        self._end(now := self._tuning.clock(), cost=now - started)
        self._answer(requests, is_saved)

    def close(self) -> None:
        self._answer(list(self._requests), False)

    def _end(self, now: float, cost: float) -> None:
        self._due = now + max(
            self._tuning.checkpoint_interval, cost / self._tuning.checkpoint_share
        )
        self.is_wanted, self._idle_since = False, None

    def _answer(self, requests: list[Callable[[bool], None]], is_saved: bool) -> None:
        del self._requests[: len(requests)]
        for on_done in requests:
            on_done(is_saved)
