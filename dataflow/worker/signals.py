"""Lets SIGTERM and Ctrl-C ask an event loop to stop, on Windows too."""

import asyncio
import contextlib
import signal
from collections.abc import Callable

_STOP_SIGNALS = [
    getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGBREAK") if hasattr(signal, name)
]


def on_stop_signal(callback: Callable[[], object]) -> None:
    """Have the running loop call this at each such signal. Only the main thread may ask."""
    loop = asyncio.get_running_loop()

    def handle(*_: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed: the process is ending.
            loop.call_soon_threadsafe(callback)

    for number in _STOP_SIGNALS:
        try:
            loop.add_signal_handler(number, callback)
        except NotImplementedError:  # Windows's loop takes no handlers, but a signal does wake it.
            signal.signal(number, handle)


def exit_on_stop_signal() -> None:
    """Let the next such signal end the process at once."""
    for number in _STOP_SIGNALS:
        with contextlib.suppress(NotImplementedError):
            asyncio.get_running_loop().remove_signal_handler(number)
        signal.signal(number, signal.SIG_DFL)
