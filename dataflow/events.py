"""The event stream's vocabulary. docs/events.md describes each field."""

import json
import math
from typing import Any

Event = dict[str, Any]

FORMAT_VERSION = 1

RUN_STARTED = "run.started"
RUN_FINISHED = "run.finished"
RUN_WARNING = "run.warning"
FRAME_ENTERED = "frame.entered"
FRAME_EXITED = "frame.exited"
LOOP_ITERATION = "loop.iteration"
LOOP_FORECAST = "loop.forecast"
LOOP_RUNAWAY = "loop.runaway"
LOOP_RECOVERED = "loop.recovered"
LOOP_WARNING = "loop.warning"
CHECKPOINT_SAVED = "checkpoint.saved"
CHECKPOINT_RESUMED = "checkpoint.resumed"
CHECKPOINT_WARNING = "checkpoint.warning"
CLUSTER_STARTED = "cluster.started"
CLUSTER_LOCAL = "cluster.local"
CLUSTER_LOST = "cluster.lost"
NATIVE_STARTED = "native.started"
NATIVE_FUSED = "native.fused"
NATIVE_DECLINED = "native.declined"

FIELDS = frozenset(
    """
    event timestamp level version run_id name frame instance observed estimated function host pid
    watch status duration error call source message cause iterations reason firings iteration
    iterations_left iterations_range seconds_left seconds_range method upper_bound certainty
    evidence at_fault path bytes changed part worker from_disk kind bounded code called_from
    called_from_code why depth parent parent_instance parent_iteration children siblings references
    tests logic watched accumulators thresholds effects elapsed continues comparisons variables
    data_size digest digest_partial assumes waits_for heartbeat waiting_on
    """.split()  # noqa: SIM905 (a list would take a line for each)
)
"""The keys that have a meaning in some event of a run, even by their absence."""

HEARTBEAT = 0.5
"""The most seconds between two events of a live loop."""

_EXACT_UP_TO = 2**80


def encode_number(value: float) -> float | str:
    """Strict JSON has no NaN or infinity, so they travel as `"nan"`, `"inf"` and `"-inf"`."""
    return value if math.isfinite(value) else str(value)


def as_strict_json(value: Any) -> Any:
    """A copy in JSON's types, with text for non-finite numbers and for other objects."""
    return json.loads(json.dumps(value, default=str), parse_constant=lambda x: str(float(x)))


def decode_number(value: Any) -> float | None:
    """The number that an event's field stands for, if any. Counters stay exact."""
    if isinstance(value, int | float):
        return value if -_EXACT_UP_TO < value < _EXACT_UP_TO else float(value)
    return float(value) if value in ("nan", "inf", "-inf") else None


def is_work_list(test: dict[str, Any], comparison: dict[str, Any]) -> bool:
    """Whether a comparison asks if a container is empty, as `heap` or `len(heap) > 0` does."""
    is_length = comparison.get("measure") == "length" or test["left"].startswith("len(")
    return is_length and type(comparison["left"]) is int and comparison["right"] in (0, 1)
