import logging
import os

import numpy as np
import pytest
import structlog
from support import count_to, events_of, named

import dataflow as df
from dataflow.ops.stopping import Stopped
from dataflow.scheduler.telemetry.emission import Emitter
from dataflow.scheduler.telemetry.sampling import RunSampler, Sampler


def halve(x):
    return df.while_loop(
        lambda s: (s["x"].max() > 1) & (s["err"] != 0),
        lambda s: {"x": s["x"] / 2, "err": s["err"] * 0},
        {"x": x, "err": np.inf},
    )


def test_a_loops_events(tmp_path, fuse):
    events = events_of(tmp_path, halve, np.array([1.0, 8.0]), fuse=fuse)
    events = [event for event in events if event["event"] != "loop.forecast"]
    assert [event["event"] for event in events] == [
        *("run.started", "frame.entered", *["loop.iteration"] * 4, "frame.exited", "run.finished")
    ]
    assert all({"timestamp", "level"} < event.keys() and event["version"] == 1 for event in events)
    assert len({event["run_id"] for event in events}) == 1
    entered, first, second, *_, exited, finished = events[1:]
    assert entered["source"] == f"{__file__}:{halve.__code__.co_firstlineno + 1}"
    assert first["comparisons"] == [
        {"left": 8.0, "op": ">", "right": 1, "dtype": "float64"},
        {"left": "inf", "op": "!=", "right": 0, "dtype": "float"},
    ]
    assert second["variables"]["x"]["values"] == [0.5, 4.0]
    assert second["variables"]["err"] == {"dtype": "float", "value": "nan"}
    assert first["digest"] != second["digest"]
    assert (exited["frame"], exited["iterations"], exited["reason"]) == (
        "halve",
        3,
        "condition_false",
    )
    assert exited["firings"] == dict(  # noqa: C408
        Enter=2, Merge=8, Switch=8, LoopCond=4, NextIteration=6, Exit=2
    )
    assert (finished["status"], finished["error"]) == ("done", None)


@pytest.mark.parametrize(("cap", "reason"), [(2, "max_iterations"), (3, "condition_false")])
def test_a_cap_says_so(cap, reason, tmp_path, fuse):
    function = lambda: df.while_loop(lambda i: i < 3, lambda i: i + 1, 0, max_iterations=cap)  # noqa: E731
    assert named(events_of(tmp_path, function, fuse=fuse), "frame.exited")[0]["reason"] == reason


def test_sampling_keeps_the_log_short_and_the_counts_exact(tmp_path):
    counter = df.ControlFlowCounter()

    def function():
        return df.while_loop(lambda i: i < 50_000, lambda i: i + count_to(2) // 2, 0, name="outer")

    events = events_of(tmp_path, function, listeners=[counter])
    assert len(events) < 600
    assert len(named(events, "frame.entered")) == len(named(events, "frame.exited"))
    assert counter.by_name["outer/count/nextiteration_0"] == 100_000
    assert counter.by_kind["LoopCond"] == 50_001 + 150_000
    inner = named(events, "frame.entered")[3]
    assert (inner["parent"], inner["parent_iteration"], inner["depth"]) == ("outer", 2, 2)


def test_a_log_is_appended_to(tmp_path):
    for _ in range(2):
        df.run(abs, 1, log=str(tmp_path / "log"))
    assert len((tmp_path / "log").read_text().splitlines()) == 4


def test_a_structlog_logger_gets_the_events():
    capture = structlog.testing.LogCapture()
    df.run(count_to, 1, log=structlog.wrap_logger(None, processors=[capture]))
    assert named(capture.entries, "frame.exited")[0]["iterations"] == 1


def test_only_warnings_are_shown_by_default(capsys, caplog):
    caplog.set_level(logging.DEBUG, "dataflow")
    df.run(count_to, 5)
    assert caplog.messages == []
    with pytest.raises(df.RunawayLoopError):
        df.run(lambda: df.while_loop(lambda x: x, lambda x: x, True, name="stuck"))
    assert "stuck will never end" in caplog.text
    assert capsys.readouterr().out == ""
    assert not structlog.is_configured()


class Recorder(df.Listener):
    def __init__(self):
        self.calls = []

    def run_started(self, run):
        self.calls.append(("started", run.status))

    def run_finished(self, run):
        self.calls.append(("finished", run.status))

    def before_op(self, op):
        self.calls.append((op.kind, op.frame, op.iteration, op.inputs))

    def after_op(self, op, result):
        self.calls.append(result)


def test_a_listener_sees_every_op():
    recorder = Recorder()
    df.run(lambda: -count_to(1), listeners=[recorder], threads=1)
    assert recorder.calls == [
        ("started", "running"),
        *(("operator.lt", "count", 0, (0,)), True, ("operator.add", "count", 0, (0,)), 1),
        *(("operator.lt", "count", 1, (1,)), False, ("operator.neg", None, 0, (1,)), -1),
        ("finished", "done"),
    ]


def test_a_raising_listener_or_log_fails_no_run_and_is_reported_once(caplog):
    recorder = Recorder()
    recorder.calls = None
    broken = structlog.wrap_logger(None, processors=[lambda *_: 1 / 0])
    assert df.run(count_to, 5, listeners=[recorder], log=broken) == 5
    assert len(caplog.records) == 2


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_fails_no_run_and_is_reported_once(caplog):
    assert df.run(count_to, 500, log="/dev/full") == 500
    assert len(caplog.records) == 1 and "No space left" in caplog.text


async def test_the_log_follows_its_path_through_rotation(tmp_path):
    path = tmp_path / "log"
    async with df.Session(log=path) as session:
        await session.run(abs, 1)
        path.rename(tmp_path / "log.1")
        await session.run(abs, 1)
    assert len(path.read_text().splitlines()) == 2


def test_a_loop_that_is_stopped_while_it_is_described_has_no_exit_without_an_entry():
    class Interrupted(Sampler):
        @property
        def description(self):
            raise Stopped

    emitted = []
    run = RunSampler(Emitter("run", [emitted.append], lambda event: None), None, detailed=True)
    sampler = Interrupted(run, "loop", 0, None, 0)
    run.live[sampler] = None
    with pytest.raises(Stopped):
        sampler.announce()
    run.close_all("cancelled", None)
    assert emitted == []
