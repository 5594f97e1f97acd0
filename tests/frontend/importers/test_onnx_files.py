import contextlib
import random

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import dataflow as df
from dataflow.errors import TooNewError
from dataflow.frontend.importers.onnx.reader import kernel_named

HEADER = '<ir_version: 10, opset_import: ["": 18, "local": 1]>'
FUNCTION = '<domain: "local", opset_import: ["": 18, "local": 1]>'
VARIED = f"""{HEADER}
varied (int64 n, float[N, 2] x) => (y, ys, z) <float[2] w = {{1, 2}}, int64[1] axes = {{0}}> {{
    y, ys = Loop (n, "", x) <body = step (i, c, v) => (more, u, seen) {{
        u = local.Scaled <alpha = 0.5> (v, w)
        more = Less (i, n)
        seen = ReduceMax (u, axes)
    }}>
    z = Scan (x) <num_scan_inputs = 1, body = row (r) => (s) {{ s = Softmax <axis = 0> (r) }}>
}}
{FUNCTION} Scaled <alpha> (a, b) => (d) {{
    c = Mul (a, b)
    d = LeakyRelu <alpha: float = @alpha> (c)
}}"""


@pytest.fixture
def load(tmp_path):
    def load(model):
        model = onnx.parser.parse_model(model) if isinstance(model, str) else model
        data = model if isinstance(model, bytes) else model.SerializeToString()
        (tmp_path / "model.onnx").write_bytes(data)
        return df.load(tmp_path / "model.onnx")

    return load


def with_weights():
    model = onnx.parser.parse_model(HEADER + "shift (float[3] x) => (y) { y = Add (x, w) }")
    model.graph.initializer.append(numpy_helper.from_array(np.float32([1, 2, 3]), "w"))
    return model


def test_all_missing_ops_are_named_at_once(load):
    with pytest.raises(df.FormatError, match=r"supported: Alpha, local\.Beta, local\.Gamma\.$"):
        load(f"""{HEADER} odd (bool c, float x) => (z) {{
            y = Alpha (x)
            z = If (c) <
                then_branch = a () => (u) {{ u = local.Beta (y) }},
                else_branch = b () => (v) {{ v = local.Wrapper (y) }}
            >
        }}
        {FUNCTION} Wrapper (a) => (b) {{ b = local.Gamma (a) }}""")


@pytest.mark.parametrize("old", ["ir_version: 10", '"": 18'])
def test_a_model_from_the_future_says_so(load, old):
    with pytest.raises(TooNewError, match="Upgrade onnx"):
        load(VARIED.replace(old, old + "00", 1))


@pytest.mark.parametrize(
    ("levels", "body", "message"),
    [
        (1, "b = local.F0 (a)", "recursive"),
        (50, "t = local.F{next} (a)  b = local.F{next} (t)", "too large"),
        (2000, "b = local.F{next} (a)", "too deeply nested"),
    ],
)
def test_functions_may_not_expand_without_limit(load, levels, body, message):
    functions = [
        f"{FUNCTION} F{i} (a) => (b) {{ {body.format(next=i + 1)} }}" for i in range(levels)
    ]
    with pytest.raises(df.FormatError, match=message):
        load(HEADER + "main (float x) => (y) { y = local.F0 (x) }" + "\n".join(functions))


