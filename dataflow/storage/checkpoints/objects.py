"""What can change in each kind of object that surrounds a run, and how that is put back."""

import operator
import random
from collections.abc import Container, Iterator
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from dataflow.errors import RestoreError
from dataflow.storage.checkpoints.code import namespace_of
from dataflow.storage.codec import Unsavable
from dataflow.values.arrays import is_dense
from dataflow.values.handlers import handler_of
from dataflow.values.instance_types import STATEFUL, attributes_of, set_attributes
from dataflow.values.python_types import pairs, skip, unpaired
from dataflow.values.tensor_types import TORCH_GENERATOR, shared_torch_generators
from dataflow.values.user_types import REGISTERED, can_take_state

NAMESPACES = (type, FunctionType, ModuleType)

RANDOM = "Generator", "RandomState", "BitGenerator", "SeedSequence", "Random", TORCH_GENERATOR


@dataclass(frozen=True, eq=False)
class Place:
    """A global, or an attribute of a class. It holds one item, or none."""

    holder: Any
    name: str

    @property
    def names(self) -> Any:
        return self.holder if type(self.holder) is dict else vars(self.holder)

    @property
    def key(self) -> tuple[int, str]:
        return id(self.holder if isinstance(self.holder, type) else self.names), self.name


def identity(value: Any) -> Any:
    """Like `id`, but the same for two `Place`s of one variable."""
    return value.key if type(value) is Place else id(value)


def is_iterator(value: Any) -> bool:
    """Whether it is an iterator that counts by its position, and not by its attributes."""
    return issubclass(type(value), Iterator) and not handler_of(type(value)).state


def is_random(value: Any) -> bool:
    return handler_of(type(value)).tag in RANDOM


def is_registered(value: Any) -> bool:
    return handler_of(type(value)).tag == REGISTERED


def shared_generator(module: str) -> Any:
    """The one behind `random.random`, or else behind `np.random.rand`."""
    draw: Any = random.random if module == "random" else np.random.rand
    return draw.__self__


def sharer_of(value: Any) -> str | None:
    """The module whose own generator a value is, if any."""
    if not is_random(value):
        return None
    shared = {module: shared_generator(module) for module in ("random", "numpy")}
    return next(
        (name for name, x in (shared | shared_torch_generators()).items() if x is value), None
    )


def contents(value: Any) -> Any:
    """All that can change in an object, as values that can be saved."""
    if type(value) is Place:
        return [value.names[value.name]] if value.name in value.names else []
    if issubclass(type(value), NAMESPACES):
        return pairs(namespace_of(value))
    if is_registered(value) and not can_take_state(value):
        raise Unsavable(value)
    if state := handler_of(type(value)).state:
        return state(value)
    if is_iterator(value) and (left := operator.length_hint(value, -1)) >= 0:
        return left
    raise Unsavable(value)


def put_back(value: Any, saved: Any, touched: Container[str] | None = None) -> None:
    """The inverse of `contents`. With `touched`, only the entries with those keys change."""
    if touched is None:
        _refill(value, saved)
    elif is_registered(value):
        kept = {key: x for key, x in attributes_of(value).items() if repr(key) not in touched}
        _refill(value, saved)
        set_attributes(value, kept)
    else:
        kept = {key: x for key, x in unpaired(contents(value)).items() if repr(key) not in touched}
        taken = {
            key: x for key, x in unpaired(saved).items() if key in kept or repr(key) in touched
        }
        _refill(value, pairs(taken | kept))


def filling_order(value: Any) -> int:
    """What may read other objects, as it is rebuilt or put back, comes after those."""
    if handler_of(type(value)).tag in (REGISTERED, STATEFUL):
        return 3
    return 0 if is_dense(value) else 2 if is_iterator(value) else 1


def _refill(value: Any, saved: Any) -> None:
    if type(value) is Place:
        _refill_place(value, saved)
    elif issubclass(type(value), NAMESPACES):
        now, then = namespace_of(value), unpaired(saved)
        for name in now | then:
            if now.get(name, now) is not then.get(name, then):
                _refill_place(Place(value, name), [then[name]] if name in then else [])
    elif is_dense(value):
        _refill_array(value, saved)
    elif refill := handler_of(type(value)).refill:
        refill(value, saved)
    else:
        skip(value, operator.length_hint(value) - saved)


def _refill_place(place: Place, saved: list[Any]) -> None:
    names, is_class = place.names, isinstance(place.holder, type)
    if not saved and place.name in names:
        if is_class:
            delattr(place.holder, place.name)
        else:
            del names[place.name]
    elif saved:
        if is_class:
            setattr(place.holder, place.name, saved[0])
        else:
            names[place.name] = saved[0]


def _refill_array(array: Any, saved: Any) -> None:
    if not is_dense(saved) or (saved.shape, saved.dtype) != (array.shape, array.dtype):
        raise RestoreError("The run has written into an array that now has another shape or type.")
    if array.flags.writeable:  # On a tensor's memory, NumPy would not even confirm that flag.
        array[...] = saved
        return
    try:
        array.flags.writeable = True
    except ValueError:
        return  # It is a view of memory that only others can write.
    array[...] = saved
    array.flags.writeable = False
