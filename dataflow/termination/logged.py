"""The loops of another program, known by one number that it logs."""

import dataclasses
import itertools
import math
import os
import statistics
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, cast

from dataflow.events import Event, encode_number
from dataflow.logs.foreign import Measurement, Metric
from dataflow.termination import arrival, causes, curves
from dataflow.termination.fits import Forecast
from dataflow.termination.ledger import LoopStatus
from dataflow.termination.record import LoopRecord
from dataflow.termination.report import Report, show
from dataflow.termination.stretches import Curve
from dataflow.termination.verdicts import Verdict
from dataflow.termination.watch import Watch

MAX_LIVE = 10_000
"""Past this many loops, the one that has been silent for longest is taken to have ended."""

_KEPT = 2048
_SHOWN = 128
_LATEST = 9
_STEPS_LOST = 3
_LARGEST = 1e150
"""Past this, the squares in a fit overflow."""
_IN_SECONDS = ("seconds_left", "seconds_range")
_TRENDS = {"stalled": "level", "oscillating": "oscillating"}
_ADVICE = {
    "nan_or_infinity": "Take smaller steps, and check the inputs at about that iteration.",
    "stalled": "Check that the target can be reached, or stop on a lack of progress.",
    "moving_away": "Check the target, the sign of the update and the size of the steps.",
}


