"""The context variables and thread-local settings that a run's code sees, on whichever thread."""

import contextlib
import contextvars
import decimal
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

Returned = TypeVar("Returned")


class _ThreadLocalSetting(NamedTuple):
    """Something that a library keeps for each thread, and that changes what its functions do."""

    module: str
    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object]
    is_default: Callable[[Any], bool]


SPECIAL_ERRORS = _ThreadLocalSetting(
    "scipy.special",
    lambda module: module.geterr(),
    lambda module, state: module.seterr(**state),
    lambda state: all(state[key] == "ignore" for key in state if key != "memory"),
)
_SETTINGS = (SPECIAL_ERRORS,)

ThreadSettings = dict[_ThreadLocalSetting, Any]


def _current() -> ThreadSettings:
    found = {}
    for setting in _SETTINGS:
        # Its module may be missing, or another thread half way through importing it.
        with contextlib.suppress(KeyError, AttributeError):
            found[setting] = setting.get(sys.modules[setting.module])
    return found


def thread_settings() -> ThreadSettings:
    """Those of this thread's settings that are not at their defaults."""
    return {key: state for key, state in _current().items() if not key.is_default(state)}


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

    def run_reading(self, task: Callable[..., Returned], *args: Any) -> Returned:
        """Run code that may overlap other code. It gets a copy: two threads cannot be in one."""
        if self.settings:
            return self.variables.copy().run(self._with_settings, False, task, *args)
        return self.variables.copy().run(task, *args)

    def run_changing(self, task: Callable[..., Returned], *args: Any) -> Returned:
        """Run ordered code, whose changes last. All of it shares one context, as `reset` needs."""
        return self.variables.run(self._with_settings, True, task, *args)

    def snapshot(self) -> "Snapshot":
        variables = self.variables.copy()
        arithmetic = variables.run(decimal.getcontext).copy()
        arithmetic.clear_flags()
        held = {key: x for key, x in variables.items() if type(x) is not decimal.Context}
        texts = {key.module: repr(state) for key, state in self.settings.items()}
        return Snapshot(held, texts | {"decimal": repr(arithmetic)})

    def _with_settings(self, is_kept: bool, task: Callable[..., Returned], *args: Any) -> Returned:
        before = _current()
        _apply(self.settings)
        try:
            return task(*args)
        finally:
            after = _current()
            if is_kept and (self.settings or after != before):
                self.settings = thread_settings()
            _apply({key: state for key, state in before.items() if after[key] != state})


def _apply(settings: ThreadSettings) -> None:
    for setting, state in settings.items():
        setting.set(sys.modules[setting.module], state)
