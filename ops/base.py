"""The ops that every graph is made of: parameters, constants, tokens and calls."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dataflow.ops.definitions import OF_TENSORS, OpDef, ResultKind
from dataflow.values import nests


class Op:
    """What a node does."""

    __slots__ = ()

    @property
    def kind(self) -> str:
        return type(self).__name__

    @property
    def outputs(self) -> int:
        return 1

    @property
    def is_effect(self) -> bool:
        """Whether it reads or changes something that is not among the graph's values."""
        return False

    @property
    def is_required(self) -> bool:
        """Whether it runs even when nothing uses its result."""
        return self.is_effect


class Parameter(Op):
    """A value given to a graph or to a body."""

    __slots__ = ()


class Token(Op):
    """Gives `None` once its control inputs are done, to carry order out of a body."""

    __slots__ = ()


@dataclass(eq=False, slots=True)
class Constant(Op):
    """A value that is part of the graph."""

    value: Any


@dataclass(frozen=True, eq=False)
class Kernel(OpDef):
    """One spelling of an operation: the function that a call runs, and how Python writes it."""

    name: str
    """What files and events call it, such as `numpy.sum` or `method.sum`."""
    function: Callable[..., Any]
    custom: bool = False
    """It is the user's own code, so it may block or be slow."""
    is_async: bool = False
    parameters: tuple[str, ...] = ()
    """The names of its positional parameters, where they are known."""
    operator: str | None = None
    """The Python expression that equals a call, as in `{0} + {1}`."""
    method: str | None = None
    """The name of the first argument's method that equals a call."""
    attribute: str | None = None
    """The name of the first argument's attribute that a call gets, or sets to the second."""

    def __post_init__(self) -> None:
        if not (self.operation or self.custom or self.unknown or self.attribute):
            object.__setattr__(self, "operation", self.name)

    @property
    def module(self) -> str:
        """Where its name comes from, such as `numpy`, `operator` or `method`."""
        return "" if self.custom else self.name.rpartition(".")[0]

    @property
    def is_of_tensors(self) -> bool:
        return self.operation.startswith(OF_TENSORS)

    @property
    def is_augmented(self) -> bool:
        """Whether it is `+=` or the like, which writes only into what is mutable."""
        return self.module == "operator" and self.writes_first and self.operation != "setitem"

    @property
    def label(self) -> str:
        """Its name without that, for people."""
        return self.name.rpartition(".")[2]


@dataclass(frozen=True, slots=True)
class Slot:
    """Marks the place of a node's input among the arguments of a call."""

    index: int


@dataclass(eq=False, slots=True)
class Verbatim:
    """Holds an argument that is passed as it is, even if it is a nest."""

    value: Any


def slots(template: Any) -> Iterator[int]:
    """The inputs that a template refers to."""
    for leaf in nests.leaves(template):
        if type(leaf) is Slot:
            yield leaf.index
        elif type(leaf) is slice:
            yield from slots((leaf.start, leaf.stop, leaf.step))


def fill(template: Any, inputs: Sequence[Any]) -> Any:
    """The template, with each slot replaced by its input."""
    kind = type(template)
    if kind is Slot:
        return inputs[template.index]
    if kind is Verbatim:
        return template.value
    if kind is slice:
        return slice(*fill((template.start, template.stop, template.step), inputs))
    if nests.is_nest(template):
        return nests.rebuild(template, [fill(template[k], inputs) for k in nests.keys(template)])
    return template


