"""Describes a graph's loops in the user's terms, and finds them again in an edited program."""

import difflib
import itertools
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
    writes: bool = False
    """Whether it may change an object, so that doing it twice would show."""
    lines: tuple[str, ...] = ()
    """For a loop, the texts of the lines in it."""


def outline(bodies: Sequence[Graph], branches: tuple[str, ...] = ()) -> Iterator[Landmark]:
    """The landmarks of one frame, in program order."""
    for node in (node for body in bodies for node in body.body if node.keys):
        op, (key,), code = node.op, node.keys, node.source.code[:200]
        if isinstance(op, While):
            lines = {x.source.code[:200] for graph in op.graphs for x in graph.nodes} - {code, ""}
            names = variable_names(node)
            yield Landmark(key, LOOP, names, code, branches, bool(node.writes), (*sorted(lines),))
        elif isinstance(op, Cond):
            yield Landmark(key, op.kind, (), code, branches)
            yield from outline(op.graphs, (*branches, key))
            for port, output in output_keys(node):
                names = tuple(_name_of(side.results[port]) for side in op.graphs)
                yield Landmark(output, "Merge", names, code, (*branches, key))
        elif not isinstance(op, Constant):
            writes = bool(node.writes) and op.kind != "builtins.print"
            yield Landmark(key, op.kind, (node.source.variable,), code, branches, writes)


def read_outline(saved: list[Any]) -> list[Landmark]:
    rows: list[list[Any]] = [[tuple(x) if type(x) is list else x for x in row] for row in saved]
    return [Landmark(*row) for row in rows]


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

    The loops come first, and no statement is paired across one. What is left between equal
    statements is paired by weaker evidence, so an edited line counts as the same statement.
    """
    pairs: list[tuple[Landmark, Landmark]] = []
    ends = [(-1, -1), *_align_loops(old, new), (len(old), len(new))]
    for (a, c), (b, d) in itertools.pairwise(ends):
        sides = ([x for x in side if x.kind != LOOP] for side in (old[a + 1 : b], new[c + 1 : d]))
        pairs += _align(next(sides), next(sides), [(1, 2, 3), (1, 3), (1, 2), (1,)])
        pairs += zip(old[b : b + 1], new[d : d + 1], strict=True)
    return pairs


def _align_loops(old: Sequence[Landmark], new: Sequence[Landmark]) -> list[tuple[int, int]]:
    """The positions of the loops that belong together: the order-keeping pairs most alike."""
    before, after = ([i for i, x in enumerate(side) if x.kind == LOOP] for side in (old, new))
    if [old[i].lines for i in before] == [new[j].lines for j in after]:
        return [*zip(before, after, strict=True)]
    # The best total likeness of the first i old loops and the first j new ones.
    best = [[0.0] * (len(after) + 1) for _ in range(len(before) + 1)]
    for (i, a), (j, b) in itertools.product(enumerate(before), enumerate(after)):
        paired = best[i][j] + _likeness(old[a], new[b])
        best[i + 1][j + 1] = max(best[i + 1][j], best[i][j + 1], paired)
    pairs, i, j = [], len(before), len(after)
    while i and j:
        if best[i][j] == best[i][j - 1]:
            j -= 1
        elif best[i][j] == best[i - 1][j]:
            i -= 1
        else:
            i, j = i - 1, j - 1
            pairs.append((before[i], after[j]))
    return pairs[::-1]


def _likeness(old: Landmark, new: Landmark) -> float:
    """A loop's body tells most: two loops often share a header, and an edit often changes it."""
    kept = len({*old.lines} & {*new.lines}) / max(len(old.lines), 1)
    return 0.01 + 4 * kept + (old.code == new.code) + (old.names == new.names) / 2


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
