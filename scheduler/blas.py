"""Shares the cores among the frames that are computing, across all sessions of the process.

OpenBLAS has one thread limit for the whole process, and overlapping `threadpool_limits` blocks
can leave it stuck. So this module is its one owner. OpenMP and MKL have a limit for each thread,
which the pool's threads pick up with `adopt`.
"""

import sys
import threading
from collections import defaultdict
from typing import Any

from threadpoolctl import OpenBLASController, ThreadpoolController

from dataflow.scheduler.pool import Pool

_lock = threading.Lock()
_demands: dict[Pool, dict[object, int]] = defaultdict(dict)
_share = 1
_libraries: list[Any] = []
_modules_seen = 0


class _Limits:
    """One scope's limits: the process's, or a thread's."""

    def __init__(self) -> None:
        self.share = 1
        self._originals: dict[str, int] = {}

    def divide(self, libraries: list[Any]) -> None:
        for library in libraries:
            current = library.num_threads or 1
            original = self._originals.get(library.filepath, current)
            if current != max(1, original // self.share):
                original = current  # The application has set a limit of its own since.
            self._originals[library.filepath] = original
            # threadpoolctl obeys only the thread that set the limit first, until it is released.
            OpenBLASController.clear_controlling_thread(force=True)
            library.set_num_threads(max(1, original // _share))
            OpenBLASController.clear_controlling_thread()
        self.share = _share
        if _share == 1:
            self._originals.clear()


class _ThreadLimits(_Limits, threading.local):
    pass


_process_limits = _Limits()
_thread_limits = _ThreadLimits()


def current_share() -> int:
    """Into how many parts the BLAS threads are divided."""
    return _share


def set_demand(pool: Pool, run: object, frames: int) -> None:
    """Say how many threads of a pool a run's frames could keep busy."""
    global _share
    with _lock:
        _demands[pool][run] = frames
        if not frames:
            del _demands[pool][run]
        if not _demands[pool]:
            del _demands[pool]
        share = max(1, sum(map(_busy_threads, _demands)))
        if share != _share:
            _share = share
            _find_libraries()
            _process_limits.divide([lib for lib in _libraries if _is_process_wide(lib)])


def adopt() -> None:
    """Bring the calling thread's own limits up to date."""
    if _thread_limits.share != _share:
        with _lock:
            _thread_limits.divide([lib for lib in _libraries if not _is_process_wide(lib)])


def _is_process_wide(library: Any) -> bool:
    per_thread = library.internal_api in ("openmp", "mkl")
    return not per_thread and getattr(library, "threading_layer", None) != "openmp"


def _busy_threads(pool: Pool) -> int:
    runs = _demands[pool]
    return pool.size if len(runs) >= pool.size else min(pool.size, sum(runs.values()))


def _find_libraries() -> None:
    global _modules_seen
    if len(sys.modules) != _modules_seen:  # An import may have brought another BLAS.
        _modules_seen = len(sys.modules)
        _libraries[:] = ThreadpoolController().lib_controllers
