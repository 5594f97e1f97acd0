"""Converts one call of a decorated function: into a graph of its own, or into a trace."""

import ast
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from dataflow.analysis.effects import Effects
from dataflow.errors import TraceError
from dataflow.frontend.conversion import (
    calls,
    comprehensions,  # noqa: F401 (they register syntax)
    inlining,
    loops,  # noqa: F401 (they register syntax)
    packages,
    rules,
)
from dataflow.frontend.conversion.activation import Activation, Callee, Conversion
from dataflow.frontend.conversion.combinators import to_traced
from dataflow.frontend.conversion.environment import GuardedEnvironment
from dataflow.frontend.conversion.sources import compiling
from dataflow.frontend.conversion.stand_ins import with_cells
from dataflow.frontend.conversion.symbolic_values import (
    Builder,
    Dynamic,
    Static,
    SymbolicValue,
    active_scope,
)
from dataflow.frontend.tracing import callsite
from dataflow.frontend.tracing.constants import Constants
from dataflow.frontend.tracing.recording import (
    errstate_change,
    is_traced,
    lift,
    scope_of,
    value_of,
)
from dataflow.frontend.tracing.scope import Scope, Trace
from dataflow.frontend.tracing.trace import name_of
from dataflow.graph.guards import Overlaps
from dataflow.graph.nodes import Graph, Value
from dataflow.graph.signature import Guard, Signature
from dataflow.graph.verifier import after_pass
from dataflow.ops.base import Slot
from dataflow.ops.library import known, syntax
from dataflow.ops.library.custom import is_async_callable
from dataflow.ops.source import Source
from dataflow.passes.finalize import finalize
from dataflow.passes.forwarding import forward_appends
from dataflow.passes.pruning import prune
from dataflow.values import nests
from dataflow.values.abstract_types import abstract_type_of, may_hold, overlap_groups
from dataflow.values.arrays import is_mutable
from dataflow.values.handlers import ValueCategory
from dataflow.values.ownership import is_library_file


class Root(NamedTuple):
    """A callable that was given to `df.function`, and the line that did so."""

    function: Callable[..., Any]
    source: Source


def convert(
    root: Root,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    stand_ins: Mapping[int, FunctionType],
) -> Graph:
    """The graph's parameters are the arguments, and then the keywords' values.

    The cells of the arguments that have `stand_ins` come last.
    """
    function, given = root.function, [*args, *kwargs.values()]
    values = with_cells(given, stand_ins)
    source = callsite.definition(function)
    labels = [*callsite.parameter_names(function, len(args), "args"), *kwargs]
    labels += [".cell"] * (len(values) - len(given))
    scope, conversion = Scope(Trace(Constants())), _start(function, source, None, values)
    results: list[Value] = []

    def declare(index: int) -> SymbolicValue:
        ref = Dynamic(scope.add_parameter(labels[index], source), scope)
        if index in stand_ins:
            return conversion.environment.stand_in(stand_ins[index], index, labels[index])
        return conversion.environment.argument(ref, index, labels[index])

    def template(item: SymbolicValue) -> Any:
        if isinstance(item, tuple):
            return tuple(map(template, item))
        results.append(conversion.builder.lift(item))
        return Slot(len(results) - 1)

    with scope.activate(), compiling:
        items = [*map(declare, range(len(given)))]
        cells = (cell for x in stand_ins.values() for cell in x.__closure__ or ())
        for index, cell in enumerate(cells, start=len(given)):
            ref = Dynamic(scope.add_parameter(labels[index], source), scope)
            conversion.environment.cell(ref, index, cell)
        keywords = dict(zip(kwargs, items[len(args) :], strict=True))
        result = template(_enter(root, items[: len(args)], keywords, conversion))
    signature = Signature(name_of(function), source, (), labels, result, in_order=True)
    signature.kinds = [None] * len(values)
    signature.guards = [*conversion.environment.guards, *_overlap_guard(values)]
    graph = scope.graph(results, signature)
    after_pass("conversion", graph)
    prune(graph)
    after_pass("pruning", graph)
    inputs = dict(zip(graph.parameters, values, strict=True))
    effects = Effects(graph, inputs)
    forward_appends(graph, effects)
    after_pass("forwarding appends", graph)
    finalize(graph, effects, lambda x, _: x in inputs and effects.has_written_arrays(Value(x)))
    return graph


