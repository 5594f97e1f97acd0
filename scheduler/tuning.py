"""The thresholds and the clock by which the scheduler decides. No result depends on them."""

from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter

from dataflow.ops.stopping import Flag


@dataclass(frozen=True)
class Tuning:
    """A session's thresholds, in seconds unless they are counts. Tests give it others."""

    clock: Callable[[], float] = perf_counter
    tick: float = 0.02
    """The time between two chances for waiting work to take a thread."""
    pause_flag: Callable[[], Flag] = Flag
    """Makes the flag that ends a generated loop's slice. Each tick raises it."""

    slow_task: float = 200e-6
    """From this on, a task is worth waking another thread for."""
    heavy_task: float = 1e-3
    """From this on, it is worth changing the number of BLAS threads for."""
    long_product: float = 20e-3
    """From this on, a matrix product uses all cores well, and other calls wait for it."""
    short_call: float = 8e-6
    """Passing the GIL to another thread and back takes longer than such a call."""

    slow_iteration: float = 500e-6
    """From this on, overlapping an iteration's work repays the cost of tokens."""
    quick_iteration: float = 250e-6
    """Below this, a loop goes back to generated code. The gap keeps it from swapping for ever."""
    pace_window: float = 0.005
    """For how long a generated loop's pace is measured before it is judged."""
    judged_every: int = 8
    """The same for a loop on tokens, in iterations."""
    trial_margin: float = 1.1
    """A trial on tokens fails when it is this much slower. Less would let noise end a good one."""

    checkpoint_interval: float = 1.0
    checkpoint_share: float = 0.05
    """The interval grows where standing still would take more than this share of the time."""
    longest_postponement: float = 30.0
    """A checkpoint that has waited this long for an iteration to end is warned of."""
    patience: float = 0.25
    """For how long a checkpoint at first waits for the kernels in flight."""
