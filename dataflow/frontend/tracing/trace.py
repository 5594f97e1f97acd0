"""Runs a function on tracers, and finishes its graph."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from dataflow.analysis.effects import Effects
from dataflow.errors import TraceError
from dataflow.frontend.tracing import callsite
from dataflow.frontend.tracing.bodies import difference_error, first_difference
from dataflow.frontend.tracing.constants import Constants
from dataflow.frontend.tracing.recording import (
    PLACEHOLDER,
    Known,
    check_static,
    check_text,
    is_traced,
    lift,
)
from dataflow.frontend.tracing.scope import Scope, Trace
from dataflow.frontend.tracing.tracer import Tracer
from dataflow.graph.nodes import Graph, Node, Value
from dataflow.graph.signature import Signature, mutability, plain_kind
from dataflow.graph.verifier import after_pass
from dataflow.ops.base import Call, Constant, Slot, Verbatim, fill
from dataflow.ops.source import Source
from dataflow.ops.stopping import entry_point
from dataflow.passes.finalize import AliasInfo, analyze_aliases, finalize, keep_aliases
from dataflow.values import nests
from dataflow.values.arrays import is_data, is_dense, is_generator, is_mutable, owner


class TracedCall(NamedTuple):
    """The graph of one call."""

    graph: Graph
    check_repeatable: Callable[[], object]
    """Traces again, and raises `TraceError` if the first time has changed what the code does."""


@callsite.trace_root
def trace_call(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> TracedCall:
    """The graph of `fn`, which takes arguments like `args`, and then like the values of `kwargs`.

    Arrays, numbers, sparse matrices and random generators among them become inputs. Anything else
    is static. No op runs. What cannot be traced raises `TraceError`.
    """
    if not callable(fn):
        raise TypeError(
            f"Expected a function or a graph, and got {type(fn).__name__}. "
            "Pass the function and its arguments apart, as in df.run(solve, a, b)."
        )
    if inspect.iscoroutinefunction(fn) or inspect.isgeneratorfunction(fn):
        raise TraceError(
            f"{callsite.definition(fn)}: {name_of(fn)} cannot be traced, as it is async or a "
            "generator. Put @df.function on an async function, and make a list of a generator."
        )
    scope, graph, signature = _run_pass(fn, args, kwargs, Constants())
    after_pass("tracing", graph)
    constants = scope.trace.constants
    lasting = set(constants.owners)
    inputs = scope.trace.examples.inputs
    has_order = signature.in_order or any(node.op.is_required for node in graph.body)
    aliases = analyze_aliases(graph, inputs) if has_order else None
    spoiled = _spoiled_loans(constants, aliases) if isinstance(aliases, Effects) else set()
    if constants.overwritten or spoiled or any(map(is_generator, constants.owners.values())):
        lasting &= _check_again(fn, args, kwargs, scope, spoiled)
    signature.constant_memory = constants.owners
    if aliases and scope.trace.is_optimized:
        keep_aliases(graph, aliases)
    if aliases:
        _finalize(graph, inputs, lasting, aliases)
    return TracedCall(graph, lambda: _check_again(fn, args, kwargs, scope, spoiled))


def name_of(fn: Any) -> str:
    return str(getattr(fn, "__name__", type(fn).__name__))


def _run_pass(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], constants: Constants
) -> tuple[Scope, Graph, Signature]:
    scope = Scope(Trace(constants))
    source = callsite.definition(fn)
    names = [*callsite.parameter_names(fn, len(args), "args"), *kwargs]
    pairs = zip([*args, *kwargs.values()], names, strict=True)
    arguments = tuple(_declare(*pair, scope, source) for pair in pairs)
    tracers = [Tracer(Value(node), scope, Known.SHAPE) for node in scope.parameters]
    results: list[Value] = []

    def declare_result(leaf: Any) -> Any:
        if not (is_traced(leaf) or is_mutable(leaf)):
            check_static(leaf, source)
            return leaf
        results.append(lift(leaf, scope, source))
        return Slot(len(results) - 1)

    with scope.activate():
        given = fill(arguments, tracers)
        keywords = dict(zip(kwargs, given[len(args) :], strict=True))
        returned = _call(fn, given[: len(args)], keywords, scope.trace)
        del given, keywords
        signature = Signature(name_of(fn), source, arguments, names)
        signature.result = nests.map_leaves(declare_result, returned)
    check_text(signature.result, source)
    del returned
    constants.settle()
    scope.trace.objects.settle()
    signature.in_order, signature.guards = scope.trace.in_order, scope.trace.guards
    signature.kinds = [plain_kind(value) for value in scope.trace.examples.inputs.values()]
    positions = {node: index for index, node in enumerate(scope.parameters)}
    signature.facts = {(positions[n], fact): v for (n, fact), v in scope.trace.facts.items()}
    graph = scope.graph(results, signature)
    scope.log.append((source, Constant(signature.result)))
    return scope, graph, signature


def _declare(arg: Any, name: str, scope: Scope, source: Source) -> Any:
    """Add a parameter for each array and number in an argument, and return its template."""
    if is_data(arg):
        scope.trace.examples.inputs[scope.add_parameter(name, source).node] = arg
        return Slot(len(scope.parameters) - 1)
    if not any(map(is_data, nests.leaves(arg))):
        return Verbatim(arg)
    items = [_declare(arg[key], f"{name}[{key!r}]", scope, source) for key in nests.keys(arg)]
    return nests.rebuild(arg, items)


@entry_point
def _call(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], state: Trace
) -> Any:
    try:
        result = fn(*args, **kwargs)
    except TraceError:
        raise
    except Exception as error:
        source = callsite.raised_at(error)
        if state.refusal and state.refusal[0] == source:
            raise state.refusal[1] from error
        names_tracer = PLACEHOLDER in str(error) or Tracer.__name__ in str(error)
        if names_tracer or any(map(is_traced, callsite.library_locals(error))):
            raise TraceError(
                f"{source}: this call needs a real value, and got a traced one ({error}). "
                "Wrap the call in a @df.op."
            ) from error
        raise
    if state.refusal:
        raise state.refusal[1]  # Something caught it, and took a path that no run would.
    return result


def _spoiled_loans(constants: Constants, effects: Effects) -> set[int]:
    """The numbers of the plain arrays that converted code may write into."""
    for concrete, value, source in constants.loans:
        if nests.is_nest(concrete) and effects.is_mutated(value):
            raise TraceError(
                f"{source}: this call changes a {type(concrete).__name__} that it is given, which "
                "its caller would not see while it is traced. Put @df.function on the caller too."
            )
    loans = enumerate(constants.loans)
    return {i for i, (x, value, _) in loans if is_dense(x) and effects.has_written_arrays(value)}


@callsite.trace_root
def _check_again(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    first: Scope,
    spoiled: set[int],
) -> set[int]:
    """Trace a function that writes into concrete objects again. Returns the owners seen then."""
    constants = Constants(set(first.trace.constants.owners), spoiled)
    second, _, _ = _run_pass(fn, args, kwargs, constants)
    if source := first_difference(first.log, second.log, constants):
        raise difference_error(source, constants)
    return set(constants.owners)


def _finalize(graph: Graph, inputs: dict[Node, Any], lasting: set[int], aliases: AliasInfo) -> None:
    def needs_copy(node: Node, written: set[int]) -> bool:
        value = node.op.value if isinstance(node.op, Constant) else inputs.get(node)
        if not is_mutable(value) or written.isdisjoint(aliases.labels(Value(node))):
            return False
        # The caller's generator advances, as in a direct call.
        return not (is_generator(value) and (node in inputs or id(owner(value)) in lasting))

    signature, written = graph.signature, finalize(graph, aliases, needs_copy)
    assert signature is not None
    if written or any(isinstance(n.op, Call) and n.op.written for n in graph.nodes):
        # The order holds only for arguments that are as mutable, and as separate, as these were.
        signature.written_groups = written
        for index, (node, value) in enumerate(inputs.items()):
            signature.facts[index, "kind"] = mutability(value)
            if is_mutable(value):
                signature.memory_groups[index] = min(aliases.labels(Value(node)))
