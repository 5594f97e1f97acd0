"""Converts `while` and `for` into frames."""

import ast
import asyncio
import itertools
from collections import Counter
from collections.abc import Callable, Iterator

from dataflow.frontend.conversion import blocks, names, opaque, rules
from dataflow.frontend.conversion.activation import (
    RESULT,
    RETURNED,
    SKIPS,
    STOPS,
    Activation,
    is_hidden,
    statement,
)
from dataflow.frontend.conversion.expressions import decide
from dataflow.frontend.conversion.notes import Notes
from dataflow.frontend.conversion.statements import assign, is_plain_target
from dataflow.frontend.conversion.symbolic_values import (
    FALSE,
    NONE,
    TRUE,
    UNBOUND,
    Dynamic,
    SymbolicValue,
    active_scope,
    may_be_unbound,
)
from dataflow.frontend.tracing.scope import Scope
from dataflow.graph.builder import close_bodies
from dataflow.graph.nodes import Value, loop_op
from dataflow.ops.control import Loop
from dataflow.ops.library import syntax


@statement.register
def _while(node: ast.While, activation: Activation) -> None:
    if rules.current().observed_steppers and activation.is_in_library and _steps_an_object(node):
        why = "its ending is decided in a method of a library's object"
        return opaque.run_statements([node], activation, why)
    if names.bound_names([node.test]):
        return blocks.convert_block(_with_test_inside(node), activation)

    def test(stops: SymbolicValue) -> SymbolicValue:
        if _is_endless(node) and isinstance(stops, Dynamic):
            return activation.emit(syntax.NOT, stops)
        return activation.branch(stops, lambda: FALSE, lambda: decide(node.test, activation))

    return _Frame(node, activation).convert(test, lambda: None, None)


@statement.register
def _for(node: ast.For, activation: Activation) -> None:
    # `as_completed` looks for the event loop each time that an item is taken.
    maker = activation.peek(node.iter.func) if isinstance(node.iter, ast.Call) else None
    if maker is asyncio.as_completed or not is_plain_target(node.target):
        return opaque.run_statements([node], activation)
    if _counts_for_ever(node.iter, activation):
        return blocks.convert_block(_as_while(node), activation)
    items = activation.evaluate(node.iter)
    cursor = activation.emit(syntax.CURSOR, items)

    def test(stops: SymbolicValue) -> SymbolicValue:
        return activation.emit(syntax.ADVANCE, cursor, *[stops] * isinstance(stops, Dynamic))

    def start() -> None:
        assign(node.target, activation.emit(syntax.CURRENT, cursor), activation)

    counted = activation.builder.ref(getattr(items, "counted", None) or items)
    return _Frame(node, activation).convert(test, start, counted)


def _steps_an_object(node: ast.While) -> bool:
    """As in `solver.step(); if solver.status == "finished"`. A frame would show less of it."""
    stepped, asked = set(), set()
    for part in names.walk([node]):
        match part:
            case ast.Call(ast.Attribute(ast.Name(name)), []):
                stepped.add(name)
            case ast.Compare(ast.Attribute(ast.Name(name)), _, [ast.Constant(str())]):
                asked.add(name)
    return not stepped.isdisjoint(asked)


def _with_test_inside(node: ast.While) -> list[ast.stmt]:
    """A frame's test cannot set a variable, so one that does moves into the body."""
    template = "_df = False\nwhile True:\n if ...: pass\n else: _df = True; break\nif _df: pass"
    first, loop, ending = opaque.parse(template, node, f".ended{node.lineno}")
    assert isinstance(loop, ast.While) and isinstance(ending, ast.If)
    vars(loop.body[0])["test"] = node.test
    loop.body += node.body
    ending.body = node.orelse
    return [first, loop, ending] if node.orelse else [loop]


def _is_endless(node: ast.For | ast.While) -> bool:
    test = getattr(node, "test", None)
    return isinstance(test, ast.Constant) and bool(test.value)


def _counts_for_ever(items: ast.expr, activation: Activation) -> bool:
    return (
        isinstance(items, ast.Call)
        and activation.peek(items.func) is itertools.count
        and len(given := _given(items)) <= 1
        and all(isinstance(arg, ast.Constant) and type(arg.value) is int for arg in given)
        and all(keyword.arg == "start" for keyword in items.keywords)
    )


