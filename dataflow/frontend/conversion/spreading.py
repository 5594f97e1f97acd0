"""Calls with `*args` and `**kwargs`, where only the run can tell which parameter gets what."""

import ast
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from dataflow.frontend.conversion import names
from dataflow.frontend.conversion.activation import Callee
from dataflow.frontend.conversion.sources import (
    SYNTAX_DIGEST,
    Definition,
    clone,
    compile_definition,
    syntax_digest,
)
from dataflow.frontend.conversion.symbolic_values import NONE, Builder, Dynamic, SymbolicValue
from dataflow.ops.base import Kernel, Verbatim
from dataflow.ops.library import syntax

MAPPING = "**"
"""Among a call's keywords, one whose name starts so stands for a whole mapping."""


@dataclass(frozen=True)
class Starred:
    """Among a call's arguments: a tuple of any number of them."""

    items: Dynamic


def is_spread(args: Sequence[Any], kwargs: Mapping[str, SymbolicValue]) -> bool:
    return Starred in map(type, args) or any(name.startswith(MAPPING) for name in kwargs)


def emit_call(
    kernel: Kernel,
    callee: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, SymbolicValue],
    builder: Builder,
) -> Dynamic:
    """One op for the call. A lone argument travels in a tuple, so that all are containers alike."""
    positional = [arg.items if type(arg) is Starred else (arg,) for arg in args]
    labels = tuple(None if name.startswith(MAPPING) else name for name in kwargs)
    keywords = [
        x if name is None else (x,) for name, x in zip(labels, kwargs.values(), strict=True)
    ]
    return builder.emit(kernel, callee, Verbatim(labels), *positional, *keywords)


def bind(
    callee: Callee, args: Sequence[Any], kwargs: Mapping[str, SymbolicValue], builder: Builder
) -> dict[str, SymbolicValue]:
    """The value of each parameter. Those that the call's text decides keep what is known of them.

    For the others, the run calls a function with the same parameters, which gives them back. So
    a call that does not fit raises Python's own error.
    """
    given = callee.definition.args
    leading = itertools.takewhile(lambda arg: type(arg) is not Starred, args)
    positional = (parameter.arg for parameter in [*given.posonlyargs, *given.args])
    known: dict[str, SymbolicValue] = dict(zip(positional, leading, strict=False))
    args = [*[NONE] * len(known), *args[len(known) :]]
    by_name = {parameter.arg for parameter in [*given.args, *given.kwonlyargs]}
    known |= {name: item for name, item in kwargs.items() if name in by_name}
    kwargs = {name: NONE if name in by_name else item for name, item in kwargs.items()}

    gathering = [parameter.arg for parameter in (given.vararg, given.kwarg) if parameter]
    parameters = names.parameters_of(callee.definition)
    bound = emit_call(syntax.BIND, Verbatim(_binder(callee)), args, kwargs, builder)
    for name in (name for name in parameters if name not in known):
        if name in gathering:
            known[name] = builder.emit(syntax.GATHERED, bound, name)
        else:
            default = callee.defaults(name)
            known[name] = builder.emit(
                syntax.ARGUMENT, bound, name, NONE if default is None else default
            )
    return {name: known[name] for name in parameters}


def _binder(callee: Callee) -> FunctionType:
    """A function with the callee's parameters, which returns them by name."""
    given = callee.definition.args
    pairs = (f"{name!r}: {name}" for name in names.parameters_of(callee.definition))
    definition: Definition = ast.Lambda(
        clone(given), ast.parse(f"{{{', '.join(pairs)}}}", mode="eval").body
    )
    binder = FunctionType(compile_definition(definition, [], callee.code), {})
    positional = [parameter.arg for parameter in [*given.posonlyargs, *given.args]]
    keywords = [parameter.arg for parameter in given.kwonlyargs]
    binder.__defaults__ = tuple(syntax.UNBOUND for name in positional if name in callee.optional)
    binder.__kwdefaults__ = {name: syntax.UNBOUND for name in keywords if name in callee.optional}
    binder.__qualname__ = callee.qualified_name
    vars(binder)[SYNTAX_DIGEST] = syntax_digest([definition])
    return binder
