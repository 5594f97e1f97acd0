"""A child that is forked while other threads are inside the library can still use it."""

import ast
import asyncio
import contextlib
import faulthandler
import gc
import importlib
import multiprocessing
import os
import sys
import threading

import pytest
from support import PATIENCE, ROOT, count_to, endless, first_event, read_log
from threadpoolctl import threadpool_info, threadpool_limits

import dataflow as df
from dataflow import forks
from dataflow.scheduler.observer import frames
from dataflow.scheduler.threads import blas

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]


def in_child(function):
    """What a function returns in a forked child."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def answer():
        faulthandler.register(15, sys.__stderr__, chain=True)  # Shows where it is stuck.
        sender.send(function())

    child = context.Process(target=answer)
    child.start()
    sender.close()
    try:
        assert receiver.poll(PATIENCE), "The child is stuck."
        return receiver.recv()
    finally:
        child.terminate()
        child.join()


@contextlib.contextmanager
def held_by_another_thread(*managers):
    holding, done = threading.Event(), threading.Event()

    def hold():
        with contextlib.ExitStack() as stack:
            for manager in managers:
                stack.enter_context(manager)
            holding.set()
            done.wait()

    thread = threading.Thread(target=hold)
    thread.start()
    try:
        assert holding.wait(PATIENCE)
        yield
    finally:
        done.set()
        thread.join()


@df.function
def two_sums(n):
    a = b = 0
    for i in range(n):
        a += i
    for i in range(n):
        b += 2 * i
    return a, b


def blas_threads():
    return {int(info["num_threads"]) for info in threadpool_info() if info["user_api"] == "blas"}


def test_a_child_runs_although_every_lock_was_held(monkeypatch):
    monkeypatch.setattr(forks, "_LONGEST_WAIT", 0)
    df.run(count_to, 3)
    with held_by_another_thread(*forks._locks, *forks._cached_property_locks()):
        assert in_child(lambda: df.run(two_sums, 4)) == (6, 12)


def test_the_thread_that_forks_keeps_its_own_lock():
    lock = forks.fork_safe_lock()
    with lock:
        assert in_child(lambda: lock.release() or "released") == "released"


def test_a_fork_waits_until_the_collector_is_on_again():
    paused, forking = threading.Event(), threading.Event()

    def read_a_stack():
        with frames._making_frames():
            paused.set()
            forking.wait()

    thread = threading.Thread(target=read_a_stack)
    thread.start()
    assert paused.wait(PATIENCE)
    os.register_at_fork(before=forking.set)  # The last to be registered is called first.
    assert in_child(gc.isenabled)
    thread.join()


def test_a_child_imports_what_another_thread_was_importing(tmp_path, monkeypatch):
    (tmp_path / "slow_to_import.py").write_text("import sys\nsys.on_import()\nVALUE = 7\n")
    monkeypatch.syspath_prepend(tmp_path)
    barrier, parent = threading.Barrier(2, timeout=PATIENCE), os.getpid()
    stall = lambda: os.getpid() == parent and (barrier.wait(), barrier.wait())  # noqa: E731
    monkeypatch.setattr(sys, "on_import", stall, raising=False)
    thread = threading.Thread(target=importlib.import_module, args=["slow_to_import"])
    thread.start()
    barrier.wait()
    try:
        assert in_child(lambda: importlib.import_module("slow_to_import").VALUE) == 7
    finally:
        barrier.wait()
        thread.join()


@pytest.mark.parametrize("is_pinned", [False, True])
async def test_a_child_has_the_applications_settings(is_pinned):
    def settings():
        return blas_threads(), sys.getswitchinterval()

    with threadpool_limits(4), contextlib.ExitStack() as stack:
        before = settings()
        async with df.Session(threads=2) as session:
            for _ in range(2):
                await first_event(session.start(endless), "loop.iteration")
            if is_pinned:
                blas.pin(1)
                stack.callback(blas.unpin)
            assert blas_threads() != before[0]
            seen = in_child(lambda: (settings(), df.run(two_sums, 4), settings()))
    assert seen == (before, (6, 12), before)


def test_an_op_may_fork_a_child_that_runs(tmp_path):
    delegate = df.op(lambda n: in_child(lambda: df.run(two_sums, n)))
    log = tmp_path / "log"
    assert df.run(lambda: (count_to(50), delegate(4)), log=log) == (50, (6, 12))
    assert [event["event"] for event in read_log(log)].count("run.started") == 1


async def test_a_child_is_told_that_it_cannot_use_its_parents_session():
    async def use(session):
        with pytest.raises(RuntimeError, match="before the process forked"):
            await session.run(count_to, 3)
        await session.__aexit__()
        return "refused"

    async with df.Session() as session:
        await first_event(session.start(endless), "loop.iteration")
        assert in_child(lambda: asyncio.run(use(session))) == "refused"


def test_no_module_or_class_has_a_lock_that_a_child_would_inherit():
    def shared_statements(body):
        for statement in body:
            if isinstance(statement, ast.ClassDef):
                yield from shared_statements(statement.body)
            elif isinstance(statement, ast.Assign | ast.AnnAssign):
                yield ast.unparse(statement)

    assert [
        f"{path.name}: {text}"
        for folder in ("dataflow", "ops", "scheduler")
        for path in (ROOT / folder).rglob("*.py")
        for text in shared_statements(ast.parse(path.read_text()).body)
        if "Lock()" in text or "threading.Condition(" in text
    ] == []
