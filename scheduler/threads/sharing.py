"""Has the pool's idle threads take some of the parts of one piece of work."""

import contextvars
import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from dataflow.scheduler.threads import blas
from dataflow.scheduler.threads.pool import Pool, usable_cores

Share = TypeVar("Share")


def team_size(pool: Pool) -> int:
    """How many threads one piece of work may use, given what else is computing."""
    return min(pool.size, usable_cores() // max(1, blas.current_share()))


def share(pool: Pool, work: Callable[[Share], None], parts: Sequence[Share]) -> None:
    """Call `work` for each part, and raise the first error.

    The calling thread works too, and waits only for parts that others have begun. Each thread
    starts at a place of its own, so that two do not page in the same memory.
    """
    waiting, busy, errors = dict(enumerate(parts)), threading.Condition(), list[BaseException]()
    size, begun = max(1, min(team_size(pool), pool.size - pool.jobs + 1, len(parts))), 0

    def take_parts(rank: int) -> None:
        nonlocal begun
        first = len(parts) * rank // size
        for index in itertools.chain(range(first, len(parts)), range(first)):
            with busy:
                if errors or not waiting or (rank and pool.jobs > pool.size):
                    return
                if index not in waiting:
                    continue
                part, begun = waiting.pop(index), begun + 1
            try:
                work(part)
            except BaseException as error:
                errors.append(error)
            with busy:
                begun -= 1
                busy.notify()

    for rank in range(1, size):
        helper = functools.partial(contextvars.copy_context().run, take_parts, rank)
        pool.submit(helper, yielded=True)
    take_parts(0)
    with busy:
        busy.wait_for(lambda: not begun)
    if errors:
        raise errors[0]
