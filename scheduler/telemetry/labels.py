"""What every event of a run carries besides its own fields: a name, and the caller's context."""

import sys
from typing import Any

from dataflow import events

MAX_NAME = 200

_LOGGER_PARAMETERS = {"self", "method_name"}
"""A structlog logger's methods cannot take these as keywords."""


def checked_label(label: Any, what: str, longest: int = MAX_NAME) -> str | None:
    if label is None:
        return None
    if not isinstance(label, str):
        raise TypeError(
            f"{what} must be text, not a {type(label).__name__}. For a keyword of the function, "
            f"pass kwargs={{{what!r}: ...}}."
        )
    if not 0 < len(label) <= longest:
        raise ValueError(f"{what} must have from 1 to {longest:,} characters, not {len(label):,}.")
    return label


def bound_context() -> dict[str, Any]:
    """The caller's structlog context variables, as strict JSON, under keys that no event uses."""
    if (library := sys.modules.get("structlog.contextvars")) is None:
        return {}  # Nothing can have been bound, and the import is slow.
    # Another thread may be half-way through that import.
    bound: dict[str, Any] = getattr(library, "get_contextvars", dict)()
    return {_free_key(key): _as_json(value) for key, value in bound.items()}


def _free_key(key: str) -> str:
    return f"{key}_" if key in events.FIELDS or key in _LOGGER_PARAMETERS else key


def _as_json(value: Any) -> Any:
    try:
        return events.as_strict_json(value)
    except Exception:  # A cycle, a tuple as a key or a broken `__str__` must not fail the run.
        return f"<{type(value).__name__}>"
