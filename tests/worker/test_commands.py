import json
import os
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from onnx import TensorProto, helper
from support import PATIENCE, assert_identical
from typer.testing import CliRunner

import dataflow as df
from dataflow.cli import app
from dataflow.targets import TargetError, load_argument
from dataflow.termination.progress import Progress, forecast_text
from dataflow.worker import export

pytestmark = pytest.mark.usefixtures("folder")

MATRIX = scipy.sparse.csr_array([[4.0, 0.0], [1.0, 3.0]])


def dataflow(*args, code=0):
    result = CliRunner().invoke(app, args, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output.strip()


def statuses():
    lines = dataflow("jobs", "--json").splitlines()
    return {job["id"]: job["status"] for job in map(json.loads, lines)}


def test_the_life_of_some_jobs():
    np.save("x.npy", np.arange(3.0))
    echo = dataflow("submit", "sample_jobs:echo", "x.npy", "--db", "jobs.db")
    os.remove("x.npy")
    cycle = dataflow("submit", "sample_jobs.py:cycle", "-1")
    flaky = dataflow("submit", "sample_jobs:flaky", "1", "--retries", "0")
    dropped = dataflow("submit", "nowhere:f")
    assert "no result yet" in dataflow("result", echo, code=1)
    dataflow("cancel", dropped)
    dataflow("worker", "--until-empty", "--log", "events.jsonl")
    assert statuses() == {echo: "done", cycle: "runaway", flaky: "failed", dropped: "cancelled"}
    table = dataflow("jobs")
    assert "[/red] ?[2J" in table and "4 jobs: 1 done, 1 failed, 1 runaway, 1 cancelled" in table
    assert "result (float64, shape (3,))" in dataflow("result", echo, "-o", "out.npz")
    assert "comes back every 2" in dataflow("result", cycle, code=1)
    assert "proven: cycle" in dataflow("monitor", "events.jsonl", code=1)
    dataflow("retry", flaky)
    assert dataflow("prune", "--older-than", "1h") == "Pruned 0 jobs."
    assert dataflow("prune") == "Pruned 3 jobs."
    assert statuses() == {flaky: "queued"}


def test_a_sweep_and_its_summary():
    np.save("x.npy", 100)
    base = dataflow("submit", "sample_jobs:echo", "1000", "--name", "[bold]base")
    grid = "--grid", "a=1,2", "--grid", "b=x.npy, 20", "--key", "night", "--name", "sweep"
    sweep = dataflow("submit", "sample_jobs:total", f"@{base}", *grid)
    assert dataflow("submit", "sample_jobs:total", f"@{base}", *grid) == sweep
    gathered = dataflow("submit", "sample_jobs:echo", f"value=@{sweep}", "--priority", "-2")
    last = dataflow("submit", "sample_jobs:total", "--after", sweep, "--grid", "a=[7]")
    rows = [" ".join(line.split()) for line in dataflow("jobs").splitlines()]
    assert f"{base} queued [bold]base sample_jobs:echo 1000" in rows
    assert (
        f"{sweep[-12:]} queued sweep sample_jobs:total @{base}, a=2, b=20 waits for {base}" in rows
    )
    assert any(row.startswith(gathered) and row.endswith("and 2 more; priority -2") for row in rows)
    dataflow("worker", "--until-empty")
    assert (dataflow("result", gathered), dataflow("result", last)) == (
        "[1101, 1021, 1102, 1022]",
        "7",
    )


@pytest.mark.parametrize("between", ["\n", ",", ",@", " "])
def test_a_grid_of_jobs_gives_one_job_for_each_result(between):
    first = dataflow("submit", "sample_jobs:echo", "--grid", "value=1,2").split()
    second = dataflow("submit", "sample_jobs:total", "b=10", "--grid", f"a=@{between.join(first)}")
    alone = dataflow("submit", "sample_jobs:echo", f"@{first[0]},")
    dataflow("worker", "--until-empty")
    assert [dataflow("result", job_id) for job_id in second.split()] == ["11", "12"]
    assert dataflow("result", alone) == "[1]"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--grid", "a=1,oops"], "Cannot read the argument 'oops'"),
        (["--grid", "1,2"], "Write --grid like"),
        (["--grid", "a="], "Write --grid like"),
        (["a=0", "--grid", "a=1,2"], "given twice"),
        ([f"--grid={name}=1,2,3,4,5,6,7" for name in "abcdef"], "117,649 jobs is over the limit"),
        (["@"], "no job's id"),
        (["--after", ""], "no job's id"),
        (["@123abc"], "no job '123abc'"),
        (["--grid", "a=1,@123abc"], "no job '123abc'"),
        (["--grid", "a=adam,sgd"], """--grid 'a="adam","sgd"'"""),
        (["@0123456789ab", "0123456789ac"], 'in quotes, as in "@$ids"'),
    ],
)
def test_a_mistake_in_a_sweep_stores_nothing(args, message):
    first = dataflow("submit", "m:f")
    assert message in dataflow("submit", "m:f", *args, code=2)
    assert statuses() == {first: "queued"}


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_following_shows_each_change(start, options):
    first = dataflow("submit", "m:f", "--name", "upstream")
    second = dataflow("submit", "m:f", f"@{first}")
    follower = start("jobs", "--follow", *options)
    assert any(second in line and "waits" in line for line in follower.stdout)
    dataflow("cancel", first)
    assert any(second in line and "failed" in line for line in follower.stdout)
    follower.terminate()
    assert follower.wait(PATIENCE) == 0


