"""Rules about constants: fold calls on them, pass them into bodies, take their branches."""

import math
import re
from typing import Any

import numpy as np

from dataflow.graph.nodes import Compound, Cond, Node, Value
from dataflow.ops.base import Call, Constant, fill
from dataflow.ops.definitions import Category
from dataflow.ops.library import intrinsics
from dataflow.passes.editor import Editor, Replacement, only
from dataflow.values import nests
from dataflow.values.arrays import is_number
from dataflow.values.digest import size_in_bytes


def fold_constants(node: Node, editor: Editor) -> Replacement:
    """A pure call on constants becomes its result, unless it would raise, warn or be too large."""
    call = node.op
    if not isinstance(call, Call) or call.kernel.custom:
        return None
    if node.inputs and not isinstance(node.inputs[0].node.op, Constant):
        return None
    values = [op.value for value in node.inputs if isinstance(op := value.node.op, Constant)]
    if len(values) < len(node.inputs) or not (
        call.kernel is intrinsics.EXPECT or editor.is_free(node)
    ):
        return None
    try:
        elements = _most_elements(node, call, values)
        if elements is None or elements > editor.fold_limit:
            return None
        with np.errstate(all="raise"):
            result = call.on_inputs()(*values)
    except Exception:
        return None  # It raises when the graph runs, if that code is reached at all.
    is_data = all(leaf is None or _is_plain(leaf) for leaf in nests.leaves(result))
    if not is_data or type(result) is list or size_in_bytes(result) > editor.fold_limit:
        return None
    return editor.constant(result)


def _is_plain(value: Any) -> bool:
    return is_number(value) or (type(value) is np.ndarray and value.dtype.kind in "biufc")


def _is_risky(argument: Any) -> bool:
    """An empty array may have any shape, a complex one may warn, and a dtype may have any width."""
    if _is_plain(argument):
        return np.size(argument) == 0 or np.iscomplexobj(argument)
    if isinstance(argument, np.dtype):
        return argument.kind not in "biufc"
    return isinstance(argument, str) and bool(re.search(r"\d{3}|[,(]", argument))


def _most_elements(node: Node, call: Call, values: list[Any]) -> int | None:
    """A bound on the result's size that costs nothing to find. `None` if there is none."""
    name, category, args = node.operation, call.kernel.category, fill(call.args, values)
    if call.kernel is intrinsics.EXPECT or (name == "getitem" and type(args[0]) is tuple):
        return 0
    if not all(_is_plain(leaf) or type(leaf) is range for leaf in nests.leaves(values)):
        return None
    if any(map(_is_risky, nests.leaves((args, fill(dict(call.kwargs), values))))):
        return None
    if category is Category.ELEMENTWISE or name == "where":
        if not all(map(_is_plain, args)):
            return None
        if name in ("pow", "lshift") and type(args[0]) is type(args[1]) is int:
            return int(args[0].bit_length() * args[1]) if name == "pow" else args[1]
        return math.prod(np.broadcast_shapes(*map(np.shape, args)))
    if name in ("matmul", "dot") and all(np.ndim(arg) in (1, 2) for arg in args):
        return math.prod(np.shape(args[0])[:-1]) * math.prod(np.shape(args[1])[1:])
    if name == "getitem":
        return math.prod(np.size(leaf) for leaf in nests.leaves(args) if _is_plain(leaf))
    if category is Category.FILL:
        return math.prod(np.atleast_1d(args[0]).tolist())
    if not call.kernel.grows or (
        category is Category.FILL_LIKE and len(args) < 3 and "shape" not in call.kwargs
    ):
        return sum(len(x) if type(x) is range else np.size(x) for x in nests.leaves(args))
    return None


@only("While", "Cond")
def pass_constants_in(node: Node, editor: Editor) -> Replacement:
    """A body gets its own node for a constant that it captures, so that rules there can see it."""
    op = node.op
    if not isinstance(op, Compound):
        return None
    captures = op.captures(node.inputs).items()
    constants = {i: value.node for i, value in captures if isinstance(value.node.op, Constant)}
    changed = False
    for graph in op.graphs if constants else ():
        used = {v.node for inner in graph.body for v in inner.inputs} | {
            v.node for v in graph.results
        }
        for index, constant in constants.items():
            parameter = graph.parameters[index]
            if parameter in used and not parameter.reads:
                # The parameter itself becomes the constant, which spares rewiring its users.
                (graph.parameters[index],) = editor.copy_nodes([parameter], {})
                parameter.op, changed = constant.op, True
                editor.kinds.outer.pop(parameter, None)
                graph.body.insert(0, parameter)
    return node.outputs if changed else None


@only("Cond")
def take_constant_branch(node: Node, editor: Editor) -> Replacement:
    predicate = node.inputs[0].node.op if isinstance(node.op, Cond) else None
    if not (isinstance(node.op, Cond) and isinstance(predicate, Constant)):
        return None
    if not _is_plain(predicate.value) or np.size(predicate.value) != 1:
        return None
    branch = node.op.graphs[bool(predicate.value)]
    copies = dict(zip(map(Value, branch.parameters), node.inputs[1:], strict=True))
    for copy in editor.copy_nodes(branch.body, copies):
        if not isinstance(copy.op, Constant):
            copy.after += node.after
        editor.added.append(copy)
    return [copies[value] for value in branch.results]
