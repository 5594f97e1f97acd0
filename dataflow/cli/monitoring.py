"""The commands that read logs."""

import contextlib
import os
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from dataflow.logs import LogError, opened
from dataflow.views import page
from dataflow.views.monitor import monitor as show_loops
from dataflow.views.survey import MALFORMED, Survey

Logs = Annotated[
    list[str],
    typer.Argument(metavar="LOG...", help="Event logs, plain or gzipped, or - for standard input."),
]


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
        found_runaway = show_loops(logs, follow=follow, as_json=as_json)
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


@contextlib.contextmanager
def _reading(logs: list[str]) -> Iterator[None]:
    try:
        yield
    except (LogError, *MALFORMED) as error:
        damage = f"An event in {', '.join(logs)} has been altered, and cannot be read: {error!r}."
        typer.echo(error if isinstance(error, LogError) else damage, err=True)
        raise typer.Exit(2) from error
