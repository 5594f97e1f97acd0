"""A thread that belongs to one run, for code that may notice which thread it is on."""

import contextvars
import functools
import queue
import threading
from collections.abc import Callable
from typing import Any

from dataflow.ops.stopping import Attendance

_Request = tuple[Callable[[], Any], queue.SimpleQueue[Any]]


class HomeThread:
    """Stands in for the pool thread that calls it, so the pool's size still bounds the work.

    Unknown code may keep a `threading.local`, an `RLock` or a database connection from one op to
    the next. It then needs the same thread each time, and no other run on it in between. Such ops
    are ordered, so no two calls overlap. The thread starts with the first.
    """

    def __init__(self, attend: Attendance) -> None:
        self._attend = attend
        self._requests: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        if self._thread is None:
            serve = functools.partial(contextvars.copy_context().run, self._serve)
            self._thread = threading.Thread(target=serve, name="dataflow-home", daemon=True)
            self._thread.start()
        answer: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._requests.put((functools.partial(function, *args), answer))
        value, error = answer.get()
        if error is not None:
            raise error
        return value

    def close(self, *, wait: bool) -> None:
        if self._thread is not None:
            self._requests.put(None)
            if wait:
                self._thread.join()

    def _serve(self) -> None:
        while request := self._requests.get():
            self._answer(*request)
            del request  # An idle thread must not keep the run's arrays alive.

    def _answer(self, task: Callable[[], Any], answer: queue.SimpleQueue[Any]) -> None:
        try:
            with self._attend():
                value = task()
        except BaseException as error:
            answer.put((None, error))
        else:
            answer.put((value, None))
