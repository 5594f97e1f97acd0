"""Runs on a real cluster of two worker processes."""

import asyncio
import dataclasses
import importlib.util
import os
import random
import signal
import subprocess
import sys
import threading
import time
from typing import NamedTuple

import numpy as np
import pytest
import scipy.sparse
from differential import programs
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import (
    PATIENCE,
    assert_identical,
    count_to,
    endless,
    first_event,
    named,
    read_log,
)
from textbook import CASES

import dataflow as df

distributed = pytest.importorskip("distributed")

SCALE = 1.0
ON_LOOPBACK = {
    "host": "127.0.0.1",
    "protocol": "tcp://",
    "dashboard_address": None,
    "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
}


@pytest.fixture(scope="module")
def client():
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **ON_LOOPBACK) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def run(client, tmp_path):
    """`df.run` on the cluster. `run.events` are those of the last call."""

    def run(fn, *args, timeout=PATIENCE, **options):
        log = tmp_path / "events.jsonl"
        log.unlink(missing_ok=True)
        try:
            return df.run(fn, *args, cluster=client, log=log, timeout=timeout, **options)
        finally:
            run.events = read_log(log)
            run.shipped = [event["part"] for event in named(run.events, "cluster.started")]
            run.reasons = " ".join(e["message"] for e in named(run.events, "cluster.local"))

    return run


def assert_workers_are_free(client):
    """Each has one thread, so a loop that went on would hold this up."""
    for worker in client.nthreads():
        client.submit(os.getpid, workers=[worker], pure=False).result(PATIENCE)


@df.op
def pid():
    return os.getpid()


@df.op
def meet(folder, own, other):
    """A barrier between two processes."""
    with open(os.path.join(folder, own), "w"):
        deadline = time.monotonic() + PATIENCE
    while not os.path.exists(os.path.join(folder, other)):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return os.getpid()


class State(NamedTuple):
    x: np.ndarray
    steps: int


def jacobi(a, b):
    def step(state):
        return State(state.x + (b - a @ state.x) / a.diagonal(), state.steps + 1)

    start = State(np.zeros_like(b), 0)
    return df.while_loop(lambda s: np.linalg.norm(b - a @ s.x) > 1e-9, step, start)


@df.function
def walk(x, rng, steps):
    history = []
    for k, weight in enumerate(np.linspace(1, 2, steps)):
        x += SCALE * weight * rng.normal(size=x.shape)
        history.append((k, x.sum()))
    return x, history


@df.function
def two_walks(x, y, first, second):
    head = x[:2]
    return walk(x, first, 5), walk(y, second, 7), head


@df.function
def total(n):
    result = 0
    for i in range(n):
        result += i * i % 7
    return result


A = np.diag([4.0, 5.0, 6.0]) + 0.5


@pytest.mark.parametrize("a", [A, np.asfortranarray(A), scipy.sparse.csr_array(A)])
def test_a_traced_function_and_its_graph_run_there_as_a_whole(run, a):
    b = np.arange(6.0)[::-2]
    for target in (jacobi, df.trace(jacobi, a, b)):
        assert_identical(run(target, a, b), jacobi(a, b))
        assert (run.shipped, run.reasons) == ([None], "")
    assert {event["run_id"] for event in run.events} == {run.events[0]["run_id"]}
    assert named(run.events, "frame.exited")[0]["iterations"] == jacobi(a, b).steps


def test_a_generator_advances_and_globals_are_current(run, monkeypatch, fuse):
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    x, ours, theirs = np.zeros(3), np.random.default_rng(0), np.random.default_rng(0)
    assert_identical(run(walk, x, ours, 4, fuse=fuse), walk(x.copy(), theirs, 4))
    assert (run.shipped, run.reasons) == ([None], "")
    assert ours.random() == theirs.random()
    assert not x.any()


async def test_textbook_algorithms_go_there_and_equal_their_direct_call(client, tmp_path):
    async with df.Session(cluster=client, log=tmp_path / "log") as session:
        calls = [(case.function, *case.arguments(large=False)) for case in CASES[::4]]
        runs = [session.run(df.trace(*call), *call[1:]) for call in calls]
        for case, result in zip(CASES[::4], await asyncio.gather(*runs), strict=True):
            assert_identical(result, case.function(*case.arguments(large=False)))
    assert [event["message"] for event in named(read_log(tmp_path / "log"), "cluster.local")] == []


