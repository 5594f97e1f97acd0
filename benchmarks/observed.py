"""What observing shows of library solvers, how soon it stops them, and what it costs.

Run `python benchmarks/observed.py [TEXT ...]`, for the solvers whose names hold one of the texts.
"""

import asyncio
import statistics
import sys
import time
from typing import Any

import numpy as np
from measure import race, seconds
from solvers import SOLVERS, Call

import dataflow as df

COST, STOP = 1.10, 0.2
ROUNDS = 9
DEADLINES = (0.15, 0.3, 0.45, 0.6)
"""As shares of the direct call's time."""

Event = dict[str, Any]


async def events_of(session: df.Session, call: Call) -> list[Event]:
    run = session.start(df.function(call))
    events = [event async for event in run]
    np.testing.assert_allclose(await run, call())
    return events


def main_loop(events: list[Event]) -> list[Event]:
    """The events of the innermost loop that took half of the run's time."""
    exits = [event for event in events if event["event"] == "frame.exited"]
    last = next((x for x in exits if x["duration"] > events[-1]["duration"] / 2), None)
    key = last and (last["frame"], last["instance"])
    return [event for event in events if (event.get("frame"), event.get("instance")) == key]


def halfway_error(loop: list[Event]) -> str:
    """That of the seconds left, in the last forecast before half of the loop's time."""
    elapsed, error = 0.0, "none"
    for event in loop:
        elapsed = event.get("elapsed", elapsed)
        if event["event"] == "loop.forecast" and elapsed <= loop[-1]["duration"] / 2:
            error = f"{event['seconds_left'] / (loop[-1]['duration'] - elapsed) - 1:+.0%}"
            error += ", as a bound" * event["upper_bound"]
    return error


async def time_to_stop(session: df.Session, call: Call, timeout: float) -> float:
    started = time.perf_counter()
    try:
        await session.run(df.function(call), timeout=timeout)
    except TimeoutError:
        return time.perf_counter() - started - timeout
    raise AssertionError("It ended before its deadline.")


async def measure(session: df.Session, name: str, call: Call) -> tuple[float, float, bool]:
    function = df.function(call)
    events = await events_of(session, call)
    loop, is_suspected = main_loop(events), any(x["event"] == "loop.runaway" for x in events)
    direct, ours = await race(call, lambda: session.run(function), rounds=ROUNDS)
    quickest = min(direct, await seconds(call))
    stop = max([await time_to_stop(session, call, share * quickest) for share in DEADLINES])
    seen = f"{loop[0]['frame'].rpartition('/')[2]}: {loop[0]['code']}" if loop else "no Python loop"
    print(
        f"{name:<33}{direct:>6.1f} s{ours / direct:>7.2f} x{stop * 1e3:>6.0f} ms  "
        f"{halfway_error(loop):<22}{seen:.70}{'  SUSPECTED' * is_suspected}",
        flush=True,
    )
    return ours / direct, stop, is_suspected


async def main(texts: list[str]) -> None:
    names = [name for name in SOLVERS if not texts or any(text in name for text in texts)]
    print(f"{'solver':<33}{'direct':>8}{'cost':>9}{'stop':>9}  {'half-way forecast':<22}loop")
    async with df.Session() as session:
        results = [await measure(session, name, SOLVERS[name]()) for name in names]
    costs, stops, suspicions = zip(*results, strict=True)
    print(
        f"cost: median {statistics.median(costs):.2f} x, worst {max(costs):.2f} x (<= {COST}); "
        f"stop: worst {max(stops) * 1e3:.0f} ms (<= {STOP * 1e3:.0f}); suspected: {sum(suspicions)}"
    )


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:]))
