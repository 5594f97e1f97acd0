"""The monitor and the report, on logs that other programs wrote."""

import gzip
import json
import math
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import PATIENCE
from typer.testing import CliRunner

from dataflow.cli import app
from dataflow.logs.files import opened
from dataflow.termination import logged

OPTIONS = ("--iteration", "step", "--value", "loss")
STEPS = range(100)
NEEDED = math.log(1e-6) / math.log(0.95) - 99


def dataflow(*args, **options):
    return CliRunner().invoke(app, [*map(str, args)], **options)


def loops(*args, **options):
    result = dataflow("monitor", "--json", *args, **options)
    assert result.exit_code in (0, 1), result.output
    return [json.loads(line) for line in result.stdout.splitlines()]


def summary(*args):
    return [(x["frame"], x["iterations"], x["reason"], x["cause"]) for x in loops(*args)]


@pytest.fixture
def write(tmp_path):
    def write(lines, name="train.log"):
        texts = (x if isinstance(x, str) else json.dumps(x) for x in lines)
        (tmp_path / name).write_text("".join(f"{text}\n" for text in texts))
        return tmp_path / name

    return write


def decay(steps=STEPS, rate=0.95, **more):
    return [{"step": k, "loss": rate**k, **more} for k in steps]


@pytest.mark.parametrize(
    "line",
    [
        '{{"step": {}, "loss": {}}}',
        '{{"step": "{}", "loss": " {}"}}',
        'pod-1 | INFO {{"loss": {1}, "event": "trained", "step": {0}.0}}\r',
        'level=info msg="loss=7 step=3, said he" step={} loss={}',
        "INFO: step={}, loss={}, lr=0.1",
        "step={},loss={};lr=0.1|note=",
        "note= step={:4d} loss={:24.15e}",
        "[step={}/100] (lr=0.1 loss={})",
        " 5%|#| 5/100 [00:01<00:20, 9it/s, step={}, loss={}]",
        "step={} loss=tensor({}, device='cuda:0', grad_fn=<MeanBackward0>)",
        "step={} loss=np.float64({})",
        "step={} loss={} (best loss=0.5 at step=3)",
        "\x1b[36mstep\x1b[0m=\x1b[35m{}\x1b[0m \x1b[36mloss\x1b[0m=\x1b[35m{}\x1b[0m",
        'step={} metrics {{"loss": {}}}',
        '{{"level": "info", "message": "step={} loss={}"}}',
        '{{"log": "{{\\"step\\": {}, \\"loss\\": {}}}\\n", "stream": "stdout"}}',
        "event='it went' step={} loss='{}' config={{\"a\": 1}}",
    ],
)
def test_each_way_of_writing_a_line_gives_one_forecast(write, line):
    log = write(["starting", *(line.format(k, 0.95**k) for k in STEPS), '{"step": 1'])
    (loop,) = loops(log, *OPTIONS, "--target", 1e-6)
    assert (loop["frame"], loop["iterations"], loop["cause"]) == ("loss", 99, None)
    assert loop["forecast"]["iterations_left"] == pytest.approx(NEEDED, abs=1)
    assert loop["forecast"]["seconds_left"] is None


@pytest.mark.parametrize("record", [lambda x: {"eval": {"top.1": x}}, lambda x: {"eval.top.1": x}])
def test_a_nested_field_may_rise_to_its_target(write, record):
    log = write({"at": {"epoch": k / 4}, **record(k / 200)} for k in STEPS)
    (loop,) = loops(log, "--iteration", "at.epoch", "--value", "eval.top.1", "--target", 0.9)
    assert loop["iterations"] == 24.75
    assert loop["forecast"]["iterations_left"] == 20


