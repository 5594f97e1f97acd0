"""Python objects that a kernel will get when the graph runs, long after the call was traced."""

import contextlib
import gc
import sys
from collections.abc import Iterator
from types import CellType, FunctionType, ModuleType
from typing import Any

from dataflow.errors import TraceError
from dataflow.frontend.tracing.callsite import traced_cell_names
from dataflow.ops.base import Kernel, Verbatim
from dataflow.ops.library.custom import CustomOp, custom_op_of
from dataflow.ops.source import Source
from dataflow.values import nests

_SEARCH_LIMIT = 200


def objects_within(value: Any, *, with_globals: bool = False) -> Iterator[Any]:
    """A value and the first few hundred objects that it refers to, short of classes and modules."""
    found = [value]
    for item in found:
        yield item
        if len(found) > _SEARCH_LIMIT or issubclass(type(item), type | ModuleType):
            continue
        if type(item) is not FunctionType:
            found += gc.get_referents(item)[:_SEARCH_LIMIT]
            continue
        if custom_op_of(item):
            continue  # An op's code does not run while tracing.
        found += item.__closure__ or ()
        if with_globals:
            found += [item.__globals__[n] for n in item.__code__.co_names if n in item.__globals__]


class SharedObjects:
    """Keeps the lists, dicts and closures that kernels get true to the time of the call."""

    def __init__(self) -> None:
        self.lasting: set[int] = set()
        """Once settled: the ids of the containers that outlive the trace, which ops may change."""
        self._kernels: dict[CustomOp, Kernel] = {}
        self._latest: dict[int, tuple[Verbatim, Any]] = {}
        self._containers: list[tuple[Verbatim, Any, Any]] = []
        self._cells: list[tuple[CellType, Any, str, Source]] = []

    def kernel(self, custom: CustomOp) -> Kernel:
        """One kernel for all of an op's calls, so that the optimizer can tell they are alike."""
        if custom not in self._kernels:
            self._kernels[custom] = custom.kernel(self.lasting)
        return self._kernels[custom]

    def pass_container(self, container: Any) -> Verbatim:
        now = nests.contents(container)
        holder, then = self._latest.get(id(container), (None, None))
        if holder is None or now != then:
            holder = Verbatim(container)
            self._latest[id(container)] = holder, now
            self._containers.append((holder, now, nests.map_leaves(lambda leaf: leaf, container)))
        return holder

    def note_closure(self, function: Any, source: Source) -> None:
        if type(function) is FunctionType and function.__closure__:
            local = traced_cell_names()
            for name, cell in zip(function.__code__.co_freevars, function.__closure__, strict=True):
                with contextlib.suppress(ValueError):  # The variable is not set yet.
                    self._cells += [(cell, cell.cell_contents, name, source)] * (name in local)

    def settle(self) -> None:
        for cell, contents, name, source in self._cells:
            if cell.cell_contents is not contents:
                raise TraceError(
                    f"{source}: the function passed here reads {name}, which changes before the "
                    f"graph runs. Bind its present value, as in `lambda v, {name}={name}: ...`."
                )
        for holder, then, snapshot in self._containers:
            if nests.contents(holder.value) != then:
                holder.value = snapshot
        # Lists cannot be referred to weakly, so count: one that only its holder has is the trace's.
        alone = Verbatim([])
        for holder, _, snapshot in self._containers:
            if holder.value is not snapshot and _references(holder) > _references(alone):
                self.lasting.add(id(holder.value))


def _references(holder: Verbatim) -> int:
    return sys.getrefcount(holder.value)
