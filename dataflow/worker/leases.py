"""What a worker does to a job database: claim jobs, end them, and recover those of the dead.

A lease is a job's id and its count of claims. Every write names it, so a worker whose job
has been cancelled or given to another changes nothing.

Nobody can tell what killed a worker: any of its jobs, or something else. So a job that has lost
two workers is only a suspect, and runs in a process of its own. The deaths of that process, with
the worker alive to see them, are what set it aside.
"""

import contextlib
import json
import signal
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from dataflow.worker import heartbeat
from dataflow.worker.database import Database
from dataflow.worker.jobs import StorageError

SUSPECT_DEATHS = 2
MAX_CRASHES = 3
MAX_DEATHS = 50
"""For a job that takes its worker along even from another process."""
MAX_BACKOFF = 300.0
SMALL_BYTES = 1 << 16
FREEZE_GRACE = 2.5
"""The seconds by which a frozen process may be late in ending a job."""

_ADVICE = "Look for a crash or too much memory with `dataflow run`, then retry it."
_HELD = "id = :id AND lease = :lease AND status = 'running'"
_COLUMNS = "number, id, name, target, retries, timeout, failures, deaths, crashes"
_DUE = f"""
SELECT {_COLUMNS}, lease + 1 AS lease, attempts + 1 AS attempts, (
    SELECT data FROM arguments WHERE job = number AND length(data) <= {SMALL_BYTES}
    AND NOT EXISTS (SELECT 1 FROM dependencies WHERE job = number AND takes_result)
) AS small_arguments
FROM jobs INDEXED BY ready_jobs
WHERE status = 'queued' AND unmet = 0 AND coalesce(not_before, 0) <= :now
ORDER BY priority DESC, number LIMIT :most
"""
_INPUTS = """
SELECT id, target, data FROM dependencies CROSS JOIN jobs ON number = needs
CROSS JOIN results ON results.job = needs WHERE dependencies.job = :job AND takes_result
"""
_CLAIM = """
UPDATE jobs SET status = 'running', lease = :lease, attempts = attempts + 1, worker = :worker,
    started_at = :now, not_before = NULL
WHERE id = :id AND lease = :lease - 1 AND status = 'queued'
"""


def backoff(failures: int) -> float:
    """The seconds to wait after so many failures: 1, 2, 4 and so on."""
    return min(2.0 ** min(failures - 1, 64), MAX_BACKOFF)


@dataclass(kw_only=True, eq=False)
class Lease:
    """A worker's claim on one job."""

    number: int
    lease: int
    id: str
    target: str
    retries: int
    timeout: float | None
    attempts: int
    failures: int
    deaths: int
    crashes: int
    name: str | None = None
    small_arguments: bytes | None = None
    """They come with the claim. Larger ones, and those with inputs, are read when needed."""


class JobInput(NamedTuple):
    """The stored result of a job that another takes as an argument."""

    id: str
    target: str
    data: bytes


class Setback(NamedTuple):
    """An ending with no result: the job's new status, its other changes, and any delay."""

    status: str
    columns: dict[str, Any]
    delay: float = 0


