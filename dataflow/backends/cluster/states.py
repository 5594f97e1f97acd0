"""The state of one mutable object: read on the worker, and written into the caller's original."""

import hashlib
import operator
import pickle
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from dataflow.backends.cluster import memory
from dataflow.backends.cluster.captures import Unshippable
from dataflow.values.arrays import is_sparse, owner
from dataflow.values.handlers import handler_of
from dataflow.values.ownership import is_users
from dataflow.values.python_types import pairs, unpaired

RANDOM = (np.random.BitGenerator, np.random.RandomState)

_OTHERS = (*RANDOM, np.random.Generator, np.random.SeedSequence, FunctionType, type, ModuleType)


def is_container(value: Any) -> bool:
    return handler_of(type(value)).empty is not None


def is_stateful(value: Any) -> bool:
    """Whether all that can change in this object is known here."""
    if is_container(value) or isinstance(value, _OTHERS):
        return True
    bases = type(value).__mro__[:-1]
    is_instance = hasattr(value, "__dict__") and all(
        is_users(base.__module__) and not vars(base).get("__slots__") for base in bases
    )
    return is_instance or memory.is_plain(value) or (is_sparse(value) and value.format != "dok")


def parts(value: Any) -> list[Any]:
    """The objects that a stateful one refers to."""
    if isinstance(value, np.ndarray):
        return [owner(value)]
    if isinstance(value, np.random.Generator):
        return [value.bit_generator]
    if isinstance(value, np.random.BitGenerator):
        return [value.seed_seq]
    return [] if isinstance(value, (*RANDOM, np.random.SeedSequence)) else read(value)


def read(value: Any) -> Any:
    """What `write` takes. For a container, the very objects that it holds."""
    if isinstance(value, np.ndarray):
        return [memory.raw(value).tobytes()]
    if (state := handler_of(type(value)).state) and (
        is_container(value) or isinstance(value, RANDOM)
    ):
        return state(value)
    # Pickling an instance leaves a note in its class.
    return pairs({k: x for k, x in getattr(value, "__dict__", {}).items() if k != "__slotnames__"})


def write(value: Any, state: Any) -> None:
    refill = handler_of(type(value)).refill
    if isinstance(value, np.ndarray):
        memory.raw(value)[:] = np.frombuffer(state[0], np.uint8)
    elif refill and (is_container(value) or isinstance(value, RANDOM)):
        refill(value, state)
    else:
        if not is_sparse(value):  # Another frame may be reading it: SciPy caches as it reads.
            vars(value).clear()
        vars(value).update(unpaired(state))


class ChangeDetector:
    """Tells whether an object has changed since."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._fixed, self._digest, self._held = self._look()

    def has_changed(self) -> bool:
        """Refuses a change that `write` could not bring about."""
        fixed, digest, held = self._look()
        is_same = len(held) == len(self._held) and all(map(operator.is_, held, self._held))
        is_code = isinstance(self.value, FunctionType | type | ModuleType)
        if fixed != self._fixed or (is_code and not is_same):
            raise Unshippable(
                f"it changed a {type(self.value).__name__} in a way that cannot be sent back"
            )
        return digest != self._digest or not is_same

    def _look(self) -> tuple[Any, bytes, list[Any]]:
        value = self.value
        if isinstance(value, np.ndarray):
            span = memory.raw(value).data if owner(value) is value else b""
            return memory.layout_of(value), hashlib.sha256(span).digest(), []
        if isinstance(value, RANDOM):
            return None, pickle.dumps(read(value)), []
        if isinstance(value, np.random.SeedSequence):
            return value.n_children_spawned, b"", []
        return None, b"", read(value)
