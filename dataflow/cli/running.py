"""The commands that compute: a worker, and one job in the foreground."""

import asyncio
import contextlib
import logging
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from dataflow import targets
from dataflow.cli.common import (
    DEFAULT_DB,
    AllowChanges,
    CallArguments,
    Db,
    Output,
    TargetArgument,
    Timeout,
    deliver,
    explaining,
    read_arguments,
    say,
)
from dataflow.events import Event
from dataflow.runtime.execution import Execution
from dataflow.runtime.progress_bar import ProgressBar
from dataflow.runtime.session import Session
from dataflow.targets import TargetError, load_target
from dataflow.termination.watch import Watch
from dataflow.worker import JobQueue, export, process
from dataflow.worker.attempt import describe
from dataflow.worker.calls import LoadedTarget, save_soon
from dataflow.worker.journal import Speaker, logger
from dataflow.worker.keeper import Keeper
from dataflow.worker.settings import WorkerSettings
from dataflow.worker.signals import exit_on_stop_signal, on_stop_signal

LogOption = Annotated[
    Path | None, typer.Option(help="Append JSON events here, for dataflow monitor.")
]
Cluster = Annotated[str | None, typer.Option(metavar="ADDRESS", help="A Dask scheduler to use.")]
StopOn = Annotated[str, typer.Option(help="When to stop a runaway: proven, suspected or never.")]
Budget = Annotated[int | None, typer.Option(min=0, help="Stop a loop after so many iterations.")]


def worker(
    db: Db = DEFAULT_DB,
    until_empty: Annotated[
        bool, typer.Option("--until-empty", help="Exit when no job is queued or running.")
    ] = False,
    concurrency: Annotated[
        int | None, typer.Option(help="Jobs at once. By default the cores, and at least 4.")
    ] = None,
    allow: Annotated[
        list[str] | None,
        typer.Option(help="A module or a path to run, not the working directory. Repeatable."),
    ] = None,
    log: LogOption = None,
    metrics_port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Serve /health and /metrics here.")
    ] = None,
    metrics_host: Annotated[str, typer.Option(help="The address to serve them on.")] = "127.0.0.1",
    cluster: Cluster = None,
    stop_on: StopOn = "proven",
    budget: Budget = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Name every job, as on a terminal.")
    ] = False,
) -> None:
    """Run the jobs of a database. SIGTERM or Ctrl-C checkpoints them and exits."""
    with explaining(), _speaking(verbose or sys.stderr.isatty()):
        options: dict[str, Any] = {} if concurrency is None else {"concurrency": concurrency}
        settings = WorkerSettings(
            until_empty=until_empty,
            allow=allow or (),
            watch=make_watch(stop_on, budget),
            log=log,
            cluster=cluster,
            metrics_port=metrics_port,
            metrics_host=metrics_host,
            **options,
        )
        status = asyncio.run(_work(db, settings))
    if status < 0:  # Whatever restarts workers should see what killed this one.
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    raise typer.Exit(status)


async def _work(db: Path, settings: WorkerSettings) -> int:
    if process.IS_AVAILABLE:
        keeper = Keeper(db, settings)
        on_stop_signal(keeper.stop)
        return await keeper.run()
    async with JobQueue(db) as queue:
        working = asyncio.create_task(queue.work(**vars(settings)))
        on_stop_signal(working.cancel)
        with contextlib.suppress(asyncio.CancelledError):
            await working
    return 0


@contextlib.contextmanager
def _speaking(verbose: bool) -> Iterator[None]:
    speaker, library = Speaker(), logging.getLogger("dataflow")
    library.addHandler(speaker)
    logger.setLevel(logging.DEBUG if verbose else logging.INFO)
    try:
        yield
    finally:
        library.removeHandler(speaker)
        logger.setLevel(logging.NOTSET)


def run(
    target: TargetArgument,
    args: CallArguments = None,
    output: Output = None,
    checkpoint: Annotated[
        Path | None, typer.Option(help="A folder to save its loops in, and to resume from.")
    ] = None,
    allow_changes: AllowChanges = False,
    timeout: Timeout = None,
    log: LogOption = None,
    cluster: Cluster = None,
    stop_on: StopOn = "proven",
    budget: Budget = None,
) -> None:
    """Run one job in the foreground, with its progress. Exits with 1 if it fails."""
    with explaining():
        if output:
            export.check_path(output)
        values, callee = read_arguments(target, args), LoadedTarget(target, load_target(target))
        options: dict[str, Any] = {} if cluster is None else {"cluster": cluster}
        watch = make_watch(stop_on, budget)
        try:
            session = Session(watch=watch, log=log, **options)
            with ProgressBar(target) as show:
                result = asyncio.run(
                    _run(session, callee, values, show, timeout, checkpoint, allow_changes)
                )
        except TargetError:
            raise
        except asyncio.CancelledError:
            say("Stopped.", err=True)
            raise typer.Exit(130) from None
        except Exception as error:
            say(describe(error), err=True)
            raise typer.Exit(1) from error
        deliver(result, output)


async def _run(
    session: Session,
    callee: LoadedTarget,
    values: targets.Arguments,
    show: Callable[[Event], None],
    timeout: float | None,
    checkpoint: Path | None,
    allow_changes: bool,
) -> Any:
    runs: list[Execution] = []
    signalled = asyncio.Event()

    async def stop_when_signalled() -> None:
        await signalled.wait()
        exit_on_stop_signal()
        if checkpoint and await save_soon(runs[-1]):
            say(f"Saved in {checkpoint}. The same command resumes from there.", err=True)
        runs[-1].cancel()

    async with session:
        on_stop_signal(signalled.set)
        stopper = asyncio.create_task(stop_when_signalled())
        try:
            return await callee.call(
                session, values, runs.append, show, timeout, checkpoint, allow_changes
            )
        finally:
            stopper.cancel()


def make_watch(stop_on: Any, budget: int | None) -> Watch:
    return Watch(stop_on=stop_on, budget=budget)
