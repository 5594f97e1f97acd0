"""CuPy's arrays. Each is a view of a block of device memory."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dataflow.values.handlers import named
from dataflow.values.tensors.standard import TensorLibrary


def memory_parts(memory: Any) -> list[Any]:
    import cupy

    with cupy.cuda.Device(memory.device_id) as device:
        device.synchronize()  # A checkpoint's thread is on none of the run's streams.
        whole = cupy.ndarray((memory.size,), np.uint8, cupy.cuda.MemoryPointer(memory, 0))
        return [memory.device_id, whole.get()]


def build_memory(device: int, data: Any) -> Any:
    import cupy

    with cupy.cuda.Device(device):
        return cupy.array(data, np.uint8, blocking=True).data.mem


def _extent(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[int, int]:
    """The bytes that an array spans, counted from its first element."""
    steps = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    low, high = sum(min(step, 0) for step in steps), sum(max(step, 0) for step in steps)
    return (low, high + itemsize) if all(shape) else (0, 0)


class CuPy(TensorLibrary):
    """CuPy's arrays, which are always on a device."""

    package = "cupy"
    has_type = staticmethod(named("cupy", "ndarray"))

    def outline(self, tensor: Any) -> list[Any]:
        return [*super().outline(tensor), tensor.strides]

    def is_on_host(self, tensor: Any) -> bool:
        return False

    def to_numpy(self, tensor: Any) -> Any:
        return tensor.get()

    def sample(self, tensor: Any, stride: int) -> Any:
        with tensor.device:
            return super().sample(tensor, stride)

    def snapshot(self, tensor: Any) -> Any:
        with tensor.device:
            return tensor.copy(order="K")

    def storage(self, tensor: Any) -> Any:
        return tensor.data.mem

    def bounds(self, tensor: Any) -> tuple[int, int]:
        low, high = _extent(tensor.shape, tensor.strides, tensor.itemsize)
        return tensor.data.ptr + low, tensor.data.ptr + high

    def can_copy(self, tensors: Sequence[Any]) -> bool:
        return len(tensors) == 1

    def copies(self, tensors: Sequence[Any]) -> list[Any]:
        return [*map(self.snapshot, tensors)]

    def parts(self, tensor: Any) -> list[Any]:
        memory = self.storage(tensor)
        return [memory, tensor.data.ptr - memory.ptr, tensor.dtype, tensor.shape, tensor.strides]

    def build(self, *parts: Any) -> Any:
        import cupy

        memory, offset, dtype, shape, strides = parts
        low, high = _extent(shape, strides, dtype.itemsize)
        if offset + low < 0 or offset + high > memory.size:
            raise ValueError("an array lies outside its memory")
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, offset), strides)

    def members(self, tensor: Any) -> tuple[Mapping[str, Any], list[Any] | None]:
        """A block is padded with whatever was there before, so the elements are what counts."""
        tensor.device.synchronize()
        return {"memory": self.storage(tensor)}, super().members(tensor)[1]

    def state(self, tensor: Any) -> Any:
        return tensor.get()

    def refill(self, tensor: Any, state: Any) -> None:
        import cupy

        with tensor.device as device:
            device.synchronize()
            tensor[...] = cupy.array(state, blocking=True)
            device.synchronize()
