"""Describes a graph's loops in the user's terms, and finds them again in an edited program."""

import difflib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from dataflow.graph.builder import unique
from dataflow.graph.nodes import Cond, Graph, Node, Value, While
from dataflow.ops.base import Constant
from dataflow.passes.numbering import output_keys

LOOP = "While"


class Landmark(NamedTuple):
    """One node of a frame, or one output of a branch, by what outlasts an edit elsewhere."""

    key: str
    kind: str
    names: tuple[str, ...]
    """The variable that it is assigned to. For a loop, its variables."""
    code: str
    """The text of its line."""
    branches: tuple[str, ...]
    """The keys of the branches that it is in."""


def outline(bodies: Sequence[Graph], branches: tuple[str, ...] = ()) -> Iterator[Landmark]:
    """The landmarks of one frame, in program order."""
    for node in (node for body in bodies for node in body.body if node.keys):
        op, (key,), code = node.op, node.keys, node.source.code[:200]
        if isinstance(op, While):
            yield Landmark(key, LOOP, variable_names(node), code, branches)
        elif isinstance(op, Cond):
            yield Landmark(key, op.kind, (), code, branches)
            yield from outline(op.graphs, (*branches, key))
            for port, output in output_keys(node):
                names = tuple(_name_of(side.results[port]) for side in op.graphs)
                yield Landmark(output, "Merge", names, code, (*branches, key))
        elif not isinstance(op, Constant):
            yield Landmark(key, op.kind, (node.source.variable,), code, branches)


def read_outline(saved: list[Any]) -> list[Landmark]:
    return [Landmark(a, b, tuple(names), c, tuple(around)) for a, b, names, c, around in saved]


def variable_names(loop: Node) -> tuple[str, ...]:
    """Those that the library added start with a dot. Theirs lose the line numbers in them."""
    op = loop.op
    assert isinstance(op, While)
    taken: Counter[str] = Counter()
    names = (
        op.variables[port] or "." + "".join(filter(str.isalpha, op.step.parameters[port].name))
        for port, _ in output_keys(loop)
    )
    return tuple(unique(name, taken) for name in names)


def align(old: Sequence[Landmark], new: Sequence[Landmark]) -> list[tuple[Landmark, Landmark]]:
    """Pair the landmarks of two versions of a frame, as a diff does lines.

    What is left between the equal ones is paired by weaker evidence, so an edited line counts as
    the same statement.
    """
    return [*_align(old, new, [(1, 2, 3), (1, 3), (1, 2), (1,)])]


def _align(
    old: Sequence[Landmark], new: Sequence[Landmark], evidence: list[tuple[int, ...]]
) -> Iterator[tuple[Landmark, Landmark]]:
    before, after = ([tuple(x[i] for i in evidence[0]) for x in side] for side in (old, new))
    if before == after:
        yield from zip(old, new, strict=True)
        return
    for tag, a, b, c, d in difflib.SequenceMatcher(None, before, after, False).get_opcodes():
        if tag == "equal":
            yield from zip(old[a:b], new[c:d], strict=True)
        elif tag == "replace" and evidence[1:]:
            yield from _align(old[a:b], new[c:d], evidence[1:])


def _name_of(value: Value) -> str:
    node = value.node
    return "" if isinstance(node.op, Constant) else node.source.variable or node.op.kind
