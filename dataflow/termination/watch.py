"""When a run's loops are stopped."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

from dataflow.events import encode_number


@dataclass(frozen=True, kw_only=True)
class Watch:
    """How closely loops are watched.

    `stop_on` is the least certainty at which a runaway is stopped. No suspicion is voiced in a
    loop's first `grace` seconds. A loop that passes `budget` iterations is stopped in any case.
    """

    stop_on: Literal["proven", "suspected", "never"] = "proven"
    grace: float = 2.0
    budget: int | None = None

    def __post_init__(self) -> None:
        if self.stop_on not in ("proven", "suspected", "never"):
            raise ValueError(
                f"stop_on must be 'proven', 'suspected' or 'never', not {self.stop_on!r}."
            )
        if not self.grace >= 0:
            raise ValueError(f"grace must be 0 or more seconds, not {self.grace!r}.")
        if self.budget is not None and not (isinstance(self.budget, Integral) and self.budget >= 0):
            raise ValueError(f"budget must be a whole number of iterations, not {self.budget!r}.")

    def as_fields(self) -> dict[str, Any]:
        budget = None if self.budget is None else int(self.budget)
        return {
            "stop_on": self.stop_on,
            "grace": encode_number(float(self.grace)),
            "budget": budget,
        }

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> "Watch":
        return cls(stop_on=fields["stop_on"], grace=float(fields["grace"]), budget=fields["budget"])

    def stops(self, certainty: str | None, cause: str) -> bool:
        return cause == "budget" or self.stop_on in ("suspected", certainty)
