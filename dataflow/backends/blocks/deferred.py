"""Computes any elementwise expression of large arrays block by block.

A block's temporaries stay in the cache, and idle threads take some of the blocks.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dataflow.graph.nodes import Node, Value
from dataflow.graph.traversal import use_counts
from dataflow.ops.base import Call, Slot, fill
from dataflow.ops.definitions import Category
from dataflow.ops.stopping import Flag, Stopped
from dataflow.scheduler.codegen.chains import outside_inputs
from dataflow.scheduler.threads.pool import Pool
from dataflow.scheduler.threads.sharing import share
from dataflow.values.arrays import is_number

LARGE = 3 << 18
"""From so many elements on, an array is worth dividing."""
BLOCK = 1 << 16

_VECTOR = 64
"""Blocks start at multiples of this, as some of NumPy's loops treat their last elements apart."""
_EXACT = frozenset(
    {"add", "sub", "mul", "truediv", "neg", "abs", "sqrt", "square", "where", "invert"}
    | {"lt", "le", "gt", "ge", "eq", "ne", "and", "or", "xor"}
)
"""On real numbers, every loop that NumPy may choose for these gives the same bits."""


def is_elementwise(node: Node) -> bool:
    op = node.op
    if (
        not isinstance(op, Call)
        or op.kwargs
        or not all(type(x) is Slot or is_number(x) for x in op.args)
    ):
        return False
    if op.kernel.operation in ("where", "clip") and op.kernel.module == "numpy":
        return len(op.args) == 3
    is_numpy = op.kernel.module in ("operator", "builtins") or bool(op.kernel.ufunc)
    return is_numpy and op.kernel.category is Category.ELEMENTWISE


@dataclass(frozen=True)
class _Deferred:
    """An elementwise call that has not been made. Its array operands have its shape."""

    function: Callable[..., Any]
    operands: list[Any]
    shape: tuple[int, ...]
    sample: Any
    """An empty array of its type."""
    ufunc: Callable[..., Any] | None
    """The same function, if it has a form that takes an `out`."""

    def block(self, index: tuple[Any, ...]) -> Any:
        return self.function(*(_block_of(operand, index) for operand in self.operands))

    def store(self, index: tuple[Any, ...], result: Any) -> None:
        if self.ufunc:
            self.ufunc(*(_block_of(operand, index) for operand in self.operands), out=result[index])
        else:
            result[index] = self.block(index)


def _block_of(operand: Any, index: tuple[Any, ...]) -> Any:
    if type(operand) is _Deferred:
        return operand.block(index)
    return operand[index] if type(operand) is np.ndarray else operand


class BlockEvaluator:
    """One evaluation of a region, which puts its elementwise calls off until a result is needed."""

    def __init__(self, pool: Pool, stop: Flag) -> None:
        self._pool, self._stop = pool, stop
        self.has_divided = False

    def evaluate(self, nodes: Sequence[Node], inputs: list[Any]) -> Any:
        values, uses = dict(zip(outside_inputs(nodes), inputs, strict=True)), use_counts(nodes, [])
        for node in nodes:
            assert isinstance(node.op, Call)
            operands = [values[value] for value in node.inputs]
            for value in node.inputs:
                uses[value] -= 1
                if not uses[value]:
                    del values[value]
            result = self._defer(node, node.op, operands)
            if result is None:
                result = node.op.on_inputs()(*(self._force(x) for x in operands))
            values[Value(node)] = result if uses[Value(node)] == 1 else self._force(result)
            del operands, result
        return values[Value(nodes[-1])]

    def _defer(self, node: Node, op: Call, operands: list[Any]) -> _Deferred | None:
        """`None` unless its result is sure to be large, in C order, and the same in blocks."""
        arrays = [x for x in operands if not is_number(x)]
        if not (arrays and is_elementwise(node) and all(map(_is_in_c_order, arrays))):
            return None
        shape = np.broadcast_shapes(*(x.shape for x in arrays))
        if math.prod(shape) < LARGE:
            return None
        function, operands = op.kernel.function, [*fill(op.args, operands)]
        samples = [x if is_number(x) else _sample_of(x) for x in operands]
        sample = function(*samples)
        kinds = {np.asarray(x).dtype.kind for x in [*samples, sample]}
        is_dense = all(
            x.shape == shape and (type(x) is _Deferred or x.flags.c_contiguous) for x in arrays
        )
        is_exact = node.operation in _EXACT and "c" not in kinds
        if type(sample) is not np.ndarray or not kinds <= {*"biufc"} or not (is_exact or is_dense):
            return None
        whole = [
            x if is_number(x) or x.shape == shape else np.broadcast_to(self._force(x), shape)
            for x in operands
        ]
        return _Deferred(function, whole, shape, sample, vars(np).get(op.kernel.ufunc))

    def _force(self, value: Any) -> Any:
        if type(value) is not _Deferred:
            return value
        result = np.empty(value.shape, value.sample.dtype)

        def compute(index: tuple[Any, ...]) -> None:
            if self._stop:
                raise Stopped
            value.store(index, result)

        self.has_divided = True
        share(self._pool, compute, [*_blocks(value.shape)])
        return result


def _sample_of(array: Any) -> Any:
    return array.sample if type(array) is _Deferred else np.empty(0, array.dtype)


def _is_in_c_order(array: Any) -> bool:
    """Whether it is a plain array that would have NumPy lay a result out in C order."""
    if type(array) is not np.ndarray or not array.ndim:
        return type(array) is _Deferred
    steps = [
        abs(step) for step, length in zip(array.strides, array.shape, strict=True) if length > 1
    ]
    return steps == sorted(steps, reverse=True) and array.dtype.isnative and array.flags.aligned


def _blocks(shape: tuple[int, ...]) -> Iterator[tuple[Any, ...]]:
    """Indexes that cover a shape. An axis is divided only if those after it fill whole vectors."""
    axis = 0
    while (row := math.prod(shape[axis + 1 :])) > 2 * BLOCK and not row % _VECTOR:
        axis += 1
    unit = _VECTOR // math.gcd(row, _VECTOR)
    count = max(2, round(shape[axis] * row / (2 * BLOCK)) * 2)
    rows = -(-shape[axis] // (count * unit)) * unit
    for outer in np.ndindex(shape[:axis]):
        for start in range(0, shape[axis], rows):
            yield *outer, slice(start, start + rows)
