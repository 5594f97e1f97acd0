import asyncio
import contextvars
import gc
import signal
import subprocess
import sys
import threading
import weakref

import anyio
import numpy as np
import pytest
from support import PATIENCE, count_to, endless, first_event, named, read_log

import dataflow as df


async def test_many_runs_at_once_and_one_failure_touches_no_other(fuse):
    async with df.Session(fuse=fuse) as session:
        runs = [session.run(lambda n: count_to(50) // n, n) for n in range(20)]
        failure, *results = await asyncio.gather(*runs, return_exceptions=True)
    assert isinstance(failure, ZeroDivisionError)
    assert results == [50 // n for n in range(1, 20)]


async def test_neither_tracing_nor_kernels_run_on_the_event_loop(fuse):
    threads = []

    def function():
        threads.append(threading.get_ident())
        return df.op(threading.get_ident)()

    async with df.Session(fuse=fuse) as session:
        threads.append(await session.run(function))
    assert len(threads) == 2 and threading.get_ident() not in threads


def test_a_kernels_error_keeps_its_type_and_says_where(fuse):
    def function(xs):
        def inner(i):
            def step(j):
                return j + 1 + 0 * xs[i + j]

            return i + df.while_loop(lambda j: j < 2, step, 0, name="inner") // 2

        return df.while_loop(lambda i: i < 99, inner, 0, name="outer")

    with pytest.raises(IndexError) as caught:
        df.run(function, np.arange(40), fuse=fuse)
    line = function.__code__.co_firstlineno + 3
    assert caught.value.__notes__ == [
        f"Raised by the op `xs[i + j]` at {__file__}:{line}, in frame outer/inner, "
        "iteration 1, in frame outer, iteration 39.\n    return j + 1 + 0 * xs[i + j]"
    ]


def test_an_ambiguous_condition_says_where(fuse):
    with pytest.raises(ValueError, match=r"(?s)ambiguous.*in frame it, iteration 0"):
        df.run(lambda x: df.while_loop(lambda v: v > 0, abs, x, name="it"), np.ones(2), fuse=fuse)


@pytest.mark.parametrize("kind", [StopIteration, SystemExit, KeyboardInterrupt, MemoryError])
def test_unusual_errors_arrive(kind, fuse):
    def fail():
        raise kind

    with pytest.raises(kind):
        df.run(df.op(fail), fuse=fuse)


async def test_cancelling_a_run(tmp_path, fuse):
    before = asyncio.all_tasks()
    async with df.Session(fuse=fuse, log=tmp_path / "log") as session:
        run = session.start(endless)
        await first_event(run, "loop.iteration")
        run.cancel()
        with pytest.raises(asyncio.CancelledError):
            await run
        assert run.done() and await session.run(abs, -1) == 1
    assert asyncio.all_tasks() == before
    assert named(read_log(tmp_path / "log"), "frame.exited")[0]["reason"] == "cancelled"


@pytest.mark.parametrize("in_loop", [False, True])
async def test_no_kernel_starts_after_a_cancel(in_loop, fuse):
    entered, release, calls = threading.Event(), threading.Event(), []

    class Slow:
        def __matmul__(self, other):
            calls.append(other)
            entered.set()
            release.wait(PATIENCE)
            return self

    def function():
        step = lambda x: np.negative(x @ 1 @ 2 @ 3)  # noqa: E731
        start = df.op(Slow)()
        return df.while_loop(lambda x: True, step, start) if in_loop else step(start)

    async with df.Session(fuse=fuse) as session:
        run = session.start(function)
        await asyncio.to_thread(entered.wait, PATIENCE)
        run.cancel()
        assert not run.done()
        release.set()
    assert calls == [1]


@pytest.mark.parametrize("how", ["asyncio", "anyio", "leaving", "failure"])
async def test_stopping_a_run_cancels_its_async_ops(how):
    started, cleaned = asyncio.Event(), []

    @df.op
    async def wait():
        try:
            started.set()
            await asyncio.Event().wait()
        finally:
            cleaned.append(True)

    @df.op
    async def trigger():
        await started.wait()
        if how == "failure":
            raise KeyError
        {"asyncio": task.cancel, "anyio": scope.cancel, "leaving": lambda: None}[how]()

    async def main():
        with scope:
            async with df.Session() as session:
                run = session.start(lambda: (wait(), trigger(), endless()))
                await (started.wait() if how == "leaving" else run)

    scope = anyio.CancelScope()
    task = asyncio.create_task(main())
    (outcome,) = await asyncio.gather(task, return_exceptions=True)
    assert type(outcome) is {"asyncio": asyncio.CancelledError, "failure": KeyError}.get(
        how, type(None)
    )
    assert cleaned == [True]


async def test_tracing_can_be_cancelled():
    def function(x):
        while True:
            x = x + 1

    async with df.Session() as session:
        with pytest.raises(TimeoutError, match=r"outside any loop|while the function is"):
            await session.run(function, 0, timeout=0.05)


async def test_a_timeout_carries_a_report(fuse):
    async with df.Session(fuse=fuse) as session:
        run = session.start(endless, timeout=1000)
        await first_event(run, "loop.iteration")
        run._execution.time_out(1000)
        with pytest.raises(TimeoutError, match="timeout of 1000 s, with endless at") as caught:
            await run
    assert (caught.value.report.frame, caught.value.report.cause) == ("endless", "timeout")


async def test_a_hung_op_shows_as_a_heartbeat():
    release = threading.Event()
    hang = df.op(lambda i: i + release.wait(PATIENCE))
    async with df.Session() as session:
        run = session.start(lambda: df.while_loop(lambda i: i < 1, hang, 0))
        async for event in run:
            if event.get("heartbeat"):
                release.set()
        assert release.is_set() and await run == 1


async def test_a_slow_reader_loses_samples_and_nothing_else():
    async with df.Session() as session:
        run = session.start(lambda: [count_to(12) for _ in range(100)])
        await run
        # On a slow machine, the comprehension lasts long enough to be observed.
        events = [event async for event in run if not event.get("observed")]
    assert len(named(events, "loop.iteration") + named(events, "loop.forecast")) == 1000
    assert len(named(events, "frame.exited")) == 100
    assert events[-1]["event"] == "run.finished"


async def test_an_error_in_the_block_is_not_wrapped():
    with pytest.raises(KeyError):
        async with df.Session() as session:
            session.start(endless)
            raise KeyError
    with pytest.raises(RuntimeError, match="not open"):
        session.start(endless)


async def test_a_finished_run_keeps_no_array_alive():
    gc.disable()
    try:
        async with df.Session(threads=1) as session:
            argument = np.ones(3)
            result = await session.run(lambda x: x + 1, argument)
            references = [weakref.ref(argument), weakref.ref(result)]
            del argument, result
            await session.run(abs, 1)
            assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


async def test_the_blocking_form_works_under_a_running_loop_and_keeps_context():
    variable = contextvars.ContextVar("variable")
    variable.set("ours")
    assert df.run(df.op(variable.get)) == "ours"


def test_the_switch_interval_is_put_back():
    before = sys.getswitchinterval()
    df.run(count_to, 100_000)
    assert sys.getswitchinterval() == before


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_ctrl_c_while_the_event_loop_starts_stops_the_run(has_begun, monkeypatch):
    start, is_running, threads = threading.Thread.start, threading.Event(), []

    def interrupted(thread):
        if thread.name != "dataflow-loop":
            return start(thread)
        threads.append(thread)
        if has_begun:
            start(thread)
            assert is_running.wait(PATIENCE)
        raise KeyboardInterrupt

    @df.function
    def endless():
        while True:
            is_running.set()

    monkeypatch.setattr(threading.Thread, "start", interrupted)
    with pytest.raises(KeyboardInterrupt):
        df.run(endless)
    if not has_begun:  # The thread comes to life only now.
        start(threads[0])
        threads[0].join(PATIENCE)
    assert not threads[0].is_alive() and is_running.is_set() == has_begun


def test_a_ctrl_c_while_the_clock_starts_leaves_no_thread(monkeypatch):
    start, join, joined = threading.Thread.start, threading.Thread.join, []

    def interrupted(thread):
        start(thread)
        if thread.name == "dataflow-clock":
            raise KeyboardInterrupt

    def keep_time_until_joined(pool):
        is_joining.wait(PATIENCE)

    def noting(thread, *args):
        joined.append(thread.name)
        if thread.name == "dataflow-clock":
            is_joining.set()
        join(thread, *args)

    is_joining = threading.Event()
    monkeypatch.setattr(threading.Thread, "start", interrupted)
    monkeypatch.setattr(threading.Thread, "join", noting)
    monkeypatch.setattr("dataflow.scheduler.threads.pool.Pool._keep_time", keep_time_until_joined)
    with pytest.raises(KeyboardInterrupt):
        df.run(lambda: df.while_loop(lambda i: i >= 0, lambda i: i + 1, 0))
    assert "dataflow-clock" in joined


def test_one_ctrl_c_stops_a_blocking_run():
    script = """
import threading, dataflow as df

def endless():
    start = df.op(lambda: print("running", flush=True) or 0)()
    return df.while_loop(lambda i: i >= 0, lambda i: i + 1, start)

try:
    df.run(endless)
except KeyboardInterrupt:
    print(threading.active_count())
"""
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, text=True
    ) as child:
        assert child.stdout.readline() == "running\n"
        child.send_signal(signal.SIGINT)
        assert child.communicate(timeout=PATIENCE)[0] == "1\n"


def test_importing_the_library_loads_no_command_line_package():
    script = "import sys, dataflow; print({'rich', 'typer', 'scipy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_every_public_name_can_be_imported_first():
    code = "import sys, dataflow; assert 'numpy' not in sys.modules; from dataflow import *"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert all(getattr(df, name) for name in dir(df))
    assert not hasattr(df, "nothing")
