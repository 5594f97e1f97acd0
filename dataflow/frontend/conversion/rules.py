"""The switches for those rules of conversion that change what graph a function gets.

A checkpoint names the nodes of its run's graph, so it resumes under the rules that were on when it
was written. It lists them, and one that lists none had all of them off.
"""

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import asdict, dataclass, fields

from dataflow.values.handlers import tensors_are_known


@dataclass(frozen=True)
class Rules:
    """Which of the rules that change a function's graph are on."""

    spread_calls: bool = True
    """A call with `*args` or `**kwargs` is converted."""
    methods_of_new_objects: bool = True
    dict_and_set_comprehensions: bool = True
    installed_helpers: bool = True
    observed_steppers: bool = True
    """A library's loop that steps an object until its status changes is left to Python."""
    whole_critical_sections: bool = True
    """The statements from a lock's `acquire` to its `release` are one op, as a `with` block is."""
    unpolled_statements: bool = True
    """The loops of a statement that is left to Python have no checks for a stop put into them."""
    measured_tests: bool = True
    """Samples show a test in a helper, a call such as `np.allclose`, and a container's truth."""
    optimized_callers: bool = True
    """Traced code is optimized although it calls a converted function."""
    specialized: bool = True
    """A run writes in place into arguments that it can reach in another way, and orders sorting."""
    checked_registry: bool = True
    """The entries that `registry.BEFORE_CHECKS` lists have their corrected traits."""
    tensors: bool = True
    """Tensors are arrays, their operations are known, and a function that uses any is converted."""
    whole_conditions: bool = True
    """Samples show a comparison that is a call, and those behind a `df.while_loop`'s `and`."""

    @classmethod
    def only(cls, names: Iterable[str]) -> "Rules":
        return cls(**{field.name: field.name in names for field in fields(cls)})

    @property
    def names(self) -> list[str]:
        return [name for name, is_on in asdict(self).items() if is_on]


ALL = Rules()

_current = ContextVar("rules", default=ALL)


def current() -> Rules:
    return _current.get()


@contextlib.contextmanager
def using(rules: Rules) -> Iterator[None]:
    token, of_tensors = _current.set(rules), tensors_are_known.set(rules.tensors)
    try:
        yield
    finally:
        _current.reset(token)
        tensors_are_known.reset(of_tensors)
