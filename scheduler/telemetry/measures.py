"""What a sample shows of tests that have no operator, such as `np.allclose` or `while heap`."""

import queue
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from dataflow.analysis.predicates import MEASURED_BY
from dataflow.events import is_work_list
from dataflow.scheduler.telemetry.object_state import attributes
from dataflow.scheduler.telemetry.summaries import (
    CONTAINERS,
    MAX_ELEMENTS,
    compare,
    sample_of,
    summarize,
    summarize_table,
)
from dataflow.values import tensors

_QUEUES = (queue.Queue, queue.LifoQueue, queue.PriorityQueue)


def comparison(relation: str, operands: Sequence[Any], *, find_nan: bool = False) -> dict[str, Any]:
    """`relation` is an operator or a measure. A side that cannot be had is `None`."""
    if relation not in MEASURED_BY:
        return compare(operands[0], relation, operands[1], find_nan=find_nan)
    value = operands[0].queue if type(operands[0]) in _QUEUES else operands[0]
    if relation == "truth" and type(value) in CONTAINERS:
        return compare(len(value), "!=", 0) | {"measure": "length"}
    try:
        with np.errstate(all="ignore"):
            left, right = _sides(relation, [*map(_numbers, operands)])
    except (TypeError, ValueError, OverflowError):
        left = right = None
    return compare(left, MEASURED_BY[relation], right) | {"measure": relation}


def contents(
    tests: list[dict[str, Any]],
    comparisons: list[dict[str, Any]],
    variables: Mapping[str, Any],
    data: Iterable[Any],
) -> dict[str, Any]:
    """A sample's `variables`. If the loop has a work list, also the size of the `data` it is on."""
    pairs = zip(tests, comparisons, strict=True)
    lengths = {made["left"] for test, made in pairs if is_work_list(test, made)}
    if not lengths:
        return {"variables": {name: summarize(value) for name, value in variables.items()}}
    parts = [part for value in data for part in (value, *attributes(value).values())]
    sizes = {len(x) for x in parts if type(x) in CONTAINERS} - lengths
    return {
        "variables": {name: summarize_table(value) for name, value in variables.items()},
        "data_size": max([0, *sizes, *(x.size for x in parts if type(x) is np.ndarray)]),
    }


def _numbers(value: Any) -> Any:
    """As an array, if computing with it runs only NumPy's code."""
    value = tensors.untraced(value)
    if library := tensors.library_of(value):
        value, _ = sample_of(value, library)
    is_plain = type(value) in (int, float, complex, np.ndarray) or (
        issubclass(type(value), np.number) and type(value).__module__ == "numpy"
    )
    if type(value) in (list, tuple) and len(value) <= MAX_ELEMENTS:
        is_plain = all(type(item) in (int, float, np.float64) for item in value)
    if not is_plain or (array := np.asarray(value)).dtype.kind not in "iufc":
        raise TypeError
    return array


def _sides(measure: str, operands: list[Any]) -> tuple[Any, Any]:
    if measure == "truth":
        return operands[0].item(), 0
    # Of large arrays, an even sample is enough, as it is for their summaries.
    arrays = np.broadcast_arrays(*operands)
    first, *others = (x.flat[:: x.size // MAX_ELEMENTS | 1] if x.ndim else x for x in arrays)
    if measure == "finite":
        is_float = first.dtype.kind in "fc"
        return abs(first), float(np.finfo(first.dtype).max) if is_float else sys.float_info.max
    second, relative, absolute = others
    distance = np.where(first == second, 0, abs(first * 1.0 - second))
    if measure == "close_numbers":
        return distance, max(relative * abs(first), relative * abs(second), absolute)
    share = np.where(distance == 0, 0, relative * abs(second))
    # Two arrays whose elements all differ would have no gap to follow.
    return (distance - share, absolute) if first.ndim else (distance, absolute + share)
