"""Computes arithmetic on slices of arrays, as in a stencil, on flat runs of their memory.

NumPy is about twice as fast on contiguous operands. So each slice is read as a *span*, from its
first element to its last with the gaps between its rows. What is computed for those is thrown away.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataflow.graph.nodes import Node, Value
from dataflow.graph.traversal import use_counts
from dataflow.ops.base import Call, Constant, Slot
from dataflow.ops.definitions import Category
from dataflow.ops.stopping import Flag
from dataflow.scheduler.codegen.chains import compile_calls, outside_inputs
from dataflow.scheduler.loops.buffers import FLOATS
from dataflow.values.arrays import is_number, owner

SMALL = 1 << 13
"""With fewer elements, the calls' own cost is most of the time."""
BLOCK = 1 << 15

_MOST_GAPS = 1.3
_CACHE_LINE = 64
_UFUNCS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "neg": np.negative,
    "abs": np.absolute,
    "sqrt": np.sqrt,
    "square": np.square,
}
"""On floats, each of NumPy's loops for these gives the same bits."""

Array = NDArray[Any]
Scratch = dict[int, tuple[list[Array], Array]]
"""For a block of so many rows: aligned registers, and the result's one without its gaps."""


class Unsuitable(Exception):
    """The calls, or their operands, are not of the kind that spans can compute."""


@dataclass(frozen=True, eq=False)
class SpanProgram:
    """A region's ufunc calls, for inputs of one layout."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    pinned: list[tuple[int, int]]
    """The inputs that place a slice, and the values that they must have."""
    numbers: Callable[[list[Any]], list[Any]]
    """Gives the operands that are numbers, from the inputs. It may raise `Unsuitable`."""
    spans: list[tuple[int, int]]
    """For each slice, its input and the place of its first element."""
    registers: int
    calls: list[tuple[np.ufunc, Callable[[list[Any]], Any]]]
    """Each picks its operands and its `out` from the numbers, the spans and the registers."""
    result: int

    @functools.cached_property
    def blocks(self) -> list[slice]:
        """The ranges along the first axis that are computed at once."""
        length = self.shape[0]
        rows = -(-length // -(-self._span(length) // BLOCK))
        return [slice(start, min(length, start + rows)) for start in range(0, length, rows)]

    def fits(self, inputs: list[Any]) -> bool:
        """Whether inputs of its layout put the slices in the same places."""
        return not self.pinned or all(inputs[index] == value for index, value in self.pinned)

    def scratch(self) -> Scratch:
        """One thread's. An odd pitch keeps equal indexes from competing for the cache."""
        lanes = _CACHE_LINE // self.dtype.itemsize
        pitch = ((self._span(self.blocks[0].stop) // lanes + 2) | 1) * lanes
        memory, found = np.empty(pitch * self.registers + lanes, self.dtype), {}
        first = -memory.ctypes.data % _CACHE_LINE // self.dtype.itemsize
        for rows in {block.stop - block.start for block in self.blocks}:
            starts = (first + pitch * number for number in range(self.registers))
            registers = [memory[start : start + self._span(rows)] for start in starts]
            shape, last = (rows, *self.shape[1:]), registers[self.result]
            found[rows] = registers, np.ndarray(shape, self.dtype, last, 0, self.strides)
        return found

    def compute(
        self, inputs: list[Any], numbers: list[Any], result: Array, block: slice, scratch: Scratch
    ) -> None:
        """Fill one block of the result."""
        registers, without_gaps = scratch[block.stop - block.start]
        start, values = block.start * self.strides[0] // self.dtype.itemsize, numbers.copy()
        stop = start + len(registers[0])
        for index, first in self.spans:
            values.append(inputs[index].ravel()[first + start : first + stop])
        values += registers
        for ufunc, pick in self.calls:
            ufunc(*pick(values))
        result[block] = without_gaps

    def _span(self, rows: int) -> int:
        return _span((rows, *self.shape[1:]), self.strides, self.dtype)


def _span(shape: Sequence[int], strides: Sequence[int], dtype: np.dtype[Any]) -> int:
    return 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True)) // dtype.itemsize


@dataclass(frozen=True, eq=False)
class _Known:
    """A value that is no array arithmetic, as it is in the call that is being planned."""

    content: Any
    value: Value | None = None
    """`None` for a literal."""
    depends: frozenset[int] = frozenset()
    """The inputs whose contents decide it or, for an array, its place."""
    source: int | None = None
    """The input that it is a view of."""


def plan(nodes: Sequence[Node], inputs: Sequence[Any]) -> SpanProgram:
    """Raises `Unsuitable`, or what a call that it makes raises."""
    return _Planner(nodes, inputs).program()


