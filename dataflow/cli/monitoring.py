"""The commands that read logs."""

import contextlib
import math
import os
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from dataflow.logs.files import LogError, opened
from dataflow.logs.foreign import Metric
from dataflow.termination.report import printable
from dataflow.views import page
from dataflow.views.monitor import monitor as show_loops
from dataflow.views.survey import MALFORMED, survey_of

Logs = Annotated[
    list[str],
    typer.Argument(metavar="LOG...", help="Logs, plain or gzipped, or - for standard input."),
]


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="Another program's log")


IterationOption = Annotated[str | None, _option("FIELD", "The field that counts, such as step.")]
ValueOption = Annotated[
    str | None, _option("FIELD", "The field to judge, such as loss or eval.loss.")
]
TargetOption = Annotated[float | None, _option("NUMBER", "The value at which a loop is done.")]
ByOption = Annotated[str | None, _option("FIELD", "The field that tells several loops apart.")]


def monitor(
    logs: Logs,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Stay live until Ctrl-C.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one object a loop.")] = False,
    iteration: IterationOption = None,
    value: ValueOption = None,
    target: TargetOption = None,
    by: ByOption = None,
) -> None:
    """Show each loop's progress, trend, forecast and verdict.

    Exits with 0 if all is healthy, 1 for a runaway, and 2 for unreadable input.
    """
    if follow:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    with _reading(logs):
        metric = _metric(iteration, value, target, by)
        found_runaway = show_loops(logs, metric, follow=follow, as_json=as_json)
    raise typer.Exit(int(found_runaway))


def report(
    logs: Logs,
    output: Annotated[Path, typer.Option("--output", "-o", help="The page.")] = Path("report.html"),
    iteration: IterationOption = None,
    value: ValueOption = None,
    target: TargetOption = None,
    by: ByOption = None,
) -> None:
    """Write one self-contained page with convergence plots, a timeline and the reports."""
    with _reading(logs), opened(logs) as files:
        if output.exists() and any(log != "-" and os.path.samefile(log, output) for log in logs):
            raise LogError(f"The page would overwrite the log {output}. Give -o another path.")
        survey = survey_of(files, _metric(iteration, value, target, by))
        survey.read()
        html = page.render(survey, [os.path.basename(file.name) for file in files])
        try:
            output.write_text(html, encoding="utf-8", errors="replace")
        except OSError as error:
            raise LogError(f"Cannot write {output}: {error.strerror}. Check -o.") from error
    typer.echo(printable("\n".join([*survey.notes(), f"Wrote {output}."])))


def _metric(
    iteration: str | None, value: str | None, target: float | None, by: str | None
) -> Metric | None:
    if (iteration, value, target, by) == (None, None, None, None):
        return None
    if iteration is None or value is None:
        raise LogError(
            "Another program's log needs both --iteration and --value, as in "
            "--iteration step --value loss. With no options, its numeric fields are listed."
        )
    if target is not None and not math.isfinite(target):
        raise LogError(f"--target must be a finite number, not {target}. It may be left out.")
    return Metric(iteration, value, target, by)


@contextlib.contextmanager
def _reading(logs: list[str]) -> Iterator[None]:
    try:
        yield
    except (LogError, *MALFORMED) as error:
        damage = f"An event in {', '.join(logs)} has been altered, and cannot be read: {error!r}."
        typer.echo(printable(str(error) if isinstance(error, LogError) else damage), err=True)
        raise typer.Exit(2) from error
