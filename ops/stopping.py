"""How long-running library code learns that its run has been stopped."""

from contextvars import ContextVar


class Stopped(BaseException):
    """Unwinds a pool thread's work once its run is stopped. It never reaches the user."""


class Flag(list[bool]):
    """A flag that any thread may raise. As a list, it is tested without a Python call."""

    __slots__ = ()

    def set(self) -> None:
        self[:] = [True]


current_stop: ContextVar[Flag | None] = ContextVar("current_stop", default=None)


def check_stop() -> None:
    if current_stop.get():
        raise Stopped
