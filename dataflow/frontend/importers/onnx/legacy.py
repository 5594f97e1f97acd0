"""Nodes that `onnx.reference` lacks or misreads, mostly old ones, in terms that it reads right."""

from typing import Any

import numpy as np
from onnx import NodeProto, helper

from dataflow.frontend.importers.onnx.protos import Refusal, plain_value

OBSOLETE = {(name, 1) for name in ("Cast", "LabelEncoder", "Pad", "Reshape", "Tile", "Upsample")}
"""These took other arguments than any later version, and no kernel runs them."""

_MAX_FEATURES = 1 << 24
# The later opset only added to what the op can do.
_SUBSUMED_BY = {"DequantizeLinear": 19, "Dropout": 7}


def modernized(node: NodeProto, opset: int) -> tuple[NodeProto, int]:
    """A node that `onnx.reference` runs as this one is meant, and its opset."""
    given = {attribute.name: plain_value(attribute) for attribute in node.attribute}
    changes: dict[str, Any] = {}
    if node.op_type == "Dropout" and opset < 7:
        changes = dict.fromkeys(given)
    elif node.op_type == "RoiAlign" and opset < 16:
        changes = {"coordinate_transformation_mode": "output_half_pixel"}
    elif node.op_type == "Selu" and opset < 6:
        changes = {"alpha": 1.6732, "gamma": 1.0507} | given
    elif node.op_type == "TfIdfVectorizer":
        # The weights are in the pool's order. The reference wants the output's, and has no default.
        places = given["ngram_indexes"]
        if max(places) >= _MAX_FEATURES:
            raise Refusal(f"is too large: a TfIdfVectorizer may have {_MAX_FEATURES:,} features.")
        weights = np.ones(max(places) + 1, np.float32)
        weights[list(places)] = given.get("weights", 1)
        changes = {"weights": weights.tolist()}
    if changes:
        kept = [attribute for attribute in node.attribute if attribute.name not in changes]
        ports = node.input, node.output
        node = helper.make_node(node.op_type, *ports, node.name, domain=node.domain, **changes)
        node.attribute.extend(kept)
    return node, max(opset, _SUBSUMED_BY.get(node.op_type, 0))
