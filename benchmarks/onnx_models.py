"""Imported ONNX models: the pass rates of ONNX's own node tests, and the Silero voice detector.

    python benchmarks/onnx_models.py [nodes] [silero]

Silero needs ../shared/real/onnx. It is compared with onnxruntime too, if that is installed.
"""

import asyncio
import importlib.util
import os
import runpy
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from measure import race, row
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator

import dataflow as df

ROOT = Path(__file__).resolve().parent.parent
MODELS = ROOT.parent / "shared" / "real" / "onnx"


def node_cases() -> list[Any]:
    with warnings.catch_warnings(action="ignore"):  # Making the cases overflows on purpose.
        return list(load_model_tests(kind="node"))


def has_control_flow(case: Any) -> bool:
    kinds = {node.op_type for node in case.model.graph.node}
    return not kinds.isdisjoint(["If", "Loop", "Scan", "SequenceMap"])


def as_value(data: Any) -> Any:
    if isinstance(data, list):
        return list(map(as_value, data))
    if isinstance(data, onnx.TensorProto):
        return onnx.numpy_helper.to_array(data)
    return data if data is None else np.asarray(data)


def assert_close(actual: Any, expected: Any, rtol: float, atol: float) -> None:
    """Equal in type, dtype and shape, and in value within the case's own tolerance."""
    assert type(actual) is type(expected), (type(actual), type(expected))
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair, rtol, atol)
    elif expected is not None:
        assert actual.shape == expected.shape, (actual.shape, expected.shape)
        if expected.dtype.kind in "OUS":
            assert actual.tolist() == expected.tolist()
            return
        assert actual.dtype == expected.dtype, (actual.dtype, expected.dtype)
        if expected.dtype.name == "bfloat16":
            rtol = max(rtol, 2**-6)  # As in ONNX's own runner.
        np.testing.assert_allclose(actual.astype(complex), expected.astype(complex), rtol, atol)


def check_case(case: Any, folder: Path, **options: Any) -> None:
    model = case.model
    onnx.save(model, folder / "case.onnx")
    graph = df.load(folder / "case.onnx")
    for inputs, outputs in case.data_sets:
        feeds = {v.name: as_value(x) for v, x in zip(model.graph.input, inputs, strict=False)}
        results = df.run(graph, feeds, timeout=60, **options)
        for value, expected in zip(model.graph.output, outputs, strict=True):
            assert_close(results[value.name], as_value(expected), case.rtol, case.atol)


def nodes() -> None:
    cases, failed = node_cases(), set()
    with tempfile.TemporaryDirectory() as folder:
        for case in cases:
            try:
                check_case(case, Path(folder))
            except Exception as error:
                failed.add(case.name)
                print(f"  {case.name}: {type(error).__name__} {' '.join(str(error).split()):.110}")
    for title, group in ("control flow", [*filter(has_control_flow, cases)]), ("all", cases):
        passed = sum(case.name not in failed for case in group)
        detail = f"{passed} of {len(group)}, onnx {onnx.__version__}"
        row(f"node tests passed: {title}", 100 * passed / len(group), "%", None, detail)


async def silero() -> None:
    if not MODELS.exists():
        print("Silero is skipped: it needs ../shared/real/onnx.")
        return
    example = runpy.run_path(str(ROOT / "examples" / "voice_activity.py"))
    path = MODELS / "silero_vad_6.3.onnx"
    samples, rate = example["read_wav"](MODELS / "sense_and_sensibility_0870.wav")
    frames = list(example["frames"](samples, rate))

    def streamed(run: Callable[..., Any]) -> Callable[[], None]:
        def stream() -> None:
            state = np.zeros((2, 1, 128), np.float32)
            for frame in frames:
                _, state = run(None, {"input": frame, "state": state, "sr": np.array(rate)})

        return stream

    others = {"onnx.reference": streamed(ReferenceEvaluator(str(path)).run)}
    if importlib.util.find_spec("onnxruntime"):
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        runtime = importlib.import_module("onnxruntime")
        others["onnxruntime"] = streamed(runtime.InferenceSession(path).run)
    else:
        print("onnxruntime is not installed, so it is skipped.")

    graph = df.load(path)
    async with df.Session() as session:

        async def ours() -> list[float]:
            return [p async for p in example["probabilities"](session, graph, samples, rate)]

        error = np.abs(await ours() - np.load(path.with_suffix(".probs.npy")).ravel()).max()
        own, *times = await race(ours, *others.values(), rounds=5)
    row("Silero: a frame", 1e3 * own / len(frames), "ms", None, f"largest error {error:.1e}")
    for name, time in zip(others, times, strict=True):
        target = 0.333 if name == "onnx.reference" else None
        detail = f"{time / own:.2f} times as fast; it takes {1e3 * time / len(frames):.2f} ms"
        row(f"Silero: time against {name}", own / time, "x", target, detail)


if __name__ == "__main__":
    chosen = sys.argv[1:] or ["nodes", "silero"]
    if "nodes" in chosen:
        nodes()
    if "silero" in chosen:
        asyncio.run(silero())