@pytest.mark.parametrize(
    "line",
    [
        lambda k: f'{{"ts": {1_700_000_000 + 2 * k}, "step": {k}, "loss": {0.95**k}}}',
        lambda k: f"time={1_700_000_000_000 + 2000 * k} step={k} loss={0.95**k}",
        lambda k: (
            f"2020-01-01 00:{k // 30:02}:{k % 30 * 2:02},500 time=0.1 step={k} loss={0.95**k}"
        ),
    ],
)
def test_times_give_a_forecast_in_seconds_and_an_old_log_is_no_failure(write, line):
    (loop,) = loops(write(map(line, STEPS)), *OPTIONS, "--target", 1e-6)
    assert loop["forecast"]["seconds_left"] == pytest.approx(2 * NEEDED, abs=2)
    assert (loop["elapsed"], loop["reason"]) == (198, None)


def test_some_lines_may_lack_a_time(write):
    log = write(x | ({"ts": 1e9 + x["step"]} if 0 < x["step"] < 99 else {}) for x in decay())
    assert loops(log, *OPTIONS)[0]["elapsed"] == 97


def test_a_counter_that_starts_again_begins_a_new_loop(write):
    late = [*range(10), 11, 10, 12, 12, 13]
    log = write([*decay(range(300)), *decay(range(50)), *decay(range(30, 60)), *decay(late)])
    assert summary(log, *OPTIONS, "--target", 1e-6) == [
        ("loss", 299, "condition_false", None),
        ("loss", 49, "restarted", None),
        ("loss", 59, "restarted", None),
        ("loss", 13, None, None),
    ]


def test_each_value_of_by_is_a_frame(write):
    pairs = zip(decay(run="good"), decay(rate=1.2, run=7), strict=True)
    log = write(line for pair in pairs for line in pair)
    assert summary(log, *OPTIONS, "--by", "run") == [
        ("7", 99, None, "diverging"),
        ("good", 99, None, None),
    ]
    assert dataflow("monitor", log, *OPTIONS, "--by", "run").exit_code == 1
    assert "with --by" in dataflow("monitor", log, *OPTIONS).stdout


def test_rotated_files_are_one_loop_and_other_runs_are_not(write, tmp_path):
    new, old = write(decay(range(50, 100))), tmp_path / "train.log.1.gz"
    old.write_bytes(gzip.compress(write(decay(range(50)), "plain").read_bytes()))
    assert summary(new, old, *OPTIONS) == [("loss", 99, None, None)]
    assert [x["iterations"] for x in loops(write(decay(), "a"), write(decay(), "b"), *OPTIONS)] == [
        99,
        99,
    ]


def test_a_run_that_starts_further_on_does_not_hide_another_that_failed(write):
    failed = write([*decay(range(40)), {"step": 40, "loss": "nan"}], "a")
    assert summary(failed, write(decay(range(100, 200)), "b"), *OPTIONS) == [
        ("loss", 40, None, "nan_or_infinity"),
        ("loss", 199, None, None),
    ]


def test_names_and_values_keep_their_own_punctuation(write):
    runs = "lr=1,size=2", "lr=1,size=3"
    log = write(f"run={run} step={k} layer[0].norm(max)=1" for k in STEPS for run in runs)
    found = summary(log, "--iteration", "step", "--value", "layer[0].norm(max)", "--by", "run")
    assert found == [(run, 99, None, None) for run in runs]


def test_logs_of_one_name_are_told_apart_by_their_folders(write, tmp_path):
    for folder in ("first", "second"):
        (tmp_path / folder).mkdir()
    logs = [write(decay(), f"{folder}/train.log") for folder in ("first", "second")]
    rows = dataflow("monitor", *logs, write(decay(), "other.log"), *OPTIONS).stdout.splitlines()
    labels = [Path(row.split()[0]).as_posix() for row in rows[2:5]]
    assert labels == ["first/train.log", "other.log", "second/train.log"]


def test_a_counter_may_group_its_thousands_and_a_value_may_not(write):
    log = write(f"step={100 * k:,} loss={0.95**k} other=1,250" for k in STEPS)
    assert summary(log, *OPTIONS) == [("loss", 9900, None, None)]
    assert dataflow("monitor", log, "--iteration", "step", "--value", "other").exit_code == 2


