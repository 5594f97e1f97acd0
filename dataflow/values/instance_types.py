"""The handlers of plain objects, which are no more than their attributes, and of their classes.

Such an object is rebuilt without its constructor, and so no code of its class runs.
"""

import collections
import contextlib
import dataclasses
import enum
import importlib
import random
import sys
from collections.abc import Mapping, Sequence
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

from dataflow.errors import RestoreError
from dataflow.values.handlers import by_type, handler_of, is_within, named, of_a_run
from dataflow.values.outside import is_outside_type
from dataflow.values.ownership import is_users
from dataflow.values.python_types import is_class, pairs, unpaired

INSTANCE, STATEFUL = "instance", "stateful"
"""The second is the tag of an instance that may have state methods too."""
ATTRIBUTES, ITEMS = "__dict__", "__items__"
"""In an instance's state: its dict of attributes, and what it holds as a container."""

DATA_PACKAGES = (
    *("sklearn", "networkx.classes", "numpy.polynomial"),
    *("scipy.integrate", "scipy.interpolate", "scipy.optimize", "scipy.signal"),
    *("scipy.sparse.linalg", "scipy.spatial", "scipy.stats"),
    *("torch.amp.grad_scaler", "torch.nn.modules", "torch.optim"),
    *(f"torch.utils.data.{name}" for name in ("dataloader", "dataset", "sampler")),
)
"""Their objects only compute. A file may name their classes, as it may the user's own."""

_DATA_CLASSES = {
    ("argparse", "Namespace"),
    ("types", "SimpleNamespace"),
    *(("collections", name) for name in ("ChainMap", "UserDict", "UserList")),
}
_MAPPINGS = (collections.OrderedDict, collections.defaultdict, dict)
_BASES = (*_MAPPINGS, list, set, collections.deque, random.Random, SimpleNamespace, object)
_NOT_INSTANTIABLE, _IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 7, 1 << 8, 1 << 9


@by_type
def plain_base(kind: type) -> Any:
    """The built-in type that a class extends, or `None` if it has compiled state besides."""
    base = next(base for base in kind.__mro__ if base in _BASES)
    added = (x for x in kind.__mro__ if x not in base.__mro__)
    return base if all(map(_adds_no_compiled_state, added)) else None


def _adds_no_compiled_state(kind: type) -> bool:
    flags = kind.__flags__ & (_NOT_INSTANTIABLE | _IMMUTABLE_TYPE | _HEAP_TYPE)
    is_pythons = flags == _HEAP_TYPE and isinstance(vars(kind).get("__new__"), staticmethod | None)
    return is_pythons or (kind.__basicsize__, kind.__itemsize__) == (object.__basicsize__, 0)


def has_state_methods(kind: type) -> bool:
    return hasattr(kind, "__setstate__")


@by_type
def _slot_owners(kind: type) -> dict[str, int]:
    """For each slot, where in the MRO its class is. The slot itself would keep that class alive."""
    return {
        name: position
        for position, base in enumerate(kind.__mro__)
        for name, member in vars(base).items()
        if type(member) is MemberDescriptorType and name != ATTRIBUTES
    }


def _slots(kind: type) -> dict[str, Any]:
    return {name: vars(kind.__mro__[owner])[name] for name, owner in _slot_owners(kind).items()}


def slots_of(value: Any) -> dict[str, Any]:
    found, kind = {}, type(value)
    for name, slot in _slots(kind).items():
        with contextlib.suppress(AttributeError):  # It is not set.
            found[name] = slot.__get__(value)
    return found


def own_dict(value: Any) -> dict[str, Any] | None:
    """An object's `__dict__`, whatever its `__getattr__` says."""
    return object.__getattribute__(value, ATTRIBUTES) if type(value).__dictoffset__ else None


def attributes_of(value: Any) -> dict[str, Any]:
    return (own_dict(value) or {}) | slots_of(value)


def set_attributes(value: Any, attributes: Mapping[str, Any]) -> Any:
    for name, item in attributes.items():
        object.__setattr__(value, name, item)  # It may be frozen.
    return value


def fields_of(value: Any) -> dict[str, Any]:
    """An instance's slots, and its dict of attributes as one more."""
    attributes = own_dict(value)
    return slots_of(value) | ({} if attributes is None else {ATTRIBUTES: attributes})


def items_of(value: Any) -> list[Any] | None:
    """What an instance holds as a container. It asks the base, as a subclass may hide some."""
    base = plain_base(type(value))
    if base in _MAPPINGS:
        return [part for pair in base.items(value) for part in pair]
    if base is random.Random:
        return [base.getstate(value)]
    return None if base in (object, SimpleNamespace) else [*base.__iter__(value)]


