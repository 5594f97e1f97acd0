"""Turning one call on traced values into a node."""

import enum
from collections.abc import Mapping
from types import FunctionType
from typing import Any

import numpy as np

from dataflow.errors import TraceError
from dataflow.frontend.tracing.callsite import user_source
from dataflow.frontend.tracing.objects import objects_within
from dataflow.frontend.tracing.scope import Scope, current_scope
from dataflow.graph.nodes import Value
from dataflow.ops.base import Call, Kernel, Slot, Verbatim
from dataflow.ops.definitions import Category
from dataflow.ops.source import Source
from dataflow.values import nests
from dataflow.values.arrays import is_mutable

PLACEHOLDER = "<traced "


class Known(enum.IntEnum):
    """How much tracing can learn about a value."""

    NOTHING = 0
    """It comes from a loop, a branch, a user's op or an effect."""
    SHAPE = 1
    """It is a pure function of the arguments, so its shape and dtype can be worked out."""
    VALUE = 2
    """It is made of shapes, dtypes and constants."""


class Traced:
    """The state of a tracer, without its behaviour."""

    __slots__ = ("_known", "_scope", "_value")
    _known: Known
    _scope: Scope
    _value: Value

    def __init__(self, value: Value, scope: Scope, known: Known = Known.NOTHING) -> None:
        object.__setattr__(self, "_value", value)
        object.__setattr__(self, "_scope", scope)
        object.__setattr__(self, "_known", known)

    def __repr__(self) -> str:
        return f"{PLACEHOLDER}{self._value.node.name}>"


def is_traced(value: object) -> bool:
    return issubclass(type(value), Traced)


def value_of(tracer: Traced) -> Value:
    """The graph's value that a tracer stands for. Its own public attributes are all the array's."""
    return tracer._value


def scope_of(tracer: Traced) -> Scope:
    return tracer._scope


def known_of(tracer: Traced) -> Known:
    return tracer._known


def holds_traced(value: Any) -> bool:
    return any(map(is_traced, nests.leaves(value)))


def lift(value: Any, scope: Scope, source: Source) -> Value:
    """The value of the scope's graph that stands for a tracer or a constant."""
    if not is_traced(value):
        check_static(value, source)
        return scope.constant(value, source)
    if not value._scope.encloses(scope):
        raise escaped(value)
    return scope.capture(value._value, value._scope)


def escaped(tracer: Traced) -> TraceError:
    return TraceError(
        f"{user_source()}: {tracer._value.node} is used outside the function, loop or branch that "
        "computed it. Return it from there, or pass it to the op as an argument; a list, an "
        "attribute or a closure cannot carry it out."
    )


def check_text(value: Any, source: Source) -> None:
    """Refuse text, anywhere in a nest or its keys, that was built from a tracer."""
    if type(value) is str and PLACEHOLDER in value:
        raise TraceError(
            f"{source}: the text {value!r} was built from a traced value, which has no value yet. "
            "Pass the value to a @df.op and format it there."
        )
    if nests.is_nest(value):
        for item in value.items() if type(value) is dict else value:
            check_text(item, source)


def check_static(value: Any, source: Source) -> None:
    """Refuse a static value that has a tracer hidden in it, which no run could fill in."""
    check_text(value, source)
    if (hidden := next(filter(is_traced, objects_within(value)), None)) is not None:
        raise TraceError(
            f"{source}: {hidden._value.node} is inside a {type(value).__name__}, where tracing "
            "cannot follow it. Use tuples, lists, dicts and named tuples, and build other objects "
            "inside a @df.op or after the run."
        )


class _Arguments:
    """Splits a call's arguments into a template and the node's inputs."""

    def __init__(self, scope: Scope, source: Source, custom: bool) -> None:
        self._scope, self._source, self._custom = scope, source, custom
        self.inputs: list[Value] = []
        self.originals: list[Any] = []

    def template(self, value: Any) -> Any:
        if is_traced(value) or (type(value) not in (int, float) and is_mutable(value)):
            self.inputs.append(lift(value, self._scope, self._source))
            self.originals.append(value)
            return Slot(len(self.inputs) - 1)
        if type(value) is not slice and not nests.is_nest(value):
            check_static(value, self._source)
            if type(value) is FunctionType:
                self._scope.trace.objects.note_closure(value, self._source)
            return value
        check_text(value, self._source)
        if self._custom and not holds_traced(value):
            # The op may rely on getting this very list or dict.
            return self._scope.trace.objects.pass_container(value)
        before = len(self.inputs)
        if type(value) is slice:
            built = slice(*map(self.template, (value.start, value.stop, value.step)))
        else:
            built = nests.rebuild(value, [self.template(value[k]) for k in nests.keys(value)])
        return built if len(self.inputs) > before else Verbatim(_unwrapped(built))


def _unwrapped(built: Any) -> Any:
    return nests.map_leaves(lambda leaf: leaf.value if type(leaf) is Verbatim else leaf, built)


def record_call(
    kernel: Kernel, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[Value, Scope, Known]:
    scope = current_scope()
    if scope is None:
        raise escaped(next(filter(is_traced, nests.leaves((args, dict(kwargs))))))
    source = user_source()
    arguments = _Arguments(scope, source, kernel.custom)
    call = Call(
        kernel,
        tuple(map(arguments.template, args)),
        {name: arguments.template(value) for name, value in kwargs.items()},
        errstate_change(scope),
    )
    for index in call.written:
        if not is_traced(target := arguments.originals[index]):
            scope.trace.constants.note_write(target, source, is_certain=not kernel.unknown)
    scope.log.append((source, call))
    node = scope.add(call, arguments.inputs, source)
    return Value(node), scope, _what_is_known(kernel, arguments.originals)


def errstate_change(scope: Scope) -> dict[str, Any] | None:
    now, outside = np.geterr(), scope.trace.errstate
    return None if now == outside else dict(now.items() - outside.items())


def _what_is_known(kernel: Kernel, operands: list[Any]) -> Known:
    if kernel.custom or not kernel.pure:
        return Known.NOTHING
    known = min((x._known if is_traced(x) else Known.SHAPE for x in operands), default=Known.VALUE)
    return Known.VALUE if known and kernel.category is Category.DESCRIPTION else known
