"""The state of one mutable object: read on the worker, and written into the caller's original."""

import gc
import hashlib
import operator
import pickle
from collections import deque
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np

from dataflow.backends.cluster import memory
from dataflow.backends.cluster.captures import Unshippable, is_users
from dataflow.values.arrays import is_sparse, owner

RANDOM = (np.random.BitGenerator, np.random.RandomState)

CONTAINERS = (list, dict, set, deque, CellType)
_OTHERS = (*RANDOM, np.random.Generator, np.random.SeedSequence, FunctionType, type, ModuleType)


def is_stateful(value: Any) -> bool:
    """Whether all that can change in this object is known here."""
    if type(value) in CONTAINERS or isinstance(value, _OTHERS):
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


def read(value: Any) -> list[Any]:
    """What `write` takes. For a container, the very objects that it holds."""
    if isinstance(value, np.ndarray):
        return [memory.raw(value).tobytes()]
    if isinstance(value, np.random.BitGenerator):
        return [value.state]
    if isinstance(value, np.random.RandomState):
        return [value.get_state(legacy=False)]
    if type(value) is CellType:
        return gc.get_referents(value)
    if type(value) in (list, set, deque):
        return list(value)
    mapping = value if type(value) is dict else getattr(value, "__dict__", {})
    # Pickling an instance leaves a note in its class.
    return [item for pair in mapping.items() if pair[0] != "__slotnames__" for item in pair]


def write(value: Any, state: list[Any]) -> None:
    if isinstance(value, np.ndarray):
        memory.raw(value)[:] = np.frombuffer(state[0], np.uint8)
    elif isinstance(value, np.random.BitGenerator):
        value.state = state[0]
    elif isinstance(value, np.random.RandomState):
        value.set_state(state[0])
    elif type(value) is CellType:
        if state:
            value.cell_contents = state[0]
        else:
            del value.cell_contents
    elif type(value) in (list, set, deque):
        value.clear()
        (value.update if type(value) is set else value.extend)(state)
    else:
        mapping = value if type(value) is dict else vars(value)
        if not is_sparse(value):  # Another frame may be reading it: SciPy caches as it reads.
            mapping.clear()
        mapping.update(zip(state[::2], state[1::2], strict=True))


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
