"""What a run asks of something that does part of its work elsewhere."""

from typing import Any, Protocol

from dataflow.scheduler.plan import Plan


class RelayedError(Exception):
    """Carries an error that already has its note past the executor, which would add another."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class RemoteBackend(Protocol):
    """What does part of a run's work elsewhere."""

    def divide(self, plan: Plan, values: list[Any]) -> Plan:
        """The plan to execute here. Its async ops stand for the work that is done elsewhere."""

    @property
    def is_elsewhere(self) -> bool:
        """Whether some of the run's loops are running elsewhere right now."""

    def ops_in_flight(self) -> list[str]: ...

    async def save_elsewhere(self) -> bool:
        """Whether the work that is done elsewhere, if any, is now in a checkpoint."""
