"""Patterns across loops and runs."""

from collections import Counter, deque
from typing import NamedTuple

from dataflow.termination.ledger import LoopStatus

TOGETHER = 5.0
"""Failures in different runs count as together if they are within this many seconds."""
_WIDESPREAD_FRAMES = 3
_RECENT = 16
_MAX_NAMES = 10_000


class _Failure(NamedTuple):
    run_id: str
    frame: str
    cause: str
    time: float | None


class Overview:
    """The failures that recur across the loops and runs of some logs."""

    def __init__(self) -> None:
        self.reasons: Counter[str] = Counter()
        self.troubled = 0
        self._failures: Counter[str] = Counter()
        self._at_fault: Counter[tuple[str, str]] = Counter()
        self._pairs: Counter[tuple[str, str]] = Counter()
        self._widespread: dict[str, set[str]] = {}
        self._recent: deque[tuple[_Failure, set[str]]] = deque(maxlen=_RECENT)

    def add(self, loop: LoopStatus) -> None:
        self.reasons[loop.reason or "running"] += 1
        if not loop.is_troubled:
            return
        self.troubled += 1
        if len(self._failures) + len(self._at_fault) + len(self._pairs) > _MAX_NAMES:
            return
        cause = loop.verdict.cause if loop.verdict else str(loop.reason)
        self._failures[loop.frame] += 1
        self._at_fault.update(
            (loop.frame, v) for v in (loop.verdict.variables if loop.verdict else ())
        )
        self._relate(_Failure(loop.run_id, loop.frame, cause, loop.ended_at))

    def _relate(self, failure: _Failure) -> None:
        partners: set[str] = set()
        alike = {failure.frame}
        for other, its_partners in self._recent:
            if not _are_together(failure, other) or _are_nested(failure.frame, other.frame):
                continue
            if other.cause == failure.cause and other.run_id != failure.run_id:
                alike.add(other.frame)
            # A failure pairs with at most one failure of each other frame.
            if other.frame not in partners and failure.frame not in its_partners:
                partners.add(other.frame)
                its_partners.add(failure.frame)
                self._pairs[min(failure.frame, other.frame), max(failure.frame, other.frame)] += 1
        if len(alike) >= _WIDESPREAD_FRAMES:
            self._widespread.setdefault(failure.cause, set()).update(alike)
        self._recent.append((failure, partners))

    def findings(self) -> list[str]:
        """What a person should look into, a sentence each."""
        found = [
            f"System-wide: {len(frames)} different loops, in separate runs, failed at about the "
            f"same time with {cause}. Look for what they share: an input, a service or the machine."
            for cause, frames in self._widespread.items()
        ]
        total = self.reasons.total()
        if len(self._failures) >= _WIDESPREAD_FRAMES and self.troubled > max(total / 2, 4):
            found.append(f"System-wide: {self.troubled:,} of {total:,} loops were in trouble.")
        found += [
            f"Correlated: {first} and {second} failed together {count:,} times."
            for (first, second), count in self._pairs.most_common(5)
            if count > 1 and 2 * count >= min(self._failures[first], self._failures[second])
        ]
        found += [
            f"Recurring: {variable} was at fault in {count:,} of {frame}'s "
            f"{self._failures[frame]:,} failures."
            for (frame, variable), count in self._at_fault.most_common(5)
            if count > 1
        ]
        return found


def _are_together(first: _Failure, second: _Failure) -> bool:
    if first.run_id == second.run_id or first.time is None or second.time is None:
        return first.run_id == second.run_id
    return abs(first.time - second.time) <= TOGETHER


def _are_nested(first: str, second: str) -> bool:
    """A loop fails with the one around it by necessity. A frame counts as nested in itself."""
    return f"{first}/".startswith(f"{second}/") or f"{second}/".startswith(f"{first}/")
