"""What can be said of a loop, and in which words."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Verdict:
    """A proof or a suspicion that a loop will not end, with its cause and evidence."""

    certainty: str | None
    """`"proven"`, `"suspected"`, or `None` for a remark on a loop that ended."""
    cause: str
    iteration: int
    detail: str
    """The cause, as the end of a sentence."""
    evidence: dict[str, Any] = field(default_factory=dict)
    variables: tuple[str, ...] = ()
    """Those at fault."""

    def message(self, frame: str) -> str:
        if self.cause == "budget" or self.certainty is None:
            return f"The loop {frame} {self.detail}."
        modal = "will" if self.certainty == "proven" else "may"
        return f"The loop {frame} {modal} never end: {self.detail}."


_CAP = "Bound the loop, with `for` over a range or with max_iterations."

ADVICE = {
    "fixed_point": "Check that the body updates what the condition reads, and that the condition "
    f"can be met from this state. {_CAP}",
    "cycle": f"Damp the update or start elsewhere, to break the cycle. {_CAP}",
    "nan_or_infinity": "Check the inputs and any step size. With NumPy, np.errstate(all='raise') "
    "finds the op that first makes it. A condition of the form `err > tol` ends on NaN; "
    "`~(err < tol)` never does.",
    "tolerance_below_resolution": "Loosen the tolerance, make it relative to the size of the "
    "values, or compute in a wider dtype.",
    "step_lost_in_rounding": "Count the steps with an integer and multiply, or use a wider dtype.",
    "diverging": "Take smaller steps, check the update's sign, and check that the method converges "
    "for this problem.",
    "stalled": f"Check that the bound can be reached, or stop on a lack of progress. {_CAP}",
    "oscillating": "Damp the update or let the step size decay. If the noise is inherent, loosen "
    "the tolerance.",
    "moving_away": "Check the sign of the update and the direction of the comparison.",
    "stepped_over": "Compare with < or > in place of !=, or count the steps with an integer.",
    "too_slow": f"Loosen the bound or use a method that converges faster. {_CAP}",
    "endless_items": "Leave the loop with `break`, or take only so many items, with "
    "itertools.islice.",
    "work_list": "Check that no item is added again once it is done, as in a graph with a cycle.",
    "op_hangs": "Give the op a timeout, as in @df.op(timeout=...), and check what it waits for.",
    "budget": "Check that the condition can be met, or raise Watch(budget=...).",
    "timeout": "Allow more time, or loosen the condition.",
    "ended_on_nan": "Do not trust the result. With NumPy, np.errstate(all='raise') finds the op "
    "that first makes the NaN.",
    "cap_reached": "The result has not converged. Raise max_iterations or loosen the condition.",
    "ended_early": "Check the result: a value may have collapsed or overflowed.",
}
