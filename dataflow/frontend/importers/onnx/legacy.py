"""Old versions of ops that `onnx.reference` lacks or misreads, in terms of later ones."""

from typing import Any

import numpy as np
from onnx import NodeProto, helper

from dataflow.frontend.importers.onnx.builder import ModelBuilder, constant_of
from dataflow.frontend.importers.onnx.protos import plain_value

OBSOLETE = {(name, 1) for name in ("Cast", "LabelEncoder", "Pad", "Reshape", "Tile", "Upsample")}
"""These took other arguments than any later version, and no kernel runs them."""

# The later opset only added to what the op can do.
_SUBSUMED_BY = {"Clip": 6, "DequantizeLinear": 19, "Dropout": 7, "QuantizeLinear": 19}


def modernized(
    builder: ModelBuilder, node: NodeProto, inputs: list[Any], opset: int
) -> tuple[NodeProto, list[Any], int]:
    """A node that does the same, with its inputs and its opset."""
    if node.op_type == "Upsample" or (node.op_type == "Resize" and opset < 11):
        given = {attribute.name: plain_value(attribute) for attribute in node.attribute}
        scales = builder.constant(np.float32(given["scales"])) if "scales" in given else inputs[1]
        factors = constant_of(scales)
        shrinks = factors is not None and factors.max() <= 1
        resize = helper.make_node(
            "Resize",
            ["x", "", "scales"],
            node.output,
            node.name,
            mode=given.get("mode", "nearest"),
            coordinate_transformation_mode="asymmetric",
            nearest_mode="ceil" if shrinks else "floor",
        )
        return resize, [inputs[0], None, scales], 13
    if node.op_type == "Dropout" and opset < 7:
        node = helper.make_node("Dropout", node.input, node.output, node.name)
    return node, inputs, max(opset, _SUBSUMED_BY.get(node.op_type, 0))
