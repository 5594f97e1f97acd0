"""Native loops can be stopped, watched and saved, and their code is found again."""

import asyncio
import importlib.util
import subprocess
import sys
import threading

import pytest
from support import PATIENCE, events_of, first_event, named, read_log

import dataflow as df
from dataflow.backends.native import backend, library


@df.function
def orbit(modulus, steps):
    total = 0
    for start in range(2):
        x, left = start, steps
        while left != 0:
            x = (x * 5 + 3) % modulus
            left -= left > 0
        total += x
    return total


def count(n):
    return df.while_loop(lambda i: i < n, lambda i: i + 1, 0)


async def reach_inner_loop(run):
    while (await first_event(run, "native.started"))["frame"] == "orbit":
        pass


async def test_a_long_inner_loop_can_be_cancelled(eager):
    async with df.Session(native=True) as session:
        run = session.start(orbit, 1009, 10**15)
        await reach_inner_loop(run)
        run.cancel()
        with pytest.raises(asyncio.CancelledError):
            await run


async def test_a_long_inner_loop_resumes_from_a_checkpoint(eager, tmp_path):
    steps = 50_000_000
    async with df.Session(native=True) as session:
        run = session.start(orbit, 1024, steps, checkpoint=tmp_path)
        await reach_inner_loop(run)
        assert await run.save()
        run.cancel()
        with pytest.raises(asyncio.CancelledError):
            await run
        run = session.start(orbit, 1024, steps, checkpoint=tmp_path)
        await first_event(run, "checkpoint.resumed")
        assert await run == orbit(1024, steps % 1024)


async def test_waiting_for_the_compiler_can_be_cancelled(eager, monkeypatch):
    is_waiting = threading.Event()
    monkeypatch.setattr(library.Routine, "request", lambda _: is_waiting.set())
    async with df.Session(native=True) as session:
        run = session.start(lambda: df.while_loop(lambda i: i < 9, lambda i: i + 5, 0))
        assert await asyncio.to_thread(is_waiting.wait, PATIENCE)
    assert run.done()


def test_no_digest_matches_across_a_change_of_back_end(eager, tmp_path, monkeypatch):
    advance = backend.NativeBackend.advance
    monkeypatch.setattr(
        backend.NativeBackend, "advance", lambda self, it: advance(self, it) if it.iteration else 1
    )
    log = tmp_path / "events.jsonl"
    with pytest.raises(df.RunawayLoopError):
        df.run(lambda: df.while_loop(lambda i: i < 9, lambda i: i * i, 1), native=True, log=log)
    default, native, again = (e["digest"] for e in named(read_log(log), "loop.iteration")[:3])
    assert default != native == again


def test_a_cycle_is_proven(eager):
    with pytest.raises(df.RunawayLoopError) as raised:
        df.run(orbit, 1009, -1, native=True, timeout=3 * PATIENCE)
    assert raised.value.report.certainty == "proven"


@pytest.mark.parametrize(("fn", "args"), [(count, (10**9,)), (orbit, (1009, 10**9))])
def test_a_budget_is_exact(eager, fn, args):
    reports = []
    for native in (True, False):
        with pytest.raises(df.RunawayLoopError) as raised:
            df.run(fn, *args, native=native, watch=df.Watch(budget=12_345))
        reports.append((raised.value.report.frame, raised.value.report.iteration))
    assert reports[0] == reports[1]


def test_a_short_loop_is_not_compiled(tmp_path, monkeypatch):
    monkeypatch.setattr(backend, "HOT", PATIENCE)
    monkeypatch.setattr(backend, "HOT_IN_ALL", PATIENCE)
    monkeypatch.setattr(library.Routine, "request", lambda _: pytest.fail("It was compiled."))
    df.run(lambda: df.while_loop(lambda i: i > 0, lambda i: i - 7, 50), native=True)


def test_a_hot_loop_is_native_from_the_start_of_its_second_run(tmp_path, monkeypatch):
    monkeypatch.setattr(backend, "HOT", 0)
    for n in (1000, 2000):
        events = events_of(tmp_path, count, n, native=True)
    assert named(events, "native.started")[0]["iteration"] == 0
    assert named(events, "frame.exited")[0]["iterations"] == 2000


def test_code_is_found_on_disk_unless_it_is_damaged_or_not_private(eager, tmp_path, monkeypatch):
    sources = []
    routine_for = backend.routine_for
    monkeypatch.setattr(backend, "routine_for", lambda s: sources.append(s) or routine_for(s))
    df.run(count, 1000, native=True)
    folder = library.cache_folder(create=False)
    assert library.Routine(sources[0]).is_from_disk

    folder.chmod(0o777)
    assert library.Routine(sources[0]).function is None
    folder.chmod(0o700)
    for path in folder.iterdir():
        path.write_bytes(path.read_bytes()[:-1])
    assert library.Routine(sources[0]).function is None


def test_a_home_that_cannot_be_written_is_no_obstacle(eager, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    events = events_of(
        tmp_path, lambda: df.while_loop(lambda i: i < 9, lambda i: i + 3, 0), native=True
    )
    assert named(events, "native.started")


def test_a_compiler_that_cannot_start_leaves_the_default_path(eager, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    events = events_of(
        tmp_path, lambda: df.while_loop(lambda i: i < 9, lambda i: i + 4, 0), native=True
    )
    assert "could not be started" in named(events, "native.declined")[0]["reason"]


def test_a_missing_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ModuleNotFoundError, match=r"dataflow-frames\[native\]"):
        df.Session(native=True)


def test_other_sessions_do_not_import_it():
    code = "import sys, dataflow as df; df.run(lambda: 1); "
    code += "sys.exit('dataflow.backends.native' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
