"""The fields of a line of JSON or logfmt, whichever program wrote it."""

import json
import re
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

TIME_FIELDS = ("timestamp", "time", "ts", "@timestamp", "_timestamp", "asctime", "wall_time")

_STARTS_TRIED = 3
_MAX_DEPTH = 20
_PAIR = re.compile(r"""(?<![^\s,])([^\s,="']+)=("(?:[^"\\]|\\.)*+"|'[^']*+'|\S*)""")
_LEADING_TIME = re.compile(r"\[?(\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[.,\d]*(?:Z|[+-][\d:]+)?)")
_EPOCH_SECONDS = 1e8, 1e10

_decode = json.JSONDecoder().raw_decode


def fields_of(line: str) -> dict[str, Any]:
    """Nested fields get dotted names, as in `metrics.loss`. A prefix may stand before JSON."""
    start = -1
    for _ in range(_STARTS_TRIED):
        if (start := line.find("{", start + 1)) < 0:
            break
        try:
            record, end = _decode(line, start)
        except (ValueError, RecursionError):
            continue
        if line[start - 1 : start] != "=" and line[end:].strip() in ("", ","):
            return dict(_flattened(record, "", 0))
    return {name: _unquoted(text) for name, text in _PAIR.findall(line)}


def _flattened(record: dict[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        if type(value) is dict and depth < _MAX_DEPTH:
            yield from _flattened(value, f"{prefix}{name}.", depth + 1)
        else:
            yield prefix + name, value


def _unquoted(text: str) -> str:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":
        return text[1:-1].replace('\\"', '"')
    return text.rstrip(",;")


def number(value: Any) -> float | None:
    """The number that a field holds, as such or as text."""
    try:
        return None if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def time_of_line(line: str, fields: Mapping[str, Any]) -> float | None:
    """Seconds since the epoch, from a field with a usual name or from the line's start."""
    for name in TIME_FIELDS:
        if name in fields and (time := _as_time(fields[name])) is not None:
            return time
    leading = _LEADING_TIME.match(line)
    return _as_time(leading[1]) if leading else None


def _as_time(stamp: Any) -> float | None:
    if (count := number(stamp)) is not None:
        # Seconds down to nanoseconds. A small number is more likely a duration.
        times = (count / unit for unit in (1, 1e3, 1e6, 1e9))
        return next((x for x in times if _EPOCH_SECONDS[0] < x < _EPOCH_SECONDS[1]), None)
    try:
        return datetime.fromisoformat(stamp).timestamp()
    except (TypeError, ValueError, OverflowError):
        return None
