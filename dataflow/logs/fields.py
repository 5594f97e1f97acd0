"""The fields of a line of JSON or logfmt, whichever program wrote it."""

import json
import re
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

TIME_FIELDS = ("timestamp", "time", "ts", "@timestamp", "_timestamp", "asctime", "wall_time")

_STARTS_TRIED = 3
_MAX_DEPTH = 20
_MAX_ASIDE = 200
_MESSAGE_FIELDS = ("message", "msg", "log")
_COLOR = re.compile(r"\x1b\[[\d;]*[mK]")
_PAIR = re.compile(
    r"""
    (?<![^\s,;|(\[]) ([^\s,;|()\[\]="'] (?:[^\s,;|(\[="']++ | [(\[] [\w.@/-]*+ [)\]]){0,16}+) =
    (?:[ ]++ (?=[-+.\d][^\s=,;|]*+(?!=) | (?:nan|inf)\b(?!=)))?  # Numbers may be padded to a width.
    (
        "(?:[^"\\]|\\.)*+" | '[^']*+'
        | [\w.]++ = \S*+  # A run may be named after its settings, as in `run=lr=0.1,size=32`.
        | (?:\([^()]{0,200}+\) | \[[^\[\]]{0,200}+\] | (?![,;|][^\W\d][^\s,;|=]*+=) \S)*+
    )
    """,
    re.VERBOSE,
)
_COUNT = re.compile(r"([1-9]\d{0,2}(?:,\d{3})+|\d+)(?:/[\d,]+)?")
_WRAPPED = re.compile(r"(?:tensor|[Aa]rray|np\.(?:float|int)\d+)\(([^,()]+)(?:,[^()]*)?\)")
_NOT_FINITE_IN_C = re.compile(r"[-+]?(?:nan\(\w*\)|1\.\#(?:IND|[QS]NAN|(INF))0*)", re.IGNORECASE)
_LEADING_TIME = re.compile(r"\[?(\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[.,\d]*(?:Z|[+-][\d:]+)?)")
_EPOCH_SECONDS = 1e8, 1e10

_decode = json.JSONDecoder().raw_decode


def fields_of(line: str) -> dict[str, Any]:
    """Nested fields get dotted names, as in `metrics.loss`. A prefix may stand before JSON.

    The fields in the prefix, and in a message that a collector has wrapped, count too.
    """
    if "\x1b" in line:
        line = _COLOR.sub("", line)
    fields = _own_fields(line)
    for name in _MESSAGE_FIELDS:
        if type(message := fields.get(name)) is str and ("=" in message or "{" in message):
            fields = _own_fields(_COLOR.sub("", message)) | fields
    return fields


def _own_fields(line: str) -> dict[str, Any]:
    start = -1
    for _ in range(_STARTS_TRIED):
        if (start := line.find("{", start + 1)) < 0:
            break
        try:
            record, end = _decode(line, start)
        except (ValueError, RecursionError):
            continue
        if line[start - 1 : start] != "=" and line[end:].strip() in ("", ","):
            return _pairs(line[:start]) | dict(_flattened(record, "", 0))
    return _pairs(line)


def _pairs(text: str) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for pair in _PAIR.finditer(text):
        # An aside, such as `(best loss=0.1)`, does not replace the field itself.
        if pair[1] not in fields or not _is_in_brackets(text, pair.start()):
            fields[pair[1]] = _unquoted(pair[2])
    return fields


def _is_in_brackets(text: str, position: int) -> bool:
    before = text[max(position - _MAX_ASIDE, 0) : position]
    return any(before.rfind(opening) > before.rfind(closing) for opening, closing in ("()", "[]"))


def _flattened(record: dict[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        if type(value) is dict and depth < _MAX_DEPTH:
            yield from _flattened(value, f"{prefix}{name}.", depth + 1)
        else:
            yield prefix + name, value


def _unquoted(text: str) -> str:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":
        return text[1:-1].replace('\\"', '"')
    text = text.rstrip(",;|")
    # The bracket may close around several pairs, as in `[step=3 loss=0.5]`.
    return text if "(" in text or "[" in text else text.rstrip(")]")


def number(value: Any) -> float | None:
    """The number that a field holds, as such or as text."""
    try:
        return None if isinstance(value, bool) else float(value)
    except (TypeError, OverflowError):
        return None
    except ValueError:
        if wrapped := _WRAPPED.fullmatch(value):
            return number(wrapped[1])
        if special := _NOT_FINITE_IN_C.fullmatch(value):
            return float(value.partition("1")[0] + "inf" if special[1] else "nan")
        return None


def counter(value: Any) -> float | None:
    """A number, or a count such as `1,200` or `7/100`. As a value, those would be ambiguous."""
    if type(value) is str and (count := _COUNT.fullmatch(value)):
        return float(count[1].replace(",", ""))
    return number(value)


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
