"""Shares the cores among the frames that are computing, across all sessions of the process.

OpenBLAS has one thread limit for the whole process, and overlapping `threadpool_limits` blocks
can leave it stuck. So this module is its one owner.
"""

import sys
import threading
from typing import Any

from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_demands: dict[object, dict[object, int]] = {}
_capacities: dict[object, int] = {}
_share = 1
_originals: list[tuple[Any, int]] = []
_libraries: list[Any] = []
_modules_seen = 0
_applied = threading.local()


def current_share() -> int:
    """Into how many parts the BLAS threads are divided."""
    return _share


def set_demand(pool: object, threads: int, run: object, frames: int) -> None:
    """Say how many of a run's frames could be computing on a pool of so many threads."""
    global _share
    with _lock:
        runs = _demands.setdefault(pool, {})
        runs[run], _capacities[pool] = frames, threads
        if not frames:
            del runs[run]
        if not runs:
            del _demands[pool], _capacities[pool]
        share = max(1, sum(map(_busy_threads, _demands)))
        if share != _share:
            if _share == 1:
                _read_limits()
            _share = share
            _apply()


def adopt() -> None:
    """Bring the calling thread up to date: OpenMP and MKL keep a limit for each thread."""
    if getattr(_applied, "share", 1) != _share:
        with _lock:
            _apply(per_thread_only=True)


def _busy_threads(pool: object) -> int:
    runs, threads = _demands[pool], _capacities[pool]
    return threads if len(runs) >= threads else min(threads, sum(runs.values()))


def _read_limits() -> None:
    global _modules_seen
    if len(sys.modules) != _modules_seen:  # An import may have brought another BLAS.
        _modules_seen = len(sys.modules)
        _libraries[:] = ThreadpoolController().lib_controllers
    _originals[:] = [(library, library.num_threads or 1) for library in _libraries]


def _apply(*, per_thread_only: bool = False) -> None:
    for library, threads in _originals:
        if not (per_thread_only and library.internal_api == "openblas"):
            library.set_num_threads(max(1, threads // _share))
    _applied.share = _share
