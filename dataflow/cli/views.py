"""The commands that show the demo and graphs."""

from pathlib import Path
from traceback import format_exception_only
from typing import Annotated

import anyio
import typer
from rich.console import Console

from dataflow.cli.common import CallArguments, TargetArgument, say
from dataflow.errors import RunawayLoopError
from dataflow.logs.files import LogError
from dataflow.runtime.blocking import run
from dataflow.targets import TargetError, load_arguments, load_target
from dataflow.views import inspection
from dataflow.views.demo import show_demo
from dataflow.views.recorder import Recorder


def demo() -> None:
    """Run several solvers side by side, and catch one that would never end."""
    anyio.run(show_demo, Console())


def inspect(
    target: TargetArgument,
    args: CallArguments = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A picture: .html, .svg, .mmd or .dot.")
    ] = None,
    ops: Annotated[bool, typer.Option("--ops", help="Draw ops in place of statements.")] = False,
    log: Annotated[str | None, typer.Option(help="Weigh frames by this log's times.")] = None,
    trace: Annotated[Path | None, typer.Option(help="Run it, and save a Chrome trace.")] = None,
    steps: Annotated[bool, typer.Option("--steps", help="Run it, and print each op.")] = False,
    frame: Annotated[str | None, typer.Option(help="Print only this frame's steps.")] = None,
) -> None:
    """Show a function's frames, what can run at once, and what the optimizer does."""
    recorder = Recorder()
    try:
        if ops and not output:
            raise TargetError("--ops is about the picture. Name a file for it with -o.")
        values = load_arguments(target, args or ())
        graph = inspection.graph_of(load_target(target), values)
        notes = inspection.describe(graph, log)
        say(notes)
        if output:
            inspection.write_picture(graph, output, notes, ops=ops)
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
