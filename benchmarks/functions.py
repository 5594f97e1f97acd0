"""The time that each textbook algorithm takes as a graph, beside that of its direct call.

Run `python benchmarks/functions.py [NAME ...]`. Without names, it measures all of them.
"""

import argparse
import asyncio
import statistics

from measure import race, row
from textbook import CASES, Case

import dataflow as df

TARGET = 1.3
ROUNDS = 7


async def against_direct(session: df.Session, case: Case) -> float:
    # A call may use up its arguments, so each gets its own. A race begins with a warm-up round.
    unused = [case.arguments(large=True) for _ in range(2 * (ROUNDS + 1))]
    calls = iter(unused)
    direct, ours = await race(
        lambda: case.function(*next(calls)),
        lambda: session.run(case.function, *next(calls)),
        rounds=ROUNDS,
    )
    row(f"{case.name} / direct call", ours / direct, "x", TARGET, f"direct: {direct * 1e3:.0f} ms")
    return ours / direct


async def main(cases: list[Case]) -> None:
    async with df.Session() as session:
        ratios = {case.name: await against_direct(session, case) for case in cases}
    worst = max(ratios, key=ratios.__getitem__)
    row(f"median of {len(ratios)}", statistics.median(ratios.values()), "x", TARGET)
    row("worst", ratios[worst], "x", TARGET, worst)


def selected_cases() -> list[Case]:
    cases = {case.name: case for case in CASES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(cases))
    names = parser.parse_args().names
    if unknown := [name for name in names if name not in cases]:
        parser.error(f"no case is named {', '.join(unknown)}; --help lists them")
    return [cases[name] for name in names or cases]


if __name__ == "__main__":
    asyncio.run(main(selected_cases()))
