"""A folder of checkpoints: numbered files, of which the last two are kept."""

import contextlib
import os
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from dataflow.errors import CheckpointError
from dataflow.storage import archive
from dataflow.storage.checkpoints.locks import FolderLock

FORMAT = archive.Format("dataflow checkpoint", 3)

_NAME = re.compile(r"checkpoint-(\d+)\.zip")
_LOCK_ATTEMPTS, _LOCK_PAUSE = 25, 0.01
"""A run that was cancelled or killed a moment ago needs a little time to let go."""


class Folder:
    """A folder of numbered checkpoint files."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self._lock: FolderLock | None = None
        self._is_made_here = False

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> "Folder":
        """The same object if it is given one, so that a run's parts share its claim."""
        return path if isinstance(path, Folder) else cls(path)

    def __fspath__(self) -> str:
        return str(self.path)

    def claim(self) -> None:
        """Make the folder if need be, and keep other runs out of it until `release`."""
        for _ in range(_LOCK_ATTEMPTS):
            with contextlib.suppress(FileExistsError):
                self.path.mkdir(parents=True)
                self._is_made_here = True
            try:
                self._lock = self._lock or FolderLock(self.path)
                return
            except BlockingIOError:
                time.sleep(_LOCK_PAUSE)
            except FileNotFoundError:  # Its last holder has just removed it.
                if self.path.is_symlink():
                    raise
        self._is_made_here = False
        raise CheckpointError(
            f"The folder {self.path} is in use by another run, in this process or another. Wait "
            "until that run has ended, or give this one a folder of its own.",
            "busy",
        )

    def release(self) -> None:
        """A folder that was made only to be locked goes again."""
        if self._is_made_here:
            with contextlib.suppress(OSError):
                self.path.rmdir()
        if self._lock:
            self._lock.release()
        self._lock, self._is_made_here = None, False

    def files(self) -> list[Path]:
        """The newest first."""
        return [path for _, path in sorted(self._numbered(), reverse=True)]

    def read(self, path: Path) -> tuple[dict[str, Any], list[Any]]:
        with open(path, "rb") as file:
            return archive.read(file, FORMAT, str(path))

    def write(self, document: dict[str, Any], arrays: Sequence[Any], keep: Path | None) -> Path:
        """Add a file, and remove all others but `keep`, the last that is known to be good."""
        self.path.mkdir(parents=True, exist_ok=True)
        self._is_made_here = False
        number = 1 + max((number for number, _ in self._numbered()), default=0)
        path = self.path / f"checkpoint-{number:06}.zip"
        with archive.replacing(path) as file:
            archive.write(file, FORMAT, document, arrays)
        self.clear(but=[path, keep])
        return path

    def clear(self, but: Sequence[Path | None] = ()) -> None:
        """Remove our own files, with those that a crash left half written."""
        for path in [*self.files(), *self.path.glob(".checkpoint-*.partial")]:
            if path not in but:
                path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def trying(self, action: str) -> Iterator[None]:
        """Turn a failure of the disk into a `CheckpointError`."""
        try:
            yield
        except OSError as error:
            raise CheckpointError(
                f"Cannot {action} a checkpoint in {self.path}: {error.strerror or error}. "
                "Those before it are unharmed. Make room, or give a folder that can be written.",
                "disk",
            ) from error

    def _numbered(self) -> Iterator[tuple[int, Path]]:
        with contextlib.suppress(FileNotFoundError):
            for name in os.listdir(self.path):
                if match := _NAME.fullmatch(name):
                    yield int(match[1]), self.path / name
