"""`optimize`: one driver that applies small rules until none fires."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from dataflow.errors import GraphError
from dataflow.graph.nodes import Compound, Graph, Node, Value
from dataflow.graph.traversal import needed
from dataflow.graph.verifier import after_pass
from dataflow.ops.base import Constant, Parameter, Slot
from dataflow.ops.control import Primitive
from dataflow.ops.stopping import check_stop
from dataflow.passes import folding, reuse, selection, shapes
from dataflow.passes.editor import Editor, Replacement, Rule
from dataflow.passes.pruning import prune
from dataflow.values import nests
from dataflow.values.arrays import is_mutable, owner

PASSES: tuple[Rule, ...] = (
    shapes.drop_identity,
    folding.fold_constants,
    folding.take_constant_branch,
    folding.pass_constants_in,
    shapes.collapse_transposes,
    shapes.collapse_reshapes,
    shapes.cancel_squeeze,
    shapes.flatten_concatenations,
    reuse.hoist_invariants,
    selection.select_kernels,
    reuse.merge_common_subexpressions,
)

_KEEPING_STATE: tuple[Rule, ...] = (
    folding.fold_constants,
    folding.pass_constants_in,
    reuse.hoist_invariants,
    selection.select_kernels,
    reuse.merge_common_subexpressions,
)
"""The rules for a run with checkpoints. After them, a value has a key or can be computed again."""

FOLD_LIMIT = 4 << 20
_REWRITES_PER_NODE = 200

Debugger = Callable[[str, str, Node, Replacement], None]
"""Gets `"before"` or `"after"`, the rule's name, the node, and what the rule gave."""


class Size(NamedTuple):
    """How large a graph is."""

    ops: int
    constants: int
    values: int

    @classmethod
    def of(cls, graph: Graph) -> "Size":
        ops = [node.op for node in graph.nodes]
        constants = sum(isinstance(op, Constant) for op in ops)
        parameters = sum(isinstance(op, Parameter) for op in ops)
        return cls(len(ops) - constants - parameters, constants, sum(op.outputs for op in ops))


@dataclass(frozen=True)
class OptimizationReport:
    """What `optimize` did: the sizes before and after, and how often each rule fired."""

    before: Size
    after: Size
    fired: Counter[str]

    def __str__(self) -> str:
        sizes = zip(Size._fields, self.before, self.after, strict=True)
        lines = [", ".join(f"{name} {old:,} -> {new:,}" for name, old, new in sizes)]
        return "\n".join(lines + [f"  {rule}: {n:,}" for rule, n in self.fired.most_common()])


def optimize(
    graph: Graph,
    outputs: Sequence[Any] | None = None,
    passes: Iterable[Rule | str] | None = None,
    debugger: Debugger | None = None,
    *,
    fold_limit: int = FOLD_LIMIT,
) -> Graph:
    """A new graph with the same results, bit for bit. Its `report` says what was done.

    `outputs` are the indexes or keys of the parts of the result to keep; effects are always kept.
    `passes` are rules, or names from `PASSES`. Unused nodes go in any case. Folding makes no
    constant of more than `fold_limit` bytes.
    """
    if not isinstance(graph, Graph) or graph.signature is None:
        raise TypeError(f"Expected a graph from df.trace(fn, *args), not {type(graph).__name__}.")
    usual = _KEEPING_STATE if graph.is_numbered else PASSES
    rules = usual if passes is None else [_find_rule(rule) for rule in passes]
    general = graph if outputs is None else with_outputs(graph, _listed(outputs))
    assert general.signature is not None
    fired: Counter[str] = Counter()
    if any(isinstance(node.op, Primitive) for node in graph.body):
        # Any value there may be dead or in another frame, which no rule allows for.
        result = replace(general, body=list(general.body))
    else:
        editor = Editor(general, fold_limit)
        _Driver(editor, rules, debugger, fired).run(narrows=not graph.is_numbered)
        result, signature = editor.graph, general.signature
        constants = (node.op.value for node in result.nodes if isinstance(node.op, Constant))
        arrays = map(owner, filter(is_mutable, nests.leaves(list(constants))))
        result.signature = replace(signature, constant_memory={id(a): a for a in arrays})
        result.assumed = general.assumed | editor.kinds.assumed
        result.general = (general.general or general) if result.assumed else None
    result.report = OptimizationReport(Size.of(graph), Size.of(result), fired)
    return result


def _listed(outputs: Any) -> list[Any]:
    return [outputs] if isinstance(outputs, str | int | Value) else list(outputs)


def _find_rule(rule: Rule | str) -> Rule:
    known = {known.__name__: known for known in PASSES}
    if callable(rule) or rule in known:
        return rule if callable(rule) else known[rule]
    raise ValueError(f"There is no rule {rule!r}. Pass a function, or one of: {', '.join(known)}.")


