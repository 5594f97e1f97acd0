"""From one ordinary node to a call of a kernel: ours if it fits, or else `onnx.reference`'s."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, numpy_helper
from onnx.defs import OpSchema

# Importing these fills the table.
from dataflow.frontend.importers.onnx import (
    containers,  # noqa: F401
    conversions,  # noqa: F401
    features,  # noqa: F401
    layers,  # noqa: F401
    layout,  # noqa: F401
    recurrent,  # noqa: F401
    reference,
    resampling,  # noqa: F401
    trees,  # noqa: F401
)
from dataflow.frontend.importers.onnx.arithmetic import ALIGN
from dataflow.frontend.importers.onnx.builder import ModelBuilder, constant_of
from dataflow.frontend.importers.onnx.legacy import modernized
from dataflow.frontend.importers.onnx.protos import plain_value
from dataflow.frontend.importers.onnx.registry import NATIVE, Attributes
from dataflow.graph.nodes import Value

_MAX_FOLDED_ELEMENTS = 64
# Exporters compute shapes and pads with these. None gives much more than it takes.
_FOLDED = {"Cast", "Concat", "Reshape", "Shape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}


def native_call(
    builder: ModelBuilder, schema: OpSchema, node: NodeProto, inputs: list[Any]
) -> list[Value] | None:
    """The node's outputs, or `None` if it asks for something that no kernel of ours does."""
    if node.op_type == "Identity" or _is_idle_dropout(node, inputs):
        return inputs[:1]
    if (
        node.op_type == "ConstantOfShape"
        and (filled := _small_filling(node, inputs[0])) is not None
    ):
        return [builder.constant(filled, node.name)]
    native = NATIVE.get(node.op_type)
    if native is None:
        return None
    defaults = {name: plain_value(a.default_value) for name, a in schema.attributes.items()}
    given = {attribute.name: plain_value(attribute) for attribute in node.attribute}
    if given.pop("broadcast", 0) and "axis" in given:
        inputs = [inputs[0], builder.call(ALIGN, *inputs, given.pop("axis"))]
    is_tuple = "outputs" in native.parameters
    if native.tables:
        inputs = [*inputs, *map(builder.constant, native.tables(given))]
        given = {name: value for name, value in given.items() if name in native.parameters}
    if (
        any(given[name] != defaults[name] for name in given.keys() - native.parameters)
        or (len(node.output) > 1 and not is_tuple)
        or not native.accepts(given)
    ):
        return None
    offered = defaults | given | {"outputs": len(node.output), "version": schema.since_version}
    options = {k: x for k, x in offered.items() if k in native.parameters and x is not None}
    # A checkpoint knows its model by its calls, and stored ones have casts without these defaults.
    if node.op_type == "Cast":
        options = {k: x for k, x in options.items() if x != defaults.get(k)}
    if node.op_type in _FOLDED and (folded := _fold(node, inputs, options)) is not None:
        return [builder.constant(folded, node.name)]
    result = builder.call(native.kernel, *inputs, name=node.name, **options)
    return _unpack(builder, result, node) if is_tuple else [result]


def reference_call(
    builder: ModelBuilder, node: NodeProto, inputs: list[Any], opset: int
) -> list[Value] | None:
    node, opset = modernized(node, opset)
    kernel = reference.kernels().get(node.op_type)
    if kernel is None or reference.implementation(node.domain, node.op_type, opset) is None:
        return None
    # Without its names, so that the optimizer sees when two nodes do the same.
    bare = NodeProto(
        op_type=node.op_type,
        domain=node.domain,
        attribute=node.attribute,
        input=[name and f"x{i}" for i, name in enumerate(node.input)],
        output=[name and f"y{i}" for i, name in enumerate(node.output)],
    ).SerializeToString()
    reference.prototype(node.op_type, bare, opset)  # Bad attributes are refused at load.
    result = builder.call(kernel, bare, opset, *inputs, name=node.name)
    return _unpack(builder, result, node) if len(node.output) > 1 else [result]


def _unpack(builder: ModelBuilder, result: Value, node: NodeProto) -> list[Value]:
    return [builder.operator("getitem", result, index) for index in range(len(node.output))]


def _is_idle_dropout(node: NodeProto, inputs: Sequence[Any]) -> bool:
    if node.op_type != "Dropout" or len(node.output) > 1:
        return False
    return len(inputs) < 3 or ((training := constant_of(inputs[2])) is not None and not training)


def _small_filling(node: NodeProto, shape: Value) -> Any:
    lengths = constant_of(shape)
    if np.shape(lengths) != (1,) or not 0 <= lengths[0] <= _MAX_FOLDED_ELEMENTS:
        return None
    value = numpy_helper.to_array(node.attribute[0].t) if node.attribute else np.float32(0)
    return np.full(lengths, value.reshape(()))


def _fold(node: NodeProto, inputs: Sequence[Any], options: Attributes) -> Any:
    constants = list(map(constant_of, inputs))
    if (
        all(x is not None for x in constants)
        and sum(map(np.size, constants)) <= _MAX_FOLDED_ELEMENTS
    ):
        # An error is for the run to raise, if it gets that far.
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            return NATIVE[node.op_type].kernel.function(*constants, **options)
    return None
