"""The session: a pool of threads that serves many runs at once."""

import functools
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Mapping
from typing import Any, Self

import anyio

from dataflow.backends.blocks.runner import BlockRunner
from dataflow.backends.cluster.connection import Connection, in_pool
from dataflow.runtime.execution import (
    Execution,
    FolderPath,
    RemoteContext,
    Request,
    Services,
    Target,
)
from dataflow.runtime.run import Run
from dataflow.runtime.streaming import stream
from dataflow.scheduler.loops.slices import Accelerator
from dataflow.scheduler.remote_backend import RemoteBackend
from dataflow.scheduler.telemetry.emission import Log
from dataflow.scheduler.telemetry.listeners import Listener, Listeners
from dataflow.scheduler.telemetry.sampling import RunSampler
from dataflow.scheduler.threads.pool import Pool, usable_cores
from dataflow.scheduler.tuning import Tuning
from dataflow.termination.watch import Watch

MAX_THREADS = 1024
MAX_CONCURRENCY = 100_000


class Session:
    """An async context manager that runs functions and graphs. Leaving it cancels its runs.

    `threads` is the number of kernels that may run at once: by default the number of cores, and
    at least two. `fuse=False` makes every op a task of its own, and `optimize=False` runs graphs
    as they were traced. `log` is the path of a JSON Lines file to append to, or a structlog
    logger; without one, only warnings are shown. `cluster` is a Dask scheduler's address, a client
    or a cluster, whose workers then do the work. `native=True` compiles hot loops. A stopped run
    waits for a compiled call that is in flight, but no longer than `abandon_after` seconds.
    With `copy_arguments=False`, a run writes into its array arguments, as the direct call does.
    """

    def __init__(
        self,
        *,
        threads: int | None = None,
        fuse: bool = True,
        optimize: bool = True,
        native: bool = False,
        watch: Watch = Watch(),  # noqa: B008 (it is frozen)
        log: Any = None,
        listeners: Iterable[Listener] = (),
        cluster: Any = None,
        abandon_after: float | None = None,
        copy_arguments: bool = True,
        _tuning: Tuning | None = None,
    ) -> None:
        if threads is not None and not (isinstance(threads, int) and 1 <= threads <= MAX_THREADS):
            raise ValueError(f"threads must be from 1 to {MAX_THREADS}, not {threads!r}.")
        if not isinstance(watch, Watch):
            raise TypeError(
                f"watch must be a df.Watch, not {watch!r}. Watch(stop_on='never') stops no loop."
            )
        if abandon_after is not None and not abandon_after >= 0:
            raise ValueError(
                f"abandon_after must be 0 or more seconds, or None, not {abandon_after!r}."
            )
        self._abandon_after, self._tuning = abandon_after, _tuning
        self._threads = threads or max(2, usable_cores())
        self._listeners = Listeners(listeners)
        self._fuse = fuse and not self._listeners.want_ops
        self._optimize, self._copy_arguments = optimize, copy_arguments
        self._accelerator = _native_backend() if native else None
        self._watch = watch
        self._log_target = log
        self._connection = None if cluster is None else Connection(cluster)
        self._services: Services | None = None
        self._runs: set[Execution] = set()

    async def __aenter__(self) -> Self:
        if self._services is not None:
            raise RuntimeError("This session is already open. Share it, or create another.")
        log = Log(self._log_target)
        # This imports anyio's back end. In a stop, beside busy threads, that would take a second.
        anyio.get_cancelled_exc_class()
        pool = Pool(self._threads, self._tuning)
        try:
            remote = await _cluster_backend(self._connection, pool) if self._connection else None
        except BaseException:
            pool.close()
            log.close()
            raise
        self._services = Services(
            pool,
            self._fuse,
            self._optimize,
            self._watch,
            log,
            self._listeners,
            BlockRunner,
            remote,
            self._accelerator,
            self._abandon_after,
            self._copy_arguments,
        )
        return self

    async def __aexit__(self, *exception: object) -> None:
        services, self._services = self._services, None
        assert services is not None
        if services.pool.is_inherited:
            return  # The runs and the threads are the parent's to end.
        for run in list(self._runs):
            run.cancel()
        interruption = None
        while self._runs:
            try:
                with anyio.CancelScope(shield=True):
                    await next(iter(self._runs)).wait_while_stopping()
            except anyio.get_cancelled_exc_class() as error:
                interruption = error  # `Task.cancel` passes the shield. The threads must still end.
        try:
            if self._connection:
                await self._connection.close(services.pool)
        except anyio.get_cancelled_exc_class() as error:
            interruption = error
        services.pool.close()
        services.log.close()
        if interruption:
            raise interruption

    async def run(
        self,
        fn_or_graph: Target,
        /,
        *args: Any,
        kwargs: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        checkpoint: FolderPath | None = None,
        allow_changes: bool = False,
        name: str | None = None,
    ) -> Any:
        """Run a function or a graph on these arguments, and return its result.

        `kwargs` are the function's keywords. After `timeout` seconds the run is stopped with a
        `TimeoutError` that has a `report` and a `state`. With a `checkpoint` folder it is saved as
        it goes, and the same call resumes it. With `allow_changes`, so does a call with edited
        code or other arguments: its loops take their variables by name. `name` labels the run's
        events, as do the context variables that are bound in structlog.
        """
        request = Request(fn_or_graph, args, kwargs or {}, timeout, checkpoint, allow_changes, name)
        return await start_execution(self, request).result()

    def start(
        self,
        fn_or_graph: Target,
        /,
        *args: Any,
        kwargs: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        checkpoint: FolderPath | None = None,
        allow_changes: bool = False,
        name: str | None = None,
    ) -> Run:
        """Like `run`, but return a handle at once: await it, cancel it, or read its events."""
        request = Request(fn_or_graph, args, kwargs or {}, timeout, checkpoint, allow_changes, name)
        return Run(start_execution(self, request, keep_events=True))

    def stream(
        self,
        fn_or_graph: Target,
        items: AsyncIterable[Any] | Iterable[Any],
        /,
        *,
        kwargs: Mapping[str, Any] | None = None,
        concurrency: int | None = None,
        timeout: float | None = None,
        name: str | None = None,
    ) -> AsyncGenerator[Any, None]:
        """Run a function on each item, and yield the results in the order of the items.

        At most `concurrency` items, by default one for each thread, are taken ahead of the reader.
        """
        limit = self._threads if concurrency is None else concurrency
        if not (isinstance(limit, int) and 1 <= limit <= MAX_CONCURRENCY):
            raise ValueError(f"concurrency must be from 1 to {MAX_CONCURRENCY:,}, not {limit!r}.")
        if not isinstance(items, AsyncIterable | Iterable):
            raise TypeError(f"stream takes an iterable of items, not a {type(items).__name__}.")

        def start(item: Any) -> Execution:
            request = Request(fn_or_graph, (item,), kwargs or {}, timeout, name=name)
            return start_execution(self, request)

        return stream(start, items, limit)


