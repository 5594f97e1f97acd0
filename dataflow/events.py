"""The event stream's vocabulary. docs/events.md describes each field."""

import math
from typing import Any

Event = dict[str, Any]

FORMAT_VERSION = 1

RUN_STARTED = "run.started"
RUN_FINISHED = "run.finished"
FRAME_ENTERED = "frame.entered"
FRAME_EXITED = "frame.exited"
LOOP_ITERATION = "loop.iteration"
LOOP_RUNAWAY = "loop.runaway"


def encode_number(value: float) -> float | str:
    """Strict JSON has no NaN or infinity, so they travel as `"nan"`, `"inf"` and `"-inf"`."""
    return value if math.isfinite(value) else str(value)
