"""Finds a loop's state coming back, and the exact period with which it does."""

import math
from dataclasses import dataclass

REMEMBERED = 2048


@dataclass(frozen=True)
class Repeat:
    first: int
    second: int
    """Two iterations that had the same digest."""
    period: int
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
