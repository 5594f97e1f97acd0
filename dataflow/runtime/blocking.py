"""`run`: the blocking form, for scripts and notebooks."""

from collections.abc import Mapping
from concurrent import futures
from typing import Any

from anyio.from_thread import start_blocking_portal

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
    **options: Any,
) -> Any:
    """Run a function or a graph in a session of its own, and return its result.

    `kwargs` are the function's keywords, and `options` are those of `Session`. Ctrl-C stops the
    computation, and a second one gives up on a call that cannot be interrupted.
    """
    session = Session(**options)
    request = Request(fn_or_graph, args, kwargs or {}, timeout, checkpoint, allow_changes, name)
    started: list[Execution] = []

    async def main() -> None:
        async with session:
            started.append(start_execution(session, request))
            await started[0].wait()

    # The event loop gets a thread of its own, as in a notebook this one already has a loop.
    with start_blocking_portal() as portal:
        ended = portal.start_task_soon(main)
        try:
            _wait_for(ended)
        except BaseException:
            _stop(started, ended)
            raise
        ended.result()
    return started[0].finished_result()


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