def test_frames_write_through_aliases_and_are_counted(run):
    def arguments():
        return np.zeros(3), np.ones(4), np.random.default_rng(1), np.random.RandomState(2)

    here, there = df.ControlFlowCounter(), df.ControlFlowCounter()
    df.run(two_walks, *arguments(), listeners=[here])
    result = run(two_walks, *arguments(), listeners=[there])
    assert_identical(result, two_walks(*arguments()))
    assert (sorted(run.shipped), run.reasons) == (["walk", "walk_2"], "")
    assert np.shares_memory(result[0][0], result[2])
    assert there.by_name == here.by_name
    assert {e["frame"]: e["siblings"] for e in named(run.events, "frame.entered")} == {
        "walk": ["walk_2"],
        "walk_2": ["walk"],
    }


def test_a_result_may_be_an_argument_or_a_view_of_one(run):
    x = np.arange(24.0).reshape(2, 3, 4).transpose(1, 0, 2)
    same, view, first, second = run(lambda x: (x, x[1:], (y := x * 2), y.T), x)
    assert same is x and np.shares_memory(view, x) and np.shares_memory(first, second)
    assert first.strides == (x * 2).strides
    assert run.shipped == [None]


def test_independent_frames_run_at_once_in_two_other_processes(run, tmp_path):
    def loop(own, other):
        return df.while_loop(lambda p: p == 0, lambda _: meet(str(tmp_path), own, other), 0)

    pids = run(lambda: (loop("a", "b"), loop("b", "a")))
    assert len({*pids, os.getpid()}) == 3


async def test_every_way_to_name_a_cluster(client):
    address = client.scheduler.address
    async with distributed.Client(address, asynchronous=True, set_as_default=False) as other:
        for cluster in (address, other, client.cluster):
            async with df.Session(cluster=cluster) as session:
                assert await session.run(lambda: pid()) != os.getpid()
        assert other.status == "running"


def test_a_script_sends_its_own_functions_and_the_loop_ends_with_it(client, tmp_path):
    (tmp_path / "script.py").write_text(
        "import asyncio, os, sys\n"
        "import dataflow as df\n"
        "assert 'dask' not in sys.modules\n"
        "@df.function\n"
        "def climb(i):\n"
        "    while i >= 0:\n"
        "        i += 1\n"
        "async def main():\n"
        "    async with df.Session(cluster=sys.argv[1]) as session:\n"
        "        async for event in session.start(climb, 0):\n"
        "            print(event['event'], flush=True)\n"
        "            if event['event'] == 'loop.iteration':\n"
        "                os._exit(0)\n"
        "asyncio.run(main())\n"
    )
    command = [sys.executable, tmp_path / "script.py", client.scheduler.address]
    output = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert "cluster.started" in output.stdout, output.stderr
    assert_workers_are_free(client)


# Stops and errors.


async def test_cancelling_stops_the_remote_loop_and_leaves_nothing_behind(client):
    before = set(client.cluster.scheduler.extensions["queues"].queues)
    async with df.Session(cluster=client) as session:
        handle = session.start(endless)
        await first_event(handle, "loop.iteration")
        handle.cancel()
        assert (await first_event(handle, "frame.exited"))["reason"] == "cancelled"
        with pytest.raises(asyncio.CancelledError):
            await handle
        assert_workers_are_free(client)
    assert not client.cluster.scheduler.extensions["queues"].queues.keys() - before


def test_a_timeout_reports_the_remote_loop(client, run):
    with pytest.raises(TimeoutError) as caught:
        run(endless, timeout=1)
    assert caught.value.report.frame == "endless" and caught.value.report.iteration > 0
    assert named(run.events, "frame.exited")[0]["reason"] == "timeout"
    assert_workers_are_free(client)


