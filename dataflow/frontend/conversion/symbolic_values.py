"""What an expression stands for while it is being converted, and how that enters the graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from dataflow.frontend.conversion import rules
from dataflow.frontend.tracing.scope import Scope, current_scope
from dataflow.graph.builder import close_bodies
from dataflow.graph.nodes import Cond, Value
from dataflow.ops.base import Call, Constant, Kernel, Parameter, Slot, Verbatim
from dataflow.ops.library import known, registry, syntax
from dataflow.ops.source import Source


class Origin(NamedTuple):
    """Where a value comes from, if a run can look at it before it starts."""

    text: str
    get: Callable[[Sequence[Any]], Any]
    """Takes the parameters' values."""
    path: tuple[Any, ...] = ()
    """For a part of an argument: its index, and then the names of attributes."""


@dataclass(frozen=True, eq=False)
class Static:
    """The same object in every run: a literal, a module or a function."""

    value: Any


@dataclass(frozen=True, eq=False)
class Dynamic:
    """A value of the graph, and what else is known about it."""

    value: Value
    scope: Scope
    may_be_unbound: bool = False
    origin: Origin | None = None
    closure: Any = None
    """For a function that converted code defines: what it takes to inline it."""
    counted: "SymbolicValue | None" = None
    """For `enumerate(xs)` and the like: `xs`."""
    keywords: "Mapping[str, SymbolicValue] | None" = None
    """For a `**kwargs` that is only passed on: its items."""
    made_by: type | None = None
    """The class that was called to make it. Only the run can confirm that it is of that class."""

    @property
    def is_argument(self) -> bool:
        return self.origin is not None and isinstance(self.value.node.op, Parameter)

    def left_to_python(self, why: str) -> "Dynamic":
        """Record why the op that gives it was not converted."""
        assert isinstance(self.value.node.op, Call)
        self.value.node.op.why_opaque = why
        return self

    def name_after(self, variable: str) -> None:
        """Have messages call the value by the first variable that it is assigned to."""
        node = self.value.node
        if isinstance(node.op, Call) and not node.source.variable:
            node.source = node.source.assigned_to(variable)


SymbolicValue = Static | Dynamic | tuple[Any, ...]
"""A tuple is kept as its items until an op needs it whole."""

NONE, TRUE, FALSE, UNBOUND = Static(None), Static(True), Static(False), Static(syntax.UNBOUND)
UNREACHED = Static(None)
"""What a variable holds on a path that has raised."""


def is_static(item: Any, value: Any) -> bool:
    return isinstance(item, Static) and item.value is value


def may_be_unbound(item: SymbolicValue) -> bool:
    return item.may_be_unbound if isinstance(item, Dynamic) else is_static(item, syntax.UNBOUND)


def active_scope() -> Scope:
    scope = current_scope()
    assert scope is not None
    return scope


class Builder:
    """Adds nodes to the active scope."""

    def __init__(self, source: Source, errstate: Mapping[str, Any] | None) -> None:
        self.source = source
        self.errstate = errstate
        self.size = 0

    def emit(self, kernel: Kernel, /, *args: Any, **kwargs: Any) -> Dynamic:
        """Arguments are items, or lists and slices of them. Anything else is passed as it is."""
        inputs: list[Value] = []
        if kernel.name in registry.BEFORE_CHECKS and not rules.current().checked_registry:
            kernel = replace(kernel, **registry.BEFORE_CHECKS[kernel.name])

        def template(item: Any) -> Any:
            if isinstance(item, Static) and known.is_harmless(item.value):
                return item.value
            if isinstance(item, Static | Dynamic):
                inputs.append(self.lift(item))
                return Slot(len(inputs) - 1)
            before = len(inputs)
            if type(item) is slice:
                built: Any = slice(*map(template, (item.start, item.stop, item.step)))
            elif type(item) in (tuple, list):
                built = type(item)(map(template, item))
            else:
                return item
            return Verbatim(built) if len(inputs) == before and _is_constant(built) else built

        arguments = tuple(map(template, args))
        keywords = {name: template(item) for name, item in kwargs.items()}
        # A function that is only ever inlined need not be made.
        is_required = kernel.name != "python.function"
        call = Call(kernel, arguments, keywords, self.errstate, in_order=is_required)
        self.size += 1
        return Dynamic(Value(active_scope().add(call, inputs, self.source)), active_scope())

    def lift(self, item: SymbolicValue) -> Value:
        scope = active_scope()
        if isinstance(item, Static):
            return Value(scope.add(Constant(item.value), (), self.source, "constant"))
        if isinstance(item, tuple):
            item = self.emit(syntax.DISPLAY, item)
        return scope.capture(item.value, item.scope)

    def ref(self, item: SymbolicValue) -> Dynamic:
        return item if isinstance(item, Dynamic) else Dynamic(self.lift(item), active_scope())

    def branch(
        self,
        predicate: Dynamic,
        if_true: Callable[[], Mapping[Any, SymbolicValue]],
        if_false: Callable[[], Mapping[Any, SymbolicValue]],
        absent: Callable[[Mapping[Any, SymbolicValue]], SymbolicValue],
    ) -> dict[Any, SymbolicValue]:
        """Convert both sides, and join what they give. `absent` fills in for a side's gaps."""
        outer, source = active_scope(), self.source
        scopes = Scope(outer.trace, outer), Scope(outer.trace, outer)
        with scopes[1].activate():
            true = if_true()
        with scopes[0].activate():
            false = if_false()
        self.source = source
        node = outer.add(Constant(None), (), source, "cond")  # Its op needs the joined results.
        results: tuple[list[Value], list[Value]] = [], []

        def join(*pair: SymbolicValue) -> SymbolicValue:
            live = [item for item in pair if item is not UNREACHED]
            if _is_same(live[0], live[-1]) and _is_visible(live[0], outer):
                return live[0]
            tuples = [item for item in live if isinstance(item, tuple)]
            if len(tuples) == len(live) and len(tuples[0]) == len(tuples[-1]):
                sides = (x if isinstance(x, tuple) else [x] * len(tuples[0]) for x in pair)
                return tuple(map(join, *sides))
            for item, scope, values in zip(pair, scopes, results, strict=True):
                with scope.activate():
                    values.append(self.lift(item))
            return Dynamic(Value(node, len(results[0]) - 1), outer, any(map(may_be_unbound, pair)))

        pairs = {
            k: (false.get(k, absent(false)), true.get(k, absent(true))) for k in {**true, **false}
        }
        joined = {key: join(*pair) for key, pair in pairs.items()}
        graphs, captured = close_bodies(scopes, results)
        node.op, node.inputs = Cond(graphs), (self.lift(predicate), *captured)
        return joined


def _is_constant(built: Any) -> bool:
    if type(built) is slice:
        return all(map(_is_constant, (built.start, built.stop, built.step)))
    if type(built) is tuple:
        return not any(type(part) in (Verbatim, list, tuple) for part in built)
    return type(built) not in (list, Verbatim)


def _is_same(first: SymbolicValue, second: SymbolicValue) -> bool:
    return first is second or (isinstance(first, Static) and is_static(second, first.value))


def _is_visible(item: SymbolicValue, scope: Scope) -> bool:
    if isinstance(item, tuple):
        return all(_is_visible(part, scope) for part in item)
    return isinstance(item, Static) or item.scope.encloses(scope)
