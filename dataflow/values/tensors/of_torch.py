"""PyTorch's tensors. Each is a view of a storage, and may be part of an autograd graph.

Reading goes through DLPack. After `Tensor.numpy`, the user's storage could never be resized.
"""

import functools
import importlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dataflow.errors import RestoreError
from dataflow.values.handlers import Obstacle, by_type, named
from dataflow.values.tensors.standard import TensorLibrary

_ALIGNMENT = 64
_SHARED_WITH_NUMPY = {
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
}
_SPARSE_PARTS = {
    "torch.sparse_coo": ("_indices", "_values"),
    "torch.sparse_csr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_csc": ("ccol_indices", "row_indices", "values"),
}
_LIVE_GRAPH = Obstacle(
    "tensor with a live autograd graph",
    "Call backward() in the iteration that makes it. If no gradient is to flow through it, keep "
    "its detach() or its item(), or compute it under torch.no_grad().",
    is_passing=True,
)
_HOOK = Obstacle("tensor with a hook", "Make the tensor and register its hook before the run.")


@functools.cache
def pytorch() -> Any:
    return importlib.import_module("torch")


# Storages.


def _whole(storage: Any) -> Any:
    return pytorch().empty(0, dtype=pytorch().uint8, device=storage.device).set_(storage)


def bytes_of(storage: Any) -> Any:
    """A view of it on the host, or else a copy."""
    return np.from_dlpack(_whole(storage).cpu())


def shared_bytes(storage: Any) -> Any:
    """A view of it that NumPy is to keep, as after the user's own `Tensor.numpy`."""
    return _whole(storage).numpy()


def storage_parts(storage: Any) -> list[Any]:
    """One that cannot be resized shares its memory with NumPy, as a rule."""
    return [storage.device, bytes_of(storage), storage.resizable()]


def build_storage(device: Any, data: Any, is_resizable: bool) -> Any:
    whole = pytorch().from_numpy(np.require(data, np.uint8, ["C", "W"]))
    try:
        return whole.to(device, copy=is_resizable).untyped_storage()
    except (AssertionError, RuntimeError) as error:
        raise RestoreError(f"The file holds a tensor on {device}, which is not here.") from error


def refill_storage(storage: Any, data: Any) -> None:
    if storage.nbytes() != len(data):
        storage.resize_(len(data))
    storage.copy_(build_storage("cpu", data, is_resizable=False))


# Autograd.


def _is_spent(tensor: Any) -> bool:
    """Whether `backward` has freed a part of its graph, so that it cannot be called again."""
    nodes, seen = [tensor.grad_fn], set[Any]()
    for node in nodes:
        if _has_been_freed(node):
            return True
        fresh = {inner for inner, _ in node.next_functions if inner is not None} - seen
        seen |= fresh
        nodes += fresh
    return False


def _has_been_freed(node: Any) -> bool:
    try:
        for name in _saved_names(type(node)):
            getattr(node, name)
    except RuntimeError as error:
        return "a second time" in str(error) or "been freed" in str(error)
    return False


@by_type
def _saved_names(kind: type) -> list[str]:
    names = [name.removeprefix("_raw") for name in dir(kind) if name.startswith("_raw_saved_")]
    return ["saved_tensors" if name == "_saved_tensors" else name for name in names]


@functools.cache
def _spent_function() -> Any:
    """An autograd function that stands for a graph which has been freed."""

    def backward(context: Any, *gradients: Any) -> None:
        raise RuntimeError(
            "Trying to backward through the graph a second time. It had been freed before this "
            "tensor was saved."
        )

    def forward(context: Any, anchor: Any, tensor: Any) -> Any:
        return tensor.detach()

    methods = {"forward": forward, "backward": backward}
    base = pytorch().autograd.Function
    return type(base)("Spent", (base,), {name: staticmethod(x) for name, x in methods.items()})


