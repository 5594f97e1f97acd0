"""The speed and memory targets, each measured beside its baseline. Run with `make bench`."""

import asyncio
import os
import platform
import time
import tracemalloc
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any
from unittest import mock

import anyio
import numpy as np
import workloads
from measure import loop_lag, p99, race, row, seconds
from threadpoolctl import threadpool_limits

import dataflow as df
from dataflow.scheduler.telemetry.frame_sampling import LoopSampler

Work = Callable[[], Awaitable[Any]]


def as_function(loops: list[workloads.Loop]) -> Callable[[], Any]:
    return lambda: [df.while_loop(*loop) for loop in loops]


def threaded_by_hand(loops: list[workloads.Loop]) -> None:
    with threadpool_limits(1), ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(workloads.run_plain, ([loop] for loop in loops)))


def counting(trips: int) -> Callable[[], Any]:
    ((_, body, init),) = workloads.scalar(np)
    return lambda: df.while_loop(lambda state: state[0] < trips, body, init)


def chain(length: int) -> Callable[[Any], Any]:
    def add_up(x: Any) -> Any:
        for _ in range(length):
            x = x + 1.0
        return x

    return add_up


async def against_plain(session: df.Session, name: str, target: float | None) -> Work:
    loops = workloads.WORKLOADS[name](np)
    work = partial(session.run, as_function(loops))
    plain, ours = await race(partial(workloads.run_plain, loops), work)
    row(f"{name} / plain NumPy", ours / plain, "x", target, f"{ours * 1e3:.0f} ms")
    return work


async def watching(session: df.Session, logging: df.Session, name: str) -> None:
    function = as_function(workloads.WORKLOADS[name](np))
    work = partial(session.run, function)

    async def unwatched() -> None:
        # A loop that is never announced sends no event, so nothing is sampled or analyzed.
        with mock.patch.object(LoopSampler, "announce", lambda sampler: None):
            await work()

    without, watched, logged = await race(
        unwatched, work, partial(logging.run, function), rounds=15
    )
    row(
        f"{name}, watched / unwatched",
        watched / without,
        "x",
        1.05,
        f"with a log: {logged / without:.2f} x",
    )


async def parallel_frames(session: df.Session) -> Work:
    loops = workloads.frames(np)
    work = partial(session.run, as_function(loops))
    # OpenBLAS's threads spin for a while after plain NumPy, so that is timed apart.
    by_hand, ours = await race(partial(threaded_by_hand, loops), work)
    (plain,) = await race(partial(workloads.run_plain, loops), rounds=3)
    row("frames / threaded by hand", ours / by_hand, "x", 1.1, f"{ours / plain:.2f} x plain")
    return work


async def both_cores(session: df.Session) -> None:
    """Neither `sort` nor `sin` has threads of its own."""
    x = np.random.default_rng(0).random(400_000)

    def repeat(step: Callable[[Any], Any], start: Any, times: int) -> Any:
        return df.while_loop(lambda s: s[0] < times, lambda s: (s[0] + 1, step(s[1])), (0, start))

    def wide(x: Any) -> Any:
        return repeat(lambda pair: tuple(np.sin(np.cos(half)) for half in pair), (x, x + 1), 40)

    def mapped(x: Any) -> Any:
        return df.map(lambda k: np.sort(np.sin(k * x))[0], np.arange(1, 41))

    def tiny(x: Any) -> Any:
        return [repeat(lambda v: np.sqrt(v @ v) * 1e-3 + v, x[:600], 30_000) for _ in range(2)]

    for name, function, target in (
        ("two heavy ops in an iteration", wide, 0.65),
        ("a map of heavy ops", mapped, 0.65),
        ("two loops of tiny ops", tiny, 1.15),
    ):
        with np.errstate(all="ignore"):
            serial, ours = await race(
                partial(function, x), partial(session.run, function, x), rounds=5
            )
        row(f"{name} / serial", ours / serial, "x", target, f"{ours * 1e3:.0f} ms")


async def async_map(session: df.Session) -> Work:
    @df.op
    async def fetch(key: Any) -> Any:
        await asyncio.sleep(0.01)
        return key

    async def by_hand() -> None:
        async def lane() -> None:
            for key in range(10):
                await fetch.__wrapped__(key)  # type: ignore[attr-defined]

        await asyncio.gather(*(lane() for _ in range(20)))

    work = partial(session.run, partial(df.map, fetch, parallel_iterations=20), np.arange(200))
    plain, ours = await race(by_hand, work)
    row("async map / ideal 0.1 s", ours / 0.1, "x", 1.3, f"asyncio alone: {plain / 0.1:.2f} x")
    return work


