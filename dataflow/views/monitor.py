"""`dataflow monitor`: the loops of some logs, as a table or as JSON, once or live."""

import contextlib
import json
import time
from collections.abc import Sequence

from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from dataflow.logs.files import opened
from dataflow.logs.foreign import Metric
from dataflow.termination.ledger import LoopStatus
from dataflow.termination.report import printable
from dataflow.views import cells
from dataflow.views.survey import Survey, survey_of

_POLL = 0.25
_REPORTS_SHOWN = 3
_COLORS = {"bad": "red", "doubtful": "yellow", "live": "cyan", "fine": ""}


def monitor(paths: Sequence[str], metric: Metric | None, *, follow: bool, as_json: bool) -> bool:
    """Returns whether there was a runaway. Following goes on until Ctrl-C, or the end of a pipe."""
    console = Console()
    if not console.is_terminal:
        console.width = max(console.width, 160)  # A row that is piped should stay one line.
    with opened(paths) as logs:
        survey = survey_of(logs, metric, _print_json) if as_json else survey_of(logs, metric)
        if follow:
            with contextlib.suppress(KeyboardInterrupt):
                _follow(survey, None if as_json else console, any(log.is_stream for log in logs))
        else:
            survey.read()
    if as_json:
        for loop in survey.live():
            _print_json(loop)
        for note in survey.notes():
            Console(stderr=True, soft_wrap=True).print(plain(note))
    else:
        console.print(_screen(survey, survey.loops(), with_reports=True))
    return survey.has_runaway


def plain(text: str, style: str = "") -> Text:
    """Text from a log, which must not act as markup or as a terminal's control codes."""
    return Text(printable(text), style)


def _print_json(loop: LoopStatus) -> None:
    print(json.dumps(loop.as_json()), flush=True)


def _follow(survey: Survey, console: Console | None, has_stream: bool) -> None:
    def screen() -> RenderableType:
        assert console is not None
        with survey.lock:
            # The latest that fit on the screen.
            return _screen(survey, survey.loops()[-max((console.height - 8) // 2, 3) :])

    with contextlib.ExitStack() as stack:
        if console and console.is_terminal:
            stack.enter_context(Live(get_renderable=screen, console=console, transient=True))
        if has_stream:
            survey.read()  # It blocks until the pipe is closed.
            return
        printed = 0, False
        while True:
            survey.read(more_to_come=True)
            seen = survey.lines_used, survey.skipped > 0
            if console and not console.is_terminal and seen != printed:
                printed = seen
                console.print(_screen(survey, survey.loops()))
            time.sleep(_POLL)


def loop_table(loops: list[LoopStatus], *, has_runs: bool = True) -> Table:
    """Without `has_runs`, the loops are all of one run, and its column is left out."""
    shown = slice(0 if has_runs else 1, None)
    columns = (
        Column(name, justify="right" if name == "iteration" else "left", overflow="fold")
        for name in cells.HEADINGS[shown]
    )
    table = Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1)
    )
    for loop in loops:
        table.add_row(*map(plain, cells.cells(loop)[shown]), style=_COLORS[cells.mood(loop)])
    return table


def _screen(survey: Survey, loops: list[LoopStatus], with_reports: bool = False) -> RenderableType:
    overview = survey.overview()
    lines = [cells.totals(overview, len(loops)), *overview.findings(), *survey.notes()]
    if with_reports:
        runaways = {(loop.frame, loop.verdict.cause): loop for loop in loops if loop.verdict}
        lines += [f"\n{loop.report}" for loop in list(runaways.values())[-_REPORTS_SHOWN:]]
    text = plain("\n".join(lines))
    return Group(loop_table(loops), "", text) if loops else text
