"""`examples/service.py`, through a real server."""

import json
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request

import pytest
from support import PATIENCE, ROOT

OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Service:
    def __init__(self, port, log):
        self.port, self.log = port, log

    def solve(self, query):
        return OPENER.open(f"http://127.0.0.1:{self.port}/solve?{query}", timeout=PATIENCE)

    def events_of(self, request_id):
        """Once its run has ended."""
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            lines = self.log.read_text().split("\n")[:-1]
            events = [x for x in map(json.loads, lines) if x["request_id"] == request_id]
            if events and events[-1]["event"] == "run.finished":
                return events
            time.sleep(0.01)
        pytest.fail("The run goes on.")


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    log = tmp_path_factory.mktemp("service") / "events.jsonl"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, ROOT / "examples/service.py", f"--port={port}", f"--log={log}"]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as server:
        try:
            assert any("running on" in line for line in server.stderr)
            yield Service(port, log)
        finally:
            server.terminate()
        assert "Traceback" not in server.communicate(timeout=PATIENCE)[1]


def test_a_request_is_answered_and_its_id_leads_to_its_loop(service):
    with service.solve("size=1&seconds=60") as answer:
        last = json.loads(answer.readlines()[-1])
    assert last == {"status": "done", "residual": 0, "middle_row": [1 / 16]}
    events = service.events_of(answer.headers["X-Request-ID"])
    assert {x["name"] for x in events} == {"plate 1"}
    assert [x["frame"] for x in events if x["event"] == "frame.entered"] == ["relax"]


def test_the_deadline_gives_the_best_so_far_and_nothing_of_the_server(service):
    with service.solve("size=400&seconds=2") as answer:
        text = answer.read().decode()
    *progress, last = map(json.loads, text.splitlines())
    assert progress and {x["status"] for x in progress} == {"running"}
    assert last["status"] == "deadline" and len(last["middle_row"]) == 400
    assert last["residual"] < 1 and last["residual"] <= progress[-1]["residual"] + 1e-9
    assert not any(word in text for word in ("/", ".py", "while", "TOLERANCE"))


def test_a_client_that_leaves_cancels_its_run(service):
    with service.solve("size=400&seconds=600") as answer:
        assert json.loads(answer.readline())["status"] == "running"
    assert service.events_of(answer.headers["X-Request-ID"])[-1]["status"] == "cancelled"


def test_a_plate_that_is_too_large_is_refused(service):
    with pytest.raises(urllib.error.HTTPError, match="422"):
        service.solve("size=1000000")
