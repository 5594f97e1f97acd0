"""From an `.onnx` file to a graph that takes a dict of inputs and gives a dict of outputs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from dataflow.errors import FormatError, TooNewError, reading_file
from dataflow.frontend.importers.onnx import plumbing, reference
from dataflow.frontend.importers.onnx.builder import ModelBuilder
from dataflow.frontend.importers.onnx.importer import Importer, NameScope
from dataflow.frontend.importers.onnx.inference import shape_of
from dataflow.frontend.importers.onnx.protos import Refusal
from dataflow.frontend.importers.onnx.registry import KERNELS
from dataflow.frontend.importers.onnx.tensors import Tensors
from dataflow.frontend.importers.ports import NamedInputs, Port, named_signature
from dataflow.graph.nodes import Graph
from dataflow.ops.base import Kernel
from dataflow.ops.source import Source

MAX_FILE_BYTES = (1 << 31) - 1
"""The most that protobuf can parse."""


def read(path: Path, outputs: Sequence[str] | None) -> Graph:
    """`outputs` may name any values of the main graph. By default they are its outputs."""
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise FormatError(
            f"{path.name} is too large: it has {size:,} bytes, and an ONNX file may have "
            f"{MAX_FILE_BYTES:,}. Save the model with external data."
        )
    data = path.read_bytes()
    with reading_file(path.name, "ONNX model"):
        try:
            model = _parse(data, path.name)
            del data
            return _convert(model, path, None if outputs is None else [*dict.fromkeys(outputs)])
        except Refusal as refusal:
            raise FormatError(f"{path.name} {refusal}") from None


def kernel_named(name: str) -> Kernel | None:
    """One of the kernels that only imported models use. None touches a file or a process."""
    if name.startswith(reference.PREFIX):
        return reference.kernels().get(name.removeprefix(reference.PREFIX))
    return KERNELS.get(name)


def _parse(data: bytes, name: str) -> onnx.ModelProto:
    try:
        model: onnx.ModelProto = onnx.ModelProto.FromString(data)
    except DecodeError as error:
        if any(word in str(error).lower() for word in ("depth", "nesting")):
            raise Refusal(
                "is too deeply nested: protobuf reads about 30 levels of bodies."
            ) from None
        raise
    if model.ir_version > onnx.IR_VERSION:
        raise TooNewError(
            f"{name} is too new: it has IR version {model.ir_version}, and onnx "
            f"{onnx.__version__} reads up to {onnx.IR_VERSION}. Upgrade onnx."
        )
    if model.ir_version < 1 or not model.graph.output:
        raise Refusal("is damaged, cut short, or no ONNX model: it has no graph with outputs.")
    if model.ir_version < 3 and not model.opset_import:
        model.opset_import.add(version=1)
    if not model.opset_import:
        raise Refusal("is damaged or cut short: it names no opset.")
    return model


def _convert(model: onnx.ModelProto, path: Path, wanted: list[str] | None) -> Graph:
    # The brackets keep `linecache` from showing a line of the file. Lines count the nodes.
    source, graph = Source(f"<{path.name}>", 0), model.graph
    builder, tensors = ModelBuilder(source), Tensors(path.parent)
    importer = Importer(model, builder, tensors)
    place = NameScope(importer.opsets(model.opset_import))
    names = [value.name for value in graph.output] if wanted is None else wanted
    _check_outputs(graph, wanted or ())

    # From IR version 4 on, an initializer that is listed as an input is its default.
    stored = {tensor.name: tensor for tensor in graph.initializer}
    ports = [
        _port(value, tensors.array(stored[value.name]) if value.name in stored else None)
        for value in graph.input
        if model.ir_version >= 4 or value.name not in stored
    ]
    inputs = {port.name: builder.parameter(port.name) for port in ports}
    if len(inputs) < len(ports) or not all(type(name) is str for name in (*inputs, *names)):
        raise Refusal("is damaged: its inputs and outputs lack names of their own.")
    values = importer.graph(graph, place, inputs, wanted)
    if importer.missing:
        listing = ", ".join(sorted(importer.missing))
        raise Refusal(f"uses ops that are not supported: {listing:.2000}.")

    results = [builder.call(plumbing.OUTPUT, value) for value in values]
    imported = builder.scope.graph(results)
    if wanted is not None:
        used = {value for node in imported.body for value in node.inputs}
        ports = [p if inputs[p.name] in used else p._replace(is_optional=True) for p in ports]
    imported.signature = named_signature(NamedInputs(path.stem, tuple(ports)), source, names)
    return imported


def _check_outputs(graph: onnx.GraphProto, wanted: Sequence[str]) -> None:
    known = {name for node in graph.node for name in node.output if name}
    known.update(value.name for values in (graph.input, graph.initializer) for value in values)
    if unknown := [str(name) for name in wanted if name not in known]:
        listing = ", ".join(value.name for value in graph.output)
        raise Refusal(f"has no value {', '.join(unknown)}. Its outputs are: {listing}.")


def _port(value: onnx.ValueInfoProto, default: Any) -> Port:
    kind = value.type
    if is_optional := kind.HasField("optional_type"):
        kind = kind.optional_type.elem_type
    if is_sequence := kind.HasField("sequence_type"):
        kind = kind.sequence_type.elem_type
    if (form := kind.WhichOneof("value")) not in (None, "tensor_type"):
        raise Refusal(f"has an input that is not supported: {value.name} has a {form}.")
    element, shape = kind.tensor_type.elem_type, shape_of(kind)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(element) if element else None
    lengths = None if shape is None else tuple(x if isinstance(x, int) else None for x in shape)
    return Port(value.name, dtype, lengths, is_sequence, is_optional, default)
