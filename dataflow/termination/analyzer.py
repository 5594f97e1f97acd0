"""Reads a run's events, and reports the loops that will not end."""

from typing import Any

from dataflow import events
from dataflow.events import Event
from dataflow.termination.repeats import Repeat, RepeatFinder
from dataflow.termination.report import Report
from dataflow.termination.watch import Watch


class _Loop:
    """What the events have said so far about one entry into a frame."""

    def __init__(self, entered: Event) -> None:
        self.entered = entered
        self.last: Event = {"iteration": 0, "comparisons": [], "variables": {}}
        self.repeats = RepeatFinder()
        self.is_reported = False

    def report(self, certainty: str | None, cause: str, message: str, **rest: Any) -> Report:
        return Report(
            frame=self.entered["frame"],
            iteration=self.last["iteration"],
            certainty=certainty,
            cause=cause,
            message=message,
            source=self.entered["source"],
            condition=self.last["comparisons"],
            state=self.last["variables"],
            **rest,
        )


class Analyzer:
    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._loops: dict[tuple[Any, ...], _Loop] = {}

    def read(self, event: Event) -> Report | None:
        """Take the next event. Returns a report if it shows a runaway for the first time."""
        name, key = event["event"], _key(event)
        if name == events.FRAME_ENTERED:
            self._loops[key] = _Loop(event)
        elif name == events.FRAME_EXITED:
            self._loops.pop(key, None)
        elif name == events.LOOP_ITERATION and key in self._loops and not event.get("heartbeat"):
            self._loops[key].last = event
            return self._judge(self._loops[key], event) if event["continues"] else None
        return None

    def wanted(self, event: Event) -> int | None:
        """The iteration of this event's loop that the analyzer most needs to see."""
        loop = self._loops.get(_key(event))
        return loop.repeats.wanted if loop else None

    def timeout_report(self, seconds: float) -> Report:
        """Where the run is now: in the loop that has been going longest."""
        message = f"The run passed its timeout of {seconds:g} s"
        loops = list(self._loops.values())
        if not loops:
            message += ", outside any loop."
            return Report(
                frame=None, iteration=None, certainty=None, cause="timeout", message=message
            )
        loop = loops[0]
        return loop.report(
            None,
            "timeout",
            f"{message}, with {loop.entered['frame']} at iteration "
            f"{loop.last['iteration']:,} or later.",
            evidence={"timeout": seconds, "running": [x.entered["frame"] for x in loops]},
        )

    def _judge(self, loop: _Loop, event: Event) -> Report | None:
        budget = self._watch.budget
        if budget is not None and event["iteration"] >= budget:
            return loop.report(
                "suspected",
                "budget",
                f"The loop {event['frame']} used up its budget of {budget:,} iterations.",
                evidence={"budget": budget},
                advice="Check that the condition can be met, or raise Watch(budget=...).",
            )
        if loop.is_reported or event["digest"] is None:
            return None
        is_proof = not loop.entered["effects"] and not event.get("digest_partial")
        if not is_proof and event["elapsed"] < self._watch.grace:
            return None
        repeat = loop.repeats.add(event["iteration"], event["digest"])
        if repeat is None:
            return None
        loop.is_reported = True
        return _repeat_report(loop, repeat, is_proof)


def _key(event: Event) -> tuple[Any, ...]:
    return event["run_id"], event.get("frame"), event.get("instance")


def _repeat_report(loop: _Loop, repeat: Repeat, is_proof: bool) -> Report:
    entered = loop.entered
    names = ", ".join(entered["watched"])
    if repeat.period == 1:
        cause, how = "fixed_point", "no longer changes"
    else:
        cause, how = "cycle", f"comes back every {repeat.period:,} iterations"
    what = f"the state that its condition depends on ({names or 'none of its variables'}) {how}"
    advice = "Check that the condition can be met from this state, or set max_iterations."
    if is_proof:
        message = f"The loop {entered['frame']} will never end: {what}."
    else:
        doubt = f"its effects ({', '.join(entered['effects'])})" if entered["effects"] else ""
        message = (
            f"The loop {entered['frame']} may never end: {what}. Only "
            f"{doubt or 'a value that cannot be compared'} could still end it."
        )
    evidence = {
        "period": repeat.period,
        "period_is_least": repeat.is_least,
        "same_at": [repeat.first, repeat.second],
        "watched": entered["watched"],
    }
    certainty = "proven" if is_proof else "suspected"
    return loop.report(certainty, cause, message, evidence=evidence, advice=advice)