def _gradient_role(tensor: Any) -> Any:
    if tensor.is_leaf:
        return tensor.requires_grad
    is_restored = tensor.grad_fn.name() == "SpentBackward"
    return "spent" if is_restored or _is_spent(tensor) else _LIVE_GRAPH


class PyTorch(TensorLibrary):
    """PyTorch."""

    package = "torch"
    has_type = staticmethod(named("torch", "Tensor", "Parameter"))

    def is_plain(self, tensor: Any) -> bool:
        torch = pytorch()
        return (
            tensor.layout is torch.strided
            and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
            and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        )

    def needs_gradient(self, tensor: Any) -> bool:
        return bool(tensor.requires_grad)

    def gradient(self, tensor: Any) -> Any:
        return tensor.grad if tensor.is_leaf else None

    def outline(self, tensor: Any) -> list[Any]:
        flags = tensor.requires_grad, tensor.is_leaf, tensor.is_inference()
        return [*super().outline(tensor), tensor.stride(), *flags]

    def is_on_host(self, tensor: Any) -> bool:
        return bool(tensor.is_cpu)

    def detached(self, tensor: Any) -> Any:
        return tensor.data  # Unlike `detach`, this is no op that a mode could record.

    def to_numpy(self, tensor: Any) -> Any:
        tensor = self.detached(tensor).resolve_conj().resolve_neg().cpu()
        if self.dtype_name(tensor) not in _SHARED_WITH_NUMPY:
            tensor = tensor.cfloat() if tensor.is_complex() else tensor.float()
        return np.from_dlpack(tensor)

    def sample(self, tensor: Any, stride: int) -> Any:
        if stride == 1 or tensor.is_contiguous():
            return super().sample(tensor, stride)
        positions = pytorch().arange(0, tensor.numel(), stride, device=tensor.device)
        return self.to_numpy(
            self.detached(tensor)[pytorch().unravel_index(positions, tensor.shape)]
        )

    def snapshot(self, tensor: Any) -> Any:
        return self.detached(tensor).clone()

    def storage(self, tensor: Any) -> Any:
        return tensor.untyped_storage()

    def bounds(self, tensor: Any) -> tuple[int, int]:
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        count = 1 + sum((length - 1) * stride for length, stride in steps) if tensor.numel() else 0
        return tensor.data_ptr(), tensor.data_ptr() + count * tensor.itemsize

    def version(self, tensor: Any) -> int:
        return 0 if tensor.is_inference() else int(tensor._version)

    def can_copy(self, tensors: Sequence[Any]) -> bool:
        """A module holds its parameter, and autograd holds a leaf, to add the gradient to."""
        if any(type(x).__name__ == "Parameter" or (x.is_leaf and x.requires_grad) for x in tensors):
            return False
        is_simple = not any(x.requires_grad or x.is_conj() or x.is_neg() for x in tensors)
        return is_simple or (len(tensors) == 1 and not _is_view_of_a_leaf(tensors[0]))

    def copies(self, tensors: Sequence[Any]) -> list[Any]:
        first = tensors[0]
        with pytorch().enable_grad():
            is_cloned = first.requires_grad or first.is_conj() or first.is_neg()
            copies = [first.clone()] if is_cloned else self._over_a_copy(tensors)
        for tensor, copy in zip(tensors, copies, strict=True):
            vars(copy).update(vars(tensor))
            if (gradient := self.gradient(tensor)) is not None:
                copy.grad = gradient
        return copies

    def _over_a_copy(self, tensors: Sequence[Any]) -> list[Any]:
        """The same views, of a copy of the memory that they span."""
        storage = tensors[0].untyped_storage()
        spans = [self.bounds(x) for x in tensors if x.numel()] or [(storage.data_ptr(),) * 2]
        # Kernels round differently at another alignment.
        start = (min(low for low, _ in spans) - storage.data_ptr()) // _ALIGNMENT * _ALIGNMENT
        copy = storage[start : max(high for _, high in spans) - storage.data_ptr()].clone()
        offsets = (max(0, x.storage_offset() - start // x.itemsize) for x in tensors)
        made = zip(tensors, offsets, strict=True)
        return [_view(copy, x.dtype, offset, x.shape, x.stride()) for x, offset in made]

    def parts(self, tensor: Any) -> list[Any] | None:
        if (data := self._data(tensor)) is None:
            return None
        if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
            return [_HOOK]
        autograd = _gradient_role(tensor), self.gradient(tensor)
        return [type(tensor).__name__, dict(vars(tensor)), *autograd, *data]

    def build(self, *parts: Any) -> Any:
        torch, (kind, attributes, role, gradient, *data) = pytorch(), parts
        tensor = _from_data(*data)
        if role == "spent":
            with torch.enable_grad():
                anchor = torch.zeros((), device="cpu", requires_grad=True)
                tensor = _spent_function().apply(anchor, tensor)
        else:
            tensor = torch.nn.Parameter(tensor, False) if kind == "Parameter" else tensor
            tensor.requires_grad_(role).grad = gradient
        vars(tensor).update(attributes)
        return tensor

    def members(self, tensor: Any) -> tuple[Mapping[str, Any], list[Any] | None]:
        if not self.is_plain(tensor):
            return {}, self.parts(tensor) or [tensor.shape, tensor.dtype, tensor.device]
        # Writing into one that is inside a graph adds to that graph.
        role = tensor.requires_grad if tensor.is_leaf else tensor._version
        held = [role, self.gradient(tensor), *(self._data(tensor) or ())]
        return {f"part {i}": x for i, x in enumerate(held)} | {"__dict__": vars(tensor)}, None

    def state(self, tensor: Any) -> Any:
        role = tensor.requires_grad if tensor.is_leaf else _LIVE_GRAPH
        return [role, self.gradient(tensor), *(self._data(tensor) or [tensor])]

    def refill(self, tensor: Any, state: Any) -> None:
        role, gradient, *data = state
        if role is not _LIVE_GRAPH:
            tensor.grad = None
            tensor.data = _from_data(*data)
            tensor.requires_grad_(role).grad = gradient

    def _data(self, tensor: Any) -> list[Any] | None:
        if self.is_plain(tensor):
            layout = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
            flags = tensor.is_conj(), tensor.is_neg()
            return [tensor.layout, self.storage(tensor), tensor.dtype, *layout, *flags]
        if (names := _SPARSE_PARTS.get(str(tensor.layout))) is None:
            return None
        is_coalesced = tensor.is_sparse and tensor.is_coalesced()
        arrays = (getattr(tensor.detach(), name)() for name in names)
        return [tensor.layout, tuple(tensor.shape), is_coalesced, *arrays]


def _is_view_of_a_leaf(tensor: Any) -> bool:
    return tensor._base is not None and bool(tensor._base.is_leaf and tensor._base.requires_grad)


def _view(storage: Any, dtype: Any, offset: int, shape: Any, strides: Any) -> Any:
    """`as_strided` checks the bounds, where `set_` would enlarge the storage."""
    whole = pytorch().empty(0, dtype=dtype, device=storage.device)
    whole.set_(storage, 0, (storage.nbytes() // dtype.itemsize,), (1,))
    return whole.as_strided(shape, strides, offset).data


def _from_data(layout: Any, *data: Any) -> Any:
    torch = pytorch()
    if layout is torch.strided:
        tensor, (is_conjugate, is_negated) = _view(*data[:-2]), data[-2:]
        torch._C._set_conj(tensor, is_conjugate)
        torch._C._set_neg(tensor, is_negated)
        return tensor
    shape, is_coalesced, *arrays = data
    if layout is torch.sparse_coo:
        options = {"is_coalesced": is_coalesced, "check_invariants": True}
        return torch.sparse_coo_tensor(*arrays, shape, **options)
    return torch.sparse_compressed_tensor(*arrays, shape, layout=layout, check_invariants=True)
