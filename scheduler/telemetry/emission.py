"""Sends a run's events to its log, its readers and its analyzer."""

import contextlib
import logging
import logging.handlers
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from dataflow.events import FORMAT_VERSION, Event

Sink = Callable[[Event], None]

logger = logging.getLogger("dataflow")


class Emitter:
    """Delivers one run's events in one order to all, from whichever thread has one.

    `labels` are added to each.
    """

    def __init__(
        self,
        run_id: str,
        sinks: Sequence[Sink],
        observer: Callable[[Event], int | None],
        labels: Mapping[str, Any] | None = None,
    ) -> None:
        self.run_id = run_id
        self._labels = labels or {}
        self.lock = threading.RLock()
        self._sinks = sinks
        self._observer: Callable[[Event], int | None] | None = observer

    def emit(self, name: str, level: str, /, **fields: Any) -> int | None:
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
                **self._labels,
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

    stream: Any

    def _open(self) -> Any:
        """Without a buffer, whose contents a forked child would write a second time."""
        return open(self.baseFilename, "ab", buffering=0)

    def write_line(self, line: str) -> None:
        assert self.lock is not None
        with self.lock:
            self.reopenIfNeeded()
            unwritten = f"{line}\n".encode()
            while unwritten:
                unwritten = unwritten[self.stream.write(unwritten) :]

    debug = info = warning = write_line


class Log:
    """A session's log: a JSON Lines file, the user's structlog logger, or just warnings.

    structlog is imported on first need, as it takes longer to load than the rest of the library.
    """

    def __init__(self, target: Any) -> None:
        self.is_kept = target is not None
        self._file = None
        self._logger = target
        self._default = None
        self._has_failed = False
        self._reserved: set[str] = set()
        """The fields that the application's setup has turned out not to take."""
        if isinstance(target, str | os.PathLike):
            import structlog

            self._file = _LogFile(target)
            renderer = structlog.processors.JSONRenderer(allow_nan=False)
            self._logger = structlog.BoundLogger(self._file, [_event_first, renderer], {})
        elif target is not None and not hasattr(target, "bind"):
            raise TypeError(
                f"log must be a path or a structlog logger, not a {type(target).__name__}. "
                "Wrap a standard logger with structlog.wrap_logger."
            )
        elif target is not None:
            self._logger = _blocking(target)
        elif (library := sys.modules.get("structlog")) and library.is_configured():
            self._default = _blocking(library.get_logger("dataflow"))

    def __call__(self, event: Event) -> None:
        try:
            if self._logger is not None:
                self._send(self._logger, event)
            elif event["level"] == "warning":
                self._warn(event)
        except Exception as error:
            self._report(error)

    def close(self) -> None:
        try:
            if self._file:
                self._file.close()
        except OSError as error:
            self._report(error)

    def _warn(self, event: Event) -> None:
        import structlog

        if structlog.is_configured():
            self._send(self._default or structlog.get_logger("dataflow"), event)
        else:  # Unconfigured, structlog would print to the application's standard output.
            logger.warning("%s: %s", event["event"], event["message"])

    def _send(self, target: Any, event: Event) -> None:
        """A setup may pass the fields as `extra`, where `logging` refuses a record's own names."""
        reserved = self._reserved
        fields = {f"{key}_" if key in reserved else key: value for key, value in event.items()}
        try:
            getattr(target, event["level"])(**fields)
        except KeyError as error:
            if reserved or "in LogRecord" not in str(error):
                raise
            self._reserved = {*vars(logging.makeLogRecord({})), "message", "asctime"}
            self._send(target, event)

    def _report(self, error: Exception) -> None:
        if not self._has_failed:
            self._has_failed = True
            logger.warning("The event log is losing events: %r. Runs are not affected.", error)


def _event_first(logger: Any, method: str, event: Any) -> Event:
    """Readers find the start of an event by this key, even after a line that a crash cut."""
    return {"event": event["event"], **event}


def _blocking(target: Any) -> Any:
    """The logger itself, unless its methods are coroutines, as an `AsyncBoundLogger`'s are.

    Such a one can be made only on an event loop, and events come from other threads.
    """
    with contextlib.suppress(RuntimeError):  # There is no running loop.
        if type(bound := target.bind()).__name__ == "AsyncBoundLogger":
            return bound.sync_bl
    return target
