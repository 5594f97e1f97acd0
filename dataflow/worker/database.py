"""The SQLite file: its format, how it is opened, and what its errors mean.

Every change is one statement. A transaction of several would keep the write lock while its
thread waits for the GIL, and so a job that holds the GIL would stall every other process.
"""

import contextlib
import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from dataflow.worker.checkpoints import JobCheckpoints
from dataflow.worker.jobs import BusyError, QueueError, StorageError

FORMAT_VERSION = 1
LOCK_TIMEOUT = 10.0

_APPLICATION_ID = int.from_bytes(b"dfjq")

# Values have tables of their own, as SQLite rewrites a whole row to change one column.
_SCHEMA = f"""
PRAGMA auto_vacuum = INCREMENTAL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS jobs (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE CHECK (id != '' AND id NOT GLOB '*[^0-9a-f]*'),
    status TEXT NOT NULL DEFAULT 'queued',
    target TEXT NOT NULL,
    retries INTEGER NOT NULL,
    timeout REAL,
    lease INTEGER NOT NULL DEFAULT 0,     -- Rises at each claim, and never falls.
    attempts INTEGER NOT NULL DEFAULT 0,
    failures INTEGER NOT NULL DEFAULT 0,  -- Attempts that raised.
    deaths INTEGER NOT NULL DEFAULT 0,    -- Workers that died while they held it.
    crashes INTEGER NOT NULL DEFAULT 0,   -- Deaths of a process that ran nothing else.
    submitted_at REAL NOT NULL, started_at REAL, finished_at REAL, not_before REAL,
    worker TEXT, run_id TEXT, progress TEXT, forecast TEXT, note TEXT, error TEXT, report TEXT
);
CREATE INDEX IF NOT EXISTS jobs_by_status ON jobs (status, number);
CREATE TABLE IF NOT EXISTS arguments (
    job INTEGER PRIMARY KEY REFERENCES jobs ON DELETE CASCADE, data BLOB NOT NULL
);
CREATE TABLE IF NOT EXISTS results (
    job INTEGER PRIMARY KEY REFERENCES jobs ON DELETE CASCADE, stored_at REAL NOT NULL,
    data BLOB NOT NULL
);
CREATE TRIGGER IF NOT EXISTS a_result_ends_its_job AFTER INSERT ON results BEGIN
    UPDATE jobs SET status = 'done', finished_at = new.stored_at, forecast = NULL, error = NULL
    WHERE number = new.job;
END;
CREATE VIEW IF NOT EXISTS submissions AS
    SELECT id, target, retries, timeout, submitted_at, data
    FROM jobs JOIN arguments ON job = number;
CREATE TRIGGER IF NOT EXISTS submit INSTEAD OF INSERT ON submissions BEGIN
    INSERT INTO jobs (id, target, retries, timeout, submitted_at)
    VALUES (new.id, new.target, new.retries, new.timeout, new.submitted_at);
    INSERT INTO arguments VALUES (last_insert_rowid(), new.data);
END;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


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
        self.folder = Path(f"{file}-work")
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
            return self._connection.execute(statement, _storable(values)).rowcount

    def shrink(self) -> None:
        """Give the space of deleted rows back to the file system."""
        with self._explaining():
            self._connection.executescript(
                "PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE);"
            )

    def checkpoints(self, job_id: str) -> JobCheckpoints:
        return JobCheckpoints(self.folder, job_id)

    def _prepare(self) -> None:
        # Nothing is written until the file is known to be ours, or empty.
        [(application, version, tables)] = self.read(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        )
        if (application, tables) == (0, 0):
            with self._explaining():
                self._connection.executescript(_SCHEMA)
        elif application != _APPLICATION_ID:
            raise QueueError(
                f"{self.name} is another program's database, and was left as it is. "
                "Give the path of a job database, or of a new file."
            )
        elif version > FORMAT_VERSION:
            raise QueueError(
                f"{self.name} is in format {version}, and this version of dataflow reads up to "
                f"{FORMAT_VERSION}. Upgrade dataflow to use it."
            )
        self._use_write_ahead_log()
        self.read("PRAGMA foreign_keys = ON")
        self.read("PRAGMA synchronous = FULL")
        self.read("PRAGMA fullfsync = ON")  # On macOS, a plain sync ends in the drive's cache.
        self.read(f"PRAGMA journal_size_limit = {16 << 20}")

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
