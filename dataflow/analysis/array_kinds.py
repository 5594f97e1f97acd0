"""Proves that a value is a plain array, and of which dtype, rank and layout.

An argument is assumed to be as it was when traced. Each run checks the assumptions that were used.
"""

import numpy as np

from dataflow.graph.nodes import Graph, Node, Value
from dataflow.graph.signature import ArrayKind, plain_kind
from dataflow.graph.traversal import topological_sort
from dataflow.ops.base import Call, Constant, Slot, fill, slots
from dataflow.ops.definitions import Category


class Kinds:
    """What is proven of each value's type, dtype, rank and layout."""

    def __init__(self, graph: Graph) -> None:
        assert graph.signature is not None
        self._arguments = dict(zip(graph.parameters, enumerate(graph.signature.kinds), strict=True))
        self._known: dict[Node, ArrayKind | None] = {}
        self.outer: dict[Node, Value] = {}
        """For a body's parameter that is the same in every iteration: the value outside."""
        self.assumed: dict[int, ArrayKind] = {}

    def array(self, value: object) -> ArrayKind | None:
        """The value's kind, if it is certainly a plain `ndarray` with at least one axis."""
        kind = self._of(value.node) if type(value) is Value else None
        return kind if kind and kind.type is np.ndarray and kind.ndim else None

    def _of(self, target: Node) -> ArrayKind | None:
        for node in topological_sort([target], skip=self._known.__contains__):
            if node not in self._known:
                self._known[node] = self._infer(node)
        return self._known[target]

    def _infer(self, node: Node) -> ArrayKind | None:
        if node in self._arguments:
            index, kind = self._arguments[node]
            self.assumed.update({index: kind} if kind else {})
            return kind
        if node in self.outer:
            return self._of(self.outer[node].node)
        if isinstance(node.op, Constant):
            return plain_kind(node.op.value)
        inputs = [kind for value in node.inputs if (kind := self._known[value.node])]
        if not isinstance(node.op, Call) or node.op.is_required or len(inputs) < len(node.inputs):
            return None
        if not any(kind.type is np.ndarray for kind in inputs):
            return None  # The type of a Python number's power depends on its value.
        return _by_trial(node.op, inputs)


def _by_trial(call: Call, inputs: list[ArrayKind]) -> ArrayKind | None:
    """Ask NumPy, by making the call on arrays of one element."""
    kernel, name = call.kernel, call.kernel.operation
    if name == "reshape" and len(inputs) == 1 and not call.kwargs:
        shape = literal_shape(call)
        return None if shape is None else inputs[0]._replace(ndim=len(shape))
    keeps_order = kernel.keeps_order or (
        kernel.category is Category.ELEMENTWISE and not call.kwargs
    )
    if not (keeps_order or kernel.category is Category.REARRANGEMENT or name == "matmul"):
        return None
    samples = [
        np.ones((1,) * k.ndim, k.dtype) if k.type is np.ndarray else k.type(1) for k in inputs
    ]
    try:
        with np.errstate(all="ignore"):
            kind = plain_kind(call.on_inputs()(*samples))
    except Exception:
        return None
    has_literal_array = any(not isinstance(arg, Slot | int | float) for arg in call.args)
    is_c = all(k.is_c_contiguous for k in inputs) and (
        name == "expand_dims"
        or (
            keeps_order
            and "order" not in call.kwargs
            and (name == "concatenate" or not has_literal_array)
        )
    )
    return kind and kind._replace(
        is_c_contiguous=is_c and (name != "concatenate" or kind.ndim == 1)
    )


def literal_shape(call: Call) -> tuple[int, ...] | None:
    """The shape in `reshape(x, shape)` or `x.reshape(*shape)`, if it is made of plain integers."""
    if (
        call.kwargs
        or len(call.args) < 2
        or any(slots(call.args[1:]))
        or type(call.args[0]) is not Slot
    ):
        return None
    shape = fill(call.args[1:], ())
    if len(shape) == 1 and type(shape[0]) in (tuple, list):
        shape = shape[0]
    return tuple(shape) if all(type(size) is int for size in shape) else None
