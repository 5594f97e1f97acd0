"""Makes the events of a part's attempts one stream of the run's own."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from dataflow import events
from dataflow.events import Event
from dataflow.ops import control
from dataflow.scheduler.plan import Plan
from dataflow.scheduler.telemetry.emission import Emitter

_ENVELOPE = ("event", "timestamp", "level", "version", "run_id")


class Relay:
    """The link that emits a remote part's events as the run's own.

    `plan` is the whole run's: a part knows nothing of the frames beside it.
    """

    def __init__(self, emitter: Emitter, plan: Plan, has_timed_out: Callable[[], bool]) -> None:
        self._emitter = emitter
        self._plan = plan
        self._has_timed_out = has_timed_out
        self._open: dict[tuple[str, int], Event] = {}
        """The latest event of each loop that has not exited."""
        self._entries: Counter[str] = Counter()
        self._earlier_entries: Counter[str] = Counter()

    def __call__(self, event: Event) -> None:
        name = event["event"]
        fields = {key: value for key, value in event.items() if key not in _ENVELOPE}
        with self._emitter.lock:
            if "instance" in fields:
                self._follow(name, fields)
            self._emitter.emit(name, event["level"], **fields)

    def end_attempt(self) -> None:
        """Close the loops that will not be heard of again. The next attempt's are new entries."""
        with self._emitter.lock:
            for (frame, instance), last in reversed(self._open.items()):
                self._emitter.emit(
                    events.FRAME_EXITED,
                    "info",
                    frame=frame,
                    instance=instance,
                    iterations=last.get("iteration", 0),
                    reason="cancelled",
                    duration=last["elapsed"],
                    firings=dict.fromkeys(control.KINDS, 0),
                )
            self._open.clear()
            self._earlier_entries = self._entries.copy()

    def _follow(self, name: str, fields: dict[str, Any]) -> None:
        frame = fields["frame"]
        fields["instance"] += self._earlier_entries[frame]
        key = frame, fields["instance"]
        if name == events.FRAME_ENTERED:
            if not fields.get("observed"):
                fields |= self._plan.frames[frame].description
            self._entries[frame] = max(self._entries[frame], fields["instance"] + 1)
            if fields["parent_instance"] is not None:
                fields["parent_instance"] += self._earlier_entries[fields["parent"]]
        self._open[key] = fields
        if name == events.FRAME_EXITED:
            del self._open[key]
            if fields["reason"] == "cancelled" and self._has_timed_out():
                fields["reason"] = "timeout"