@pytest.mark.parametrize("depth", [25, 40])
def test_bodies_nest_as_deep_as_protobuf_reads(load, depth):
    model = onnx.parser.parse_model(HEADER + "deep (int64 n) => (y0) {}")
    graph = model.graph
    for level in range(depth):
        node = graph.node.add(op_type="Loop", input=["n", "", "n"], output=[f"y{level}"])
        graph = node.attribute.add(name="body", type=onnx.AttributeProto.GRAPH).g
        graph.input.extend(onnx.ValueInfoProto(name=name) for name in "icv")
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in ("c", f"y{level + 1}"))
    graph.node.add(op_type="Neg", input=["v"], output=[f"y{depth}"])
    if depth < 30:
        assert df.run(load(model), {"n": 1}) == {"y0": -1}
    else:
        with pytest.raises(df.FormatError, match="too deeply nested"):
            load(model)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Neg (nothing)", "which nothing gives"),
        ("y = Neg (z)  z = Neg (y)", "its own result"),
        ("y = Neg (x)  y = Abs (x)", "the same name"),
        ("y = Add (x)", "number of inputs"),
        ("y = Neg (x, x)", "number of inputs"),
        ("y, z = Identity (x)", "too many outputs"),
        ("y = Cast (x)", "attribute to"),
        ("y = Concat <axis = 1.5> (x)", "attribute axis"),
    ],
)
def test_a_malformed_graph_is_refused_at_load(load, nodes, message):
    with pytest.raises(df.FormatError, match=message):
        load(f"{HEADER} bad (float x) => (y) {{ {nodes} }}")


def test_a_tensor_may_not_claim_more_than_it_holds(load):
    model = with_weights()
    model.graph.initializer[0].dims[0] = 1 << 40
    with pytest.raises(df.FormatError, match="lacks its data"):
        load(model)


def test_a_sparse_initializer_is_made_dense_within_a_limit(load):
    model = with_weights()
    values = numpy_helper.from_array(np.float32([5]), model.graph.initializer.pop().name)
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64([1])), [3])
    model.graph.sparse_initializer.append(sparse)
    assert df.run(load(model), {"x": [0, 0, 0]})["y"].tolist() == [0, 5, 0]
    model.graph.sparse_initializer[0].dims[0] = 1 << 40
    with pytest.raises(df.FormatError, match="too large"):
        load(model)


def test_external_data_comes_only_from_the_models_folder(tmp_path):
    folder, data = tmp_path / "model", np.float32([4, 5, 6]).tobytes()
    folder.mkdir()
    (folder / "own.bin").write_bytes(data)
    (tmp_path / "other.bin").write_bytes(data)
    (folder / "link.bin").symlink_to(tmp_path / "other.bin")

    def load(**entries):
        model = with_weights()
        (tensor,) = model.graph.initializer
        tensor.ClearField("raw_data")
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in entries.items():
            tensor.external_data.add(key=key, value=str(value))
        (folder / "model.onnx").write_bytes(model.SerializeToString())
        return df.load(folder / "model.onnx")

    assert df.run(load(location="own.bin"), {"x": [0, 0, 0]})["y"].tolist() == [4, 5, 6]
    for location in ("../other.bin", tmp_path / "other.bin", "link.bin"):
        with pytest.raises(df.FormatError, match="outside its own folder"):
            load(location=location)
    with pytest.raises(df.FormatError, match="needs its external data"):
        load(location="lost.bin")
    with pytest.raises(df.FormatError, match="cut short"):
        load(location="own.bin", length=1 << 40)


def test_a_damaged_file_gets_only_our_error(load):
    whole, rng = onnx.parser.parse_model(VARIED).SerializeToString(), random.Random(0)
    assert df.run(load(whole), {"n": 0, "x": np.ones((3, 2), "f")})["ys"].shape == (0, 1, 2)
    for end in range(0, len(whole), 3):
        with pytest.raises(df.FormatError):
            load(whole[:end])
    for _ in range(600):
        data = bytearray(whole)
        for _ in range(rng.choice([1, 1, 2, 5])):
            data[rng.randrange(len(data))] ^= rng.choice([1, 2, 8, 128, rng.randrange(256)])
        with contextlib.suppress(df.FormatError):
            load(bytes(data))


def test_a_saved_graph_cannot_reach_the_references_control_flow():
    assert kernel_named("onnx.reference.Loop") is kernel_named("onnx.Nothing") is None
    node = helper.make_node("Abs", ["x"], ["y"]).SerializeToString()
    with pytest.raises(df.FormatError):
        kernel_named("onnx.reference.Neg").function(node, 18, np.ones(1))
