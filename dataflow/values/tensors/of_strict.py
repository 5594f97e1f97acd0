"""The arrays of `array-api-strict`. Each wraps one of NumPy's, on a pretended device."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from dataflow.values.handlers import named
from dataflow.values.tensors.standard import TensorLibrary

HOST = "CPU_DEVICE"


def device_name(device: Any) -> str:
    return str(device).split("'")[1]


def device_named(name: str) -> Any:
    import array_api_strict

    return array_api_strict.Device(name)


class Strict(TensorLibrary):
    """The strict library's arrays. Their `storage` is NumPy's, and is copied and saved so."""

    package = "array_api_strict"
    has_type = staticmethod(named("array_api_strict", "Array"))

    def nbytes(self, tensor: Any) -> int:
        return int(self.storage(tensor).nbytes)

    def outline(self, tensor: Any) -> list[Any]:
        array = self.storage(tensor)
        return [*super().outline(tensor), array.strides, array.flags.writeable]

    def is_on_host(self, tensor: Any) -> bool:
        return device_name(tensor.device) == HOST

    def to_numpy(self, tensor: Any) -> Any:
        return np.asarray(tensor.to_device(device_named(HOST)))

    def storage(self, tensor: Any) -> Any:
        return tensor._array

    def bounds(self, tensor: Any) -> tuple[int, int]:
        return byte_bounds(self.storage(tensor))

    def parts(self, tensor: Any) -> list[Any]:
        return [self.storage(tensor), tensor.device]

    def build(self, *parts: Any) -> Any:
        import array_api_strict

        return array_api_strict.asarray(parts[0], device=parts[1])

    def members(self, tensor: Any) -> tuple[Mapping[str, Any], None]:
        return {"array": self.storage(tensor), "device": tensor.device}, None
