"""Keeps a loop's variables as they were between two iterations, for `run.state()` and errors.

A stop may come in the middle of an iteration, when arrays are half written. So the state is copied
beforehand: on request, as a deadline nears, and otherwise whenever that is cheap.
"""

import contextlib
import math
from collections.abc import Callable
from time import perf_counter
from typing import Any

from dataflow.values import tensors
from dataflow.values.snapshots import NotCopied, Snapshotter

LoopValues = dict[str, Any]

BEFORE_A_STOP = 1 << 28
"""The most bytes that are copied unasked for an error's `state`."""

_ROUTINE = 1 << 20
_OTHER_VARIABLES = 1 << 24
_SHARE_OF_TIME = 0.005
_BYTES_PER_SECOND = 2e9


class BoundaryState:
    """A copy of a loop's variables from between two iterations."""

    def __init__(self, *, has_deadline: bool) -> None:
        self.values: LoopValues | None = None
        self.is_elusive = False
        """The loop's last sample was not taken between two iterations."""
        self._has_deadline = has_deadline
        self._requested: float | None = None
        self._spent = 0.0
        self._next_request = 0.0

    @property
    def is_wanted(self) -> bool:
        return self._requested is not None

    def request(self, limit: float = math.inf) -> None:
        """Have the next boundary copied, if it is at most so many bytes."""
        self._requested = max(limit, self._requested or 0)

    def may_request_again(self, now: float) -> bool:
        return now >= self._next_request

    def offer(self, variables: Callable[[], tuple[LoopValues, LoopValues]], age: float) -> None:
        """The loop is at a boundary. It gives what it changes, and what it may change unseen."""
        self.is_elusive, budget = False, _SHARE_OF_TIME * age - self._spent
        if self._requested is None and budget < 0:
            return
        # A second copy of a large state is worth its memory only to a run that may time out.
        routine = max(_ROUTINE, budget * _BYTES_PER_SECOND * self._has_deadline)
        started, copier = perf_counter(), Snapshotter(self._requested or routine)
        changed, others = variables()
        with contextlib.suppress(NotCopied):
            values = copier.copy_all(changed)
            copier.limit = min(copier.limit, _OTHER_VARIABLES)
            for name, value in others.items():
                with contextlib.suppress(NotCopied):
                    values |= copier.copy_all({name: value})
            self.values = values
        now = perf_counter()
        self._requested, self._next_request = None, now + 4 * (now - started)
        self._spent += now - started

    def settle(self, values: LoopValues) -> None:
        """The loop has stopped at a boundary, with these values. It keeps no autograd graph."""
        libraries = {name: tensors.library_of(value) for name, value in values.items()}
        detached = {name: x.detached(values[name]) for name, x in libraries.items() if x}
        self.values, self._requested = values | detached, None
