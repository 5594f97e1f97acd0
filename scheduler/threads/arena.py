"""Keeps a pool thread's large temporaries from being paged in anew in every iteration.

glibc gives freed memory back to the system from the top of a thread's heap. So a thread that proves
busy leaves a hole there, below one block that stays until the thread ends. Other threads, and the
process's settings, are not touched.
"""

import ctypes
import sys
import threading
import weakref

_HOLE = 48 << 20
_BLOCK = 120 << 10
"""Smaller than those that glibc maps one by one."""

_local = threading.local()


class _Lid:
    """Frees the block above the hole when its thread lets go of it."""


def make_room() -> None:
    """Once for each thread. It takes a millisecond or two, and touches 400 pages."""
    if sys.platform != "linux" or hasattr(_local, "lid"):
        return
    libc = ctypes.PyDLL(None)  # Giving up the GIL for each call would take far longer.
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    *blocks, top = (libc.malloc(_BLOCK) for _ in range(_HOLE // _BLOCK))
    for block in blocks:
        libc.free(block)
    _local.lid = _Lid()
    weakref.finalize(_local.lid, libc.free, top)
