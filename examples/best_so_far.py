"""Give SciPy's GMRES a deadline, show its progress, and keep its best answer so far.

    python examples/best_so_far.py A.mtx --seconds 3

The file is a square Matrix Market matrix A. The right-hand side is A times a vector of ones.
GMRES never lets the residual grow, so its latest answer is its best.
"""

import argparse
import asyncio
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse
from scipy.sparse.linalg import gmres

import dataflow as df

TOLERANCE = 1e-12
SECONDS_PER_LINE = 0.5


@df.function
def solve(a: Any, b: Any) -> Any:
    """The loop is SciPy's own, with no callback."""
    return gmres(a, b, rtol=TOLERANCE, maxiter=10**6)[0]


def residual(a: Any, b: Any, x: Any) -> float:
    return float(np.linalg.norm(b - a @ x) / np.linalg.norm(b))


async def show_progress(run: df.Run, a: Any, b: Any) -> None:
    next_line, outlook = 0.0, ""
    async for event in run:
        if event.get("frame") != "gmres":
            continue
        if event["event"] == "loop.forecast":
            outlook = f", about {event['seconds_left']:.0f} s to go"
        elif event["event"] == "loop.iteration" and event["elapsed"] >= next_line:
            next_line = event["elapsed"] + SECONDS_PER_LINE
            if now := (await run.state()).get("gmres"):
                left = residual(a, b, now["x"])
                print(f"restart {event['iteration']:>6}: residual {left:.2e}{outlook}", flush=True)


async def best_so_far(a: Any, b: Any, seconds: float) -> Any:
    async with df.Session() as session, session.start(solve, a, b, timeout=seconds) as run:
        await show_progress(run, a, b)
        try:
            return await run
        except TimeoutError as error:
            print(error.report.message)
            # A loop that had only just begun has no state yet.
            return error.state["gmres"]["x"] if "gmres" in error.state else np.zeros_like(b)


def read_system(path: str) -> tuple[Any, Any]:
    a = scipy.sparse.csr_array(scipy.io.mmread(path), dtype=float)
    if a.shape[0] != a.shape[1]:
        raise ValueError("GMRES needs a square matrix")
    return a, a @ np.ones(a.shape[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("matrix", metavar="FILE.mtx")
    parser.add_argument("--seconds", type=float, default=3.0, help="the deadline")
    options = parser.parse_args()
    if not options.seconds >= 0:
        parser.error("--seconds must be 0 or more")
    try:
        a, b = read_system(options.matrix)
    except (OSError, ValueError) as error:
        parser.error(f"{options.matrix}: {error}")
    x = asyncio.run(best_so_far(a, b, options.seconds))
    print(f"Best answer: {np.array2string(x, precision=4, threshold=6)}")
    print(f"{len(x)} unknowns, residual {residual(a, b, x):.2e}, error {abs(x - 1).max():.1e}")


if __name__ == "__main__":
    main()
