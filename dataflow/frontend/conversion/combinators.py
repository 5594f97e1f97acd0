"""`df.while_loop`, `df.cond`, `df.scan` and `df.map`, where converted code calls them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from dataflow.errors import TraceError
from dataflow.frontend.conversion.activation import Activation, Callee
from dataflow.frontend.conversion.expressions import truth
from dataflow.frontend.conversion.notes import noted_condition
from dataflow.frontend.conversion.sources import compile_definition
from dataflow.frontend.conversion.symbolic_values import Dynamic, Static, SymbolicValue
from dataflow.frontend.tracing import branches, callsite, loops
from dataflow.frontend.tracing.recording import is_traced, scope_of, value_of
from dataflow.frontend.tracing.tracer import Tracer
from dataflow.ops.base import Verbatim
from dataflow.ops.library import intrinsics, syntax, table

Caller = Callable[
    [SymbolicValue, Sequence[SymbolicValue], Mapping[str, SymbolicValue], Activation], SymbolicValue
]

_COMBINATORS: list[Callable[..., Any]] = [branches.cond, loops.while_loop, loops.scan, loops.map]


def convert(
    function: Any,
    args: Sequence[SymbolicValue],
    kwargs: Mapping[str, SymbolicValue],
    activation: Activation,
    call: Caller,
) -> SymbolicValue | None:
    """The call's result, or `None` if the function is none of these."""
    if not any(function is combinator for combinator in _COMBINATORS):
        return None
    given = inspect.signature(function).bind(*args, **kwargs).arguments
    adapter = _Adapter(activation, call)
    if function is branches.cond:
        operands = given.get("operands", ())
        return activation.branch(
            truth(given["pred"], activation),
            lambda: call(given["if_true"], operands, {}, activation),
            lambda: call(given["if_false"], operands, {}, activation),
        )
    options = {key: adapter.option(key, given[key]) for key in given if key in _OPTIONS}
    with callsite.standing_in(activation.builder.source, activation.callee.name):
        if function is loops.while_loop:
            return adapter.while_loop(given["cond"], given["body"], given["init"], options)
        if function is loops.scan:
            return adapter.scan(given["step"], given["init"], given["xs"], options)
        return adapter.map(given["fn"], given["xs"], options)


_OPTIONS = ("name", "max_iterations", "parallel_iterations")


def from_traced(value: Any) -> SymbolicValue:
    if type(value) is tuple:
        return tuple(map(from_traced, value))
    return Dynamic(value_of(value), scope_of(value)) if is_traced(value) else Static(value)


def to_traced(item: SymbolicValue) -> Any:
    if isinstance(item, tuple):
        return tuple(map(to_traced, item))
    return Tracer(item.value, item.scope) if isinstance(item, Dynamic) else item.value


class _Adapter:
    """Gives the tracing forms bodies that convert the user's functions."""

    def __init__(self, activation: Activation, call: Caller) -> None:
        self._activation, self._call = activation, call
        self._builder = activation.builder

    def option(self, key: str, item: SymbolicValue) -> Any:
        if not isinstance(item, Dynamic):
            return to_traced(item)
        if key == "max_iterations":
            return self._cap(item)
        if not item.origin:
            raise TraceError(
                f"{self._builder.source}: a loop's {key} is part of the graph, so it cannot be "
                "computed. Write a literal, or pass it as an argument."
            )
        self._activation.environment.assume(item.origin, repr)
        return self._activation.environment.example(item.origin)

    def _cap(self, item: Dynamic) -> Any:
        """A global, a closure or an attribute may hold `None`, and then the loop has no cap."""
        builder, environment = self._builder, self._activation.environment
        if not item.origin or environment.example(item.origin) is not None:
            return to_traced(item)
        builder.emit(intrinsics.EXPECT, builder.emit(syntax.TYPE, item), Verbatim(type(None)))
        return None

    def while_loop(
        self, cond: SymbolicValue, body: SymbolicValue, init: SymbolicValue, options: dict[str, Any]
    ) -> SymbolicValue:
        def test(state: Any) -> Any:
            return self._like(None, truth(self._apply(cond, state), self._activation))

        def with_notes(trace: Callable[[], Any]) -> Any:
            return to_traced(noted_condition(cond, lambda: from_traced(trace()), self._activation))

        def step(state: Any) -> Any:
            return self._like(init, self._apply(body, state))

        _name_after(test, cond)
        _name_after(step, body)
        return from_traced(
            loops.run_while(test, step, self._like(init, init), with_notes, **options)
        )

    def scan(
        self, step: SymbolicValue, init: SymbolicValue, xs: SymbolicValue, options: dict[str, Any]
    ) -> SymbolicValue:
        def advance(carry: Any, x: Any) -> Any:
            pair = self._apply(step, carry, x)
            carry, y = self._like((init, None), pair, is_strict=False)
            return carry, y

        _name_after(advance, step)
        return from_traced(
            loops.scan(advance, self._like(init, init), self._scanned(xs), **options)
        )

    def map(self, fn: SymbolicValue, xs: SymbolicValue, options: dict[str, Any]) -> SymbolicValue:
        def each(x: Any) -> Any:
            return self._like(None, self._apply(fn, x))

        return from_traced(loops.map(each, self._scanned(xs), **options))

    def _apply(self, function: SymbolicValue, *args: Any) -> SymbolicValue:
        return self._call(function, [*map(from_traced, args)], {}, self._activation)

    def _scanned(self, xs: SymbolicValue) -> Any:
        return to_traced(self._builder.emit(syntax.SCANNED, xs))

    def _like(self, outline: Any, item: SymbolicValue, *, is_strict: bool = True) -> Any:
        """The item as tracers, in tuples just where the outline has them."""
        builder = self._builder
        if not isinstance(outline, tuple):
            return to_traced(builder.ref(item))
        if not (isinstance(item, tuple) and len(item) == len(outline)):
            if is_strict:
                builder.emit(intrinsics.EXPECT, builder.emit(syntax.TYPE, item), Verbatim(tuple))
            unpacked = builder.emit(intrinsics.UNPACK, item, len(outline))
            get = table.OPERATORS["getitem"]
            item = tuple(builder.emit(get, unpacked, index) for index in range(len(outline)))
        return tuple(map(self._like, outline, item))


def _name_after(adapter: Callable[..., Any], item: SymbolicValue) -> None:
    """Loop variables take their names from the code of the function that gets them."""
    if isinstance(item, Static):
        vars(adapter)["__wrapped__"] = item.value
    elif isinstance(item, Dynamic) and isinstance(callee := item.closure, Callee):
        code = compile_definition(callee.definition, list(callee.free), callee.code)
        vars(adapter)["__wrapped__"] = SimpleNamespace(__code__=code)
