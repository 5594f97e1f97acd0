"""Runs an unmodified program in this process, and observes and stops it as it would a run."""

import asyncio
import atexit
import builtins
import contextlib
import io
import os
import pkgutil
import runpy
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from time import perf_counter
from types import FrameType, ModuleType
from typing import Any, NoReturn

from dataflow.ops.stopping import Flag, Stopped, entry_point
from dataflow.runtime.supervisor import Supervisor
from dataflow.scheduler.abandonment import WARNED_AFTER, Abandonment
from dataflow.scheduler.observer.observer import GraphPosition, Observer
from dataflow.scheduler.telemetry.emission import Sink
from dataflow.scheduler.threads.pool import Pool
from dataflow.scheduler.tracebacks import users_traceback
from dataflow.termination.watch import Watch

_SITE = GraphPosition(why="dataflow watch converts nothing")
_SECOND_INTERRUPT = 5.0
"""A Ctrl-C within this many seconds of the last gives up on the program."""
_OUR_FRAMES = 60
"""About so many stand below the program's, and above them while a loop is sampled."""
_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


@dataclass(frozen=True)
class Script:
    """A script's path or a module's name, with its arguments."""

    target: str
    args: Sequence[str]
    is_module: bool = False


class Interrupted(asyncio.CancelledError):
    """What a watched program's run ends with after a signal."""


class ScriptRun:
    """One program, on the main thread. It takes over the process, and ends with it.

    `say` shows a report. `on_tick` is called by the clock, and `on_end` before the last report.
    """

    def __init__(
        self,
        program: Script,
        watch: Watch,
        sinks: Sequence[Sink],
        *,
        timeout: float | None,
        abandon_after: float | None,
        say: Callable[[str], None],
        on_tick: Callable[[], None],
        on_end: Callable[[], None],
    ) -> None:
        self._program, self._say, self._on_tick, self._on_end = program, say, on_tick, on_end
        self._stop, self._pid = Flag(), os.getpid()
        self._supervisor = supervisor = Supervisor(
            program.target, watch, sinks, self._halt, timeout=timeout, is_read=True
        )
        if timeout is not None:
            supervisor.sampler.on_deadline = lambda: supervisor.time_out(timeout, self._calls())
        self._observer = Observer(supervisor.sampler, self._stop, lambda *_: _SITE)
        self._abandonment = Abandonment(self._observer, supervisor.emitter, abandon_after)
        self._clock = Pool(0)
        self._signals, self._signal_sender = socket.socketpair()
        self._signal_lock = threading.Lock()
        self._error: BaseException | None = None
        self._report: object = None
        self._status = 1
        """The exit status, if it is we who stop the program."""
        self._interrupted_at = -_SECOND_INTERRUPT
        self._has_woken = self._has_ended = self._has_returned = self._is_exiting_stopped = False
        self._limits = [*map(os.environ.get, _THREAD_LIMITS)]

    def run(self) -> NoReturn:
        """Raises `SystemExit` with the program's own status, or with ours if we stopped it."""
        self._take_over()
        try:
            with self._observer.attend():
                _execute(self._program)
        except SystemExit as ending:
            if not self._stop:
                self._error = ending if ending.code else None
                raise
        except BaseException as error:
            if os.getpid() == self._pid:
                self._read_signals()
            if not self._stop:
                self._fail(error)
        finally:
            self._has_returned = True
        self._is_exiting_stopped = bool(self._stop)
        sys.exit(self._status if self._is_exiting_stopped else 0)

    def _fail(self, error: BaseException) -> NoReturn:
        """Show the error as Python would, without our own frames."""
        is_interrupt = isinstance(error, KeyboardInterrupt)
        self._observer.blame(error, "cancelled" if is_interrupt else "error")
        self._error = Interrupted("Ctrl-C") if is_interrupt else error
        error.with_traceback(users_traceback(error.__traceback__, None))
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(128 + signal.SIGINT if is_interrupt else 1)

    def _take_over(self) -> None:
        # Registered first, it runs last: after the program's threads and its own exit functions.
        atexit.register(self._end)
        # Python runs handlers on the main thread alone, which may be in a compiled call.
        for end in (self._signals, self._signal_sender):
            end.setblocking(False)
        signal.set_wakeup_fd(self._signal_sender.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGTERM, self._on_sigterm)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._release_child)
        self._supervisor.begin()
        self._clock.add_ticker(self._tick)
        _hide_threads_so_far()
        _observe_new_threads(self._observer, self._pid)

    def _release_child(self) -> None:
        signal.set_wakeup_fd(-1)
        if signal.getsignal(signal.SIGTERM) == self._on_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        """The clock does the stopping. It sends this signal too, to end a sleep or a wait."""
        if self._has_woken and not self._has_returned:
            raise Stopped
        if not self._stop:  # The program may have taken the wake-up socket, as asyncio does.
            self._signal_sender.send(bytes([number]))

    def _tick(self) -> bool:
        self._read_signals()
        self._observer.tick()
        self._supervisor.sampler.tick(dict)
        self._warn_of_thread_limits()
        self._on_tick()
        if self._stop:
            self._wake_main_thread()
            if self._abandonment.is_due():
                self._end()
        return self._observer.is_steady

    def _read_signals(self) -> None:
        with self._signal_lock, contextlib.suppress(OSError):
            for number in self._signals.recv(64):
                if number == signal.SIGINT:
                    self._on_interrupt()
                elif number == signal.SIGTERM and signal.getsignal(number) == self._on_sigterm:
                    self._stop_for("SIGTERM", number)

    def _on_interrupt(self) -> None:
        """The program gets its `KeyboardInterrupt` as ever, and may have a use for it."""
        now, before = perf_counter(), self._interrupted_at
        self._interrupted_at = now
        if self._stop or now - before < _SECOND_INTERRUPT:
            self._stop_for("Ctrl-C", signal.SIGINT)
            self._abandonment.hurry()
        else:
            self._report = self._supervisor.interruption_report("Ctrl-C", self._calls())

    def _stop_for(self, how: str, number: int) -> None:
        if not self._stop:
            self._report = self._supervisor.interruption_report(how, self._calls())
            self._status = 128 + number
            self._halt(Interrupted(how))

    def _halt(self, error: BaseException) -> None:
        if not self._stop:
            self._error, self._report = error, getattr(error, "report", self._report)
            self._stop.set()
            self._observer.interrupt()

    def _wake_main_thread(self) -> None:
        """Unlike a pool's thread, the main one can be woken from a sleep or a wait."""
        main = threading.main_thread().ident
        is_due = perf_counter() - self._observer.stopped_at > WARNED_AFTER / 2
        is_ours = signal.getsignal(signal.SIGTERM) == self._on_sigterm
        can_wake = is_ours and hasattr(signal, "pthread_kill")
        if main and is_due and can_wake and self._observer.is_blocked(main):
            self._has_woken = True
            signal.pthread_kill(main, signal.SIGTERM)

    def _calls(self) -> list[str]:
        return [f"`{x.call.expression}` ({x.call})" for x in self._observer.obstacles()]

    def _warn_of_thread_limits(self) -> None:
        limits, self._limits = self._limits, [*map(os.environ.get, _THREAD_LIMITS)]
        if limits != self._limits:
            self._say(
                "The program has set a thread limit in its environment, but dataflow watch had "
                "loaded NumPy already, which keeps its own. Set the variable in the shell."
            )

    def _end(self) -> None:
        if os.getpid() != self._pid:
            return
        self._read_signals()
        with self._supervisor.emitter.lock:
            if self._has_ended:
                return
            self._has_ended = True
            self._clock.remove_ticker(self._tick)
            self._observer.close(has_failed=self._error is not None)
            self._supervisor.end_loops(self._error, None)
            self._supervisor.end()
        self._on_end()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        if self._report is not None:
            self._say(str(self._report))
        # A thread is stuck, or the status was chosen before the stop.
        if self._observer.is_abandoned or (self._stop and not self._is_exiting_stopped):
            os._exit(self._status)


