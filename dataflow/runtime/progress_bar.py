"""A run's progress and forecast as a live bar, in a terminal or a notebook."""

import importlib
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, Self

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar as Bar
from rich.table import Column, Table
from rich.text import Text

from dataflow import events
from dataflow.events import Event
from dataflow.termination.progress import Progress, forecast_text, fraction_done, progress_text
from dataflow.termination.report import printable

LINE_INTERVAL = 2.0
"""The seconds between two lines, where the output is a file or a pipe."""

_REDRAWS_A_SECOND = 8
_WIDTH = 24


class ProgressBar:
    """A context manager that shows, on standard error, the events that it is called with."""

    def __init__(self, title: str) -> None:
        self._title, self._progress, self._status = title, Progress(), ""
        self._lock = threading.Lock()
        self._console = Console(stderr=True)
        self._printed_at = time.monotonic()
        self._display = _live_display(self._console, self._render)

    def __enter__(self) -> Self:
        if self._display:
            self._display.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._display:
            self._display.stop()
        elif self._progress.fields():
            self._print(self._words())

    def __call__(self, event: Event) -> None:
        with self._lock:
            if event["event"] == events.RUN_STARTED:
                self._progress, self._status = Progress(), ""
            elif event["event"] == events.RUN_FINISHED:
                self._status = event["status"]
            self._progress.read(event)
        if event["event"] == events.CHECKPOINT_RESUMED:
            self._print("Resumed from the checkpoint.")
        is_due = time.monotonic() - self._printed_at > LINE_INTERVAL
        if is_due and not self._display and not self._status:
            self._printed_at = time.monotonic()
            self._print(self._words())

    def _print(self, line: str) -> None:
        self._console.print(Text(printable(line)), soft_wrap=True)

    def _words(self) -> str:
        with self._lock:
            fields = self._progress.fields()
        progress = fields.get("progress") or {}
        ahead = self._status or progress.get("warning") or forecast_text(fields.get("forecast"))
        return ": ".join(filter(None, [progress_text(progress), ahead])) or "running"

    def _render(self) -> Table:
        with self._lock:
            forecast = self._progress.fields().get("forecast")
        done = 1.0 if self._status == "done" else fraction_done(forecast) if forecast else 0.0
        bar = Bar(1.0, done, _WIDTH, pulse=not (forecast or self._status))
        row = Table.grid(Column(max_width=30), Column(), Column(), padding=(0, 1))
        row.add_row(Text(printable(self._title)), bar, Text(printable(self._words())))
        return row


def _live_display(
    console: Console, render: Callable[[], Table]
) -> "Live | _NotebookDisplay | None":
    if console.is_jupyter:
        return _NotebookDisplay(render)
    if not console.is_terminal or console.is_dumb_terminal:
        return None
    # What the run prints to a file or a pipe must still go there.
    return Live(
        console=console,
        get_renderable=render,
        refresh_per_second=_REDRAWS_A_SECOND,
        redirect_stdout=sys.stdout.isatty(),
    )


class _NotebookDisplay:
    """An output of the current cell that is replaced in place. Rich's own needs ipywidgets."""

    def __init__(self, render: Callable[[], Table]) -> None:
        self._render = render
        self._has_stopped = threading.Event()
        self._thread = threading.Thread(target=self._redraw, name="dataflow-progress", daemon=True)

    def start(self) -> None:
        display = importlib.import_module("IPython.display").display
        self._handle = display(self._output(), display_id=True, raw=True)
        self._thread.start()

    def stop(self) -> None:
        self._has_stopped.set()
        self._thread.join()
        self._handle.update(self._output(), raw=True)

    def _redraw(self) -> None:
        while not self._has_stopped.wait(1 / _REDRAWS_A_SECOND):
            self._handle.update(self._output(), raw=True)

    def _output(self) -> Any:
        return self._render()._repr_mimebundle_([], [])