def test_a_cycle_is_proven_with_its_least_period_and_stops_its_sibling(client, run):
    def both():
        return df.while_loop(lambda i: i >= 0, lambda i: (i + 1) % 91, 0, name="cycle"), endless()

    with pytest.raises(df.RunawayLoopError) as caught:
        run(both)
    report = caught.value.report
    assert (report.frame, report.certainty, report.evidence["period"]) == ("cycle", "proven", 91)
    assert [e["frame"] for e in named(run.events, "loop.runaway")].count("cycle") == 1
    assert run.events[-1]["status"] == "runaway"
    assert_workers_are_free(client)


def test_a_budget_stops_at_its_iteration(run):
    with pytest.raises(df.RunawayLoopError) as caught:
        run(count_to, 2000, watch=df.Watch(budget=1000))
    assert caught.value.report.iteration == 1000


class Diverged(Exception):
    def __init__(self, step, *, why):
        super().__init__(f"{why} at {step}")
        self.step = step


@df.function
def fail_then_spin(n):
    for i in range(n):
        if i == 40:
            raise Diverged(i, why="too far")
    k = 0
    while k >= 0:
        k += 1


def overrun(xs):
    def loop():
        return df.while_loop(lambda s: s[0] < 99, lambda s: (s[0] + 1, xs[s[0]]), (0, 0.0))

    return loop(), count_to(3)


@df.function
def overrun_beside_a_spin(xs):
    for i in range(99):
        last = xs[i]
    k = 0
    while k >= 0:
        k += 1
    return last, k


@pytest.mark.parametrize(
    ("fn", "arg"),
    [(fail_then_spin, 50), (overrun, np.ones(4)), (overrun_beside_a_spin, np.ones(4))],
)
def test_an_error_keeps_its_type_and_its_note(client, run, fn, arg):
    with pytest.raises((Diverged, IndexError)) as here:
        df.run(fn, arg, timeout=PATIENCE)
    with pytest.raises(here.type) as there:
        run(fn, arg)
    assert (there.value.args, vars(there.value)) == (here.value.args, vars(here.value))
    assert run.shipped and not run.reasons
    assert_workers_are_free(client)


def test_the_callers_errstate_holds(run):
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        run(lambda x: 1 / x, np.zeros(2))
    assert run.shipped == [None]


# What stays here.

SEEN = []
CALLS = 0


@df.op
def note(x):
    SEEN.append(x)
    return x


@df.op
def count_call():
    global CALLS
    CALLS += 1


@df.op
async def fetch(x):
    return x + 1


@df.op
def legacy_draw():
    return np.random.rand()


@df.function
def seeded_draw(n):
    random.seed(n)
    return random.random()


@df.function
def fill(items):
    for i in range(3):
        items.append(i)


@df.function
def reseeded():
    np.random.seed(1)


@dataclasses.dataclass(frozen=True)
class Options:
    rate: float


def test_effects_on_the_callers_objects_happen_here(run):
    before, items = CALLS, []
    run(lambda: note(1))
    assert SEEN == [1] and "could change SEEN" in run.reasons
    run(lambda: count_call())
    assert before + 1 == CALLS and "assigns to CALLS" in run.reasons
    run(fill, items)
    assert items == [0, 1, 2] and "could change" in run.reasons
    assert not run.shipped


@pytest.mark.parametrize(
    ("fn", "args"), [(lambda: legacy_draw(), ()), (seeded_draw, (2,)), (reseeded, ())]
)
def test_the_processs_own_generators_are_used_here(run, fn, args):
    def seeded(call):
        np.random.seed(0)
        return call(fn, *args), np.random.rand()

    assert seeded(run) == seeded(lambda fn, *args: fn(*args))
    assert run.reasons and not run.shipped


def test_an_async_op_stays_and_the_frame_after_it_goes(run):
    assert run(lambda n: count_to(fetch(n)), 4) == 5
    assert run.shipped == ["count"] and "is async" in run.reasons


def test_a_pure_op_takes_its_options_along_but_not_a_lock(run):
    options, lock = Options(2.0), threading.Lock()
    scaled = df.op(pure=True)(lambda x: x * options.rate)
    locked = df.op(pure=True)(lambda x: x + lock.locked())
    assert run(lambda x: scaled(x), 2) == 4 and (run.shipped, run.reasons) == ([None], "")
    assert run(lambda x: locked(x), 2) == 2 and "lock" in run.reasons


