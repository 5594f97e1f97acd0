"""Says what a stopped run is still waiting for, and gives up on it when its time is over."""

from collections.abc import Callable
from time import perf_counter

from dataflow import events
from dataflow.scheduler.observer.observer import Observer, StopObstacle
from dataflow.scheduler.telemetry.emission import Emitter
from dataflow.values.ownership import is_library_file

WARNED_AFTER = 0.1
"""Python code has been interrupted by then, and so have most kernels returned."""
_EARLIEST = 0.15
_CLEANUP_WARNED_AFTER = 1.0
_MESSAGES = {
    "abandoned": "The run has given up on {}, which may still run.",
    "call_in_flight": "The run is stopped, but {} is compiled or waits, and cannot be interrupted.",
    "cleaning_up": "The run is stopped, and still cleaning up in {}.",
    "ignored": "The run is stopped, but the code around {} ignores the exception and goes on.",
}


class Abandonment:
    """The wait for a stopped run's threads: it warns of what holds them, and may give up.

    `patience` is in seconds from the stop. With `None`, only `hurry` ends the wait.
    """

    def __init__(self, observer: Observer, emitter: Emitter, patience: float | None) -> None:
        self._observer = observer
        self._emit: Callable[..., object] = emitter.emit
        self._patience = patience
        self._has_warned = False

    def hurry(self) -> None:
        self._patience = 0

    def is_due(self) -> bool:
        """Call it at each tick of a stopped run. It returns true once."""
        waited = perf_counter() - self._observer.stopped_at
        if waited < WARNED_AFTER or self._observer.is_abandoned:
            return False
        is_due = self._patience is not None and waited >= max(self._patience, _EARLIEST)
        for obstacle in [] if self._has_warned and not is_due else list(self._observer.obstacles()):
            if is_due or obstacle.cause != "cleaning_up" or waited > _CLEANUP_WARNED_AFTER:
                self._warn(obstacle, is_abandoned=is_due)
        self._observer.is_abandoned = is_due
        return is_due

    def _warn(self, obstacle: StopObstacle, *, is_abandoned: bool) -> None:
        self._has_warned, call = True, obstacle.call
        text = call.expression or call.function
        place = f"`{text}` at {call}"
        users = [source for source in call.call_chain() if not is_library_file(source.file)]
        if users and users[-1] is not call:
            place += f", called from {users[-1]}"
        cause = "abandoned" if is_abandoned else obstacle.cause
        message = _MESSAGES[cause].format(place)
        if self._patience is None:
            message += " It waits for that. To give up, set abandon_after or press Ctrl-C again."
        self._emit(
            events.RUN_WARNING, "warning", cause=cause, call=text, source=str(call), message=message
        )
