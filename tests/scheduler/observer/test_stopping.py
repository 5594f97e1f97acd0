"""A stop ends any Python code, cleanly, and says what it cannot end."""

import asyncio
import collections
import contextlib
import ctypes
import itertools
import logging
import signal
import subprocess
import sys
import threading
import traceback
import types

import numpy as np
import pytest
import scipy.integrate
import scipy.optimize
from support import PATIENCE, count_to, first_event, until

import dataflow as df


def bare(started):
    started.set()
    k = 0
    while k >= 0:
        k += 1


def catching_exceptions(started):
    while True:
        with contextlib.suppress(Exception):
            bare(started)


def catching_everything(started):
    while True:
        try:  # noqa: SIM105
            bare(started)
        except BaseException:
            pass


def ending_in_a_branch(started):
    """The jump back belongs to no line."""
    for k in itertools.count():
        started.set()
        if k < 0:
            k = 0


def recursing(started, depth=200):
    started.set()
    return depth and recursing(started, depth - 1) + recursing(started, depth - 1)


def delegating(started):
    def leaves(depth):
        started.set()
        if depth:
            yield from leaves(depth - 1)
            yield from leaves(depth - 1)

    return list(leaves(200))


def in_an_event_loop(started):
    async def main():
        while True:
            started.set()
            await asyncio.sleep(0)

    asyncio.run(main())


def in_a_generator_expression(started):
    started.set()
    return sum(i for i in itertools.count())


def called_back(started):
    def slope(y, t):
        started.set()
        return [y[1], -y[0]]

    return scipy.integrate.odeint(slope, [1.0, 0.0], [0, 1e9], mxstep=2**31 - 1)


def in_a_library(started):
    started.set()
    return scipy.optimize.basinhopping(scipy.optimize.rosen, np.zeros(4), niter=10**9)


ENDLESS = [
    bare,
    catching_exceptions,
    catching_everything,
    ending_in_a_branch,
    recursing,
    delegating,
    in_an_event_loop,
    in_a_generator_expression,
    called_back,
    in_a_library,
]


async def cancel_once_started(session, target, started):
    run = session.start(target)
    assert await asyncio.to_thread(started.wait, PATIENCE)
    run.cancel()
    async with asyncio.timeout(PATIENCE):
        events = [event async for event in run]
    assert events[-1]["status"] == "cancelled"
    return events


@pytest.mark.parametrize("way", ["converted", "op", "op with timeout", "tracing"])
@pytest.mark.parametrize("code", ENDLESS)
async def test_a_cancel_ends_it_and_its_thread_serves_the_next_run(code, way):
    started = threading.Event()
    inner = {"op": df.op, "op with timeout": df.op(timeout=600)}.get(way, lambda x: x)(code)

    def target():
        return inner(started)

    async with df.Session(threads=1) as session:
        await cancel_once_started(
            session, target if way == "tracing" else df.function(target), started
        )
        assert await session.run(count_to, 3, timeout=PATIENCE) == 3


@pytest.mark.parametrize("code", ENDLESS)
def test_so_does_a_timeout(code):
    with pytest.raises(TimeoutError):
        df.run(df.function(code), threading.Event(), timeout=0.05)


def test_each_entry_of_its_traceback_has_a_line():
    op = df.op(ending_in_a_branch)
    with pytest.raises(TimeoutError) as caught:
        df.run(lambda: op(threading.Event()), timeout=0.3)
    entries = traceback.extract_tb(caught.value.__traceback__)
    assert entries[-1].name == "ending_in_a_branch" and all(entry.lineno for entry in entries)


def test_a_loop_with_no_work_in_it_is_ended_too():
    @df.op
    def idle():
        while True:
            pass

    with pytest.raises(TimeoutError):
        df.run(lambda: idle(), timeout=0.05)


async def test_an_async_op_that_never_awaits_is_timed_out():
    @df.op
    async def greedy():
        bare(threading.Event())

    async with df.Session() as session:
        with pytest.raises(TimeoutError):
            await session.run(lambda: greedy(), timeout=0.05)


