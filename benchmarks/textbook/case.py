"""An algorithm together with the problems to run it on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

Array = NDArray[Any]
Arguments = tuple[Any, ...]


@dataclass(frozen=True)
class Case:
    function: Callable[..., Any]
    problem: Callable[[Generator, int], Arguments]
    """Builds the arguments of a problem of the given size."""
    small: int
    """A size that takes at most a few thousand operations."""
    large: int
    """A size at which the direct call takes about a tenth of a second."""

    @property
    def name(self) -> str:
        return self.function.__name__

    def arguments(self, large: bool) -> Arguments:
        """New objects at each call, always with the same values."""
        return self.problem(np.random.default_rng(0), self.large if large else self.small)
