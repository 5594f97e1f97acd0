"""The handlers of the standard library's dates, paths and other small objects."""

import datetime
import io
import logging
import pathlib
import re
import weakref
from typing import Any

from dataflow.values.handlers import named, of_a_job, of_a_run

_PATHS = ("PurePosixPath", "PureWindowsPath", "PosixPath", "WindowsPath")
_DATE = ("year", "month", "day")
_TIME = ("hour", "minute", "second", "microsecond", "tzinfo", "fold")


def _by_fields(kind: type, *names: str) -> Any:
    return of_a_job(
        kind.__name__,
        kind,
        lambda value: [getattr(value, name) for name in names],
        lambda *parts: kind(**dict(zip(names, parts, strict=True))),
    )


def _zone(key: str) -> Any:
    import zoneinfo

    return zoneinfo.ZoneInfo(key)


def _stream_state(stream: Any) -> list[Any]:
    return [None, 0] if stream.closed else [stream.getvalue(), stream.tell()]


def _refill_stream(stream: Any, state: list[Any]) -> None:
    content, position = state
    if content is None:
        stream.close()
    elif isinstance(content, bytes):
        stream.__setstate__((content, position, None))
    else:
        stream.__setstate__((content, stream.__getstate__()[1], position, None))


def _stream_parts(stream: Any) -> list[Any]:
    is_text = type(stream) is io.StringIO
    newline = stream.__getstate__()[1] if is_text and not stream.closed else None
    return [is_text, newline, *_stream_state(stream)]


def _stream(is_text: bool, newline: str | None, *state: Any) -> Any:
    stream = io.StringIO(newline=newline) if is_text else io.BytesIO()
    _refill_stream(stream, [*state])
    return stream


HANDLERS = [
    _by_fields(datetime.date, *_DATE),
    _by_fields(datetime.time, *_TIME),
    _by_fields(datetime.datetime, *_DATE, *_TIME),
    _by_fields(datetime.timedelta, "days", "seconds", "microseconds"),
    of_a_job("timezone", datetime.timezone, lambda x: x.__getinitargs__(), datetime.timezone),
    of_a_job("ZoneInfo", named("zoneinfo", "ZoneInfo"), lambda x: x.key and [x.key], _zone),
    of_a_job(
        "path",
        named("pathlib", *_PATHS),
        lambda x: [type(x).__name__, str(x)],
        lambda name, text: getattr(pathlib, _PATHS[_PATHS.index(name)])(text),
    ),
    of_a_run(
        "weak",
        weakref.ref,
        lambda x: None if x.__callback__ else [x()],
        lambda referent: weakref.ref(set() if referent is None else referent),
    ),
    of_a_run("pattern", re.Pattern, lambda x: [x.pattern, x.flags], re.compile),
    of_a_run(
        "stream",
        lambda kind: kind in (io.StringIO, io.BytesIO),
        _stream_parts,
        _stream,
        state=_stream_state,
        refill=_refill_stream,
    ),
    of_a_run(
        "logger",
        lambda kind: issubclass(kind, logging.Logger),  # structlog sets a class of its own.
        lambda x: [x.name] if logging.getLogger(x.name) is x else None,
        logging.getLogger,
    ),
]