def with_outputs(graph: Graph, outputs: Sequence[Any]) -> Graph:
    assert graph.signature is not None
    whole = graph.signature.result
    whole = whole if nests.is_nest(whole) else (whole,)
    by_key = {key: whole[key] for key in nests.keys(whole)}
    by_key |= dict(zip(getattr(whole, "_fields", ()), whole, strict=False))
    by_key |= {value: Slot(index) for index, value in enumerate(graph.results)}
    if missing := [key for key in outputs if key not in by_key]:
        raise ValueError(
            f"outputs must be a list of the result's indexes or keys, {list(nests.keys(whole))}, "
            f"and has {missing[0]!r}."
        )
    results: list[Value] = []

    def renumber(leaf: Any) -> Any:
        results.extend([graph.results[leaf.index]] if type(leaf) is Slot else [])
        return Slot(len(results) - 1) if type(leaf) is Slot else leaf

    parts = [nests.map_leaves(renumber, by_key[key]) for key in outputs]
    template = dict(zip(outputs, parts, strict=True)) if type(whole) is dict else tuple(parts)
    signature = replace(graph.signature, result=template)
    general = graph.general and with_outputs(graph.general, outputs)
    return replace(
        graph,
        body=needed(graph.body, results),
        results=results,
        signature=signature,
        general=general,
    )


class _Driver:
    def __init__(
        self, editor: Editor, rules: Sequence[Rule], debugger: Debugger | None, fired: Counter[str]
    ) -> None:
        self._editor = editor
        self._rules = [(getattr(rule, "__name__", repr(rule)), rule) for rule in rules]
        self._by_kind: dict[str, list[tuple[str, Rule]]] = {}
        self._debugger = debugger
        self._fired = fired
        self._fuel = _REWRITES_PER_NODE * len(editor.graph.nodes)

    def run(self, *, narrows: bool) -> None:
        while True:
            before = self._fired.total()
            self._sweep(self._editor.graph)
            after_pass("a sweep of the rules", self._editor.graph)
            if removed := prune(self._editor.graph, narrows=narrows):
                self._fired["remove_unused"] += removed
                after_pass("pruning", self._editor.graph)
            if self._fired.total() == before:
                return

    def _sweep(self, graph: Graph) -> None:
        """Visit a body in order. What a rule adds is visited next, so a chain takes one sweep."""
        editor = self._editor
        replaced: dict[Value, Value] = {}

        def current(value: Value) -> Value:
            while value in replaced:
                value = replaced[value]
            return value

        pending, graph.body = graph.body[::-1], []
        seen: dict[Any, Node] = {}
        while pending:
            check_stop()
            node = pending.pop()
            if replaced:
                node.inputs = tuple(map(current, node.inputs))
                node.after = tuple(map(current, node.after))
            if isinstance(node.op, Compound):
                self._sweep_inside(node, node.op)
            editor.node, editor.seen = node, seen
            values = self._apply_rules(node)
            if values is None:
                graph.body.append(node)
                continue
            if values == node.outputs:
                pending.append(node)
            else:
                replaced.update(zip(node.outputs, values, strict=True))
            pending += reversed(editor.added)
            editor.added = []
        graph.results = [current(value) for value in graph.results]

    def _sweep_inside(self, node: Node, op: Compound) -> None:
        captures = op.captures(node.inputs).items()
        for graph in op.graphs:
            self._editor.kinds.outer.update((graph.parameters[i], value) for i, value in captures)
            self._sweep(graph)

    def _rules_for(self, kind: str) -> list[tuple[str, Rule]]:
        if kind not in self._by_kind:
            op = kind.rpartition(".")[2]
            self._by_kind[kind] = [
                pair for pair in self._rules if op in getattr(pair[1], "ops", [op])
            ]
        return self._by_kind[kind]

    def _apply_rules(self, node: Node) -> list[Value] | None:
        for name, rule in self._rules_for(node.op.kind):
            if self._debugger:
                self._debugger("before", name, node, None)
            replacement = rule(node, self._editor)
            if self._debugger:
                self._debugger("after", name, node, replacement)
            if replacement is not None:
                return self._accept(name, node, replacement)
            self._editor.added.clear()
        return None

    def _accept(self, name: str, node: Node, replacement: Value | Sequence[Value]) -> list[Value]:
        values = [replacement] if isinstance(replacement, Value) else replacement
        if (
            not isinstance(values, list | tuple)
            or [*map(type, values)] != [Value] * node.op.outputs
        ):
            raise GraphError(
                f"The rule {name} gave {replacement!r} for {node}. A rule gives None, or one value "
                "for each of the node's outputs."
            )
        self._fired[name] += 1
        self._fuel -= 1
        if self._fuel < 0:
            raise GraphError(
                f"The rules never settle: {name} is still firing, on {node}. "
                "A rule must give None for the nodes that it has made."
            )
        return list(values)
