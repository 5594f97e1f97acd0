"""Run NumPy loops as async dataflow graphs: parallel, cancellable and watched."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dataflow import primitives
    from dataflow.blocking import run
    from dataflow.conversion.function import function, trace
    from dataflow.errors import (
        CheckpointError,
        FormatError,
        GraphError,
        RunawayLoopError,
        TraceError,
    )
    from dataflow.formats.graphs.writer import save
    from dataflow.formats.loading import load
    from dataflow.frames.analysis import analyze_frames
    from dataflow.frames.parallel import find_parallelizable_frames
    from dataflow.graph.nodes import Graph
    from dataflow.handle import Run
    from dataflow.passes.optimizer import PASSES, optimize
    from dataflow.scheduler.listeners import ControlFlowCounter, Listener
    from dataflow.session import Session
    from dataflow.termination.report import Report
    from dataflow.termination.watch import Watch
    from dataflow.tracing.branches import cond
    from dataflow.tracing.decorators import op
    from dataflow.tracing.loops import map, scan, while_loop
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
    "run",
    "save",
    "scan",
    "trace",
    "while_loop",
]

# A name is imported when it is first used, so a program pays only for the parts that it needs.
_MODULES = {
    "blocking": "run",
    "conversion.function": "function trace",
    "errors": "CheckpointError FormatError GraphError RunawayLoopError TraceError",
    "formats.graphs.writer": "save",
    "formats.loading": "load",
    "frames.analysis": "analyze_frames",
    "frames.parallel": "find_parallelizable_frames",
    "graph.nodes": "Graph",
    "handle": "Run",
    "passes.optimizer": "PASSES optimize",
    "scheduler.listeners": "ControlFlowCounter Listener",
    "session": "Session",
    "termination.report": "Report",
    "termination.watch": "Watch",
    "tracing.branches": "cond",
    "tracing.decorators": "op",
    "tracing.loops": "map scan while_loop",
    "views.recorder": "Recorder",
    "worker": "JobQueue",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'dataflow' has no attribute {name!r}")
        module = importlib.import_module(f"dataflow.{_HOMES.get(name, name)}")
        globals()[name] = getattr(module, name) if name in _HOMES else module
        return globals()[name]
