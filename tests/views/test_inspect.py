import asyncio
import json

import numpy as np
import pytest
from support import count_to
from typer.testing import CliRunner

import dataflow as df
from dataflow.cli import app

MODULE = """
import numpy as np, dataflow as df

def solve(x, tol=0.3):
    def halve(name):
        return df.while_loop(lambda v: np.max(v) > tol, lambda v: v / 2, x, name=name)
    return halve("first"), halve("second")

def partly(x, *, steps):
    for _ in range(steps):
        try:
            x = float(x)
        except ValueError:
            pass
    return fall(x) if x > 0 else x

def fall(x):
    return x if x < 1 else fall(x / 2)
"""


@pytest.fixture
def inspect(tmp_path, monkeypatch):
    (tmp_path / "inspected.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return lambda *args: CliRunner().invoke(app, ["inspect", *args])


def test_what_is_left_to_python_is_listed_with_its_line_and_reason(inspect):
    listed = inspect("inspected:partly", "3", "steps=2").output.partition("Left to Python")[2]
    assert "inspected.py:11: `try: ...`: a `try` statement is left to Python" in listed
    assert "inspected.py:18: `fall(x / 2)`: fall is recursive" in listed
    assert "Left to Python" not in inspect("inspected:solve", "1.0", "tol=0.1").output


@pytest.mark.parametrize("target", ["inspected:solve", "inspected.py:solve"])
def test_the_text(inspect, target):
    output = inspect(target, "[1.0, -2.0]").output
    for part in (
        "    first: loop, 3 ops",
        "speed-up of 2.00",
        "at once: first, second",
        "select_kernels: 2",
    ):
        assert part in output


@pytest.mark.parametrize("name", ["g.html", "g.svg", "g.mmd", "g.dot"])
def test_a_picture_is_written(inspect, tmp_path, name):
    np.save("x.npy", np.ones(2))
    assert inspect("inspected:solve", "x.npy", "-o", name).exit_code == 0
    assert "second" in (tmp_path / name).read_text()


def test_ops_are_drawn_on_request(inspect, tmp_path):
    for options, label in [([], '"np.max(v) > tol"'), (["--ops"], '"max"')]:
        assert inspect("inspected:solve", "1.0", "-o", "g.dot", *options).exit_code == 0
        assert label in (tmp_path / "g.dot").read_text()


def test_the_steps_of_one_frame(inspect):
    lines = inspect("inspected:solve", "0.5", "--frame", "second").output.splitlines()
    assert [line.split() for line in lines[-5:-2]] == [
        ["(second,", "0)", "max_2(0.5)", "->", "0.5"],
        ["(second,", "0)", "gt_2(0.5)", "->", "True"],
        ["(second,", "0)", "truediv_2(0.5)", "->", "0.25"],
    ]
    assert not any(line.startswith("(first") for line in lines)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["inspected"], "module:function"),
        (["nowhere:solve"], "Cannot import nowhere"),
        (["inspected:other"], "has no other"),
        (["inspected:solve"], "give its arguments"),
        (["inspected:solve", "one"], "JSON value"),
        (["inspected:solve", "-1", "-o", "g.png"], "End it in .html"),
        (["inspected:solve", "1", "--ops"], "with -o"),
        (["inspected:solve", "1", "--frame", "third"], "first, second"),
    ],
)
def test_bad_input(inspect, args, message):
    result = inspect(*args)
    assert result.exit_code == 2 and message in result.output


def test_a_chrome_trace_shows_ops_on_threads(tmp_path):
    @df.op
    async def fetch(i):
        await asyncio.sleep(0)
        return i

    recorder = df.Recorder()
    df.run(lambda: df.map(lambda i: -fetch(i), range(2), name="m"), listeners=[recorder])
    recorder.save_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    threads = {e["tid"]: e["args"]["name"] for e in events if e["ph"] == "M"}
    seen = {(e["name"], e["ph"], threads[e["tid"]].split("-")[0]) for e in events if e["ph"] != "M"}
    assert {("neg (m, 1)", "X", "dataflow"), ("fetch (m, 0)", "b", "event loop")} < seen


def test_a_recorder_shows_the_failing_op_and_keeps_to_its_limit():
    recorder = df.Recorder()
    with pytest.raises(ZeroDivisionError):
        df.run(lambda x: 1 / x, 0, listeners=[recorder])
    assert "truediv(0) -> (did not finish" in recorder.steps()
    recorder = df.Recorder(limit=5)
    df.run(count_to, 10, listeners=[recorder])
    assert recorder.steps().splitlines()[5:] == ["16 later ops were not recorded."]
