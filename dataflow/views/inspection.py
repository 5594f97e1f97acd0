"""`dataflow inspect`: what is known about a graph, as text and as a picture."""

import functools
import inspect
from pathlib import Path
from typing import Any

from dataflow.errors import TraceError
from dataflow.frame_analysis import analyze_frames
from dataflow.frontend.conversion.function import function, trace
from dataflow.frontend.tracing.trace import name_of
from dataflow.graph.nodes import Graph
from dataflow.ops.base import Call, why_opaque
from dataflow.parallel_frames import find_parallelizable_frames
from dataflow.passes.optimizer import optimize
from dataflow.targets import Arguments, TargetError
from dataflow.views.diagram import Diagram
from dataflow.views.drawing import to_dot, to_html, to_mermaid, to_svg

_LISTED = 40
_FORMATS = {
    ".mmd": to_mermaid,
    ".mermaid": to_mermaid,
    ".dot": to_dot,
    ".gv": to_dot,
    ".svg": to_svg,
}


def graph_of(target: Any, arguments: Arguments) -> Graph:
    """A function that cannot be traced is converted, as a job's is."""
    if isinstance(target, Graph):
        return target
    args, kwargs = arguments
    try:
        inspect.signature(target).bind(*args, **kwargs)
    except ValueError:
        pass  # A compiled function may have no signature.
    except TypeError as error:
        raise TargetError(
            f"Cannot call {name_of(target)}: {error}. Name a function or a graph, and give its "
            "arguments after it, as JSON values or .npy files."
        ) from error

    def graph(fn: Any) -> Graph:
        return trace(
            functools.update_wrapper(functools.partial(fn, **kwargs), fn) if kwargs else fn, *args
        )

    try:
        return graph(target)
    except TraceError:
        return graph(function(target))


def describe(graph: Graph, log: str | None) -> str:
    analysis = analyze_frames(graph, log)
    lines = [str(analysis)]
    if not analysis.is_malformed:
        groups = find_parallelizable_frames(graph)[:10]
        lines += [f"Can run at once: {', '.join(sorted(group)[:20])}" for group in groups]
    return "\n".join([*lines, *_left_to_python(graph), f"Optimizer: {optimize(graph).report}"])


def _left_to_python(graph: Graph) -> list[str]:
    """The code in which a loop would be observed, and no frame."""
    calls = ((node, node.op) for node in graph.nodes if isinstance(node.op, Call))
    lines = dict.fromkeys(
        f"  {node.source}: `{node.text}`: {why_opaque(op)}"
        for node, op in calls
        if op.why_opaque or op.kernel.custom
    )
    more = [f"  and {len(lines) - _LISTED:,} more"] * (len(lines) > _LISTED)
    return (
        ["Left to Python, where loops are observed:", *[*lines][:_LISTED], *more] if lines else []
    )


def write_picture(graph: Graph, path: Path, notes: str, *, ops: bool) -> None:
    suffix = path.suffix.lower()
    if suffix != ".html" and suffix not in _FORMATS:
        raise TargetError(
            f"Cannot tell the format of {path}. End it in .html, {', '.join(_FORMATS)}."
        )
    diagram = Diagram(graph, ops=ops)
    text = to_html(diagram, notes) if suffix == ".html" else _FORMATS[suffix](diagram)
    path.write_text(text, "utf-8")
