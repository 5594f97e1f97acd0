"""`run`: the blocking form, for scripts and notebooks."""

import asyncio
import contextvars
import sys
import threading
from collections.abc import Callable, Coroutine, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from dataflow.events import Event
from dataflow.ops.stopping import check_stop
from dataflow.runtime.execution import Execution, FolderPath, Request, Target
from dataflow.runtime.session import Session, pool_of, start_execution
from dataflow.scheduler.threads.home_thread import Mailbox
from dataflow.scheduler.threads.pool import Pool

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
    mailbox, given = Mailbox(), (timeout, checkpoint, allow_changes, name)
    request = Request(fn_or_graph, args, kwargs or {}, *given, caller=mailbox)
    started: list[Execution] = []
    deferred: list[Pool] = []

    def attend() -> None:
        while deferred and started:
            deferred.pop().defer_clock(False)

    async def main() -> None:
        async with session:
            if timeout is None and checkpoint is None and not progress:
                deferred.append(pool := pool_of(session))
                pool.defer_clock(True)
            run = start_execution(session, request, keep_events=progress, is_glanced_at=True)
            started.append(run)
            if show:
                async for event in run.events():
                    show(event)
            await run.wait()

    with _showing(request) if progress else nullcontext() as show:
        _LoopThread(main, attend, mailbox).run_until_done(started)
    return started[0].finished_result()


def _showing(request: Request) -> AbstractContextManager[Callable[[Event], None]]:
    from dataflow.runtime.progress_bar import ProgressBar  # Rich is slow to import.

    return ProgressBar(request.name or request.function_name)


class _LoopThread:
    """An event loop in a thread of its own, as in a notebook the caller's already has one."""

    def __init__(
        self,
        main: Callable[[], Coroutine[Any, Any, None]],
        attend: Callable[[], None],
        mailbox: Mailbox,
    ) -> None:
        """While the caller's thread waits, it serves the `mailbox`, and calls `attend` at times."""
        self._main, self._attend, self._mailbox = main, attend, mailbox
        self._error: BaseException | None = None
        self._has_ended = threading.Event()
        self._first = threading.Lock()
        """Taken by the thread as it begins, unless Ctrl-C has come before that."""

    def run_until_done(self, started: list[Execution]) -> None:
        """A run inside another run's op stops with that one."""
        context = contextvars.copy_context()
        thread = threading.Thread(target=context.run, args=[self._serve], name="dataflow-loop")
        thread.daemon = True
        try:
            thread.start()
            while self._mailbox.serve(_POLL):
                self._attend()
                check_stop()
        except BaseException:
            if not self._first.acquire(blocking=False):
                self._stop(started)
            raise
        finally:
            if thread.is_alive():
                thread.join()
        if self._error is not None:
            raise self._error

    def _serve(self) -> None:
        if not self._first.acquire(blocking=False):
            return
        if sniffio := sys.modules.get("sniffio"):  # The caller's context may be a Trio task's.
            sniffio.current_async_library_cvar.set("asyncio")
        try:
            asyncio.run(self._main())
        except BaseException as error:
            self._error = error
        self._has_ended.set()
        self._mailbox.close()

    def _stop(self, started: list[Execution]) -> None:
        try:
            while not (started or self._has_ended.wait(_POLL)):
                pass
            self._attend()
            for execution in started:
                execution.cancel()
            self._mailbox.close()
            self._has_ended.wait()
        except KeyboardInterrupt:
            self._mailbox.close()
            for execution in started:
                execution.abandon()
