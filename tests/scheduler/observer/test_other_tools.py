"""Observing and stopping go on beside a debugger and coverage, and leave them working."""

import os
import subprocess
import sys

import pytest
from support import PATIENCE

PROGRAM = """\
import dataflow as df

def helper(k):
    return k + 1

def tidy():
    return "tidied"

@df.op
def spin(is_debugged):
    k = 0
    try:
        while k >= 0:
            k = helper(k)
    finally:
        result = tidy()
        if is_debugged:
            breakpoint()
        print(result)

def unused():
    return 0

try:
    df.run(lambda: spin({}), watch=df.Watch(budget=200_000))
except df.RunawayLoopError as error:
    print("stopped", error.report.frame)
"""


def python(folder, *args, typed="", **environment):
    done = subprocess.run(
        [sys.executable, *args],
        input=typed,
        cwd=folder,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=3 * PATIENCE,
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("core", ["ctrace", "pytrace", *["sysmon"] * (sys.version_info >= (3, 12))])
def test_coverage_misses_no_line(core, tmp_path):
    coverage = pytest.importorskip("coverage")
    path = tmp_path / "program.py"
    path.write_text(PROGRAM.format(False))
    done = python(tmp_path, "-m", "coverage", "run", f"--include={path}", path, COVERAGE_CORE=core)
    assert done.stdout == "tidied\nstopped spin\n" and "CoverageWarning" not in done.stderr
    data = coverage.CoverageData(str(tmp_path / ".coverage"))
    data.read()
    assert {4, 7, 13, 14, 16, 17, 19, 27} <= set(data.lines(str(path)))


def test_a_run_is_stopped_under_pdb(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM.format(False))
    typed = "break 27\ncontinue\np error.report.cause\nquit\n"
    output = python(tmp_path, "-m", "pdb", "program.py", typed=typed).stdout
    assert "tidied" in output and "'budget'" in output


def test_a_breakpoint_works_in_code_that_has_been_observed(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM.format(True))
    output = python(tmp_path, "program.py", typed="p k >= 200_000, result\nnext\ncontinue\n").stdout
    assert "(True, 'tidied')" in output and output.endswith("stopped spin\n")
