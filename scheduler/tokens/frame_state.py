"""The state that tokens live in: frames, their iterations, and the firings being gathered."""

import sys
from collections import defaultdict
from collections.abc import Container
from typing import Any

from dataflow.graph.nodes import Node
from dataflow.scheduler.state.run_state import Iterations, RunState
from dataflow.scheduler.steps import FramePlan, Step
from dataflow.scheduler.telemetry.frame_sampling import LoopSampler

DEAD = object()
"""The token that a Switch sends down its untaken side."""


class FrameState:
    """One entry into a frame. Its identity is (parent frame, parent iteration, name).

    It is done when all its Enters have come, all its iterations have retired, and no token is
    held for another one. If tokens are held, it has drained to (iteration, variables) instead.
    """

    def __init__(self, plan: FramePlan, parent: "Iteration | None") -> None:
        self.plan = plan
        self.parent = parent
        self.window = plan.window
        self.live: dict[int, Iteration] = {}
        """Its iterations that have not retired, oldest first."""
        self.first = self.next_number = 0
        self.states: Iterations = {}
        """In a resumed run: what the checkpoint has of the iterations that are yet to open."""
        self.begun: Container[int] = ()
        """And the numbers of those that had begun."""
        self.limit = sys.maxsize
        """The first iteration that it may not admit."""
        self.enters_missing = len(plan.enters)
        self.invariants: dict[Step, Any] = {}
        self.held: dict[Step, Any] = {}
        """The tokens for the iteration that has not been admitted, by the step that sent them."""
        self.exited: set[Step] = set()
        self.is_dead = False
        self.counts: dict[Node, int] = defaultdict(int)
        self.sampler: LoopSampler | None = None
        self.work = 0.0
        """The seconds that its tasks have taken."""
        self.paced = 0, 0.0
        """Its iteration and its work when its pace was last judged."""
        self.pace = 0.0
        """The seconds that an iteration last took as generated code."""
        self.tried_at: float | None = None
        """While a wide loop is tried on tokens: when it was last judged."""
        self.may_hand_over = self.was_tried = False

    @property
    def is_outermost(self) -> bool:
        return self.parent is not None and self.parent.frame.parent is None


class Iteration:
    """One iteration of a frame, with the tokens that have arrived in it.

    It retires when nothing is outstanding and its predecessor has retired.
    """

    __slots__ = (
        "children",
        "frame",
        "is_last",
        "number",
        "outstanding",
        "rank",
        "state",
        "waiting",
    )

    def __init__(self, frame: FrameState, number: int, rank: int) -> None:
        self.frame = frame
        self.number = number
        self.rank = rank
        """Older iterations have lower ranks, whatever their frame."""
        self.waiting: dict[Step, Firing] = {}
        self.children: dict[FramePlan, FrameState] = {}
        self.outstanding = 0
        """Its ready and running firings, and its child frames."""
        self.is_last = False
        self.state: RunState | None = None
        """In a run with checkpoints: its decisions, and what is left to replay of it."""


class Firing:
    """A step in an iteration, with the inputs that have arrived."""

    __slots__ = ("inputs", "is_dead", "iteration", "missing", "step")

    def __init__(self, step: Step, iteration: Iteration) -> None:
        self.step = step
        self.iteration = iteration
        self.inputs = step.blank.copy()
        self.missing = step.arity - 1
        """The tokens still to come. A firing is created by its first."""
        self.is_dead = False
