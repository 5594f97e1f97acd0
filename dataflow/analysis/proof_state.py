"""The state that must repeat for a loop to be proven endless, as any op may end it by an error.

An op's operands count, unless it is known not to raise on them. If it raises only for their types
and shapes, then only those count.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from dataflow.analysis.descriptions import variable_name
from dataflow.analysis.frame_structure import Frame, is_back_edge, is_loop_merge
from dataflow.analysis.loop_exits import Condition, dependencies, gates
from dataflow.analysis.number_types import (
    CONTAINERS,
    FIXED_SIZE,
    FLOATS,
    INTEGERS,
    NUMBERS,
    PYTHON_NUMBERS,
    NumberType,
    NumberTypes,
    is_tensor_arithmetic,
)
from dataflow.graph.nodes import Node
from dataflow.graph.traversal import reachable
from dataflow.ops.base import Call, Constant, Slot, slots
from dataflow.ops.control import Enter, Switch
from dataflow.ops.definitions import Category, Raising
from dataflow.ops.library import intrinsics, syntax
from dataflow.ops.library.table import COMPARISON_SYMBOLS

_CHECKS = syntax.BOUND, syntax.CELL_VALUE
"""These only pass a value on, but raise if there is none."""
_SAFE_ON_PYTHON_NUMBERS = frozenset(
    ["add", "sub", "mul", "neg", "pos", "abs", "python.truth", "python.not", "builtins.bool"]
)


@dataclass(frozen=True)
class ProofState:
    """What a proof must compare, and all that its loop's ending depends on."""

    variables: list[int]
    """The positions of those whose values count."""
    outlines: list[int]
    """Those of which only the type and the shape do."""
    invariants: list[int]
    """The positions, among the Enters, of those that count and that the loop writes into."""
    nodes: frozenset[Node]
    compares_identities: bool
    """It depends on whether two values are one object, which no digest shows."""


def find_proof_state(
    frame: Frame,
    condition: Condition,
    given: Mapping[Node, NumberType],
    errstate: Mapping[str, bool],
) -> ProofState:
    """`given` has the types of the variables and the invariants.

    `errstate` tells for each of `np.errstate`'s settings, and for each of its modes, whether that
    may raise.
    """
    inside = [node for inner in frame.walk() for node in inner.nodes]
    types, enters = NumberTypes(inside, given), set(frame.enters)
    values: list[Node] = [*condition.roots]
    outlined: list[Node] = []
    leaving = _on_the_way_out(frame, inside)
    for node in (node for node in inside if node not in leaving):
        if not isinstance(node.op, Call) or _never_raises(node, node.op, types):
            continue
        counted = _operands_that_count(node, node.op, types, _traps(node.op, errstate))
        values += [node] if counted is None else (node.inputs[i].node for i in slots(counted))
        outlined.append(node)

    def outlines_of(node: Node) -> Iterator[Node]:
        """A branch decides whether an op runs, and of which type the value after it is."""
        if node not in enters:
            is_switch = isinstance(node.op, Switch)
            values.extend([node.inputs[1].node] if is_switch else gates(node))
            operands = node.inputs[:1] if is_switch else node.inputs
            yield from (value.node for value in operands if not value.node.only_describes)

    needs_outline = reachable(outlined, outlines_of)
    relevant, written = dependencies(frame, values)
    variables = list(enumerate(condition.variables))
    return ProofState(
        variables=[index for index, merge in variables if merge in relevant],
        outlines=[i for i, merge in variables if merge in needs_outline and merge not in relevant],
        invariants=[
            i for i, x in enumerate(frame.enters) if x in given and not x.reads.isdisjoint(written)
        ],
        nodes=frozenset(relevant),
        compares_identities=any(map(_compares_identities, relevant.intersection(inside))),
    )


def _on_the_way_out(frame: Frame, inside: list[Node]) -> set[Node]:
    """The calls that make an error's message or a `return`'s value. They run only at the end."""

    def inputs(node: Node) -> list[Node]:
        return [value.node for value in node.inputs]

    def in_region(node: Node) -> list[Node]:
        return [] if isinstance(node.op, Switch | Enter) or is_loop_merge(node) else inputs(node)

    calls = [x for x in inside if isinstance(x.op, Call) and not x.calls(intrinsics.IDENTITY)]
    ends = [node for node in calls if node.calls(syntax.RAISE)]
    if frame.loop and frame.loop.is_plain:
        # The result is the one variable that has no name, and that no call reads.
        enters = set(frame.enters)
        read = reachable(calls, lambda node: () if node in enters else inputs(node))
        results = (x for x in frame.variables if not variable_name(x) and x not in read)
        ends += (node for merge in results for node in inputs(merge) if is_back_edge(node))
    return reachable(ends, in_region)


