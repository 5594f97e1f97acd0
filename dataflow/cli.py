"""The `dataflow` command."""

import anyio
import typer
from rich.console import Console

from dataflow.views.demo import show_demo

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Run NumPy loops as async dataflow graphs."""


@app.command()
def demo() -> None:
    """Run several solvers side by side, and catch one that would never end."""
    anyio.run(show_demo, Console())