class _Planner:
    """It makes the calls that give views and numbers. An `int` among its values is a register."""

    def __init__(self, nodes: Sequence[Node], inputs: Sequence[Any]) -> None:
        self._nodes, self._inputs, self._outside = nodes, inputs, outside_inputs(nodes)
        self._values: dict[Value, _Known | int] = {}
        self._steps: list[tuple[np.ufunc, list[_Known | int]]] = []
        self._busy: set[int] = set()
        self._uses = use_counts(nodes, [])
        for index, (value, content) in enumerate(zip(self._outside, inputs, strict=True)):
            is_array = type(content) is np.ndarray
            depends = [] if is_array or isinstance(value.node.op, Constant) else [index]
            self._values[value] = _Known(
                content, value, frozenset(depends), index if is_array else None
            )

    def program(self) -> SpanProgram:
        for node in self._nodes:
            self._values[Value(node)] = self._visit(node)
        known = {x: None for _, operands in self._steps for x in operands if isinstance(x, _Known)}
        views = [x for x in known if x.source is not None]
        numbers = sorted((x for x in known if x.source is None), key=lambda x: x.value is None)
        if len(self._steps) < 2 or isinstance(result := self._values[Value(node)], _Known):
            raise Unsuitable
        first = _common_layout([x.content for x in views])
        if not all(_keeps(first.dtype, x.content) for x in numbers):
            raise Unsuitable
        pinned = [(i, self._inputs[i]) for i in frozenset().union(*(x.depends for x in views))]
        if not all(isinstance(content, int | np.integer) for _, content in pinned):
            raise Unsuitable
        registers = range(1 + max(x for _, listed in self._steps for x in listed if type(x) is int))
        place = [*numbers, *views, *registers].index
        return SpanProgram(
            shape=first.shape,
            strides=first.strides,
            dtype=first.dtype,
            pinned=pinned,
            numbers=self._number_function(numbers),
            spans=[*map(self._span_of, views)],
            registers=len(registers),
            calls=[(ufunc, operator.itemgetter(*map(place, x))) for ufunc, x in self._steps],
            result=result,
        )

    def _visit(self, node: Node) -> _Known | int:
        op, given = node.op, [self._values[value] for value in node.inputs]
        assert isinstance(op, Call)
        known = [x for x in given if isinstance(x, _Known)]
        arrays = [x for x in known if x.source is not None]
        if op.kernel.category is Category.ELEMENTWISE and (arrays or len(known) < len(given)):
            return self._step(node, op, given)
        if len(known) < len(given) or arrays not in ([], known[:1]):
            raise Unsuitable
        content = op.on_inputs()(*(x.content for x in known))
        depends = frozenset().union(*(x.depends for x in known))
        source = arrays[0].source if arrays else None
        if type(content) is np.ndarray:
            if source is None or owner(content) is not owner(self._inputs[source]):
                raise Unsuitable
            return _Known(content, Value(node), depends, source)
        is_element = source is not None and op.kernel.category is not Category.DESCRIPTION
        return _Known(content, Value(node), depends | {source} if is_element else depends)  # type: ignore[arg-type]

    def _step(self, node: Node, op: Call, given: list[_Known | int]) -> int:
        name, operands = node.operation, [*op.args]
        if name == "pow" and op.kernel.operator and type(operands[1]) is int and operands[1] == 2:
            name, operands = "square", operands[:1]
        if name not in _UFUNCS or len(operands) != _UFUNCS[name].nin:
            raise Unsuitable
        for value, operand in zip(node.inputs, given, strict=True):
            self._uses[value] -= 1
            if isinstance(operand, int) and not self._uses[value]:
                self._busy.discard(operand)
        target = next(x for x in (*given, *range(len(self._nodes))) if self._is_free(x))
        assert isinstance(target, int)
        self._busy.add(target)
        listed = [given[x.index] if type(x) is Slot else _Known(x) for x in operands]
        self._steps.append((_UFUNCS[name], [*listed, target]))
        return target

    def _is_free(self, operand: _Known | int) -> bool:
        return isinstance(operand, int) and operand not in self._busy

    def _span_of(self, view: _Known) -> tuple[int, int]:
        assert view.source is not None
        whole = self._inputs[view.source]
        if not whole.flags.c_contiguous:
            raise Unsuitable
        return view.source, (view.content.ctypes.data - whole.ctypes.data) // whole.itemsize

    def _number_function(self, numbers: list[_Known]) -> Callable[[list[Any]], list[Any]]:
        """Of the region's inputs. The literals come last."""
        wanted = [x.value for x in numbers if x.value]
        literals, needed = [x.content for x in numbers if not x.value], {x.node for x in wanted}
        for node in reversed(self._nodes):
            needed.update(value.node for value in node.inputs if node in needed)
        chain = [node for node in self._nodes if node in needed]
        if not chain:
            places = [*map(self._outside.index, wanted)]
            return lambda inputs: [inputs[i] for i in places] + literals
        function, never = compile_calls(chain, wanted, inputs=self._outside), Flag()
        types = [type(x.content) for x in numbers]

        def computed(inputs: list[Any]) -> list[Any]:
            found = [*function(inputs.copy(), never), *literals]
            if [*map(type, found)] != types:  # An item of a list may be of any.
                raise Unsuitable
            return found

        return computed


def _keeps(dtype: np.dtype[Any], number: Any) -> bool:
    """Whether an array of floats beside this number gives a result of its own type."""
    return type(number) in (int, float) or (is_number(number) and np.can_cast(type(number), dtype))


def _common_layout(views: list[Array]) -> Array:
    """One of them, if all have one layout that is worth reading as spans."""
    first = views[0]
    shape, strides, dtype = layout = first.shape, first.strides, first.dtype
    if any((x.shape, x.strides, x.dtype) != layout for x in views) or first.size < SMALL:
        raise Unsuitable
    is_in_c_order = all(a > b for a, b in itertools.pairwise(strides))
    if dtype not in FLOATS or strides[-1] != dtype.itemsize or not is_in_c_order:
        raise Unsuitable
    # With no gaps, NumPy's own calls are as fast already.
    if not first.size < _span(shape, strides, dtype) <= _MOST_GAPS * first.size:
        raise Unsuitable
    return first
