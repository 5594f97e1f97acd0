"""`register_type`: a handler for one of the user's own types."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from dataflow.errors import RestoreError
from dataflow.values.handlers import Medium, TypeHandler, handler_of, register
from dataflow.values.instance_types import attributes_of, has_state_methods, set_attributes

T = TypeVar("T")

REGISTERED = "registered"

_restorers: dict[tuple[str, str], Callable[[Any], Any]] = {}
"""By the module and the name of the class."""


def register_type(cls: type[T], *, save: Callable[[T], Any], restore: Callable[[Any], T]) -> None:
    """Teach checkpoints and jobs to store the instances of a class, though not of its subclasses.

    `save(value)` gives data that can be stored, such as a dict of arrays, and `restore(data)` makes
    the value again. A process that reads such a file must have registered the class too.
    """
    if not (isinstance(cls, type) and callable(save) and callable(restore)):
        raise TypeError(
            "register_type takes a class and two functions, as in "
            "df.register_type(Model, save=vars, restore=lambda data: Model(**data))."
        )
    known = handler_of(cls)
    if known.types is cls and known.medium < Medium.JOB:
        raise TypeError(f"{cls.__name__} can be stored as it is. Register only your own types.")
    name = _module_name(cls), cls.__qualname__
    _restorers[name] = restore

    def refill(value: Any, saved: list[Any]) -> None:
        restored = _restore(*name, saved[0])
        if attributes := attributes_of(restored):
            set_attributes(value, attributes)
        elif has_state_methods(cls):
            value.__setstate__(restored.__reduce_ex__(4)[2])
        else:
            raise RestoreError(f"A {cls.__name__} has no attributes to take its saved state.")

    register(
        TypeHandler(
            REGISTERED,
            cls,
            lambda value: [*name, save(value)],
            _restore,
            state=lambda value: [save(value)],
            refill=refill,
            compared=known.compared,
            category=known.category,
            medium=Medium.JOB,
        )
    )


def _module_name(cls: type) -> str:
    """For the class of a `file.py:function`, the name under which that file would be imported."""
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return Path(file).stem if file and cls.__module__.startswith("<") else cls.__module__


def saved_state(value: Any) -> Any:
    """What `save` gives for an object of a registered type."""
    state = handler_of(type(value)).state
    assert state is not None
    return state(value)[0]


def can_take_state(value: Any) -> bool:
    """Whether an object of a registered type can be given the state of a restored one."""
    return bool(attributes_of(value)) or has_state_methods(type(value))


def _restore(module: str, name: str, data: Any) -> Any:
    # A script is `__main__` to itself, and has its own name to a worker.
    namesakes = [key for key in _restorers if key[1] == name and "__main__" in (key[0], module)]
    for key in [(module, name), *namesakes[:1]]:
        if key in _restorers:
            try:
                return _restorers[key](data)
            except Exception as error:
                raise RestoreError(
                    f"The restore function of {key[1]} raised {error!r:.200}. Mend it, so that it "
                    "takes what save gave when the file was written."
                ) from error
    raise RestoreError(
        f"The file holds a {module:.80}.{name:.80}, which is not registered in this process. Call "
        "df.register_type for it first, or import the module that does."
    )


# So that a file with such a value is told apart from a damaged one, before any type is registered.
register(TypeHandler(REGISTERED, lambda kind: False, build=_restore, medium=Medium.JOB))
