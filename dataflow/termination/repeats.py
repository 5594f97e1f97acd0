"""Finds a loop's state coming back, and the exact period with which it does."""

import math
from collections import deque
from dataclasses import dataclass

REMEMBERED = 2048
_RECURRENCES = 8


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


class RecurrenceFinder:
    """Finds an observed loop's state coming back. Its counts are too rough to give a period."""

    def __init__(self) -> None:
        self._first: dict[str, int] = {}
        self._recent: deque[tuple[str, bool]] = deque(maxlen=_RECURRENCES)

    @property
    def has_moved_on(self) -> bool:
        return not any(is_old for _, is_old in self._recent)

    def add(self, iteration: int, digest: str) -> Repeat | None:
        """A repeat, once several samples in a row have shown a state that it had before."""
        self._recent.append((digest, digest in self._first))
        first = self._first.setdefault(digest, iteration)
        if len(self._first) > REMEMBERED:
            del self._first[next(iter(self._first))]
        if sum(is_old for _, is_old in self._recent) < _RECURRENCES:
            return None
        return Repeat(first, iteration, 1 if len(set(self._recent)) == 1 else None, is_least=False)
