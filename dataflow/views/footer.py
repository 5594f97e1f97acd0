"""A live table at the foot of a terminal, below whatever a program prints there.

The rest of the screen is made a scrolling region, so the program's own streams stay untouched.
"""

import contextlib
import io
import os
import threading
import time
from collections import deque

from rich.console import Console

from dataflow.events import Event
from dataflow.termination.ledger import Ledger, LoopStatus
from dataflow.views.monitor import loop_table

_INTERVAL = 0.25
_MAX_LOOPS = 6
_FEWEST_ROWS = 8
_SAVE_CURSOR, _RESTORE_CURSOR = "\x1b7", "\x1b8"
_MOVE_DOWN = "\x1bD"


class Footer:
    """A live table at the foot of a terminal.

    `terminal` is a file descriptor.
    """

    def __init__(self, terminal: int) -> None:
        self._terminal = terminal
        self._ended: deque[LoopStatus] = deque(maxlen=1)
        self._ledger = Ledger(self._ended.append)
        self._lock = threading.Lock()
        self._height = 0
        self._next_draw = 0.0

    def read(self, event: Event) -> None:
        with self._lock:
            self._ledger.read(event)

    def draw(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            if time.monotonic() >= self._next_draw:
                self._next_draw = time.monotonic() + _INTERVAL
                self._draw([*self._ended, *self._ledger.live()][-_MAX_LOOPS:])

    def close(self) -> None:
        """Give the whole screen back."""
        with self._lock, contextlib.suppress(OSError):
            self._next_draw = float("inf")
            if self._height:
                top = os.get_terminal_size(self._terminal).lines - self._height + 1
                self._write(f"{_SAVE_CURSOR}\x1b[r\x1b[{top};1H\x1b[J{_RESTORE_CURSOR}")

    def _draw(self, loops: list[LoopStatus]) -> None:
        columns, rows = os.get_terminal_size(self._terminal) if loops else (0, 0)
        if rows < _FEWEST_ROWS:
            return
        text = io.StringIO()
        Console(file=text, width=columns, force_terminal=True).print(
            loop_table(loops, has_runs=False)
        )
        lines = ["", *text.getvalue().splitlines()][: rows // 2]
        # It never shrinks, as the program's output would jump.
        growth = max(len(lines) - self._height, 0)
        self._height += growth
        top = rows - self._height + 1
        make_room = f"{_MOVE_DOWN * growth}\x1b[{growth}A" if growth else ""
        table = "".join(f"\x1b[{top + row};1H{line}" for row, line in enumerate(lines))
        region = f"\x1b[1;{top - 1}r\x1b[{top};1H\x1b[J"
        self._write(f"{make_room}{_SAVE_CURSOR}{region}{table}{_RESTORE_CURSOR}")

    def _write(self, text: str) -> None:
        os.write(self._terminal, text.encode(errors="replace"))