async def unfused(session: df.Session, counter: df.ControlFlowCounter) -> Work:
    async def nothing() -> None: ...

    async def tasks() -> None:
        for _ in range(10_000):
            await asyncio.create_task(nothing())

    trips, kernels_a_trip = 5000, 5
    work = partial(session.run, counting(trips))
    await work()
    firings = counter.by_kind.total() + kernels_a_trip * trips
    straight = partial(session.run, df.trace(chain(10_000), 0.0), 0.0)
    task, loop, line = await race(tasks, work, straight)
    for name, each in (("in a loop", loop / firings), ("in a chain", line / 10_000)):
        row(f"fuse=False, a firing {name}", each * 1e6, "us", 5)
        row("  / an asyncio.Task", each / (task / 10_000), "x", 0.5)
    return work


async def one_op(session: df.Session) -> Work:
    x = np.ones(4)

    async def repeat(call: Work) -> None:
        for _ in range(1000):
            await call()

    work = partial(repeat, partial(session.run, df.trace(np.negative, x), x))
    hop, ours = await race(partial(repeat, partial(anyio.to_thread.run_sync, np.negative, x)), work)
    row("one-op run / anyio.to_thread.run_sync", ours / hop, "x", 3, f"{ours * 1e3:.0f} us")
    return work


async def lag(name: str, work: Work) -> None:
    delays: list[float] = []
    deadline = time.perf_counter() + 3
    async with loop_lag(delays):
        while time.perf_counter() < deadline:
            await work()
    row(f"event-loop lag p99, {name}", p99(delays) * 1e3, "ms", 15, f"{len(delays)} samples")


async def peak_memory(name: str, session: df.Session, trips: int) -> None:
    async def peak(count: int) -> int:
        def relax(u: Any) -> Any:
            step = lambda s: (s[0] + 1, 0.5 * (s[1] + np.sqrt(s[1])))  # noqa: E731
            return df.while_loop(lambda s: s[0] < count, step, (0, u))

        tracemalloc.start()
        await session.run(relax, np.full(10_000, 2.0))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    await peak(trips)
    few, many = await peak(trips), await peak(10 * trips)
    row(f"peak memory, 10 x the iterations, {name}", many / few, "x", 1.1, f"{many / 1e3:.0f} kB")


async def memory_against_plain(session: df.Session, name: str) -> None:
    loops, peaks = workloads.WORKLOADS[name](np), []
    for work in (partial(workloads.run_plain, loops), partial(session.run, as_function(loops))):
        tracemalloc.start()
        await seconds(work)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    row(f"peak memory / plain NumPy, {name}", peaks[1] / peaks[0], "x", 1.1)


async def long_chain(session: df.Session) -> None:
    short, long = await race(
        *(partial(session.run, chain(n), 0.0) for n in (10**4, 10**5)), rounds=3
    )
    row("time an op, 100,000 / 10,000 ops", long / short / 10, "x", 1.5, f"{long:.1f} s in all")


async def cancelling(session: df.Session) -> None:
    waits = []
    for _ in range(10):
        run = session.start(counting(10**12))
        await asyncio.sleep(0.1)
        run.cancel()
        waits.append(await seconds(partial(asyncio.gather, run, return_exceptions=True)))
    row("cancelling, worst of 10", max(waits) * 1e3, "ms", 100)


async def short_run_under_load(session: df.Session) -> None:
    endless = [session.start(counting(10**12)) for _ in range(8)]
    waits = [await seconds(partial(session.run, counting(10))) for _ in range(20)]
    for run in endless:
        run.cancel()
    row("a short run beside 8 endless, worst of 20", max(waits) * 1e3, "ms")


async def main() -> None:
    print(f"Python {platform.python_version()}, NumPy {np.__version__}, {os.cpu_count()} cores")
    counter = df.ControlFlowCounter()
    async with df.Session() as session, df.Session(fuse=False, listeners=[counter]) as tokens:
        works = {
            "scalar": await against_plain(session, "scalar", 1.1),
            "small": await against_plain(session, "small", 0.8),
            "stencil": await against_plain(session, "stencil", 0.6),
            "frames": await parallel_frames(session),
            "async map": await async_map(session),
            "fuse=False": await unfused(tokens, counter),
            "one-op runs": await one_op(session),
        }
        await both_cores(session)
        for name, work in works.items():
            await lag(name, work)
        async with df.Session(log=os.devnull) as logging:
            for name in workloads.WORKLOADS:
                await watching(session, logging, name)
        await peak_memory("fused", session, 2000)
        await peak_memory("unfused", tokens, 500)
        await memory_against_plain(session, "stencil")
        await memory_against_plain(session, "frames")
        await long_chain(session)
        await cancelling(session)
        await short_run_under_load(session)


if __name__ == "__main__":
    asyncio.run(main())
