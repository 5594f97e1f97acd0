"""Tells what happens to jobs: as events in the worker's log, and in words to its operator."""

import contextlib
import logging
import sys
from collections import Counter
from datetime import UTC, datetime
from typing import Any

from dataflow.events import FORMAT_VERSION
from dataflow.scheduler.telemetry.emission import Log
from dataflow.worker.leases import Lease

logger = logging.getLogger("dataflow.worker")

HAPPENINGS = {
    **dict.fromkeys(("started", "done"), logging.DEBUG),
    **dict.fromkeys(("resumed", "released", "dropped"), logging.INFO),
    **dict.fromkeys(("restarted", "set_aside", "postponed", "recovered"), logging.WARNING),
    **dict.fromkeys(("failed", "runaway"), logging.WARNING),
}
"""What can happen to a job, and how loudly it is told."""


class Speaker(logging.Handler):
    """Writes to standard error. A job's text must not act as a terminal's control codes."""

    def emit(self, record: logging.LogRecord) -> None:
        text = "".join(c if c.isprintable() or c == "\n" else "?" for c in self.format(record))
        with contextlib.suppress(OSError):  # Its disk may be full too.
            sys.stderr.write(text.rstrip() + "\n")


class Journal:
    """A worker's record of what happens to jobs, as events and as log messages."""

    def __init__(self, worker: str, log: Any) -> None:
        self.counts: Counter[str] = Counter()
        self._worker = worker
        self._log = None if log is None else Log(log)

    def tell(self, lease: Lease, what: str, message: str, run_id: str | None = None) -> None:
        self.counts[what] += 1
        level = HAPPENINGS[what]
        logger.log(level, "Job %s (%s) %s. %s", lease.id, lease.name or lease.target, what, message)
        if self._log:
            self._log(
                {
                    "event": f"job.{what}",
                    "timestamp": datetime.now(UTC).isoformat(timespec="microseconds"),
                    "level": "warning" if level == logging.WARNING else "info",
                    "version": FORMAT_VERSION,
                    "run_id": run_id,
                    "job_id": lease.id,
                    "name": lease.name,
                    "target": lease.target,
                    "attempt": lease.attempts,
                    "worker": self._worker,
                    "message": message,
                }
            )

    def close(self) -> None:
        if self._log:
            self._log.close()
