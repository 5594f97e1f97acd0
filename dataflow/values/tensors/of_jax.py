"""JAX's arrays, which never change, and its random keys."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from dataflow.errors import RestoreError
from dataflow.values.handlers import Obstacle, named
from dataflow.values.tensors.standard import TensorLibrary

_is_numbers, _is_keys = named("jaxlib", "ArrayImpl"), named("jax", "PRNGKeyArray")

_SHARDED = Obstacle(
    "JAX array that lies on several devices",
    "Gather it on one with jax.device_put, and spread it inside the op that uses it.",
)


def device_parts(device: Any) -> list[Any]:
    return [device.platform, device.id]


def find_device(platform: str, number: int) -> Any:
    import jax

    try:
        return next(device for device in jax.local_devices(backend=platform) if device.id == number)
    except (RuntimeError, StopIteration):
        raise RestoreError(
            f"The file holds a JAX array on {platform:.20}:{number}, which is not here."
        ) from None


def _numbers(array: Any) -> Any:
    """A key's own bits are an array like any other."""
    return array._base_array if _is_keys(type(array)) else array


@contextlib.contextmanager
def _unchecked() -> Iterator[None]:
    """The checks that the user has turned on are for the user's own ops."""
    jax = sys.modules["jax"]
    with jax.transfer_guard("allow"), jax.debug_nans(False), jax.debug_infs(False):
        yield


class Jax(TensorLibrary):
    """JAX's arrays. They have no `storage`, so no run copies one."""

    package = "jax"
    has_type = staticmethod(lambda kind: _is_numbers(kind) or _is_keys(kind))

    def is_plain(self, tensor: Any) -> bool:
        numbers = _numbers(tensor)  # A jitted function deletes the arrays that are donated to it.
        return (
            _is_numbers(type(numbers)) and numbers.is_fully_addressable and not numbers.is_deleted()
        )

    def traps(self) -> bool:
        config = sys.modules["jax"].config
        return bool(config.jax_debug_nans or config.jax_debug_infs)

    def outline(self, tensor: Any) -> list[Any]:
        return [*super().outline(tensor), _numbers(tensor).weak_type]

    def is_on_host(self, tensor: Any) -> bool:
        return all(device.platform == "cpu" for device in tensor.devices())

    def to_numpy(self, tensor: Any) -> Any:
        with contextlib.nullcontext() if self.is_on_host(tensor) else _unchecked():
            return _widened(np.asarray(_numbers(tensor)))

    def sample(self, tensor: Any, stride: int) -> Any:
        """On the host, NumPy has a view of it. JAX would compile a program for each shape."""
        if stride == 1:
            return self.to_numpy(tensor)
        if self.is_on_host(tensor):
            return _widened(np.asarray(_numbers(tensor)).reshape(-1)[::stride])
        with _unchecked():
            return super().sample(_numbers(tensor), stride)

    @_unchecked()
    def snapshot(self, tensor: Any) -> Any:
        return sys.modules["jax"].device_put(tensor, may_alias=False)

    @_unchecked()
    def parts(self, tensor: Any) -> list[Any] | None:
        if not self.is_plain(tensor):
            return [None] if _is_numbers(type(tensor)) and tensor.is_deleted() else [_SHARDED]
        if _is_keys(type(tensor)):
            return [_numbers(tensor), str(sys.modules["jax"].random.key_impl(tensor))]
        if len(tensor.devices()) > 1:
            return [_SHARDED]
        data = np.asarray(tensor).reshape(-1).view(np.uint8)
        device = tensor.device if tensor.committed else None
        return [data, tensor.dtype.name, tensor.shape, tensor.weak_type, device]

    def build(self, *parts: Any) -> Any:
        import jax
        from jax.extend.core.primitives import convert_element_type_p

        if len(parts) == 1:
            deleted = jax.numpy.zeros(0)
            deleted.delete()
            return deleted
        if len(parts) == 2:
            return jax.random.wrap_key_data(parts[0], impl=parts[1])
        data, dtype, shape, is_weak, device = parts
        with _unchecked(), jax.enable_x64(True):  # Else a float64 would be rounded, unsaid.
            array = jax.device_put(data.view(jax.numpy.dtype(dtype)).reshape(shape), device)
            options = {"new_dtype": array.dtype, "weak_type": True, "sharding": None}
            return convert_element_type_p.bind(array, **options) if is_weak else array


def _widened(array: Any) -> Any:
    return array if array.dtype.type.__module__ == "numpy" else array.astype(np.float32)
