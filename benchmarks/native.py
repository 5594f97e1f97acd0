"""Native frames against plain NumPy, warm: python benchmarks/native.py"""

import asyncio
import contextlib
import functools
import time

import numpy as np
from measure import COMPILE_SECONDS, race, row
from workloads import WORKLOADS, run_plain

import dataflow as df

TARGETS = {"scalar": 0.03, "small": 0.08, "stencil": 0.3, "frames": 0.5}
ROUNDS = 7


def as_frames(loops):
    return lambda *starts: [
        df.while_loop(cond, body, start)
        for (cond, body, _), start in zip(loops, starts, strict=True)
    ]


@df.function
def logistic(x, steps):
    for _ in range(steps):
        x = 3.2 * x * (1.0 - x)
    return x


@df.function
def escape_times(size, limit):
    counts = np.zeros((size, size), int)
    for i in range(size):
        for j in range(size):
            c, z = complex(3 * j / size - 2, 3 * i / size - 1.5), 0j
            while counts[i, j] < limit and z.real * z.real + z.imag * z.imag < 4:
                z = z * z + c
                counts[i, j] += 1
    return counts


@df.function
def smooth(u):
    while u[0, 0] != np.inf:
        u[1:-1] = np.tanh(u[2:] + u[:-2])
    return u


async def cancelling(session, fn, *args) -> float:
    run = session.start(fn, *args)
    await asyncio.sleep(0.2)
    started = time.perf_counter()
    run.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await run
    return time.perf_counter() - started


async def warm_up(run) -> None:
    until = time.perf_counter() + COMPILE_SECONDS
    while time.perf_counter() < until:
        await run()


async def main() -> None:
    async with df.Session(native=True) as session:
        for name, target in TARGETS.items():
            loops = WORKLOADS[name](np)
            run = functools.partial(session.run, as_frames(loops), *(loop[2] for loop in loops))
            await warm_up(run)
            plain, native = await race(functools.partial(run_plain, loops), run, rounds=ROUNDS)
            row(name, native / plain, "x", target, f"{native * 1e3:.1f} ms")

        def one():
            return session.run(logistic, 0.3, 20_000_000)

        async def in_turn():
            return await one(), await one()

        await warm_up(one)
        serial, both = await race(in_turn, lambda: asyncio.gather(one(), one()), rounds=ROUNDS)
        row("two scalar loops, against serial", both / serial, "x", 0.6)

        async with df.Session(native=True, threads=1) as single:
            runs = [functools.partial(x.run, escape_times, 800, 200) for x in (single, session)]
            await warm_up(runs[1])
            alone, shared = await race(*runs, rounds=ROUNDS)
        row("independent iterations, against one thread", shared / alone, "x")

        endless = [
            (logistic, 0.3, 10**15),
            (escape_times, 2000, 10**4),
            (smooth, np.ones((2000, 2000))),
        ]
        waits = [await cancelling(session, *call) for call in endless for _ in range(10)]
        row("cancelling, worst of 30", max(waits) * 1e3, "ms", 100)


if __name__ == "__main__":
    asyncio.run(main())
