"""Keeps the library usable in a child that is forked while other threads are inside it.

The child has only the thread that forked. What the others held would stay held for ever, so the
child frees it. Any lock that outlives a run must therefore come from `fork_safe_lock`.
"""

import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

_LONGEST_WAIT = 1.0
"""The seconds that a fork waits for a lock. It then goes ahead, rather than risk a deadlock."""

_locks: "weakref.WeakSet[Any]" = weakref.WeakSet()
_delaying_locks: list[threading.RLock] = []
_resets: list[Callable[[], None]] = []
_forking = threading.local()


def fork_safe_lock(*, delays_forks: bool = False) -> threading.RLock:
    """A lock that is free in a forked child, unless the thread that forked holds it.

    With `delays_forks`, a fork waits for it, so that the child sees no half-made change. That is
    for a module's own lock, which is held only briefly.
    """
    lock = threading.RLock()
    _locks.add(lock)
    if delays_forks:
        _delaying_locks.append(lock)
    return lock


def in_forked_child(reset: Callable[[], None]) -> Callable[[], None]:
    """Have each forked child call this function, once all locks are free."""
    _resets.append(reset)
    return reset


def _take_locks() -> None:
    _forking.held = [lock for lock in _delaying_locks if lock.acquire(timeout=_LONGEST_WAIT)]


def _release_locks() -> None:
    for lock in vars(_forking).pop("held", ()):
        lock.release()


def _recover() -> None:
    _release_locks()
    for lock in [*_locks, *_cached_property_locks()]:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()
    _forget_unfinished_imports()
    for reset in _resets:
        reset()


def _cached_property_locks() -> list[Any]:
    """Before Python 3.12, each `cached_property` has one lock for all instances of its class."""
    if sys.version_info >= (3, 12):
        return []
    return [
        member.lock  # type: ignore[attr-defined]
        for name, module in list(sys.modules.items())
        if name.startswith(f"{__package__}.")
        for owner in vars(module).values()
        if issubclass(type(owner), type) and owner.__module__ == name
        for member in vars(owner).values()
        if type(member) is functools.cached_property
    ]


def _forget_unfinished_imports() -> None:
    """Runs import modules on first need. One that a lost thread had begun is imported anew."""
    module_locks = getattr(sys.modules["_frozen_importlib"], "_module_locks", {})
    for name, reference in list(module_locks.items()):
        if getattr(reference(), "owner", None) not in (None, threading.get_ident()):
            del module_locks[name]
            if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
                del sys.modules[name]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_take_locks, after_in_parent=_release_locks, after_in_child=_recover)
