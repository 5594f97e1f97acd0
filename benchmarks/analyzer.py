"""How well the analyzer judges a corpus of loops.

    python benchmarks/analyzer.py [--plain] [CORPUS.py ...]

A corpus has `CASES`, each with `name`, `truth` (ends, repeats or drifts), `init`, `cond` and
`body`. The loops of `more_loops.py` are always judged. Each is run as a `df.while_loop`, or with
`--plain`, as a `while` statement under `@df.function`.
"""

import asyncio
import logging
import runpy
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

import dataflow as df

BUDGETS = {"drifts": 20_000, "repeats": 100_000, "ends": None}


@df.function
def plain_loop(cond: Any, body: Any, state: Any) -> None:
    while cond(state):
        state = body(state)


async def events_of(case: Any, is_plain: bool) -> list[dict[str, Any]]:
    watch = df.Watch(grace=0, budget=BUDGETS[case.truth])
    async with df.Session(watch=watch) as session:
        if is_plain:
            run = session.start(plain_loop, case.cond, case.body, case.init, timeout=60)
        else:
            run = session.start(lambda: df.while_loop(case.cond, case.body, case.init), timeout=60)
        return [event async for event in run]


def forecast_error(events: list[dict[str, Any]]) -> float | None:
    """How far off the iterations left were, in the last forecast of the loop's first half."""
    (end,) = (event["iterations"] for event in events if event["event"] == "frame.exited")
    forecasts = [e for e in events if e["event"] == "loop.forecast" and e["iteration"] <= end / 2]
    if not forecasts or forecasts[-1]["iteration"] < end / 3:
        return None
    return float(forecasts[-1]["iterations_left"] / (end - forecasts[-1]["iteration"]) - 1)


async def judge(path: Path, is_plain: bool) -> None:
    print(f"\n{path.name}")
    scores = {truth: [0, 0, 0] for truth in ("repeats", "drifts", "ends")}
    slowest = 0.0
    for case in runpy.run_path(str(path))["CASES"]:
        started = time.perf_counter()
        events = await events_of(case, is_plain)
        if events[-1]["status"] == "failed":
            print(f"  {case.truth:<8}{case.name:<34}not counted: {events[-1]['error']:.60}")
            continue
        verdicts = [e for e in events if e["event"] == "loop.runaway" and e["cause"] != "budget"]
        certainties = {verdict["certainty"] for verdict in verdicts}
        scores[case.truth][0] += 1
        scores[case.truth][1] += "proven" in certainties
        scores[case.truth][2] += "suspected" in certainties
        said = [f"{v['certainty']} {v['cause']} at {v['iteration']}" for v in verdicts]
        said += [e.get("cause", "") for e in events if e["event"] == "loop.warning"]
        if case.truth == "repeats":
            slowest = max(slowest, time.perf_counter() - started)
        elif case.truth == "ends" and (error := forecast_error(events)) is not None:
            said.append(f"forecast {error:+.0%}")
        print(f"  {case.truth:<8}{case.name:<34}{', '.join(said)}")
    for truth, (count, proven, suspected) in scores.items():
        print(f"{truth}: {proven} of {count} proven, {suspected} suspected")
    print(f"The slowest proof took {slowest:.2f} s.")


async def main() -> None:
    logging.disable()
    with np.errstate(all="ignore"):
        given = [Path(arg) for arg in sys.argv[1:] if arg != "--plain"]
        for path in [*given, Path(__file__).with_name("more_loops.py")]:
            await judge(path, is_plain="--plain" in sys.argv)


if __name__ == "__main__":
    asyncio.run(main())
