"""What it costs to watch a loop over each library's arrays, against the direct call.

Run `python benchmarks/tensors.py`. It takes the libraries and the GPUs that it finds. Under
`taskset -c 0`, all our threads share a core with the loop, and no core is faster than another.
"""

import asyncio
import functools
import importlib
import importlib.util
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from measure import race, row, seconds

import dataflow as df
from dataflow.scheduler.telemetry.sampling import Sampler

COST = 1.05
SECONDS, ROUNDS = 1.0, 7
SIZES = {"small": 32, "large": 1024}


@df.function
def relax(xp: Any, a: Any, x: Any, steps: int) -> Any:
    """On a device, it waits for no result."""
    for _ in range(steps):
        x = xp.tanh(a @ x) + 0.5 * x
    return x


@df.function
def converge(xp: Any, a: Any, x: Any, steps: int) -> Any:
    """Its test waits in each iteration, and its samples carry digests."""
    error, rate = 1.0, 1e-3 ** (1 / steps)
    while xp.max(xp.abs(x)) * error > 1e-3:
        x, error = xp.tanh(a @ x) + 0.5 * x, error * rate
    return x


@df.function
def observed(xp: Any, a: Any, x: Any, steps: int) -> Any:
    try:
        return converge(xp, a, x, steps)
    finally:
        pass


def places() -> Iterator[tuple[str, Any, Callable[[Any], Any]]]:
    """Each with its namespace, and what puts an array there."""
    yield "NumPy", np, np.asarray
    found = {x: importlib.import_module(x) for x in ("torch", "jax", "cupy") if _is_installed(x)}
    if torch := found.get("torch"):
        yield "PyTorch", torch, torch.tensor
        if torch.cuda.is_available():
            yield "PyTorch, GPU", torch, lambda array: torch.tensor(array, device="cuda")
    if jax := found.get("jax"):
        yield f"JAX, {jax.default_backend().upper()}", jax.numpy, jax.numpy.asarray
    if (cupy := found.get("cupy")) and cupy.cuda.is_available():
        yield "CuPy", cupy, cupy.asarray


def _is_installed(name: str) -> bool:
    return importlib.util.find_spec(name) is not None


async def share_of_samples(run: Callable[[], Any]) -> float:
    """By the samplers' own clocks. Unlike a ratio of two runs, it is not lost in the noise."""
    with mock.patch.object(Sampler, "close", autospec=True, side_effect=Sampler.close) as close:
        elapsed = await seconds(run)
    return sum(x._spent for x in {call.args[0] for call in close.call_args_list}) / elapsed


async def measure(sessions: list[df.Session], label: str, loop: Any, args: tuple[Any, ...]) -> None:
    """A time ends when the result has been read, and so when the device has done its work."""

    def direct(steps: int) -> float:
        return float(loop(*args, steps).sum())

    async def watched(session: df.Session) -> float:
        return float((await session.run(loop, *args, steps)).sum())

    direct(200)
    steps = round(200 * SECONDS / await seconds(lambda: direct(200)))
    assert await watched(sessions[0]) == direct(steps)
    runs = [functools.partial(watched, session) for session in sessions]
    bare, ours, logged = await race(lambda: asyncio.to_thread(direct, steps), *runs, rounds=ROUNDS)
    shares = [await share_of_samples(run) for run in runs]
    detail = f"with a log {logged / bare:.2f} x; samples {shares[0]:.1%}, {shares[1]:.1%}; "
    detail += f"{1e6 * bare / steps:.0f} us an iteration"
    row(label, ours / bare, "x", COST, detail)


async def main() -> None:
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        async with df.Session() as plain, df.Session(log=Path(folder, "log.jsonl")) as logged:
            for name, xp, put in places():
                for size, n in SIZES.items():
                    data = rng.normal(size=(n, n)) / n**0.5, rng.normal(size=(n, 8))
                    args = xp, *(put(array.astype(np.float32)) for array in data)
                    for loop in (relax, converge, observed):
                        label = f"{name}, {size}, {loop.__name__}"
                        await measure([plain, logged], label, loop, args)


if __name__ == "__main__":
    asyncio.run(main())
