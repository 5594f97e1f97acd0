"""`load`: from a file's suffix to its reader."""

import os
from collections.abc import Sequence
from pathlib import Path

from dataflow.errors import FormatError
from dataflow.frontend.importers.extras import import_reader
from dataflow.graph.nodes import Graph
from dataflow.passes.optimizer import with_outputs
from dataflow.storage.graphs import reader
from dataflow.storage.graphs.kernels import Ops

IMPORTED = {".onnx": "onnx", ".pb": "tensorflow"}
SUFFIXES = (".dfg", *IMPORTED)


def load(
    path: str | os.PathLike[str], outputs: Sequence[str] | None = None, *, ops: Ops = ()
) -> Graph:
    """The graph in a `.dfg` file, an ONNX model, or a frozen TensorFlow GraphDef (`.pb`).

    `outputs` are the parts of the result to keep. `ops` are the custom ops that a saved graph uses,
    in a list or by name. No code from the file runs. One that is damaged or not supported raises
    `FormatError`.
    """
    path, wanted = Path(path), [outputs] if isinstance(outputs, str) else outputs
    suffix = path.suffix.lower()
    if suffix in IMPORTED:
        imported: Graph = import_reader(IMPORTED[suffix], path.name).read(path, wanted)
        return imported
    if suffix != ".dfg":
        raise FormatError(f"Cannot tell the format of {path}. End it in {', '.join(SUFFIXES)}.")
    graph = reader.read(path, ops)
    return graph if wanted is None else with_outputs(graph, wanted)
