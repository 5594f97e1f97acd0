"""Fuses runs of calls that could not overlap anyway into one generated function each."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

from dataflow.graph.nodes import Node, Value
from dataflow.graph.traversal import use_counts
from dataflow.ops.base import Call, Constant, Parameter
from dataflow.ops.control import Enter
from dataflow.ops.stopping import check_stop
from dataflow.scheduler.codegen.calls import Writer
from dataflow.scheduler.codegen.regions import MAX_LENGTH
from dataflow.scheduler.steps import FramePlan


def find_chains(order: list[Node], taken: Container[Node] = ()) -> list[list[Node]]:
    """Chains of two or more calls, given all nodes in topological order, but for those `taken`.

    Each call of a chain uses the one before it and waits for nothing else that is new, and only
    the last is used outside. So fusing a chain delays no other node.
    """
    by_tail: dict[Node, tuple[list[Node], set[Value]]] = {}
    users: dict[Node, list[Node]] = defaultdict(list)
    for node in order:
        check_stop()
        for value in node.dependencies:
            users[value.node].append(node)
        op = node.op
        if not isinstance(op, Call) or op.kernel.custom or op.kernel.is_async or node in taken:
            continue
        awaited = {value for value in node.dependencies if not _is_at_hand(value)}
        for value in node.inputs:
            chain, available = by_tail.get(value.node, ([], set()))
            if chain and len(chain) < MAX_LENGTH and awaited <= available:
                del by_tail[value.node]
                break
        else:
            chain, available = [], awaited
        chain.append(node)
        available.add(Value(node))
        by_tail[node] = chain, available
    pieces = (piece for chain, _ in by_tail.values() for piece in _cut(chain, users))
    return [piece for piece in pieces if len(piece) > 1]


def _is_at_hand(value: Value) -> bool:
    op = value.node.op
    return isinstance(op, Constant | Parameter) or (isinstance(op, Enter) and op.invariant)


def _cut(chain: list[Node], users: dict[Node, list[Node]]) -> Iterator[list[Node]]:
    position = {node: index for index, node in enumerate(chain)}
    end = len(chain)
    for index in reversed(range(len(chain) - 1)):
        if any(position.get(user, end) >= end for user in users[chain[index]]):
            yield chain[index + 1 : end]
            end = index + 1
    yield chain[:end]


def outside_inputs(chain: Sequence[Node]) -> list[Value]:
    members = set(chain)
    return list({v: None for node in chain for v in node.inputs if v.node not in members})


def _is_temporary(value: Value) -> bool:
    op = value.node.op
    return isinstance(op, Call) and op.in_order and not (op.light or value.node.source.variable)


def compile_calls(
    chain: Sequence[Node],
    results: Sequence[Value],
    caller: FramePlan | None = None,
    inputs: Sequence[Value] = (),
) -> Callable[..., Any]:
    """A function of a list, which it empties, and of the stop flag.

    The list holds the values of `inputs`, by default the chain's outside ones.
    """
    writer = Writer(chain)
    writer.table.caller, registers = caller, writer.registers
    registers.uses = use_counts(chain, results)
    given = inputs or outside_inputs(chain)
    targets = ", ".join(registers.place(value, registers.new()) for value in given)
    writer.temporaries.update(filter(_is_temporary, given))
    writer.line(f"[{targets}] = inputs")
    writer.line("inputs.clear()")
    writer.line("if stop: halt()")
    for node in chain:
        writer.call(node)
    writer.flush()
    writer.line(f"return ({writer.listing(results)})")
    return writer.compile("inputs, stop")
