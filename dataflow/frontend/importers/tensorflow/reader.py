"""Reads a frozen GraphDef: chooses the outputs, refuses what cannot run, and builds the graph."""

import difflib
import logging
from collections.abc import Sequence
from pathlib import Path

from dataflow.analysis.frame_structure import Structure
from dataflow.errors import FormatError, GraphError, reading_file
from dataflow.frontend.importers import ports
from dataflow.frontend.importers.tensorflow import endings, graphdef, kernels, tensor_arrays, wiring
from dataflow.frontend.importers.tensorflow.attributes import UnsupportedFeature, attribute
from dataflow.frontend.importers.tensorflow.graphdef import NodeDef, Nodes, TensorName
from dataflow.frontend.importers.tensorflow.support import unhonoured_attributes
from dataflow.graph.nodes import Graph
from dataflow.ops.base import Kernel
from dataflow.ops.source import Source

MAX_NESTING = 64

logger = logging.getLogger("dataflow")

_ADVICE = {
    "Its variables must be frozen with tf.compat.v1.graph_util.convert_variables_to_constants.": {
        *("Variable", "VariableV2", "VarHandleOp", "ReadVariableOp"),
    },
    "Export it after tf.compat.v1.disable_control_flow_v2(), with its functions inlined.": {
        *("While", "StatelessWhile", "If", "StatelessIf", "Case", "StatelessCase"),
        *("PartitionedCall", "StatefulPartitionedCall", "TensorListReserve"),
    },
}


def read(path: Path, outputs: Sequence[str] | None) -> Graph:
    """The part of the graph that the outputs need. By default they are its loose ends."""
    data, file = graphdef.contents(path), path.name
    with reading_file(str(path), "frozen TensorFlow graph"):
        nodes = graphdef.parse(data, file)
        names = _default_outputs(nodes) if outputs is None else list(dict.fromkeys(outputs))
        if not names:
            raise FormatError(f"There is nothing to compute from {file}. Name it in outputs=[...].")
        tensors = [_find(name, nodes, file) for name in names]
        needed = graphdef.in_order(nodes, [tensor.node for tensor in tensors])
        _check_ops(needed, file)
        _check_nesting(needed, file)
        try:
            _check_attributes(needed, file)
            _check_flows(nodes, needed, tensors)
            return _build(nodes, needed, dict(zip(names, tensors, strict=True)), path)
        except UnsupportedFeature as error:
            raise FormatError(f"{file} needs {error}, which is not supported.") from None
        except GraphError as error:
            raise FormatError(f"{file} cannot be run for these outputs. {error}") from None


def kernel_named(name: str) -> Kernel | None:
    """A kernel of imported graphs, such as `tensorflow.StridedSlice`. All are safe to load."""
    return kernels.BY_NAME.get(name)


def _default_outputs(nodes: Nodes) -> list[str]:
    return [
        f"{node.name}:{port}"
        for node in graphdef.loose_ends(nodes)
        if node.op not in (*wiring.PLACEHOLDERS, "TensorArrayV3")
        for port in range(1 if node.op == "Merge" else wiring.output_count(node))
    ]


def _find(name: str, nodes: Nodes, file: str) -> TensorName:
    tensor = TensorName.named(str(name))
    if tensor.node not in nodes:
        close = difflib.get_close_matches(tensor.node, list(nodes)[-2000:])
        hint = f"Did you mean {' or '.join(close)}? " if close else ""
        ends = ", ".join(_default_outputs(nodes)[:10]) or "none"
        raise FormatError(f"{file} has no tensor {name}. {hint}Its final tensors are: {ends}.")
    node = nodes[tensor.node]
    if node.op in wiring.SUPPORTED and tensor.port >= (count := wiring.output_count(node)):
        raise FormatError(f"{file} has no tensor {name}: that {node.op} has {count} outputs.")
    return tensor


def _check_ops(needed: list[NodeDef], file: str) -> None:
    missing = {node.op: node.name for node in reversed(needed) if node.op not in wiring.SUPPORTED}
    if missing:
        listing = ", ".join(f"{op:.80} (at {missing[op]:.80})" for op in sorted(missing))
        advice = "".join(f" {text}" for text, ops in _ADVICE.items() if not ops.isdisjoint(missing))
        raise FormatError(f"{file} needs ops that are not supported: {listing}.{advice}")


def _check_attributes(needed: list[NodeDef], file: str) -> None:
    refused = {
        f"{text} of {node.op}": node.name
        for node in reversed(needed)
        for text in unhonoured_attributes(node)
    }
    if refused:
        listing = ", ".join(f"{text} (at {refused[text]:.80})" for text in sorted(refused)[:20])
        raise FormatError(
            f"{file} needs attributes that are not supported: {listing}. Export the graph without "
            "them, or name outputs that do not need those nodes."
        )
    if printer := next((node.name for node in needed if node.op == "Print"), None):
        logger.warning("%s has Print nodes, such as %.80r. They print nothing here.", file, printer)


def _check_nesting(needed: list[NodeDef], file: str) -> None:
    depths: dict[str, int] = {}
    for node in needed:
        around = max((depths.get(name, 0) for name in node.producers), default=0)
        depths[node.name] = around + (node.op == "Enter") - (node.op == "Exit")
        if depths[node.name] > MAX_NESTING:
            raise FormatError(
                f"{file} is too deeply nested: {node.name} is inside over {MAX_NESTING} loops."
            )


def _check_flows(nodes: Nodes, needed: list[NodeDef], outputs: list[TensorName]) -> None:
    """A read sees only the writes that its flow comes from, so none may be waited for otherwise."""
    readers = [node.name for node in needed if node.op in tensor_arrays.READERS]
    roots = readers + [tensor.node for tensor in outputs]
    seen = graphdef.ancestors(nodes, roots, lambda node: (x.node for x in node.inputs))
    for node in needed if readers else ():
        if node.op in tensor_arrays.WRITERS and node.name not in seen:
            raise UnsupportedFeature(f"a TensorArray write whose flow is dropped ({node.name})")


def _build(
    nodes: Nodes, needed: list[NodeDef], outputs: dict[str, TensorName], path: Path
) -> Graph:
    wires = wiring.Wiring(nodes, path.name)
    for node in needed:
        wires.add(node)
    wires.close_loops()
    results = [wires.fetch(tensor) for tensor in outputs.values()]

    placeholders = [node for node in nodes.values() if node.op in wiring.PLACEHOLDERS]
    inputs = tuple(_port(node, is_needed=node.name in wires.parameters) for node in placeholders)
    signature = ports.named_signature(
        ports.NamedInputs(path.stem, inputs, ":0"), Source(f"<{path.name}>", 0), list(outputs)
    )
    parameters = [wires.parameter(node).node for node in placeholders]
    graph = Graph(parameters, wires.body, results, signature)
    structure = Structure(graph)
    structure.check()
    endings.mark_deciders(structure, wires.fallible)
    return graph


def _port(node: NodeDef, *, is_needed: bool) -> ports.Port:
    """As in TensorFlow, an input that the outputs do not need may be given all the same."""
    if not is_needed:
        return ports.Port(node.name, is_optional=True)
    dtype, shape = attribute(node, "dtype"), attribute(node, "shape")
    if "dtype" not in node.attr or not node.attr["dtype"].type:
        raise ValueError(f"the input {node.name} has no dtype")
    lengths = None if shape is None else tuple(None if n < 0 else n for n in shape)
    return ports.Port(node.name, dtype, lengths, is_optional=node.op == "PlaceholderWithDefault")
