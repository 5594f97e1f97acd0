"""Makes a job's stored name and arguments into a call."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Sequence
from concurrent import futures
from typing import Any

from dataflow.errors import RestoreError
from dataflow.scheduler.threads.pool import write_off
from dataflow.targets import Arguments, TargetError, load_target
from dataflow.worker import payloads
from dataflow.worker.allowed import Allowed
from dataflow.worker.calls import LoadedTarget
from dataflow.worker.leases import JobInput, Lease


class Loader:
    """A worker's targets. Each module and each file is run once, if it is allowed."""

    def __init__(self, allow: Sequence[str | os.PathLike[str]]) -> None:
        self._allowed = Allowed(allow)
        self._targets: dict[str, LoadedTarget] = {}
        self._files: dict[str, dict[str, Any]] = {}

    def load_if_small(self, lease: Lease) -> tuple[LoadedTarget, Arguments] | None:
        """For a small job, the trip to a thread would cost more than the work done there."""
        if lease.small_arguments and (target := self._targets.get(lease.target)):
            return target, payloads.decode_arguments(lease.small_arguments, {})
        return None

    async def load(
        self, lease: Lease, data: bytes, inputs: Sequence[JobInput]
    ) -> tuple[LoadedTarget, Arguments]:
        """An import may hang, so cancelling this leaves its thread behind."""
        loaded: futures.Future[tuple[LoadedTarget, Arguments]] = futures.Future()
        loaded.set_running_or_notify_cancel()

        def load() -> None:
            try:
                loaded.set_result((self._target(lease.target), self._arguments(data, inputs)))
            except BaseException as error:
                loaded.set_exception(error)

        thread = threading.Thread(target=load, name="dataflow-loader", daemon=True)
        thread.start()
        try:
            return await asyncio.wrap_future(loaded)
        except asyncio.CancelledError:
            write_off(thread)
            raise

    def _target(self, name: str) -> LoadedTarget:
        if name not in self._targets:
            target = load_target(name, self._allowed, self._files)
            self._targets.setdefault(name, LoadedTarget(name, target))
        return self._targets[name]

    def _arguments(self, data: bytes, inputs: Sequence[JobInput]) -> Arguments:
        results = {found.id: found.data for found in inputs}
        with contextlib.suppress(RestoreError):
            return payloads.decode_arguments(data, results)
        # Another worker may have made an input, of a type that only its target's module registers.
        for name in {found.target for found in inputs}:
            with contextlib.suppress(TargetError):
                self._target(name)
        return payloads.decode_arguments(data, results)
