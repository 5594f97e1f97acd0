import contextlib
import gzip
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from html import unescape
from pathlib import Path

import numpy as np
import pytest
from support import PATIENCE, count_to, read_log

import dataflow as df

COMMAND = [sys.executable, "-c", "from dataflow.cli import app; app()"]
HOSTILE = "<img src=x onerror=alert(1)>[bold]\x1b[2J"
FORMAT_1 = Path(__file__).with_name("format_1.jsonl")


def dataflow(*args, **options):
    return subprocess.run([*COMMAND, *map(str, args)], capture_output=True, timeout=60, **options)


def verdicts(*args, **options):
    result = dataflow("monitor", "--json", *args, **options)
    keys = ("frame", "iterations", "reason", "certainty", "cause")
    return result.returncode, [
        tuple(json.loads(line)[k] for k in keys) for line in result.stdout.splitlines()
    ]


def stuck(path, name="stuck", start=1.0):
    with contextlib.suppress(df.RunawayLoopError):
        df.run(lambda: df.while_loop(lambda x: x != 0, lambda x: -x, start, name=name), log=path)


EXPECTED = [
    ("count", 50, "condition_false", None, None),
    ("stuck", 2, "runaway", "proven", "cycle"),
]


@pytest.fixture
def log(tmp_path):
    path = tmp_path / "events.jsonl"
    df.run(count_to, 50, log=path)
    stuck(path)
    return path


def test_exit_status(tmp_path):
    path = tmp_path / "log"
    df.run(count_to, 50, log=path)
    assert verdicts(path) == (0, EXPECTED[:1])
    stuck(path)
    assert verdicts(path) == verdicts("-", input=path.read_bytes()) == (1, EXPECTED)
    missing = dataflow("monitor", tmp_path / "missing", text=True)
    assert missing.returncode == 2 and "Cannot read" in missing.stderr


def test_a_log_of_format_1_keeps_opening():
    assert verdicts(FORMAT_1) == (1, EXPECTED)


NOISE = (
    b'plain text \xff\n{"event": "request", "run_id": 7}\n[1, 2]\n{"run_id": "'
    + b"x" * 3_000_000
    + b"\n"
)


@pytest.mark.parametrize(
    ("change", "skipped"),
    [
        (lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"), 0),
        (lambda data: data.replace(b"\n", b"\r").rstrip(), 0),
        (gzip.compress, 0),
        (lambda data: re.sub(rb"(?m)^\{", b"Dec 25 {host} app[7]: {", data), 0),
        (lambda data: NOISE + data.replace(b"\n", b"\n\nINFO hello\n", 1), 5),
        (lambda data: data[:-40], 1),
        (lambda data: data[:70] + data, 0),
        (lambda data: data.replace(b'"iteration": 3,', b'"iteration": "three",', 1), 1),
    ],
    ids=["bom-crlf", "cr", "gzip", "prefix", "mixed", "cut", "glued", "altered"],
)
def test_logs_as_they_really_are(log, change, skipped):
    log.write_bytes(change(log.read_bytes()))
    assert verdicts(log) == (1, EXPECTED)
    found = re.search(r"Skipped (\d+) line", dataflow("monitor", log, text=True).stdout)
    assert (int(found[1]) if found else 0) == skipped


def test_rotated_files_in_any_order_and_a_lost_start(log, tmp_path):
    lines = log.read_bytes().splitlines(keepends=True)
    (tmp_path / "old.gz").write_bytes(gzip.compress(b"".join(lines[:-4])))
    log.write_bytes(b"".join(lines[-4:]))
    assert verdicts(log, tmp_path / "old.gz") == (1, EXPECTED)
    assert verdicts(log) == (1, EXPECTED[1:])
    assert dataflow("report", log, "-o", tmp_path / "page.html").returncode == 0


def test_interleaved_processes(log):
    lines = log.read_text().splitlines(keepends=True)
    other = [line.replace('"run_id": "', '"run_id": "other') for line in lines]
    log.write_text("".join(a + b for a, b in zip(lines, other, strict=True)))
    assert verdicts(log) == (1, sorted(2 * EXPECTED))


def test_a_cut_gzip_file_gives_what_it_holds(log):
    log.write_bytes(gzip.compress(log.read_bytes())[:-6])
    assert "is cut or damaged" in dataflow("monitor", log, text=True).stdout


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: "", "no dataflow events"),
        (lambda text: "hello\n", "no dataflow events"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "Upgrade dataflow"),
    ],
)
def test_a_log_that_is_not_ours_says_so(log, change, message):
    log.write_text(change(log.read_text()))
    result = dataflow("monitor", log, text=True)
    assert result.returncode == 2 and message in result.stderr


