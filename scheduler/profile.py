"""What runs have measured of a plan. It steers later runs, and never changes a result."""

from dataclasses import dataclass, field

from dataflow.scheduler.steps import FramePlan


@dataclass(eq=False)
class Profile:
    """The measurements of one plan, which all its runs share."""

    seconds: list[float | None]
    """How long each step took last time, by its position."""
    call_seconds: dict[FramePlan, float] = field(default_factory=dict)
    """How long each loop's calls took on average, in its latest slice."""
    gil_bound: set[FramePlan] = field(default_factory=set)
    """The loops whose calls were so short that two of them would only fight for the GIL."""
