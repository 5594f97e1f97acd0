"""Finds every object that some work can reach, and refuses those that cannot travel."""

import datetime
import functools
import inspect
import operator
import re
from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import PurePath
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from dataflow.backends.cluster import states
from dataflow.backends.cluster.captures import AttributePath, Unshippable, captures, check_attribute
from dataflow.frontend.conversion.environment import ABSENT, Namespace
from dataflow.frontend.conversion.inlining import decorated
from dataflow.graph.nodes import OUTSIDE, Graph, Node, While
from dataflow.ops.base import Call, Constant, Slot, Verbatim, fill
from dataflow.ops.definitions import ResultKind
from dataflow.ops.library import known, syntax
from dataflow.ops.library.custom import custom_op_of, users_function
from dataflow.values import nests
from dataflow.values.abstract_types import is_immutable
from dataflow.values.arrays import is_data
from dataflow.values.ownership import is_users

_VALUES = (
    *(Slot, syntax.Failure, operator.attrgetter, operator.itemgetter, np.ufunc),
    *(PurePath, re.Pattern, datetime.date, datetime.timedelta, type(np.sum)),
)
_CLASS_MACHINERY = re.compile(r"_.*_|_abc_impl|_field_defaults")


def check_ops(nodes: Iterable[Node]) -> None:
    """Refuse what is tied to this process whatever the values are."""
    for node in nodes:
        if isinstance(node.op, Call) and node.op.kernel.is_async:
            raise Unshippable(
                f"{node.text} ({node.source}) is async, and belongs on this event loop"
            )
        if isinstance(node.op, Call) and node.op.kernel.is_of_tensors and OUTSIDE in node.writes:
            raise Unshippable(
                f"{node.text} ({node.source}) uses this process's autograd graph or random state"
            )
        if node.op.kind.startswith("set_attribute."):
            raise Unshippable(f"{node.text} ({node.source}) assigns to a global or an attribute")
        for inner in node.op.graphs if isinstance(node.op, While) else ():
            for read in inner.nodes:
                kernel = read.op.kernel if isinstance(read.op, Call) else None
                if kernel and kernel.result is ResultKind.OUTSIDE and not kernel.pure:
                    raise Unshippable(f"{read} reads a flag that another thread may set")


def containers_in(values: Sequence[Any]) -> set[int]:
    """The ids of the containers among these values, at any depth."""
    found: set[int] = set()
    pending = list(values)
    for value in pending:
        is_container = isinstance(value, tuple) or states.is_container(value)
        if is_container and id(value) not in found:
            found.add(id(value))
            pending += value if isinstance(value, tuple) else states.read(value)
    return found


