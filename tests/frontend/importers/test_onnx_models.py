import subprocess
import sys

import numpy as np
import onnx
import onnx_models
import pytest
from onnx import helper
from support import ROOT, load_module, shared

import dataflow as df
from dataflow.frontend.importers.onnx.registry import NATIVE

EXAMPLE = ROOT / "examples" / "voice_activity.py"

# It divides by elements beyond the padding. PyTorch's exports and onnxruntime do not.
DISPUTED = {"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"}


@pytest.fixture(scope="module")
def cases():
    return onnx_models.node_cases()


def failures(cases, folder, **options):
    found = {}
    for case in cases:
        try:
            onnx_models.check_case(case, folder, **options)
        except Exception as error:
            found[case.name] = error
    return found


@pytest.mark.parametrize("fuse", [True, False])
def test_onnxs_own_cases_of_control_flow(cases, tmp_path, fuse):
    chosen = list(filter(onnx_models.has_control_flow, cases))
    assert chosen and not failures(chosen, tmp_path, fuse=fuse)


def test_onnxs_own_cases_of_the_ops_that_we_implement_or_expand(cases, tmp_path):
    ours = {*NATIVE, "FlexAttention", "Gelu", "GroupNormalization", "Mish", "TopK", "Dropout"}
    chosen = [
        case
        for case in cases
        if len(nodes := case.model.graph.node) == 1
        and nodes[0].op_type in ours
        and case.name not in DISPUTED
    ]
    assert chosen and not failures(chosen, tmp_path)


def run_node(folder, kind, opset, inputs, outputs=("y",), **attributes):
    node = helper.make_node(kind, list(inputs), outputs, **attributes)
    given = {name: x for name, x in inputs.items() if name}
    ports = ([onnx.ValueInfoProto(name=name) for name in names] for names in (given, outputs))
    graph = helper.make_graph([node], "one", *ports)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
    onnx.save(model, folder / "one.onnx")
    return list(df.run(df.load(folder / "one.onnx"), given).values())


def test_old_opsets_keep_their_meaning(tmp_path):
    x = np.arange(8.0).reshape(2, 2, 2)
    (y,) = run_node(tmp_path, "Softmax", 11, {"x": x})
    np.testing.assert_allclose(y.sum((1, 2)), 1)
    (y,) = run_node(tmp_path, "Add", 6, {"x": x, "b": np.array([0.0, 10])}, broadcast=1, axis=0)
    np.testing.assert_array_equal(y, [x[0], x[1] + 10])
    (y,) = run_node(tmp_path, "Upsample", 7, {"x": np.float32([[1, 2]])}, scales=[1.0, 1.5])
    assert y.tolist() == [[1, 1, 2]]
    quantized = {"x": np.int8([[1, 1], [2, 2]]), "scale": np.float32([1, 10])}
    (y,) = run_node(tmp_path, "DequantizeLinear", 13, quantized, axis=0)
    assert y.tolist() == [[1, 1], [20, 20]]


@pytest.mark.parametrize(("kind", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_a_recurrent_layer_runs_each_row_to_its_own_length(tmp_path, kind, gates):
    rng = np.random.default_rng(0)
    x, w, r, b = (
        rng.normal(size=shape)
        for shape in [(4, 2, 3), (2, 5 * gates, 3), (2, 5 * gates, 5), (2, 10 * gates)]
    )

    def run(inputs, **attributes):
        return run_node(tmp_path, kind, 14, inputs, ("y", "h"), hidden_size=5, **attributes)

    lengths = np.int32([4, 2])
    y, h = run({"x": x, "w": w, "r": r, "b": b, "n": lengths}, direction="bidirectional")
    back_y, back_h = run({"x": x[1::-1, 1:], "w": w[1:], "r": r[1:], "b": b[1:]})
    np.testing.assert_allclose(y[1::-1, 1:, 1:], back_y)
    np.testing.assert_allclose(h[1:, 1:], back_h)
    assert not y[2:, :, 1].any()


@pytest.mark.parametrize("fuse", [True, False])
def test_the_quantized_lstm_matches(fuse):
    recorded = np.load(shared("real/onnx/qlstm/io.npz"))
    graph = df.load(shared("real/onnx/qlstm/model.onnx"))
    output = df.run(graph, {"input": recorded["input"]}, fuse=fuse)["output"]
    np.testing.assert_allclose(output, recorded["output"], atol=1e-6, strict=True)


async def test_silero_gives_the_recorded_probabilities():
    example, graph = load_module(EXAMPLE), df.load(shared("real/onnx/silero_vad_6.3.onnx"))
    samples, rate = example.read_wav(shared("real/onnx/sense_and_sensibility_0870.wav"))
    async with df.Session() as session:
        found = [p async for p in example.probabilities(session, graph, samples, rate)]
    recorded = np.load(shared("real/onnx/silero_vad_6.3.probs.npy"))
    np.testing.assert_allclose(found, recorded.ravel(), rtol=0, atol=1e-4)


def test_the_example_lists_the_speech():
    folder = shared("real/onnx")
    paths = folder / "silero_vad_6.3.onnx", folder / "sense_and_sensibility_0870.wav"
    run = subprocess.run([sys.executable, EXAMPLE, *paths], capture_output=True, text=True)
    speech = np.count_nonzero(np.load(folder / "silero_vad_6.3.probs.npy") > 0.5)
    assert run.stdout.startswith(f"{speech} of 221 frames are speech."), run.stderr
