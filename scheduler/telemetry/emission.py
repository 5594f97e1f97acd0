"""Sends a run's events to its log, its readers and its analyzer."""

import logging
import logging.handlers
import os
import threading
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any

from dataflow.events import FORMAT_VERSION, Event

Sink = Callable[[Event], None]

logger = logging.getLogger("dataflow")


class Emitter:
    """Delivers one run's events in one order to all, from whichever thread has one."""

    def __init__(
        self, run_id: str, sinks: Sequence[Sink], observer: Callable[[Event], int | None]
    ) -> None:
        self.run_id = run_id
        self.lock = threading.RLock()
        self._sinks = sinks
        self._observer: Callable[[Event], int | None] | None = observer

    def emit(self, name: str, level: str, **fields: Any) -> int | None:
        """Returns the iteration of this event's loop that the observer wants to see, if any."""
        with self.lock:
            if self._observer is None:
                return None  # An abandoned thread has outlived its run.
            event = {
                "event": name,
                "timestamp": datetime.now(UTC).isoformat(timespec="microseconds"),
                "level": level,
                "version": FORMAT_VERSION,
                "run_id": self.run_id,
                **fields,
            }
            for sink in self._sinks:
                sink(event)
            return self._observer(event)

    def close(self) -> None:
        """End the stream, and let go of the observer, which refers back to the run."""
        with self.lock:
            self._observer = None


class _LogFile(logging.handlers.WatchedFileHandler):
    """Appends whole lines, and opens its path again if the file has been rotated away."""

    def write_line(self, line: str) -> None:
        assert self.lock is not None
        with self.lock:
            self.reopenIfNeeded()
            assert self.stream is not None
            self.stream.write(line + "\n")
            self.stream.flush()

    debug = info = warning = write_line


class Log:
    """A session's log: a JSON Lines file, the user's structlog logger, or just warnings.

    structlog is imported on first need, as it takes longer to load than the rest of the library.
    """

    def __init__(self, target: Any) -> None:
        self.is_kept = target is not None
        self._file = None
        self._logger = target
        self._has_failed = False
        if isinstance(target, str | os.PathLike):
            import structlog

            self._file = _LogFile(target, encoding="utf-8")
            renderer = structlog.processors.JSONRenderer(allow_nan=False)
            self._logger = structlog.BoundLogger(self._file, [_event_first, renderer], {})
        elif target is not None and not hasattr(target, "bind"):
            raise TypeError(
                f"log must be a path or a structlog logger, not a {type(target).__name__}. "
                "Wrap a standard logger with structlog.wrap_logger."
            )

    def __call__(self, event: Event) -> None:
        try:
            if self._logger is not None:
                getattr(self._logger, event["level"])(**event)
            elif event["level"] == "warning":
                _warn(event)
        except Exception as error:
            self._report(error)

    def close(self) -> None:
        try:
            if self._file:
                self._file.close()
        except OSError as error:
            self._report(error)

    def _report(self, error: Exception) -> None:
        if not self._has_failed:
            self._has_failed = True
            logger.warning("The event log is losing events: %r. Runs are not affected.", error)


def _event_first(logger: Any, method: str, event: Any) -> Event:
    """Readers find the start of an event by this key, even after a line that a crash cut."""
    return {"event": event["event"], **event}


def _warn(event: Event) -> None:
    import structlog

    if structlog.is_configured():
        structlog.get_logger("dataflow").warning(**event)
    else:  # Unconfigured, structlog would print to the application's standard output.
        logger.warning("%s: %s", event["event"], event["message"])
