"""`@function`, its cache of graphs, and the way from any callable to a graph."""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from types import FunctionType
from typing import Any, cast

from dataflow.forks import fork_safe_lock
from dataflow.frontend.conversion import rules, stand_ins
from dataflow.frontend.conversion.convert import Root, convert, convert_into_trace
from dataflow.frontend.conversion.inlining import ORIGINAL, decorated, unbound
from dataflow.frontend.conversion.sources import read_source
from dataflow.frontend.reachability import reaches_generator
from dataflow.frontend.specialization import shared_arguments
from dataflow.frontend.tensor_search import needs_conversion
from dataflow.frontend.tracing import callsite
from dataflow.frontend.tracing import trace as tracing
from dataflow.frontend.tracing.scope import current_scope
from dataflow.graph.guards import Completion
from dataflow.graph.nodes import Graph
from dataflow.ops.library.custom import is_async_callable
from dataflow.ops.stopping import Function
from dataflow.values import nests
from dataflow.values.arrays import is_data, is_generator

MAX_GRAPHS = 32


def function(fn: Function, /) -> Function:
    """Let any callable run as a graph, with its `while` and `for` loops as frames.

    A direct call runs it as it is. A run gives the same result, but leaves the arrays among its
    arguments unchanged, unless it can reach them in another way too. What cannot be converted,
    such as a library's solver, is observed.
    """
    if isinstance(fn, staticmethod | classmethod):
        return cast(Function, type(fn)(function(fn.__func__)))
    if not callable(fn):
        raise TypeError(
            f"df.function takes a function or another callable, not a {type(fn).__name__}. "
            "Pass the function itself, as in df.function(solve), and its arguments to the run."
        )
    if _unwrap(fn)[0]:
        return fn
    if isinstance(fn, FunctionType):
        read_source(fn)
    root = Root(fn, callsite.source_of(sys._getframe(1)))

    def call(*args: Any, **kwargs: Any) -> Any:
        return convert_into_trace(root, args, kwargs) if current_scope() else fn(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await fn(*args, **kwargs)

    wrapper: Any = call_async if is_async_callable(fn) else call
    wrapper.__name__ = tracing.name_of(fn)
    # The attributes of an object or a class are its own, and would go stale here.
    functools.update_wrapper(wrapper, fn, updated=["__dict__"] * isinstance(fn, FunctionType))
    setattr(wrapper, ORIGINAL, _Graphs(root, wrapper))
    return cast(Function, wrapper)


def trace(fn: Callable[..., Any], *args: Any) -> Graph:
    """The graph of `fn`, to be run with arguments like `args`. No op runs.

    What cannot be traced raises `TraceError`.
    """
    graphs, first, keywords = _unwrap(fn)
    if graphs is None:
        if callable(fn) and needs_conversion([fn, *args]):
            return trace(function(fn), *args)
        graph, complete = tracing.trace_call(fn, args, {}).graph, None
        if _is_shared(fn, args, graph, graph.bind(args)):
            return trace(function(fn), *args)
    else:
        graph = graphs.find([*first, *args], keywords)
        complete = Completion(
            tracing.name_of(graphs.original), len(args), (*first,), (*keywords.values(),)
        )
    assert graph.signature is not None
    origin = fn if graph.signature.in_order else None
    return replace(graph, signature=replace(graph.signature, complete=complete, origin=origin))


def graph_for(
    target: Callable[..., Any] | Graph,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    is_private: bool = False,
) -> tuple[Graph, list[Any]]:
    """The graph for one run, and its parameters' values. A cached graph keeps its plans.

    If it `is_private`, no file and no other process will get it, so it may have stand-ins.
    """
    if isinstance(target, Graph):
        values = target.bind(args, kwargs)
        origin = target.signature.origin if target.signature else None
        if rules.current() == rules.ALL or origin is None or target.report is not None:
            return target, values
        target = origin
    graphs, first, keywords = _unwrap(target)
    if graphs is None:
        return _traced(target, args, kwargs) or graph_for(function(target), args, kwargs)
    keywords |= kwargs
    if is_private and (found := graphs.find_with_stand_ins([*first, *args], keywords)):
        return found
    return graphs.find([*first, *args], keywords), [*first, *args, *keywords.values()]


def _traced(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Graph, list[Any]] | None:
    """A function's traced graph, and its parameters' values. `None` if it must be converted.

    So it must if it can reach an argument that it changes in another way too. Tracing would use
    that as it is before the run. And no tracer can stand for a tensor.
    """
    given = [*args, *kwargs.values()]
    if rules.current().tensors and callable(fn) and needs_conversion([fn, *given]):
        return None
    static, generators = _static_leaves(fn, given), filter(is_generator, nests.leaves(given))
    if rules.current().specialized and callable(fn) and reaches_generator(generators, static):
        return None
    graph, check_repeatable = tracing.trace_call(fn, args, kwargs)
    if not _is_shared(fn, given, graph, values := graph.bind(given)):
        return graph, values
    check_repeatable()
    return None


def _static_leaves(fn: Callable[..., Any], args: Sequence[Any]) -> Iterator[Any]:
    """Lazily, as most runs change no argument and never ask."""
    yield from (leaf for leaf in nests.leaves([fn, *args]) if not is_data(leaf))


def _is_shared(
    fn: Callable[..., Any], args: Sequence[Any], graph: Graph, values: Sequence[Any]
) -> bool:
    """Whether traced code may have read, in another way, an argument that its graph writes."""
    static = _static_leaves(fn, args)
    return rules.current().specialized and bool(shared_arguments(graph, values, static))


def _unwrap(fn: Any) -> tuple["_Graphs | None", list[Any], dict[str, Any]]:
    """The decorated function behind a method or a partial, and the arguments that they add."""
    fn, first, keywords = unbound(fn)
    return decorated(fn), first, keywords


class _Graphs:
    """One function's graphs, the most recently used first. Their guards say which fits a call."""

    def __init__(self, root: Root, wrapper: Any) -> None:
        self.original, self.wrapper, self._root = root.function, wrapper, root
        self._entries: list[tuple[tuple[Any, ...], Graph]] = []
        self._seen = stand_ins.Sightings()
        self._lock = fork_safe_lock()

    def find(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Graph:
        layout, values = (rules.current(), len(args), *keywords), [*args, *keywords.values()]
        graph = self._fitting(layout, values) or convert(self._root, args, keywords, {})
        return self._keep(layout, graph)

    def find_with_stand_ins(
        self, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[Graph, list[Any]] | None:
        """One graph for all the functions that one `lambda` or `def` keeps making as arguments."""
        given = [*args, *keywords.values()]
        if not (fresh := self._seen.fresh(given)):
            return None
        codes = [(index, id(given[index].__code__)) for index in fresh]
        layout = rules.current(), len(args), *keywords, *codes
        values = stand_ins.with_cells(given, fresh)
        if (graph := self._fitting(layout, values)) is None:
            made = {index: stand_ins.stand_in(given[index]) for index in fresh}
            graph = convert(self._root, args, keywords, made)
            if stand_ins.are_used(graph, made.values()):
                self._seen.refuse(made.values())
                return None
        return self._keep(layout, graph), values

    def _fitting(self, layout: tuple[Any, ...], values: list[Any]) -> Graph | None:
        graphs = (graph for key, graph in self._entries if key == layout)
        return next(
            (x for x in graphs if x.signature and not x.signature.broken_guard(values)), None
        )

    def _keep(self, layout: tuple[Any, ...], graph: Graph) -> Graph:
        with self._lock:
            others = [entry for entry in self._entries if entry[1] is not graph]
            self._entries = [(layout, graph), *others[: MAX_GRAPHS - 1]]
        return graph
