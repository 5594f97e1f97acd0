"""The handlers of the objects of SciPy and scikit-learn that are more than their attributes."""

import sys
from collections.abc import Sequence
from types import MethodType
from typing import Any

import numpy as np

from dataflow.errors import RestoreError
from dataflow.values.handlers import is_within, of_a_run
from dataflow.values.instance_types import (
    DATA_PACKAGES,
    has_state_methods,
    is_distribution,
    loaded,
    plain_base,
)
from dataflow.values.python_types import pairs, unpaired

_COMPILED_PACKAGES = ("sklearn", "scipy.spatial")
_ALLOCATORS = ("newObj", "__newobj__")
_SOURCE = ("shapes", "_parse_arg_template")
"""SciPy compiles these attributes of a distribution, so they never come from a file."""
_NOT_STATE = ("__doc__", "_ctor_param")


# Distributions.


def _settings(distribution: Any) -> dict[str, Any]:
    """Its attributes, but for the methods that SciPy makes from the others."""
    return {
        name: item
        for name, item in vars(distribution).items()
        if name not in _NOT_STATE
        and not (type(item) is MethodType and item.__self__ is distribution)
        and not isinstance(item, np.vectorize)
    }


def _distribution_state(distribution: Any) -> list[Any]:
    return pairs({name: x for name, x in _settings(distribution).items() if name not in _SOURCE})


def _refill_distribution(distribution: Any, state: Sequence[Any]) -> None:
    for name, item in unpaired(state).items():
        is_method = callable(item) or callable(getattr(distribution, name, None))
        if not (is_method or name in _SOURCE + _NOT_STATE):
            vars(distribution)[name] = item


def _distribution_parts(distribution: Any) -> list[Any] | None:
    """Only one of SciPy's own, or the copy of one that a frozen distribution has."""
    name = str(distribution.name)
    standard = loaded("scipy.stats", name)
    if type(standard) is not type(distribution) or standard.shapes != distribution.shapes:
        return None
    return [name, standard is distribution, *_distribution_state(distribution)]


def _distribution(name: str, is_standard: bool, *state: Any) -> Any:
    standard = loaded("scipy.stats", name)
    if not is_distribution(type(standard)):
        raise RestoreError(f"The file holds the distribution {name:.80}, which SciPy lacks.")
    if is_standard:
        return standard
    made = type(standard)(**standard._updated_ctor_param())
    _refill_distribution(made, state)
    return made


def _sentinel_parts(sentinel: object) -> list[str] | None:
    modules = [(name, x) for name, x in [*sys.modules.items()] if is_within(name, *DATA_PACKAGES)]
    found = ([name, key] for name, x in modules for key, y in [*vars(x).items()] if y is sentinel)
    return next(found, None)


def _sentinel(module: str, name: str) -> object:
    if type(found := loaded(module, name)) is not object:
        raise RestoreError(f"The file holds {module:.80}.{name:.80}, which is not known here.")
    return found


# Compiled classes: trees, losses and metrics.


def _is_compiled(kind: Any) -> bool:
    return is_within(kind.__module__, *_COMPILED_PACKAGES) and plain_base(kind) is None


def _compiled_parts(value: Any) -> list[Any] | None:
    """Its class, the arguments of that if it is to be called, and its state."""
    kind = type(value)
    try:
        maker, args, *rest = value.__reduce_ex__(4)
    except TypeError:
        return None
    state = next(iter(rest), None)
    if maker is kind:
        return [kind, args, state]
    if (name := getattr(maker, "__name__", "")).startswith("__pyx_unpickle_"):  # Cython's own way.
        return [kind, None, args[2] if state is None else state]
    return [kind, None, state] if name in _ALLOCATORS and args == (kind,) else None


def _compiled_state(value: Any) -> Any:
    parts = _compiled_parts(value)
    return parts[-1] if parts else value  # The codec refuses the value itself.


def _compiled(kind: Any, args: tuple[Any, ...] | None, state: Any) -> Any:
    if not (isinstance(kind, type) and _is_compiled(kind)) or issubclass(kind, type):
        raise ValueError("a class may not be called")
    any_kind: Any = kind
    made = any_kind.__new__(kind) if args is None else kind(*args)
    _refill_compiled(made, state)
    return made


def _refill_compiled(value: Any, state: Any) -> None:
    if state is not None and has_state_methods(type(value)):
        value.__setstate__(state)
    elif state is not None:
        vars(value).update(state)


HANDLERS = [
    of_a_run(
        "distribution",
        is_distribution,
        _distribution_parts,
        _distribution,
        state=_distribution_state,
        refill=_refill_distribution,
        members=lambda x: {"class": type(x), **dict(sorted(_settings(x).items()))},
    ),
    of_a_run("sentinel", object, _sentinel_parts, _sentinel, members=lambda _: {}),
    of_a_run(
        "compiled",
        lambda kind: _is_compiled(kind) and not issubclass(kind, (type, tuple, str)),
        _compiled_parts,
        _compiled,
        state=_compiled_state,
        refill=_refill_compiled,
    ),
]
