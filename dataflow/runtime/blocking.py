"""`run`: the blocking form, for scripts and notebooks."""

from collections.abc import Callable, Mapping
from concurrent import futures
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from anyio.from_thread import start_blocking_portal

from dataflow.events import Event
from dataflow.ops.stopping import check_stop
from dataflow.runtime.execution import Execution, FolderPath, Request, Target
from dataflow.runtime.session import Session, start_execution

_POLL = 0.05


def run(
    fn_or_graph: Target,
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float | None = None,
    checkpoint: FolderPath | None = None,
    allow_changes: bool = False,
    name: str | None = None,
    progress: bool = False,
    **options: Any,
) -> Any:
    """Run a function or a graph in a session of its own, and return its result.

    `kwargs` are the function's keywords, and `options` are those of `Session`. `progress` shows a
    live bar with the forecast. Ctrl-C stops the computation, and a second one gives up on a call
    that cannot be interrupted.
    """
    session = Session(**options)
    request = Request(fn_or_graph, args, kwargs or {}, timeout, checkpoint, allow_changes, name)
    started: list[Execution] = []

    async def main() -> None:
        async with session:
            run = start_execution(session, request, keep_events=progress, is_glanced_at=True)
            started.append(run)
            if show:
                async for event in run.events():
                    show(event)
            await run.wait()

    # The event loop gets a thread of its own, as in a notebook this one already has a loop.
    with (
        _showing(request) if progress else nullcontext() as show,
        start_blocking_portal() as portal,
    ):
        ended = portal.start_task_soon(main)
        try:
            _wait_for(ended)
        except BaseException:
            _stop(started, ended)
            raise
        ended.result()
    return started[0].finished_result()


def _showing(request: Request) -> AbstractContextManager[Callable[[Event], None]]:
    from dataflow.runtime.progress_bar import ProgressBar  # Rich is slow to import.

    return ProgressBar(request.name or request.function_name)


def _wait_for(ended: futures.Future[None]) -> None:
    """A run inside another run's op stops with that one."""
    while not futures.wait([ended], _POLL).done:
        check_stop()


def _stop(started: list[Execution], ended: futures.Future[None]) -> None:
    for handle in started:
        handle.cancel()
        try:
            futures.wait([ended])
        except KeyboardInterrupt:
            handle.abandon()
