"""The parameters and the ways of speaking that commands share."""

import contextlib
import pprint
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from dataflow import targets
from dataflow.targets import TargetError, load_arguments
from dataflow.views.monitor import plain
from dataflow.worker import JobError, QueueError, export

DEFAULT_DB = Path("jobs.db")
_KEYS_SHOWN = 10

TargetArgument = Annotated[
    str, typer.Argument(help="module:function, file.py:function, or a .dfg, .onnx or .pb file.")
]
CallArguments = Annotated[
    list[str] | None,
    typer.Argument(help="JSON values, or .npy, .npz or .mtx files. A keyword is NAME=VALUE."),
]
Db = Annotated[
    Path, typer.Option("--db", envvar="DATAFLOW_DB", metavar="FILE", help="The job database.")
]
Output = Annotated[
    Path | None, typer.Option("--output", "-o", help="Write the result to a .npz or .npy file.")
]
AllowChanges = Annotated[
    bool,
    typer.Option("--allow-changes", help="Resume although the code or the arguments have changed."),
]
Timeout = Annotated[
    float | None, typer.Option(min=0, metavar="SECONDS", help="Stop an attempt after this long.")
]


def say(text: str, *, err: bool = False) -> None:
    typer.echo(plain(text).plain, err=err)


@contextlib.contextmanager
def explaining() -> Iterator[None]:
    """Exit with 1 for a job that has no result, and with 2 for what could not be done."""
    try:
        yield
    except (QueueError, TargetError, ValueError) as error:
        say(str(error), err=True)
        raise typer.Exit(1 if isinstance(error, JobError) else 2) from error


def read_arguments(
    target: str, texts: list[str] | None, load: Callable[..., Any] | None = None
) -> targets.Arguments:
    for text in texts or ():
        if text.startswith("--"):  # Unknown options get here, along with negative numbers.
            raise TargetError(f"There is no option {text}. See --help.")
    return load_arguments(target, texts or (), load)


def deliver(result: Any, output: Path | None) -> None:
    if output is None:
        with np.printoptions(legacy="1.25", floatmode="unique"):  # 0.5, not np.float64(0.5).
            say(result if isinstance(result, str) else pprint.pformat(result, sort_dicts=False))
        return
    arrays = export.write(result, output)
    shown = [f"{key} ({array.dtype}, shape {array.shape})" for key, array in arrays.items()]
    more = f", and {len(shown) - _KEYS_SHOWN:,} more" * (len(shown) > _KEYS_SHOWN)
    say(f"Wrote {output}: {', '.join(shown[:_KEYS_SHOWN]) or 'no arrays'}{more}.")
