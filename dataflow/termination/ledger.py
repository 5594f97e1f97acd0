"""Follows all the loops of a log, over any number of runs and processes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any

from dataflow import events
from dataflow.events import Event
from dataflow.termination import reporting
from dataflow.termination.record import LoopRecord
from dataflow.termination.report import Report
from dataflow.termination.variables import pattern
from dataflow.termination.verdicts import Verdict
from dataflow.termination.watch import Watch

SILENCE = 20 * events.HEARTBEAT
"""After this many seconds without a heartbeat, a loop's process is taken to have vanished."""

FAILURES = ("budget", "runaway", "timeout", "error", "out_of_memory", "process_vanished")
_REASON_FOR_STATUS = {"done": "condition_false", "failed": "error"}


def time_of(event: Event) -> float | None:
    """Seconds since the epoch. The application's logger may have put in a timestamp of its own."""
    stamp: Any = event.get("timestamp")
    try:
        return datetime.fromisoformat(stamp).timestamp() if type(stamp) is str else float(stamp)
    except (TypeError, ValueError, OverflowError):
        return None


def _latest_time(event: Event) -> float | None:
    """A timestamp with no zone may be local time or UTC, so take whichever is later."""
    in_utc = time_of({"timestamp": f"{event.get('timestamp')}+00:00"})
    return max(filter(None, (time_of(event), in_utc)), default=None)


class LoopStatus:
    """One entry into a frame, as of now. `reason` is `None` while it runs."""

    def __init__(self, record: LoopRecord, said: Event | None, reason: str | None) -> None:
        self.record = record
        self.run_id: str = record.entered["run_id"]
        self.frame = record.frame
        self.reason = reason
        self._message = ""
        if reason in ("condition_false", "max_iterations"):
            self.verdict = record.remark(reason)
        elif said:  # What the run's analyzer said comes first: the log may have lost its evidence.
            self.verdict, self._message = _logged_verdict(said), said["message"]
        else:
            self.verdict = record.proof or record.verdict()

    @property
    def label(self) -> str:
        """Its run, for a person: the job's id, the name, and the run's id if there is no job."""
        name, job_id = self.record.entered.get("name"), self.record.entered.get("job_id")
        run = self.run_id[:6] if job_id is None else f"job {job_id}"
        return f"{run} {name}" if name else run

    @property
    def is_runaway(self) -> bool:
        stopped = self.reason in ("runaway", "budget")
        return stopped or (self.verdict is not None and self.verdict.certainty is not None)

    @property
    def is_troubled(self) -> bool:
        return self.verdict is not None or self.reason in FAILURES

    @cached_property
    def ended_at(self) -> float | None:
        return time_of(self.record.latest)

    @cached_property
    def forecast(self) -> dict[str, Any] | None:
        return None if self.reason or self.verdict else reporting.forecast_fields(self.record)

    @cached_property
    def report(self) -> Report | None:
        if not self.is_troubled:
            return None
        detail = (
            f"ended at iteration {self.record.iteration:,}: {str(self.reason).replace('_', ' ')}"
        )
        verdict = self.verdict or Verdict(None, str(self.reason), self.record.iteration, detail)
        return reporting.make_report(self.record, verdict, self._message)

    @cached_property
    def trend(self) -> str | None:
        """The pattern of the moving side of the comparison that says most: a count says least."""
        tests = reporting.history(self.record).items()
        for _, samples in sorted(tests, key=lambda test: _dullness(*test)):
            side = 2 if samples[0][1] == samples[-1][1] and samples[0][2] != samples[-1][2] else 1
            return pattern([(sample[0], {"value": sample[side]}) for sample in samples])
        return None

    def as_json(self) -> dict[str, Any]:
        verdict = self.verdict
        is_verdict = verdict is not None and verdict.certainty is not None
        return {
            "run_id": self.run_id,
            "job_id": self.record.entered.get("job_id"),
            "name": self.record.entered.get("name"),
            "frame": self.frame,
            "instance": self.record.entered["instance"],
            "iterations": self.record.iteration,
            "observed": self.record.is_observed,
            "estimated": self.record.is_estimated,
            "elapsed": self.record.elapsed,
            "reason": self.reason,
            "certainty": verdict and verdict.certainty,
            "cause": verdict.cause if verdict and is_verdict else None,
            "warning": verdict.cause if verdict and not is_verdict else None,
            "message": verdict and (self._message or verdict.message(self.frame)),
            "forecast": self.forecast,
        }


