"""Picks our events out of a log's lines."""

import heapq
import json
from collections.abc import Iterator, Sequence
from typing import Any

from dataflow import events
from dataflow.events import Event
from dataflow.logs.files import LogError, LogFile

_STARTS_TRIED = 3
_NOT_ABOUT_LOOPS = ("checkpoint.", "cluster.", "job.", "native.", events.RUN_WARNING)
_FORECAST = f'{{"event": "{events.LOOP_FORECAST}"'
_NUMBER = (int, float)
_PLACE: dict[str, Any] = {"frame": str, "instance": int}
_FIELDS: dict[str, dict[str, Any]] = {
    events.RUN_STARTED: {"watch": dict},
    events.RUN_FINISHED: {"status": str},
    events.FRAME_ENTERED: _PLACE,
    events.FRAME_EXITED: _PLACE | {"iterations": int, "reason": str, "duration": _NUMBER},
    events.LOOP_ITERATION: _PLACE
    | {"iteration": int, "elapsed": _NUMBER, "continues": bool, "comparisons": list}
    | {"variables": dict},
    events.LOOP_RUNAWAY: _PLACE
    | {"iteration": int, "certainty": str, "cause": str, "message": str}
    | {"evidence": dict, "at_fault": list},
    events.LOOP_RECOVERED: _PLACE,
    events.LOOP_FORECAST: {},
    events.LOOP_WARNING: {},
}

_decode = json.JSONDecoder().raw_decode


def merged(
    logs: Sequence[LogFile], *, more_to_come: bool = False
) -> Iterator[tuple[LogFile, Event]]:
    """The logs' events in time order, so that rotated files may be given in any order."""
    # Of events with one timestamp, those of the older file come first.
    oldest_first = sorted(logs, key=lambda log: log.modified)
    return heapq.merge(
        *(_events_of(log, more_to_come) for log in oldest_first),
        key=lambda pair: str(pair[1].get("timestamp")),
    )


def _events_of(log: LogFile, more_to_come: bool) -> Iterator[tuple[LogFile, Event]]:
    for line in log.lines(more_to_come=more_to_come):
        if line.startswith(_FORECAST) and line.endswith("}\n") and line.count("{") == 1:
            continue  # A third of a log. Readers work forecasts out from the samples.
        if '"run_id"' in line and (event := _event_in(line, log)):
            yield log, event
        else:
            log.skip(line)


def _event_in(line: str, log: LogFile) -> Event | None:
    # A collector may have put a prefix before the object, or a crash half a line.
    start = -1
    for _ in range(_STARTS_TRIED):
        if (start := line.find("{", start + 1)) >= 0 and (event := _event_at(line, start, log)):
            return event
    return _event_at(line, line.rfind('{"event"'), log)


def _event_at(line: str, start: int, log: LogFile) -> Event | None:
    try:
        event: Event = _decode(line, start)[0]
        if event["event"].startswith(_NOT_ABOUT_LOOPS):
            return event
        fields, version = _FIELDS[event["event"]], event["version"]
        if version > events.FORMAT_VERSION and "level" in event:
            raise LogError(
                f"{log.name} is in format {version}, and this version of dataflow reads up to "
                f"{events.FORMAT_VERSION}. Upgrade dataflow to read it."
            )
        for name, kind in fields.items():
            if not isinstance(event[name], kind):
                return None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    return event if type(event.get("run_id")) is str else None
