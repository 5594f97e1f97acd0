"""The commands, in processes that lack what Windows lacks. A simulation: Windows runs no test."""

import os
import signal
import subprocess
import sys

import pytest
from support import PATIENCE, ROOT

from dataflow.worker import heartbeat

# As `sitecustomize`, it reaches the processes that a command starts too.
LIKE_WINDOWS = """
import asyncio, concurrent.futures.thread, os, select, signal, subprocess, sys, tempfile, time

def unsupported(*args):
    raise NotImplementedError

asyncio.SelectorEventLoop.add_signal_handler = unsupported
asyncio.SelectorEventLoop.remove_signal_handler = unsupported
for module, names in {
    os: "fork register_at_fork getuid geteuid getpgid killpg setsid sched_getaffinity "
        "sysconf fchmod fdatasync pread pwrite nice getloadavg O_DIRECTORY O_NOFOLLOW O_NONBLOCK",
    signal: "SIGHUP SIGQUIT SIGALRM SIGUSR1 SIGPIPE SIGSTOP SIGCONT SIGWINCH alarm setitimer "
        "pthread_kill pthread_sigmask pause siginterrupt",
    time: "clock_gettime pthread_getcpuclockid tzset",
}.items():
    for name in names.split():
        vars(module).pop(name, None)
sys.modules.update(dict.fromkeys("fcntl grp pty pwd resource termios tty".split()))

os.O_TEMPORARY, temporary, real_open, real_close = 1 << 30, {}, os.open, os.close

def open_file(path, flags, *args, **options):
    descriptor = real_open(path, flags & ~os.O_TEMPORARY, *args, **options)
    temporary.update({descriptor: path} if flags & os.O_TEMPORARY else {})
    return descriptor

def close_file(descriptor):
    if descriptor in temporary:
        os.unlink(temporary.pop(descriptor))
    real_close(descriptor)

os.open, os.close = open_file, close_file
import dataflow.forks, dataflow.storage.checkpoints
platform, sys.platform = sys.platform, "win32"  # Only this module can be told so.
import dataflow.storage.checkpoints.locks
sys.platform = platform
"""
JOBS = """
import signal
import dataflow as df

@df.function
def halve(x):
    while x > 1:
        x /= 2
    return x

@df.function
def count():
    i = 0
    while i >= 0:
        i += 1
        if i == 1000:
            signal.raise_signal(signal.SIGINT)

def greet():
    return "\\u03b1\\u03b2"

if __name__ == "__main__":
    print(halve(8.0))
"""

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="simulates Windows")


@pytest.fixture
def dataflow(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(LIKE_WINDOWS)
    (tmp_path / "jobs.py").write_text(JOBS)
    # Output that is redirected has the system's code page there.
    settings = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}", "PYTHONIOENCODING": "cp1252"}

    def run(line, code=0):
        done = subprocess.run(
            [sys.executable, "-c", "from dataflow.cli import app; app()", *line.split()],
            cwd=tmp_path,
            env=os.environ | settings,
            capture_output=True,
            encoding="cp1252",
            timeout=3 * PATIENCE,
        )
        assert done.returncode == code and "Traceback" not in done.stderr, done.stderr
        return done.stdout.strip() or done.stderr

    return run


def test_a_run_and_the_views_of_its_log(dataflow):
    assert dataflow("run jobs:halve 12.0 --checkpoint saved --log log") == "0.75"
    assert "halve" in dataflow("monitor log")
    assert "report.html" in dataflow("report log")
    assert "halve" in dataflow("inspect jobs:halve 12.0")
    assert dataflow("watch jobs.py") == "1.0"


def test_ctrl_c_stops_a_run(dataflow):
    assert "Stopped." in dataflow("run jobs:count", code=130)


def test_a_worker_and_a_result_that_the_code_page_lacks(dataflow):
    job = dataflow("submit jobs:greet")
    dataflow("worker --until-empty")
    assert "done" in dataflow("jobs")
    assert dataflow(f"result {job}") == r"\u03b1\u03b2"


def test_the_heartbeat_needs_no_select_no_ps_and_no_parent(tmp_path, monkeypatch):
    file, (reading, writing) = tmp_path / "beat", os.pipe()
    file.touch()
    beats = []

    def beat(path):
        beats.append(path)
        if len(beats) == 2:
            os.close(writing)  # The worker has died.

    with open(reading) as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(sys, "stdin", pipe)
        patch.setattr(os, "utime", beat)
        patch.setattr(signal, "signal", lambda *_: None)
        patch.setattr(subprocess, "run", None)
        patch.setattr(heartbeat, "INTERVAL", 0.001)
        heartbeat._beat_for(str(file), -1)
    assert len(beats) >= 2 and not file.exists()
