"""Carries the running loops of a checkpoint over to an edited program, for `allow_changes`.

A loop takes its variables by name. An iteration that had begun, as one that holds a running inner
loop has, goes on where it was: the statements that were done are found in the new code, and are not
run again.
"""

import functools
from collections.abc import Container, Iterator, Mapping
from typing import Any

from dataflow.errors import FormatError
from dataflow.graph.nodes import OUTSIDE, Compound, For, Graph, Node, Value, While
from dataflow.ops.base import Call, Constant, Parameter
from dataflow.ops.definitions import ResultKind
from dataflow.ops.library import syntax
from dataflow.passes.numbering import output_keys
from dataflow.scheduler.state.run_state import Gone, Iterations, RunState
from dataflow.storage.checkpoints.outlines import LOOP, Landmark, align, outline
from dataflow.values.abstract_types import is_immutable
from dataflow.values.python_types import skip

_COUNTERS = (".count", ".counter")
_FLAGS = (".", ".iterates", ".stops", ".returned", ".result", ".ended")
"""The library's own variables that may start anew in any iteration."""


class Untranslatable(FormatError):
    """Says why a checkpoint does not fit the edited program."""


class Translation:
    """From one checkpoint to one graph. The states that it gives have parts in place of values.

    `outlines` are the checkpoint's: of its running loops by their keys, and of the root by `""`.
    `rebound` are the globals and attributes that the run had assigned to.
    """

    def __init__(
        self, graph: Graph, outlines: Mapping[str, list[Landmark]], rebound: Container[str]
    ) -> None:
        self._graph, self._outlines, self._rebound = graph, outlines, rebound
        self.nodes = {node.keys[0]: node for node in graph.nodes if node.keys}
        self.old_keys: dict[str, str] = {}
        """The checkpoint's key for each loop that it was found for."""

    def outermost(self, root: RunState) -> dict[str, Iterations]:
        """The loops that were running. One that had not begun simply starts again."""
        started = {
            key: loop
            for key, loop in root.loops.items()
            if any(number or state.has_begun for number, state in loop.items())
        }
        loops = [x for x in outline([self._graph]) if x.kind == LOOP]
        pairs = align(self._outlines[""], loops)
        return self._loops(RunState(values=root.values, loops=started), self._outlines[""], pairs)

    def _loops(
        self, parent: RunState, old: list[Landmark], pairs: list[tuple[Landmark, Landmark]]
    ) -> dict[str, Iterations]:
        found = {before.key: (before, after) for before, after in pairs}
        for key in parent.loops.keys() - found.keys():
            code = next((f"`{x.code}`" for x in old if x.key == key), "that was wired by hand")
            raise Untranslatable(f"the loop {code} was running, and cannot be found in this code")
        return {found[k][1].key: self._loop(*found[k], x, parent) for k, x in parent.loops.items()}

    def _loop(self, old: Landmark, new: Landmark, saved: Iterations, outer: RunState) -> Iterations:
        node, first = self.nodes[new.key], min(saved)
        assert isinstance(node.op, While)
        self.old_keys[new.key] = old.key
        landmarks, variables = [*outline(node.op.graphs)], dict(_same_variables(old, new))
        pairs = align(self._outlines[old.key], landmarks)
        keys = {old.key: new.key} | variables | {before.key: after.key for before, after in pairs}
        for before, after in (pair for pair in pairs if pair[0].kind == LOOP):
            keys.update(_same_variables(before, after))
        gone = [x for x in self._outlines[old.key] if x.key not in keys]
        item_tests = _item_tests(self._outlines[old.key])
        iterations = {}
        for number, state in saved.items():
            if any(state.values.get(key) is True for key in item_tests):
                state.decisions[old.key] = True  # It has its item, which cannot be given back.
            if not (state.decisions.get(old.key) or state.loops):
                # Its step has not begun, so its test is run again. It may have a new tolerance.
                exited = {key: outer.values[key] for key in variables if key in outer.values}
                has_ended = state.decisions.get(old.key) is False
                own = {key: part for key, part in state.values.items() if key in variables}
                state = RunState(values=(exited if has_ended else {}) | own)
            iterations[number] = translated = RunState(
                {keys[key] for key in state.done if key in keys},
                {keys[key]: part for key, part in state.values.items() if key in keys},
                {keys[key]: side for key, side in state.decisions.items() if key in keys},
                self._loops(state, self._outlines[old.key], pairs),
            )
            if translated.has_begun:
                self._fit_in_new_nodes(translated, landmarks, {*keys.values()})
                _check_nothing_repeats(
                    [x for x in gone if x.key in state.done],
                    [x for x in landmarks if x.key in translated.optional],
                )
        for (port, key), name in zip(output_keys(node), new.names, strict=True):
            if key not in variables.values():
                _supply(node, port, name, first, iterations[first], self._graph)
        return iterations

    def _fit_in_new_nodes(self, state: RunState, landmarks: list[Landmark], old: set[str]) -> None:
        over = state.done - state.decisions.keys() - state.values.keys()
        for key, kind, _, _, branches, _, _ in landmarks:
            node = self.nodes.get(key)
            if key in state.done and node and self._may_redo(node):
                state.redo[key] = _unless_mutable
            elif key in old:
                continue
            elif not over.isdisjoint(branches):
                state.done.add(key)
            elif not (node and kind == "Cond" and any(output_keys(node))):
                state.optional.add(key)  # But no guess is made at a branch that sets a variable.
        for key in (x.key for x in landmarks if x.kind == LOOP and x.key not in state.done):
            if isinstance(op := (loop := self.nodes[key]).op, For):
                (cursor,) = _made_by(loop.inputs[op.cursor], self._graph).keys
                iterations = {**state.loops.get(key, {0: RunState()})}
                if cursor in state.done:
                    state.redo[cursor] = functools.partial(_caught_up, loop, iterations)

    def _may_redo(self, node: Node) -> bool:
        """Whether a call is quick, and gives now what it would have given then."""
        op = node.op
        if not isinstance(op, Call) or op.is_effect or op.kernel.custom or node.writes:
            return False
        is_rebound = op.kernel.result is ResultKind.OUTSIDE and op.kernel.attribute in self._rebound
        return op.kernel.quick and not (node.reads - {OUTSIDE} or is_rebound or op.written)


