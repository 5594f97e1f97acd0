"""Hooks into runs and ops."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from dataflow.forks import fork_safe_lock
from dataflow.scheduler.telemetry.emission import logger
from dataflow.scheduler.tokens.frame_state import Firing


@dataclass
class RunInfo:
    """A run, as its listeners see it. The fields after `name` are set when it finishes."""

    id: str
    name: str
    status: str = "running"
    error: BaseException | None = None
    duration: float = 0.0
    firings: Counter[tuple[str, str]] = field(default_factory=Counter)
    """The live firings of each control op, by (kind, name)."""


@dataclass(frozen=True, eq=False)
class OpInfo:
    """One firing of an op, the same object before and after. Its inputs must not be changed."""

    run_id: str
    name: str
    kind: str
    source: str
    frame: str | None
    iteration: int
    inputs: tuple[Any, ...]
    is_async: bool


def describe_firing(run_id: str, firing: Firing) -> OpInfo:
    node, iteration = firing.step.node, firing.iteration
    place = str(node.source), iteration.frame.plan.name or None, iteration.number
    is_async = firing.step.role == "Await"
    return OpInfo(run_id, node.name, node.op.kind, *place, tuple(firing.inputs), is_async)


class Listener:
    """The base class for hooks into a session's runs and ops.

    Override any method. They are called on the pool's threads, several at a time.

    Overriding `before_op` or `after_op` turns fusion off, so that every op is seen.
    """

    def run_started(self, run: RunInfo) -> None:
        """Called once for each run, before its first op."""

    def run_finished(self, run: RunInfo) -> None:
        """Called once for each run, when `run` has its status and its counts."""

    def before_op(self, op: OpInfo) -> None:
        """Called as an op is about to run."""

    def after_op(self, op: OpInfo, result: Any) -> None:
        """Called when an op has returned. It is not called for one that raises."""


class ControlFlowCounter(Listener):
    """Counts the live firings of control ops over finished runs, the same fused or not."""

    def __init__(self) -> None:
        self.by_kind: Counter[str] = Counter()
        self.by_name: Counter[str] = Counter()
        self._lock = fork_safe_lock()

    def run_finished(self, run: RunInfo) -> None:
        with self._lock:
            for (kind, name), count in run.firings.items():
                self.by_kind[kind] += count
                self.by_name[name] += count


class Listeners:
    """A session's listeners. One that raises is reported once, and fails no run."""

    def __init__(self, listeners: Iterable[Listener]) -> None:
        self._listeners = list(listeners)
        self._failed: set[int] = set()
        for listener in self._listeners:
            if not isinstance(listener, Listener):
                raise TypeError(f"listeners must be instances of df.Listener, not {listener!r}.")
        self.want_ops = any(
            getattr(getattr(listener, hook), "__func__", None) is not getattr(Listener, hook)
            for listener in self._listeners
            for hook in ("before_op", "after_op")
        )

    def call(self, hook: str, *args: Any) -> None:
        for listener in self._listeners:
            try:
                getattr(listener, hook)(*args)
            except Exception:
                if id(listener) not in self._failed:
                    self._failed.add(id(listener))
                    name = type(listener).__name__
                    logger.warning("%s.%s raised. Runs go on.", name, hook, exc_info=True)
