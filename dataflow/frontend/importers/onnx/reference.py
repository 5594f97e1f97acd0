"""The long tail of ops, from `onnx.reference`, one node at a time.

A call's first argument is its node in serialized form, which is plain data. The node has no body,
so no control flow runs there.
"""

import copy
import functools
import importlib.util
from typing import Any

import numpy as np
import onnx
from onnx.reference import ops
from onnx.reference.op_run import OpRun
from onnx.reference.ops import aionnx_preview_training, aionnxml

from dataflow.errors import FormatError
from dataflow.frontend.importers.onnx.protos import BODY_KINDS, tensors_of
from dataflow.ops.base import Kernel
from dataflow.ops.definitions import ResultKind

PREFIX = "onnx.reference."

_LOADERS: dict[str, Any] = {
    "": ops.load_op,
    "ai.onnx.ml": aionnxml.load_op,
    "ai.onnx.preview.training": aionnx_preview_training.load_op,
}
_RANDOM = ("Bernoulli", "Dropout", "Multinomial", "Random")
_NEEDS = {"ImageDecoder": "PIL"}


@functools.lru_cache(maxsize=1024)
def implementation(domain: str, name: str, opset: int) -> type[OpRun] | None:
    if name in _NEEDS and importlib.util.find_spec(_NEEDS[name]) is None:
        return None
    try:
        found = _LOADERS[domain](domain, name, opset)
    except Exception:  # It has many ways to say no.
        return None
    # What is no class would evaluate a function body.
    return found if isinstance(found, type) and issubclass(found, OpRun) else None


@functools.cache
def kernels() -> dict[str, Kernel]:
    names = {
        schema.name
        for schema in onnx.defs.get_all_schemas_with_history()
        if not any(a.type == a.type.GRAPH for a in schema.attributes.values())
    }
    return {
        name: Kernel(
            PREFIX + name,
            functools.partial(_run, name),
            pure=not name.startswith(_RANDOM),
            result=ResultKind.VIEW_OF_ANY,
        )
        for name in names - {"StringNormalizer"}
    }


@functools.lru_cache(maxsize=1024)
def prototype(name: str, serialized: bytes, opset: int) -> OpRun:
    node = onnx.NodeProto.FromString(serialized)
    found = implementation(node.domain, name, opset)
    # A saved graph may hold any bytes here.
    if (
        found is None
        or node.op_type != name
        or any(attribute.type in BODY_KINDS for attribute in node.attribute)
        or any(tensor.data_location for a in node.attribute for tensor in tensors_of(a))
    ):
        raise FormatError(f"This is no node that onnx.reference can run as {name:.40}.")
    return found(node, {"opsets": {node.domain: opset}, "new_ops": None, "log": lambda *_: None})


def _run(name: str, serialized: bytes, opset: int, /, *inputs: Any) -> Any:
    shared: Any = prototype(name, serialized, opset)
    # Some ops keep working values on themselves, and threads may run one node at once.
    try:
        results = copy.copy(shared).run(*map(_read_only, inputs))
    except (TypeError, ValueError) as error:
        if "read-only" not in f"{error} {error.__cause__}":
            raise
        results = copy.copy(shared).run(*copy.deepcopy([*map(_read_only, inputs)]))
    return results if len(shared.output) > 1 else results[0]


def _read_only(value: Any) -> Any:
    if value is None or type(value) is list:
        return value and list(map(_read_only, value))
    view = np.asarray(value).view()
    view.flags.writeable = False
    return view