async def test_frames_and_registered_types_are_written_as_arrays(queue, sample, start):
    pd = pytest.importorskip("pandas", reason="`make test-lowest` installs only dependencies")
    table = pd.DataFrame({"x": pd.array([1, None], "Int64"), "y": ["a", None]}, index=[5, 6])
    job_id = await queue.submit("sample_jobs:echo", {"t": table, "i": sample.Interval(1, 2)})
    await queue.work(until_empty=True)
    assert start("result", job_id, "-o", "out.npz").wait(PATIENCE) == 0  # It knows no Interval.
    np.testing.assert_equal(
        {key: array.tolist() for key, array in np.load("out.npz").items()},
        {"t.index": [5, 6], "t.x": [1, np.nan], "t.y": ["a", ""], "i.low": 1, "i.high": 2},
    )


def test_a_run_in_the_foreground():
    assert dataflow("run", "sample_jobs:plain_root", "9.0").splitlines()[-1] == "3.0"
    assert "never end" in dataflow("run", "sample_jobs:cycle", "1", code=1)


def test_keywords():
    call = "sample_jobs:scaled", "1", "factor=3", "timeout=1"
    assert dataflow("run", *call).splitlines()[-1] == "13"
    job = dataflow("submit", *call)
    dataflow("worker", "--until-empty")
    assert dataflow("result", job) == "13"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["submit", "m:f", "k=1", "k=2"], "k is given twice"),
        (["submit", "sample_jobs"], "module:function"),
        (["submit", "m:f", "word"], "JSON value"),
        (["submit", "m:f", "--dbb", "x"], "no option --dbb"),
        (["submit", "m:f", "--db", "missing/jobs.db"], "its folder exists"),
        (["jobs", "--db", "other.db"], "no job database"),
        (["jobs", "--status", "ok"], "one of queued"),
        (["result", "' OR 1 --"], "has no job"),
        (["result", "1", "-o", "out.csv"], "End it in .npz"),
        (["prune", "--older-than", "week"], "7d"),
        (["worker", "--concurrency", "0"], "from 1 to"),
        (["worker", "--log", "missing/log"], "Cannot write the log"),
        (["run", "sample_jobs:echo"], "missing a required argument"),
    ],
)
def test_bad_input(args, message):
    dataflow("submit", "m:f")
    assert message in dataflow(*args, code=2)


