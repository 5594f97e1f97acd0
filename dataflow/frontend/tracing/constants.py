"""Concrete arrays that a trace uses, and what may happen to them while it runs."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import numpy as np

from dataflow.errors import TraceError
from dataflow.graph.nodes import Value
from dataflow.ops.base import Constant
from dataflow.ops.source import Source
from dataflow.values.arrays import is_dense, is_generator, owner
from dataflow.values.digest import fingerprint, size_in_bytes

SNAPSHOT_LIMIT = 4 << 20


@dataclass(eq=False)
class ConstantUse:
    """A mutable constant as it was at one use."""

    value: Any
    fingerprint: str
    source: Source


@dataclass(eq=False)
class ConstantSnapshot:
    """A mutable constant of the graph, and a snapshot of it if it is small."""

    op: Constant
    use: ConstantUse
    snapshot: Any

    def is_current(self) -> bool:
        value = self.use.value
        if is_dense(self.snapshot) and type(value) is np.ndarray:
            return bool(
                value.shape == self.snapshot.shape and value.tobytes() == self.snapshot.tobytes()
            )
        return fingerprint(value) == self.use.fingerprint


class Constants:
    """Keeps the graph's constants true to the moment of their use.

    A graph refers to the user's arrays without copying them. If the traced code changes one
    after using it, the earlier use gets the snapshot that was taken at the time.
    """

    def __init__(self, lasting: set[int] | None = None, spoiled: Container[int] = ()) -> None:
        self._kept: list[ConstantSnapshot] = []
        self._lasting = lasting
        self._scribbled: dict[int, str] = {}
        self.overwritten: dict[int, Source] = {}
        """The owners of the arrays that an op writes into directly, by `id`."""
        self.loans: list[tuple[Any, Value, Source]] = []
        """The arrays and containers that were passed to converted code."""
        self._spoiled = spoiled

    def lend(self, concrete: Any, value: Value, source: Source) -> None:
        """Only the finished graph shows which loans are written. A second pass is told."""
        if len(self.loans) in self._spoiled:
            self.note_write(concrete, source, is_certain=False)
        self.loans.append((concrete, value, source))

    def keep(self, use: ConstantUse) -> ConstantSnapshot:
        value, snapshot = use.value, None
        if size_in_bytes(value) <= SNAPSHOT_LIMIT and not is_generator(value):
            snapshot = value.copy(order="K") if is_dense(value) else value.copy()
        self._kept.append(ConstantSnapshot(Constant(value), use, snapshot))
        return self._kept[-1]

    @property
    def owners(self) -> dict[int, Any]:
        found = (owner(kept.use.value) for kept in self._kept)
        return {id(value): value for value in found}

    def note_write(self, target: Any, source: Source, *, is_certain: bool) -> None:
        """Record that an op writes, or may write, a traced value into a concrete array.

        Plain NumPy code would go on reading the old contents. So a second pass, which knows the
        `lasting` arrays from the first, writes noise here: a stale read then changes a constant.
        """
        memory = owner(target)
        self.overwritten[id(memory)] = source
        if self._lasting is None or not is_dense(target):
            return
        if id(memory) in self._lasting:
            if not is_certain:
                return
            raise TraceError(
                f"{source}: this writes a traced value into an array that outlives the function, "
                "and a run never changes its caller's arrays. Pass the array as an argument and "
                "return it, or create it inside the function."
            )
        self._check_scribbles(memory)
        if target.flags.writeable and target.dtype.kind in "biufc":
            noise = np.random.default_rng(len(self._kept)).integers(-99, 99, target.shape) | 1
            # The noise should upset coarse reads too: `all`, `any`, `isnan`, a sign.
            noise = np.array(noise, np.result_type(target.dtype, np.int8))
            noise.flat[1:2] = 0
            noise.flat[2:3] = np.nan if target.dtype.kind in "fc" else -1
            target[...] = (~target if target.dtype == bool else noise).astype(target.dtype)
        self._scribbled[id(memory)] = fingerprint(memory)

    def settle(self) -> None:
        """Check every constant at the end of the trace, and restore those that have changed."""
        if self._lasting is not None:
            for memory in self.owners.values():
                self._check_scribbles(memory)
            return
        for kept in self._kept:
            if kept.is_current():
                continue
            if kept.snapshot is None or id(owner(kept.use.value)) in self.overwritten:
                raise _changed(kept.use.source, kept.use.value)
            kept.op.value = kept.snapshot

    def _check_scribbles(self, memory: Any) -> None:
        if id(memory) in self._scribbled and self._scribbled[id(memory)] != fingerprint(memory):
            raise _changed(self.overwritten[id(memory)], memory)


def _changed(source: Source, value: Any) -> TraceError:
    way_out = (
        "Pass the generator as an argument, so that every draw is traced."
        if is_generator(value)
        else "Use a copy here, or make the array a traced one with np.zeros(shape, like=x)."
    )
    return TraceError(
        f"{source}: the {type(value).__name__} used here is changed later by code that runs only "
        f"while tracing, so the graph would see it in the wrong state. {way_out}"
    )
