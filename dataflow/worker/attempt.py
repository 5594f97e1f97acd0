"""One attempt at a job, from its claim to what becomes of it."""

import asyncio
import dataclasses
import functools
from collections.abc import Awaitable
from pathlib import Path
from traceback import format_exception_only
from typing import Any, TypeVar

from dataflow import events
from dataflow.errors import (
    CheckpointError,
    FormatError,
    GraphError,
    RunawayLoopError,
    RunTimeoutError,
    TraceError,
)
from dataflow.events import Event
from dataflow.runtime.execution import Execution
from dataflow.runtime.session import Session
from dataflow.scheduler.telemetry.labels import bound_context
from dataflow.targets import Arguments, TargetError
from dataflow.termination.progress import Progress
from dataflow.worker import journal, leases
from dataflow.worker.calls import LoadedTarget, save_soon
from dataflow.worker.checkpoints import JobCheckpoints
from dataflow.worker.leases import Setback

T = TypeVar("T")

MAX_ERROR = 20_000
POSTPONEMENT = 5.0
LOADING_TIME = 60.0
"""The seconds that an import may take, beyond a job's timeout."""

_HOPELESS = (TargetError, TraceError, FormatError, GraphError)
"""Errors that another attempt would only repeat."""


class Attempt:
    """One attempt at a job, from its claim to its stored outcome."""

    def __init__(self, lease: leases.Lease, log: journal.Journal) -> None:
        self.lease = lease
        self.run_id: str | None = None
        self.is_interrupted = False
        self._log = log
        self._run: Execution | None = None
        self._loading: asyncio.Future[Any] | None = None
        self._progress = Progress()
        self._note: str | None = None
        self._with_changes: JobCheckpoints | None = None

    async def load(self, loading: Awaitable[T]) -> T:
        """Wait for the job's code and arguments, but not past an interruption or for ever."""
        self._loading = task = asyncio.ensure_future(loading)
        if self.is_interrupted:
            task.cancel()
        limit = None if self.lease.timeout is None else self.lease.timeout + LOADING_TIME
        try:
            return await asyncio.wait_for(task, limit)
        except TimeoutError:
            raise TargetError(
                f"It timed out: {self.lease.target} was still being imported after {limit:g} s. "
                "Move the work out of the module's top level."
            ) from None
        finally:
            self._loading = None

    async def compute(
        self, session: Session, callee: LoadedTarget, args: Arguments, checkpoints: JobCheckpoints
    ) -> Any:
        folder: Path | None = checkpoints.take_over(self.lease.lease)
        assert folder is not None
        if self.lease.lease > 1 and (
            damaged := await asyncio.to_thread(checkpoints.damaged, folder)
        ):
            await self._set_aside(
                checkpoints, folder, "set_aside", "A checkpoint is damaged.", damaged
            )
        allow_changes = self.lease.lease > 1 and checkpoints.allows_changes(folder)
        self._with_changes = checkpoints if allow_changes else None
        may_start_over = not allow_changes
        context = bound_context() | {"job_id": self.lease.id}
        call = functools.partial(callee.call, name=self.lease.name, context=context, is_leased=True)
        while not self.is_interrupted:
            try:
                options = self.lease.timeout, folder, allow_changes and folder is not None
                return await call(session, args, self._follow, self._read, *options)
            except CheckpointError as error:
                if error.cause == "unsavable" and folder:
                    why = f"It runs without checkpoints. {error}"
                    await self._set_aside(checkpoints, folder, "restarted", why)
                    folder = None
                elif error.cause == "mismatch" and folder and may_start_over:
                    may_start_over = False
                    await self._set_aside(
                        checkpoints, folder, "restarted", f"It started over. {error}"
                    )
                else:
                    raise
        raise asyncio.CancelledError

    async def _set_aside(
        self,
        checkpoints: JobCheckpoints,
        folder: Path,
        what: str,
        why: str,
        files: list[Path] | None = None,
    ) -> None:
        """Keep the checkpoints that this attempt cannot use, and say where."""
        if place := await asyncio.to_thread(checkpoints.set_aside, folder, files):
            why += f" What could not be used is kept in {place}."
        self._note = f"{self._note or ''} {why}".lstrip()
        self.tell(what, why)

    async def save(self) -> None:
        if self._run and not self.is_interrupted:
            await save_soon(self._run)

    def interrupt(self) -> None:
        self.is_interrupted = True
        if self._loading:
            self._loading.cancel()
        if self._run:
            self._run.cancel()

    def abandon(self) -> None:
        if self._run:
            self._run.abandon()

    def tell(self, what: str, message: str = "") -> None:
        self._log.tell(self.lease, what, message, self.run_id)

    def standing(self) -> dict[str, Any]:
        """The columns that say how it is going."""
        known = {"run_id": self.run_id, "note": self._note}
        return {k: v for k, v in known.items() if v is not None} | self._progress.fields()

    def setback(self, error: BaseException) -> Setback:
        if self.is_interrupted and isinstance(error, asyncio.CancelledError):
            return leases.handed_back(self.lease)
        text = describe(error)
        if isinstance(error, RunawayLoopError | RunTimeoutError):
            status = "runaway" if isinstance(error, RunawayLoopError) else "failed"
            report = events.as_strict_json(dataclasses.asdict(error.report))
            return Setback(status, {"error": text, "report": report})
        if isinstance(error, CheckpointError):
            if error.cause in ("blas", "busy", "disk"):  # The job is not at fault.
                return leases.handed_back(self.lease, POSTPONEMENT, error=text)
            if error.cause == "mismatch" and self._with_changes:
                return Setback("failed", {"error": text})
        elif isinstance(error, _HOPELESS):
            return Setback("failed", {"error": text})
        failures = self.lease.failures + 1
        columns = {"error": text, "failures": failures}
        if failures > self.lease.retries:
            return Setback("failed", columns)
        return Setback("queued", columns, leases.backoff(failures))

    def _follow(self, run: Execution) -> None:
        self._run, self.run_id, self._progress = run, run.id, Progress()
        self.tell("started")
        if self.is_interrupted:
            run.cancel()

    def _read(self, event: Event) -> None:
        self._progress.read(event)
        if event["event"] == events.CHECKPOINT_RESUMED:
            message = (
                f"It resumed from a checkpoint{', with changes' * event.get('changed', False)}."
            )
            self._note = f"{self._note or ''} {message}".lstrip()
            self.tell("resumed", message)
        elif event["event"] == events.CHECKPOINT_SAVED and self._with_changes:
            # It now has a checkpoint of the new code. A later change needs leave of its own.
            self._with_changes.forbid_changes()
            self._with_changes = None


def describe(error: BaseException) -> str:
    is_ours = isinstance(error, TargetError | FormatError | RunawayLoopError | RunTimeoutError)
    text = str(error) if is_ours else "".join(format_exception_only(error)).strip()
    half = MAX_ERROR // 2
    return text if len(text) <= MAX_ERROR else f"{text[:half]} ... {text[-half:]}"
