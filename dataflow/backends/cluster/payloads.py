"""Sends a graph and its arguments away, and brings back its outcome, by copy and restore.

Both sides number the objects that were sent. A reply refers to them by number, and carries the
state of those that changed. So a result that is an argument, or a view of one, still is.
"""

import contextlib
import functools
import io
import pickle
import sys
from collections.abc import Container, Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

from dataflow.backends.cluster import memory, states
from dataflow.backends.cluster.captures import Unshippable
from dataflow.backends.cluster.inventory import Inventory
from dataflow.forks import fork_safe_lock
from dataflow.frontend.conversion.environment import Namespace
from dataflow.frontend.conversion.inlining import decorated
from dataflow.frontend.conversion.sources import SYNTAX_DIGEST, code_digest
from dataflow.frontend.tracing.decorators import op
from dataflow.graph.nodes import Graph
from dataflow.ops.base import Kernel
from dataflow.ops.library import intrinsics, syntax, table
from dataflow.ops.library.custom import custom_op_of
from dataflow.values.ownership import is_users

_KERNELS = [
    kernel
    for holder in (vars(intrinsics), vars(syntax), syntax.NOTES, table.OPERATORS)
    for kernel in holder.values()
    if isinstance(kernel, Kernel)
]
"""The scheduler knows these by their identity."""

_registry_lock = fork_safe_lock()
_restore_lock = fork_safe_lock()


class TaskPayload:
    """The sender's side."""

    def __init__(self, graph: Graph, values: Sequence[Any], callers: Container[int]) -> None:
        inventory = Inventory(graph, values, callers)
        self._objects = list(inventory.objects.values())
        self._draws = [
            states.ChangeDetector(x) for x in self._objects if isinstance(x, states.RANDOM)
        ]
        file = io.BytesIO()
        with _refusing("it cannot be pickled"):
            _Sender(file, inventory).dump((graph, list(values), self._objects))
        self.data = file.getvalue()

    def take_reply(self, reply: bytes) -> Any:
        """The outcome. What the worker changed is now changed here."""
        with _refusing("its outcome cannot be unpickled"):
            outcome, changes = _Receiver(reply, self._objects).load()
        changed = {id(value) for value, _ in changes}
        with _restore_lock:
            if any(id(draws.value) in changed and draws.has_changed() for draws in self._draws):
                raise Unshippable("something else drew from its random generator meanwhile")
            for value, state in changes:
                states.write(value, state)
        return outcome


class Delivery:
    """The worker's side."""

    def __init__(self, data: bytes) -> None:
        with _refusing("the worker cannot unpickle it"):
            self.graph, self.values, self._objects = pickle.loads(data)
        self._snapshots = [states.ChangeDetector(x) for x in self._objects if states.is_stateful(x)]

    def reply(self, outcome: Any) -> bytes:
        changes = [(s.value, states.read(s.value)) for s in self._snapshots if s.has_changed()]
        file = io.BytesIO()
        with _refusing("its outcome cannot be pickled"):
            _Replier(file, self._objects).dump((outcome, changes))
        return file.getvalue()


@contextlib.contextmanager
def _refusing(reason: str) -> Iterator[None]:
    try:
        yield
    except Unshippable:
        raise
    except Exception as error:
        raise Unshippable(f"{reason} ({type(error).__name__}: {error})") from error


class _Sender(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, inventory: Inventory) -> None:
        super().__init__(file)
        self._excerpts = inventory.excerpts

    def reducer_override(self, value: Any) -> Any:
        if memory.is_plain(value):
            return memory.reduce(value)
        if isinstance(value, Kernel) and value in _KERNELS:
            return _kernel, (_KERNELS.index(value),)
        if isinstance(value, Namespace):
            return Namespace, ({},), self._excerpts.get(id(value))
        if isinstance(value, ModuleType) and is_users(value.__name__):
            return _Excerpt, (value.__name__,), self._excerpts.get(id(value))
        if graphs := decorated(value):
            return _same, (graphs.original,)  # Only a direct call can be made of it there.
        if custom := custom_op_of(value):
            options = {
                key: getattr(custom, key) for key in ("pure", "ordered", "retries", "timeout")
            }
            return functools.partial(op, **options), (custom.function,)
        if isinstance(value, FunctionType | type) and is_users(value.__module__):
            with _by_value(value.__module__):
                reduced = super().reducer_override(value)
            if type(value) is FunctionType and type(reduced) is tuple:
                # The worker has no source to tell it from other code by.
                attributes, slots = reduced[2]
                state = attributes | {SYNTAX_DIGEST: code_digest(value)}, slots
                return (*reduced[:2], state, *reduced[3:])
            return reduced
        return super().reducer_override(value)


@contextlib.contextmanager
def _by_value(name: str) -> Iterator[None]:
    """cloudpickle's registry belongs to the application, so it is left as it was."""
    with _registry_lock, contextlib.ExitStack() as stack:
        module = sys.modules.get(name)
        if module and module.__name__ == name not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


class _Excerpt(ModuleType):
    """Stands for one of the user's modules, with the attributes that the code names."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise Unshippable(f"it looks up {self.__name__}.{name} in a way that cannot be foreseen")


class _Replier(pickle.Pickler):
    def __init__(self, file: io.BytesIO, sent: list[Any]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._numbers = {id(value): number for number, value in enumerate(sent)}

    def persistent_id(self, value: Any) -> int | None:
        return self._numbers.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if memory.is_plain(value):
            return memory.reduce(value)
        if isinstance(value, BaseException):
            return _reduce_error(value)
        return NotImplemented


class _Receiver(pickle.Unpickler):
    def __init__(self, data: bytes, sent: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._sent = sent

    def persistent_load(self, number: int) -> Any:
        return self._sent[number]


def _reduce_error(error: BaseException) -> tuple[Any, ...]:
    """Pickle would call the class with the error's `args`, which few constructors take."""
    base: Any = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
    state: Any = object.__getstate__(error)
    fields, slots = state if isinstance(state, tuple) else (state, {})
    attributes = {**(fields or {}), **slots, "__cause__": error.__cause__}
    return _error, (type(error), base, base.__reduce__(error)[1], attributes)


def _error(kind: type, base: Any, args: tuple[Any, ...], attributes: dict[str, Any]) -> Any:
    error = base.__new__(kind, *args)
    base.__init__(error, *args)
    for name, value in attributes.items():
        BaseException.__setattr__(error, name, value)
    return error


def _kernel(index: int) -> Kernel:
    return _KERNELS[index]


def _same(value: Any) -> Any:
    return value