def pool_of(session: Session) -> Pool:
    """That of an open session."""
    assert session._services is not None
    return session._services.pool


def start_execution(
    session: Session, request: Request, *, keep_events: bool = False, is_glanced_at: bool = False
) -> Execution:
    """Start a run for a caller inside the library, which needs more of it than a `Run` shows."""
    if session._services is None:
        raise RuntimeError(
            "This session is not open. Use it inside `async with df.Session() as session:`."
        )
    if session._services.pool.is_inherited:
        raise RuntimeError(
            "This session was opened before the process forked, and its threads are in the parent. "
            "Open another one in the child."
        )
    execution = Execution(
        session._services,
        request,
        keep_events=keep_events,
        is_glanced_at=is_glanced_at,
        on_done=session._runs.remove,
    )
    session._runs.add(execution)
    return execution


async def _cluster_backend(
    connection: Connection, pool: Pool
) -> Callable[[RemoteContext], RemoteBackend]:
    def load() -> Callable[[RemoteContext], RemoteBackend]:
        from dataflow.backends.cluster.dispatch import Dispatch

        return functools.partial(Dispatch, connection)

    # Importing Dask takes a second, so that is done off the event loop.
    backend = await in_pool(pool, load)
    await connection.open(pool)
    return backend


def _native_backend() -> Callable[[RunSampler, Pool], Accelerator]:
    from dataflow.backends.native import backend

    backend.check_installed()
    return backend.NativeBackend
