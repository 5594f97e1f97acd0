"""How a graph is called: from a function's arguments to parameters, and back to its result."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np

from dataflow.errors import GraphError
from dataflow.ops.base import Slot, fill
from dataflow.ops.source import Source
from dataflow.values import nests
from dataflow.values.arrays import (
    is_data,
    is_generator,
    is_mutable,
    is_number,
    owner,
    private_copies,
    storage_of,
)


class ArrayKind(NamedTuple):
    """What the optimizer may rely on about a plain array or a number."""

    type: type
    dtype: Any = None
    ndim: int = 0
    is_c_contiguous: bool = True


def plain_kind(value: Any) -> ArrayKind | None:
    if type(value) is np.ndarray and value.dtype.kind in "biufc" and value.dtype.isnative:
        return ArrayKind(np.ndarray, value.dtype, value.ndim, value.flags.c_contiguous)
    return ArrayKind(type(value)) if is_number(value) else None


def are_of_kinds(values: Sequence[Any], assumed: Mapping[int, ArrayKind]) -> bool:
    return all(plain_kind(values[index]) == kind for index, kind in assumed.items())


def mutability(value: Any) -> str:
    """The distinction between values that the order of writes relies on."""
    if is_generator(value):
        return "a random generator"
    return "an array" if is_mutable(value) else "a number"


# What tracing can learn about an input, and so must find unchanged in every run.
FACTS: dict[str, Any] = {
    "shape": np.shape,
    "ndim": np.ndim,
    "size": np.size,
    "dtype": lambda value: getattr(value, "dtype", None),
    "length": lambda value: next(iter(np.shape(value)), None),
    "type": type,
    "kind": mutability,
}


class Guard(NamedTuple):
    """Something that converting a function relied on."""

    subject: str
    holds: Callable[[Sequence[Any]], bool]
    """Takes the parameters' values."""


@dataclass(eq=False)
class Signature:
    """The mapping from a call's arguments to a graph's parameters, and from its results back."""

    name: str
    source: Source
    arguments: tuple[Any, ...]
    """The traced call's arguments, with slots in place of their arrays and numbers."""
    argument_names: Sequence[str]
    result: Any = None
    """The function's result, with slots in place of the graph's results."""
    facts: dict[tuple[int, str], Any] = field(default_factory=dict)
    """(parameter, key of `FACTS`) -> what tracing read."""
    kinds: list[ArrayKind | None] = field(default_factory=list)
    """The kinds of the traced call's parameters."""
    memory_groups: dict[int, int] = field(default_factory=dict)
    """In a graph that writes: array parameter -> a label shared by those that may overlap."""
    written_groups: set[int] = field(default_factory=set)
    constant_memory: dict[int, Any] = field(default_factory=dict)
    """The owners of the graph's constant arrays, by `id`."""
    written_in_place: frozenset[int] = frozenset()
    """The parameters whose arrays it writes into, and not into copies of them."""
    in_order: bool = False
    """Some of it was converted from source, so errors come in the order of the direct call's."""
    guards: list[Guard] = field(default_factory=list)
    complete: Callable[[Sequence[Any]], list[Any]] | None = None
    """For a converted function: gives the parameters' values, with defaults, for a call."""
    origin: Callable[..., Any] | None = None
    """A converted graph's function. An old checkpoint needs it converted as it was then."""

    def broken_guard(self, values: Sequence[Any]) -> Guard | None:
        return next((guard for guard in self.guards if not guard.holds(values)), None)

    def in_place(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The arguments, with each keyword's value at the position of its name."""
        bound = len(getattr(self.complete, "first", ()))  # A method's `self` is given already.
        names = self.argument_names[bound + len(args) :][: len(kwargs)]
        if sorted(names) != sorted(kwargs):
            self._refuse(
                f"the arguments ({', '.join(self.argument_names[bound:])})",
                f"{len(args)} and then {', '.join(kwargs)}",
            )
        return [*args, *(kwargs[name] for name in names)]

    def bind(self, args: Sequence[Any]) -> list[Any]:
        """The parameters' values for a call. Refuses arguments that the trace does not fit."""
        values = self.complete(args) if self.complete else self._bind_leaves(args)
        if guard := self.broken_guard(values):
            raise GraphError(
                f"The graph of {self.name} does not fit this run: {guard.subject} is not what it "
                "was when traced. Trace it again, or run the function itself."
            )
        return values

    def _bind_leaves(self, args: Sequence[Any]) -> list[Any]:
        if len(args) != len(self.arguments):
            self._refuse(f"{len(self.arguments)} arguments", str(len(args)))
        names: list[str] = []
        values: list[Any] = []
        for template, arg, name in zip(self.arguments, args, self.argument_names, strict=True):
            for path, value in self._match(template, arg, name):
                names.append(path)
                values.append(value)
        for (index, fact), expected in self.facts.items():
            actual = FACTS[fact](values[index])
            if actual is None or actual != expected:
                self._refuse(f"the {fact} of {names[index]} as {expected}", str(actual))
        self._check_overlap(names, values)
        return values

    def finish(self, results: Sequence[Any]) -> Any:
        """The function's result. The caller may change it without changing the graph."""
        found = nests.leaves(list(results)) if self.constant_memory else ()
        shared = {
            id(x): x for x in found if id(owner(x)) in self.constant_memory and not is_generator(x)
        }
        if not shared:
            return fill(self.result, results)
        copies = dict(zip(shared, private_copies(*shared.values()), strict=True))

        def unshared(leaf: Any) -> Any:
            # One constant may stand for arrays that a direct call makes anew in each iteration.
            if id(leaf) not in shared:
                return leaf
            return copies.pop(id(leaf)) if id(leaf) in copies else private_copies(leaf)[0]

        return fill(self.result, nests.map_leaves(unshared, list(results)))

    def _match(self, template: Any, arg: Any, path: str) -> Iterator[tuple[str, Any]]:
        if type(template) is Slot:
            if not is_data(arg):
                self._refuse(f"an array or a number as {path}", f"a {type(arg).__name__}")
            yield path, arg
        elif nests.is_nest(template):
            if not nests.same_outline(template, arg):
                self._refuse(f"{nests.outline(template)} as {path}", nests.outline(arg))
            for key in nests.keys(template):
                yield from self._match(template[key], arg[key], f"{path}[{key!r}]")
        elif not same_static(expected := fill(template, ()), arg):
            self._refuse(f"{path} = {expected!r}", repr(arg))

    def _check_overlap(self, names: list[str], values: list[Any]) -> None:
        first_user: dict[int, int] = {}
        for index, group in self.memory_groups.items():
            other = first_user.setdefault(id(storage_of(values[index])), index)
            groups = {group, self.memory_groups[other]}
            if len(groups) == 2 and groups & self.written_groups:
                self._refuse(
                    f"{names[other]} and {names[index]} apart, and writes into one of them",
                    "two that share memory",
                )

    def _refuse(self, expected: str, actual: str) -> NoReturn:
        raise GraphError(
            f"The graph of {self.name} was traced with {expected}, but this run gives {actual}. "
            "Trace it again with these arguments, or run the function itself."
        )


def same_static(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) and (first == second) is True)


def checked_keywords(kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    """A copy of a caller's `kwargs`."""
    if kwargs is None:
        return {}
    if not (isinstance(kwargs, Mapping) and all(isinstance(name, str) for name in kwargs)):
        raise TypeError(
            f"kwargs must be a dict of the function's keywords, as in kwargs={{'tol': 1e-9}}, not "
            f"{kwargs!r:.100}."
        )
    return dict(kwargs)
