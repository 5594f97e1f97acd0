"""Run NumPy loops as async dataflow graphs: parallel, cancellable and watched."""

from dataflow import primitives
from dataflow.blocking import run
from dataflow.conversion.function import function, trace
from dataflow.errors import CheckpointError, FormatError, GraphError, RunawayLoopError, TraceError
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

__all__ = [
    "PASSES",
    "CheckpointError",
    "ControlFlowCounter",
    "FormatError",
    "Graph",
    "GraphError",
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
