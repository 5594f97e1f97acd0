"""The handler of tensors, and those of the dtypes, devices and generators that go with them."""

import functools
import importlib
import sys
from collections.abc import Callable
from types import GeneratorType
from typing import Any

import numpy as np

from dataflow.values import tensors
from dataflow.values.handlers import (
    Medium,
    Obstacle,
    TypeHandler,
    ValueCategory,
    is_within,
    named,
    of_a_run,
)
from dataflow.values.tensors import of_cupy, of_jax, of_strict, of_torch, rows
from dataflow.values.tensors.of_torch import pytorch

TENSOR, TORCH_GENERATOR = "tensor", "torch_generator"

_TRACED = Obstacle(
    "value that is being differentiated or compiled",
    "Run it without a checkpoint, or take the gradient inside each iteration.",
)
_UNREADABLE_GENERATOR = Obstacle("random generator of CuPy's", "Draw with NumPy's, or PyTorch's.")

is_torch_storage = named("torch", "UntypedStorage")

_of_a_job = functools.partial(TypeHandler, medium=Medium.JOB, is_of_tensors=True)
_immutable = functools.partial(_of_a_job, category=None)


def _parts(tensor: Any) -> list[Any] | None:
    parts = tensors.library_for(tensor).parts(tensor)
    return parts and [tensors.library_for(tensor).package, *parts]


def _constant(tag: str, module: str, is_kind: Callable[[type], bool]) -> TypeHandler:
    """For what a library has under its own name, such as `torch.float32`."""

    def find(name: str) -> Any:
        if not is_kind(type(found := vars(importlib.import_module(module))[name])):
            raise ValueError(f"{name} is no {tag}")
        return found

    def parts(value: Any) -> list[str]:
        return [getattr(value, "__name__", str(value)).rpartition(".")[2]]

    return _immutable(tag, is_kind, parts, find)


# PyTorch's generators.


class TorchGlobals:
    """Stands for the rest of what PyTorch keeps for the process, and a run may move on.

    That is the generators of a GPU, which it makes on first use, the default dtype, and the count
    from which hooks get their keys.
    """

    def get_state(self) -> list[Any]:
        torch, module = pytorch(), self._accelerator()
        is_in_use = module and getattr(module, "is_initialized", module.is_available)()
        states = [*map(module.get_rng_state, range(module.device_count()))] if is_in_use else []
        return [torch.get_default_dtype(), torch.utils.hooks.RemovableHandle.next_id, *states]

    def set_state(self, state: list[Any]) -> None:
        torch, module, (dtype, next_hook, *states) = pytorch(), self._accelerator(), state
        torch.set_default_dtype(dtype)
        handle = torch.utils.hooks.RemovableHandle
        handle.next_id = max(handle.next_id, next_hook)
        for index, one in enumerate(states):
            module.get_rng_state(index)  # This starts the device, which applies a pending seed.
            module.set_rng_state(one, index)

    def _accelerator(self) -> Any:
        device = pytorch()._C._get_accelerator()
        return None if device.type == "cpu" else getattr(pytorch(), device.type)


_GLOBALS = TorchGlobals()


def shared_torch_generators() -> dict[str, Any]:
    """Those that any draw may use, by their modules' names. None unless PyTorch is imported."""
    on_host = getattr(sys.modules.get("torch"), "default_generator", None)
    return {"torch": on_host, "torch.accelerator": _GLOBALS} if on_host else {}


def _generator(device: Any, state: Any) -> Any:
    return pytorch().Generator(device).set_state(state)


_generators = functools.partial(
    _of_a_job,
    TORCH_GENERATOR,
    build=_generator,
    state=lambda x: x.get_state(),
    refill=lambda x, state: x.set_state(state),
    compared=lambda x: [x.get_state()],
    category=ValueCategory.GENERATOR,
)


def _result_type(name: str, *items: Any) -> Any:
    if not issubclass(kind := vars(pytorch().return_types)[name], tuple):
        raise ValueError(f"{name} is no named result")
    return kind(items)


def _refuse(value: Any) -> Any:
    raise TypeError("Its state is on the device, and cannot be read.")


HANDLERS = [
    _of_a_job(
        TENSOR,
        lambda kind: tensors.library_of_type(kind) is not None,
        _parts,
        lambda package, *parts: tensors.LIBRARIES[package].build(*parts),
        state=lambda tensor: tensors.library_for(tensor).state(tensor),
        refill=lambda tensor, state: tensors.library_for(tensor).refill(tensor, state),
        category=ValueCategory.ARRAY,
    ),
    _of_a_job("traced", tensors.is_traced_type, lambda _: [_TRACED]),
    _of_a_job(
        "torch_storage",
        is_torch_storage,
        of_torch.storage_parts,
        of_torch.build_storage,
        state=lambda storage: np.array(of_torch.bytes_of(storage)),
        refill=of_torch.refill_storage,
    ),
    _generators(named("torch", "Generator"), lambda x: [x.device, x.get_state()]),
    _generators(TorchGlobals),
    _constant("torch_constant", "torch", named("torch", "dtype", "layout", "memory_format")),
    _immutable(
        "torch_device", named("torch", "device"), lambda x: [str(x)], lambda x: pytorch().device(x)
    ),
    _immutable("torch_size", named("torch", "Size"), lambda x: [[*x]], lambda x: pytorch().Size(x)),
    _immutable("limits", named("torch", "finfo", "iinfo")),
    _of_a_job(
        "torch_result",
        lambda kind: is_within(kind.__module__, "torch.return_types"),
        lambda x: [type(x).__name__, *x],
        _result_type,
        compared=tuple,
        category=ValueCategory.CONTAINER,
    ),
    of_a_run("tensor_rows", rows.TensorRows, lambda x: [x.tensor, x.position], rows.TensorRows),
    of_a_run("tensor_rows", GeneratorType, rows.loop_parts, rows.TensorRows),
    _constant("jax_dtype", "jax.numpy", named("jax", "_ScalarMeta")),
    _immutable("jax_device", named("jaxlib", "Device"), of_jax.device_parts, of_jax.find_device),
    _of_a_job(
        "cupy_memory",
        lambda kind: any(map(named("cupy", "BaseMemory"), kind.__mro__)),
        of_cupy.memory_parts,
        of_cupy.build_memory,
        members=lambda _: {},
    ),
    _of_a_job(
        "cupy_generator",
        named("cupy.random", "RandomState", "Generator"),
        lambda _: [_UNREADABLE_GENERATOR],
        members=_refuse,
    ),
    _constant("strict_dtype", "array_api_strict", named("array_api_strict", "DType")),
    _immutable(
        "strict_device",
        named("array_api_strict", "Device"),
        lambda x: [of_strict.device_name(x)],
        of_strict.device_named,
    ),
]
