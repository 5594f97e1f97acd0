"""What a run costs before it computes anything: python benchmarks/fixed_costs.py

Each is also given against a bare `asyncio.run(asyncio.to_thread(...))`, which takes turns with it.
"""

import asyncio
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse.linalg
from measure import row

import dataflow as df

ROUNDS = 300


@df.function
def apply(f, x):
    return f(x)


def seconds(call: Callable[[], Any]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def scaling(factor: float) -> Callable[[float], float]:
    return lambda x: factor * x


def first_conversion() -> float:
    """In a process that has converted one small function."""
    df.run(apply, abs, 1.0)
    return seconds(lambda: df.trace(df.function(scipy.sparse.linalg.cg), np.eye(3), np.ones(3)))


def main() -> None:
    fixed = scaling(2.0)
    contenders = {
        "a bare thread under asyncio.run": lambda: asyncio.run(asyncio.to_thread(fixed, 1.0)),
        "df.run of one op": lambda: df.run(apply, fixed, 1.0),
        "the same with a fresh lambda": lambda: df.run(apply, scaling(2.0), 1.0),
    }
    times = np.array([[*map(seconds, contenders.values())] for _ in range(ROUNDS)])
    for index, name in enumerate(contenders):
        ratio = np.median(times[:, index] / times[:, 0])
        row(name, np.median(times[:, index]) * 1e3, "ms", 1 if index else None, f"{ratio:.1f} x")
    command = [sys.executable, __file__, "--convert"]
    firsts = [float(subprocess.check_output(command)) for _ in range(5)]
    row("converting SciPy's cg", statistics.median(firsts) * 1e3, "ms", 100)


if __name__ == "__main__":
    print(first_conversion()) if sys.argv[1:] else main()
