"""A frame in the user's terms, as strict JSON: what its `frame.entered` event says of it."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from dataflow.analysis.frame_structure import Frame, is_back_edge, is_loop_merge
from dataflow.analysis.loop_exits import Condition
from dataflow.analysis.predicates import MEASURED_BY, measured, relation_of, side_texts
from dataflow.analysis.tensor_use import meaning_of
from dataflow.graph.nodes import Node
from dataflow.graph.traversal import reachable
from dataflow.ops.base import Call, Constant, Parameter, Slot, Verbatim, fill
from dataflow.ops.control import Enter, Exit, Merge, Switch
from dataflow.ops.definitions import ResultKind
from dataflow.ops.library import intrinsics, syntax
from dataflow.ops.library.table import comparison_symbol
from dataflow.values.arrays import is_number

MAX_LISTED = 32
_MAX_LOGIC_DEPTH = 8

_PIECEWISE = (
    *("mod", "floordiv", "and", "minimum", "maximum", "clamp", "clip"),
    *("builtins.min", "builtins.max"),
)
_CONNECTIVES = {
    **dict.fromkeys(["and", "logical_and"], "and"),
    **dict.fromkeys(["or", "logical_or"], "or"),
    **dict.fromkeys(["invert", "logical_not", "python.not"], "not"),
    **{f"{module}{name}": name for module in ("", "builtins.") for name in ("any", "all")},
}
_KEEP_TRUTH = ("asarray", "builtins.bool", "item", "python.truth")


def describe(frame: Frame, condition: Condition | None) -> dict[str, Any]:
    loop, parent = frame.loop, frame.parent
    assert loop is not None and parent is not None
    siblings = (other.name for other in parent.children.values() if other is not frame)
    description = {
        "kind": loop.kind,
        "source": str(loop.source),
        "code": loop.source.code[:120],
        "depth": frame.depth,
        "parent": parent.name or None,
        "children": [child.name for child in frame.children.values()][:8],
        "siblings": [name for _, name in zip(range(8), siblings, strict=False)],
        "bounded": loop.is_bounded,
    }
    if condition is None:
        return description
    watched = [condition.variables[index] for index in condition.watched]
    return description | {
        "effects": [*dict.fromkeys(node.text for node in condition.effects)][:8],
        "watched": [*_names(watched), *_captured_names(condition)][:MAX_LISTED],
        "accumulators": _names([merge for merge in watched if _accumulates(merge)]),
        "thresholds": _thresholds(frame, condition),
        "tests": [_describe_comparison(node, condition) for node in condition.comparisons],
        "logic": _logic(condition.node.inputs[0].node, condition, 0),
        "references": _references(frame, condition),
    }


def changeable_invariants(frame: Frame) -> dict[int, str]:
    """The variables that a loop never assigns and may yet change, as with `out=x` or `self.x = y`.

    Their names, by their position among its Enters.
    """
    inside = [node for inner in frame.walk() for node in inner.nodes]
    written = frozenset[int]().union(*(node.writes for node in inside))
    holders = {
        _behind(node.inputs[0].node)
        for node in inside
        if isinstance(node.op, Call) and node.op.kernel.unknown and node.inputs
        if node.op.kernel.method or node.op.kernel.attribute
    }
    found = {}
    for index, enter in enumerate(frame.enters):
        origin = _behind(enter)
        is_invariant = isinstance(enter.op, Enter) and enter.op.invariant
        if is_invariant and (enter.reads & written or origin in holders):
            found[index] = _assigned_name(origin) or variable_name(origin) or ""
    return {index: name for index, name in found.items() if name}


def _behind(node: Node) -> Node:
    """The op that made a value, before it entered any loop or branch."""
    while isinstance(node.op, Enter | Switch):
        node = node.inputs[0].node
    return node


def _assigned_name(origin: Node) -> str:
    return origin.name if isinstance(origin.op, Parameter) else origin.source.variable


def variable_name(merge: Node) -> str | None:
    return merge.op.variable if isinstance(merge.op, Merge) else None


def _names(merges: list[Node]) -> list[str]:
    return list(filter(None, map(variable_name, merges)))[:MAX_LISTED]


def _captured_names(condition: Condition) -> Iterator[str]:
    """Variables that a closure shares live in cells, which enter the frame as invariants."""
    for node in map(_behind, condition.written_invariants):
        if isinstance(node.op, Call) and node.op.kernel is syntax.NEW_CELL:
            yield from node.op.args


def _accumulates(merge: Node) -> bool:
    """Whether the variable's next value is its present one plus or minus a step."""
    update = next(value.node for value in merge.inputs if is_back_edge(value.node)).inputs[0].node
    return meaning_of(update) in ("add", "sub") and any(
        isinstance(value.node.op, Switch) and value.node.inputs[0].node is merge
        for value in update.inputs
    )


