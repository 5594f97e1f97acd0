"""Which attributes a node may have, and with which values. Any other is refused at load.

An attribute is honoured if its op's kernel takes it, or else must be listed here.
"""

from collections.abc import Callable, Iterator
from typing import Any

from dataflow.frontend.importers.tensorflow.attributes import attribute
from dataflow.frontend.importers.tensorflow.graphdef import NodeDef
from dataflow.frontend.importers.tensorflow.kernels import DEFINITIONS

_OF_THE_INPUTS = {
    *("N", "T", "U", "Index", "SrcT", "TI", "Taxis", "Tdim", "Tidx", "Tindex", "Tindices", "Tk"),
    *("Tlabels", "Tlen", "Tmultiples", "Tnumsegments", "Tpaddings", "Tparams", "Tperm", "Tshape"),
    "Tshift",
}
"""They repeat the number and the dtypes of a node's inputs, which a kernel sees for itself."""

_ANY_VALUE = {
    # The importer reads these itself.
    "Const": "dtype value",
    "Enter": "frame_name is_constant parallel_iterations",
    "Equal NotEqual": "incompatible_shape_error",
    "Placeholder PlaceholderV2 PlaceholderWithDefault": "dtype shape",
    "SplitV": "num_split",
    # These follow from the inputs.
    "AccumulateNV2": "shape",
    "Complex ComplexAbs Imag Real": "Tout",
    "Fill": "index_type",
    "TensorArrayConcatV3 TensorArrayGatherV3 TensorArrayReadV3": "dtype",
    # These change no value: they serve gradients, devices, memory and logs.
    "BatchMatMul BatchMatMulV2": "grad_x grad_y",
    "Conv2D": "use_cudnn_on_gpu",
    "Gather": "validate_indices",
    "MatMul": "grad_a grad_b",
    "PreventGradient": "message",
    "Print": "first_n message summarize",
    "TensorArrayV3": "clear_after_read tensor_array_name",
    "TopKV2": "sorted",  # Without it, any order is right.
}
_ONLY_VALUES: dict[str, dict[str, list[Any]]] = {
    "Cast": {"Truncate": [False]},
    "GatherNd ScatterNd TensorScatterAdd TensorScatterSub TensorScatterUpdate": {
        "bad_indices_policy": ["", "DEFAULT", "ERROR"]
    },
}
_TAKES_ANY = {(op, x) for ops, xs in _ANY_VALUE.items() for op in ops.split() for x in xs.split()}
_TAKES_ONLY = {op: values for ops, values in _ONLY_VALUES.items() for op in ops.split()}


def _one_of(*choices: str) -> Callable[[Any, NodeDef], bool]:
    return lambda value, _: value in choices


def _is_spatial(sizes: Any, node: NodeDef) -> bool:
    """A window does not move across the batch or the channels."""
    channels = 1 if attribute(node, "data_format", "NHWC").startswith("NC") else -1
    return not sizes or sizes[0] == sizes[channels] == 1


def _pads_are_spatial(pads: Any, node: NodeDef) -> bool:
    if attribute(node, "padding") != "EXPLICIT":
        return not pads
    return all(_is_spatial([width + 1 for width in pads[side::2]], node) for side in (0, 1))


_KERNELS_HONOUR: dict[str, Callable[[Any, NodeDef], bool]] = {
    "align": _one_of("LEFT_LEFT", "LEFT_RIGHT", "RIGHT_LEFT", "RIGHT_RIGHT"),
    "data_format": _one_of("NHWC", "NCHW", "NDHWC", "NCDHW"),
    "equation": lambda *_: True,
    "explicit_paddings": _pads_are_spatial,
    "message": lambda *_: True,
    "mode": _one_of("REFLECT", "SYMMETRIC"),
    "padding": _one_of("SAME", "VALID", "EXPLICIT"),
    **dict.fromkeys(("dilations", "ksize", "strides"), _is_spatial),
}
"""Of the attributes that kernels take, every text is here, and the numbers that have limits."""


def unhonoured_attributes(node: NodeDef) -> Iterator[str]:
    """Each as `name=value`, or by its name if it is unknown."""
    definition = DEFINITIONS.get(node.op)
    parameters = definition.signature.parameters.values() if definition else ()
    taken = {x.name: x.annotation for x in parameters if x.kind is x.KEYWORD_ONLY}
    for name in sorted(node.attr):
        # An underscore marks a hint for TensorFlow's own passes, which is no part of the op.
        if name.startswith("_") or name in _OF_THE_INPUTS or (node.op, name) in _TAKES_ANY:
            continue
        if name in taken:
            if name in _KERNELS_HONOUR:
                is_honoured = _KERNELS_HONOUR[name](attribute(node, name), node)
            else:
                is_honoured = not node.attr[name].HasField("s") or taken[name] is not str
        elif name in _TAKES_ONLY.get(node.op, ()):
            is_honoured = attribute(node, name) in _TAKES_ONLY[node.op][name]
        else:
            yield f"{name:.80}"
            continue
        if not is_honoured:
            yield f"{name}={attribute(node, name)!r:.80}"
