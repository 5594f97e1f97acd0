"""One use of each optional dependency, quick enough to repeat with its oldest allowed release."""

import numpy as np
import onnx
import scipy.sparse
import scipy.special
from frontend.importers.test_tensorflow import Builder
from support import PATIENCE, check, count_to, events_of, named

import dataflow as df
from dataflow.backends.native import compiler, library


def test_scipy():
    matrix = scipy.sparse.csr_array([[0.0, 2.0], [1.0, 0.0]])
    assert check(lambda a, x: scipy.special.expit(a @ x), matrix, np.zeros(2)).tolist() == [0.5] * 2


def test_onnx(tmp_path):
    text = """<ir_version: 10, opset_import: ["": 21]>
    model (float[2] x) => (y) <float scale = {0.5}> { y = QuantizeLinear (x, scale) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    assert df.run(df.load(tmp_path / "model.onnx"), {"x": [1, 999]})["y"].tolist() == [2, 255]


def test_tensorflow(tmp_path):
    g = Builder(tmp_path)
    assert df.run(g.load(g.op("Square", 3, name="y")), {}) == {"y": 9}


def test_llvmlite(tmp_path, monkeypatch):
    def compile_now(routine):
        routine.load(compiler.compile_source(routine.source))

    def waves(x):
        return df.while_loop(lambda x: x.sum() > 1, lambda x: np.sin(x) / 2, x)

    monkeypatch.setattr(library, "HOT", 0)
    monkeypatch.setattr(library.Routine, "request", compile_now)
    assert named(events_of(tmp_path, waves, np.ones(50_000), native=True), "native.started")


def test_dask(tmp_path):
    import distributed

    local = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None}
    local["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=1, processes=False, **local) as cluster:
        events = events_of(tmp_path, count_to, 5, cluster=cluster, timeout=PATIENCE)
    assert named(events, "cluster.started") and events[-1]["status"] == "done"


def test_graphviz():
    assert 'class="cluster"' in df.trace(count_to, 3)._repr_html_()
