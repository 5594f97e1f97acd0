"""How a worker is set up."""

import os
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from dataflow.scheduler.threads.pool import usable_cores
from dataflow.termination.watch import Watch

MAX_CONCURRENCY = 256
ABANDON_AFTER = 3.0
"""The seconds for which a job that is stopped keeps its slot, to return from a call or clean up."""


def worker_name() -> str:
    return f"{os.getpid()}-{secrets.token_hex(3)}"


@dataclass(frozen=True, kw_only=True)
class WorkerSettings:
    """The options of `dataflow worker`. `watch`, `log` and `cluster` are those of a session."""

    concurrency: int = field(default_factory=lambda: min(max(4, usable_cores()), MAX_CONCURRENCY))
    until_empty: bool = False
    allow: Sequence[str | os.PathLike[str]] = ()
    watch: Watch = field(default_factory=Watch)
    log: Any = None
    cluster: Any = None
    metrics_port: int | None = None
    metrics_host: str = "127.0.0.1"

    def __post_init__(self) -> None:
        if not (isinstance(self.concurrency, int) and 1 <= self.concurrency <= MAX_CONCURRENCY):
            raise ValueError(
                f"concurrency must be from 1 to {MAX_CONCURRENCY}, not {self.concurrency!r}."
            )
        if isinstance(self.allow, str):  # Its letters would be taken for modules.
            raise TypeError(f"allow must be a list, such as [{self.allow!r}].")

    def as_fields(self) -> dict[str, Any]:
        """For another process, which can share no logger or client."""
        return {
            "concurrency": self.concurrency,
            "until_empty": self.until_empty,
            "allow": list(self.allow),
            "watch": self.watch.as_fields(),
            "log": self.log if isinstance(self.log, str | os.PathLike) else None,
            "cluster": self.cluster if isinstance(self.cluster, str) else None,
            "metrics_port": self.metrics_port,
            "metrics_host": self.metrics_host,
        }

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> "WorkerSettings":
        return replace(cls(**fields), watch=Watch.from_fields(fields["watch"]))

    def for_session(self) -> dict[str, Any]:
        # Each job may block a thread, and the others must still have some.
        return {
            "threads": self.concurrency + usable_cores(),
            "watch": self.watch,
            "log": self.log,
            "cluster": self.cluster,
            "abandon_after": ABANDON_AFTER,
        }