def test_a_run_inside_an_op_stops_with_its_caller():
    nested = df.op(lambda: df.run(df.function(bare), threading.Event()))
    with pytest.raises(TimeoutError):
        df.run(lambda: nested(), timeout=0.2)


async def test_cleanup_runs_whole_and_no_lock_stays_held():
    started, lock, steps = threading.Event(), threading.Lock(), []

    @contextlib.contextmanager
    def resource():
        try:
            yield
        finally:
            steps.append("released")

    @df.op
    def careful():
        with resource():
            try:
                while True:
                    with lock:
                        started.set()
            finally:
                total = 0
                for i in range(1_000_000):
                    if i:
                        total += i
                steps.append(total)

    async with df.Session() as session:
        await cancel_once_started(session, lambda: careful(), started)
    assert steps == [sum(range(1_000_000)), "released"] and not lock.locked()


def taken_before_try(lock, gate):
    while True:
        lock.acquire()
        gate.acquire(timeout=PATIENCE)
        try:
            bare(threading.Event())
        finally:
            lock.release()


def taken_with_no_try(lock, gate):
    while True:
        if not lock.acquire():
            continue
        gate.acquire(timeout=PATIENCE)
        for _ in range(10):
            np.ones(9).sum()
        lock.release()


@pytest.mark.parametrize("code", [taken_before_try, taken_with_no_try])
async def test_a_frame_does_not_stop_between_acquire_and_release(code, gate):
    lock, reached = threading.Lock(), threading.Event()
    door = types.SimpleNamespace(acquire=lambda timeout: reached.set() or gate.acquire())
    async with df.Session() as session:
        run = session.start(df.function(code), lock, door)
        assert await asyncio.to_thread(reached.wait, PATIENCE)
        run.cancel()
        gate.release()
    assert run.done() and not lock.locked()


async def test_compiled_code_that_swallows_every_stop_is_named(monkeypatch):
    started, pending = threading.Event(), [True]
    # A ctypes callback reports its error here, and returns to its caller as if all were well.
    monkeypatch.setattr(sys, "unraisablehook", id)
    step = ctypes.PYFUNCTYPE(None)(lambda: started.set())

    @df.op
    def deaf():
        return collections.deque(zip(iter(step, 0), iter(pending.copy, []), strict=False), maxlen=0)

    async with df.Session() as session:
        run = session.start(lambda: deaf())
        await asyncio.to_thread(started.wait, PATIENCE)
        run.cancel()
        warning = await first_event(run, "run.warning")
        pending.clear()
    assert warning["cause"] == "ignored" and "test_stopping.py:" in warning["source"]


async def test_the_locks_of_logging_are_left_free():
    started, logger, handler = threading.Event(), logging.Logger("busy"), logging.Handler()
    handler.emit = lambda record: started.set()
    logger.addHandler(handler)

    @df.op
    def chatty():
        while True:
            logger.warning("step")

    async with df.Session() as session:
        for _ in range(5):
            started.clear()
            await cancel_once_started(session, lambda: chatty(), started)
            assert handler.lock.acquire(blocking=False)
            handler.lock.release()


async def test_other_runs_of_the_same_code_go_on():
    @df.op
    def spin(started, done):
        while not done.is_set():
            started.set()
        return "ended"

    started, done = threading.Event(), threading.Event()
    async with df.Session(threads=2) as session:
        other = session.start(lambda: spin(threading.Event(), done))
        await first_event(other, "frame.entered")
        await cancel_once_started(session, lambda: spin(started, threading.Event()), started)
        done.set()
        assert await other == "ended"


def test_a_timeout_names_the_loop_and_shows_the_users_calls():
    @df.function
    def outer():
        return in_a_library(threading.Event())

    with pytest.raises(TimeoutError) as caught:
        df.run(outer, timeout=0.5)
    assert "basinhopping" in caught.value.report.frame and "test_stopping.py" in str(caught.value)
    calls = [entry.name for entry in traceback.extract_tb(caught.value.__traceback__)]
    assert (
        calls[calls.index("outer") :][:2] == ["outer", "in_a_library"] and "basinhopping" in calls
    )


