"""The handlers of PyTorch's modules, optimizers, schedulers and data loaders.

PyTorch's own `state_dict`s leave out the gradients, the training flags and some buffers, and
loading one replaces the parameter groups that a loop may hold. So these are saved by their
attributes, which are a superset, and then by the state methods that a subclass brings.
"""

import weakref
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any

from dataflow.values import instance_types
from dataflow.values.handlers import Obstacle, by_type, is_within, named, of_a_run
from dataflow.values.python_types import unpaired

_STATE_METHODS = {"state_dict": "load_state_dict", "get_extra_state": "set_extra_state"}
_COUNTED = "_wrapped_by_lr_sched"
_IN_AN_EPOCH = Obstacle(
    "DataLoader's iterator",
    "Put its loop inside one over epochs, so that the run is saved between two of those, and leave "
    "persistent_workers off. Or loop over the batches' indexes, as in "
    "`for rows in torch.randperm(n).split(size)`.",
    is_passing=True,
)

_is_base = named("torch", "Module", "Optimizer", "LRScheduler")
_is_optimizer = named("torch", "Optimizer")


def _is_stateful(kind: type) -> bool:
    return any(map(_is_base, kind.__mro__)) and instance_types.plain_base(kind) is not None


@by_type
def _own_getters(kind: type) -> list[str]:
    """The state methods that are not PyTorch's."""
    homes = {
        name: getattr(getattr(kind, name, None), "__module__", "torch") for name in _STATE_METHODS
    }
    return [name for name, module in homes.items() if not is_within(module, "torch")]


def own_state(value: Any) -> list[Any]:
    """What a class's own state methods give, after the name of each."""
    return [part for name in _own_getters(type(value)) for part in (name, getattr(value, name)())]


def parameters_of(value: Any) -> Iterator[tuple[str, Any]]:
    """A module's, by their dotted names. Unlike `named_parameters`, it runs no subclass's code."""
    seen, modules = {id(value)}, [("", value)]
    for prefix, module in modules:
        attributes = instance_types.own_dict(module) or {}
        yield from ((prefix + name, x) for name, x in attributes.get("_parameters", {}).items())
        inner = attributes.get("_modules", {}).items()
        modules += [(f"{prefix}{name}.", x) for name, x in inner if id(x) not in seen]
        seen.update(id(x) for _, x in inner)


def _parts(value: Any) -> list[Any] | None:
    parts = instance_types.instance_parts(value)
    return parts and [*parts, *own_state(value)]


def _blank(kind: Any) -> Any:
    made = instance_types.blank_instance(kind)
    if any(map(_is_optimizer, kind.__mro__)):
        made._patch_step_function()  # Its constructor has the class run the hooks of `step` so.
    return made


def _refill(value: Any, state: Sequence[Any]) -> None:
    instance_types.refill_instance(value, state)
    saved = unpaired(state)
    for name in saved.keys() & _own_getters(type(value)):
        getattr(type(value), _STATE_METHODS[name])(value, saved[name])


def _stepped(function: FunctionType) -> list[Any] | None:
    """A scheduler wraps its optimizer's `step`, to learn whether that has been called."""
    cells = function.__closure__ or () if _COUNTED in vars(function) else ()
    return [x.cell_contents() for x in cells if type(x.cell_contents) is weakref.ref] or None


def _counted_step(optimizer: Any) -> Any:
    reference = weakref.ref(optimizer)

    def step(*args: Any, **kwargs: Any) -> Any:
        stepped: Any = reference()
        stepped._opt_called = True
        return type(stepped).step(stepped, *args, **kwargs)

    vars(step)[_COUNTED] = True
    return step


HANDLERS = [
    of_a_run(
        "compiled_module",
        named("torch", "OptimizedModule"),
        members=lambda module: {"original": module._orig_mod},
    ),
    of_a_run(
        instance_types.STATEFUL,
        _is_stateful,
        _parts,
        blank=_blank,
        state=lambda value: [*instance_types.instance_state(value), *own_state(value)],
        refill=_refill,
    ),
    of_a_run("counted_step", FunctionType, _stepped, _counted_step),
    of_a_run(
        "epoch",
        lambda kind: any(map(named("torch", "_BaseDataLoaderIter"), kind.__mro__)),
        lambda _: [_IN_AN_EPOCH],
    ),
]