@dataclass(eq=False, slots=True)
class Call(Op):
    """A kernel applied to arguments, in which slots stand for the node's inputs."""

    kernel: Kernel
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    errstate: Mapping[str, Any] | None = None
    """The `np.errstate` settings that the user's code put around the call."""
    in_order: bool = False
    """It was converted from source, so it runs, and may raise, wherever the direct call's would."""
    impure: bool | None = None
    """Whether it is an effect, where its arguments decide that and not its kernel."""
    light: bool = False
    """It is expected to take next to no time or memory. Only speed may depend on this."""
    runs_unknown_code: bool = False
    """Its kernel is unknown, or an argument is an object whose class may do anything.
    Autograd counts too, where it records the call."""
    why_opaque: str | None = None
    """Why it is one op that Python runs, so that any loop in it is no frame."""
    written: tuple[int, ...] = field(init=False)
    """The inputs that the call may change."""

    def __post_init__(self) -> None:
        self.written = tuple(slots(self._written_arguments()))

    @property
    def kind(self) -> str:
        return self.kernel.name

    @property
    def is_effect(self) -> bool:
        return not self.kernel.pure if self.impure is None else self.impure

    @property
    def may_do_anything(self) -> bool:
        """Whether it runs unknown code. In a traced graph, its kernel alone decides that."""
        return self.runs_unknown_code or (self.impure is None and self.kernel.unknown)

    @property
    def is_required(self) -> bool:
        return bool(self.written) or self.kernel.check or self.in_order or self.is_effect

    @property
    def viewed(self) -> tuple[int, ...]:
        """The inputs that the result may share memory with."""
        if self.kernel.result in (ResultKind.FRESH, ResultKind.IMMUTABLE):
            return self.written
        if self.kernel.result is ResultKind.VIEW_OF_FIRST and self.args:
            return (*slots(self.args[0]), *self.written)
        return tuple(slots((self.args, self.kwargs)))

    @property
    def function(self) -> Callable[..., Any]:
        function, errstate = self.kernel.function, self.errstate
        if errstate is None:
            return function

        async def awaited(*args: Any, **kwargs: Any) -> Any:
            with np.errstate(**errstate):
                return await function(*args, **kwargs)

        # NumPy copies the function's attributes, which fails for `type` on early Python 3.12.
        wrapped = functools.partial(function) if function is type else function
        return awaited if self.kernel.is_async else np.errstate(**errstate)(wrapped)

    def on_inputs(self) -> Callable[..., Any]:
        """The call as a function of the node's inputs."""
        function, args, kwargs = self.function, self.args, self.kwargs
        if not kwargs:
            kinds = [type(arg) for arg in args]
            if all(kind is Slot for kind in kinds):
                return function  # Slots are numbered in the order of the arguments.
            if kinds in ([Slot, int], [Slot, float]):
                return lambda first: function(first, args[1])
            if kinds in ([int, Slot], [float, Slot]):
                return lambda second: function(args[0], second)
        return lambda *inputs: function(*fill(args, inputs), **fill(kwargs, inputs))

    def _written_arguments(self) -> list[Any]:
        kernel = self.kernel
        if kernel.unknown:
            return [self.args, self.kwargs]
        if kernel.custom:
            return []
        named = dict(zip(kernel.parameters, self.args, strict=False), **self.kwargs)
        written = [named["out"]] if "out" in named else []
        if (
            kernel.writes_first
            or named.get("overwrite_input", False) is not False
            or named.get("inplace", False) is not False
            or (kernel.operation == "nan_to_num" and named.get("copy", True) is not True)
        ):
            first = (named.get(name) for name in kernel.parameters[:1] or named)
            written.append(self.args[0] if self.args else [*first])
        if any(key.startswith("overwrite_") and named[key] is not False for key in named):
            written += [self.args, self.kwargs] if kernel.name.startswith("scipy.") else []
        if kernel.operation == "generator.shuffle":
            written.append(named.get("x"))
        if kernel.is_of_tensors:
            written.append(named.get("generator"))
        return written


def why_opaque(op: Op) -> str:
    """Why a loop that runs inside this op is no frame."""
    if isinstance(op, Call) and op.why_opaque:
        return op.why_opaque
    if isinstance(op, Call) and op.kernel.custom:
        return f"{op.kind} is declared as one op"
    return "it runs inside an op, in code that is not converted"
