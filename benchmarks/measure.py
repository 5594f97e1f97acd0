"""Side-by-side timing: contenders take turns, so that a noisy machine slows them alike."""

import asyncio
import contextlib
import inspect
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import numpy as np

COMPILE_SECONDS = 3
"""No run waits for the native compiler, so a warm-up lasts this long."""


async def seconds(function: Callable[[], Any]) -> float:
    started = time.perf_counter()
    if inspect.isawaitable(outcome := function()):
        await outcome
    return time.perf_counter() - started


def with_peak(function: Callable[..., Any], *args: Any) -> tuple[float, float]:
    """A call's seconds, and the most megabytes that the whole process held. It needs Linux."""
    Path("/proc/self/clear_refs").write_text("5")
    started = time.perf_counter()
    result = function(*args)
    elapsed = time.perf_counter() - started
    del result  # Freeing it is no part of the call.
    status = Path("/proc/self/status").read_text()
    return elapsed, int(status.split("VmHWM:")[1].split()[0]) / 1000


async def race(*contenders: Callable[[], Any], rounds: int = 15) -> list[float]:
    """The first contender's median time, and each other's at its median ratio to that one.

    A ratio is taken within a round, as a shared machine's speed can halve from one to the next.
    """
    times = np.array([[await seconds(f) for f in contenders] for _ in range(rounds + 1)])[1:]
    return list(np.median(times[:, 0]) * np.median(times / times[:, :1], axis=0))


@contextlib.asynccontextmanager
async def loop_lag(delays: list[float]) -> AsyncIterator[None]:
    """While the block runs, note how late each 1 ms sleep on the event loop ends."""

    async def probe() -> None:
        while True:
            delays.append(await seconds(lambda: asyncio.sleep(0.001)) - 0.001)

    task = asyncio.create_task(probe())
    try:
        yield
    finally:
        task.cancel()


def p99(values: list[float]) -> float:
    return float(np.percentile(values, 99))


def row(work: str, value: float, unit: str, target: float | None = None, detail: str = "") -> None:
    verdict = "" if target is None else f"{'met' if value <= target else 'MISSED'} (<= {target:g})"
    print(f"{work:<44}{value:>7.2f} {unit:<4}{verdict:<18}{detail}", flush=True)
