"""A thread that belongs to one run, for code that may notice which thread it is on."""

import contextvars
import enum
import functools
import queue
import threading
from collections.abc import Callable
from typing import Any

from dataflow.ops.stopping import Attendance, Stopped

_Answer = queue.SimpleQueue[tuple[Any, BaseException | None]]


class Affinity(enum.IntEnum):
    """Which of a run's code must have its home thread."""

    NONE = enum.auto()
    UNKNOWN_CODE = enum.auto()
    """With it, all that autograd may record. That numbers its nodes for each thread, and adds up
    gradients in the order of those numbers."""
    EVERYTHING = enum.auto()


class Mailbox:
    """The calls that one thread is to make for others, which wait for them."""

    def __init__(self) -> None:
        self._requests: queue.SimpleQueue[tuple[Callable[[], Any], _Answer] | None]
        self._requests = queue.SimpleQueue()
        self._waiting: set[_Answer] = set()
        self._is_closed = False

    def call(self, task: Callable[[], Any]) -> Any:
        answer: _Answer = queue.SimpleQueue()
        self._waiting.add(answer)
        self._requests.put((task, answer))
        value, error = (None, Stopped()) if self._is_closed else answer.get()
        self._waiting.discard(answer)
        if error is not None:
            raise error
        return value

    def serve(self, timeout: float | None = None) -> bool:
        """Make the next call, if one comes in time. Returns whether more may come."""
        try:
            request = self._requests.get(timeout=timeout)
        except queue.Empty:
            return True
        if request is None or self._is_closed:
            return False
        task, answer = request
        try:
            answer.put((task(), None))
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and _is_main_thread():
                raise  # Ctrl-C cancels the run, and then `close` answers.
            answer.put((None, error))
        return True

    def close(self) -> None:
        """A call that has no answer yet is stopped."""
        self._is_closed = True
        self._requests.put(None)
        for answer in list(self._waiting):
            answer.put((None, Stopped()))


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class HomeThread:
    """Stands in for the pool thread that calls it, so the pool's size still bounds the work.

    Unknown code may keep a `threading.local`, an `RLock` or a database connection from one op to
    the next. It then needs the same thread each time, and no other run on it in between. That is
    the caller's own if it is lent, and otherwise starts with the first call.
    """

    def __init__(self, attend: Attendance) -> None:
        self.affinity = Affinity.NONE
        self._attend = attend
        self._mailbox = Mailbox()
        self._thread: threading.Thread | None = None
        self._is_lent = False
        self._borrower: int | None = None
        self._starting = threading.Lock()

    @property
    def is_on_callers_thread(self) -> bool:
        return self._borrower == threading.get_ident()

    def borrow(self, mailbox: Mailbox) -> None:
        """Use the thread that serves this, which only waits for the run."""
        self._mailbox, self._is_lent = mailbox, True

    def serves(self, runs_unknown_code: bool) -> bool:
        return self.affinity >= (
            Affinity.UNKNOWN_CODE if runs_unknown_code else Affinity.EVERYTHING
        )

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        with self._starting:
            if self._thread is None and not self._is_lent:
                self._thread = threading.Thread(target=self._serve, name="dataflow-home")
                self._thread.daemon = True
                self._thread.start()
        run = contextvars.copy_context().run
        return self._mailbox.call(functools.partial(run, self._perform, function, *args))

    def close(self, *, wait: bool) -> None:
        if self._thread is not None:
            self._mailbox.close()
            if wait:
                self._thread.join()

    def _serve(self) -> None:
        while self._mailbox.serve():
            pass

    def _perform(self, function: Callable[..., Any], *args: Any) -> Any:
        self._borrower = threading.get_ident() if self._is_lent else None
        with self._attend():
            return function(*args)
