"""`dataflow watch`: an unmodified program, with its loops observed."""

import contextlib
import os
from typing import Annotated

import typer

from dataflow.cli.common import explaining
from dataflow.cli.running import Budget, LogOption, make_watch
from dataflow.events import Event
from dataflow.runtime.scripts import Script, ScriptRun
from dataflow.scheduler.telemetry.emission import Log, Sink
from dataflow.targets import TargetError
from dataflow.views.footer import Footer
from dataflow.views.monitor import plain

SETTINGS = {"allow_interspersed_args": False}
"""All that follows the script is the script's."""

_STANDARD_ERROR = 2


def watch(
    script: Annotated[str, typer.Argument(help="A Python file, or with -m a module.")],
    args: Annotated[list[str] | None, typer.Argument(help="Its own arguments.")] = None,
    is_module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m.")] = False,
    timeout: Annotated[
        float | None, typer.Option(min=0, metavar="SECONDS", help="Stop it after this long.")
    ] = None,
    stop_on: Annotated[
        str, typer.Option(help="`suspected` stops it at a suspicion. Otherwise that is a warning.")
    ] = "never",
    budget: Budget = None,
    log: LogOption = None,
    abandon_after: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="How long a stop may wait for it.")
    ] = 5.0,
) -> None:
    """Run a Python program as it is, and watch its loops.

    Exits as the program does, or with 1 and a report if it was stopped.
    """
    with explaining():
        limits = make_watch(stop_on, budget)
        if not (is_module or os.path.isfile(script)):
            raise TargetError(f"There is no file {script}. Check its path, or use -m for a module.")
        try:
            sinks: list[Sink] = [_warn, *([Log(log.absolute())] if log else [])]
        except OSError as error:
            raise TargetError(f"Cannot write the log {log}: {error.strerror}.") from error
    footer = Footer(_STANDARD_ERROR)
    if os.isatty(_STANDARD_ERROR) and os.environ.get("TERM") != "dumb":
        sinks.append(footer.read)
    ScriptRun(
        Script(script, args or (), is_module),
        limits,
        sinks,
        timeout=timeout,
        abandon_after=abandon_after,
        say=_say,
        on_tick=footer.draw,
        on_end=footer.close,
    ).run()


def _warn(event: Event) -> None:
    if event["level"] == "warning":
        _say(f"dataflow: {event['message']}")


def _say(text: str) -> None:
    """Past `sys.stderr`, which is the program's to replace, and whose lock it may hold."""
    with contextlib.suppress(OSError):
        os.write(_STANDARD_ERROR, f"{plain(text).plain}\n".encode(errors="replace"))