@pytest.fixture
def gate():
    """A held lock. Waiting for it is a compiled call that ends when the test says so."""
    lock = threading.Lock()
    lock.acquire()
    yield lock
    with contextlib.suppress(RuntimeError):
        lock.release()
    for thread in threading.enumerate():
        if thread.name == "dataflow-abandoned":
            thread.join(PATIENCE)


@df.function
def stuck(started, gate):
    with contextlib.nullcontext():  # One op, or a stop could come between the two calls.
        started.set()
        gate.acquire(timeout=PATIENCE)


async def test_a_compiled_call_is_named_while_it_is_still_in_flight(gate):
    started = threading.Event()
    async with df.Session() as session:
        run = session.start(stuck, started, gate)
        await asyncio.to_thread(started.wait, PATIENCE)
        run.cancel()
        warning = await first_event(run, "run.warning")
        assert not run.done()
        gate.release()
    assert (warning["level"], warning["cause"]) == ("warning", "call_in_flight")
    assert warning["call"] == "gate.acquire(timeout=PATIENCE)"
    assert "test_stopping.py:" in warning["source"] and "abandon_after" in warning["message"]


async def test_abandon_after_gives_up_on_it_and_replaces_the_thread(gate):
    started = threading.Event()
    async with df.Session(threads=1, abandon_after=0) as session:
        run = session.start(stuck, started, gate)
        await asyncio.to_thread(started.wait, PATIENCE)
        run.cancel()
        await until(run, lambda event: event.get("cause") == "abandoned")
        assert (await first_event(run, "run.finished"))["status"] == "cancelled"
        assert await session.run(count_to, 3, timeout=PATIENCE) == 3
    assert "dataflow-abandoned" in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("value", [-1, float("nan")])
def test_abandon_after_is_checked(value):
    with pytest.raises(ValueError, match="abandon_after"):
        df.Session(abandon_after=value)


PROGRAM = """
import asyncio, threading, dataflow as df

@df.op
def work(is_compiled):
    try:
        print("started", flush=True)
        gate = threading.Lock()
        while gate.acquire():
            if not is_compiled:
                gate.release()
    finally:
        print("cleaned up", flush=True)

async def main(target):
    async with df.Session() as session:
        await session.run(target)

{}
"""
FORMS = ["df.run(lambda: work({}))", "asyncio.run(main(lambda: work({})))"]


@contextlib.contextmanager
def running(form, is_compiled):
    command = [sys.executable, "-c", PROGRAM.format(form.format(is_compiled))]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "started\n"
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("form", FORMS)
def test_ctrl_c_ends_python_code(form):
    with running(form, is_compiled=False) as process:
        process.send_signal(signal.SIGINT)
        output, errors = process.communicate(timeout=PATIENCE)
    assert output == "cleaned up\n" and errors.endswith("KeyboardInterrupt\n")


@pytest.mark.parametrize("form", FORMS)
def test_a_second_ctrl_c_gives_up_on_a_compiled_call(form):
    with running(form, is_compiled=True) as process:
        process.send_signal(signal.SIGINT)
        assert "cannot be interrupted" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        output, errors = process.communicate(timeout=PATIENCE)
    assert output == "" and "KeyboardInterrupt" in errors


FIRST_STOP = """
import asyncio, sys, threading
import dataflow as df

started = threading.Event()

@df.op
def spin():
    while True:
        started.set()

async def main():
    async with df.Session() as session:
        task = asyncio.ensure_future(session.run(spin))
        await asyncio.to_thread(started.wait)
        before = set(sys.modules)
        task.cancel()
        await asyncio.wait([task])
        try:
            await session.run(spin, timeout=0.3)
        except TimeoutError:
            print(sorted(set(sys.modules) - before))

asyncio.run(main())
"""


def test_a_stop_waits_for_no_import():
    """Beside a busy thread, each of an import's reads waits for the GIL."""
    done = subprocess.run([sys.executable, "-c", FIRST_STOP], capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr
