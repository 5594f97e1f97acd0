"""What the monitor and the report know of some logs, in memory that does not grow with them."""

import copy
import os
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence

from dataflow.events import Event
from dataflow.logs.files import LogError, LogFile
from dataflow.logs.foreign import Columns, Metric, Reader, listed
from dataflow.logs.own import merged
from dataflow.termination.ledger import Ledger, LoopStatus
from dataflow.termination.logged import LoggedLoops
from dataflow.termination.overview import Overview

KEPT = 100
"""So many of the latest troubled loops are kept for showing, and as many healthy ones."""

MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
"""What an event raises if it has the right fields with the wrong things inside."""

OnEnd = Callable[[LoopStatus], None]


class Survey(ABC):
    """A running summary of some logs, for the monitor and the report."""

    _wanted: str
    """What a line that is skipped is not."""

    def __init__(self, logs: Sequence[LogFile], on_end: OnEnd) -> None:
        self.lock = threading.Lock()
        self.lines_used = 0
        self._logs = logs
        self._on_end = on_end
        self._overview = Overview()
        self._troubled: deque[tuple[int, LoopStatus]] = deque(maxlen=KEPT)
        self._healthy: deque[tuple[int, LoopStatus]] = deque(maxlen=KEPT)
        self._saw_runaway = False

    def read(self, *, more_to_come: bool = False) -> None:
        """Take in what the logs hold by now."""
        self._take_in(more_to_come)
        if not self.lines_used and not more_to_come:
            raise LogError(self._nothing_found())

    @abstractmethod
    def live(self) -> list[LoopStatus]: ...

    @abstractmethod
    def _take_in(self, more_to_come: bool) -> None: ...

    @abstractmethod
    def _nothing_found(self) -> str: ...

    @property
    def skipped(self) -> int:
        return sum(log.skipped for log in self._logs)

    @property
    def has_runaway(self) -> bool:
        return self._saw_runaway or any(loop.is_runaway for loop in self.live())

    def loops(self) -> list[LoopStatus]:
        """The loops to show: those that were kept, in the order of their ends, then the live."""
        ended = sorted([*self._healthy, *self._troubled], key=lambda kept: kept[0])
        live = self.live()
        shown = {*[x for x in live if x.is_troubled][-KEPT:], *live[-KEPT:]}
        return [loop for _, loop in ended] + [loop for loop in live if loop in shown]

    def overview(self) -> Overview:
        overview = copy.deepcopy(self._overview)
        for loop in self.live():
            overview.add(loop)
        return overview

    def notes(self) -> list[str]:
        """What the reader should know about the logs themselves."""
        notes = [log.damage for log in self._logs if log.damage]
        if not self.lines_used and self.skipped:
            notes.append(self._nothing_found())
        elif self.skipped:
            lines = "1 line that is" if self.skipped == 1 else f"{self.skipped:,} lines that are"
            notes.append(f"Skipped {lines} not {self._wanted}.")
        return notes

    def _whereabouts(self) -> str:
        names = ", ".join(log.name for log in self._logs)
        damage = "".join(f" {log.damage}" for log in self._logs if log.damage)
        return f"in {names} ({self.skipped:,} other lines).{damage}"

    def _add_ended(self, loop: LoopStatus) -> None:
        self._overview.add(loop)
        self._saw_runaway |= loop.is_runaway
        (self._troubled if loop.is_troubled else self._healthy).append((self.lines_used, loop))
        self._on_end(loop)


class _EventSurvey(Survey):
    _wanted = "one of our events"

    def __init__(self, logs: Sequence[LogFile], on_end: OnEnd) -> None:
        super().__init__(logs, on_end)
        self._ledger = Ledger(self._add_ended)

    def live(self) -> list[LoopStatus]:
        return list(self._ledger.live())

    def _take_in(self, more_to_come: bool) -> None:
        # Whatever had died by this moment has its last lines among those that are read next.
        now, dead = time.time(), self._ledger.started_runs(_has_died)
        for log, event in merged(self._logs, more_to_come=more_to_come):
            with self.lock:
                try:
                    self._ledger.read(event)
                    self.lines_used += 1
                    self._saw_runaway |= event.get("status") == "runaway"
                except MALFORMED:
                    log.skipped += 1
        with self.lock:
            self._ledger.end_vanished(
                now, dead if more_to_come else self._ledger.started_runs(_has_died)
            )

    def _nothing_found(self) -> str:
        found = (
            f"There are no dataflow events {self._whereabouts()} Write them with "
            "df.Session(log=PATH), or with a structlog logger that renders JSON in UTF-8."
        )
        options = Columns(self._logs).suggestion()
        return f"{found}\nAnother program's log can be judged too. {options}" if options else found


class _MetricSurvey(Survey):
    def __init__(self, logs: Sequence[LogFile], on_end: OnEnd, metric: Metric) -> None:
        super().__init__(logs, on_end)
        self._metric, self._reader = metric, Reader(metric)
        self._loops = LoggedLoops(metric, [log.name for log in logs], self._add_ended)
        self._wanted = f"a reading of {metric.value}"

    def live(self) -> list[LoopStatus]:
        return list(self._loops.live())

    def notes(self) -> list[str]:
        notes = super().notes() + (self._unusable() if self.lines_used else [])
        if self._metric.by is None and self._loops.is_interleaved:
            notes.append(
                f"{self._metric.iteration} keeps repeating or going back. If several loops share "
                "the log, name the field that tells them apart with --by."
            )
        return notes

    def _take_in(self, more_to_come: bool) -> None:
        for reading in self._reader.readings(self._logs, more_to_come=more_to_come):
            with self.lock:
                self._loops.read(reading)
                self.lines_used += 1

    def _unusable(self) -> list[str]:
        return [
            f"{name} is no usable number in {count:,} line{'s' * (count > 1)}, such as {text}."
            for name, (count, text) in [*self._reader.unusable.items()]
        ]

    def _nothing_found(self) -> str:
        columns, wanted = Columns(self._logs), self._metric.fields
        said = [f"No line gives {' and '.join(wanted)} {self._whereabouts()}", *self._unusable()]
        if not columns.names or "\0" in "".join(columns.names):  # As UTF-16 reads in UTF-8.
            said.append("Lines must be JSON objects or name=value pairs, in UTF-8.")
        elif missing := [name for name in wanted if name not in columns.names]:
            said.append(f"There is no field {missing[0]}, only {listed([*columns.names])}.")
        return " ".join([*said, columns.suggestion()]).strip()


def survey_of(
    logs: Sequence[LogFile], metric: Metric | None = None, on_end: OnEnd = lambda loop: None
) -> Survey:
    """That of our own events or, given a metric, of another program's lines."""
    return _EventSurvey(logs, on_end) if metric is None else _MetricSurvey(logs, on_end, metric)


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
