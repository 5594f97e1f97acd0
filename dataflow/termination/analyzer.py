"""Reads a live run's events, and says what it finds as it finds it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from dataflow import events
from dataflow.events import Event
from dataflow.termination.record import LoopRecord
from dataflow.termination.report import Report, show_duration
from dataflow.termination.reporting import forecast_fields, make_report
from dataflow.termination.verdicts import Verdict
from dataflow.termination.watch import Watch


class Finding(NamedTuple):
    """An event to add to the stream."""

    name: str
    level: str
    fields: dict[str, Any]
    report: Report | None = None


class Analyzer:
    """The reader of one live run's events, which gives forecasts, suspicions and proofs."""

    def __init__(self, watch: Watch, *, forecasts_from: float = 0.0) -> None:
        """A loop gets forecasts once it is so many seconds old."""
        self._forecasts_from = forecasts_from
        self._watch = watch
        self._loops: dict[tuple[Any, Any], LoopRecord] = {}
        self._voiced: dict[LoopRecord, Verdict] = {}
        self._warned: set[tuple[str, str]] = set()

    def read(self, event: Event) -> list[Finding]:
        name, key = event["event"], _key(event)
        if name == events.LOOP_ITERATION:
            self._loops[key].add(event)
            return self._on_sample(self._loops[key], event)
        if name == events.FRAME_ENTERED:
            self._loops[key] = LoopRecord(event, self._watch)
        elif name == events.FRAME_EXITED:
            return self._on_exit(self._loops.pop(key), event["reason"])
        return []

    def wanted(self, event: Event) -> int | None:
        """The iteration of this event's loop that the analyzer most needs to see."""
        loop = self._loops.get(_key(event))
        return loop.wanted if loop else None

    def timeout_report(self, seconds: float, ops: Sequence[str] = ()) -> Report:
        """Where the run is now. `ops` are those in flight."""
        passed = f"The run passed its timeout of {seconds:g} s"
        return self._whereabouts(passed, "timeout", seconds, {"timeout": seconds, "ops": ops})

    def interruption_report(self, how: str, seconds: float, ops: Sequence[str]) -> Report:
        """The same, for a run that has got a signal after so many seconds."""
        passed = f"The run got {how} after {show_duration(seconds)}"
        return self._whereabouts(passed, "interrupted", seconds, {"ops": ops})

    def _whereabouts(
        self, passed: str, cause: str, seconds: float, evidence: dict[str, Any]
    ) -> Report:
        if not self._loops:
            ops = evidence["ops"]
            message = f"{passed}, outside any loop" + (f", in {ops[0]}." if ops else ".")
            return Report(frame=None, iteration=None, certainty=None, cause=cause, message=message)
        # A suspect if there is one, else the innermost loop that has taken much of the time.
        loop = max(
            self._loops.values(),
            key=lambda x: (x in self._voiced, x.elapsed > seconds / 2 and x.entered["depth"]),
        )
        reached = f"iteration {loop.iteration:,}"
        reached = f"about {reached}" if loop.is_estimated else f"{reached} or later"
        message = f"{passed}, with {loop.frame} at {reached}."
        verdict = self._voiced.get(loop)
        if verdict:
            message += f" {verdict.message(loop.frame)}"
        elif forecast := forecast_fields(loop):
            left = forecast["iterations_left"], show_duration(forecast["seconds_left"])
            message += " It needed about {:,.0f} more iterations, or {}".format(*left)
            message += ", unless another exit comes first." if forecast["upper_bound"] else "."
        evidence = evidence | {"running": [x.frame for x in self._loops.values()]}
        verdict = verdict or Verdict(None, cause, loop.iteration, "")
        return make_report(loop, verdict, message, evidence)

    def _on_sample(self, loop: LoopRecord, event: Event) -> list[Finding]:
        findings = []
        verdict, voiced = loop.verdict(), self._voiced.get(loop)
        if verdict and verdict != voiced:
            self._voiced[loop] = verdict
            fields = _fields(loop, verdict) | {"certainty": verdict.certainty}
            findings.append(
                Finding(events.LOOP_RUNAWAY, "warning", fields, make_report(loop, verdict))
            )
        elif voiced and not verdict:
            del self._voiced[loop]
            message = f"The loop {loop.frame} is making progress again."
            fields = {"iteration": loop.iteration, "cause": voiced.cause, "message": message}
            findings.append(Finding(events.LOOP_RECOVERED, "warning", fields))
        is_healthy = not verdict and event is loop.last_sample and event["continues"]
        if (
            is_healthy
            and loop.elapsed >= self._forecasts_from
            and (forecast := forecast_fields(loop))
        ):
            findings.append(Finding(events.LOOP_FORECAST, "debug", forecast))
        return findings

    def _on_exit(self, loop: LoopRecord, reason: str) -> list[Finding]:
        self._voiced.pop(loop, None)
        remark = loop.remark(reason)
        if remark is None or (loop.frame, remark.cause) in self._warned:
            return []
        self._warned.add((loop.frame, remark.cause))
        return [Finding(events.LOOP_WARNING, "warning", _fields(loop, remark))]


def _key(event: Event) -> tuple[Any, Any]:
    return event.get("frame"), event.get("instance")


def _fields(loop: LoopRecord, verdict: Verdict) -> dict[str, Any]:
    return {
        "iteration": verdict.iteration,
        "cause": verdict.cause,
        "message": verdict.message(loop.frame),
        "evidence": verdict.evidence,
        "at_fault": list(verdict.variables),
    }
