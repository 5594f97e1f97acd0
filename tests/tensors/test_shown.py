"""The page on tensors, and the examples."""

import re
import signal
import subprocess
import sys

import pytest
from support import ROOT, shared
from test_docs import run_code_of

pytest.importorskip("torch")


KILLED_AFTER_EPOCH_3 = """
import functools, os, runpy, signal, sys
import dataflow as df
from dataflow.scheduler.tuning import Tuning

class Killer:
    def bind(self): ...
    def debug(self, event, **fields):
        if event == "checkpoint.saved" and fields["iterations"].get("train", 0) > 3:
            os.kill(os.getpid(), signal.SIGKILL)
    info = warning = debug

often = Tuning(checkpoint_interval=0.01, checkpoint_share=float("inf"))
df.Session = functools.partial(df.Session, log=Killer(), _tuning=often)
del sys.argv[0]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""
"""Runs a script that dies at a checkpoint, on a machine of any speed."""


def start(name, *args, folder, through=()):
    command = [sys.executable, *through, ROOT / "examples" / f"{name}.py", *args]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=folder, text=True, **pipes)


def test_the_code_of_the_page_runs(tmp_path):
    run_code_of(ROOT / "docs" / "tensors.md", tmp_path)


def test_a_parameter_is_fitted_through_a_fixed_point(tmp_path):
    output, _ = start("fixed_point_gradient", folder=tmp_path).communicate()
    exact, estimate, fitted = map(float, re.findall(r"-?\d\.\d{4,}", output))
    assert exact == pytest.approx(estimate, rel=1e-6) and fitted == pytest.approx(0.6, abs=0.005)


def test_training_resumes_after_a_kill_to_the_same_weights(tmp_path):
    table = shared("real/data/digits.csv")
    whole, warnings = start("train", table, folder=tmp_path).communicate()
    assert not warnings
    assert "more in" in whole and float(re.search(r"([\d.]+)% of", whole)[1]) > 95
    killed = start("train", table, folder=tmp_path, through=["-c", KILLED_AFTER_EPOCH_3])
    assert not killed.communicate()[1]
    resumed, _ = start("train", table, folder=tmp_path).communicate()
    assert killed.returncode == -signal.SIGKILL and re.match("Resumed at epoch [1-9]", resumed)
    assert resumed.splitlines()[-2:] == whole.splitlines()[-2:]


def test_a_rate_that_diverges_is_stopped_with_the_cause(tmp_path):
    (tmp_path / "table").write_text("".join(f"{i},{i % 3},{i % 2}\n" for i in range(20)))
    with start("train", "table", "--rate=1e20", folder=tmp_path) as process:
        assert "NaN" in process.communicate()[1] and process.returncode == 1


def test_a_table_that_is_too_small_is_refused(tmp_path):
    (tmp_path / "table").write_text("1,2\n")
    assert "table: it needs five rows" in start("train", "table", folder=tmp_path).communicate()[1]