def test_a_result_that_cannot_come_back_is_computed_again_here(run):
    make = df.op(pure=True)(lambda n: (i for i in range(n)))
    assert list(run(lambda n: make(count_to(n)), 3)) == [0, 1, 2]
    assert run.shipped == [None] and "cannot be pickled" in run.reasons
    assert [event["instance"] for event in named(run.events, "frame.exited")] == [0, 1]


def test_a_missing_extra_and_a_wrong_cluster_are_named(monkeypatch):
    with pytest.raises(TypeError, match="scheduler's address"):
        df.Session(cluster=8786)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r"pip install 'dataflow-frames\[dask\]'"):
        df.Session(cluster="tcp://127.0.0.1:8786")


# Checkpoints and lost workers.


@df.op
def is_there(path):
    return os.path.exists(path)


@df.function
def wait_for(path, x, rng):
    x = x + SCALE * rng.normal(size=len(x))
    polls = 0
    while not is_there(path):
        polls += 1
    return x


async def test_a_checkpoint_comes_back_and_resumes_here_or_there(client, tmp_path):
    folder, flag = tmp_path / "checkpoints", tmp_path / "flag"

    def start(session):
        arguments = str(flag), np.zeros(3), np.random.default_rng(0)
        return session.start(wait_for, *arguments, checkpoint=folder, timeout=PATIENCE)

    async with df.Session(cluster=client) as there, df.Session() as here:
        handle = start(there)
        await first_event(handle, "cluster.started")
        for session in (here, there):
            await first_event(handle, "loop.iteration")
            assert await handle.save()
            handle.cancel()
            await first_event(handle, "run.finished")
            handle = start(session)
            assert (await first_event(handle, "checkpoint.resumed"))["path"].startswith(str(folder))
        flag.touch()
        assert_identical(await handle, np.random.default_rng(0).normal(size=3))
    assert not list(folder.iterdir())


@pytest.mark.parametrize("has_checkpoints", [False, True])
async def test_a_lost_workers_frame_runs_again(client, tmp_path, has_checkpoints):
    client.wait_for_workers(2, timeout=PATIENCE)
    flag, rng, pids = tmp_path / "flag", np.random.default_rng(0), client.run(os.getpid)
    checkpoint = tmp_path / "checkpoints" if has_checkpoints else None
    async with df.Session(cluster=client) as session:
        handle = session.start(
            wait_for,
            str(flag),
            np.zeros(3),
            rng,
            checkpoint=checkpoint,
            timeout=PATIENCE,
        )
        worker = (await first_event(handle, "cluster.started"))["worker"]
        await first_event(handle, "loop.iteration")
        assert not has_checkpoints or await handle.save()
        os.kill(pids[worker], signal.SIGKILL)
        assert (await first_event(handle, "cluster.lost"))["worker"] == worker
        if has_checkpoints:
            await first_event(handle, "checkpoint.resumed")
        assert (await first_event(handle, "frame.entered"))["instance"] == 1
        flag.touch()
        expected = np.random.default_rng(0)
        assert_identical(await handle, expected.normal(size=3))
    assert rng.random() == expected.random()


@settings(max_examples=12, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(programs.blocks(2), st.integers(1, programs.SLOTS))
def test_a_random_program_equals_its_direct_call(run, program, kept):
    expected, _ = programs.outcome(program, kept, lambda function, *args: function(*args))
    assert_identical(programs.outcome(program, kept, run)[0], expected)


def test_a_cluster_of_threads_leaves_dasks_default_scheduler_alone():
    import dask

    with distributed.LocalCluster(n_workers=1, processes=False, **ON_LOOPBACK) as cluster:
        assert [df.run(count_to, n, cluster=cluster, timeout=PATIENCE) for n in (5, 6)] == [5, 6]
        assert dask.config.get("scheduler", None) is None
        with pytest.raises(ValueError, match="No clients found"):
            distributed.default_client()
        (worker,) = cluster.workers.values()
        own = worker.plugins["dataflow-client"].client
    assert own.status == "closed"