class Leases:
    """One worker's side of a database. Every call blocks."""

    def __init__(self, db: Database, worker: str) -> None:
        self._db, self._worker = db, worker
        self.heartbeats = db.folder / "workers"
        # A power cut may undo a worker's last writes. That repeats a job, and loses none.
        db.read("PRAGMA synchronous = NORMAL")

    def claim(self, most: int) -> list[Lease]:
        """Take the first jobs that are due, but for those that another worker gets first."""
        now, claimed = self._db.clock(), list[Lease]()
        while not claimed and (rows := self._db.read(_DUE, now=now, most=most)):
            for lease in (Lease(**row) for row in rows):
                try:
                    if self._db.write(_CLAIM, **vars(lease), worker=self._worker, now=now):
                        claimed.append(lease)
                except StorageError:
                    if not claimed:
                        raise
                    break  # Those that it holds must not be forgotten.
        return claimed

    def arguments(self, lease: Lease) -> tuple[bytes, list[JobInput]]:
        rows = self._db.read("SELECT data FROM arguments WHERE job = :job", job=lease.number)
        inputs = [JobInput(*row) for row in self._db.read(_INPUTS, job=lease.number)]
        return bytes(rows[0]["data"]) if rows else b"", inputs

    def lost(self, held: Collection[Lease]) -> list[Lease]:
        query = f"SELECT 1 FROM jobs WHERE {_HELD}"
        return [lease for lease in held if not self._db.read(query, **vars(lease))]

    def is_empty(self) -> bool:
        return not self._db.read("SELECT 1 FROM jobs WHERE status IN ('queued', 'running') LIMIT 1")

    def update(self, lease: Lease, **columns: Any) -> bool:
        """Returns whether the lease was still held. A dictionary is stored as JSON."""
        changes = ", ".join(f"{name} = :new_{name}" for name in columns)
        new = {f"new_{k}": json.dumps(v) if isinstance(v, dict) else v for k, v in columns.items()}
        return bool(
            self._db.write(f"UPDATE jobs SET {changes} WHERE {_HELD}", **vars(lease), **new)
        )

    def settle(
        self, lease: Lease, standing: dict[str, Any], outcome: bytes | Setback
    ) -> tuple[str, str]:
        """Store an attempt's result or setback. Returns what became of the job, and why."""
        if isinstance(outcome, bytes):
            if standing:
                self.update(lease, **standing)
            if self._succeed(lease, outcome):
                return "done", ""
        elif self._set_back(lease, outcome._replace(columns=standing | outcome.columns)):
            error = outcome.columns.get("error", "")
            if outcome.delay:
                return "postponed", f"It runs again in {outcome.delay:g} s, after:\n{error}"
            return "released" if outcome.status == "queued" else outcome.status, error
        return "dropped", "It was cancelled, or has gone to another worker."

    def _succeed(self, lease: Lease, result: bytes) -> bool:
        is_stored = self._db.write(
            f"INSERT INTO results SELECT number, :now, :data FROM jobs WHERE {_HELD}",
            **vars(lease),
            now=self._db.clock(),
            data=result,
        )
        if is_stored:
            self._db.checkpoints(lease.id).discard()
        return bool(is_stored)

    def _set_back(self, lease: Lease, setback: Setback) -> bool:
        status, columns, delay = setback
        columns = columns | {"status": status, "forecast": None}
        if status != "queued":
            columns["finished_at"] = self._db.clock()
        elif delay:
            columns["not_before"] = self._db.clock() + delay
        return self.update(lease, **columns)

    def recover(self) -> list[tuple[Lease, Setback]]:
        """Take back the jobs of workers that are gone."""
        rows = self._db.read("SELECT DISTINCT worker FROM jobs WHERE status = 'running'")
        known = {row["worker"] for row in rows} | {file.name for file in self.heartbeats.glob("*")}
        recovered = []
        for worker in known - {self._worker}:
            file = self.heartbeats / Path(worker).name
            if (state := heartbeat.state(file, self._db.clock())) == "alive":
                continue
            for lease in self.held_by(worker):
                setback = _after_death(lease, worker) if state == "dead" else handed_back(lease)
                if self._set_back(lease, setback):
                    recovered.append((lease, setback))
            with contextlib.suppress(OSError):
                file.unlink()
        return recovered

    def overdue(self, frozen_since: float) -> list[Lease]:
        """The jobs that this worker would have ended by now, at a timeout or a cancel."""
        return self._to_end(frozen_since, FREEZE_GRACE)

    def due(self, frozen_since: float) -> list[Lease]:
        """Those that are overdue, and those whose time has only just run out."""
        return self._to_end(frozen_since, 0)

    def _to_end(self, frozen_since: float, grace: float) -> list[Lease]:
        rows = self._db.read(
            f"SELECT {_COLUMNS}, lease, attempts FROM jobs WHERE worker = :worker AND ("
            "status = 'running' AND started_at + timeout < :due OR "
            "status = 'cancelled' AND finished_at BETWEEN :unnoticed AND :due)",
            worker=self._worker,
            due=self._db.clock() - grace,
            unnoticed=frozen_since - 1,
        )
        return [Lease(**row) for row in rows]

    def held_by(self, worker: str) -> list[Lease]:
        rows = self._db.read(
            f"SELECT {_COLUMNS}, lease, attempts FROM jobs "
            "WHERE status = 'running' AND worker = :worker",
            worker=worker,
        )
        return [Lease(**row) for row in rows]


def handed_back(lease: Lease, delay: float = 0, **columns: Any) -> Setback:
    """The job is not at fault, so the attempt does not count."""
    return Setback("queued", {"attempts": lease.attempts - 1, **columns}, delay)


def after_freeze(lease: Lease) -> Setback:
    error = (
        f"It timed out after {lease.timeout or 0:g} s. A compiled call, its own or another job's, "
        "held the GIL, so its process was ended. Give it more time or less work, and retry it."
    )
    return Setback("failed", {"error": error})


def after_crash(lease: Lease, status: int) -> Setback:
    """`status` is that of the process that ran this job alone."""
    crashes = lease.crashes + 1
    how = f"signal {-status}, {signal.strsignal(-status)}" if status < 0 else f"status {status}"
    if crashes < MAX_CRASHES:
        error = f"It killed the process that ran it alone ({how})."
        return Setback("queued", {"crashes": crashes, "error": error}, backoff(crashes))
    error = (
        f"It was set aside, as it keeps killing its worker: {crashes} processes died that ran "
        f"nothing else ({how}). {_ADVICE}"
    )
    return Setback("failed", {"crashes": crashes, "error": error})


def _after_death(lease: Lease, worker: str) -> Setback:
    deaths = lease.deaths + 1
    if deaths < MAX_DEATHS:
        error = f"Its worker, {worker}, died or fell silent."
        return Setback("queued", {"deaths": deaths, "error": error})
    error = f"It was set aside, as {deaths} workers died while they held it. {_ADVICE}"
    return Setback("failed", {"deaths": deaths, "error": error})