def _thresholds(frame: Frame, condition: Condition) -> dict[str, list[float]]:
    """The numbers at which the step treats a variable differently, as in `k < 100` or `k % 100`."""
    found: dict[str, list[float]] = {}
    for node in frame.nodes:
        if not isinstance(node.op, Call) or node in condition.comparisons:
            continue
        if not (comparison_symbol(node.op.kernel) or meaning_of(node) in _PIECEWISE):
            continue
        sides = fill(node.op.args, [_behind(value.node) for value in node.inputs])
        values: Any = (getattr(x.op, "value", None) if type(x) is Node else x for x in sides)
        reals = (x.item() if isinstance(x, np.generic) else x for x in values if _is_real(x))
        numbers = [float(x) for x in reals if 0 < abs(x) < 1e300]
        for name in filter(None, (_shifted_variable(x) for x in sides if type(x) is Node)):
            found[name] = [*dict.fromkeys(found.get(name, []) + numbers)][:8]
    return dict([(name, numbers) for name, numbers in found.items() if numbers][:MAX_LISTED])


def _is_real(value: Any) -> bool:
    return isinstance(value, int | float | np.integer | np.floating)


def _shifted_variable(node: Node) -> str | None:
    """The variable in `k`, `k + 1`, `abs(k)` or `state[0]`."""
    if meaning_of(node) in ("add", "sub", "abs") and node.inputs:
        node = _behind(node.inputs[0].node)
    key = node.op.args[-1] if isinstance(node.op, Call) and node.op.args else None
    if node.operation == "getitem" and node.inputs and type(key) in (int, str):
        source = _behind(node.inputs[0].node)
        is_unpacked = source.calls(intrinsics.UNPACK) and source.inputs
        holder = variable_name(_behind(source.inputs[0].node) if is_unpacked else source)
        return holder and f"{holder}[{key!r}]"
    return variable_name(node)


def _describe_comparison(node: Node, condition: Condition) -> dict[str, Any]:
    assert isinstance(node.op, Call)
    relation, sides = relation_of(node)
    symbol = MEASURED_BY.get(relation, relation)
    if syntax.is_note(node.op.kernel):
        left, right, names = fill(node.op.args[0], ())
        variables = [name for name in _names(condition.variables) if name in names]
        return {"left": left, "op": symbol, "right": right, "variables": variables}
    operands = [node.inputs[side.index].node for side in sides if type(side) is Slot]
    feeding = reachable(
        operands, lambda n: (value.node for value in n.inputs if isinstance(n.op, Call))
    )
    left, right = side_texts(relation, [_argument_text(side, node, 2) for side in sides])
    return {
        "left": left,
        "op": symbol,
        "right": "max_iterations" if node.op.kernel is intrinsics.UNDER_CAP else right,
        "variables": _names([merge for merge in condition.variables if merge in feeding]),
    }


def _argument_text(argument: Any, call: Node, depth: int) -> str:
    if type(argument) is Slot:
        return value_text(call.inputs[argument.index].node, depth)
    if type(argument) is Verbatim or not is_number(argument):
        return "..."
    return f"{argument:g}" if isinstance(argument, float) else _whole_text(argument)


