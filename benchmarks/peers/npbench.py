"""NPBench's NumPy kernels under `@df.function`, beside its authors' Numba and JAX ports.

    python -m peers.npbench SUITE [KERNEL ...] [--chart FILE.svg]

SUITE has NPBench's folders `bench_info` and `benchmarks`. Each kernel and engine gets a process,
where it takes turns with plain NumPy. A figure is its best time over NumPy's best. It needs Linux.
"""

import argparse
import copy
import json
import multiprocessing
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from measure import COMPILE_SECONDS, with_peak

ENGINES = "default", "native=True", "Numba", "JAX"
PORTS = {"Numba": "_numba_n", "JAX": "_jax"}
PRESET = "M"
ROUNDS = 5


class Figures(NamedTuple):
    time: float
    memory: float
    """The peak of the whole process during a call, over that during NumPy's."""
    compiling: float


class Kernel:
    def __init__(self, suite: Path, name: str) -> None:
        self._info = json.loads((suite / "bench_info" / f"{name}.json").read_text())["benchmark"]
        self._stem = suite / "benchmarks" / self._info["relative_path"] / self._info["module_name"]
        known = dict(self._info["parameters"][PRESET])
        if setup := self._info.get("init"):
            made = self._load("", setup["func_name"])(*map(known.get, setup["input_args"]))
            names = setup["output_args"]
            known.update(zip(names, made if len(names) > 1 else [made], strict=True))
        self.arguments = [known[name] for name in self._info["input_args"]]

    def port(self, suffix: str) -> Callable[..., Any]:
        return self._load(suffix, self._info["func_name"])

    def with_outputs(self, suffix: str) -> Callable[..., Any]:
        """The port, which also returns the arguments that it writes."""
        names, folder = self._info["input_args"], Path(tempfile.mkdtemp())
        results = ", ".join([f"port({', '.join(names)})", *self._info["output_args"]])
        (folder / "call.py").write_text(f"def call({', '.join(names)}):\n    return {results},\n")
        return runpy.run_path(str(folder / "call.py"), {"port": self.port(suffix)})["call"]

    def _load(self, suffix: str, name: str) -> Any:
        return runpy.run_path(f"{self._stem}{suffix}.py")[name]


def arrays_of(result: Any) -> list[Any]:
    if isinstance(result, tuple | list):
        return [array for part in result for array in arrays_of(part)]
    return [] if result is None else [np.asarray(result)]


def check(engine: str, result: Any, expected: Any) -> None:
    """JAX's ports return other things than the kernels do."""
    pairs = [] if engine == "JAX" else zip(arrays_of(result), arrays_of(expected), strict=True)
    for found, wanted in pairs:
        is_equal = np.array_equal(found, wanted, equal_nan=True)
        is_close = np.linalg.norm(found - wanted) <= 1e-5 * np.linalg.norm(wanted)
        if not (is_equal or (is_close and engine != "default")):
            raise ArithmeticError("its result differs")


def noting_requests() -> dict[str, str]:
    """The sources that are sent to the compiler from now on, by name."""
    from dataflow.backends.native.library import Routine

    sources, request = {}, Routine.request
    Routine.request = lambda self: (sources.update({self.name: self.source}), request(self))[1]
    return sources


def compiling_seconds(sources: dict[str, str]) -> float:
    """Those of the compiler's process for all of them, start-up included."""
    from dataflow.backends.native import compiler

    started, command = time.perf_counter(), [sys.executable, compiler.__file__, ""]
    subprocess.run(command, input=json.dumps(sources), text=True, capture_output=True, check=True)
    return time.perf_counter() - started


