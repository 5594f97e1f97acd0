"""One run of a function or a graph, from its request to its result."""

import asyncio
import functools
import os
import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent import futures
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import anyio

from dataflow import events
from dataflow.errors import GraphError
from dataflow.events import Event
from dataflow.frontend.conversion import rules
from dataflow.frontend.conversion.function import graph_for
from dataflow.frontend.specialization import copied_memory_maps, specialize
from dataflow.frontend.tensor_search import tensor_packages
from dataflow.frontend.tracing.trace import name_of
from dataflow.graph.nodes import Graph
from dataflow.graph.signature import checked_keywords
from dataflow.ops.thread_settings import (
    Binding,
    ThreadSettings,
    drop_stale_casts,
    thread_bindings,
    thread_settings,
    torch_threads,
)
from dataflow.runtime.supervisor import Supervisor
from dataflow.scheduler.codegen.regions import RegionRule
from dataflow.scheduler.executor import Executor
from dataflow.scheduler.loops.slices import Accelerator, RegionRunner
from dataflow.scheduler.plan import Plan, prepare
from dataflow.scheduler.remote_backend import RelayedError, RemoteBackend
from dataflow.scheduler.telemetry.emission import Emitter, Log, Sink
from dataflow.scheduler.telemetry.event_buffer import EventBuffer
from dataflow.scheduler.telemetry.labels import bound_context, checked_label
from dataflow.scheduler.telemetry.listeners import Listeners, RunInfo
from dataflow.scheduler.telemetry.sampling import LoopStates, RunSampler
from dataflow.scheduler.threads.home_thread import Affinity, Mailbox
from dataflow.scheduler.threads.pool import Pool
from dataflow.termination.watch import Watch

Target = Callable[..., Any] | Graph
FolderPath = str | os.PathLike[str]

_STATE_POLL = 0.005


@dataclass(frozen=True)
class Services:
    """What a session lends to each of its runs."""

    pool: Pool
    fuse: bool
    optimize: bool
    watch: Watch
    log: Log
    listeners: Listeners
    blocks: Callable[[Pool], RegionRunner]
    """Makes what computes the regions of a run that has no accelerator."""
    remote: "Callable[[RemoteContext], RemoteBackend] | None" = None
    """Makes what takes a run's work to a cluster."""
    accelerator: Callable[[RunSampler, Pool], Accelerator] | None = None
    """Makes a run's native back end."""
    abandon_after: float | None = None
    copy_arguments: bool = True


@dataclass(frozen=True)
class Request:
    """What a caller asks to have run."""

    target: Target
    args: Sequence[Any]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    timeout: float | None = None
    checkpoint: FolderPath | None = None
    allow_changes: bool = False
    name: str | None = None
    is_leased: bool = False
    """Its folder is a job's. No other run gets that, and the worker clears it once the result is
    stored. So a short run need not make it, which would take a third of its time."""
    context: Mapping[str, Any] = field(default_factory=bound_context)
    """What each of its events says besides its name."""
    settings: ThreadSettings = field(default_factory=thread_settings)
    """Those of the caller's thread."""
    torch_threads: int | None = field(default_factory=torch_threads)
    bindings: Sequence[Binding] = field(default_factory=thread_bindings)
    caller: Mailbox | None = None
    """Served by the caller's thread, if that only waits for the run."""

    def __post_init__(self) -> None:
        if self.allow_changes and self.checkpoint is None:
            raise ValueError("allow_changes is about resuming, so it needs checkpoint=folder.")
        if self.timeout is not None and not self.timeout >= 0:
            raise ValueError(f"timeout must be 0 or more seconds, or None, not {self.timeout!r}.")
        checked_label(self.name, "name")
        object.__setattr__(self, "kwargs", checked_keywords(self.kwargs))

    @property
    def function_name(self) -> str:
        signature = self.target.signature if isinstance(self.target, Graph) else None
        return signature.name if signature else name_of(self.target)

    @property
    def labels(self) -> Mapping[str, Any]:
        return self.context if self.name is None else {"name": self.name, **self.context}


class RemoteContext(NamedTuple):
    """What a run lends to its remote back end."""

    services: Services
    info: RunInfo
    emitter: Emitter
    sampler: RunSampler
    checkpoint: FolderPath | None
    allow_changes: bool
    has_timed_out: Callable[[], bool]


