"""How often a generated loop's control nodes would have fired, from as few counters as can be."""

from collections import Counter, defaultdict

from dataflow.analysis.frame_structure import Frame
from dataflow.graph.nodes import Cond, Graph, Node, While
from dataflow.ops.control import Enter, Exit, NextIteration, Primitive

_ENTRIES, _TESTS, _TRIPS = range(3)


def count_firings(
    frame: Frame, loop: Node, origin: dict[Node, Node]
) -> tuple[dict[Node, int], list[Counter[Node]]]:
    """A fusion's `counted_sides` and `firings`."""
    assert isinstance(loop.op, While)
    controls = defaultdict(list)
    for node in frame.nodes:
        if isinstance(node.op, Primitive) and not isinstance(node.op, Enter):
            controls[origin[node]].append(node)
    firings: list[Counter[Node]] = [Counter(frame.enters), Counter(), Counter()]
    for node in controls[loop]:
        is_exit, is_trip = isinstance(node.op, Exit), isinstance(node.op, NextIteration)
        firings[_ENTRIES if is_exit else _TRIPS if is_trip else _TESTS][node] = 1
    counted_sides: dict[Node, int] = {}

    def distribute(body: Graph, runs: dict[int, int]) -> None:
        """The body runs as often as this sum of counters, each with its sign."""
        for node, op in _branches(body):
            for counter, sign in runs.items():
                firings[counter].update(dict.fromkeys(controls[node], sign))
            if any(map(_branches, op.graphs)):
                # The shorter side is often a `break`, so counting it costs nothing.
                side = counted_sides[node] = int(len(op.graphs[1].body) <= len(op.graphs[0].body))
                counter = len(firings)
                firings.append(Counter())
                distribute(op.graphs[side], {counter: 1})
                distribute(op.graphs[1 - side], runs | {counter: -1})

    distribute(loop.op.test, {_TESTS: 1})
    distribute(loop.op.step, {_TRIPS: 1})
    return counted_sides, firings


def _branches(body: Graph) -> list[tuple[Node, Cond]]:
    return [(node, node.op) for node in body.body if isinstance(node.op, Cond)]
