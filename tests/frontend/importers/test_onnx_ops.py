"""Single ops: against onnxruntime, against values worked out from the standard, and refused."""

import os
import random
from collections import defaultdict

import numpy as np
import onnx
import pytest
from frontend.importers import onnx_cases
from frontend.importers.onnx_cases import CASES, floats, longs, texts
from onnx import helper, numpy_helper

import dataflow as df
from dataflow.frontend.importers.onnx import support

SAMPLE = int(os.environ.get("ONNX_CASES", 8))
"""So many cases are drawn for each op. `ONNX_CASES=9999` runs them all."""
SCHEMAS = defaultdict(list)
for _schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda x: x.since_version):
    SCHEMAS[_schema.name].append(_schema)


def model_of(op, opset, inputs, outputs, attributes):
    """A model of one node, and its inputs by name."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    feeds = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    results, domain = [f"y{i}" for i in range(outputs)], SCHEMAS[op][0].domain
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    node = helper.make_node(op, names, results, domain=domain, **attributes)
    graph = helper.make_graph([node], op, ports, map(helper.make_empty_tensor_value_info, results))
    opsets = [helper.make_opsetid(*pair) for pair in ({"": 15} | {domain: opset}).items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


@pytest.fixture
def load(tmp_path):
    def load(model):
        onnx.save(model, tmp_path / "model.onnx")
        return df.load(tmp_path / "model.onnx")

    return load


@pytest.fixture(scope="module")
def onnxruntime():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    runtime = pytest.importorskip("onnxruntime")
    runtime.set_default_logger_severity(4)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL

    def run(model, feeds):
        try:
            return runtime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
        except Exception:  # Many cases are invalid for some versions or dtypes.
            return None

    return run


def is_disputed(op, opset, x, attributes):
    """Where onnxruntime departs from the standard. The manual lists these."""
    if op.endswith("Pool"):
        return "dilations" in attributes and "SAME" in attributes.get("auto_pad", "")
    if op == "TreeEnsembleClassifier" and max(attributes["class_ids"]) < 2:
        is_logistic = attributes.get("post_transform") == "LOGISTIC"
        return any(attributes["class_ids"]) or (
            is_logistic and min(attributes["class_weights"]) > 0
        )
    return {
        "Clip": x.dtype == np.float16 and opset == 11,
        "LabelEncoder": "keys_floats" in attributes and opset == 2,
        "ReduceMean": not x.size,
        "Sign": x.dtype == np.float16,
    }.get(op, False)


def versions_for(op, inputs, attributes):
    for schema in SCHEMAS[op]:
        fits = schema.min_input <= len(inputs) <= schema.max_input and not schema.deprecated
        if fits and attributes.keys() <= schema.attributes.keys():
            opset = schema.since_version if schema.domain else max(schema.since_version, 7)
            if not is_disputed(op, opset, inputs[0], attributes):
                yield opset


def assert_close(actual, expected, case=None):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), case
    if expected.dtype.kind != "f":
        assert actual.tolist() == expected.tolist(), case
    else:
        tolerance = 1e-2 if expected.dtype == np.float16 else 1e-3
        np.testing.assert_allclose(actual, expected, tolerance, tolerance / 5, err_msg=str(case))


@pytest.mark.parametrize("op", sorted(CASES))
def test_an_op_agrees_with_onnxruntime(op, onnxruntime, load):
    cases = [(v, *case) for case in CASES[op] for v in versions_for(op, case[0], case[2])]
    random.Random(op).shuffle(cases)
    compared = 0
    for case in cases:
        model, feeds = model_of(op, *case)
        if (expected := onnxruntime(model, feeds)) is None:
            continue
        try:
            graph = load(model)
        except df.FormatError as refusal:
            assert "post_transform=" in str(refusal) or "base_values=" in str(refusal), case
            continue
        for pair in zip(df.run(graph, feeds).values(), expected, strict=True):
            assert_close(*pair, case)
        if (compared := compared + 1) == SAMPLE:
            break
    assert compared


def tensor(values):
    return numpy_helper.from_array(values)


ROW, f32 = floats([[[0, 1, 2, 3, 4]]]), np.float32
ONE_TREE = {
    "n_targets": 2,
    "tree_roots": [0],
    "nodes_featureids": [0],
    "leaf_targetids": [0, 1],
    "nodes_truenodeids": [0],
    "nodes_falsenodeids": [1],
    "nodes_splits": tensor(floats(0)),
    "nodes_trueleafs": [1],
    "nodes_falseleafs": [1],
    "nodes_modes": tensor(np.uint8([6])),
    "membership_values": tensor(floats(3, 5, np.nan)),
    "leaf_weights": tensor(floats(1, 1)),
}
WORKED_OUT = [
    ("Cast", 13, [texts("0", "0.0", "2")], {"to": 9}, np.array([False, False, True])),
    ("Cast", 13, [floats(100, -np.inf)], {"to": 8}, texts("100", "-INF")),
    ("Normalizer", 1, [longs(1, -5, 2)], {"norm": "MAX"}, floats(0.5, -2.5, 1)),
    ("Scaler", 1, [longs([1, 2])], {"offset": [0.5], "scale": [0.5]}, floats([0.25, 0.75])),
    ("QuantizeLinear", 13, [floats(1e10, -np.inf), f32(1), np.int8(0)], {}, np.int8([127, -128])),
    ("ReduceSumSquare", 18, [np.int32([1, 2, 4])], {}, np.int32([21])),
    ("Resize", 10, [ROW, floats(1, 1, 1, 0.6)], {}, floats([[[0, 2, 4]]])),
    (
        *("Resize", 11, [ROW[..., :2], floats(), floats(1, 1, 1, 2)]),
        *({"coordinate_transformation_mode": "tf_half_pixel_for_nn"}, floats([[[0, 1, 1, 1]]])),
    ),
    ("RoiAlign", 10, [ROW, floats([1, 0, 3, 0]), longs(0)], {}, floats([[[2]]])),
    (
        *(
            "MaxPool",
            12,
            [ROW],
            {"kernel_shape": [1, 2], "dilations": [1, 2], "auto_pad": "SAME_UPPER"},
        ),
        floats([[[1, 2, 3, 4, 3]]]),
    ),
    ("TreeEnsemble", 5, [floats([5], [4])], ONE_TREE, floats([1, 0], [0, 1])),
    ("TreeEnsemble", 5, [floats([5])], ONE_TREE | {"post_transform": 2}, floats([0.73106, 0.5])),
]


@pytest.mark.parametrize(("op", "opset", "inputs", "attributes", "expected"), WORKED_OUT)
def test_a_value_by_the_standard(load, tmp_path, op, opset, inputs, attributes, expected):
    model, feeds = model_of(op, opset, inputs, 1, attributes)
    df.save(load(model), tmp_path / "saved.dfg")
    for graph in (load(model), df.load(tmp_path / "saved.dfg")):
        assert_close(df.run(graph, feeds)["y0"], expected)


def test_two_classes_with_a_score_each_go_by_the_higher(load):
    attributes = {name: values[0] for name, values in onnx_cases.CLASSES.items()}
    attributes |= {"class_ids": [0, 1, 1, 0], "classlabels_int64s": [7, 9]}
    model, feeds = model_of("TreeEnsembleClassifier", 3, [floats([0, 1], [1, 1])], 2, attributes)
    labels, scores = df.run(load(model), feeds).values()
    assert labels.tolist() == [7, 9]
    assert_close(scores, floats([0.45, 0], [0.35, 0.4]))


def test_a_tree_that_leads_in_a_circle_is_an_error(load):
    model, feeds = model_of(
        "TreeEnsemble", 5, [floats([5])], 1, ONE_TREE | {"nodes_trueleafs": [0]}
    )
    with pytest.raises(ValueError, match="circle"):
        df.run(load(model), feeds)


@pytest.mark.parametrize(
    ("op", "opset", "inputs", "attributes", "named"),
    [
        ("Relu", 14, 1, {"alpha": 0.1}, "the attribute alpha of Relu"),
        ("ReduceSum", 13, 1, {"axes": [0]}, r"axes of ReduceSum \(version 13\)"),
        ("AveragePool", 7, 1, {"kernel_shape": [1], "ceil_mode": 1}, "ceil_mode of AveragePool"),
        ("Conv", 11, 2, {"auto_pad": "SAME"}, "auto_pad='SAME' of Conv"),
        ("Pad", 18, 2, {"mode": "symmetric"}, "mode='symmetric' of Pad"),
        ("Resize", 18, 3, {"antialias": 1}, "antialias=1 of Resize"),
        ("Gelu", 20, 1, {"approximate": "sigmoid"}, "approximate='sigmoid' of Gelu"),
        ("GRU", 14, 3, {"activations": ["Sigmoid", "Gelu"]}, "activations=.* of GRU"),
        ("LSTM", 14, 3, {"direction": "both"}, "direction='both' of LSTM"),
        ("LayerNormalization", 17, 2, {"stash_type": 11}, "stash_type=11"),
        ("StringNormalizer", 10, 1, {"locale": "tr_TR"}, "locale='tr_TR'"),
        ("RegexFullMatch", 20, 1, {"pattern": "[[:alpha:]]"}, "pattern="),
        ("RegexFullMatch", 20, 1, {"pattern": r"\pL"}, "pattern="),
        ("LinearRegressor", 1, 1, {"post_transform": "LOGISTIC"}, "post_transform='LOGISTIC'"),
    ],
)
def test_what_is_not_honoured_is_refused_at_load(load, op, opset, inputs, attributes, named):
    with pytest.raises(df.FormatError, match=f"not supported: .*{named}"):
        load(model_of(op, opset, [ROW] * inputs, 1, attributes)[0])


def test_a_later_version_of_an_op_is_refused(load, monkeypatch):
    monkeypatch.setitem(support.KNOWN_OPSETS, "", 13)
    assert load(model_of("Tanh", 14, [ROW], 1, {"__note": "a tool's"})[0])
    with pytest.raises(df.FormatError, match="version 14 of Relu"):
        load(model_of("Relu", 14, [ROW], 1, {})[0])


def test_a_default_that_is_spelled_out_is_honoured():
    refused = set()
    for schema in (schema for versions in SCHEMAS.values() for schema in versions):
        if schema.since_version <= support.KNOWN_OPSETS.get(schema.domain, 0):
            defaults = {name: x.default_value for name, x in schema.attributes.items()}
            if not list(support.unhonoured(schema, {k: x for k, x in defaults.items() if x.type})):
                continue
            refused.add(schema.name)
    assert refused <= {"CastMap"}  # No kernel runs it.