@entry_point
def _execute(program: Script) -> None:
    """As `python` does it. `runpy.run_path` would take `__main__` away from exit functions."""
    sys.argv = [program.target, *program.args]
    sys.setrecursionlimit(sys.getrecursionlimit() + _OUR_FRAMES)
    if program.is_module:
        _search_first(os.getcwd())
        try:
            runpy.run_module(program.target, run_name="__main__", alter_sys=True)
        except ImportError as error:
            *_, (raiser, _) = traceback.walk_tb(error.__traceback__)
            if raiser.f_globals is vars(runpy):
                sys.exit(f"{error}. Check its name, and that it is installed.")
            raise
        return
    path = os.path.abspath(program.target)
    _search_first(os.path.dirname(os.path.realpath(path)))
    with io.open_code(path) as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    main = sys.modules["__main__"] = ModuleType("__main__")
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
    exec(code, vars(main))


def _search_first(folder: str) -> None:
    """The program's own `queue.py` or `secrets.py` must win over a module that we have loaded."""
    sys.path[0] = folder
    for name in (found.name for found in pkgutil.iter_modules([folder])):
        spec = getattr(sys.modules.get(name), "__spec__", None)
        if spec is None or not spec.has_location or name in ("__main__", "dataflow"):
            continue
        if not spec.origin.startswith(os.path.join(folder, name)):
            for loaded in [x for x in sys.modules if x.partition(".")[0] == name]:
                del sys.modules[loaded]


def _hide_threads_so_far() -> None:
    """A program may join all other threads, or wait until it is the only one."""
    every = threading.enumerate
    ours = [thread for thread in every() if thread is not threading.main_thread()]
    threading.enumerate = lambda: [thread for thread in every() if thread not in ours]
    threading.active_count = lambda: len(threading.enumerate())


def _observe_new_threads(observer: Observer, pid: int) -> None:
    """A thread's `run` may be any subclass's, so the hook goes around that of each instance."""
    start = threading.Thread.start

    @entry_point
    def attended(run: Callable[[], None]) -> None:
        with contextlib.suppress(Stopped), observer.attend():
            run()

    def start_attended(thread: Any) -> None:
        # A session that the program opens observes its own threads.
        if os.getpid() == pid and not thread.name.startswith("dataflow-"):
            run = thread.run
            thread.run = lambda: attended(run)
        start(thread)

    threading.Thread.start = start_attended  # type: ignore[assignment, method-assign]