class LoggedRecord(LoopRecord):
    """An even spread of one loop's readings, in bounded memory, and the verdict on them."""

    def __init__(self, metric: Metric, first: Measurement, instance: int) -> None:
        against = "" if metric.target is None else f"against {show(metric.target)}"
        entered = {"run_id": first.log, "frame": first.frame, "instance": instance}
        super().__init__(
            entered | {"tests": [{"left": metric.value, "op": "", "right": against}]}, Watch()
        )
        self._metric, self._first, self.last = metric, first, first
        self._spread: list[Measurement] = []
        self._latest: deque[Measurement] = deque(maxlen=_LATEST)
        self._steps: deque[float] = deque(maxlen=_LATEST)
        self._count, self._stride, self._step = 0, 1, 0.0
        self._start: float | None = None
        self._began: float | None = None
        self._has_mended = False
        self._verdict: tuple[Measurement, Verdict | None] | None = None

    def continues_with(self, reading: Measurement) -> bool:
        """Whether its counter goes on. A line or two may come late."""
        behind = self.iteration - reading.iteration
        return behind <= 0 or (
            behind < 2 * self._step and reading.iteration > self._first.iteration
        )

    def is_taken_up_by(self, reading: Measurement) -> bool:
        """Whether another file's first reading is its next. A rotation may lose a line or two."""
        ahead = reading.iteration - self.iteration
        return 0 < ahead <= _STEPS_LOST * max(self._steps, default=1)

    def take(self, reading: Measurement) -> None:
        if reading.iteration < self.iteration:
            return
        if reading.time is None:
            reading = reading._replace(time=self.last.time)
        elif self._began is None:
            self._began = reading.time
        if self._count and reading.iteration > self.iteration:
            self._step = reading.iteration - self.iteration
            self._steps.append(self._step)
        if self._start is not None and not math.isfinite(self.last.value):
            self._has_mended |= math.isfinite(reading.value)
        self.last, self.iteration = reading, cast(int, reading.iteration)  # Epochs may be split.
        self._latest.append(reading)
        self.latest, self.elapsed = {"timestamp": reading.time}, self._elapsed_at(reading)
        if self._start is None and math.isfinite(reading.value):
            self._start = reading.value
        if self._count % self._stride == 0:
            self._spread.append(reading)
            if len(self._spread) == _KEPT:
                self._spread, self._stride = self._spread[::2], 2 * self._stride
        self._count += 1

    @property
    def samples(self) -> list[Event]:
        readings = self._spread[:: 1 + len(self._spread) // _SHOWN]
        readings += [] if readings[-1] is self.last else [self.last]
        return [*map(self._sample, readings)]

    @property
    def latest_samples(self) -> list[Event]:
        return [*map(self._sample, self._latest)]

    @property
    def has_arrived(self) -> bool:
        """Whether its last reading, or most of the latest, have met the target."""
        target, start = self._metric.target, self._start
        if target is None or start is None or not math.isfinite(self.last.value):
            return False
        met = [x.value <= target if start >= target else x.value >= target for x in self._latest]
        return met[-1] or 2 * sum(met) > len(met)

    @property
    def direction(self) -> str | None:
        if self._is_broken:
            return "non-finite"
        cause = verdict.cause if (verdict := self.verdict()) else ""
        return _TRENDS.get(cause) or curves.direction(*self._curve())

    def forecast(self) -> Forecast | None:
        target = self._metric.target
        return None if target is None else arrival.forecast(self._curve()[0], target)

    def verdict(self) -> Verdict | None:
        if self._verdict is None or self._verdict[0] is not self.last:
            cause = self._trouble()
            self._verdict = self.last, self._suspicion(cause) if cause else None
        return self._verdict[1]

    def remark(self, reason: str) -> Verdict | None:
        return None

    @property
    def _is_broken(self) -> bool:
        """Mixed precision overflows now and then, and a best value may be infinite at first."""
        values = [x.value for x in self._latest][-3 if self._has_mended else -1 :]
        if self._start is None and not math.isnan(values[-1]):
            return False
        return not any(map(math.isfinite, values))

    def _curve(self) -> tuple[Curve, list[float]]:
        readings = self._spread + ([] if self._spread[-1] is self.last else [self.last])
        by_iteration = itertools.groupby(
            (x for x in readings if abs(x.value) < _LARGEST), lambda x: x.iteration
        )
        curve = [(i, statistics.median([x.value for x in same])) for i, same in by_iteration]
        latest = [x.value for x in self._latest if abs(x.value) < _LARGEST]
        return (curve, latest) if latest else ([], [])

    def _trouble(self) -> str | None:
        if self._is_broken:
            return "nan_or_infinity"
        if self.has_arrived:
            return None
        if _LARGEST <= abs(self.last.value) < math.inf and abs(self._start or 0) < _LARGEST:
            return "diverging"
        if self._metric.target is None:
            return "diverging" if curves.is_blowing_up(*self._curve()) else None
        return curves.trouble(*self._curve(), self._metric.target)

    def _suspicion(self, cause: str) -> Verdict:
        name, target = self._metric.value, self._metric.target
        against = "" if target is None else f" against {show(target)}"
        detail = causes.TROUBLES[cause].format(f"`{name}`")
        detail += f" ({show(self.last.value)}{against} at iteration {self.iteration:,})"
        return Verdict("suspected", cause, self.iteration, detail, {}, (name,))

    def _elapsed_at(self, reading: Measurement) -> float:
        return 0.0 if reading.time is None or self._began is None else reading.time - self._began

    def _sample(self, reading: Measurement) -> Event:
        comparison = {"left": encode_number(reading.value), "op": "", "right": self._metric.target}
        return {
            "iteration": reading.iteration,
            "elapsed": self._elapsed_at(reading),
            "comparisons": [comparison],
            "variables": {},
        }


class LoggedStatus(LoopStatus):
    """One such loop, as of now. Unless it has met its target, only a restart shows its end."""

    def __init__(self, record: LoggedRecord, label: str, ending: str | None = None) -> None:
        super().__init__(record, None, "condition_false" if record.has_arrived else ending)
        self._logged, self._label = record, label

    @property
    def label(self) -> str:
        return self._label

    @cached_property
    def trend(self) -> str | None:
        return self._logged.direction

    @cached_property
    def forecast(self) -> dict[str, Any] | None:
        found = super().forecast
        is_timed = self.record.elapsed > 0
        return found if is_timed else found and found | dict.fromkeys(_IN_SECONDS)

    @cached_property
    def report(self) -> Report | None:
        if (report := super().report) is None:
            return None
        return dataclasses.replace(
            report,
            advice=_ADVICE.get(report.cause, report.advice),
            timing=report.timing if self.record.elapsed > 0 else {},
        )


class LoggedLoops:
    """The live loops of some logs. Each is handed over when it ends."""

    def __init__(
        self, metric: Metric, logs: Sequence[str], on_end: Callable[[LoopStatus], None]
    ) -> None:
        self._metric, self._on_end, self._labels = metric, on_end, _short_names(logs)
        self._live: OrderedDict[tuple[str, str], LoggedRecord] = OrderedDict()
        self._logs: dict[str, None] = {}
        self._readings = self._setbacks = 0

    @property
    def is_interleaved(self) -> bool:
        """Whether the counter so often fails to rise that the lines may be of several loops."""
        return self._setbacks > max(self._readings / 4, 5)

    def read(self, reading: Measurement) -> None:
        key = reading.log, reading.frame
        loop = self._live.pop(key, None) or self._rotated_out(reading)
        self._readings += 1
        self._setbacks += loop is not None and reading.iteration <= loop.iteration
        if loop is None:
            loop = LoggedRecord(self._metric, reading, 0)
        elif not loop.continues_with(reading):
            self._on_end(self._status(loop, "restarted"))
            loop = LoggedRecord(self._metric, reading, loop.entered["instance"] + 1)
        loop.take(reading)
        self._live[key] = loop
        if len(self._live) > MAX_LIVE:
            self._on_end(self._status(self._live.popitem(last=False)[1], "fell_silent"))

    def live(self) -> Iterator[LoopStatus]:
        in_order = sorted(self._live.values(), key=lambda x: (x.entered["run_id"], x.frame))
        return map(self._status, in_order)

    def _status(self, loop: LoggedRecord, ending: str | None = None) -> LoggedStatus:
        return LoggedStatus(loop, self._labels[loop.entered["run_id"]], ending)

    def _rotated_out(self, reading: Measurement) -> LoggedRecord | None:
        """The loop of another file that this reading takes up, if any."""
        self._logs[reading.log] = None
        for log in reversed(self._logs):
            loop = self._live.get((log, reading.frame))
            if loop and loop.is_taken_up_by(reading):
                return self._live.pop((log, reading.frame))
        return None


def _short_names(paths: Sequence[str]) -> dict[str, str]:
    """Each file's name, with as many of its folders as tell it from others of that name."""
    by_name: dict[str, list[str]] = defaultdict(list)
    for path in paths:
        by_name[os.path.basename(path)].append(path)
    names: dict[str, str] = {}
    for same in by_name.values():
        parts = [os.path.abspath(path).split(os.sep) for path in same]
        levels = enumerate(zip(*parts, strict=False))
        shared = next((n for n, level in levels if len(set(level)) > 1), -1)
        names |= {path: os.sep.join(x[shared:]) for path, x in zip(same, parts, strict=True)}
    return names
