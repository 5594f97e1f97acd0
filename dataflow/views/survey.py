"""What the monitor and the report know of some logs, in memory that does not grow with them."""

import copy
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

from dataflow.events import Event
from dataflow.logs import LogError, LogFile, merged
from dataflow.termination.ledger import Ledger, LoopStatus
from dataflow.termination.overview import Overview

KEPT = 100
"""So many of the latest troubled loops are kept for showing, and as many healthy ones."""

MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
"""What an event raises if it has the right fields with the wrong things inside."""


class Survey:
    """A running summary of some logs, for the monitor and the report."""

    def __init__(
        self, logs: Sequence[LogFile], on_end: Callable[[LoopStatus], None] = lambda loop: None
    ) -> None:
        self.lock = threading.Lock()
        self.events = 0
        self._logs = logs
        self._on_end = on_end
        self._ledger = Ledger(self._add_ended)
        self._overview = Overview()
        self._troubled: deque[LoopStatus] = deque(maxlen=KEPT)
        self._healthy: deque[LoopStatus] = deque(maxlen=KEPT)
        self._saw_runaway = False

    def read(self, *, more_to_come: bool = False) -> None:
        """Take in what the logs hold by now."""
        # Whatever had died by this moment has its last lines among those that are read next.
        now, dead = time.time(), self._ledger.started_runs(_has_died)
        for log, event in merged(self._logs, more_to_come=more_to_come):
            with self.lock:
                try:
                    self._ledger.read(event)
                    self.events += 1
                    self._saw_runaway |= event.get("status") == "runaway"
                except MALFORMED:
                    log.skipped += 1
        with self.lock:
            self._ledger.end_vanished(
                now, dead if more_to_come else self._ledger.started_runs(_has_died)
            )
        if not self.events and not more_to_come:
            damage = "".join(f" {log.damage}" for log in self._logs if log.damage)
            raise LogError(
                f"There are no dataflow events in {', '.join(log.name for log in self._logs)} "
                f"({self.skipped:,} other lines).{damage} Write them with df.Session(log=PATH), or "
                "with a structlog logger that renders JSON in UTF-8."
            )

    @property
    def skipped(self) -> int:
        return sum(log.skipped for log in self._logs)

    @property
    def has_runaway(self) -> bool:
        return self._saw_runaway or any(loop.is_runaway for loop in self.live())

    def live(self) -> list[LoopStatus]:
        return list(self._ledger.live())

    def loops(self) -> list[LoopStatus]:
        """The loops to show: those that were kept, in the order of their ends, then the live."""
        ended = sorted([*self._healthy, *self._troubled], key=lambda loop: loop.ended_at or 0)
        return ended + self.live()

    def overview(self) -> Overview:
        overview = copy.deepcopy(self._overview)
        for loop in self.live():
            overview.add(loop)
        return overview

    def notes(self) -> list[str]:
        """What the reader should know about the logs themselves."""
        notes = [log.damage for log in self._logs if log.damage]
        if self.skipped:
            lines = (
                "1 line that is not"
                if self.skipped == 1
                else f"{self.skipped:,} lines that are not"
            )
            notes.append(f"Skipped {lines} one of our events.")
        return notes

    def _add_ended(self, loop: LoopStatus) -> None:
        self._overview.add(loop)
        self._saw_runaway |= loop.is_runaway
        (self._troubled if loop.is_troubled else self._healthy).append(loop)
        self._on_end(loop)


def _has_died(started: Event) -> bool:
    """Whether a run's process was on this machine and is gone."""
    pid = started.get("pid")
    if os.name != "posix" or started.get("host") != socket.gethostname() or type(pid) is not int:
        return False
    try:
        os.kill(max(pid, 1), 0)  # Signal 0 only asks whether the process exists.
    except (OSError, OverflowError) as error:
        return isinstance(error, ProcessLookupError)
    return False