def _dullness(text: str, samples: list[tuple[int, Any, Any]]) -> tuple[bool, bool]:
    return samples[0][1:] == samples[-1][1:], text.startswith("iteration <")


def _logged_verdict(event: Event) -> Verdict:
    at_fault = tuple(map(str, event["at_fault"]))
    certainty = event["certainty"]
    return Verdict(certainty, event["cause"], event["iteration"], "", event["evidence"], at_fault)


@dataclass
class _Run:
    started: Event | None = None
    watch: Watch = field(default_factory=Watch)
    loops: dict[tuple[str, int], LoopRecord] = field(default_factory=dict)
    said: dict[tuple[str, int], Event] = field(default_factory=dict)

    def status(self, key: tuple[str, int], reason: str | None) -> LoopStatus:
        return LoopStatus(self.loops[key], self.said.get(key), reason)


class Ledger:
    """The state of all the loops in a log.

    It keeps only the loops that are live, and hands each one over when it ends.
    """

    def __init__(self, on_end: Callable[[LoopStatus], None]) -> None:
        self._on_end = on_end
        self._runs: dict[str, _Run] = {}

    def read(self, event: Event) -> None:
        name, run_id = event["event"], event["run_id"]
        if not name.startswith(("run.", "frame.", "loop.")):
            return
        if name in (events.LOOP_FORECAST, events.LOOP_WARNING, events.RUN_WARNING):
            return  # They follow from the samples, or are about no loop.
        if name == events.RUN_FINISHED:
            self._end_run(run_id, _REASON_FOR_STATUS.get(event["status"]) or event["status"])
            return
        run = self._runs.get(run_id) or self._runs.setdefault(run_id, _Run())
        if name == events.RUN_STARTED:
            run.started, run.watch = event, Watch.from_fields(event["watch"])
            return
        key = event["frame"], event["instance"]
        loop = run.loops.get(key) or run.loops.setdefault(key, LoopRecord(event, run.watch))
        if name == events.LOOP_ITERATION:
            loop.add(event)
        elif name == events.LOOP_RUNAWAY:
            if key not in run.said or run.said[key]["certainty"] != "proven":
                run.said[key] = event  # A budget that is passed later leaves a proof standing.
            loop.iteration = max(loop.iteration, event["iteration"])
        elif name == events.LOOP_RECOVERED:
            run.said.pop(key, None)
        elif name == events.FRAME_EXITED:
            loop.latest, loop.iteration, loop.elapsed = (
                event,
                event["iterations"],
                event["duration"],
            )
            self._end_loop(run, key, event["reason"])

    def live(self) -> Iterator[LoopStatus]:
        return (run.status(key, None) for run in self._runs.values() for key in run.loops)

    def started_runs(self, matching: Callable[[Event], bool]) -> set[str]:
        """The unfinished runs whose `run.started` passes a test."""
        return {key for key, run in self._runs.items() if run.started and matching(run.started)}

    def end_vanished(self, now: float, dead: set[str]) -> None:
        """End these runs, whose process is known to be gone, and those that have fallen silent."""
        for run_id, run in list(self._runs.items()):
            heard = [time for loop in run.loops.values() if (time := _latest_time(loop.latest))]
            if run_id in dead or (heard and now - max(heard) > SILENCE):
                self._end_run(run_id, "process_vanished")

    def _end_run(self, run_id: str, reason: str) -> None:
        run = self._runs.pop(run_id, None) or _Run()
        for key in list(run.loops):
            self._end_loop(run, key, reason)

    def _end_loop(self, run: _Run, key: tuple[str, int], reason: str) -> None:
        loop, said = run.loops.pop(key), run.said.pop(key, None)
        self._on_end(LoopStatus(loop, said, reason))
