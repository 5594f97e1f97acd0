"""What a checkpoint must know of the autograd graph behind one of PyTorch's tensors."""

import functools
from collections.abc import Iterator
from typing import Any

from dataflow.values.handlers import by_type

_RAW = "_raw_saved_"


def _nodes(tensor: Any) -> Iterator[Any]:
    nodes, seen = [tensor.grad_fn], set[Any]()
    for node in nodes:
        yield node
        fresh = [x for x in dict(node.next_functions) if x is not None and x not in seen]
        seen.update(fresh)
        nodes += fresh


def leaves_behind(tensor: Any) -> list[Any]:
    """Those that `backward` through a tensor adds gradients to."""
    return [node.variable for node in _nodes(tensor) if node.name().endswith("AccumulateGrad")]


def is_spent(tensor: Any) -> bool:
    """Whether `backward` has freed a part of its graph, so that it cannot be called again."""
    return any(node.name() == "SpentBackward" or _has_been_freed(node) for node in _nodes(tensor))


def _has_been_freed(node: Any) -> bool:
    """Reading what was saved under a hook would run that hook. Freeing it drops the hook."""
    try:
        for name in _saved_names(type(node)):
            raw = getattr(node, _RAW + name)
            if not any(x and x.unpack_hook for x in (raw if type(raw) is tuple else [raw])):
                getattr(node, "saved_tensors" if name == "tensors" else f"_saved_{name}", None)
    except RuntimeError as error:
        return "been freed" in str(error)
    return False


@by_type
def _saved_names(kind: type) -> list[str]:
    return [name.removeprefix(_RAW) for name in dir(kind) if name.startswith(_RAW)]


def as_spent(tensor: Any) -> Any:
    """The same elements, at the end of a graph that has been freed."""
    import torch

    anchor = torch.zeros((), device="cpu", requires_grad=True)
    return _spent_function().apply(anchor, tensor)


@functools.cache
def _spent_function() -> Any:
    import torch

    def forward(context: Any, anchor: Any, tensor: Any) -> Any:
        return tensor.detach()

    def backward(context: Any, *gradients: Any) -> None:
        raise RuntimeError(
            "Trying to backward through the graph a second time. It had been freed before this "
            "tensor was saved."
        )

    methods, base = {"forward": forward, "backward": backward}, torch.autograd.Function
    return type(base)("Spent", (base,), {name: staticmethod(x) for name, x in methods.items()})
