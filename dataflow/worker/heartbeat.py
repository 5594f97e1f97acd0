"""A worker's sign of life, which keeps all its leases: the time of a file beside the database.

A thread could not beat while a job holds the GIL, so a small process does, by running this file.
It therefore imports only the standard library. Touching a file needs no lock and no free space.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Literal

INTERVAL = 1.0
LEASE = 8.0
"""A worker that has been silent for this many seconds loses its jobs."""

_LEFT = 0
"""The time on the file of a worker that stopped in good order."""


def state(file: Path, now: float) -> Literal["alive", "dead", "left"]:
    try:
        beat = file.stat().st_mtime
    except OSError:
        return "dead"
    if beat == _LEFT:
        return "left"
    return "alive" if abs(now - beat) < LEASE else "dead"  # The clock may have been set back.


class Heartbeat:
    """A file whose time shows that a worker is alive.

    `keeper` is the process that users take for the worker. Suspending that suspends the worker.
    """

    def __init__(self, file: Path, clock: Callable[[], float], keeper: int | None = None) -> None:
        self._file, self._clock = file, clock
        self._pids = [str(pid) for pid in (os.getpid(), keeper) if pid]
        self._process: subprocess.Popen[bytes] | None = None

    def beat(self) -> None:
        """Beat once, and see that the file and the process that keeps it fresh both exist."""
        self._file.parent.mkdir(parents=True, exist_ok=True)
        self._file.touch()
        os.utime(self._file, (self._clock(),) * 2)
        if self._process is None or self._process.poll() is not None:
            self._end_process()
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", __file__, self._file, *self._pids],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the worker alone.
            )

    def stop(self, *, holds_jobs: bool) -> None:
        self._end_process()
        with contextlib.suppress(OSError):
            if holds_jobs:
                os.utime(self._file, (_LEFT, _LEFT))
            else:
                self._file.unlink()

    def _end_process(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None


def _beat_for(file: str, worker: int, keeper: int | None = None) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):  # The worker needs its leases while it stops.
        signal.signal(number, signal.SIG_IGN)
    # The pipe closes when the worker dies, unless a process that a job forked still has it.
    reader = threading.Thread(target=os.read, args=(sys.stdin.fileno(), 1), daemon=True)
    reader.start()
    is_held = False
    while True:
        reader.join(INTERVAL)
        # Windows has no forks, and there the parent may be a virtual environment's launcher.
        if not reader.is_alive() or (sys.platform != "win32" and os.getppid() != worker):
            break
        with contextlib.suppress(OSError):
            if keeper and _is_suspended(keeper) != is_held:
                is_held = not is_held
                os.kill(worker, signal.SIGSTOP if is_held else signal.SIGCONT)
            if not (is_held or _is_suspended(worker)):
                os.utime(file)
    os.unlink(file)  # Others need not wait for the lease to run out.


def _is_suspended(pid: int) -> bool:
    if sys.platform == "win32":
        return False
    if sys.platform == "linux":
        try:
            status = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2]
        except OSError:
            return False
    else:
        status = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
    return status.strip().startswith((b"T", b"t"))


if __name__ == "__main__":
    _beat_for(sys.argv[1], *map(int, sys.argv[2:]))
