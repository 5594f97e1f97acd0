"""Which frames can run at once."""

from collections import defaultdict

from dataflow.analysis.frame_structure import Frame, Structure, is_back_edge, token_inputs
from dataflow.analysis.regions import Region
from dataflow.frame_analysis import regions_of
from dataflow.graph.nodes import Graph, Node, Value
from dataflow.graph.traversal import topological_sort
from dataflow.ops.base import Token
from dataflow.ops.control import Exit

Decisions = frozenset[tuple[Value, int]]
"""The (predicate, side) pairs that must hold for a frame to run."""


def find_parallelizable_frames(graph: Graph) -> list[set[str]]:
    """Groups of two or more frames, by name, whose members can all run at once.

    A group holds frames of one parent and one wave: those that wait for no sibling, then those
    that wait only for the first wave, and so on. Groups are not barriers: a frame starts as
    soon as its own inputs are ready.
    """
    regions = regions_of(graph)
    structure = regions.structure
    structure.check()
    groups = []
    for parent in structure.root.walk():
        for wave in _waves(parent, structure):
            needs = {frame.name: _decisions(regions.of_loop[frame]) for frame in wave}
            groups += [group for group in _compatible_groups(needs) if len(group) > 1]
    return groups


def _waves(parent: Frame, structure: Structure) -> list[list[Frame]]:
    """A frame's children, by the length of the longest chain of siblings that leads to each."""
    # In this outline each child is one node, which takes all its Enters and gives all its Exits.
    outline = {node: Node(node.op, (), node.name, node.source) for node in parent.nodes}
    children: dict[Node, Frame] = {}
    for child in parent.children.values():
        whole = Node(Token(), (), child.name, child.enters[0].source)
        whole.inputs = tuple(Value(outline[enter]) for enter in child.enters)
        outline.update(dict.fromkeys(child.nodes_of(Exit), whole))
        children[whole] = child
    for node in parent.nodes:
        producers = [v.node for v in token_inputs(node) if not is_back_edge(v.node)]
        own = (p for p in producers if p in outline and structure.sends_to[p] is parent)
        outline[node].inputs = tuple(Value(outline[producer]) for producer in own)

    before: dict[Node, int] = {}
    waves = defaultdict(list)
    for node in topological_sort(children):
        before[node] = max((before[v.node] + (v.node in children) for v in node.inputs), default=0)
        if node in children:
            waves[before[node]].append(children[node])
    return [waves[index] for index in sorted(waves)]


def _decisions(region: Region) -> Decisions:
    return frozenset(outer.decision for outer in region.path if outer.decision)


def _compatible_groups(needs: dict[str, Decisions]) -> list[set[str]]:
    """Cover the frames with groups that hold no two from opposite sides of one branch."""
    groups: list[set[str]] = []
    covered: set[str] = set()
    for seed in needs:
        if seed in covered:
            continue
        group, taken = {seed}, set(needs[seed])
        for name, decisions in needs.items():
            if all((predicate, 1 - side) not in taken for predicate, side in decisions):
                group.add(name)
                taken |= decisions
        groups.append(group)
        covered |= group
    return groups
