"""One run of a function or a graph, and the handle to it."""

import asyncio
import math
import os
import secrets
import socket
import time
from collections.abc import AsyncIterator, Callable, Generator, Sequence
from concurrent import futures
from dataclasses import dataclass
from traceback import format_exception_only
from typing import Any, NamedTuple

import anyio

from dataflow import events
from dataflow.checkpointing.checkpointer import Checkpointer
from dataflow.conversion.function import graph_for
from dataflow.errors import RunawayLoopError, RunTimeoutError
from dataflow.events import Event
from dataflow.graph.nodes import Graph
from dataflow.scheduler.buffer import EventBuffer
from dataflow.scheduler.delegation import Delegate, Relayed
from dataflow.scheduler.emission import Emitter, Log, Sink, logger
from dataflow.scheduler.executor import Executor
from dataflow.scheduler.listeners import Listeners, RunInfo
from dataflow.scheduler.plan import Plan, prepare
from dataflow.scheduler.pool import Pool
from dataflow.scheduler.sampling import NOTICED_AFTER, RunSampler
from dataflow.scheduler.sliced import Accelerator
from dataflow.termination.analyzer import Analyzer
from dataflow.termination.watch import Watch
from dataflow.tracing.trace import name_of

Target = Callable[..., Any] | Graph
FolderPath = str | os.PathLike[str]

_STATUSES = {"error": "failed", "out_of_memory": "failed", "budget": "runaway"}


@dataclass(frozen=True)
class Services:
    """What a session lends to each of its runs."""

    pool: Pool
    fuse: bool
    optimize: bool
    watch: Watch
    log: Log
    listeners: Listeners
    delegate: "Callable[[Assignment], Delegate] | None" = None
    """Makes what takes a run's work to a cluster."""
    accelerator: Callable[[RunSampler], Accelerator] | None = None
    """Makes a run's native back end."""


class Assignment(NamedTuple):
    """What a run lends to its delegate."""

    services: Services
    info: RunInfo
    emitter: Emitter
    detailed: bool
    checkpoint: FolderPath | None
    keeper: Checkpointer | None
    has_timed_out: Callable[[], bool]


class _Stop(NamedTuple):
    error: BaseException
    reason: str
    frame: str | None
    """The frame at fault, or `None` if all are stopped alike."""


