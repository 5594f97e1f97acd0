"""Shares the cores among the frames that are computing, across all sessions of the process.

OpenBLAS has one thread limit for the whole process, and overlapping `threadpool_limits` blocks
can leave it stuck. So this module is its one owner. OpenMP and MKL have a limit for each thread,
which the pool's threads pick up with `adopt`.
"""

import sys
import threading
from collections import defaultdict
from typing import Any, NamedTuple

from threadpoolctl import OpenBLASController, ThreadpoolController

from dataflow.scheduler.threads.pool import Pool

_lock = threading.Lock()
_demands: dict[Pool, dict[object, int]] = defaultdict(dict)
_pins = 0
_libraries: list[Any] = []
_modules_seen = 0


class _Setting(NamedTuple):
    share: int = 1
    """Into how many parts the threads are divided."""
    pinned: int | None = None
    """The count that checkpointed runs need, whatever the share."""

    def limit(self, original: int) -> int:
        return self.pinned or max(1, original // self.share)


_setting = _Setting()


class _Limits:
    """One scope's limits: the process's, or a thread's."""

    def __init__(self) -> None:
        self.setting = _Setting()
        self._originals: dict[str, int] = {}

    def divide(self, libraries: list[Any]) -> None:
        for library in libraries:
            current = library.num_threads or 1
            original = self._originals.get(library.filepath, current)
            if current != self.setting.limit(original):
                original = current  # The application has set a limit of its own since.
            self._originals[library.filepath] = original
            # threadpoolctl obeys only the thread that set the limit first, until it is released.
            OpenBLASController.clear_controlling_thread(force=True)
            library.set_num_threads(_setting.limit(original))
            OpenBLASController.clear_controlling_thread()
        self.setting = _setting
        if _setting == _Setting():
            self._originals.clear()


class _ThreadLimits(_Limits, threading.local):
    pass


_process_limits = _Limits()
_thread_limits = _ThreadLimits()


def current_share() -> int:
    """A number that changes whenever the BLAS thread count does."""
    return -_setting.pinned if _setting.pinned else _setting.share


def pin(threads: int | None) -> int:
    """Hold the thread count still until `unpin`: at this one, or else where it is.

    Returns the count, which is another if some other run has pinned that.
    """
    global _pins
    with _lock:
        _pins += 1
        if not _setting.pinned:
            _find_libraries()
            counts = [lib.num_threads or 1 for lib in _libraries if lib.user_api == "blas"]
            _apply(_setting._replace(pinned=threads or min(counts, default=1)))
        assert _setting.pinned is not None
        return _setting.pinned


def unpin() -> None:
    global _pins
    with _lock:
        _pins -= 1
        if not _pins:
            _apply(_setting._replace(pinned=None))


def _apply(setting: _Setting) -> None:
    global _setting
    if setting != _setting:
        _setting = setting
        _find_libraries()
        _process_limits.divide([lib for lib in _libraries if _is_process_wide(lib)])


def set_demand(pool: Pool, run: object, frames: int) -> None:
    """Say how many threads of a pool a run's frames could keep busy."""
    with _lock:
        _demands[pool][run] = frames
        if not frames:
            del _demands[pool][run]
        if not _demands[pool]:
            del _demands[pool]
        _apply(_setting._replace(share=max(1, sum(map(_busy_threads, _demands)))))


def adopt() -> None:
    """Bring the calling thread's own limits up to date."""
    if _thread_limits.setting != _setting:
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
