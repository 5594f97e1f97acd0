"""The errors that the library raises in its own name."""

import contextlib
from collections.abc import Iterator
from typing import Any


class TraceError(Exception):
    """Some code cannot be turned into a graph.

    Not a `TypeError`: NumPy and duck-typing code catch those and quietly take another path.
    """


class GraphError(ValueError):
    """A graph is malformed, has stalled, or was given arguments that it was not traced for."""


class FormatError(ValueError):
    """A file is damaged, too large or of another kind, or a value cannot be put into one."""


class TooNewError(FormatError):
    """A file was written by a later release."""


class RestoreError(FormatError):
    """A file is whole, but a type in it is not registered here, or its `restore` has failed."""


class CheckpointError(Exception):
    """A run cannot be saved or resumed.

    `cause` is `"unsavable"`, `"mismatch"`, `"busy"`, `"blas"`, `"newer"` or `"disk"`.
    """

    def __init__(self, message: str, cause: str) -> None:
        super().__init__(message, cause)
        self.cause = cause

    def __str__(self) -> str:
        return str(self.args[0])


class _Reported(Exception):
    """An error whose message is its `report`, a `dataflow.Report`.

    `state` holds the variables of the loops that were running, by the loop's name.
    """

    def __init__(self, report: Any) -> None:
        super().__init__(report)
        self.report = report
        self.state: dict[str, dict[str, Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Without `state`, which may hold any object, so that the error can cross processes."""
        return type(self), (self.report,), vars(self) | {"state": {}}


class RunawayLoopError(_Reported):
    """A loop was stopped because it would not end. `report` says which and why."""


class RunTimeoutError(_Reported, TimeoutError):
    """A run passed its timeout. `report` says where it was."""


@contextlib.contextmanager
def reading_file(name: str, kind: str) -> Iterator[None]:
    """Whatever goes wrong in making sense of a file's content means that the file is damaged."""
    try:
        yield
    except FormatError:
        raise
    except Exception as error:
        raise FormatError(
            f"{name} is damaged, cut short, or no {kind} ({type(error).__name__}: {error!s:.200}). "
            "Get another copy, or save it again."
        ) from error
