"""The SQLite file: how it is opened and written, and what its errors mean.

Every change is one statement. A transaction of several would keep the write lock while its
thread waits for the GIL, and so a job that holds the GIL would stall every other process.
"""

import contextlib
import math
import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from dataflow.worker import schema
from dataflow.worker.checkpoints import JobCheckpoints
from dataflow.worker.jobs import BusyError, QueueError, StorageError

LOCK_TIMEOUT = 10.0
MAX_WAL_BYTES = 4 << 20

_CHECKPOINT_RETRY = 60.0


def has_wal_reset_bug(version: tuple[int, int, int]) -> bool:
    """Whether this SQLite can lose commits if one connection writes while another checkpoints.

    See "The WAL-Reset Bug" at sqlite.org/wal.html.
    """
    first_fixed = {(3, 44): 6, (3, 50): 7}.get(version[:2])
    return version < (3, 51, 3) if first_fixed is None else version[2] < first_fixed


class Database:
    """One connection, for one thread. Checkpoints and heartbeats are in a folder beside it."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        create: bool = True,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.name, self.clock = os.fspath(path), clock
        file = Path(os.path.realpath(path))
        self.folder, self._wal = Path(f"{file}-work"), f"{file}-wal"
        self._next_checkpoint = 0.0 if has_wal_reset_bug(sqlite3.sqlite_version_info) else math.inf
        if not create and not os.path.exists(file):
            raise QueueError(f"There is no job database at {self.name}. Check the path.")
        with self._explaining():
            self._connection = sqlite3.connect(file, timeout=LOCK_TIMEOUT, isolation_level=None)
        self._connection.row_factory = sqlite3.Row
        try:
            self._prepare()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._connection.close()

    def read(self, query: str, /, **values: Any) -> list[sqlite3.Row]:
        with self._explaining():
            return self._connection.execute(query, _storable(values)).fetchall()

    def write(self, statement: str, /, **values: Any) -> int:
        """Returns the number of rows that were changed."""
        with self._explaining():
            count = self._connection.execute(statement, _storable(values)).rowcount
        if time.monotonic() >= self._next_checkpoint:
            self._checkpoint_if_long()
        return count

    def shrink(self) -> None:
        """Give the space of deleted rows back to the file system."""
        with self._explaining():
            self._connection.executescript(
                "PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE);"
            )

    def checkpoints(self, job_id: str) -> JobCheckpoints:
        return JobCheckpoints(self.folder, job_id)

    def _checkpoint_if_long(self) -> None:
        """Unlike SQLite's automatic checkpoint, this one takes the write lock, so none can race."""
        with contextlib.suppress(OSError):
            if os.stat(self._wal).st_size < MAX_WAL_BYTES:
                return
        with contextlib.suppress(QueueError):  # The write itself has succeeded.
            if not self.read("PRAGMA wal_checkpoint(TRUNCATE)")[0]["busy"]:
                return
        # Someone is reading for long. To wait for that at each write would stall all writers.
        self._next_checkpoint = time.monotonic() + _CHECKPOINT_RETRY

    def _prepare(self) -> None:
        while (version := self._version()) < schema.FORMAT_VERSION:
            self._upgrade(version)
        self._use_write_ahead_log()
        if self._next_checkpoint < math.inf:
            self.read("PRAGMA wal_autocheckpoint = 0")
        self.read("PRAGMA foreign_keys = ON")
        self.read("PRAGMA synchronous = FULL")
        self.read("PRAGMA fullfsync = ON")  # On macOS, a plain sync ends in the drive's cache.
        self.read(f"PRAGMA journal_size_limit = {16 << 20}")

    def _version(self) -> int:
        """0 for an empty file. Nothing is written until the file is known to be that, or ours."""
        [(application, version, tables)] = self.read(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        )
        if (application, tables) == (0, 0):
            return 0
        if application != schema.APPLICATION_ID:
            raise QueueError(
                f"{self.name} is another program's database, and was left as it is. "
                "Give the path of a job database, or of a new file."
            )
        if version > schema.FORMAT_VERSION:
            raise QueueError(
                f"{self.name} is in format {version}, and this version of dataflow reads up to "
                f"{schema.FORMAT_VERSION}. Upgrade dataflow to use it."
            )
        return int(version)

    def _upgrade(self, version: int) -> None:
        try:
            with self._explaining():
                self._connection.executescript(schema.upgrade_script(version))
        except QueueError:
            self._connection.rollback()
            if self._version() == version:  # Or else another process was first.
                raise

    def _use_write_ahead_log(self) -> None:
        # SQLite does not wait for this lock, and several processes may be creating the file.
        deadline = time.monotonic() + LOCK_TIMEOUT
        while True:
            try:
                self.read("PRAGMA journal_mode = WAL")
                return
            except BusyError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.ProgrammingError:
            raise
        except sqlite3.DatabaseError as error:
            raise _explain(error, self.name) from error


def _storable(values: dict[str, Any]) -> dict[str, Any]:
    """Text may hold lone surrogates, from file names for instance, which SQLite refuses."""
    return {
        key: value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value
        for key, value in values.items()
    }


def _explain(error: sqlite3.DatabaseError, name: str) -> QueueError:
    match getattr(error, "sqlite_errorcode", 0) & 0xFF:
        case sqlite3.SQLITE_FULL | sqlite3.SQLITE_IOERR:
            return StorageError(
                f"Cannot write to {name}: {error}. The disk may be full. Accepted jobs are safe: "
                "free some space, and try again."
            )
        case sqlite3.SQLITE_BUSY | sqlite3.SQLITE_LOCKED | sqlite3.SQLITE_PROTOCOL:
            return BusyError(
                f"{name} is locked by another process. Try again, or end the process that has "
                "a transaction open on it."
            )
        case sqlite3.SQLITE_CANTOPEN | sqlite3.SQLITE_READONLY | sqlite3.SQLITE_PERM:
            return QueueError(
                f"Cannot use {name}: {error}. Check that it is a file, that its folder exists, "
                "and that you may write to both."
            )
        case sqlite3.SQLITE_NOTADB:
            return QueueError(
                f"{name} is not a job database, or its start is damaged. It was left as it is. "
                "Check the path, or restore a backup."
            )
    return QueueError(
        f"{name} is damaged: {error}. Restore a backup, or salvage its jobs with the sqlite3 "
        "shell's .recover command."
    )
