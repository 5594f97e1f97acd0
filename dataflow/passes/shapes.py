"""Rules that shorten chains of shape ops. Each fires only on a value proven to be a plain array."""

from typing import Any

import numpy as np

from dataflow.analysis.array_kinds import literal_shape
from dataflow.graph.nodes import Node, Value
from dataflow.ops.base import Call, Slot, fill
from dataflow.ops.library import intrinsics
from dataflow.passes.editor import Editor, Replacement, only

_MAX_CONCATENATED = 64
_TRANSPOSES = ("transpose", "T", "swapaxes")


@only("identity", "asarray", *_TRANSPOSES)
def drop_identity(node: Node, editor: Editor) -> Replacement:
    """An identity goes, and so do `asarray` of an array and a transpose that moves no axis."""
    name = node.operation
    if name not in ("dataflow.identity", "asarray", *_TRANSPOSES) or not _is_free_unary(
        node, editor
    ):
        return None
    assert isinstance(node.op, Call)
    (value,) = node.inputs
    if name in _TRANSPOSES:
        order = _permutation(node, editor)
        return value if order is not None and order == sorted(order) else None
    if len(node.op.args) > 1 or node.op.kwargs:
        return None
    is_identity = node.op.kernel is intrinsics.IDENTITY or (
        name == "asarray" and editor.kinds.array(value)
    )
    return value if is_identity else None


@only(*_TRANSPOSES)
def collapse_transposes(node: Node, editor: Editor) -> Replacement:
    inner = _inner(node, _TRANSPOSES, _TRANSPOSES, editor)
    first, second = (
        (_permutation(inner, editor), _permutation(node, editor)) if inner else (None, None)
    )
    if inner is None or first is None or second is None:
        return None
    return editor.call(np.transpose, inner.inputs[0], tuple(first[axis] for axis in second))


@only("reshape")
def collapse_reshapes(node: Node, editor: Editor) -> Replacement:
    """Only in C order: otherwise one reshape may give a view where two give a copy."""
    inner = _inner(node, ("reshape",), ("reshape",), editor)
    if inner is None or not (isinstance(node.op, Call) and isinstance(inner.op, Call)):
        return None
    kind, shape = editor.kinds.array(inner.inputs[0]), literal_shape(node.op)
    if not (kind and kind.is_c_contiguous) or shape is None or literal_shape(inner.op) is None:
        return None
    return editor.call(np.reshape, inner.inputs[0], shape)


@only("squeeze")
def cancel_squeeze(node: Node, editor: Editor) -> Replacement:
    inner = _inner(node, ("squeeze",), ("expand_dims",), editor)
    kind = inner and editor.kinds.array(inner.inputs[0])
    # Adding an axis is a reshape, which may change the strides of another layout.
    if inner is None or not (kind and kind.is_c_contiguous):
        return None
    added, removed = (editor.arguments(n).get("axis") for n in (inner, node))
    if type(added) is not int or not -kind.ndim - 1 <= added <= kind.ndim:
        return None
    if removed is None:
        return editor.call(np.squeeze, inner.inputs[0])
    is_same = type(removed) is int and removed in (
        added % (kind.ndim + 1),
        added % -(kind.ndim + 1) or -kind.ndim - 1,
    )
    return inner.inputs[0] if is_same else None


@only("concatenate")
def flatten_concatenations(node: Node, editor: Editor) -> Replacement:
    """Only for one dtype and C order: two steps may promote or lay out differently from one."""
    outer = _concatenation(node, editor)
    if outer is None:
        return None
    axis, parts = outer
    flat: list[Value] = []
    for part in parts:
        inner = _concatenation(part.node, editor)
        flat += inner[1] if inner and inner[0] == axis else [part]
    if flat == parts or len(flat) > _MAX_CONCATENATED:
        return None
    kind, *others = {editor.kinds.array(part) for part in flat}
    if others or not (kind and kind.is_c_contiguous):
        return None
    return editor.call(np.concatenate, flat, axis=axis)


def _concatenation(node: Node, editor: Editor) -> tuple[int, list[Value]] | None:
    if node.operation != "concatenate" or not editor.is_free(node):
        return None
    arguments = editor.arguments(node)
    parts, axis = arguments.pop("arrays"), arguments.pop("axis", 0)
    if arguments or type(axis) is not int or type(parts) not in (list, tuple):
        return None
    return (axis, list(parts)) if all(type(part) is Value for part in parts) else None


def _is_free_unary(node: Node, editor: Editor) -> bool:
    assert isinstance(node.op, Call)
    takes_first = bool(node.op.args) and type(node.op.args[0]) is Slot
    return takes_first and len(node.inputs) == 1 and editor.is_free(node)


def _inner(
    node: Node, names: tuple[str, ...], inner_names: tuple[str, ...], editor: Editor
) -> Node | None:
    """The call that gives this one its operand, if both have the right names and can be moved."""
    if node.operation not in names or not _is_free_unary(node, editor):
        return None
    inner = node.inputs[0].node
    return inner if inner.operation in inner_names and _is_free_unary(inner, editor) else None


def _permutation(node: Node, editor: Editor) -> list[int] | None:
    """Where each axis of a transpose's result comes from. NumPy itself reads the arguments."""
    kind = editor.kinds.array(node.inputs[0])
    if kind is None or not isinstance(node.op, Call):
        return None
    numbered: Any = np.empty((0, *range(1, kind.ndim))) if kind.ndim < 12 else None
    try:
        return list(
            node.op.function(
                *fill(node.op.args, [numbered]), **fill(dict(node.op.kwargs), ())
            ).shape
        )
    except Exception:
        return None