def test_arguments():
    scipy.io.mmwrite("a.mtx", MATRIX)
    scipy.sparse.save_npz("a.npz", MATRIX)
    np.savez("b.npz", x=np.ones(2), file_=3)
    assert_identical(load_argument("a.mtx"), MATRIX)
    assert_identical(load_argument("a.npz"), MATRIX)
    assert_identical(load_argument("b.npz"), {"x": np.ones(2), "file_": np.array(3)})
    assert_identical(load_argument('[[1], [1, "a"]]'), [np.array([1]), [1, "a"]])


@pytest.mark.parametrize("save", [np.save, np.savez])
def test_an_argument_is_never_unpickled(save):
    save("objects", np.array([{}]))
    with pytest.raises(TargetError, match="Object arrays"):
        load_argument(str(next(Path().glob("objects.*"))))


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (2.5, {"result": 2.5}),
        ([1, 2], {"result": [1, 2]}),
        ((np.ones(1), 3), {"result_0": [1.0], "result_1": 3}),
        ({"file": 1, "a": {"b": "c"}, 1: None}, {"file": 1, "a.b": "c", "1": []}),
        (namedtuple("Fit", "x steps")(1.0, 2), {"x": 1.0, "steps": 2}),
        (2**70, {"result": str(2**70)}),
    ],
)
def test_the_keys_of_a_result(value, expected):
    export.write(value, Path("out.npz"))
    with np.load("out.npz") as file:
        assert {key: file[key].tolist() for key in file} == expected


def test_a_sparse_result_is_one_that_scipy_loads():
    export.write(MATRIX, Path("out.npz"))
    assert (scipy.sparse.load_npz("out.npz") != MATRIX).nnz == 0


def test_progress_follows_the_outermost_loop():
    progress, outer, inner = Progress(), {"frame": "outer"}, {"frame": "outer/inner"}
    forecast = {"iteration": 25, "iterations_left": 75, "seconds_left": 120, "upper_bound": False}
    forecast |= dict.fromkeys(["iterations_range", "seconds_range", "method"])
    for event in (
        {"event": "frame.entered", "depth": 1, **outer},
        {"event": "loop.iteration", "iteration": 25, **outer},
        {"event": "loop.forecast", **forecast, **outer},
        {"event": "frame.entered", "depth": 2, **inner},
        {"event": "loop.iteration", "iteration": 9, **inner},
    ):
        progress.read(event)
    assert progress.fields()["progress"] == {"frame": "outer", "iteration": 25, "warning": None}
    assert forecast_text(progress.fields()["forecast"]) == "25%, 2 min left"


def test_a_saved_graph_is_a_target():
    df.save(df.trace(lambda x: {"twice": 2 * x, "half": x / 2}, 1.0), "scale.dfg")
    assert dataflow("run", "scale.dfg:twice", "3.0").endswith("{'twice': 6.0}")
    assert "Optimizer: ops 2" in dataflow("inspect", "scale.dfg")
    job = dataflow("submit", "scale.dfg", "3.0")
    dataflow("worker", "--until-empty", "--allow", "sample_jobs")
    assert dataflow("result", job) == "{'twice': 6.0, 'half': 1.5}"
    assert "There is no file" in dataflow("submit", "absent.dfg", code=2)
    Path("scale.dfg").write_bytes(b"PK")
    assert "is damaged" in dataflow("run", "scale.dfg", code=2)


def test_a_model_takes_its_inputs_by_name():
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [2]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "negate", [x], [y])
    Path("model.onnx").write_bytes(helper.make_model(graph).SerializeToString())
    np.savez("inputs.npz", x=np.float32([1, 2]))
    for inputs in ("inputs.npz", "x=[1, 2.0]", '{"x": [1, 2]}'):
        dataflow("run", "model.onnx", inputs, "-o", "outputs.npz")
        assert_identical(np.load("outputs.npz")["y"], np.float32([-1, -2]))
    job = dataflow("submit", "model.onnx", "z=[1, 2]")
    dataflow("worker", "--until-empty", "--log", "events.jsonl")
    assert "has no input z" in dataflow("result", job, code=1)
    assert "Skipped" not in dataflow("monitor", "events.jsonl")
