"""The commands that show logs and graphs."""

import contextlib
import os
import signal
from collections.abc import Iterator
from pathlib import Path
from traceback import format_exception_only
from typing import Annotated

import anyio
import typer
from rich.console import Console

from dataflow.cli.common import CallArguments, TargetArgument, say
from dataflow.errors import RunawayLoopError
from dataflow.logs import LogError, opened
from dataflow.runtime.blocking import run
from dataflow.targets import TargetError, load_arguments, load_target
from dataflow.views import inspection, page
from dataflow.views import monitor as monitoring
from dataflow.views.demo import show_demo
from dataflow.views.recorder import Recorder
from dataflow.views.survey import MALFORMED, Survey

Logs = Annotated[
    list[str],
    typer.Argument(metavar="LOG...", help="Event logs, plain or gzipped, or - for standard input."),
]


def demo() -> None:
    """Run several solvers side by side, and catch one that would never end."""
    anyio.run(show_demo, Console())


def monitor(
    logs: Logs,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Stay live until Ctrl-C.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one object a loop.")] = False,
) -> None:
    """Show each loop's progress, trend, forecast and verdict.

    Exits with 0 if all is healthy, 1 for a runaway, and 2 for unreadable input.
    """
    if follow:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    with _reading(logs):
        found_runaway = monitoring.monitor(logs, follow=follow, as_json=as_json)
    raise typer.Exit(int(found_runaway))


def report(
    logs: Logs,
    output: Annotated[Path, typer.Option("--output", "-o", help="The page.")] = Path("report.html"),
) -> None:
    """Write one self-contained page with convergence plots, a timeline and the reports."""
    with _reading(logs), opened(logs) as files:
        if output.exists() and any(log != "-" and os.path.samefile(log, output) for log in logs):
            raise LogError(f"The page would overwrite the log {output}. Give -o another path.")
        survey = Survey(files)
        survey.read()
        html = page.render(survey, [os.path.basename(file.name) for file in files])
        try:
            output.write_text(html, encoding="utf-8", errors="replace")
        except OSError as error:
            raise LogError(f"Cannot write {output}: {error.strerror}. Check -o.") from error
    typer.echo("\n".join([*survey.notes(), f"Wrote {output}."]))


def inspect(
    target: TargetArgument,
    args: CallArguments = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A picture: .html, .svg, .mmd or .dot.")
    ] = None,
    log: Annotated[str | None, typer.Option(help="Weigh frames by this log's times.")] = None,
    trace: Annotated[Path | None, typer.Option(help="Run it, and save a Chrome trace.")] = None,
    steps: Annotated[bool, typer.Option("--steps", help="Run it, and print each op.")] = False,
    frame: Annotated[str | None, typer.Option(help="Print only this frame's steps.")] = None,
) -> None:
    """Show a function's frames, what can run at once, and what the optimizer does."""
    recorder = Recorder()
    try:
        values = load_arguments(target, args or ())
        graph = inspection.graph_of(load_target(target), values)
        notes = inspection.describe(graph, log)
        say(notes)
        if output:
            inspection.write_picture(graph, output, notes)
        if trace or steps or frame:
            try:
                run(graph, *values.args, listeners=[recorder])
            finally:  # The steps up to an error or a Ctrl-C are the ones that matter most.
                if trace:
                    recorder.save_chrome_trace(trace)
                if steps or frame:
                    say(recorder.steps(frame))
    except Exception as error:
        is_ours = isinstance(error, TargetError | LogError)
        typer.echo(error if is_ours else "".join(format_exception_only(error)).strip(), err=True)
        raise typer.Exit(1 if isinstance(error, RunawayLoopError) else 2) from error


@contextlib.contextmanager
def _reading(logs: list[str]) -> Iterator[None]:
    try:
        yield
    except (LogError, *MALFORMED) as error:
        damage = f"An event in {', '.join(logs)} has been altered, and cannot be read: {error!r}."
        typer.echo(error if isinstance(error, LogError) else damage, err=True)
        raise typer.Exit(2) from error