def _traps(call: Call, errstate: Mapping[str, bool]) -> bool:
    own = call.errstate or {}
    settings = "divide", "over", "under", "invalid"
    return any(errstate[own.get(name) or own.get("all") or name] for name in settings)


def _compares_identities(node: Node) -> bool:
    is_test = node.calls(syntax.IS) or node.calls(syntax.IS_NOT)
    return is_test and sum(not isinstance(value.node.op, Constant) for value in node.inputs) > 1


def _never_raises(node: Node, call: Call, types: NumberTypes) -> bool:
    kernel, name = call.kernel, call.kernel.operation
    operands = {types.of_argument(node, template) for template in call.args}
    if kernel in _CHECKS:
        return types.of_argument(node, call.args[0]) is not NumberType.OTHER
    if kernel.inert:
        return True  # What decides a `raise` is among the condition's roots.
    if kernel.module == "method" and name in ("container.append", "container.appendleft"):
        receiver = CONTAINERS.get(types.of_argument(node, call.args[0]))
        return hasattr(receiver, kernel.label) and len(call.args) == 2
    if kernel.module == "numpy":
        return (
            name == "append" and operands <= FIXED_SIZE and (len(call.args), call.kwargs) == (2, {})
        )
    if name in ("mod", "floordiv") and type(call.args[1]) is int and call.args[1]:
        return operands <= INTEGERS
    if name in COMPARISON_SYMBOLS:
        return operands <= PYTHON_NUMBERS
    if operands == {NumberType.LIST}:
        return name in ("add", "builtins.len")
    is_uniform = operands <= INTEGERS or operands <= {NumberType.COUNT, NumberType.FLOAT}
    return name in _SAFE_ON_PYTHON_NUMBERS and is_uniform


def _operands_that_count(
    node: Node, call: Call, types: NumberTypes, traps: bool
) -> list[Any] | None:
    """The arguments on whose values it depends whether a call raises. `None` for the whole call."""
    kernel, args = call.kernel, call.args
    operands = [types.of_argument(node, template) for template in args]
    if kernel in _CHECKS:
        return []
    if kernel.raising in (Raising.UNKNOWN, Raising.VALUES) or not args:
        return None
    options = [*call.kwargs.values()]
    if kernel.raising is Raising.OPTIONS and (len(args) > 1 or call.kwargs.keys() - {"axis"}):
        return None
    if kernel.raising is Raising.ADDITIONS and operands[0] in CONTAINERS:
        return [*args[1:], *options]
    if traps and (kernel.module.startswith("numpy") or not PYTHON_NUMBERS.issuperset(operands)):
        return None
    if kernel.module == "operator" and is_tensor_arithmetic(kernel.operation, operands):
        return [x for x, one in zip(args, operands, strict=True) if one is not NumberType.TENSOR]
    if kernel.raising is Raising.INDEX:
        if operands[0] not in FIXED_SIZE:
            return None
        is_stored_safely = len(args) == 3 and _fits(operands[2], operands[0])
        return [args[1], *options] if is_stored_safely else [*args[1:], *options]
    count = 1 if kernel.category is Category.REDUCTION else 2
    options += args[1 if kernel.raising is Raising.DIVISOR else count :]
    others = [arg for arg, one in zip(args, operands, strict=True) if one not in NUMBERS]
    if others and kernel.operation not in ("add", "sub"):
        return None
    # A Python integer may be too large for the other operand's type.
    is_comparison = kernel.operation in COMPARISON_SYMBOLS
    is_with_floats = not FLOATS.isdisjoint(operands) or kernel.operation == "builtins.float"
    unbounded = [
        arg
        for arg, one in zip(args, operands, strict=True)
        if one is NumberType.INT
        or (one is NumberType.COUNT and not (is_with_floats or is_comparison))
    ]
    return [*options, *others, *(arg for arg in unbounded if type(arg) is Slot)]


def _fits(item: NumberType, array: NumberType) -> bool:
    """Whether any number of one type can be stored in an array of the other."""
    if array is NumberType.NUMPY_FLOAT:
        return item in FLOATS or item is NumberType.NUMPY_INT64
    return item is array is NumberType.NUMPY_INT64
