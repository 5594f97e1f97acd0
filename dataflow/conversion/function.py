"""`@function`, its cache of graphs, and the way from any callable to a graph."""

import functools
import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import FunctionType, MethodType
from typing import Any, TypeVar, cast

from dataflow.conversion.convert import convert, convert_into_trace
from dataflow.conversion.inlining import ORIGINAL, decorated
from dataflow.conversion.sources import read_source
from dataflow.graph.guards import Completion
from dataflow.graph.nodes import Graph
from dataflow.tracing import trace as tracing
from dataflow.tracing.scope import current_scope

Function = TypeVar("Function", bound=Callable[..., Any])

MAX_GRAPHS = 32


def function(fn: Function, /) -> Function:
    """Let a function with plain `while`, `if` and `for` run as a graph, with its loops as frames.

    A direct call runs it as it is. A run gives the same result, but leaves the arrays among its
    arguments unchanged.
    """
    if isinstance(fn, staticmethod | classmethod):
        return cast(Function, type(fn)(function(fn.__func__)))
    if not isinstance(fn, FunctionType):
        raise TypeError(
            f"@df.function takes a function made with def or lambda, not a {type(fn).__name__}. "
            "Put it directly above the def."
        )
    if decorated(fn):
        return fn
    read_source(fn)

    def call(*args: Any, **kwargs: Any) -> Any:
        return convert_into_trace(fn, args, kwargs) if current_scope() else fn(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await fn(*args, **kwargs)

    wrapper = functools.wraps(fn)(call_async if inspect.iscoroutinefunction(fn) else call)
    setattr(wrapper, ORIGINAL, _Graphs(fn, wrapper))
    return cast(Function, wrapper)


def trace(fn: Callable[..., Any], *args: Any) -> Graph:
    """The graph of `fn`, to be run with arguments like `args`. No op runs.

    What cannot be traced raises `TraceError`.
    """
    graphs, first, keywords = _unwrap(fn)
    if graphs is None:
        return tracing.trace(fn, *args)
    graph = graphs.find([*first, *args], keywords)
    assert graph.signature is not None
    complete = Completion(graph.signature.name, len(args), (*first,), (*keywords.values(),))
    return replace(graph, signature=replace(graph.signature, complete=complete))


def graph_for(fn: Callable[..., Any], args: Sequence[Any]) -> tuple[Graph, list[Any]]:
    """The graph for one run, and its parameters' values. A cached graph keeps its plans."""
    graphs, first, keywords = _unwrap(fn)
    if graphs is None:
        graph = tracing.trace(fn, *args)
        return graph, graph.bind(args)
    return graphs.find([*first, *args], keywords), [*first, *args, *keywords.values()]


def _unwrap(fn: Any) -> tuple["_Graphs | None", list[Any], dict[str, Any]]:
    """The decorated function behind a method or a partial, and the arguments that they add."""
    first: list[Any] = []
    keywords: dict[str, Any] = {}
    while type(fn) in (MethodType, functools.partial):
        if type(fn) is MethodType:
            fn, first = fn.__func__, [fn.__self__, *first]
        else:
            fn, first, keywords = fn.func, [*fn.args, *first], fn.keywords | keywords
    return decorated(fn), first, keywords


class _Graphs:
    """One function's graphs, the most recently used first. Their guards say which fits a call."""

    def __init__(self, original: FunctionType, wrapper: Any) -> None:
        self.original, self.wrapper = original, wrapper
        self._entries: list[tuple[tuple[Any, ...], Graph]] = []
        self._lock = threading.Lock()

    def find(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Graph:
        layout, values = (len(args), *keywords), [*args, *keywords.values()]
        fitting = (
            graph
            for key, graph in self._entries
            if key == layout and graph.signature and not graph.signature.broken_guard(values)
        )
        graph = next(fitting, None) or convert(self.original, args, keywords)
        with self._lock:
            others = [entry for entry in self._entries if entry[1] is not graph]
            self._entries = [(layout, graph), *others[: MAX_GRAPHS - 1]]
        return graph
