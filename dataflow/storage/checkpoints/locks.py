"""A lock on a folder, which ends with its process and leaves no file behind.

Libraries of file locks need a file, which a killed run would leave among its checkpoints.
"""

import os
import sys
from pathlib import Path

from dataflow.forks import fork_safe_lock, in_forked_child

_held: set["FolderLock"] = set()
_forking = fork_safe_lock(delays_forks=True)
"""A child must find in `_held` each descriptor that it inherits."""


class FolderLock:
    """The exclusive lock on an existing folder. Raises `BlockingIOError` if another has it."""

    def __init__(self, folder: Path) -> None:
        with _forking:
            self._descriptor = _lock(folder)
            _held.add(self)

    def release(self) -> None:
        with _forking:
            if self in _held:
                _held.remove(self)
                os.close(self._descriptor)


if sys.platform == "win32":

    def _lock(folder: Path) -> int:
        """Windows locks no folders, but deletes a temporary file when its process ends."""
        try:
            return os.open(folder / ".in-use", os.O_CREAT | os.O_EXCL | os.O_TEMPORARY)
        except FileExistsError:
            raise BlockingIOError from None

else:
    import fcntl

    def _lock(folder: Path) -> int:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise
            except OSError:
                return descriptor  # Some network file systems have no locks.
            if not os.path.samestat(os.fstat(descriptor), folder.stat()):
                raise BlockingIOError  # Its last holder has removed it, and another has made it.
        except BaseException:
            os.close(descriptor)
            raise
        return descriptor


@in_forked_child
def _leave_to_parent() -> None:
    """A forked child would keep the lock alive, though the run is not its own."""
    for lock in [*_held]:
        lock.release()
