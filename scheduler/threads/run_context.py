"""The context variables and thread-local settings that a run's code sees, on whichever thread."""

import contextvars
import decimal
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from dataflow.ops.thread_settings import (
    ThreadSettings,
    adopt_torch_threads,
    change_settings,
    thread_settings,
    torch_threads,
)

Returned = TypeVar("Returned")


class Snapshot(NamedTuple):
    """A run's context at one moment."""

    variables: dict[contextvars.ContextVar[Any], Any]
    settings: dict[str, str]
    """By module, as text."""

    def changes_since(self, earlier: "Snapshot") -> list[str]:
        then = earlier.variables
        keys = (key for key, x in self.variables.items() if key not in then or then[key] is not x)
        modules = {module for module, _ in self.settings.items() ^ earlier.settings.items()}
        names = [f"the context variable {key.name}" for key in keys]
        return sorted([*names, *(f"the settings of {module}" for module in modules)])


class RunContext:
    """A run's context variables and thread-local settings. They start as the caller's."""

    def __init__(self, settings: ThreadSettings) -> None:
        self.variables = contextvars.copy_context()
        self.settings = settings
        self.torch_threads: int | None = None
        """Set for a run that uses PyTorch."""

    def run_reading(self, task: Callable[..., Returned], *args: Any) -> Returned:
        """Run code that may overlap other code. It gets a copy: two threads cannot be in one."""
        if self.torch_threads:
            adopt_torch_threads(self.torch_threads)
        if self.settings:
            return self.variables.copy().run(self.with_settings, False, task, *args)
        return self.variables.copy().run(task, *args)

    def run_changing(self, task: Callable[..., Returned], *args: Any) -> Returned:
        """Run ordered code, whose changes last. All of it shares one context, as `reset` needs."""
        if not self.torch_threads:
            return self.variables.run(self.with_settings, True, task, *args)
        adopt_torch_threads(self.torch_threads)
        result = self.variables.run(self.with_settings, True, task, *args)
        self.torch_threads = torch_threads()
        return result

    def snapshot(self) -> "Snapshot":
        variables = self.variables.copy()
        arithmetic = variables.run(decimal.getcontext).copy()
        arithmetic.clear_flags()
        held = {key: x for key, x in variables.items() if type(x) is not decimal.Context}
        texts = defaultdict(str, decimal=repr(arithmetic))
        for setting, state in self.settings.items():
            texts[setting.module] += repr(state)
        return Snapshot(held, texts)

    def with_settings(self, is_kept: bool, task: Callable[..., Returned], *args: Any) -> Returned:
        """Run code with the settings alone. If `is_kept`, what it changes becomes the run's."""
        before = thread_settings()
        change_settings(before, self.settings)
        try:
            return task(*args)
        finally:
            after = thread_settings()
            self.settings = after if is_kept else self.settings
            change_settings(after, before)
