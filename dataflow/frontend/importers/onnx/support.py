"""Which versions of ops, attributes and values are honoured. Anything else is refused at load.

Up to the known opsets, a kernel honours each number that an op's schema has, unless it is limited
here. Text is honoured only if it is listed here.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

from onnx import AttributeProto, TensorProto
from onnx.defs import OpSchema

from dataflow.frontend.importers.onnx import classifiers, recurrent, resampling, trees
from dataflow.frontend.importers.onnx.protos import plain_value
from dataflow.frontend.importers.onnx.registry import Attributes

KNOWN_OPSETS = {"": 29, "ai.onnx.ml": 5, "ai.onnx.preview": 1, "ai.onnx.preview.training": 1}
"""A later version of an op may mean something else."""

ValueTest = Callable[[Any, OpSchema, Attributes], bool]

_TEXTS = (AttributeProto.STRING, AttributeProto.STRINGS)
_DATA = re.compile(r"(cats|classlabels|keys|pool|value|values)_strings?|\w+_vocabulary")
_FREE_TEXT = {"default_string", "delimiter", "equation", "stopwords"}
"""With `_DATA`, the attributes whose text is an operand, and chooses no behaviour."""


def _one_of(*choices: Any) -> ValueTest:
    return lambda value, *_: set(value if type(value) is tuple else [value]) <= set(choices)


def _is_python_pattern(pattern: str, *_: Any) -> bool:
    """ONNX has RE2's syntax. Python reads a POSIX class or `{,n}` differently, and lacks more."""
    try:
        return not re.search(r"\[:\^?[a-z]+:]|\{,", pattern) and bool(re.compile(pattern, re.ASCII))
    except re.error:
        return False


_REDUCTIONS = _one_of("none", "add", "mul", "max", "min", "mean")
_HONOURED: dict[str, ValueTest] = {
    # Of whichever op has the attribute.
    "activations": lambda names, *_: {x.lower() for x in names} <= recurrent.ACTIVATIONS.keys(),
    "aggregate_function": _one_of(*trees.AGGREGATES, *range(len(trees.AGGREGATES))),
    "approximate": _one_of("none", "tanh"),
    "auto_pad": _one_of("NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"),
    "direction": _one_of("forward", "reverse", "bidirectional", "foward"),  # So in GRU 1.
    "kernel_type": _one_of("LINEAR", "POLY", "RBF", "SIGMOID"),
    "nodes_modes": _one_of("LEAF", *trees.COMPARISONS, *range(len(trees.COMPARISONS) + 1)),
    "post_transform": classifiers.is_transform_defined,
    "round_mode": _one_of("up", "down", "nearest"),
    # Of one op.
    "BitShift.direction": _one_of("LEFT", "RIGHT"),
    "CausalConvWithState.activation": _one_of("none", "silu", "swish"),
    "DepthToSpace.mode": _one_of("DCR", "CRD"),
    "DequantizePacked.format": lambda name, schema, _: f"| {name} |" in str(schema.doc),
    "GridSample.mode": _one_of("nearest", "linear", "bilinear", "cubic", "bicubic"),
    "GridSample.padding_mode": _one_of("zeros", "border", "reflection"),
    "ImageDecoder.pixel_format": _one_of("RGB", "BGR", "Grayscale"),
    "LayerNormalization.stash_type": _one_of(TensorProto.FLOAT),
    "LinearAttention.update_rule": _one_of("linear", "gated", "delta", "gated_delta"),
    "LpNormalization.p": _one_of(1, 2),
    "Momentum.mode": _one_of("nesterov", "standard"),
    "NegativeLogLikelihoodLoss.reduction": _one_of("none", "sum", "mean"),
    "Normalizer.norm": _one_of("MAX", "L1", "L2"),
    "Pad.mode": _one_of("constant", "reflect", "edge", "wrap"),
    "RegexFullMatch.pattern": _is_python_pattern,
    "Resize.antialias": lambda is_on, _, given: (
        not is_on or given.get("mode") in ("linear", "cubic")
    ),
    "Resize.coordinate_transformation_mode": _one_of(*resampling.COORDINATE_MODES),
    "Resize.keep_aspect_ratio_policy": _one_of("stretch", "not_larger", "not_smaller"),
    "Resize.mode": _one_of("nearest", "linear", "cubic"),
    "Resize.nearest_mode": _one_of(*resampling.ROUNDINGS),
    "RMSNormalization.stash_type": _one_of(TensorProto.FLOAT),
    "RoiAlign.coordinate_transformation_mode": _one_of("half_pixel", "output_half_pixel"),
    "RoiAlign.mode": _one_of("avg", "max"),
    "ScatterElements.reduction": _REDUCTIONS,
    "ScatterND.reduction": _REDUCTIONS,
    "SoftmaxCrossEntropyLoss.reduction": _one_of("none", "sum", "mean"),
    "SpaceToDepth.mode": _one_of("DCR", "CRD"),
    "StringNormalizer.case_change_action": _one_of("NONE", "LOWER", "UPPER"),
    "StringNormalizer.locale": lambda name, *_: bool(
        re.fullmatch(r"(C|POSIX|en\b.*|en_.*|C\..*)?", name)
    ),
    "TensorScatter.mode": _one_of("linear", "circular"),
    "TfIdfVectorizer.mode": _one_of("TF", "IDF", "TFIDF"),
    "TreeEnsembleClassifier.base_values": trees.are_base_values_defined,
    "TreeEnsembleClassifier.base_values_as_tensor": trees.are_base_values_defined,
    "Upsample.mode": _one_of("nearest", "linear"),
}


def unhonoured(schema: OpSchema, attributes: dict[str, AttributeProto]) -> Iterator[str]:
    """What a node asks for in vain, each as an item for a list."""
    op, version = schema.name, schema.since_version
    if version > KNOWN_OPSETS.get(schema.domain, 0):
        yield f"version {version} of {op}"
        return
    known = schema.attributes
    is_constant = op == "Constant"  # Its tensor may be huge, and no test reads it.
    given = {k: plain_value(x) for k, x in attributes.items() if k in known and not is_constant}
    for name, attribute in attributes.items():
        # Two underscores mark a tool's note to itself, as in ONNX's own checker.
        if name not in known:
            if not name.startswith("__"):
                yield f"the attribute {name:.40} of {op} (version {version})"
            continue
        if test := _HONOURED.get(f"{op}.{name}", _HONOURED.get(name)):
            is_honoured = test(given[name], schema, given)
        else:
            is_operand = name in _FREE_TEXT or _DATA.fullmatch(name) is not None
            is_honoured = attribute.type not in _TEXTS or is_operand
        if not is_honoured:
            yield f"{name}={given[name]!r:.60} of {op}"
