"""Writes the bodies of a generated loop: its calls and its branches.

A loop that holds others can be resumed at one of them, the *site* whose number is in the local
`at`. Until it has been reached, all other code is skipped.
"""

from collections.abc import Iterable, Sequence

from dataflow.analysis.redundancy import Redundancy
from dataflow.graph.nodes import Cond, Graph, Node, Value, While
from dataflow.graph.traversal import use_counts
from dataflow.ops.base import Call, Token
from dataflow.ops.library import intrinsics, syntax
from dataflow.scheduler.codegen.calls import Writer
from dataflow.scheduler.codegen.chains import outside_inputs
from dataflow.scheduler.codegen.regions import FusedRegion, Fusibility, RegionRule, find_regions


class BodyWriter(Writer):
    """The writer of a loop's calls and branches as Python source."""

    def __init__(self, nodes: Iterable[Node], sites: int, regions: RegionRule | None) -> None:
        super().__init__(nodes)
        self._region_rule = regions
        self._regions: dict[Node, FusedRegion] = {}
        self.sites_written = 0
        self.sites = sites
        self.is_inside_site = False
        self.counters: dict[tuple[Node, int], str] = {}
        """The locals that count the runs of a Cond node's side."""
        self._guard_end = -1
        self.memo, self.redundancy = "", Redundancy()
        """Those of the loop that is being written."""

    @property
    def may_be_skipped(self) -> bool:
        return self.sites_written < self.sites and not self.is_inside_site

    def statement(self, text: str) -> None:
        """Write a line that resuming skips."""
        if not self.may_be_skipped:
            self.line(text)
            return
        if self._guard_end != len(self.lines):
            self.line("if not at:")
        self.line(f"    {text}")
        self._guard_end = len(self.lines)

    def remembering(self, node: Node, text: str) -> str:
        found = self.redundancy
        if not (node in found.kept or node in found.repeats or node in found.repeats.values()):
            return text
        twins = [node, *(other for other, first in found.repeats.items() if first is node)]
        keep = "keep" if found.operands.isdisjoint(twins) else "keep_operand"
        key, memo = self.name_of(found.repeats.get(node, node)), self.memo
        if node in found.kept:
            return f"({memo}[{key}] if {key} in {memo} else {keep}({memo}, {key}, {text}))"
        if node in found.repeats:
            return f"(earlier.pop({key}) if {key} in earlier else {text})"
        return f"{keep}(earlier, {key}, {text})"

    def inner_loop(self, node: Node, op: While) -> None:
        raise NotImplementedError

    def enter(self, graph: Graph, names: Sequence[str], roots: Sequence[Value]) -> list[Node]:
        """Put a body's parameters in these places. Returns the nodes that are left to write."""
        nodes = [node for node in graph.body if not _is_implied(node)]
        self.registers.uses.update(uses := use_counts(nodes, roots))
        for region in find_regions(nodes, uses, self._fusibility) if self._region_rule else ():
            self._regions.update(dict.fromkeys(region.nodes, region))
        for parameter, name in zip(graph.parameters, names, strict=True):
            self.registers.place(Value(parameter), name)
        return nodes

    def body(self, nodes: list[Node]) -> None:
        """The last calls may be left pending."""
        remaining = iter(nodes)
        for node in remaining:
            op = node.op
            if region := self._regions.get(node):
                if node is region.nodes[-1]:
                    self._region(region)
            elif isinstance(op, While):
                self.inner_loop(node, op)
            elif isinstance(op, Cond):
                self._branch(node, op)
            elif isinstance(op, Call) and op.kernel is intrinsics.UNPACK and op.in_order:
                # Converted code takes every item, right after the call.
                self.unpack(node, [Value(next(remaining)) for _ in range(op.args[1])])
            else:
                self.call(node)

    def deliver(self, targets: Sequence[str], results: Sequence[Value]) -> None:
        """End a body by moving its results into these registers. An order token needs none."""
        self.flush()
        pairs = zip(targets, results, strict=True)
        moves = {name: self.find(v) for name, v in pairs if not isinstance(v.node.op, Token)}
        self.move([*moves], [*moves.values()])
        self.clear(name for name in self.registers.release(results) if name not in targets)

    def choose_targets(self, outputs: list[Value], spare: list[list[str]]) -> list[str]:
        """Registers for a compound's outputs, each out of its own `spare` ones if it can be."""
        registers, targets = self.registers, list[str]()
        wished = {registers.wishes.get(value) for value in outputs}
        for value, names in zip(outputs, spare, strict=True):
            options = [registers.wishes.get(value), *(n for n in names if n not in wished)]
            free = (n for n in options if n and n[0] == "r" and not registers.holders[n])
            targets.append(next((n for n in free if n not in targets), None) or registers.new())
        return targets

    def _fusibility(self, node: Node) -> Fusibility:
        assert self._region_rule is not None
        found = self.redundancy
        is_spared = node in found.kept or node in found.parts or node in found.repeats
        is_spared = is_spared or node in found.repeats.values()
        return Fusibility.NOTHING if is_spared else self._region_rule(node)

    def _region(self, region: FusedRegion) -> None:
        self.flush()
        members, inputs = set(region.nodes), self.listing(outside_inputs(region.nodes))
        reads = [
            value for node in region.nodes for value in node.inputs if value.node not in members
        ]
        call = f"task.regions.run_region({self.name_of(region)}, plan, [{inputs}], stop)"
        self.bind(region.nodes[-1], reads, call)

    def _branch(self, node: Node, op: Cond) -> None:
        registers = self.registers
        ports = [value.port for value in node.outputs if registers.uses[value]]
        is_plain = not self._region_rule or all(
            x.op.light for g in op.graphs for x in g.body if isinstance(x.op, Call)
        )
        if len(ports) == 1 and is_plain and self.conditional(node, op.graphs, ports[0]):
            return
        taken, freed = self.condition(node, node.inputs[0])
        names = [self.find(value) for value in node.inputs[1:]]
        freed += registers.release(node.inputs[1:])
        outputs = [Value(node, port) for port in ports]
        given = {p: name for g in op.graphs for p, name in zip(g.parameters, names, strict=True)}
        targets = self.choose_targets(
            outputs, [[given.get(g.results[p].node, "") for g in op.graphs] for p in ports]
        )
        holders, light, unchecked = registers.holders, self.light, [self.unchecked]
        is_guarded = self.may_be_skipped
        for side in (1, 0):
            header, first_site = len(self.lines), self.sites_written + 1
            self.line("")
            self.depth += 1
            registers.holders, self.light, self.unchecked = holders.copy(), set(light), unchecked[0]
            results = [op.graphs[side].results[port] for port in ports]
            registers.wish(results, targets)
            nodes = self.enter(op.graphs[side], names, results)
            self.line("pass")
            if counter := self.counters.get((node, side)):
                self.statement(f"{counter} += 1")
            self.clear(name for name in freed if name not in targets)
            self.body(nodes)
            self.deliver(targets, results)
            self.depth -= 1
            unchecked.append(self.unchecked)
            self.lines[header] += _header(side, taken, is_guarded, first_site, self.sites_written)
            if self.lines[header + 2 :]:
                del self.lines[header + 1]
            elif not side:
                del self.lines[header:]
            self._guard_end = -1
        registers.holders, self.light, self.unchecked = holders, light - {*targets}, max(unchecked)
        for value, name in zip(outputs, targets, strict=True):
            registers.place(value, name)


def _header(side: int, taken: str, is_guarded: bool, first_site: int, last_site: int) -> str:
    if not is_guarded:
        return f"if {taken}:" if side else "else:"
    resumes_here = f"{first_site} <= at <= {last_site}" if first_site <= last_site else "False"
    return f"if {resumes_here} if at else {taken}:" if side else f"elif not at or {resumes_here}:"


def _is_implied(node: Node) -> bool:
    """Notes, and the ops of a `for` loop's cursor, are written as part of the loop itself."""
    return node.only_describes or node.calls(syntax.ADVANCE) or node.calls(syntax.CURRENT)
