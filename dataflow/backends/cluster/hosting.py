"""Runs a part in this process, and passes on what its loops report."""

import asyncio
from collections import Counter
from dataclasses import replace
from typing import Any

from dataflow import events
from dataflow.events import Event
from dataflow.runtime.execution import Execution, Request, Services
from dataflow.scheduler.telemetry.emission import Log, Sink
from dataflow.scheduler.telemetry.listeners import Listeners
from dataflow.scheduler.telemetry.sampling import LoopStates

_OF_THE_WHOLE_RUN = {
    *(events.RUN_STARTED, events.RUN_FINISHED),
    *(events.LOOP_FORECAST, events.LOOP_RUNAWAY, events.LOOP_RECOVERED, events.LOOP_WARNING),
}


class _Forwarder(Log):
    def __init__(self, sink: Sink, *, detailed: bool) -> None:
        super().__init__(None)
        self.is_kept, self._sink = detailed, sink

    def __call__(self, event: Event) -> None:
        if event["event"] not in _OF_THE_WHOLE_RUN:
            self._sink(event)


class Hosted(Execution):
    """A part's own run.

    It has its own analyzer, which finds in the same events what the caller's will. So a proof gets
    the very iteration that it asks for, and a runaway stops on the spot, with no round trip.
    """

    def __init__(self, services: Services, request: Request, sink: Sink, *, detailed: bool) -> None:
        log = _Forwarder(sink, detailed=detailed)
        # Only a run with checkpoints comes as a graph that has not been optimized.
        optimize = services.optimize and request.checkpoint is not None
        own = replace(services, optimize=optimize, log=log, listeners=Listeners(()), remote=None)
        self.ended = asyncio.get_running_loop().create_future()
        super().__init__(own, request, keep_events=False, on_done=self._on_end)

    @property
    def outcome(self) -> tuple[Any, BaseException | None]:
        return self._result, self._info.error

    @property
    def firings(self) -> Counter[tuple[str, str]]:
        return self._info.firings

    @property
    def last_state(self) -> LoopStates:
        """The variables of the loops that it was stopped in."""
        return self._sampler.last_state

    def _on_end(self, _: Execution) -> None:
        self.ended.set_result(None)
