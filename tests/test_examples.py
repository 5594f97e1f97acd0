import re
import subprocess
import sys

import numpy as np
import pytest
import scipy.cluster.vq
import scipy.sparse.linalg
from support import ROOT, load_module, shared
from typer.testing import CliRunner

import dataflow as df
from dataflow.cli import app


def example(name):
    return load_module(ROOT / "examples" / f"{name}.py")


def command(name, *args):
    script = ROOT / "examples" / f"{name}.py"
    return subprocess.run([sys.executable, script, *args], capture_output=True, text=True)


def test_conjugate_gradients_agree_with_scipy():
    cg = example("conjugate_gradients")
    systems = [cg.read_system(shared(f"real/data/{n}_bus.mtx")) for n in (494, 1138)]
    assert df.find_parallelizable_frames(df.trace(cg.solve_all, systems)) == [{"cg", "cg_2"}]
    for (a, b), (x, _, converged) in zip(systems, df.run(cg.solve_all, systems), strict=True):
        assert converged
        np.testing.assert_allclose(x, scipy.sparse.linalg.spsolve(a.tocsc(), b), atol=1e-6)


def test_a_deadline_leaves_the_best_answer_so_far():
    lines = command("best_so_far", shared("real/data/494_bus.mtx"), "--seconds=3").stdout
    shown = [float(x) for x in re.findall(r"residual (\d[-+.e\d]+)", lines)]
    assert "passed its timeout of 3 s, with gmres at" in lines
    assert len(shown) > 1 and shown == sorted(shown, reverse=True) and shown[-1] < 1e-2


def test_pagerank_agrees_with_a_direct_solve():
    pagerank = example("pagerank")
    _, transitions = pagerank.read_links(shared("real/data/wb-cs-stanford.edges.txt"))
    n = transitions.shape[0]
    system = scipy.sparse.eye_array(n) - pagerank.DAMPING * transitions
    exact = scipy.sparse.linalg.spsolve(system.tocsc(), np.ones(n))
    np.testing.assert_allclose(df.run(pagerank.pagerank, transitions), exact / exact.sum(), 1e-7)


def test_kmeans_agrees_with_plain_numpy_and_is_a_fixed_point_of_scipys():
    kmeans = example("kmeans")
    points = kmeans.read_points(shared("real/data/digits.csv"))[:, :-1]
    starts = kmeans.random_starts(points, 10, 8)
    centres, inertias = df.run(kmeans.best_of, points, starts)
    np.testing.assert_allclose(inertias, kmeans.best_of(points, starts)[1])
    np.testing.assert_allclose(
        scipy.cluster.vq.kmeans2(points, centres, minit="matrix")[0], centres
    )


def test_fetching_agrees_with_numpy():
    fetching = example("fetch_and_compute")
    table = np.random.default_rng(0).random((100, 5))
    values = df.run(fetching.singular_values, fetching.fetcher(table))
    np.testing.assert_allclose(values, np.linalg.svdvals(table)[:3])


MATRIX = "%%MatrixMarket matrix coordinate real symmetric\n2 2 3\n1 1 2\n2 1 1\n2 2 3\n"


@pytest.mark.parametrize(
    ("name", "text", "options", "expected"),
    [
        ("conjugate_gradients", MATRIX, [], "2 unknowns, converged in 2 steps"),
        ("best_so_far", MATRIX, ["--seconds=60"], "Best answer: [1. 1.]"),
        ("pagerank", "\ufeff# links\r\na b\r\nb\ta\r\n\r\n", [], "0.500000  a\n0.500000  b"),
        (
            "kmeans",
            "x\n0\n2\n10\n",
            ["--clusters=2", "--restarts=1", "--skip-rows=1"],
            "restart: 2\n",
        ),
    ],
)
def test_a_users_file(name, text, options, expected, tmp_path):
    path = tmp_path / "input"
    path.write_text(text, encoding="utf-8")
    assert expected in command(name, path, *options).stdout
    path.write_text("this is not it\n")
    refused = command(name, path)
    assert refused.returncode == 2 and str(path) in refused.stderr


def test_the_demo():
    result = CliRunner().invoke(app, ["demo"])
    assert (result.exit_code, result.output.count("converged")) == (0, 3)
    assert "newton will never end" in result.output
