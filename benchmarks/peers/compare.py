"""Times every engine in one run: `python -m peers.compare [DATA_FOLDER] [--chart FILE.svg]`.

Each engine has a process of its own, so that none changes another's allocator or threads. They take
turns, and a figure is the median of the ratios to plain NumPy within a round. It needs Linux.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from measure import COMPILE_SECONDS, with_peak
from workloads import WORKLOADS

from peers.engines import ENGINES, Work
from peers.works import REAL

ROUNDS = 5
SETTLE = 0.12
"""Idle BLAS threads spin for about this long, and would slow the next engine."""

Table = dict[str, dict[str, float]]

_work: Work


def first_call(engine: str, name: str, data: Path) -> tuple[float, Any] | None:
    """Its seconds, with tracing and compiling, and the first loop's result."""
    global _work
    __import__(ENGINES[engine][0])
    started = time.perf_counter()
    try:
        _work = ENGINES[engine][1](name, data)
        states = _work()
    except Exception as error:
        print(f"{engine} cannot run {name}: {type(error).__name__}", file=sys.stderr)
        return None
    seconds = time.perf_counter() - started
    while engine == "native=True" and time.perf_counter() < started + seconds + COMPILE_SECONDS:
        states = _work()
    return seconds, np.asarray(states[0][1])


def warm_call() -> tuple[float, float]:
    return with_peak(_work)


def import_time(module: str, cache: str) -> float:
    """The best of four, with bytecode as an installed package has it."""
    code = f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    env |= {"PYTHONPYCACHEPREFIX": cache} if module.startswith("dataflow") else {}
    command = [sys.executable, "-c", code]
    runs = (subprocess.run(command, capture_output=True, check=True, env=env) for _ in range(4))
    return min(float(run.stdout) for run in runs)


def measure(pools: dict[str, ProcessPoolExecutor], name: str, data: Path) -> list[dict[str, float]]:
    """The warm ratios, the first calls and the peak memories of the engines that can run it."""
    calls = {
        engine: pool.submit(first_call, engine, name, data).result()
        for engine, pool in pools.items()
    }
    firsts = {engine: call for engine, call in calls.items() if call}
    for engine, (_, result) in firsts.items():
        # The recurrences of `frames` are chaotic enough to show another order of rounding.
        np.testing.assert_allclose(result, firsts["NumPy"][1], 1e-3, 1e-3, err_msg=engine)
    rounds: dict[str, list[tuple[float, float]]] = {engine: [] for engine in firsts}
    for _ in range(ROUNDS):
        for engine, results in rounds.items():
            time.sleep(SETTLE)
            results.append(pools[engine].submit(warm_call).result())
    plain = np.array(rounds["NumPy"])[:, 0]
    return [
        {engine: np.median(np.array(rows)[:, 0] / plain) for engine, rows in rounds.items()},
        {engine: seconds for engine, (seconds, _) in firsts.items()},
        {engine: np.array(rows)[:, 1].max() for engine, rows in rounds.items()},
    ]


def show(title: str, table: Table) -> None:
    print(f"\n| {title} | {' | '.join(ENGINES)} |\n|{'---|' * (len(ENGINES) + 1)}")
    for name, row in table.items():
        cells = (
            f"{row[e]:.{0 if row[e] >= 10 else 2 if row[e] >= 0.1 else 3}f}"
            if e in row
            else "fails"
            for e in ENGINES
        )
        print(f"| `{name}` | {' | '.join(cells)} |")


def draw(ratios: Table, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams["svg.fonttype"] = "none"
    figure = Figure(figsize=(9, 4), layout="constrained")
    axes, engines = figure.subplots(), list(ENGINES)[1:]
    colours = ["#0b5394", "#3d9be9", "#e69f00", "#cc79a7", "#009e73", "#999999"]
    for index, (engine, colour) in enumerate(zip(engines, colours, strict=True)):
        heights = np.array([row.get(engine, np.nan) for row in ratios.values()])
        places = np.arange(len(ratios)) + (index - 2.5) * 0.14
        axes.bar(places, heights - 1, 0.13, bottom=1, label=engine, color=colour)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(yscale="log", ylabel="warm time / plain NumPy (lower is faster)")
    axes.set_xticks(range(len(ratios)), list(ratios))
    axes.yaxis.set_major_formatter("{x:g}")
    figure.legend(loc="outside upper center", ncols=len(engines), frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", nargs="?", type=Path, help="the folder of the real-data examples")
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()
    tables: list[Table] = [{}, {}, {}]
    with tempfile.TemporaryDirectory() as cache:
        os.environ |= {"TF_CPP_MIN_LOG_LEVEL": "3", "XDG_CACHE_HOME": cache}
        context = multiprocessing.get_context("spawn")
        pools = {engine: ProcessPoolExecutor(1, context) for engine in ENGINES}
        for name in [*WORKLOADS, *(REAL if args.data else ())]:
            for table, row in zip(tables, measure(pools, name, args.data), strict=True):
                table[name] = row
        for pool in pools.values():
            pool.shutdown()
        tables[1]["import"] = {name: import_time(ENGINES[name][0], cache) for name in ENGINES}
    titles = "Warm time / NumPy's", "First call, s", "Peak memory of the process, MB"
    for title, table in zip(titles, tables, strict=True):
        show(title, table)
    if args.chart:
        draw(tables[0], args.chart)


if __name__ == "__main__":
    main()