def catch_up(loop: Node, iterations: Iterations, cursor: list[Any]) -> None:
    """Take from a `for` loop's new cursor as many items as the old one had given."""
    assert isinstance(loop.op, For)
    first, item = min(iterations), loop.op.item
    skip(cursor[0], first)
    for number, state in sorted(iterations.items()):
        if not state.decisions.get(loop.keys[0]):
            return
        if syntax.ADVANCE.function(cursor):
            state.values |= dict.fromkeys(item.keys if item else (), cursor[1])
        elif number > first:  # The loop had run ahead, past the end of its new range.
            state.done, state.decisions, state.loops = set(), {}, {}
            return


def _caught_up(loop: Node, iterations: Iterations, new: list[Any], saved: Any) -> Any:
    if type(saved) is not Gone and saved[0] is new[0]:
        return saved  # The loop runs over an iterator that is itself a variable.
    catch_up(loop, iterations, new)
    return new


def _unless_mutable(new: Any, saved: Any) -> Any:
    """A mutable result may have been written into since, so only the saved one will do."""
    return (
        new if is_immutable(new) or (type(saved) is Gone and isinstance(new, Iterator)) else saved
    )


def _item_tests(landmarks: list[Landmark]) -> list[str]:
    """The keys of the nodes that say whether a `for` loop has got another item."""
    kinds = syntax.ADVANCE.name, syntax.CONTINUES.name
    is_for = any(x.kind == syntax.ADVANCE.name for x in landmarks)
    return [x.key for x in landmarks if is_for and x.kind in kinds]


def _check_nothing_repeats(gone: list[Landmark], added: list[Landmark]) -> None:
    """A new write may be one that was done in other words, and then it must not run again."""
    before, after = (next((x.code for x in side if x.writes), "") for side in (gone, added))
    if before and after:
        raise Untranslatable(
            f"the iteration in progress has done `{before}`, and `{after}` might do that again"
        )


def _same_variables(old: Landmark, new: Landmark) -> Iterator[tuple[str, str]]:
    for port, name in enumerate(old.names):
        if name in new.names:
            yield f"{old.key}.{port}", f"{new.key}.{new.names.index(name)}"


def _supply(loop: Node, port: int, name: str, number: int, state: RunState, graph: Graph) -> None:
    """Give a value to a variable that the checkpoint lacks, where its past cannot matter."""
    op = loop.op
    assert isinstance(op, While)
    key, stem = f"{loop.keys[0]}.{port}", name.partition("_")[0]
    origin = _made_by(loop.inputs[port], graph).op
    initial = origin.value if isinstance(origin, Constant) else None
    is_kept = op.step.results[port] == Value(op.step.parameters[port])
    is_given = isinstance(origin, Parameter) or (
        isinstance(origin, Call) and origin.kernel.result is ResultKind.OUTSIDE
    )
    if stem in _COUNTERS and type(initial) is int:
        state.values[key] = initial + number
    elif stem in _FLAGS or initial is syntax.UNBOUND or (is_kept and is_given):
        state.optional.add(key)
    else:
        raise Untranslatable(
            f"the loop {op.loop.name} ({op.loop.source}) now has the variable {name}, and the "
            f"checkpoint has no value for it at iteration {number:,}"
        )


def _made_by(value: Value, graph: Graph) -> Node:
    """The node behind a value that bodies have captured. A loop's variable has none."""
    outer = {
        body.parameters[position]: captured.node
        for node in graph.nodes
        if isinstance(node.op, Compound)
        for position, captured in node.op.captures(node.inputs).items()
        for body in node.op.graphs
    }
    node = value.node
    while node in outer:
        node = outer[node]
    return node