def convert_into_trace(root: Root, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Where a function that is being traced calls a decorated one."""
    scope, source = active_scope(), callsite.user_source()
    conversion = _start(root.function, source, errstate_change(scope), ())
    emit = conversion.builder.emit

    def given(value: Any) -> SymbolicValue:
        if is_traced(value):
            return Dynamic(value_of(value), scope_of(value))
        if type(value) is tuple:
            return tuple(map(given, value))
        if is_mutable(value):
            item: SymbolicValue = Dynamic(lift(value, scope, source), scope)
        elif nests.is_nest(value) and any(
            is_traced(x) or is_mutable(x) for x in nests.leaves(value)
        ):
            parts = [given(value[key]) for key in nests.keys(value)]
            listed = (
                [*zip(map(Static, value), parts, strict=True)] if type(value) is dict else parts
            )
            kernel = known.known_kernel(type(value)) or syntax.CALL
            is_named = isinstance(value, tuple)
            item = emit(kernel, *parts) if is_named else emit(kernel, emit(syntax.DISPLAY, listed))
        else:
            item = conversion.environment.constant(value, "an argument")
        if isinstance(item, Dynamic) and (is_mutable(value) or nests.is_nest(value)):
            scope.trace.constants.lend(value, item.value, source)
        return item

    keywords = {name: given(value) for name, value in kwargs.items()}
    with compiling:
        result = _enter(root, [*map(given, args)], keywords, conversion)
    scope.trace.in_order, scope.trace.is_optimized = True, rules.current().optimized_callers
    scope.trace.guards += conversion.environment.guards
    return to_traced(result)


def _start(
    function: Callable[..., Any], source: Source, errstate: Any, values: Sequence[Any]
) -> Conversion:
    builder = Builder(source, errstate)
    package = packages.package_of(function) if type(function) is FunctionType else ""
    return Conversion(builder, GuardedEnvironment(builder, values), package)


def _enter(
    root: Root, args: list[SymbolicValue], kwargs: dict[str, SymbolicValue], conversion: Conversion
) -> SymbolicValue:
    function, builder = root.function, conversion.builder
    caller = builder.source if builder.source.function else None
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TraceError(
            f"{callsite.definition(function)}: {name_of(function)} is a generator, so its loops "
            "would run after the run, where nothing watches them. Run a function that uses it up, "
            f"such as `lambda *args: list({name_of(function)}(*args))`."
        )
    try:
        callee = (
            inlining.callee_of(function, conversion) if type(function) is FunctionType else None
        )
        if callee is None or inlining.obstacle(callee.definition):
            builder.source = caller or root.source
            return _call_from_outside(function, args, kwargs, conversion)
        if caller is None and is_library_file(callee.code.co_filename):
            caller = root.source
        result = inlining.enter(callee, args, kwargs, conversion, caller)
    except RecursionError:
        raise TraceError(
            f"{conversion.builder.source}: the code here is nested too deeply to be converted. "
            "Split it into several statements."
        ) from None
    if result is None:
        try:
            inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{name_of(function)}(): {error}") from None
    assert result is not None
    return result


def _call_from_outside(
    function: Callable[..., Any],
    args: list[SymbolicValue],
    kwargs: dict[str, SymbolicValue],
    conversion: Conversion,
) -> SymbolicValue:
    """Convert a call of something that has no body to enter. At worst, that is one op."""
    definition: Any = ast.parse("lambda: None", mode="eval").body
    caller = Callee(definition, name_of(function), _enter.__code__, {}, {}, lambda _: None)
    callee = conversion.environment.constant(function, name_of(function))
    activation = Activation(conversion, caller, None)
    return calls.call(callee, args, kwargs, activation, is_awaited=is_async_callable(function))


def _overlap_guard(values: Sequence[Any]) -> list[Guard]:
    abstract_types = [*map(abstract_type_of, values)]
    if (
        sum(
            may_hold(abstract_type, ValueCategory.ARRAY) or ValueCategory.GENERATOR in abstract_type
            for abstract_type in abstract_types
        )
        < 2
    ):
        return []
    groups = overlap_groups(list(values), abstract_types)
    subject = "the way that its arguments share memory"
    return [Guard(subject, Overlaps(abstract_types, groups))]