def _given(call: ast.expr) -> list[ast.expr]:
    assert isinstance(call, ast.Call)
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def _as_while(node: ast.For) -> list[ast.stmt]:
    """With a counter that is no iterator, a cycle in the rest of the state can be proven."""
    template = "_df = 0\nwhile True:\n _ = _df\n _df = _df + 1"
    first, loop = opaque.parse(template, node, f".count{node.lineno}")
    assert isinstance(first, ast.Assign) and isinstance(loop, ast.While)
    first.value = next(iter(_given(node.iter)), first.value)
    vars(loop.body[0])["targets"] = [node.target]
    loop.body += node.body
    return [first, loop]


class _Frame:
    def __init__(self, node: ast.For | ast.While, activation: Activation) -> None:
        self._node, self._activation = node, activation
        own = [*node.body, node.target] if isinstance(node, ast.For) else node.body
        self._assigned = [n for n in names.bound_names(own) if activation.is_plain_local(n)]
        self._breaks = names.can_leave(node.body, (ast.Break,))
        self._returns = names.can_leave(node.body, (ast.Return,))

    def convert(
        self,
        test: Callable[[SymbolicValue], SymbolicValue],
        start: Callable[[], None],
        counted: Dynamic | None,
    ) -> None:
        activation, builder, outer = self._activation, self._activation.builder, active_scope()
        before, source = activation.variables, builder.source
        name = outer.unique_frame_name(activation.callee.name)
        kind, is_speculative = "for" if counted else "while", activation.conversion.attempts > 0
        loop = Loop(name, source, kind, is_plain=True, is_speculative=is_speculative)
        notes = Notes(self._node, activation, self._assigned)
        # A frame needs at least one variable. If the loop has none, pruning keeps the first.
        initial: dict[str, SymbolicValue] = {".iterates": NONE}
        initial |= {key: before.get(key, UNBOUND) for key in self._assigned}
        initial |= {key: before[key] for key in self._changed() if key not in initial}
        initial |= notes.carried
        initial |= {RETURNED: FALSE, RESULT: NONE} if self._returns else {}
        if self._breaks or self._returns:
            initial[STOPS] = FALSE
        deleted = activation.names.deleted
        doubtful = {key for key, item in initial.items() if may_be_unbound(item) or key in deleted}

        scopes = Scope(outer.trace, outer), Scope(outer.trace, outer)
        frame_names: Counter[str] = Counter()

        def open_body(scope: Scope) -> None:
            scope.frame_names = frame_names
            activation.variables = before | {
                key: Dynamic(scope.add_parameter(key.lstrip("."), source), scope, key in doubtful)
                for key in initial
            }

        with scopes[0].activate():
            open_body(scopes[0])
            activation.variables |= notes.tested
            going = test(activation.variables[STOPS] if self._breaks or self._returns else FALSE)
            predicate = notes.attach(going, counted).value
        with scopes[1].activate():
            open_body(scopes[1])
            start()
            blocks.convert_block(self._node.body, activation)
            results = [builder.lift(activation.variables[key]) for key in initial]

        graphs, invariants = close_bodies(scopes, ([predicate], results))
        shown = [None if is_hidden(key) else key for key in initial]
        inputs = [*map(builder.lift, initial.values()), *invariants]
        node = outer.add(loop_op(graphs, loop, shown), inputs, source, name)
        last = {
            key: Dynamic(Value(node, i), outer, key in doubtful) for i, key in enumerate(initial)
        }
        activation.has_raised = False
        activation.variables = before | {key: last[key] for key in self._assigned}
        self._leave(last)

    def _changed(self) -> Iterator[str]:
        """What `x[i] = v` and `x.append(v)` change in place counts as a variable, for reports."""
        for node in names.walk(self._node.body):
            is_set = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
            is_grown = isinstance(node, ast.Attribute) and node.attr in ("append", "pop")
            name = getattr(vars(node).get("value"), "id", None) if is_set or is_grown else None
            item = self._activation.variables.get(name)
            if name and isinstance(item, Dynamic) and (item.is_argument or not item.origin):
                yield name

    def _leave(self, last: dict[str, Dynamic]) -> None:
        """Go on after the loop: with its `else`, or by returning."""
        activation = self._activation
        if self._returns:
            is_certain = _is_endless(self._node) and not self._breaks
            returned = TRUE if is_certain else last[RETURNED]
            activation.variables |= dict.fromkeys([SKIPS, STOPS, RETURNED], returned)
            activation.variables[RESULT] = last[RESULT]
        if _is_endless(self._node) or not self._node.orelse:
            return
        if self._breaks or self._returns:
            blocks.unless(last[STOPS], self._node.orelse, activation)
        else:
            blocks.convert_block(self._node.orelse, activation)
