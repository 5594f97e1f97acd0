"""`dataflow demo`: solvers side by side, with their progress drawn from their events."""

import time
from dataclasses import dataclass

import anyio
import structlog
from rich.console import Console
from rich.live import Live
from rich.panel import Panel
from rich.table import Column, Table
from rich.text import Text

from dataflow import events
from dataflow.errors import RunawayLoopError
from dataflow.runtime.run import Run
from dataflow.runtime.session import Session
from dataflow.termination.report import Report, show
from dataflow.views.solvers import problems


@dataclass
class _Row:
    name: str
    iteration: int = 0
    condition: str = ""
    seconds: float = 0.0
    status: str = "running"
    report: Report | None = None

    async def follow(self, run: Run) -> None:
        async for event in run:
            if event["event"] == events.LOOP_ITERATION and event["comparisons"]:
                test = event["comparisons"][0]
                self.condition = f"{show(test['left'])} {test['op']} {show(test['right'])}"
                self.iteration, self.seconds = event["iteration"], event["elapsed"]
        try:
            await run
            self.status = "converged"
        except RunawayLoopError as error:
            self.status, self.report = "runaway", error.report


def _table(rows: list[_Row]) -> Table:
    table = Table(
        "loop",
        Column("iteration", justify="right"),
        Column("condition", min_width=20),
        Column("seconds", justify="right"),
        Column("status", min_width=9),
    )
    colors = {"running": "yellow", "converged": "green", "runaway": "red"}
    for row in rows:
        status = Text(row.status, colors[row.status])
        table.add_row(row.name, f"{row.iteration:,}", row.condition, f"{row.seconds:.1f}", status)
    return table


async def show_demo(console: Console) -> None:
    work = problems()
    rows = [_Row(solver.__name__) for solver, _ in work]
    console.print("Four NumPy loops share one asyncio program. One of them can never end.")
    started = time.perf_counter()
    # The table shows the runaway, so its warning need not be printed too.
    quiet = structlog.wrap_logger(structlog.ReturnLogger(), processors=[])
    with Live(
        get_renderable=lambda: _table(rows), console=console, refresh_per_second=10, transient=True
    ):
        async with Session(log=quiet) as session, anyio.create_task_group() as readers:
            for row, (solver, args) in zip(rows, work, strict=True):
                readers.start_soon(row.follow, session.start(solver, *args))
    console.print(_table(rows))
    for report in filter(None, (row.report for row in rows)):
        console.print(Panel(Text(str(report)), title="RunawayLoopError", expand=False))
    console.print(f"All settled in {time.perf_counter() - started:.1f} s.", highlight=False)
