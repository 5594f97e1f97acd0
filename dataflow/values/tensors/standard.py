"""`TensorLibrary`: what we ask of a tensor, answered by the array API standard where that can."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dataflow.values.handlers import is_within


def namespace_of(tensor: Any) -> Any:
    if is_within(type(tensor).__module__, "autograd"):
        return sys.modules["autograd.numpy"]
    from array_api_compat import array_namespace

    return array_namespace(tensor)


class TensorLibrary:
    """One library's tensors.

    A subclass adds what the standard leaves out: memory, gradients and the names of things.
    """

    package: str
    has_type: Callable[[type], bool]
    """Not for a subclass, which may do anything."""

    def is_plain(self, tensor: Any) -> bool:
        """Whether it is dense, and has elements to read."""
        return True

    def traps(self) -> bool:
        """Whether it is set to raise an error where arithmetic gives NaN or infinity."""
        return False

    def needs_gradient(self, tensor: Any) -> bool:
        return False

    def gradient(self, tensor: Any) -> Any:
        """The tensor that its gradients are added to, or `None`."""
        return None

    def size(self, tensor: Any) -> int:
        return math.prod(tensor.shape)

    def nbytes(self, tensor: Any) -> int:
        return int(tensor.nbytes)

    def dtype_name(self, tensor: Any) -> str:
        return str(tensor.dtype).rpartition(".")[2]

    def outline(self, tensor: Any) -> list[Any]:
        """All that decides its behaviour besides its elements, the same in every process."""
        return [self.package, self.dtype_name(tensor), tuple(tensor.shape), str(tensor.device)]

    # Reading. On a device, that waits for the work that is queued there.

    def is_on_host(self, tensor: Any) -> bool:
        raise NotImplementedError

    def detached(self, tensor: Any) -> Any:
        """The same elements, outside any autograd graph."""
        return tensor

    def to_numpy(self, tensor: Any) -> Any:
        """Its elements, to be read at once. Floats that NumPy lacks become float32, exactly."""
        raise NotImplementedError

    def sample(self, tensor: Any, stride: int) -> Any:
        """Likewise for every so many of them, which are picked where they lie."""
        if stride > 1:
            tensor = namespace_of(tensor).reshape(self.detached(tensor), (-1,))[::stride]
        return self.to_numpy(tensor)

    def snapshot(self, tensor: Any) -> Any:
        """A copy on the same device."""
        return namespace_of(tensor).asarray(self.detached(tensor), copy=True)

    # Memory.

    def storage(self, tensor: Any) -> Any:
        """The object that it shares with its views. `None` if nothing can write into it."""
        return None

    def bounds(self, tensor: Any) -> tuple[int, int]:
        """The addresses that it spans, if it has a `storage`."""
        raise NotImplementedError

    def version(self, tensor: Any) -> int:
        """How often it has been written into, if the library counts that."""
        return 0

    def can_copy(self, tensors: Sequence[Any]) -> bool:
        """Whether a run may have `copies` in place of these, which share memory."""
        return True

    def copies(self, tensors: Sequence[Any]) -> list[Any]:
        """Copies that overlap as these do. Where the `storage` is NumPy's, `build` serves."""
        raise NotImplementedError

    # Files.

    def parts(self, tensor: Any) -> list[Any] | None:
        """What `build` makes it from."""
        raise NotImplementedError

    def build(self, *parts: Any) -> Any:
        raise NotImplementedError

    def members(self, tensor: Any) -> tuple[Mapping[str, Any], list[Any] | None]:
        """The very objects and settings that it holds, and any data that is not among those."""
        return {}, [*self.outline(tensor), np.ascontiguousarray(self.to_numpy(tensor))]

    def state(self, tensor: Any) -> Any:
        """What can change in it, apart from what its `members` can hold."""
        return None

    def refill(self, tensor: Any, state: Any) -> None:
        """The inverse of `state`."""
