"""How long-running code learns that its run has been stopped."""

import contextlib
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])
Attendance = Callable[[], contextlib.AbstractContextManager[Any]]


class Stopped(BaseException):
    """Unwinds a pool thread's work once its run is stopped. `except Exception` lets it pass."""


class Flag(list[bool]):
    """A flag that any thread may raise. As a list, it is tested without a Python call."""

    __slots__ = ()

    def set(self) -> None:
        self[:] = [True]


current_stop: ContextVar[Flag | None] = ContextVar("current_stop", default=None)
current_attendance: ContextVar[Attendance] = ContextVar(
    "current_attendance", default=contextlib.nullcontext
)
"""Gives a context manager, within which the run observes the calling thread and can stop it."""

ENTRY_POINTS: set[int] = set()
"""The functions whose callees may be observed and interrupted, by the `id` of their code."""


def entry_point(function: Function) -> Function:
    """Mark a function as one that hands control to the user's code."""
    ENTRY_POINTS.add(id(function.__code__))
    return function


def check_stop() -> None:
    if current_stop.get():
        raise Stopped