def instance_state(value: Any) -> list[Any]:
    items = items_of(value)
    return pairs(fields_of(value)) + ([] if items is None else [ITEMS, items])


def refill_instance(value: Any, state: Sequence[Any]) -> None:
    kind, fields = type(value), unpaired(state)
    if ITEMS in fields:
        _refill_items(value, plain_base(kind), fields[ITEMS])
    if (attributes := own_dict(value)) is not None and ATTRIBUTES in fields:
        if not isinstance(value, SimpleNamespace):
            object.__setattr__(value, ATTRIBUTES, fields[ATTRIBUTES])
        elif attributes is not fields[ATTRIBUTES]:  # Its dict cannot be replaced.
            attributes.update(fields[ATTRIBUTES])
    held = slots_of(value)
    for name, slot in _slots(kind).items():
        if name not in fields and name in held:
            slot.__delete__(value)
        elif name in fields and (name not in held or held[name] is not fields[name]):
            slot.__set__(value, fields[name])


def _refill_items(value: Any, base: Any, items: list[Any]) -> None:
    if base is random.Random:
        return random.Random.setstate(value, *items)
    base.clear(value)
    if base in _MAPPINGS:
        for key, item in unpaired(items).items():
            base.__setitem__(value, key, item)
    else:
        (base.update if base is set else base.extend)(value, items)
    return None


def is_instance_type(kind: type) -> bool:
    return handler_of(kind).tag in (INSTANCE, STATEFUL)


def _can_be_rebuilt(kind: Any) -> bool:
    """One with something to release stands for more than its attributes."""
    is_plain = isinstance(kind, type) and is_instance_type(kind) and kind is not object
    return is_plain and not (hasattr(kind, "__del__") or is_outside_type(kind))


def instance_parts(value: Any) -> list[Any] | None:
    is_bounded = isinstance(value, collections.deque) and value.maxlen is not None
    if is_bounded or not _can_be_rebuilt(type(value)):
        return None
    if isinstance(value, SimpleNamespace):  # It takes a copy, which must be whole by then.
        return [type(value), *pairs(fields_of(value) | {ATTRIBUTES: dict(vars(value))})]
    return [type(value), *instance_state(value)]


def blank_instance(kind: Any) -> Any:
    if not _can_be_rebuilt(kind):
        raise RestoreError(f"The file holds an instance of {kind!r:.80}, which is no plain class.")
    return plain_base(kind).__new__(kind)


# Classes.


def loaded(module: str, name: str) -> Any:
    """What a module has under a dotted name, or `None`. Only `DATA_PACKAGES` are imported."""
    is_code = any(part.startswith(("__", "conftest", "test")) for part in module.split("."))
    if module not in sys.modules and is_within(module, *DATA_PACKAGES) and not is_code:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def is_distribution(kind: type) -> bool:
    return any(map(named("scipy.stats", "rv_generic"), kind.__mro__))


def _may_be_named(kind: Any) -> bool:
    """Not a distribution of SciPy's, whose constructor compiles one of its arguments."""
    return isinstance(kind, type) and (
        is_users(kind.__module__)
        or (is_within(kind.__module__, *DATA_PACKAGES) and not is_distribution(kind))
        or (kind.__module__, kind.__name__) in _DATA_CLASSES
        or dataclasses.is_dataclass(kind)
        or issubclass(kind, enum.Enum)
    )


def _class_parts(kind: type) -> list[str] | None:
    names = [kind.__module__, kind.__qualname__]
    return names if _may_be_named(kind) and loaded(*names) is kind else None


def _class(module: str, name: str) -> Any:
    if not _may_be_named(kind := loaded(module, name)):
        raise RestoreError(
            f"The file holds a {module:.80}.{name:.80}, which is not defined in this process. "
            "Import the module that defines it first."
        )
    return kind


def _member(kind: Any, value: Any) -> Any:
    if not issubclass(kind, enum.Enum):
        raise ValueError("an enum is not defined")
    return kind(value)


HANDLERS = [
    of_a_run("class", is_class, _class_parts, _class),
    of_a_run(
        "member",
        lambda kind: issubclass(kind, enum.Enum),
        lambda x: [type(x), x.value],
        _member,
        members=lambda x: {"class": type(x), "name": x._name_, "value": x._value_},
        category=None,
    ),
    of_a_run(
        INSTANCE,
        lambda kind: plain_base(kind) is not None,
        instance_parts,
        blank=blank_instance,
        state=instance_state,
        refill=refill_instance,
    ),
    # How format 2 stored a dataclass.
    of_a_run(
        "record",
        lambda kind: False,
        build=lambda kind, *parts: set_attributes(blank_instance(kind), unpaired(parts)),
    ),
]
