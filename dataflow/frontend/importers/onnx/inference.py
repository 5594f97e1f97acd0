"""The types of a model's values, as far as they can be told before it runs.

Only a loop that may make no trip, and an op that is defined for each type, ever ask. So the work
is put off until one does.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TypeProto, helper, numpy_helper, shape_inference
from onnx.defs import OpSchema

from dataflow.graph.nodes import Value
from dataflow.ops.base import Constant

Dimension = int | str | None
SymbolicShape = list[Dimension] | None

_MAX_KNOWN_ELEMENTS = 64


def shape_of(kind: TypeProto) -> SymbolicShape:
    if not kind.tensor_type.HasField("shape"):
        return None
    return [
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None
        for d in kind.tensor_type.shape.dim
    ]


def reshaped(kind: TypeProto, change: Callable[[list[Dimension]], SymbolicShape]) -> TypeProto:
    shape = shape_of(kind)
    changed = None if shape is None else change(shape)
    return helper.make_tensor_type_proto(kind.tensor_type.elem_type, changed)


def unwrapped(kind: TypeProto) -> TypeProto:
    """The type of a sequence's items. Any other stays as it is."""
    return kind.sequence_type.elem_type if kind.HasField("sequence_type") else kind


def is_exact(kind: TypeProto) -> bool:
    shape = shape_of(kind)
    is_fixed = shape is not None and all(isinstance(length, int) for length in shape)
    return is_fixed and bool(kind.tensor_type.elem_type)


class Types:
    """The inferred type and shape of each of a model's values."""

    def __init__(self) -> None:
        self._known: dict[Value, TypeProto] = {}
        self._pending: deque[Callable[[], None]] = deque()
        self.lengths: dict[str, tuple[Value, int]] = {}
        """For each symbolic dimension: the first value that has it, and on which axis."""

    def of(self, value: Value) -> TypeProto:
        while self._pending:
            # A type that stays unknown matters only to whoever asks for it.
            with contextlib.suppress(Exception):
                self._pending.popleft()()
        return self._lookup(value)

    def declare(self, value: Value, kind: TypeProto) -> None:
        """Let what the model says fill the gaps in what is known."""
        self._pending.append(lambda: self._learn(value, kind))

    def derive(
        self, value: Value, origin: Value, change: Callable[[TypeProto], TypeProto] = lambda x: x
    ) -> None:
        self._pending.append(lambda: self._learn(value, change(self._lookup(origin))))

    def join(self, value: Value, first: Value, second: Value) -> None:
        """The value is one of two others."""

        def common() -> None:
            one, other = self._lookup(first), self._lookup(second)
            if one.HasField("tensor_type"):
                one = reshaped(one, lambda shape: _agreed(shape, shape_of(other)))
            self._learn(value, one)

        self._pending.append(common)

    def infer(
        self,
        schema: OpSchema,
        node: NodeProto,
        inputs: Sequence[Value | None],
        outputs: Sequence[Value],
    ) -> None:
        def ask_onnx() -> None:
            given = {name: x for name, x in zip(node.input, inputs, strict=True) if x}
            kinds = {name: self._lookup(value) for name, value in given.items()}
            if not all(kind.WhichOneof("value") for kind in kinds.values()):
                return
            data = {
                name: numpy_helper.from_array(np.asarray(op.value))
                for name, value in given.items()
                if isinstance(op := value.node.op, Constant)
                and np.size(op.value) <= _MAX_KNOWN_ELEMENTS
            }
            found = shape_inference.infer_node_outputs(schema, node, kinds, data)
            for name, value in zip(node.output, outputs, strict=False):
                self._learn(value, found.get(name, TypeProto()))

        self._pending.append(ask_onnx)

    def _lookup(self, value: Value) -> TypeProto:
        constant: Any = value.node.op.value if isinstance(value.node.op, Constant) else None
        if hasattr(constant, "dtype"):
            element = helper.np_dtype_to_tensor_dtype(constant.dtype)
            return helper.make_tensor_type_proto(element, constant.shape)
        return self._known.get(value) or TypeProto()

    def _learn(self, value: Value, new: TypeProto) -> None:
        old = self._lookup(value)
        if not new.HasField("tensor_type"):
            self._known[value] = old if old.WhichOneof("value") else new
            return
        shape, other = shape_of(old), shape_of(new)
        if shape is None:
            shape = other
        elif other is not None and len(other) == len(shape):
            pairs = zip(shape, other, strict=True)
            shape = [max(pair, key=lambda length: self._worth(value, length)) for pair in pairs]
        for axis, length in enumerate(shape or ()):
            if shape and not isinstance(length, int):
                shape[axis] = symbol = length or f"?{len(self.lengths)}"
                self.lengths.setdefault(symbol, (value, axis))
        element = old.tensor_type.elem_type or new.tensor_type.elem_type
        self._known[value] = helper.make_tensor_type_proto(element, shape)

    def _worth(self, value: Value, length: Dimension) -> int:
        """A number says the most, and then a symbol that another value has too."""
        if isinstance(length, int):
            return 2
        return int(length in self.lengths and self.lengths[length][0] != value)


def _agreed(shape: list[Dimension], other: SymbolicShape) -> SymbolicShape:
    if other is None or len(other) != len(shape):
        return None
    return [a if a == b else None for a, b in zip(shape, other, strict=True)]
