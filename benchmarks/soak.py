"""Whether a session stays the same size over many runs, of which some fail or are cancelled."""

import asyncio
import contextlib
import gc
import logging
import os
import threading
from pathlib import Path
from typing import Any

import numpy as np
from measure import row

import dataflow as df

RUNS = 50_000
WARM_UP = 5_000
CLIENTS = 8


@df.function
def decay(x: Any, rate: float) -> Any:
    while np.abs(x).max() > 1e-2:
        x = x * rate + 0 / rate
    return x


@df.op
async def fetch(x: Any) -> Any:
    await asyncio.sleep(0)
    return x


def traced(x: Any) -> Any:
    return df.while_loop(lambda y: y[0] > 0.1, lambda y: fetch(y) / 2, x)


async def one_run(session: df.Session, number: int) -> None:
    x = np.ones(1000)
    match number % 20:
        case 0:
            with contextlib.suppress(ZeroDivisionError):
                await session.run(decay, x, 0.0)
        case 1:
            with contextlib.suppress(df.RunawayLoopError):
                await session.run(decay, x, 1.0)
        case 2:
            with contextlib.suppress(TimeoutError):
                await session.run(decay, x, 1 - 1e-12, timeout=0.002)
        case 3 | 4:
            run = session.start(decay, x, 1 - 1e-12)
            await anext(aiter(run))
            run.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await run
        case 5:
            await session.run(traced, x)
        case _:
            await session.run(decay, x, 0.1)


def footprint() -> tuple[float, int, int]:
    """Resident megabytes, threads and file descriptors. It needs Linux."""
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    megabytes = pages * os.sysconf("SC_PAGE_SIZE") / 1e6
    return megabytes, threading.active_count(), len(os.listdir("/proc/self/fd"))


async def serve(session: df.Session, numbers: range) -> None:
    remaining = iter(numbers)

    async def client() -> None:
        for number in remaining:
            await one_run(session, number)

    await asyncio.gather(*(client() for _ in range(CLIENTS)))


async def main() -> None:
    logging.getLogger("dataflow").setLevel(logging.ERROR)
    async with df.Session() as session:
        await serve(session, range(WARM_UP))
        before = footprint()
        await serve(session, range(WARM_UP, RUNS))
        after = footprint()
    for name, old, new in zip(("memory", "threads", "files"), before, after, strict=True):
        work = f"{name}, {RUNS:,} runs / {WARM_UP:,}"
        row(work, new / old, "x", 1.05, f"{old:.0f} -> {new:.0f}")


if __name__ == "__main__":
    asyncio.run(main())
