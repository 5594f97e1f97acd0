"""Has a native `scan` or `map` put its iterations' results into the rows of arrays."""

import math
from dataclasses import dataclass
from typing import Any

from dataflow.backends.native.ir.instructions import Instr
from dataflow.backends.native.kinds import NoNativeForm
from dataflow.backends.native.translation import arrays, indexing
from dataflow.backends.native.translation.memory import Buffer, NativeCode
from dataflow.backends.native.translation.symbols import Scalar, Stored, TaggedUnion, is_none
from dataflow.graph.nodes import Node, Value, While
from dataflow.ops.base import Call, Slot
from dataflow.ops.library import intrinsics
from dataflow.values import nests

_MAX_BYTES = 1 << 22
_MAX_ROWS = 1 << 17


@dataclass(frozen=True)
class GatheredRows:
    """The results of one stretch, for one of the loop's variables."""

    buffers: Any
    """A nest like each result, with a `Buffer` or `None` for each leaf."""
    capacity: int


def links_of(op: While) -> dict[Node, int]:
    """The calls that add an iteration's result to a variable, and its position."""
    pairs = enumerate(zip(op.step.results, op.step.parameters, strict=False))
    return {
        new.node: index
        for index, (new, old) in pairs
        if new.node.calls(intrinsics.LINK) and new.node.inputs[:1] == (Value(old),)
    }


def gather(code: NativeCode, link: Call, inputs: list[Any], row: Instr) -> GatheredRows:
    capacities = [_MAX_ROWS]

    def store_leaf(leaf: Any) -> Any:
        value = inputs[leaf.index] if type(leaf) is Slot else code.constant(leaf)
        return nests.map_leaves(store, value)

    def store(value: Any) -> Buffer | None:
        if is_none(value):
            return None
        given = value.options if isinstance(value, TaggedUnion) else [value]
        if any(isinstance(x, Stored) and code.may_change_later(x) for x in given):
            raise NoNativeForm("it writes into a result that it has gathered")
        first, *_ = options = [arrays.lifted(code, option) for option in given]
        lengths = [length.known for length in first.shape]
        if None in lengths or any(
            (x.dtype, x.shape) != (first.dtype, first.shape) for x in options
        ):
            raise NoNativeForm("its results change their types or their shapes")
        size = first.dtype.itemsize * math.prod(filter(None, lengths))
        capacities.append(capacity := max(2, min(_MAX_ROWS, _MAX_BYTES // size)))
        rows = code.allocate(first.dtype, (code.ir.constant(capacity), *first.shape))
        code.slots.escaping |= rows.roots
        buffer, at = code.buffers[-1], Scalar(int, row.at_most(capacity - 1))
        for tag, option in enumerate(options):
            is_chosen = value.tag.equals(tag) if isinstance(value, TaggedUnion) else row >= 0
            with code.ir.only_if(is_chosen):
                indexing.set_item(code, rows, at, option)
        return buffer

    return GatheredRows(nests.map_leaves(store_leaf, link.args[1]), min(capacities))
