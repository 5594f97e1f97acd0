"""The page on tensors, and the examples."""

import json
import re
import signal
import subprocess
import sys
import zipfile

import pytest
from support import ROOT, shared
from test_docs import run_code_of

pytest.importorskip("torch")


def start(name, *args, folder):
    command = [sys.executable, ROOT / "examples" / f"{name}.py", *args]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=folder, text=True, **pipes)


def saved_epoch(folder):
    """That of the newest checkpoint. On a busy machine, the first falls in epoch 0."""
    if not (newest := max(folder.glob("*.zip"), default=None)):
        return 0
    with zipfile.ZipFile(newest) as archive:
        loops = json.loads(archive.read("content.json"))["state"]["loops"]
    return min((int(epoch) for loop in loops.values() for epoch in loop), default=0)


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
    with start("train", table, folder=tmp_path) as killed:
        next(_ for _ in killed.stdout if saved_epoch(tmp_path / "train.checkpoints"))
        killed.kill()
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
