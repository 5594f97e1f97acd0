"""Reads our events out of log files as they really are: mixed, cut, rotated and compressed."""

import contextlib
import gzip
import heapq
import io
import json
import math
import os
import sys
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from dataflow import events
from dataflow.events import Event

MAX_LINE = 1 << 20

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


class LogError(Exception):
    """A log cannot be read. The message says which, why, and what to do."""


class LogFile:
    """One log, or standard input for `-`. Reading again gives what has been added since."""

    def __init__(self, path: str) -> None:
        self.name = "standard input" if path == "-" else path
        self.is_stream = path == "-"
        self.skipped = 0
        self.damage: str | None = None
        self._path = path
        self._partial = ""
        self._open()

    def _open(self) -> None:
        try:
            raw: Any = sys.stdin.buffer if self.is_stream else open(self._path, "rb")  # noqa: SIM115
            self._raw, is_gzip = raw, raw.peek(2).startswith(b"\x1f\x8b")
            self.modified = math.inf if self.is_stream else os.fstat(raw.fileno()).st_mtime
        except OSError as error:
            raise LogError(f"Cannot read {self.name}: {error.strerror}. Check the path.") from error
        binary = gzip.GzipFile(fileobj=raw) if is_gzip else raw
        self._file = io.TextIOWrapper(binary, encoding="utf-8-sig", errors="replace")

    def close(self) -> None:
        self._file.detach()
        if not self.is_stream:
            self._raw.close()

    def read(self, *, more_to_come: bool = False) -> Iterator[Event]:
        """The events up to the end. With `more_to_come`, an unfinished last line is kept back."""
        # Asked before reading, so that the old file's last lines are not missed.
        was_rotated = more_to_come and self._was_rotated()
        yield from self._read_to_end(more_to_come and not was_rotated)
        if was_rotated:
            self.close()
            self._open()
            yield from self._read_to_end(more_to_come)

    def _was_rotated(self) -> bool:
        if self.is_stream or not self._raw.seekable():
            return False
        try:
            now = os.stat(self._path)
        except OSError:
            return False  # The new file is not there yet.
        return (
            not os.path.samestat(now, os.fstat(self._raw.fileno()))
            or now.st_size < self._raw.tell()
        )

    def _read_to_end(self, keep_partial: bool) -> Iterator[Event]:
        try:
            while line := self._file.readline(MAX_LINE):
                if not line.endswith("\n"):
                    self._partial = (self._partial + line)[:MAX_LINE]
                    continue
                if self._partial:
                    line, self._partial = self._partial + line, ""
                if event := self._parse(line):
                    yield event
        except (OSError, EOFError, zlib.error) as error:
            self.damage = f"{self.name} is cut or damaged ({error}). What came before was read."
        if self._partial and not keep_partial:
            line, self._partial = self._partial, ""
            if event := self._parse(line):
                yield event

    def _parse(self, text: str) -> Event | None:
        if text.startswith(_FORECAST) and text.endswith("}\n") and text.count("{") == 1:
            return None  # A third of a log. Readers work forecasts out from the samples.
        if '"run_id"' in text:
            # A collector may have put a prefix before the object, or a crash half a line.
            start = -1
            for _ in range(_STARTS_TRIED):
                if (start := text.find("{", start + 1)) >= 0 and (
                    event := self._event_at(text, start)
                ):
                    return event
            if event := self._event_at(text, text.rfind('{"event"')):
                return event
        self.skipped += bool(text.strip())
        return None

    def _event_at(self, text: str, start: int) -> Event | None:
        try:
            event: Event = _decode(text, start)[0]
            if event["event"].startswith(_NOT_ABOUT_LOOPS):
                return event
            fields, version = _FIELDS[event["event"]], event["version"]
            if version > events.FORMAT_VERSION and "level" in event:
                raise LogError(
                    f"{self.name} is in format {version}, and this version of dataflow reads up to "
                    f"{events.FORMAT_VERSION}. Upgrade dataflow to read it."
                )
            for name, kind in fields.items():
                if not isinstance(event[name], kind):
                    return None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return None
        return event if type(event.get("run_id")) is str else None


@contextlib.contextmanager
def opened(paths: Sequence[str]) -> Iterator[list[LogFile]]:
    with contextlib.ExitStack() as stack:
        distinct = {path if path == "-" else os.path.realpath(path): path for path in paths}
        yield [stack.enter_context(contextlib.closing(LogFile(p))) for p in distinct.values()]


def merged(
    logs: Sequence[LogFile], *, more_to_come: bool = False
) -> Iterator[tuple[LogFile, Event]]:
    """The logs' events in time order, so that rotated files may be given in any order."""

    def tagged(log: LogFile) -> Iterator[tuple[LogFile, Event]]:
        return ((log, event) for event in log.read(more_to_come=more_to_come))

    # Of events with one timestamp, those of the older file come first.
    oldest_first = sorted(logs, key=lambda log: log.modified)
    return heapq.merge(*map(tagged, oldest_first), key=lambda pair: str(pair[1].get("timestamp")))
