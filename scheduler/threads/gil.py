"""Keeps the event loop from waiting long for the GIL while loops of small ops hold it.

A thread that wants the GIL waits one switch interval for it, 5 ms by default, and the event loop
needs it several times to serve one timer or socket. The interval is process-wide, so it is
shortened only while some session has work, and then put back.
"""

import contextlib
import sys
from collections.abc import Iterator

from dataflow.forks import fork_safe_lock, in_forked_child

SWITCH_INTERVAL = 0.001

_lock = fork_safe_lock(delays_forks=True)
_users = 0
_original = 0.0


@contextlib.contextmanager
def quick_handover() -> Iterator[None]:
    global _users, _original
    with _lock:
        if not _users:
            _original = sys.getswitchinterval()
            sys.setswitchinterval(min(_original, SWITCH_INTERVAL))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _restore()


def _restore() -> None:
    if sys.getswitchinterval() == SWITCH_INTERVAL:
        sys.setswitchinterval(_original)


@in_forked_child
def _forget_the_parents_work() -> None:
    global _users
    if _users:
        _users = 0
        _restore()
