"""Runs a job's function in a session, whether or not it was written to be traced."""

import asyncio
import contextlib
import inspect
from collections.abc import Callable
from typing import Any

from dataflow.errors import CheckpointError, TraceError
from dataflow.events import Event
from dataflow.frontend.conversion.function import function
from dataflow.graph.nodes import Graph
from dataflow.runtime.execution import Execution, FolderPath, Request
from dataflow.runtime.session import Session, start_execution
from dataflow.targets import Arguments, TargetError

SAVE_TIMEOUT = 3.0


async def save_soon(run: Execution) -> bool:
    """Write a checkpoint, if the run's loops get to the end of an iteration in time."""
    with contextlib.suppress(TimeoutError, CheckpointError):
        # Nothing is saved until an observed loop has ended, and it has been long already.
        async with asyncio.timeout(0 if run.is_in_observed_loop() else SAVE_TIMEOUT):
            return await run.save()
    return False


class LoadedTarget:
    """A target that has been loaded."""

    def __init__(self, name: str, target: Any) -> None:
        if not (callable(target) or isinstance(target, Graph)):
            raise TargetError(f"{name} is a {type(target).__name__}. Name a function or a graph.")
        self._name, self._target = name, target
        self._converted: Any = None
        self._signature = None
        with contextlib.suppress(TypeError, ValueError):  # A graph or a builtin has none.
            self._signature = inspect.signature(target)

    async def call(
        self,
        session: Session,
        arguments: Arguments,
        on_start: Callable[[Execution], None],
        on_event: Callable[[Event], None],
        timeout: float | None = None,
        checkpoint: FolderPath | None = None,
        allow_changes: bool = False,
        **options: Any,
    ) -> Any:
        """A function that cannot be traced is run again, as if `@df.function` were above it.

        `options` are further fields of a `Request`.
        """
        args, kwargs = arguments

        async def follow(target: Any) -> Any:
            request = Request(
                target, (*args,), kwargs, timeout, checkpoint, allow_changes, **options
            )
            run = start_execution(session, request, keep_events=True, is_glanced_at=True)
            try:
                on_start(run)
                async for event in run.events():
                    on_event(event)
            except BaseException:
                run.cancel()
                with contextlib.suppress(BaseException):
                    await run.result()
                raise
            return await run.result()

        self._check(arguments)
        if self._converted is None:
            try:
                return await follow(self._target)
            except TraceError:
                if isinstance(self._target, Graph):
                    raise
                if (converted := function(self._target)) is self._target:
                    raise
                self._converted = converted
        return await follow(self._converted)

    def _check(self, arguments: Arguments) -> None:
        try:
            if self._signature:
                self._signature.bind(*arguments.args, **arguments.kwargs)
        except TypeError as error:
            raise TargetError(
                f"Cannot call {self._name}{self._signature}: {error}. Give its arguments after "
                "its name."
            ) from error
