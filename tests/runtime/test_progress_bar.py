import os
import pty
import re
import subprocess
import sys
import threading

import IPython.display
import pytest
import rich.console
from support import PATIENCE, count_to

import dataflow as df

SCRIPT = """
import os, sys, time, dataflow as df

@df.op
def is_told_to_end():
    time.sleep(0.002)
    return os.path.exists(sys.argv[1])

@df.function
def decay(x):
    while x > 1e-9 and not is_told_to_end():
        x = 0.9999 * x
    return "ended"

print(df.run(decay, 1.0, progress=True, name="[bold]\\x1b[2J"))
"""
FORECAST = r"decay, iteration [\d,]+: \d+%, .*left"


@pytest.mark.parametrize("is_terminal", [True, False], ids=["terminal", "pipe"])
def test_the_forecast_is_shown_while_it_runs(tmp_path, is_terminal):
    (tmp_path / "script.py").write_text(SCRIPT)
    ours, theirs = pty.openpty() if is_terminal else os.pipe()
    command, shown = [sys.executable, tmp_path / "script.py", tmp_path / "end"], ""
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "140", "PYTHONUTF8": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env=environment) as run:
        os.close(theirs)
        while not re.search(FORECAST, shown) and (more := os.read(ours, 1 << 16)):
            shown += more.decode(errors="replace")
        (tmp_path / "end").touch()
        assert run.communicate(timeout=PATIENCE)[0] == b"ended\n"
    shown += os.read(ours, 1 << 16).decode(errors="replace")
    os.close(ours)
    assert re.search(FORECAST, shown) and ": done" in shown
    assert ("━" in shown and "[bold]?[2J" in shown) if is_terminal else "\x1b" not in shown


def test_a_notebook_gets_one_output_that_is_updated(monkeypatch):
    outputs, is_seen = [], threading.Event()

    class Handle:
        def __init__(self, output, **options):
            outputs.append(output)

        def update(self, output, raw):
            outputs.append(output)
            if "waiting, iteration" in output["text/plain"]:
                is_seen.set()

    monkeypatch.setattr(rich.console, "_is_jupyter", lambda: True)
    monkeypatch.setattr(IPython.display, "display", Handle)
    wait = df.op(lambda i: i + is_seen.wait(PATIENCE))

    def waiting():
        return df.while_loop(lambda i: i < 1, wait, 0, name="waiting")

    assert df.run(waiting, progress=True, name="<img>") == 1
    assert "done" in outputs[-1]["text/plain"] and "&lt;img&gt;" in outputs[-1]["text/html"]


def test_the_bar_ends_with_a_failure_and_is_off_by_default(capsys):
    with pytest.raises(df.RunawayLoopError):
        df.run(lambda: df.while_loop(lambda x: x != 0, lambda x: -x, 1.0), progress=True)
    assert capsys.readouterr().err.endswith(": runaway\n")
    df.run(count_to, 3)
    assert capsys.readouterr() == ("", "")