def test_a_running_loop_has_a_forecast_until_its_process_vanishes(tmp_path):
    script = """
import asyncio, sys, dataflow as df

async def main():
    async with df.Session(log=sys.argv[1]) as session:
        run = session.start(lambda: df.while_loop(lambda i: i < 1e9, lambda i: i + 1, 0))
        async for event in run:
            if event["event"] == "loop.forecast":
                print(flush=True)

asyncio.run(main())
"""
    path = tmp_path / "log"
    with subprocess.Popen([sys.executable, "-c", script, path], stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        running = dataflow("monitor", path, text=True)
        child.kill()
    assert re.search(r"main +[\d,]+ +\d+% +rising +[\d,]+ more", running.stdout)
    assert verdicts(path)[1][0][2] == "process_vanished"


def test_a_silent_process_on_another_machine_has_vanished(log):
    events = [
        e | {"timestamp": "2020-01-01T00:00:00+00:00", "host": "elsewhere"} for e in read_log(log)
    ]
    log.write_text("".join(json.dumps(event) + "\n" for event in events[:5]))
    assert verdicts(log) == (0, [("count", 2, "process_vanished", None, None)])


@pytest.mark.parametrize("rotate", ["rename", "truncate"])
def test_following_across_rotation(log, rotate):
    command = [*COMMAND, "monitor", "--follow", "--json", log]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        frames = [json.loads(child.stdout.readline())["frame"] for _ in EXPECTED]
        log.rename(log.with_suffix(".1")) if rotate == "rename" else log.write_bytes(b"")
        df.run(lambda: count_to(1, "later"), log=log)
        frames.append(json.loads(child.stdout.readline())["frame"])
        child.send_signal(signal.SIGINT)
        assert (frames, child.wait(PATIENCE)) == (["count", "stuck", "later"], 1)


def test_patterns_across_runs(tmp_path):
    path = tmp_path / "log"
    for name in "ababc":
        stuck(path, name, np.nan)
    text = dataflow("monitor", path, text=True).stdout
    for finding in (
        "5 loops: 5 runaway.",
        "System-wide: 3 different loops",
        "Correlated: a and b failed together 2 times.",
        "Recurring: x was at fault in 2 of a's 2 failures.",
    ):
        assert finding in text


def test_a_name_stays_text_in_the_table(log):
    stuck(log, HOSTILE)
    text = dataflow("monitor", log, text=True).stdout
    assert "[bold]?[2J" in text and "\x1b" not in text


def test_the_page_never_replaces_its_log(log):
    before = log.read_bytes()
    assert dataflow("report", log, "-o", log).returncode == 2
    assert log.read_bytes() == before


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_page_in_a_browser(log, tmp_path):
    stuck(log, HOSTILE, np.nan)
    page = tmp_path / "page.html"
    assert dataflow("report", log, "-o", page).returncode == 0
    assert not re.search(r"<(script|link|img)|https?:", page.read_text())
    probe = """<script>document.title = JSON.stringify({
        images: document.images.length,
        bars: [...document.querySelectorAll("rect")].filter(r => r.getBBox().width > 0).length,
        curves: [...document.querySelectorAll(".left")].filter(p => p.getBBox().height > 99).length,
        names: [...document.querySelectorAll("h3")].map(h => h.textContent),
        overflows: document.documentElement.scrollWidth > innerWidth})</script>"""
    page.write_text(page.read_text() + probe)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom" + " --no-sandbox" * (
        os.geteuid() == 0
    )
    browser = ["chromium", *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    dom = subprocess.run(browser, capture_output=True, text=True, timeout=60).stdout
    assert json.loads(unescape(re.search("<title>(.*?)</title>", dom)[1])) == {
        "images": 0,
        "bars": 3,
        "curves": 2,
        "names": ["stuck", HOSTILE, "count"],
        "overflows": False,
    }


def test_a_trend_is_judged_without_the_start_or_the_logged_verdict(tmp_path):
    path, watch = tmp_path / "log", df.Watch(stop_on="suspected", grace=0)
    with pytest.raises(df.RunawayLoopError):
        df.run(lambda: df.while_loop(lambda i: i > 0, lambda i: i + 1, 1), log=path, watch=watch)
    samples = [e | {"elapsed": 5.0} for e in read_log(path) if e["event"] == "loop.iteration"]
    path.write_text("".join(json.dumps(event) + "\n" for event in samples))
    status, [(*_, certainty, cause)] = verdicts(path)
    assert (status, certainty, cause) == (1, "suspected", "moving_away")
