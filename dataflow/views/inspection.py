"""`dataflow inspect`: what is known about a graph, as text and as a picture."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dataflow.conversion.function import trace
from dataflow.frames.analysis import analyze_frames
from dataflow.frames.parallel import find_parallelizable_frames
from dataflow.graph.nodes import Graph
from dataflow.passes.optimizer import optimize
from dataflow.targets import TargetError
from dataflow.tracing.trace import name_of
from dataflow.views.diagram import to_dot, to_mermaid
from dataflow.views.drawing import to_html, to_svg

_FORMATS = {
    ".mmd": to_mermaid,
    ".mermaid": to_mermaid,
    ".dot": to_dot,
    ".gv": to_dot,
    ".svg": to_svg,
}


def graph_of(target: Any, args: Sequence[Any]) -> Graph:
    if isinstance(target, Graph):
        return target
    try:
        inspect.signature(target).bind(*args)
    except TypeError as error:
        raise TargetError(
            f"Cannot call {name_of(target)}: {error}. Name a function or a graph, and give its "
            "arguments after it, as JSON values or .npy files."
        ) from error
    return trace(target, *args)


def describe(graph: Graph, log: str | None) -> str:
    analysis = analyze_frames(graph, log)
    lines = [str(analysis)]
    if not analysis.is_malformed:
        groups = find_parallelizable_frames(graph)[:10]
        lines += [f"Can run at once: {', '.join(sorted(group)[:20])}" for group in groups]
    return "\n".join([*lines, f"Optimizer: {optimize(graph).report}"])


def write_picture(graph: Graph, path: Path, notes: str) -> None:
    suffix = path.suffix.lower()
    if suffix != ".html" and suffix not in _FORMATS:
        raise TargetError(
            f"Cannot tell the format of {path}. End it in .html, {', '.join(_FORMATS)}."
        )
    path.write_text(
        to_html(graph, notes) if suffix == ".html" else _FORMATS[suffix](graph), "utf-8"
    )
