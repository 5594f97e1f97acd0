"""Kernels that tracing adds on its own, to hold the user's ops together."""

import copy
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from dataflow.errors import GraphError
from dataflow.ops.base import Kernel
from dataflow.ops.definitions import Category, Cost, ResultKind
from dataflow.ops.library.table import spell
from dataflow.values import nests, tensors
from dataflow.values.arrays import is_dense, private_copies
from dataflow.values.tensors.standard import namespace_of


def common_length(*sequences: Any) -> int:
    """The number of iterations of a scan or a map over these leaves."""
    shapes = [x.shape if hasattr(x, "shape") else np.shape(x) for x in sequences if not _listed(x)]
    lengths = {len(x) for x in sequences if _listed(x)} | {s[0] if s else None for s in shapes}
    if len(lengths) != 1 or None in lengths:
        found = ", ".join(sorted("a scalar" if n is None else str(n) for n in lengths)) or "none"
        raise ValueError(
            f"scan and map need arrays with the same leading length in xs, and found: {found}. "
            "To loop over a list of values, make it one array with np.stack."
        )
    return int(lengths.pop() or 0)


def _listed(value: Any) -> bool:
    return type(value) in (list, range)


def stack(items: list[Any]) -> Any:
    """Stack the results of a scan's or a map's iterations, leaf by leaf."""
    if not items:
        return np.empty(0)
    first = items[0]
    if nests.is_nest(first):
        return nests.rebuild(first, [stack([x[key] for x in items]) for key in nests.keys(first)])
    if all(item is None for item in items):
        return None
    if tensors.is_tensor_like(first):
        return namespace_of(first).stack(items)
    return np.stack(items) if is_dense(first) else np.array(items)


def link_stacked(link: Any, stacked: Any) -> tuple[Any, ...]:
    """Add many iterations' results at once to what `LINK` has gathered."""
    return link, stacked, True


def _stack_linked(link: Any, outline: Any) -> Any:
    if link is None:
        return nests.map_leaves(lambda _: np.empty(0), outline)
    items = []
    while link is not None:
        items.append(link)
        link = link[0]
    pieces = []
    for size, run in itertools.groupby(reversed(items), len):
        found = [entry[1] for entry in run]
        pieces += [stack(found)] if size == 2 else found
    return _joined(pieces)


def _joined(pieces: list[Any]) -> Any:
    first = pieces[0]
    if len(pieces) == 1 or first is None:
        return first
    if nests.is_nest(first):
        return nests.rebuild(
            first, [_joined([x[key] for x in pieces]) for key in nests.keys(first)]
        )
    if len({piece.shape[1:] for piece in pieces}) > 1:
        return stack([row for piece in pieces for row in piece])  # It raises, in its own words.
    return np.concatenate(pieces)


def _unpack(values: Any, count: int) -> tuple[Any, ...]:
    """It fails in Python's own words."""
    if not isinstance(values, Iterable) and not hasattr(type(values), "__getitem__"):
        raise TypeError(f"cannot unpack non-iterable {type(values).__name__} object")
    unpacked = tuple(itertools.islice(values, count + 1))
    if len(unpacked) > count:
        raise ValueError(f"too many values to unpack (expected {count})")
    if len(unpacked) < count:
        raise ValueError(f"not enough values to unpack (expected {count}, got {len(unpacked)})")
    return unpacked


def _expect(actual: Any, expected: Any) -> None:
    if actual != expected:
        raise GraphError(
            f"Tracing relied on a shape, length or type being {expected}, but in this run it is "
            f"{actual}. Trace again with these arguments."
        )


def _under_cap(condition: Any, count: Any, cap: Any) -> Any:
    return condition and count < cap


def _intrinsic(name: str, function: Callable[..., Any], **traits: Any) -> Kernel:
    return Kernel(f"dataflow.{name}", function, cost=Cost.MEMORY, loadable=True, **traits)


_ANY = ResultKind.VIEW_OF_ANY

IDENTITY = _intrinsic(
    "identity", lambda x: x, operator="{0}", result=_ANY, inert=True, quick=True, grows=False
)
TRUTH = spell("builtins.bool", bool)
LEN = spell("builtins.len", len)
TYPE = Kernel("builtins.type", type, category=Category.DESCRIPTION, loadable=True)
SETATTR = Kernel("builtins.setattr", setattr, writes_first=True, result=_ANY)
SHALLOW_COPY = spell("copy.copy", copy.copy)
DEEP_COPY = spell("copy.deepcopy", copy.deepcopy, result=ResultKind.FRESH)
UNPACK = _intrinsic("unpack", _unpack, result=ResultKind.COLLECTION, quick=True, grows=False)
EXPECT = _intrinsic("expect", _expect, check=True)
PRIVATE_COPIES = _intrinsic("private_copies", private_copies)
UNDER_CAP = _intrinsic("under_cap", _under_cap, operator="{0} and {1} < {2}", grows=False)
COMMON_LENGTH = _intrinsic("common_length", common_length, grows=False)
# Results are gathered in a linked list: adding one takes constant time and writes nothing.
LINK = _intrinsic("link", lambda *x: x, operator="{0}, {1}", result=ResultKind.HOLDER, inert=True)
STACK_LINKED = _intrinsic("stack_linked", _stack_linked)