def _whole_text(number: Any) -> str:
    return "..." if type(number) is int and number.bit_length() > 200 else str(number)


def value_text(node: Node, depth: int) -> str:
    """A short expression for a value, such as `norm(b - ...)`."""
    op = node.op
    if isinstance(op, Merge):
        return op.variable or ("iteration" if is_loop_merge(node) else _branch_text(node))
    if isinstance(op, Enter | Switch):
        return value_text(node.inputs[0].node, min(depth, 1))
    if isinstance(op, Constant):
        return _argument_text(op.value, node, 0)
    if not isinstance(op, Call):
        return f"{_frame_left(node).rpartition('/')[2]}(...)" if _frame_left(node) else node.name
    if node.source.variable:
        return node.source.variable
    if op.kernel is syntax.CURSOR:
        return f"the items of `{node.text}`"
    if op.kernel is intrinsics.COMMON_LENGTH:
        return "len(xs)"
    if op.kernel is syntax.NEW_CELL and op.args:
        return str(op.args[0])
    if op.kernel.result is ResultKind.OUTSIDE and op.kernel.attribute:
        is_closure = op.kernel.attribute == "cell_contents"
        return (is_closure and node.source.expression) or op.kernel.attribute
    if op.in_order and node.source.expression:
        return node.source.expression
    if not depth:
        return "..."
    if op.kernel is intrinsics.IDENTITY and node.inputs:
        return value_text(node.inputs[0].node, depth - 1)
    args = [_argument_text(argument, node, depth - 1) for argument in op.args[:3]]
    if op.kernel.operator:
        return op.kernel.operator.format(*(f"({a})" if " " in a else a for a in args))
    return f"{op.kernel.label}({', '.join(args)})"


def _branch_text(merge: Node) -> str:
    """The variable that a side of a branch has assigned, or else the branch's line."""
    names = (_assigned_name(_behind(value.node)) for value in merge.inputs)
    return next(filter(None, names), f"the result of the branch at line {merge.source.line}")


def _frame_left(node: Node) -> str:
    """For the Exit of a traced loop, that loop's frame: lowering names the one after the other."""
    return node.name.rpartition("/")[0] if isinstance(node.op, Exit) else ""


def _logic(node: Node, condition: Condition, depth: int) -> Any:
    """A comparison's index, `[connective, *operands]`, or `None` for anything else."""
    if isinstance(node.op, Call) and node.op.kernel is syntax.CONTINUES:
        logic, is_capped = fill(node.op.args[0], ()), condition.wanted is not None
        return ["and", logic, len(condition.comparisons) - 1] if is_capped else logic
    operands = (_logic(value.node, condition, depth + 1) for value in node.inputs)
    if node in condition.comparisons:
        index = condition.comparisons.index(node)
        if found := measured(node):
            return found[0].logic(index)
        is_cap = isinstance(node.op, Call) and node.op.kernel is intrinsics.UNDER_CAP
        return ["and", next(operands), index] if is_cap else index
    if meaning_of(node) in _KEEP_TRUTH:
        return next(operands, None)
    connective = _CONNECTIVES.get(meaning_of(node))
    return [connective, *operands] if connective and depth < _MAX_LOGIC_DEPTH else None


def _references(frame: Frame, condition: Condition) -> list[dict[str, Any]]:
    """The values that enter from outside, and the frames that they come from."""
    assert frame.parent is not None
    carried = {value.node: merge for merge in condition.variables for value in merge.inputs}
    references = []
    for enter in frame.enters[:MAX_LISTED]:
        source = enter.inputs[0].node
        if isinstance(source.op, Constant):
            continue
        references.append(
            {
                "value": "its result" if isinstance(source.op, Exit) else value_text(source, 1),
                "frame": _frame_left(source) or frame.parent.name or None,
                "variable": variable_name(carried[enter]) if enter in carried else None,
            }
        )
    return references
