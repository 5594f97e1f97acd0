"""The `dataflow` command."""

import io
import sys

import typer

from dataflow.cli import jobs, monitoring, running, submitting, views, watching

app = typer.Typer(
    help="Run NumPy loops as async dataflow graphs, and see why they do not end.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_TAKES_ARGUMENTS = {"ignore_unknown_options": True}  # So that -1 is an argument.


@app.callback()
def _escape_what_cannot_be_encoded(context: typer.Context) -> None:
    # On Windows, redirected output has the system's code page. A watched script's is its own.
    stream = sys.stdout
    is_strict = isinstance(stream, io.TextIOWrapper) and stream.errors == "strict"
    if is_strict and context.invoked_subcommand != "watch":
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]


app.command()(views.demo)
app.command(context_settings=watching.SETTINGS)(watching.watch)
app.command()(monitoring.monitor)
app.command()(monitoring.report)
app.command(context_settings=_TAKES_ARGUMENTS)(views.inspect)
app.command(context_settings=_TAKES_ARGUMENTS)(running.run)
app.command(context_settings=_TAKES_ARGUMENTS, rich_help_panel="Durable jobs")(submitting.submit)
for _command in (running.worker, jobs.jobs, jobs.result, jobs.cancel, jobs.retry, jobs.prune):
    app.command(rich_help_panel="Durable jobs")(_command)
