"""A listener that records every op of a run, for a Chrome trace or a step-by-step listing."""

import json
import os
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

from dataflow.forks import fork_safe_lock
from dataflow.scheduler.telemetry.listeners import Listener, OpInfo, RunInfo
from dataflow.scheduler.telemetry.summaries import summarize
from dataflow.termination.report import show


class _Step(NamedTuple):
    run_id: str
    name: str
    source: str
    frame: str | None
    iteration: int
    thread: str | None
    """`None` for an async op, which holds none."""
    started: float
    inputs: list[str]
    ended: float = 0.0
    result: str = ""


class Recorder(Listener):
    """Records the first `limit` ops. It keeps descriptions of values, and not the values."""

    def __init__(self, limit: int = 100_000) -> None:
        self._limit = limit
        self._open: dict[OpInfo, _Step] = {}
        self._steps: list[_Step] = []
        self._seen = 0
        self._lock = fork_safe_lock()

    def before_op(self, op: OpInfo) -> None:
        with self._lock:
            self._seen += 1
            if self._seen > self._limit:
                return
        thread = None if op.is_async else threading.current_thread().name
        place = op.run_id, op.name, op.source, op.frame, op.iteration, thread
        inputs = [_describe(value) for value in op.inputs]
        self._open[op] = _Step(*place, time.perf_counter(), inputs)

    def after_op(self, op: OpInfo, result: Any) -> None:
        if step := self._open.pop(op, None):
            self._steps.append(step._replace(ended=time.perf_counter(), result=_describe(result)))

    def run_finished(self, run: RunInfo) -> None:
        for op in [op for op in list(self._open) if op.run_id == run.id]:
            outcome = f"(did not finish: the run's status is {run.status})"
            self._steps.append(
                self._open.pop(op)._replace(ended=time.perf_counter(), result=outcome)
            )

    def steps(self, frame: str | None = None) -> str:
        """One line an op, in order of starting. `frame` keeps one frame and those inside it."""
        lines = [
            f"{_place(step):<20} {step.name}({', '.join(step.inputs)}) -> {step.result}"
            for step in sorted(self._steps, key=lambda step: step.started)
            if frame is None or f"{step.frame}/".startswith(f"{frame}/")
        ]
        if frame is not None and not lines:
            frames = ", ".join(sorted({step.frame for step in self._steps if step.frame})) or "none"
            raise ValueError(f"No op was recorded in a frame {frame!r}. The frames are: {frames}.")
        if self._seen > self._limit:
            lines.append(f"{self._seen - self._limit:,} later ops were not recorded.")
        return "\n".join(lines)

    def save_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a file for Perfetto or chrome://tracing, with a track for each thread."""
        origin = min((step.started for step in self._steps), default=0.0)
        threads = {
            name: tid for tid, name in enumerate(sorted({s.thread or "" for s in self._steps}))
        }
        events: list[dict[str, Any]] = [
            {
                "ph": "M",
                "name": "thread_name",
                "pid": 1,
                "tid": tid,
                "args": {"name": name or "event loop"},
            }
            for name, tid in threads.items()
        ]
        for number, step in enumerate(self._steps):
            start, end = ((moment - origin) * 1e6 for moment in (step.started, step.ended))
            details = {
                key: getattr(step, key)
                for key in ("frame", "iteration", "source", "run_id", "result")
            }
            event = {"name": f"{step.name} {_place(step)}", "cat": step.frame or "root", "pid": 1}
            event |= {"tid": threads[step.thread or ""], "ts": start, "args": details}
            if step.thread:
                events.append(event | {"ph": "X", "dur": end - start})
            else:  # Async ops overlap on one thread, which only this kind of event may do.
                events += [
                    event | {"ph": "b", "id": number},
                    event | {"ph": "e", "id": number, "ts": end},
                ]
        Path(path).write_text(json.dumps({"traceEvents": events}), encoding="utf-8")


def _place(step: _Step) -> str:
    return f"({step.frame}, {step.iteration})" if step.frame else "(root)"


def _describe(value: Any) -> str:
    summary = summarize(value)
    return show(summary.get("value", summary)) if value is not None else "None"
