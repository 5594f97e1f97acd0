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


def test_the_pipeline_picks_the_best_model_and_computes_nothing_twice(tmp_path):
    options = shared("real/data/digits.csv"), "--db", tmp_path / "jobs.db"
    first, again = command("pipeline", *options), command("pipeline", *options)
    scores = re.findall(r"(penalty .*): ([\d.]+)% right", first.stdout)
    best, score = re.search(r"The best has (.*), and gets ([\d.]+)%", first.stdout).groups()
    assert len(scores) == 12 and best == max(scores, key=lambda pair: float(pair[1]))[0]
    assert float(score) > 95 and again.stdout == first.stdout
    listed = CliRunner().invoke(app, ["jobs", "--json", "--db", str(options[-1])]).stdout
    assert re.findall(r'"attempts": (\d+)', listed) == ["1"] * 14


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
        ("pipeline", "x,y\n" + "-1,0\n1,1\n" * 10, ["--skip-rows=1"], "100.0% of the test rows"),
        ("pagerank", "\ufeff# links\r\na b\r\nb\ta\r\n\r\n", [], "0.500000  a\n0.500000  b"),
        (
            "kmeans",
            "x\n0\n2\n10\n",
            ["--clusters=2", "--restarts=1", "--skip-rows=1"],
            "restart: 2\n",
        ),
    ],
)
def test_a_users_file(name, text, options, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "input"
    path.write_text(text, encoding="utf-8")
    assert expected in command(name, path, *options).stdout
    path.write_text("this is not it\n")
    refused = command(name, path)
    assert refused.returncode == 2 and str(path) in refused.stderr


def written(tmp_path, text, encoding="utf-8"):
    (tmp_path / "table").write_bytes(text.encode(encoding))
    return tmp_path / "table"


@pytest.mark.parametrize(
    "text",
    [
        "1.5,2\n-3,4000\n",
        "\ufeffWeights;\r\n\r\nx;y\r\n1.5;2\r\n;\r\n-3;4000\r\n",
        "Gr\u00f6\u00dfe, second try\n1.5\t2\t\n-3\t4e3\t\n",
        'sep=,\n"1.5","2"\r"-3","4000"',
        "# a comment\n1.5, 2 # another\n-3, 4000\n",
    ],
)
def test_a_table_as_a_spreadsheet_saves_it(tmp_path, text):
    assert example("kmeans").read_points(written(tmp_path, text)).tolist() == [[1.5, 2], [-3, 4000]]


@pytest.mark.parametrize(
    ("text", "encoding", "cause"),
    [
        ("#N/A,#N/A\n1,2\n", "utf-8", "line 1: '#N/A' is not"),
        ("1,2\n#####,9\n", "utf-8", "line 2: '#####' is not"),
        ("x;y\n1;2\n3;\n", "utf-8", "line 3 has 1 cells"),
        ("1,5;2,5\n1;2\n", "utf-8", "line 1: '1,5' is not"),
        ("1\t2\n", "utf-16", "utf-8"),
    ],
)
def test_a_table_that_cannot_be_read_names_the_cause(tmp_path, text, encoding, cause):
    with pytest.raises(ValueError, match=cause):
        example("kmeans").read_points(written(tmp_path, text, encoding))


def test_the_decimal_mark_can_be_named(tmp_path):
    read = example("kmeans").read_points
    assert read(written(tmp_path, "1,234;5\n"), 0, ",").tolist() == [[1.234, 5]]
    with pytest.raises(ValueError, match=r"'1\.234' is not"):
        read(written(tmp_path, "1.234;5\n"), 0, ",")


@pytest.mark.parametrize(
    "text",
    [
        "1 2 # a comment\n2\t3\n3  1\n",
        "\ufeff1;2\r\n;\r\n2;3\r\n3;1\r\n",
        '#Source,Target\n"1","2"\n2, 3\n3,1',
    ],
)
def test_links_as_a_spreadsheet_saves_them(tmp_path, text):
    edges = example("pagerank").read_edges(written(tmp_path, text), 0)
    assert edges == [["1", "2"], ["2", "3"], ["3", "1"]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a\tb\n#N/A\tb\n", "line 2 must have two pages, and has .'#N/A'"),
        ("All links;\n1;2\n", "line 1 must have two pages"),
        ("page;link\n1;2\n2;1\n", "line 1 looks like a heading"),
        ("Source,Target\na,b\n", "line 1 looks like a heading"),
    ],
)
def test_links_that_cannot_be_read_name_the_cause(tmp_path, text, cause):
    with pytest.raises(ValueError, match=cause):
        example("pagerank").read_links(written(tmp_path, text))


def test_the_demo():
    result = CliRunner().invoke(app, ["demo"])
    assert (result.exit_code, result.output.count("converged")) == (0, 3)
    assert "newton will never end" in result.output