class Execution:
    """One run from the inside: it joins the executor, the supervisor and the checkpoints.

    Users hold it through a `Run`, which says what its methods promise.
    """

    def __init__(
        self,
        services: Services,
        request: Request,
        *,
        keep_events: bool,
        is_glanced_at: bool = False,
        on_done: Callable[["Execution"], None],
    ) -> None:
        timeout, checkpoint = request.timeout, request.checkpoint
        self._services = services
        self._on_done, self._can_outlast_caller = on_done, request.caller is None
        self._loop = asyncio.get_running_loop()
        self._done = asyncio.Event()
        self._result: Any = None
        self._buffer = EventBuffer(self._loop, is_glanced_at=is_glanced_at)
        sinks: list[Sink] = [services.log]
        if keep_events:
            sinks.append(self._buffer.add)
        self._supervisor = supervisor = Supervisor(
            request.function_name,
            services.watch,
            sinks,
            lambda error: self._executor.stop(error),
            timeout=timeout,
            is_read=(keep_events and not is_glanced_at) or services.log.is_kept,
            is_glanced_at=keep_events,
            labels=request.labels,
        )
        self._info, self._sampler = supervisor.info, supervisor.sampler
        self._sampler.context.settings = request.settings
        self._checkpointer = None
        if checkpoint is not None:
            from dataflow.storage.checkpoints.checkpointer import Checkpointer  # A slow import.

            self._checkpointer = Checkpointer(
                checkpoint,
                supervisor.emitter.emit,
                self._sampler.context,
                allow_changes=request.allow_changes,
                is_leased=request.is_leased,
            )
            checkpoint = self._checkpointer.folder  # A back end shares this run's lock on it.
        self._sampler.has_checkpoints = checkpoint is not None
        self._remote = None
        if services.remote:
            lent = self._info, supervisor.emitter, self._sampler, checkpoint, request.allow_changes
            self._remote = services.remote(RemoteContext(services, *lent, self._has_timed_out))
        accelerator = services.accelerator and services.accelerator(self._sampler, services.pool)
        regions = accelerator or services.blocks(services.pool)
        rule = regions.region_rule if services.optimize or accelerator else None
        self._executor: Executor = Executor(
            lambda: self._prepare(request, rule),
            self._finish,
            services.pool,
            self._sampler,
            services.listeners,
            regions,
            self._checkpointer,
            accelerator,
            services.abandon_after,
        )
        self._timer = None
        if timeout is not None:
            self._timer = self._loop.call_later(timeout, self.time_out, timeout)
            # An async op that computes keeps the event loop from its timers.
            self._sampler.on_deadline = lambda: self.time_out(timeout)
        self._executor.start()

    @property
    def id(self) -> str:
        return self._info.id

    def done(self) -> bool:
        return self._done.is_set()

    def cancel(self) -> None:
        self._executor.stop(asyncio.CancelledError())

    async def state(self) -> LoopStates:
        if self._remote and self._remote.is_elsewhere and not self.done():
            raise RuntimeError(
                "This run's loops are on a cluster, where run.state() cannot reach them. Read "
                "their summaries in its events, or the `state` of its TimeoutError."
            )
        is_ready = self._sampler.request_state()
        self._services.pool.hurry()
        while not (self.done() or is_ready()):
            await asyncio.sleep(_STATE_POLL)
        return self._sampler.state()

    async def save(self) -> bool:
        safepoint = self._executor.safepoint
        if safepoint is None:
            raise ValueError("This run has no checkpoints. Start it with checkpoint=folder.")
        if self.done():
            return False
        outcome: futures.Future[bool] = futures.Future()
        outcome.set_running_or_notify_cancel()  # A caller that gives up must not cancel it.
        safepoint.request(outcome.set_result)
        remote, is_saved = self._remote, await asyncio.wrap_future(outcome)
        return is_saved and (remote is None or await remote.save_elsewhere())

    def events(self) -> AsyncIterator[Event]:
        return self._buffer.read()

    async def result(self) -> Any:
        await self.wait()
        return self.finished_result()

    async def wait(self) -> None:
        """Wait for its end, whatever that is. Cancelling the wait cancels the run."""
        try:
            await self._done.wait()
        except anyio.get_cancelled_exc_class():
            self.cancel()
            with anyio.CancelScope(shield=True):
                await self.wait_while_stopping()
            raise

    async def wait_while_stopping(self) -> None:
        try:
            self._loop.call_soon(self._abandon_at_interrupt)
            await self._done.wait()
        finally:
            self._loop.call_soon(self._abandon_at_interrupt)

    def _abandon_at_interrupt(self) -> None:
        """After a second Ctrl-C, `asyncio.run` ends its tasks while it handles the interrupt."""
        if isinstance(sys.exception(), KeyboardInterrupt):
            self.abandon()

    def abandon(self) -> None:
        """Stop it, and do not wait for a call that cannot be interrupted."""
        self.cancel()
        self._executor.abandonment.hurry()

    def finished_result(self) -> Any:
        if self._info.error is not None:
            raise self._info.error
        return self._result

    def _begin(self) -> None:
        if self._supervisor.begin():
            self._services.listeners.call("run_started", self._info)

    def _prepare(self, request: Request, regions: RegionRule | None) -> tuple[Plan, list[Any]]:
        self._begin()
        self._find_home(request)
        checkpointer, fuse, optimize = (
            self._checkpointer,
            self._services.fuse,
            self._services.optimize,
        )

        @functools.cache
        def make_graph(in_force: rules.Rules) -> tuple[Graph, list[Any]]:
            with rules.using(in_force):
                graph, values = graph_for(
                    request.target,
                    request.args,
                    request.kwargs,
                    is_private=not (checkpointer or self._remote),
                )
            copy_arguments = self._services.copy_arguments
            if in_force.specialized or not copy_arguments:
                graph = specialize(graph, values, copy_arguments=copy_arguments)
            for name in copied_memory_maps(graph, values):
                self._warn_of_copy(name, graph)
            return graph, values

        if self._remote or not checkpointer:
            graph, values = make_graph(checkpointer.read_rules() if checkpointer else rules.ALL)
            # Checkpoints know the graph as it is now, so whoever writes them optimizes it.
            optimizes = optimize and not checkpointer
            plan = prepare(graph, values, fuse=fuse, optimize=optimizes, regions=regions)
            divided = self._remote.divide(plan, values) if self._remote else plan
            if divided is not plan or not checkpointer:
                return divided, values
        return checkpointer.prepare(make_graph, fuse=fuse, optimize=optimize, regions=regions)

    def _find_home(self, request: Request) -> None:
        """PyTorch and JAX keep state for each thread, and not all of it can be given to another."""
        target, home = request.target, self._executor.home
        code = (
            (target.signature and target.signature.origin) if isinstance(target, Graph) else target
        )
        packages = tensor_packages([code, *request.args, *request.kwargs.values()])
        bindings = [binding for binding in request.bindings if binding.package in packages]
        if "torch" in packages:
            home.affinity = Affinity.UNKNOWN_CODE
            self._sampler.context.torch_threads = request.torch_threads
        can_lend = home.affinity is not Affinity.NONE and self._services.abandon_after is None
        if request.caller and (bindings or can_lend):
            home.affinity = Affinity.EVERYTHING if bindings else home.affinity
            home.borrow(request.caller)
            self._services.pool.defer_clock(False)  # The caller will be too busy to start it.
            return
        for binding in bindings:
            message = (
                f"The run of {request.function_name} was started under {binding.name}, which holds "
                "only for the thread that entered it. Use df.run, which computes on that thread, "
                "or enter it inside the function."
            )
            if binding.changes_results:
                raise GraphError(message)
            fields = {"cause": "mode_not_carried", "call": request.function_name, "source": ""}
            self._supervisor.emitter.emit(events.RUN_WARNING, "warning", **fields, message=message)

    def _warn_of_copy(self, name: str, graph: Graph) -> None:
        assert graph.signature is not None
        message = (
            f"{name} is mapped to a file, but the run has a copy of it, so no write will reach the "
            "file. To write in place, pass copy_arguments=False."
        )
        fields = {"cause": "memory_map_copied", "call": name, "source": str(graph.signature.source)}
        self._supervisor.emitter.emit(events.RUN_WARNING, "warning", **fields, message=message)

    def ops_in_flight(self) -> list[str]:
        elsewhere = self._remote.ops_in_flight() if self._remote else []
        nodes = self._executor.in_flight().values()
        # An op that is itself the run's function was called from no line.
        return elsewhere or [f"`{x.text}`" + f" ({x.source})" * bool(x.source.line) for x in nodes]

    def is_in_observed_loop(self) -> bool:
        return any(sampler.is_observed for sampler in list(self._sampler.live))

    def _has_timed_out(self) -> bool:
        stop = self._supervisor.stop
        return stop is not None and stop.reason == "timeout"

    def time_out(self, seconds: float) -> None:
        self._supervisor.time_out(seconds, self.ops_in_flight())

    def _finish(self, result: Any, error: BaseException | None) -> None:
        """Runs on whichever thread was last to work for the run."""
        try:
            self._begin()
            self._result = result
            error = error.error if isinstance(error, RelayedError) else error
            self._supervisor.end_loops(error, self._executor.failures.frame)
            if self._checkpointer:
                self._checkpointer.end(is_done=error is None)
            self._supervisor.end()
            self._services.listeners.call("run_finished", self._info)
        finally:
            self._loop.call_soon_threadsafe(self._resolve)

    def _resolve(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._can_outlast_caller:
            drop_stale_casts(self._sampler.context.settings)
        self._done.set()
        if self._executor.safepoint:
            self._executor.safepoint.close()
        # These refer back to the run, and so to its result.
        self._remote = self._sampler.on_deadline = None
        self._on_done(self)
