"""`dataflow watch`, on programs that know nothing of it."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest
from support import PATIENCE, named, read_log

WATCH = [sys.executable, "-c", "from dataflow.cli import app; app()", "watch"]

ECHO = """
import atexit, pickle, sys
import neighbor

class Point: ...

atexit.register(print, "at exit")
print(__name__, __file__, sys.argv, neighbor.NAME, input())
print(type(pickle.loads(pickle.dumps(Point()))))
print("complaint", file=sys.stderr)
{}
"""

ENDLESS = """
import threading, time

def spin():
    try:
        k = 0
        while True:
            if k == 1000:
                print("started", flush=True)
            k += 1
    finally:
        print("cleaned up", flush=True)

def sleep():
    try:
        print("started", flush=True)
        time.sleep(600)
    finally:
        print("cleaned up", flush=True)

def spin_in_a_thread():
    thread = threading.Thread(target=spin)
    thread.start()
    thread.join()

{}()
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "code").mkdir()
    (tmp_path / "code/neighbor.py").write_text("NAME = 'neighbor'")


def script(text):
    with open("code/script.py", "w") as file:
        file.write(text)
    return "code/script.py"


def outcome(*command, **options):
    done = subprocess.run(
        command, input="typed\n", capture_output=True, text=True, timeout=PATIENCE, **options
    )
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize("ending", ["", "sys.exit(7)", "sys.exit('why')", "1 / 0", "def ("])
def test_a_program_runs_as_under_python(ending):
    call = script(ECHO.format(ending)), "--timeout", "-m", "a b"
    assert outcome(*WATCH, *call) == outcome(sys.executable, *call)


def test_so_does_a_module():
    script("import sys\nprint(__name__, sys.argv[1:])\nsys.exit(3)")
    expected = 3, "__main__ ['x']\n", ""
    assert outcome(*WATCH, "-m", "script", "x", cwd="code") == expected


@pytest.mark.parametrize("target", [["absent.py"], ["-m", "absent"], ["-m", "absent.inner"]])
def test_a_missing_program_is_named(target):
    status, _, errors = outcome(*WATCH, *target)
    assert status != 0 and "absent" in errors and "Traceback" not in errors


@pytest.mark.parametrize("function", ["spin", "spin_in_a_thread"])
def test_a_budget_stops_it_with_a_report_and_a_log(function, tmp_path):
    path = script(ENDLESS.format(function))
    status, output, errors = outcome(*WATCH, "--budget", "5000", "--log", "log.jsonl", path)
    assert (status, output) == (1, "started\ncleaned up\n")
    assert "script.py:7" in errors and "while True:" in errors and "Traceback" not in errors
    events = read_log(tmp_path / "log.jsonl")
    assert [(x["frame"], x["reason"]) for x in named(events, "frame.exited")] == [
        ("spin", "budget")
    ]
    assert events[-1]["status"] == "runaway"


@pytest.mark.parametrize("function", ["spin", "sleep"])
def test_a_timeout_stops_it(function):
    status, output, errors = outcome(*WATCH, "--timeout", "0.5", script(ENDLESS.format(function)))
    assert (status, output) == (1, "started\ncleaned up\n") and "timeout of 0.5 s" in errors


@contextlib.contextmanager
def started(*command, **streams):
    with subprocess.Popen(command, text=True, stdout=subprocess.PIPE, **streams) as process:
        try:
            assert process.stdout.readline() == "started\n"
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("function", ["spin", "sleep"])
@pytest.mark.parametrize(
    ("number", "name"), [(signal.SIGINT, "Ctrl-C"), (signal.SIGTERM, "SIGTERM")]
)
def test_so_does_a_signal(function, number, name):
    with started(*WATCH, script(ENDLESS.format(function)), stderr=subprocess.PIPE) as process:
        process.send_signal(number)
        try:
            process.wait(PATIENCE / 2)
        except subprocess.TimeoutExpired:  # Python itself misses one that comes as a sleep begins.
            process.send_signal(number)
        output, errors = process.communicate(timeout=PATIENCE)
    assert (process.returncode, output) == (128 + number, "cleaned up\n") and name in errors


def test_a_terminal_gets_a_table_and_then_its_whole_screen_back(monkeypatch):
    termios = pytest.importorskip("termios")
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    path, screen = script(ENDLESS.format("spin")), b""
    with started(*WATCH, "--timeout", str(PATIENCE), path, stderr=theirs) as process:
        os.close(theirs)
        while b"(observed)" not in screen:
            screen += os.read(ours, 4096)
        process.terminate()
        while b"SIGTERM" not in screen:
            screen += os.read(ours, 4096)
    os.close(ours)
    assert screen.rindex(b"\x1b[r") > screen.rindex(b"\x1b[1;")


FAILING = """
import atexit, pathlib

def wait_for(event):
    while event not in pathlib.Path("log.jsonl").read_text():
        pass

atexit.register(wait_for, "frame.exited")
while True:
    if "frame.entered" in pathlib.Path("log.jsonl").read_text():
        raise {}
"""


@pytest.mark.parametrize(
    ("error", "reason"), [("ValueError", "error"), ("KeyboardInterrupt", "cancelled")]
)
def test_a_loop_that_fails_is_not_logged_as_done_when_the_exit_is_slow(error, reason, tmp_path):
    outcome(*WATCH, "--log", "log.jsonl", script(FAILING.format(error)))
    assert [x["reason"] for x in named(read_log(tmp_path / "log.jsonl"), "frame.exited")] == [
        reason
    ]


@pytest.mark.parametrize(
    "text",
    [
        "import threading\nprint(threading.active_count(), len(threading.enumerate()))",
        "print(__cached__, type(__loader__), type(__builtins__))",
        "import secrets\nprint(secrets.OWN)",
        "def deep(n):\n    return n and deep(n - 1)\nprint(deep(990))",
    ],
)
def test_a_program_sees_nothing_of_the_watcher(text):
    with open("code/secrets.py", "w") as file:
        file.write("OWN = True")
    assert outcome(*WATCH, script(text)) == outcome(sys.executable, script(text))


def test_a_program_with_a_run_of_its_own_is_stopped_quietly():
    text = "import dataflow as df\ndf.run(lambda: df.while_loop(lambda i: i > 0, abs, 1.5), "
    text += "watch=df.Watch(stop_on='never'))"
    status, _, errors = outcome(*WATCH, "--timeout", "2", script(text))
    assert status == 1 and "script.py:2" in errors and "Traceback" not in errors
