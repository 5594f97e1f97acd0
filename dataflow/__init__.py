"""Run NumPy loops as async dataflow graphs: parallel, cancellable and watched."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dataflow import primitives
    from dataflow.errors import (
        CheckpointError,
        FormatError,
        GraphError,
        RunawayLoopError,
        TraceError,
    )
    from dataflow.frame_analysis import analyze_frames
    from dataflow.frontend.conversion.function import function, trace
    from dataflow.frontend.tracing.branches import cond
    from dataflow.frontend.tracing.decorators import op
    from dataflow.frontend.tracing.loops import map, scan, while_loop
    from dataflow.graph.nodes import Graph
    from dataflow.loading import load
    from dataflow.parallel_frames import find_parallelizable_frames
    from dataflow.passes.optimizer import PASSES, optimize
    from dataflow.runtime.blocking import run
    from dataflow.runtime.run import Run
    from dataflow.runtime.session import Session
    from dataflow.scheduler.telemetry.listeners import ControlFlowCounter, Listener
    from dataflow.storage.graphs.writer import save
    from dataflow.termination.report import Report
    from dataflow.termination.watch import Watch
    from dataflow.values.user_types import register_type
    from dataflow.views.recorder import Recorder
    from dataflow.worker import JobQueue

__all__ = [
    "PASSES",
    "CheckpointError",
    "ControlFlowCounter",
    "FormatError",
    "Graph",
    "GraphError",
    "JobQueue",
    "Listener",
    "Recorder",
    "Report",
    "Run",
    "RunawayLoopError",
    "Session",
    "TraceError",
    "Watch",
    "analyze_frames",
    "cond",
    "find_parallelizable_frames",
    "function",
    "load",
    "map",
    "op",
    "optimize",
    "primitives",
    "register_type",
    "run",
    "save",
    "scan",
    "trace",
    "while_loop",
]

# A name is imported when it is first used, so a program pays only for the parts that it needs.
_MODULES = {
    "errors": "CheckpointError FormatError GraphError RunawayLoopError TraceError",
    "frame_analysis": "analyze_frames",
    "frontend.conversion.function": "function trace",
    "frontend.tracing.branches": "cond",
    "frontend.tracing.decorators": "op",
    "frontend.tracing.loops": "map scan while_loop",
    "graph.nodes": "Graph",
    "loading": "load",
    "parallel_frames": "find_parallelizable_frames",
    "passes.optimizer": "PASSES optimize",
    "runtime.blocking": "run",
    "runtime.run": "Run",
    "runtime.session": "Session",
    "scheduler.telemetry.listeners": "ControlFlowCounter Listener",
    "storage.graphs.writer": "save",
    "termination.report": "Report",
    "termination.watch": "Watch",
    "values.user_types": "register_type",
    "views.recorder": "Recorder",
    "worker": "JobQueue",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}
_DEFINING_WORK = ("function", "op")
"""These load the runtime too, or its import would delay the first run past that run's deadline."""


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'dataflow' has no attribute {name!r}")
        module = importlib.import_module(f"dataflow.{_HOMES.get(name, name)}")
        if name in _DEFINING_WORK:
            importlib.import_module("dataflow.runtime.blocking")
        globals()[name] = getattr(module, name) if name in _HOMES else module
        return globals()[name]
