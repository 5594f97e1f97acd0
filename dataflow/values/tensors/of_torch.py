"""PyTorch's tensors. Each is a view of a storage, and may be part of an autograd graph.

Reading goes through DLPack. After `Tensor.numpy`, the user's storage could never be resized.
"""

import functools
import importlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dataflow.errors import RestoreError
from dataflow.values.handlers import Obstacle, named
from dataflow.values.tensors.autograd_graphs import as_spent, is_spent, leaves_behind
from dataflow.values.tensors.standard import TensorLibrary

_ALIGNMENT = 64
_SPENT = "spent"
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
    "From one iteration to the next, keep only its detach() or its item(). Compute under "
    "torch.no_grad() what needs no gradient.",
    is_passing=True,
)
_HOOK = Obstacle("tensor with a hook", "Make the tensor and register its hook before the run.")


@functools.cache
def pytorch() -> Any:
    return importlib.import_module("torch")


# Storages.


def _whole(storage: Any) -> Any:
    return pytorch().empty(0, dtype=pytorch().uint8, device=storage.device).set_(storage)


def _wait_for(device: Any) -> None:
    """A checkpoint's thread is on none of the run's streams, so it waits for them all."""
    if device.type not in ("cpu", "mps"):  # The second has only one.
        getattr(pytorch(), device.type).synchronize(device)


def bytes_of(storage: Any) -> Any:
    """A view of it on the host, or else a copy."""
    _wait_for(storage.device)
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
    _wait_for(storage.device)
    if storage.nbytes() != len(data):
        storage.resize_(len(data))
    storage.copy_(build_storage("cpu", data, is_resizable=False))


# Tensors.


def _gradient_role(tensor: Any) -> Any:
    return tensor.requires_grad if tensor.is_leaf else _SPENT if is_spent(tensor) else _LIVE_GRAPH


def _is_dense(tensor: Any) -> bool:
    torch = pytorch()
    return (
        tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


@functools.cache
def _is_readable(dtype: Any) -> bool:
    name = str(dtype).removeprefix("torch.")
    return name in _SHARED_WITH_NUMPY or name.startswith(("bfloat16", "complex32", "float8"))


def _linked_base(tensor: Any) -> Any:
    """What it is a view of, if a gradient that is later written into it would pass through that."""
    base = tensor._base
    is_alike = base is not None and (base.dtype, base.is_conj()) == (tensor.dtype, tensor.is_conj())
    if not is_alike or base.requires_grad or tensor.requires_grad:
        return None
    return base if base.untyped_storage() is tensor.untyped_storage() else None


class PyTorch(TensorLibrary):
    """PyTorch's tensors and parameters. Dense ones are plain. Sparse ones can be saved too."""

    package = "torch"
    has_type = staticmethod(named("torch", "Tensor", "Parameter"))

    def is_plain(self, tensor: Any) -> bool:
        if not (_is_dense(tensor) and _is_readable(tensor.dtype)):
            return False
        return bool(tensor.untyped_storage().nbytes() or not tensor.numel())  # It may be freed.

    def needs_gradient(self, tensor: Any) -> bool:
        return bool(tensor.requires_grad)

    def gradient(self, tensor: Any) -> Any:
        return tensor.grad if tensor.is_leaf or tensor.retains_grad else None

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
        """Others may hold it: a module its parameter, and autograd what it has hooks on."""
        if pytorch().autograd.forward_ad._current_level >= 0 or any(map(_is_held, tensors)):
            return False
        is_simple = not any(x.requires_grad or x.is_conj() or x.is_neg() for x in tensors)
        return is_simple or len(tensors) == 1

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

        def layout(x: Any) -> tuple[Any, Any, int]:
            return x.shape, x.stride(), max(0, x.storage_offset() - start // x.itemsize)

        bases = [*map(_linked_base, tensors)]
        made = {id(x): _view(copy, x.dtype, *layout(x)) for x in tensors}
        for tensor, base in zip(tensors, bases, strict=True):
            if base is not None and len(tensors) > 1:
                whole = _view(copy, base.dtype, (copy.nbytes() // base.itemsize,), (1,), 0)
                made[id(tensor)] = made.setdefault(id(base), whole).as_strided(*layout(tensor))
        return [made[id(x)] for x in tensors]

    def parts(self, tensor: Any) -> list[Any] | None:
        if (data := self._data(tensor)) is None:
            return None
        if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
            return [_HOOK]
        kind, autograd = type(tensor).__name__, (_gradient_role(tensor), self.gradient(tensor))
        base = _linked_base(tensor) if _is_dense(tensor) else None
        return [kind, dict(vars(tensor)), tensor.is_inference(), base, *autograd, *data]

    def build(self, *parts: Any) -> Any:
        torch, (kind, attributes, is_inference, base, role, gradient, *data) = pytorch(), parts
        with torch.inference_mode(is_inference), torch.enable_grad():
            tensor = _from_data(*data)
            if base is not None:
                tensor = base.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
            if role == _SPENT:
                tensor = as_spent(tensor)
            elif kind == "Parameter":
                tensor = torch.nn.Parameter(tensor, role)
            elif role:
                tensor.requires_grad_()
            if gradient is not None:
                if role == _SPENT:
                    tensor.retain_grad()
                tensor.grad = gradient
        vars(tensor).update(attributes)
        return tensor

    def members(self, tensor: Any) -> tuple[Mapping[str, Any], list[Any] | None]:
        if not _is_dense(tensor):
            return {}, self.parts(tensor) or [tensor.shape, tensor.dtype, tensor.device]
        held = [self.gradient(tensor), *(self._data(tensor) or ())]
        # Writing into one that is inside a graph adds to that graph.
        held += (
            [tensor.requires_grad] if tensor.is_leaf else [tensor._version, *leaves_behind(tensor)]
        )
        return {f"part {i}": x for i, x in enumerate(held)} | {"__dict__": vars(tensor)}, None

    def state(self, tensor: Any) -> Any:
        role = tensor.requires_grad if tensor.is_leaf else _LIVE_GRAPH
        return [role, self.gradient(tensor), *(self._data(tensor) or [tensor])]

    def refill(self, tensor: Any, state: Any) -> None:
        role, gradient, *data = state
        if role is not _LIVE_GRAPH:
            with pytorch().inference_mode(tensor.is_inference()):
                tensor.grad = None
                tensor.data = _from_data(*data)
                tensor.requires_grad_(role).grad = gradient

    def _data(self, tensor: Any) -> list[Any] | None:
        if _is_dense(tensor):
            layout = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
            flags = tensor.is_conj(), tensor.is_neg()
            return [tensor.layout, self.storage(tensor), tensor.dtype, *layout, *flags]
        if (names := _SPARSE_PARTS.get(str(tensor.layout))) is None:
            return None
        is_coalesced = tensor.is_sparse and tensor.is_coalesced()
        arrays = (getattr(tensor.detach(), name)() for name in names)
        return [tensor.layout, tuple(tensor.shape), is_coalesced, *arrays]


def _is_held(tensor: Any) -> bool:
    root = tensor if tensor._base is None else tensor._base
    is_leaf = any(x.is_leaf and x.requires_grad for x in (tensor, root))
    is_hooked = tensor.retains_grad or tensor._backward_hooks
    return bool(is_leaf or is_hooked or type(root).__name__ == "Parameter")


def _view(storage: Any, dtype: Any, shape: Any, strides: Any, offset: int) -> Any:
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
