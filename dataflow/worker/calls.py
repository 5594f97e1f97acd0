"""Runs a job's function in a session, whether or not it was written to be traced."""

import asyncio
import contextlib
import inspect
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from dataflow.conversion.function import function
from dataflow.errors import CheckpointError, TraceError
from dataflow.events import Event
from dataflow.graph.nodes import Graph
from dataflow.handle import FolderPath, Run
from dataflow.session import Session
from dataflow.targets import TargetError

SAVE_TIMEOUT = 3.0


async def save_soon(run: Run) -> bool:
    """Write a checkpoint, if the run's loops get to the end of an iteration in time."""
    with contextlib.suppress(TimeoutError, CheckpointError):
        async with asyncio.timeout(SAVE_TIMEOUT):
            return await run.save()
    return False


class Callee:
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
        args: Sequence[Any],
        on_start: Callable[[Run], None],
        on_event: Callable[[Event], None],
        timeout: float | None = None,
        checkpoint: FolderPath | None = None,
    ) -> Any:
        """A function that cannot be traced is run again, as if `@df.function` were above it."""

        async def follow(target: Any) -> Any:
            run = session._start(
                target, (*args,), timeout, checkpoint, keep_events=True, is_glanced_at=True
            )
            try:
                on_start(run)
                async for event in run:
                    on_event(event)
            except BaseException:
                run.cancel()
                with contextlib.suppress(BaseException):
                    await run
                raise
            return await run

        self._check(args)
        if self._converted is None:
            try:
                return await follow(self._target)
            except TraceError:
                if not isinstance(self._target, FunctionType):
                    raise
                if (converted := function(self._target)) is self._target:
                    raise
                self._converted = converted
        return await follow(self._converted)

    def _check(self, args: Sequence[Any]) -> None:
        try:
            if self._signature:
                self._signature.bind(*args)
        except TypeError as error:
            raise TargetError(
                f"Cannot call {self._name}{self._signature}: {error}. Give its arguments after "
                "its name."
            ) from error
