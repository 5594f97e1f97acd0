"""`analyze_frames`: a graph's frames, what passes between them, and what could run at once."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from dataflow import events
from dataflow.analysis import frame_dependencies
from dataflow.analysis.descriptions import value_text
from dataflow.analysis.frame_dependencies import Reference
from dataflow.analysis.frame_structure import is_back_edge, token_inputs
from dataflow.analysis.regions import Region, Regions, is_users_op, shared_depth
from dataflow.graph.nodes import Graph, Value
from dataflow.logs.files import opened
from dataflow.logs.own import merged
from dataflow.ops.base import Constant
from dataflow.ops.control import Enter, Exit, Merge, Switch
from dataflow.passes.lowering import lower

DEEP = 5
_LISTED = 40

EventSource = str | os.PathLike[str] | Iterable[events.Event]


@dataclass
class FrameInfo:
    """What is known of one frame: its place, its ops, and the values that cross its border."""

    name: str
    kind: str
    """`root`, `loop` or `branch`."""
    parent: str | None
    depth: int
    source: str | None
    children: list[str]
    ops: list[str]
    """Its own kernels, without control ops and without those of the frames inside it."""
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)

    @property
    def ops_to_values(self) -> float:
        """Its ops, over the values that it holds: their results, and its inputs."""
        return len(self.ops) / max(len(self.ops) + len(self.inputs), 1)


class Tie(NamedTuple):
    """Why two frames cannot run at once."""

    value: str
    reason: str

    def __str__(self) -> str:
        return self.reason


def regions_of(graph: Graph) -> Regions:
    """The loops and branches of a graph that a caller has given."""
    if not isinstance(graph, Graph):
        raise TypeError(f"Expected a graph from df.trace(fn, *args), not {type(graph).__name__}.")
    return Regions(lower(graph).graph)


def analyze_frames(graph: Graph, log: EventSource | None = None) -> "FrameAnalysis":
    """Analyze a traced or hand-wired graph, even a malformed one.

    The critical path is weighted by op counts, or by the times in `log`, a path or some events.
    """
    return FrameAnalysis(regions_of(graph), None if log is None else _durations(log))


class FrameAnalysis:
    """The result of `analyze_frames`: a graph's frames, and how they depend on each other."""

    def __init__(self, regions: Regions, seconds: dict[str, float] | None) -> None:
        self._regions = regions
        self._by_name = {region.name: region for region in regions.root.walk()}
        self.frames = {name: _describe(region) for name, region in self._by_name.items()}
        """Every frame by name, parents first. The root is `<root>`."""
        self.root = self.frames[regions.root.name]
        self.frames_per_depth = dict(Counter(frame.depth for frame in self.frames.values()))
        self.max_depth = max(self.frames_per_depth)
        self.references: list[Reference] = list(frame_dependencies.find_references(regions))
        self.transitions = Counter(reference.kind for reference in self.references)
        self._fill_in_boundaries()

        needs = frame_dependencies.find_needs(regions)
        order, cycles = frame_dependencies.in_order(needs)
        self.dependencies = {r.name: {n.name for n in needed} for r, needed in needs.items()}
        """For each frame, the siblings that it waits for directly."""
        self.cycles = [[region.name for region in cycle] for cycle in cycles]
        loops = [region for region in self._by_name.values() if region.kind == "loop"]
        self.unbalanced = self._find_unbalanced(loops)
        self.isolated = self._find_isolated(loops)
        self.warnings = self._warn()

        if seconds is not None and loops and not any(loop.name in seconds for loop in loops):
            raise ValueError(
                f"The log has no finished loop of this graph, such as {loops[0].name}. "
                "Run the graph with log=PATH first."
            )
        self.unit = "ops" if seconds is None else "s"
        schedule = frame_dependencies.critical_path(
            regions.root,
            needs,
            order,
            measured=lambda region: (seconds or {}).get(region.name),
            own=lambda region: len(self.frames[region.name].ops) if seconds is None else 0,
        )
        self.critical_path = [region.name for region in schedule.path]
        self.work, self.critical_path_length = schedule.work, schedule.span
        self.speedup = schedule.work / schedule.span if schedule.span else 1.0
        """The most that parallel frames can gain, with enough cores."""

    @property
    def has_issues(self) -> bool:
        return bool(self.warnings)

    @property
    def is_malformed(self) -> bool:
        return bool(self.cycles or self._regions.structure.problems)

    def tie(self, first: str, second: str) -> Tie | None:
        """What keeps two frames from running at once. `None` if nothing does."""
        for name in (first, second):
            if name not in self._by_name:
                known = ", ".join(list(self.frames)[:_LISTED])
                raise ValueError(f"There is no frame {name!r}. The frames are: {known}.")
        one, other = sorted(
            (self._by_name[first], self._by_name[second]), key=lambda r: len(r.path)
        )
        depth = shared_depth(one, other)
        if depth == len(one.path):
            return Tie(other.name, f"{other.name} runs as part of {one.name}.")
        sides = [region.path[depth].decision for region in (one, other)]
        if sides[0] and sides[1] and sides[0][0] == sides[1][0]:
            test = sides[0][0].node
            value = value_text(test.inputs[0].node if test.op.kind == "builtins.bool" else test, 2)
            return Tie(value, f"{first} and {second} are on opposite sides of a branch on {value}.")
        return self._flow(one, other) or self._flow(other, one)

    def summary(self) -> str:
        count = len(self.frames)
        lines = [f"{count:,} frame{'s' * (count != 1)}, nested {self.max_depth} deep"]
        for frame in list(self.frames.values())[:_LISTED]:
            after = ", ".join(sorted(self.dependencies.get(frame.name, ()))[:5])
            facts = f"{frame.kind}, {len(frame.ops):,} ops"
            facts += f", {len(frame.inputs)} in, {len(frame.outputs)} out"
            lines.append(
                f"{'  ' * (frame.depth + 1)}{frame.name}: {facts}" + (after and f", after {after}")
            )
        if len(self.frames) > _LISTED:
            lines.append(f"  and {len(self.frames) - _LISTED:,} more")
        if self.critical_path:
            crossings = ", ".join(f"{count:,} {kind}" for kind, count in self.transitions.items())
            path = " -> ".join(self.critical_path[:_LISTED]) + " -> ..." * (
                len(self.critical_path) > _LISTED
            )
            lines += [
                f"References between frames: {crossings}",
                f"Critical path: {path} "
                f"({self.critical_path_length:.6g} of {self.work:.6g} {self.unit})",
                f"Parallel frames can give a speed-up of {self.speedup:.2f}",
            ]
        return "\n".join(lines + [f"Warning: {warning}" for warning in self.warnings])

    __str__ = summary

    def _fill_in_boundaries(self) -> None:
        graph = self._regions.graph
        self.root.inputs = [node.name for node in graph.parameters]
        self.root.outputs = [value_text(value.node, 1) for value in graph.results]
        for reference in self.references:
            source, target = (
                self.frames[reference.source_frame],
                self.frames[reference.target_frame],
            )
            if target.depth > source.depth:
                target.inputs.append(reference.value)
            elif target.depth < source.depth:
                source.outputs.append(reference.value)

    def _find_unbalanced(self, loops: list[Region]) -> dict[str, tuple[int, int]]:
        """(Enters, Exits) of the frames that have only one of the two. Invariants need no Exit."""
        counts = {
            region.name: (_count(region, Enter), _count(region, Exit))
            for region in [self._regions.root, *loops]
        }
        return {name: pair for name, pair in counts.items() if bool(pair[0]) != bool(pair[1])}

    def _find_isolated(self, loops: list[Region]) -> list[str]:
        """The loops that take only constants, and whose results nothing uses."""
        graph = self._regions.graph
        used = {v.node for node in graph.body for v in node.inputs} | {
            v.node for v in graph.results
        }
        return [
            loop.name
            for loop in loops
            if not any(
                node in used
                if isinstance(node.op, Exit)
                else not isinstance(node.inputs[0].node.op, Constant)
                for node in loop.nodes
                if isinstance(node.op, Enter | Exit)
            )
        ]

    def _warn(self) -> list[str]:
        warnings = list(self._regions.structure.problems)
        warnings += [f"These frames wait for each other: {' -> '.join(c)}." for c in self.cycles]
        warnings += [
            f"{name} is unbalanced: it has {enters} Enter and {exits} Exit ops."
            for name, (enters, exits) in self.unbalanced.items()
        ]
        warnings += [
            f"{name} is isolated: no value enters it or leaves it." for name in self.isolated
        ]
        if self.max_depth > DEEP:
            deepest = max(self.frames.values(), key=lambda frame: frame.depth)
            warnings.append(
                f"{deepest.name} is nested {deepest.depth} deep, which is more than {DEEP}."
            )
        return warnings

    def _flow(self, source: Region, target: Region) -> Tie | None:
        """Search back from one frame for a value of the other."""
        nodes = [node for region in target.walk() for node in region.nodes]
        pending = [
            (value, value not in node.inputs) for node in nodes for value in token_inputs(node)
        ]
        pending += [(v, False) for v, home in self._regions.of_value.items() if home is target]
        seen = {value for value, _ in pending}
        for value, is_order in pending:
            node = value.node
            if source in self._regions.of_value[value].path:
                name = _variable_behind(value)
                how = (
                    "comes after the writes and effects"
                    if is_order or name == "iteration"
                    else f"needs {name}, a result"
                )
                return Tie(name, f"{target.name} {how} of {source.name}.")
            for earlier in token_inputs(node):
                if earlier not in seen and not is_back_edge(earlier.node):
                    seen.add(earlier)
                    pending.append((earlier, is_order or earlier not in node.inputs))
        return None


def _variable_behind(value: Value) -> str:
    node = value.node
    while isinstance(node.op, Switch):
        node = node.inputs[0].node
    return node.op.variable or "iteration" if isinstance(node.op, Merge) else value_text(node, 1)


def _count(region: Region, kind: type) -> int:
    return sum(isinstance(node.op, kind) for node in region.nodes)


def _describe(region: Region) -> FrameInfo:
    return FrameInfo(
        name=region.name,
        kind=region.kind,
        parent=region.parent.name if region.parent else None,
        depth=len(region.path) - 1,
        source=str(region.source) if region.source else None,
        children=[child.name for child in region.children],
        ops=[node.name for node in region.nodes if is_users_op(node)],
    )


def _durations(log: EventSource) -> dict[str, float]:
    """The mean seconds that each frame took."""
    if isinstance(log, str | os.PathLike):
        with opened([os.fspath(log)]) as files:
            return _durations(event for _, event in merged(files))
    found: dict[str, list[Any]] = defaultdict(list)
    for event in log:
        if event.get("event") == events.FRAME_EXITED:
            found[event["frame"]].append(event["duration"])
    return {name: fmean(durations) for name, durations in found.items()}