def measure(suite: Path, name: str, engine: str) -> Figures:
    warnings.simplefilter("ignore")
    kernel, sources = Kernel(suite, name), noting_requests() if engine == "native=True" else {}
    plain = call = kernel.with_outputs("_numpy")

    def fresh() -> list[Any]:
        return copy.deepcopy(kernel.arguments)

    given = fresh
    if engine == "Numba":
        call = kernel.with_outputs(PORTS[engine])
    elif engine == "JAX":
        import jax

        jax.config.update("jax_enable_x64", True)
        port, done = kernel.port(PORTS[engine]), jax.block_until_ready

        def call(*arguments: Any) -> Any:
            return done(port(*arguments))

        def given() -> list[Any]:
            return done([jax.numpy.array(x) if type(x) is np.ndarray else x for x in fresh()])
    else:
        import dataflow as df

        function = df.function(plain)

        def call(*arguments: Any) -> Any:
            return df.run(function, *arguments, native=engine == "native=True")

    warm_at = time.perf_counter() + COMPILE_SECONDS * (engine == "native=True")
    call(*given())
    while time.perf_counter() < warm_at:
        call(*given())
    check(engine, call(*given()), plain(*fresh()))
    rounds = [[*with_peak(plain, *fresh()), *with_peak(call, *given())] for _ in range(ROUNDS)]
    plain_time, plain_memory, seconds, memory = np.min(rounds, axis=0)
    compiling = compiling_seconds(sources) if sources else 0.0
    return Figures(seconds / plain_time, memory / plain_memory, compiling)


def in_own_process(suite: Path, name: str, engine: str) -> Figures | None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            return process.submit(measure, suite, name, engine).result()
        except Exception as error:
            print(f"{engine} fails on {name}: {str(error)[:100]}", file=sys.stderr)
            return None


Results = dict[str, dict[str, Figures | None]]


def summarize(results: Results) -> None:
    """A kernel that an engine cannot run counts as plain NumPy."""
    for engine in ENGINES:
        found = {name: figures for name, row in results.items() if (figures := row[engine])}
        times = [row[engine].time if name in found else 1 for name, row in results.items()]
        slowest, largest = (max(found, key=lambda x, i=i: found[x][i]) for i in (0, 1))
        print(
            f"{engine}: {statistics.geometric_mean(times):.3f} x NumPy, {len(found)} right; "
            f"slowest {slowest} {found[slowest].time:.2f}; memory at the median "
            f"{statistics.median(x.memory for x in found.values()):.2f}, "
            f"at most {found[largest].memory:.2f} in {largest}"
        )
        if seconds := [x.compiling for x in found.values() if x.compiling]:
            print(
                f"  compiling: median {statistics.median(seconds):.2f} s, most {max(seconds):.2f} s"
            )


def draw(results: Results, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams["svg.fonttype"] = "none"
    times = {name: [x.time if x else np.nan for x in row.values()] for name, row in results.items()}
    names = sorted(times, key=lambda name: -np.nan_to_num(times[name][1], nan=1))
    figure = Figure(figsize=(8, 1 + len(names) / 4), layout="constrained")
    axes, styles = figure.subplots(), ["o #999999", "o #0b5394", "^ #009e73", "s #cc79a7"]
    for index, (engine, style) in enumerate(zip(ENGINES, styles, strict=True)):
        marker, colour = style.split()
        ratios = [times[name][index] for name in names]
        axes.scatter(
            ratios, names, marker=marker, color=colour, label=engine, zorder=3 + (index == 1)
        )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.grid(axis="y", color="#e5e5e5")
    axes.set(xscale="log", xlabel="warm time / plain NumPy (lower is faster)")
    axes.xaxis.set_major_formatter("{x:g}")
    figure.legend(loc="outside upper center", ncols=len(ENGINES), frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suite", type=Path)
    parser.add_argument("kernels", nargs="*")
    parser.add_argument("--chart", type=Path)
    args, results = parser.parse_args(), Results()
    print(f"| Kernel | {' | '.join(ENGINES)} |\n|{'---|' * (len(ENGINES) + 1)}")
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"XDG_CACHE_HOME": folder, "TMPDIR": folder}
        for name in args.kernels or sorted(x.stem for x in args.suite.glob("bench_info/*.json")):
            row = results[name] = {x: in_own_process(args.suite, name, x) for x in ENGINES}
            cells = (f"{x.time:.{2 + (x.time < 0.1)}f}" if x else "fails" for x in row.values())
            print(f"| `{name}` | {' | '.join(cells)} |", flush=True)
    summarize(results)
    if args.chart:
        draw(results, args.chart)


if __name__ == "__main__":
    main()