class Inventory:
    """The objects with an identity that a graph and its arguments lead to.

    An effect may change whatever it reaches, at a time that others can see. So a graph with
    effects may reach nothing of the caller's that can change, but for the data that flows
    along its edges. `callers` has the ids of the caller's containers among the arguments.
    """

    def __init__(self, graph: Graph, values: Sequence[Any], callers: Container[int]) -> None:
        self.objects: dict[int, Any] = {}
        self.excerpts: dict[int, dict[str, Any]] = {}
        """What is read from each of the user's modules, by the module's id."""
        nodes = graph.nodes
        check_ops(nodes)
        self._callers = callers
        self._effect = next(filter(_is_effect, nodes), None)
        # What is captured comes first, as an object is judged where it is first found.
        for node in nodes:
            if isinstance(node.op, Call) and not node.only_describes:
                self._add_call(node, node.op)
        for node in nodes:
            if isinstance(node.op, Constant):
                self._add(node.name, node.op.value, is_captured=not is_data(node.op.value))
        for parameter, value in zip(graph.parameters, values, strict=True):
            self._add(parameter.name, value, is_captured=False)

    def _add_call(self, node: Node, call: Call) -> None:
        subject = f"an argument of {node.text}"
        self._add(node.text, users_function(call.kernel), is_captured=True)
        if call.kernel.attribute and call.args and type(call.args[0]) is not Slot:
            for name, value in self._follow(
                subject, fill(call.args[0], ()), (call.kernel.attribute,)
            ):
                self._add(name, value, is_captured=True)
        for leaf in nests.leaves((call.args, dict(call.kwargs))):
            self._add(subject, leaf.value if type(leaf) is Verbatim else leaf, is_captured=True)

    def _add(self, name: str, root: Any, *, is_captured: bool) -> None:
        pending = [(name, root)]
        while pending:
            name, value = pending.pop()
            if id(value) in self.objects or _is_plain(value):
                continue
            self.objects[id(value)] = value
            if self._effect and _can_change(value):
                is_theirs = is_captured or id(value) in self._callers
                if is_theirs or is_users(type(value).__module__):
                    raise Unshippable(
                        f"{self._effect} has effects, and could change {name}, which is or holds "
                        f"a {type(value).__name__} of this process"
                    )
            if not is_captured and callable(value):
                del self.objects[id(value)]
                self._add(name, value, is_captured=True)
            else:
                pending += self._inside(name, value)

    def _inside(self, name: str, value: Any) -> Iterable[tuple[str, Any]]:
        if inspect.isroutine(value):
            check_attribute(str(getattr(value, "__module__", "")), getattr(value, "__name__", ""))
        if isinstance(value, FunctionType):
            return self._inside_function(value)
        if isinstance(value, type):
            return _inside_class(value)
        if isinstance(value, ModuleType | Namespace):
            self.excerpts.setdefault(id(value), {})
            return ()
        return ((name, part) for part in _parts(name, value))

    def _inside_function(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        name = function.__name__
        if decorated(function) or custom_op_of(function):
            yield name, vars(function)["__wrapped__"]
        elif is_users(function.__globals__.get("__name__")):
            defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
            yield from ((f"a default of {name}", value) for value in defaults)
            yield from vars(function).items()
            for capture in captures(function):
                yield from self._follow(*capture)
        else:  # A library's wrapper. What it keeps for itself is its own affair.
            for held in (x for cell in function.__closure__ or () for x in states.read(cell)):
                if isinstance(held, FunctionType):
                    yield name, held
                elif type(held) is dict and "__builtins__" in held:
                    raise Unshippable("a closure in it runs as plain Python, among your globals")

    def _follow(self, name: str, value: Any, path: AttributePath) -> Iterator[tuple[str, Any]]:
        """A value, and what a row of attributes leads to for as long as it is among modules."""
        yield name, value
        for attribute in path:
            if not isinstance(value, ModuleType | Namespace):
                return
            holder, value = value, vars(value).get(attribute, ABSENT)
            if isinstance(holder, ModuleType) and not is_users(holder.__name__):
                check_attribute(holder.__name__, attribute)
            elif value is not ABSENT:
                self.excerpts.setdefault(id(holder), {})[attribute] = value
                yield attribute, value


def _is_effect(node: Node) -> bool:
    op = node.op
    return isinstance(op, Call) and (OUTSIDE in node.writes or (op.kernel.custom and op.is_effect))


def _is_plain(value: Any) -> bool:
    """Whether any copy is as good as the original, and holds nothing of the user's."""
    if isinstance(value, ModuleType):
        return not is_users(value.__name__)
    if isinstance(value, type):
        return not is_users(value.__module__)
    if is_immutable(value):
        return not is_users(type(value).__module__)
    # Dask's own events, queues and locks are handles to something on the scheduler.
    return isinstance(value, _VALUES) or type(value).__module__.startswith("distributed.")


def _can_change(value: Any) -> bool:
    if isinstance(value, tuple | frozenset) or is_immutable(value):
        return False
    if options := vars(type(value)).get("__dataclass_params__"):
        return not options.frozen
    return states.is_stateful(value) and not isinstance(value, FunctionType | type | ModuleType)


def _inside_class(kind: type) -> Iterator[tuple[str, Any]]:
    yield from ((base.__name__, base) for base in kind.__bases__)
    for name, member in vars(kind).items():
        if name.startswith("__annotate"):
            continue  # From Python 3.14, annotations are a function over the class's own scope.
        if isinstance(member, property):
            member = member.fget, member.fset
        member = getattr(member, "__func__", member)
        if isinstance(member, FunctionType):
            if inspect.unwrap(member).__code__.co_filename != "<string>":  # Not a generated one.
                yield name, member
        elif not (_CLASS_MACHINERY.fullmatch(name) or inspect.isdatadescriptor(member)):
            yield f"{kind.__name__}.{name}", member


def _parts(name: str, value: Any) -> Iterable[Any]:
    kind = type(value)
    if kind is functools.partial:
        return [value.func, *value.args, *value.keywords.values()]
    if kind in (MethodType, BuiltinMethodType):
        if value.__self__ is np.random.mtrand._rand:
            raise Unshippable("it uses numpy.random's own state, which belongs to this process")
        return [value.__self__, getattr(value, "__func__", None)]
    if kind is slice:
        return [value.start, value.stop, value.step]
    if kind in (set, frozenset) and len(value) > 1:
        raise Unshippable(f"{name} is or holds a set, and a copy may come in another order")
    if kind is dict and "__builtins__" in value:
        raise Unshippable("it looks up a global that is not there yet")
    if nests.is_nest(value) and isinstance(value, tuple):
        return [kind, *value]
    if kind is frozenset:
        return list(value)
    if kind is object or is_immutable(value):
        return [kind]
    if states.is_stateful(value):
        return [kind, *states.parts(value)]
    if callable(value) and known.known_kernel(value):
        return ()
    what = "an array of objects" if kind is np.ndarray and value.dtype.hasobject else None
    raise Unshippable(
        f"{name} is or holds {what or f'a {kind.__name__}'}, which has no faithful copy"
    )