@pytest.mark.parametrize("text", ["-nan(ind)", "1.#QNAN0", "-1.#INF", "tensor(nan)", "    nan"])
def test_each_way_of_writing_nan_is_a_suspicion(write, text):
    log = write([*decay(), f"step=100 loss={text}"])
    assert summary(log, *OPTIONS) == [("loss", 100, None, "nan_or_infinity")]


def test_a_byte_order_mark_is_dropped_even_if_it_comes_late(write):
    path = write([])
    with opened([str(path)]) as [log]:
        assert not [*log.lines(more_to_come=True)]
        path.write_bytes("\ufeffstep=7 loss=1\r\n".encode())
        assert [*log.lines(more_to_come=True)] == ["step=7 loss=1\n"]
    assert summary(path, *OPTIONS) == [("loss", 7, None, None)]


def test_a_log_in_utf_16_is_refused_with_the_cause(write):
    path = write([])
    path.write_text("step=7 loss=1\n", encoding="utf-16")
    result = dataflow("monitor", path, *OPTIONS)
    assert result.exit_code == 2 and "UTF-8" in result.stderr


def test_the_longest_silent_loop_makes_room(write, monkeypatch):
    monkeypatch.setattr(logged, "MAX_LIVE", 2)
    log = write({"step": k, "loss": 1, "run": run} for k, run in enumerate("abac"))
    ended = [x[::2] for x in summary(log, *OPTIONS, "--by", "run")]
    assert ended == [("b", "fell_silent"), ("a", None), ("c", None)]


def test_a_log_without_our_events_gets_a_suggestion_that_works(write):
    log = write({"ts": 1e9 + k, "lr": 0.1, "n": k, "m": {"err": f"{0.9**k}"}} for k in STEPS)
    result = dataflow("monitor", log)
    assert result.exit_code == 2 and "ts, lr, n, m.err" in result.stderr
    options = result.stderr.partition("try ")[2].partition(". Add")[0].split()
    assert summary(log, *options) == [("m.err", 99, None, None)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--value", "loss"], "both --iteration and --value"),
        (["--target", "1"], "both --iteration and --value"),
        ([*OPTIONS, "--target", "nan"], "finite"),
        (["--iteration", "step", "--value", "los"], "no field los, only step, loss, top"),
        ([*OPTIONS, "--by", "run"], "no field run"),
        (
            ["--iteration", "step", "--value", "top"],
            'top is no usable number in 100 lines, such as "9%"',
        ),
    ],
)
def test_wrong_options_are_named(write, options, message):
    result = dataflow("monitor", write(decay(top="9%")), *options)
    assert result.exit_code == 2 and message in result.stderr


def test_values_that_became_null_are_told(write):
    log = write([*decay(), *({"step": k, "loss": None} for k in (100, 101))])
    assert "in 2 lines, such as null" in dataflow("monitor", log, *OPTIONS).stdout


def test_the_page_plots_the_value_and_keeps_text_as_text(write, tmp_path):
    log, page = write(decay(rate=1.2, run="<img src=x>\x1b[2J")), tmp_path / "page.html"
    assert dataflow("report", log, "-o", page, *OPTIONS, "--by", "run").exit_code == 0
    html = page.read_text()
    assert "<img" not in html and "is diverging" in html and html.count("<circle") == 100
    assert "\x1b[2J" not in dataflow("monitor", log, *OPTIONS, "--by", "run").stdout


def test_following_sees_a_loop_go_wrong(write):
    log = write(decay())
    command = [sys.executable, "-c", "from dataflow.cli import app; app()", "monitor", "-f"]
    with subprocess.Popen([*command, log, *OPTIONS], stdout=subprocess.PIPE, text=True) as monitor:
        try:
            assert any("falling" in line for line in monitor.stdout)
            with log.open("a") as file:
                file.write('{"step": 100, "loss": NaN}\n')
            assert any("suspected: NaN or infinity" in line for line in monitor.stdout)
        finally:
            monitor.send_signal(signal.SIGTERM)
        monitor.communicate(timeout=PATIENCE)
    assert monitor.returncode == 1
