"""Finds a loop's state coming back, and the exact period with which it does."""

import math
from collections import deque
from dataclasses import dataclass
from typing import Any

REMEMBERED = 2048
RECURRENCES = 8
"""Where a digest proves nothing, the state must come back so many times in a row."""


@dataclass(frozen=True)
class Repeat:
    """Two iterations at which a loop had the same state."""

    first: int
    second: int
    """Two iterations that had the same digest."""
    period: int | None
    """`None` if it is over 1, and cannot be told."""
    is_least: bool
    """Whether no shorter period is possible. Otherwise the true one divides `period`."""


class RepeatFinder:
    """Reads the digests of sampled iterations, in order.

    Two equal digests at a distance d show a period that divides d. The finder then asks for the
    iterations at each divisor of d, smallest first: the first that repeats gives the period.
    """

    def __init__(self) -> None:
        self._latest: dict[str, int] = {}
        self._digests: dict[int, str] = {}
        self._pair: tuple[int, int] | None = None
        self._candidates: list[int] = []
        self.wanted: int | None = None
        """The iteration whose digest would help most."""

    def add(self, iteration: int, digest: str) -> Repeat | None:
        earlier = self._latest.pop(digest, None)
        self._latest[digest], self._digests[iteration] = iteration, digest
        if self._pair is None and earlier is not None:
            self._pair, self._candidates = (earlier, iteration), _divisors(iteration - earlier)
        if self._pair is not None:
            return self._narrow(*self._pair, iteration)
        for memory in (self._latest, self._digests):
            if len(memory) > REMEMBERED:
                del memory[next(iter(memory))]  # type: ignore[arg-type]
        return None

    def _narrow(self, first: int, second: int, now: int) -> Repeat | None:
        for period in self._candidates:
            found = self._digests.get(first + period) or self._digests.get(second + period)
            if found is None and now < second + period:
                self.wanted = second + period
                return None
            if found is None or found == self._digests[second]:
                self._pair = self.wanted = None
                return Repeat(first, second, period if found else second - first, bool(found))
        raise AssertionError("The distance itself is a candidate, and repeats.")


def _divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


class Confirmation:
    """Asks for a repeat to come round again, as a partly seen state may recur by chance."""

    def __init__(self, repeat: Repeat, iteration: int, digest: str) -> None:
        assert repeat.period is not None
        self.repeat = repeat
        self.wanted: int | None = iteration + repeat.period
        """The next iteration to compare, until there have been enough."""
        self._period, self._start = repeat.period, iteration
        self._phases = {0: digest}
        self._rounds = 0

    def fits(self, iteration: int, digest: str) -> bool:
        """Take a later sample. Returns whether the repeat still explains them all."""
        phase = (iteration - self._start) % self._period
        self._rounds += phase in self._phases
        self.wanted = iteration + self._period - phase if self._rounds < RECURRENCES else None
        return self._phases.setdefault(phase, digest) == digest


class HiddenMotion:
    """Notices compared values that differ under one digest, which has then missed some state."""

    def __init__(self) -> None:
        self._compared: dict[str, list[Any]] = {}
        self._noticed_at: int | None = None

    def is_recent(self, iteration: int, digest: str, compared: list[Any]) -> bool:
        """Take a sample. Returns whether there was such motion in the latter half of the loop.

        `None` stands for a comparison that tells nothing.
        """
        pairs = zip(self._compared.pop(digest, ()), compared, strict=False)
        if any(None not in pair and pair[0] != pair[1] for pair in pairs):
            self._noticed_at = iteration
        self._compared[digest] = compared
        if len(self._compared) > REMEMBERED:
            del self._compared[next(iter(self._compared))]
        return self._noticed_at is not None and iteration <= 2 * self._noticed_at


class RecurrenceFinder:
    """Finds an observed loop's state coming back. Its counts are too rough to give a period."""

    def __init__(self) -> None:
        self._first: dict[str, int] = {}
        self._recent: deque[tuple[str, bool]] = deque(maxlen=RECURRENCES)

    @property
    def has_moved_on(self) -> bool:
        return not any(is_old for _, is_old in self._recent)

    def add(self, iteration: int, digest: str) -> Repeat | None:
        """A repeat, once several samples in a row have shown a state that it had before."""
        self._recent.append((digest, digest in self._first))
        first = self._first.setdefault(digest, iteration)
        if len(self._first) > REMEMBERED:
            del self._first[next(iter(self._first))]
        if sum(is_old for _, is_old in self._recent) < RECURRENCES:
            return None
        return Repeat(first, iteration, 1 if len(set(self._recent)) == 1 else None, is_least=False)
