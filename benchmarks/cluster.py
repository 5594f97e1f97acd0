"""Two frames that hold the GIL, on a cluster of two processes and one after the other."""

import asyncio
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import distributed
from measure import race, row

import dataflow as df

STEPS = 6_000_000


@df.function
def churn(state, steps):
    for _ in range(steps):
        state = (state * 1103515245 + 12345) % 2147483648
    return state


@df.function
def both(steps):
    return churn(1, steps), churn(2, steps)


async def main(cluster: distributed.LocalCluster, processes: ProcessPoolExecutor) -> None:
    async with df.Session(cluster=cluster) as session, df.Session(threads=1) as local:
        assert await session.run(both, 1000) == both(1000)
        serial, direct, spread, by_hand, empty = await race(
            lambda: local.run(both, STEPS),
            lambda: both(STEPS),
            lambda: session.run(both, STEPS),
            lambda: list(processes.map(churn, (1, 2), (STEPS, STEPS))),
            lambda: session.run(churn, 1, 0),
            rounds=5,
        )
    detail = f"{spread:.2f} s against {serial:.2f} s"
    row("Two GIL-bound frames on two processes", spread / serial, "x", 0.65, detail)
    row("  against the direct call", spread / direct, "x")
    row("Two bare processes, against the direct call", by_hand / direct, "x")
    row("An empty run on the cluster", empty * 1e3, "ms")


if __name__ == "__main__":
    local = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster,
        ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as processes,
    ):
        asyncio.run(main(cluster, processes))
