"""Picks the readings of one number out of another program's log."""

import itertools
import json
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dataflow.logs.fields import TIME_FIELDS, counter, fields_of, number, time_of_line
from dataflow.logs.files import LogFile

_MAX_ITERATION = 1e18
_MAX_NAME = 200
_FIELDS_LISTED = 20
_COUNTER_NAME = re.compile("step|iter|epoch|round", re.IGNORECASE)
_VALUE_NAME = re.compile("loss|resid|err|obj|cost", re.IGNORECASE)


@dataclass(frozen=True)
class Metric:
    """The fields of a log that tell of a loop, and the value at which it is done."""

    iteration: str
    value: str
    target: float | None = None
    by: str | None = None

    @property
    def fields(self) -> list[str]:
        return [self.iteration, self.value, *([] if self.by is None else [self.by])]


class Measurement(NamedTuple):
    """What one line says of one loop."""

    log: str
    frame: str
    iteration: float
    value: float
    time: float | None


class Reader:
    """A reader of one metric, which remembers the fields that held no number."""

    def __init__(self, metric: Metric) -> None:
        self._metric, self._wanted = metric, metric.fields
        self.unusable: dict[str, tuple[int, str]] = {}
        """For such a field, the number of lines and the latest text."""

    def readings(self, logs: Sequence[LogFile], *, more_to_come: bool) -> Iterator[Measurement]:
        """File by file, by their first readings, so that rotated files may come in any order."""
        streams = [self._readings_of(log, more_to_come) for log in logs]
        started = [(first, rest) for rest in streams if (first := next(rest, None))]
        for first, rest in sorted(started, key=lambda x: (x[0].time or 0, x[0].iteration)):
            yield first
            yield from rest

    def _readings_of(self, log: LogFile, more_to_come: bool) -> Iterator[Measurement]:
        for line in log.lines(more_to_come=more_to_come):
            if reading := self._reading(line, log):
                yield reading
            else:
                log.skip(line)

    def _reading(self, line: str, log: LogFile) -> Measurement | None:
        metric, fields = self._metric, fields_of(line)
        if not all(name in fields for name in self._wanted):
            return None
        iteration, value = counter(fields[metric.iteration]), number(fields[metric.value])
        is_counted = iteration is not None and 0 <= iteration < _MAX_ITERATION
        if iteration is None or value is None or not is_counted:
            name = metric.value if is_counted else metric.iteration
            count, _ = self.unusable.get(name, (0, ""))
            self.unusable[name] = count + 1, json.dumps(fields[name])[:40]
            return None
        frame = metric.value if metric.by is None else fields[metric.by]
        return Measurement(
            log.name,
            (frame if isinstance(frame, str) else json.dumps(frame))[:_MAX_NAME],
            int(iteration) if iteration.is_integer() else iteration,
            value,
            time_of_line(line, fields),
        )


class Columns:
    """The fields in the latest lines that were skipped, for telling what to ask for."""

    def __init__(self, logs: Sequence[LogFile]) -> None:
        self._numbers: dict[str, list[float]] = {}
        self.names: dict[str, None] = {}
        for line in (line for log in logs for line in [*log.latest_skipped]):
            for name, value in fields_of(line).items():
                self.names[name] = None
                if (found := counter(value)) is not None:
                    self._numbers.setdefault(name, []).append(found)

    def suggestion(self) -> str:
        """A sentence or two, or nothing if no field holds numbers."""
        if not self._numbers:
            return ""
        names = [name for name in self._numbers if name not in TIME_FIELDS]
        count = max(names, key=self._like_a_counter, default="FIELD")
        others = (name for name in names if name != count)
        value = max(others, key=self._like_a_value, default="FIELD")
        options = shlex.join(["--iteration", count, "--value", value])
        return (
            f"The numeric fields are {listed([*self._numbers])}. To judge one, try {options}. "
            "Add --target NUMBER for a forecast, and --by FIELD if several loops share the log."
        )

    def _like_a_counter(self, name: str) -> tuple[bool, bool, bool]:
        column = self._numbers[name]
        rises = sum(a < b for a, b in itertools.pairwise(column))
        is_whole = all(x.is_integer() for x in column)
        return bool(_COUNTER_NAME.search(name)), is_whole, 3 * rises > len(column)

    def _like_a_value(self, name: str) -> tuple[bool, int]:
        return bool(_VALUE_NAME.search(name)), len(set(self._numbers[name]))


def listed(names: Sequence[str]) -> str:
    more = len(names) - _FIELDS_LISTED
    return ", ".join(names[:_FIELDS_LISTED]) + (f" and {more:,} more" if more > 0 else "")
