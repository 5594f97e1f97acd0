"""A job's checkpoints, in the folder beside the database."""

import contextlib
import secrets
import shutil
from pathlib import Path

from dataflow.errors import FormatError, TooNewError
from dataflow.storage.checkpoints.folder import Folder

_ALLOW_CHANGES = "allow-changes"
"""A file of this name lets the next attempt resume although the code has changed."""


class JobCheckpoints:
    """The checkpoints of one job. Each lease has a folder of its own, and takes over the last."""

    def __init__(self, work: Path, job_id: str) -> None:
        self._root, self._aside = work / "checkpoints" / job_id, work / "set-aside" / job_id

    def take_over(self, lease: int) -> Path:
        """Move them to this lease's folder, out of a former holder's reach.

        The files move and the folder stays, as a holder that is stuck still has that locked.
        """
        folder = self._root / str(lease)
        earlier = [x for x in self._folders() if int(x.name) < lease] if lease > 1 else []
        for source in [x for x in earlier if any(x.glob("[!.]*"))][-1:]:
            for path in sorted(source.glob("[!.]*")):
                with contextlib.suppress(OSError):
                    folder.mkdir(exist_ok=True)
                    path.replace(folder / path.name)
            with contextlib.suppress(OSError):
                source.rmdir()
        return folder

    def allow_changes(self) -> None:
        for folder in self._folders()[-1:]:
            (folder / _ALLOW_CHANGES).touch()

    def allows_changes(self, folder: Path) -> bool:
        return (folder / _ALLOW_CHANGES).exists()

    def forbid_changes(self) -> None:
        for folder in self._folders():
            (folder / _ALLOW_CHANGES).unlink(missing_ok=True)

    def damaged(self, folder: Path) -> list[Path]:
        """The files that a run would pass over, and then remove."""
        files, found = Folder(folder), []
        with files.trying("read"):
            for path in files.files():
                try:
                    files.read(path)
                except FormatError as error:
                    found += [] if isinstance(error, TooNewError) else [path]
        return found

    def set_aside(self, folder: Path, files: list[Path] | None = None) -> Path | None:
        """Move these files, or all, to a new folder that no worker touches. Returns it, if any."""
        with Folder(folder).trying("set aside"):
            if not (files := Folder(folder).files() if files is None else files):
                return None
            place = self._aside / f"{folder.name}-{secrets.token_hex(3)}"
            place.mkdir(parents=True)
            for path in files:
                path.rename(place / path.name)
        return place

    def discard(self, *, with_set_aside: bool = False) -> None:
        for folder in [self._root, self._aside] if with_set_aside else [self._root]:
            shutil.rmtree(folder, ignore_errors=True)

    def _folders(self) -> list[Path]:
        return sorted(
            (x for x in self._root.glob("*") if x.name.isdigit()), key=lambda x: int(x.name)
        )
