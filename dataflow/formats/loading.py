"""`load`: from a file's suffix to its reader."""

import importlib
import os
from collections.abc import Sequence
from pathlib import Path

from dataflow.errors import FormatError
from dataflow.graph.nodes import Graph

SUFFIXES = {".dfg": "graphs", ".onnx": "onnx", ".pb": "tensorflow"}
"""Each module has `read(path, outputs)`. The last two are named after the extras that they need."""

_EXTRAS_PACKAGES = ("google", "ml_dtypes", "onnx", "tensorboardX")


def load(path: str | os.PathLike[str], outputs: Sequence[str] | None = None) -> Graph:
    """The graph in a `.dfg` file, an ONNX model, or a frozen TensorFlow GraphDef (`.pb`).

    An imported graph takes one dict of inputs, and gives one dict of these `outputs`. No code from
    the file runs. One that is damaged or not supported raises `FormatError`.
    """
    path = Path(path)
    module = SUFFIXES.get(path.suffix.lower())
    if module is None:
        raise FormatError(f"Cannot tell the format of {path}. End it in {', '.join(SUFFIXES)}.")
    try:
        reader = importlib.import_module(f"dataflow.formats.{module}.reader")
    except ModuleNotFoundError as error:
        if str(error.name).partition(".")[0] not in _EXTRAS_PACKAGES:
            raise
        raise ModuleNotFoundError(
            f"Reading {path.name} needs the {module} extra: "
            f"pip install 'dataflow-frames[{module}]'",
            name=error.name,
        ) from error
    graph: Graph = reader.read(path, [outputs] if isinstance(outputs, str) else outputs)
    return graph
