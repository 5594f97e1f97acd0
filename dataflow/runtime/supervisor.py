"""One run's events and the verdicts on them: it decides when the run must stop, and says why."""

import asyncio
import math
import os
import secrets
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from traceback import format_exception_only
from typing import Any, NamedTuple

from dataflow import events
from dataflow.errors import RunawayLoopError, RunTimeoutError
from dataflow.events import Event
from dataflow.scheduler.telemetry.emission import Emitter, Sink, logger
from dataflow.scheduler.telemetry.listeners import RunInfo
from dataflow.scheduler.telemetry.sampling import NOTICED_AFTER, RunSampler
from dataflow.termination.analyzer import Analyzer
from dataflow.termination.report import Report
from dataflow.termination.watch import Watch

_STATUSES = {"error": "failed", "out_of_memory": "failed", "budget": "runaway"}


class Stop(NamedTuple):
    """The decision to end a run, with the error that it ends with."""

    error: RunawayLoopError | RunTimeoutError
    reason: str
    frame: str | None
    """The frame at fault, or `None` if all are stopped alike."""


class Supervisor:
    """The owner of a run's events, analyzer and deadline.

    `on_stop` is called, from any thread, with the error that the run must end with.

    `is_read` says that someone reads all the events, and `is_glanced_at` that someone follows
    only the run's progress. `labels` are in each event.
    """

    def __init__(
        self,
        name: str,
        watch: Watch,
        sinks: Sequence[Sink],
        on_stop: Callable[[BaseException], None],
        *,
        timeout: float | None,
        is_read: bool,
        is_glanced_at: bool = False,
        labels: Mapping[str, Any] | None = None,
    ) -> None:
        self.info = RunInfo(secrets.token_hex(8), name)
        self.stop: Stop | None = None
        self._watch = watch
        self._on_stop: Callable[[BaseException], None] | None = on_stop
        self._started_at = time.perf_counter()
        self._has_begun = self._analyzer_has_failed = False
        # One who only glances at a run's progress has no use for that of its first moments.
        forecasts_from = 0.0 if is_read else NOTICED_AFTER if is_glanced_at else math.inf
        self._analyzer = Analyzer(watch, forecasts_from=forecasts_from)
        self.emitter = Emitter(self.info.id, sinks, self._analyze, labels)
        # With little grace, trends are judged before the clock has paid for enough samples.
        self.sampler = RunSampler(
            self.emitter,
            watch.budget,
            detailed=is_read or watch.grace < 1,
            deadline=math.inf if timeout is None else self._started_at + timeout,
        )

    def begin(self) -> bool:
        """Report the run's start. Returns whether that was still to do."""
        is_first, self._has_begun = not self._has_begun, True
        if is_first:
            self.emitter.emit(
                events.RUN_STARTED,
                "info",
                function=self.info.name,
                host=socket.gethostname(),
                pid=os.getpid(),
                watch=self._watch.as_fields(),
            )
        return is_first

    def time_out(self, seconds: float, ops: Sequence[str]) -> None:
        """`ops` are those in flight."""
        if self.stop is None:
            with self.emitter.lock:
                report = self._analyzer.timeout_report(seconds, ops)
            self._stop(Stop(RunTimeoutError(report), "timeout", None))

    def interruption_report(self, how: str, ops: Sequence[str]) -> Report:
        """Where the run is, at a signal."""
        with self.emitter.lock:
            seconds = time.perf_counter() - self._started_at
            return self._analyzer.interruption_report(how, seconds, ops)

    def end_loops(self, error: BaseException | None, failed_frame: str | None) -> None:
        """Report the end of the loops that are still live, and record the run's in `info`."""
        reason, culprit = self._reason(error, failed_frame)
        if self.stop and self.stop.error is error:
            self.stop.error.state = self.sampler.state()
        self.sampler.close_all(reason, culprit)
        self.info.error, self.info.status = error, _STATUSES.get(reason, reason)
        for node, count in self.sampler.counts.items():
            self.info.firings[node.op.kind, node.name] += count

    def end(self) -> None:
        """Report the run's end. Nothing is emitted after it."""
        info, error = self.info, self.info.error
        info.duration = time.perf_counter() - self._started_at
        self.emitter.emit(
            events.RUN_FINISHED,
            "info",
            status=info.status,
            duration=info.duration,
            error=None if error is None else "".join(format_exception_only(error)).strip(),
        )
        self.emitter.close()
        self._on_stop = None  # It refers back to the run, and so to its result.

    def _reason(self, error: BaseException | None, frame: str | None) -> tuple[str, str | None]:
        if error is None:
            return "done", None
        if self.stop and self.stop.error is error:
            return self.stop.reason, self.stop.frame
        if isinstance(error, asyncio.CancelledError):
            return "cancelled", None
        return "out_of_memory" if isinstance(error, MemoryError) else "error", frame

    def _analyze(self, event: Event) -> int | None:
        if self.stop:
            return None
        try:
            findings = self._analyzer.read(event)
        except Exception:  # A fault in watching must not cost the user a result.
            if not self._analyzer_has_failed:
                logger.exception("The analyzer could not judge a loop. The run goes on.")
            findings, self._analyzer_has_failed = [], True
        for finding in findings:
            place = {
                key: event[key]
                for key in ("frame", "instance", "observed", "estimated")
                if key in event
            }
            self.emitter.emit(finding.name, finding.level, **place, **finding.fields)
            report = finding.report
            if report and self._watch.stops(report.certainty, report.cause):
                reason = "budget" if report.cause == "budget" else "runaway"
                self._stop(Stop(RunawayLoopError(report), reason, report.frame))
        return self._analyzer.wanted(event)

    def _stop(self, stop: Stop) -> None:
        self.stop = self.stop or stop
        self.sampler.prepare_for_stop()
        if on_stop := self._on_stop:
            on_stop(self.stop.error)
