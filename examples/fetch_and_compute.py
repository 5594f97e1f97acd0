"""Fetch the next block of a table while the last one is being multiplied.

    python examples/fetch_and_compute.py [TABLE.npy]

It finds the table's largest singular values. A sleep stands in for the latency of a remote store.
Without a file, it makes up a table.
"""

import argparse
import asyncio
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import dataflow as df

BLOCKS = 24
LATENCY = 0.02


@df.function
def singular_values(fetch: Callable[[Any], Any]) -> Any:
    gram = 0.0
    for index in range(BLOCKS):
        # A fetch waits only for the fetch before it, and not for that block's product.
        block = fetch(index)
        gram = gram + block.T @ block
    return np.sqrt(np.linalg.eigvalsh(gram)[::-1][:3])


def fetcher(table: Any) -> Callable[[Any], Any]:
    blocks = np.array_split(table, BLOCKS)

    @df.op(retries=2, timeout=5)
    async def fetch(index: int) -> Any:
        await asyncio.sleep(LATENCY)
        return blocks[index]

    return fetch


async def compare(table: Any) -> None:
    fetch = fetcher(table)
    started = time.perf_counter()
    values = await asyncio.to_thread(singular_values, fetch)
    halfway = time.perf_counter()
    print(f"one after the other: {halfway - started:.2f} s, {values}")
    async with df.Session() as session:
        values = await session.run(singular_values, fetch)
    print(f"overlapped:          {time.perf_counter() - halfway:.2f} s, {values}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", nargs="?", metavar="TABLE.npy")
    path = parser.parse_args().table
    try:
        table = np.load(path) if path else np.random.default_rng(0).random((48_000, 600))
        if np.ndim(table) != 2:
            raise ValueError("expected one array with two axes")
    except (OSError, ValueError) as error:
        parser.error(f"{path}: {error}")
    asyncio.run(compare(table.astype(float, copy=False)))


if __name__ == "__main__":
    main()
