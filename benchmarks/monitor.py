"""How fast the monitor reads a log, and in how much memory."""

import asyncio
import json
import logging
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
from measure import race, row
from more_loops import CASES

import dataflow as df
from dataflow.logs.files import opened
from dataflow.views.survey import survey_of


async def write_log(path: Path) -> None:
    """One run of each of the further loops, runaways included."""
    async with df.Session(log=path, watch=df.Watch(grace=0, stop_on="suspected")) as session:
        runs = [session.run(partial(df.while_loop, c.cond, c.body, c.init)) for c in CASES]
        await asyncio.gather(*runs, return_exceptions=True)


def repeated(path: Path, times: int) -> tuple[Path, int]:
    text, longer = path.read_text(), path.with_suffix(f".{times}")
    with longer.open("w") as file:
        file.writelines(text.replace('"run_id": "', f'"run_id": "{n}') for n in range(times))
    return longer, text.count("\n") * times


def survey(path: Path) -> None:
    with opened([str(path)]) as logs:
        survey_of(logs).read()


def only_parse(path: Path) -> None:
    with path.open() as file:
        for line in file:
            json.loads(line)


def peak(path: Path) -> int:
    tracemalloc.start()
    survey(path)
    _, most = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return most


async def main() -> None:
    logging.disable()
    with tempfile.TemporaryDirectory() as folder, np.errstate(all="ignore"):
        await write_log(path := Path(folder, "events"))
        (short, _), (long, lines) = repeated(path, 10), repeated(path, 50)
        parsing, ours = await race(partial(only_parse, long), partial(survey, long), rounds=4)
        rate = f"{lines / ours:,.0f} lines a second, {ours / parsing:.1f} x json.loads alone"
        row("monitor, time a line", ours / lines * 1e6, "us", 20, rate)
        few, many = peak(short), peak(long)
        row("monitor, peak memory, 5 x the lines", many / few, "x", 1.1, f"{many / 1e6:.0f} MB")


if __name__ == "__main__":
    asyncio.run(main())