class Run:
    """A run that has been started. Await it for its result, or iterate over its events.

    As with an `asyncio.Task`, cancelling a task that awaits it cancels the run, and awaiting a
    cancelled run raises `CancelledError`.
    """

    def __init__(
        self,
        services: Services,
        target: Target,
        args: Sequence[Any],
        timeout: float | None,
        checkpoint: FolderPath | None,
        *,
        keep_events: bool,
        is_glanced_at: bool = False,
        on_done: Callable[["Run"], None],
    ) -> None:
        signature = target.signature if isinstance(target, Graph) else None
        self._info = RunInfo(secrets.token_hex(8), signature.name if signature else name_of(target))
        self._services = services
        self._on_done = on_done
        self._loop = asyncio.get_running_loop()
        self._done = asyncio.Event()
        self._result: Any = None
        self._started_at = time.perf_counter()
        self._has_begun = self._analyzer_has_failed = False
        self._stop_reason: _Stop | None = None
        # One who only glances at a run's progress has no use for that of its first moments.
        is_read = (keep_events and not is_glanced_at) or services.log.is_kept
        forecasts_from = 0.0 if is_read else NOTICED_AFTER if keep_events else math.inf
        self._analyzer = Analyzer(services.watch, forecasts_from=forecasts_from)
        self._buffer = EventBuffer(self._loop)
        sinks: list[Sink] = [services.log]
        if keep_events:
            sinks.append(self._buffer.add)
        self._emitter = Emitter(self.id, sinks, self._analyze)
        # With little grace, trends are judged before the clock has paid for enough samples.
        detailed = is_read or services.watch.grace < 1
        self._sampler = RunSampler(self._emitter, services.watch.budget, detailed=detailed)
        self._checkpointer = (
            None if checkpoint is None else Checkpointer(checkpoint, self._emitter.emit)
        )
        self._delegate = None
        if services.delegate:
            lent = self._info, self._emitter, detailed, checkpoint, self._checkpointer
            self._delegate = services.delegate(Assignment(services, *lent, self._has_timed_out))
        self._executor = Executor(
            lambda: self._prepare(target, args),
            self._finish,
            services.pool,
            self._sampler,
            services.listeners,
            self._checkpointer and (self._delegate or self._checkpointer),
            services.accelerator(self._sampler) if services.accelerator else None,
        )
        self._timer = None
        if timeout is not None:
            self._timer = self._loop.call_later(timeout, self._time_out, timeout)
        self._executor.start()

    @property
    def id(self) -> str:
        """The `run_id` of its events."""
        return self._info.id

    def done(self) -> bool:
        return self._done.is_set()

    def cancel(self) -> None:
        """Stop the computation after the kernels in flight. A finished run keeps its result."""
        self._executor.stop(asyncio.CancelledError())

    async def save(self) -> bool:
        """Write a checkpoint once the kernels in flight have ended. False if the run ends first."""
        standstill = self._executor.standstill
        if standstill is None:
            raise ValueError("This run has no checkpoints. Start it with checkpoint=folder.")
        if self.done():
            return False
        outcome: futures.Future[bool] = futures.Future()
        outcome.set_running_or_notify_cancel()  # A caller that gives up must not cancel it.
        standstill.request(outcome.set_result)
        delegate, is_saved = self._delegate, await asyncio.wrap_future(outcome)
        return is_saved and (delegate is None or await delegate.save_elsewhere())

    def __await__(self) -> Generator[Any, None, Any]:
        return self._wait_for_result().__await__()

    def __aiter__(self) -> AsyncIterator[Event]:
        """The run's events, to its last. A reader that falls behind loses the oldest samples."""
        return self._buffer.read()

    async def _wait_for_result(self) -> Any:
        await self._wait()
        return self._outcome()

    async def _wait(self) -> None:
        try:
            await self._done.wait()
        except anyio.get_cancelled_exc_class():
            self.cancel()
            with anyio.CancelScope(shield=True):
                await self._done.wait()
            raise

    def _outcome(self) -> Any:
        if self._info.error is not None:
            raise self._info.error
        return self._result

    def _begin(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._emitter.emit(
                events.RUN_STARTED,
                "info",
                function=self._info.name,
                host=socket.gethostname(),
                pid=os.getpid(),
                watch=self._services.watch.as_fields(),
            )
            self._services.listeners.call("run_started", self._info)

    def _prepare(self, target: Target, args: Sequence[Any]) -> tuple[Plan, list[Any]]:
        self._begin()
        if isinstance(target, Graph):
            graph, values = target, target.bind(args)
        else:
            graph, values = graph_for(target, args)
        services = self._services
        plan = prepare(graph, values, fuse=services.fuse, optimize=services.optimize)
        return self._delegate.divide(plan, values) if self._delegate else plan, values

    def _analyze(self, event: Event) -> int | None:
        if self._stop_reason:
            return None
        try:
            findings = self._analyzer.read(event)
        except Exception:  # A fault in watching must not cost the user a result.
            if not self._analyzer_has_failed:
                logger.exception("The analyzer could not judge a loop. The run goes on.")
            findings, self._analyzer_has_failed = [], True
        for finding in findings:
            place = {"frame": event["frame"], "instance": event["instance"]}
            self._emitter.emit(finding.name, finding.level, **place, **finding.fields)
            report = finding.report
            if report and self._services.watch.stops(report.certainty, report.cause):
                reason = "budget" if report.cause == "budget" else "runaway"
                self._stop(_Stop(RunawayLoopError(report), reason, report.frame))
        return self._analyzer.wanted(event)

    def _ops_in_flight(self) -> list[str]:
        elsewhere = self._delegate.ops_in_flight() if self._delegate else []
        return elsewhere or [
            f"{node.text} ({node.source})" for node in self._executor.in_flight().values()
        ]

    def _has_timed_out(self) -> bool:
        return self._stop_reason is not None and self._stop_reason.reason == "timeout"

    def _time_out(self, seconds: float) -> None:
        ops = self._ops_in_flight()
        with self._emitter.lock:
            report = self._analyzer.timeout_report(seconds, ops)
        self._stop(_Stop(RunTimeoutError(report), "timeout", None))

    def _stop(self, stop: _Stop) -> None:
        self._stop_reason = self._stop_reason or stop
        self._executor.stop(stop.error)

    def _finish(self, result: Any, error: BaseException | None) -> None:
        """Runs on whichever thread was last to work for the run."""
        try:
            self._begin()
            self._result, info = result, self._info
            error = error.error if isinstance(error, Relayed) else error
            reason, culprit = self._reason(error)
            self._sampler.close_all(reason, culprit)
            if self._checkpointer:
                self._checkpointer.end(is_done=error is None)
            info.error, info.duration = error, time.perf_counter() - self._started_at
            info.status = _STATUSES.get(reason, reason)
            for node, count in self._sampler.counts.items():
                info.firings[node.op.kind, node.name] += count
            self._emitter.emit(
                events.RUN_FINISHED,
                "info",
                status=info.status,
                duration=info.duration,
                error=None if error is None else "".join(format_exception_only(error)).strip(),
            )
            self._services.listeners.call("run_finished", info)
        finally:
            self._loop.call_soon_threadsafe(self._resolve)

    def _reason(self, error: BaseException | None) -> tuple[str, str | None]:
        if error is None:
            return "done", None
        if self._stop_reason and self._stop_reason.error is error:
            return self._stop_reason.reason, self._stop_reason.frame
        if isinstance(error, asyncio.CancelledError):
            return "cancelled", None
        reason = "out_of_memory" if isinstance(error, MemoryError) else "error"
        return reason, self._executor.failures.frame

    def _resolve(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._done.set()
        if self._executor.standstill:
            self._executor.standstill.close()
        self._emitter.close()
        self._delegate = None  # It refers back to the run, and so to its result.
        self._on_done(self)
