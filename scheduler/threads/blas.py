"""Shares the cores among the frames that are computing, across all sessions of the process.

OpenBLAS has one thread limit for the whole process, and overlapping `threadpool_limits` blocks
can leave it stuck. So this module is its one owner. OpenMP and MKL have a limit for each thread,
which the pool's threads pick up with `adopt`.

The application's `threadpool_limits` block saves the count that it finds, and sets it again at its
end. If that was a count of ours, it would stay for good. So `_intercept` has threadpoolctl read our
counts as integers that carry the application's own, and has setting one mean that original.
"""

import functools
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from threadpoolctl import ThreadpoolController

from dataflow.forks import fork_safe_lock, in_forked_child
from dataflow.scheduler.threads.pool import Pool

_lock = fork_safe_lock(delays_forks=True)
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


class _LoweredCount(int):
    """A thread count that we have set, which remembers the application's own."""

    original: int


class _Limits:
    """One scope's limits: the process's, or a thread's."""

    def __init__(self) -> None:
        self.setting = _Setting()
        self._lowered: dict[str, _LoweredCount] = {}

    def divide(self, libraries: list[Any]) -> None:
        self.setting = _setting
        for library in libraries:
            count = self.recognize(library, library.num_threads or 1)
            _setter(library)(self.lower(library, getattr(count, "original", count)))

    def lower(self, library: Any, original: int) -> int:
        """The count for a library that the application wants to have so many threads."""
        count = self._lowered[library.filepath] = _LoweredCount(self.setting.limit(original))
        count.original = original
        if count == original:
            self.forget(library)
        return count

    def forget(self, library: Any) -> None:
        self._lowered.pop(library.filepath, None)

    def recognize(self, library: Any, count: int) -> int:
        """Our own count, unless the application has set another since."""
        lowered = self._lowered.get(library.filepath)
        return lowered if lowered is not None and lowered == count else count


class _ThreadLimits(_Limits, threading.local):
    pass


_process_limits = _Limits()
_thread_limits = _ThreadLimits()


def current_share() -> int:
    """A number that changes whenever the BLAS thread count does."""
    return -_setting.pinned if _setting.pinned else _setting.share


def is_threaded() -> bool:
    with _lock:
        _find_libraries()
        return any((lib.num_threads or 1) > 1 for lib in _libraries if lib.user_api == "blas")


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
        _pins = max(0, _pins - 1)  # A forked child has dropped its parent's.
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


@in_forked_child
def _forget_the_parents_runs() -> None:
    global _pins, _setting
    _demands.clear()
    _pins = 0
    if _setting != _Setting():
        _setting = _Setting()
        _process_limits.divide([lib for lib in _libraries if _is_process_wide(lib)])
        adopt()


def _setter(library: Any) -> Callable[[int], object]:
    setter = getattr(library, _setter_name(type(library)))
    return functools.partial(getattr(setter, "__wrapped__", setter.__func__), library)


def _setter_name(controller: type) -> str:
    """OpenBLAS's public setter obeys only the thread that used it first, until that lets go."""
    is_guarded = hasattr(controller, "_real_set_num_threads")
    return "_real_set_num_threads" if is_guarded else "set_num_threads"


@functools.cache
def _intercept(controller: Any) -> None:
    """Wrap the getter and the setter of one of threadpoolctl's classes, once."""
    read, write = controller.get_num_threads, getattr(controller, _setter_name(controller))

    @functools.wraps(read)
    def get_count(library: Any) -> int:
        with _lock:
            return _process_limits.recognize(library, read(library))

    @functools.wraps(write)
    def set_count(library: Any, num_threads: int) -> Any:
        with _lock:
            if isinstance(num_threads, _LoweredCount):
                return write(library, _process_limits.lower(library, num_threads.original))
            _process_limits.forget(library)
            return write(library, num_threads)

    controller.get_num_threads = get_count
    setattr(controller, _setter_name(controller), set_count)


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
        found = ThreadpoolController().lib_controllers
        # PyTorch's sums round by its number of threads, and it has a setting of its own for that.
        _libraries[:] = (x for x in found if Path(x.filepath).parent.parent.name != "torch")
        for library in filter(_is_process_wide, _libraries):
            _intercept(library.__class__)
