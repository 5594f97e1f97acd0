"""A run's name and its caller's structlog context are in each of its events."""

import asyncio
import json
import re
import uuid
from pathlib import Path

import pytest
import structlog
from structlog.contextvars import bound_contextvars

import dataflow as df
from dataflow import events


def halve(x):
    return df.while_loop(lambda x: x > 1, lambda x: x / 2, x)


def forever(x):
    return df.while_loop(lambda x: x > 0, lambda x: x * 1.0, x)


def logged(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


async def test_requests_that_overlap_keep_their_own_labels(tmp_path):
    async def handle(session, request_id):
        with bound_contextvars(request_id=request_id):
            run = session.start(halve, 1e6, name=f"solve {request_id}")
        return run.id, [event async for event in run]

    async with df.Session(log=tmp_path / "log") as session:
        runs = await asyncio.gather(*(handle(session, x) for x in "abc"))
    for request_id, (run_id, seen) in zip("abc", runs, strict=True):
        stored = [event for event in logged(tmp_path / "log") if event["run_id"] == run_id]
        assert len(stored) == len(seen) > 5
        assert {(x["name"], x["request_id"]) for x in stored + seen} == {
            (f"solve {request_id}", request_id)
        }


def test_the_blocking_form_takes_the_context_of_its_callers_thread(tmp_path):
    with bound_contextvars(user="ada"), pytest.raises(df.RunawayLoopError):
        df.run(forever, 1.0, log=tmp_path / "log")
    stored = logged(tmp_path / "log")
    assert "loop.runaway" in {event["event"] for event in stored}
    assert all(event["user"] == "ada" and "name" not in event for event in stored)


async def test_a_streams_runs_share_its_name(tmp_path):
    async with df.Session(log=tmp_path / "log") as session:
        assert [x async for x in session.stream(halve, [2.0, 3.0], name="feed")] == [1.0, 0.75]
    assert {event["name"] for event in logged(tmp_path / "log")} == {"feed"}


def test_any_value_is_logged_as_strict_json(tmp_path):
    ring = []
    ring.append(ring)
    identity = uuid.UUID(int=7)
    with bound_contextvars(trace=identity, load=float("inf"), ring=ring, tags={"a": (1, 2)}):
        df.run(halve, 4.0, log=tmp_path / "log")
    last = logged(tmp_path / "log")[-1]
    assert (last["trace"], last["load"], last["ring"]) == (str(identity), "inf", "<list>")
    assert last["tags"] == {"a": [1, 2]}


def test_a_variable_cannot_pass_for_one_of_our_fields():
    clashing = dict.fromkeys(["event", "frame", "heartbeat", "run_id", "name", "self"], "mine")
    capture = structlog.testing.LogCapture()
    with bound_contextvars(**clashing), pytest.raises(df.RunawayLoopError):
        df.run(forever, 1.0, log=structlog.wrap_logger(None, [capture]))
    seen = capture.entries
    assert seen[0]["event"] == "run.started"
    assert "frame" not in seen[0]
    assert all(event[f"{key}_"] == "mine" for event in seen for key in clashing)


def test_every_documented_field_is_reserved():
    page = (Path(__file__).parents[2] / "docs/events.md").read_text()
    first_cells = re.findall(r"^\| (`[^|.]+`) \|", page, re.MULTILINE)
    documented = {name for cell in first_cells for name in re.findall(r"`(\w+)`", cell)}
    assert len(documented) > 20
    assert documented <= events.FIELDS


@pytest.mark.parametrize(
    ("name", "error"), [(3, TypeError), ("", ValueError), ("x" * 201, ValueError)]
)
def test_a_name_is_short_text(name, error):
    with pytest.raises(error, match="name must"):
        df.run(halve, 4.0, name=name)
