"""Kernels made from users' own functions: with retries and timeouts."""

import contextvars
import dis
import functools
import inspect
import re
import threading
from collections.abc import Callable, Container
from concurrent import futures
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

import anyio

from dataflow.ops.base import Kernel
from dataflow.ops.definitions import ResultKind
from dataflow.ops.library.read_only_arguments import ReadOnlyArguments
from dataflow.ops.stopping import check_stop, current_attendance, entry_point
from dataflow.ops.thread_settings import thread_settings, using_settings

_CUSTOM = "__dataflow_op__"


def is_async_callable(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


@dataclass(frozen=True, eq=False)
class CustomOp:
    """A user's function and the options of its `@op`."""

    function: Callable[..., Any]
    pure: bool
    ordered: bool
    retries: int
    timeout: float | None

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    @functools.cached_property
    def is_async(self) -> bool:
        return is_async_callable(self.function)

    @functools.cached_property
    def may_write_tensors(self) -> bool:
        """Whether its code shows a write. No tensor can be lent read-only, as an array is."""
        code = getattr(inspect.unwrap(self.function), "__code__", None)
        return not self.pure and (code is None or _shows_a_write(code))

    def kernel(self, lasting: Container[int]) -> Kernel:
        """The kernel for one trace. `lasting` has the ids of the caller's own lists and dicts."""
        function = functools.partial(self._lend_async if self.is_async else self._lend, lasting)
        return Kernel(
            self.name,
            function,
            pure=self.pure,
            ordered=self.ordered,
            unknown=self.ordered,
            result=ResultKind.VIEW_OF_ANY,
            custom=True,
            is_async=self.is_async,
        )

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        for _ in range(self.retries):
            try:
                return self._attempt(args, kwargs)
            except Exception:
                check_stop()
        return self._attempt(args, kwargs)

    async def call_async(self, /, *args: Any, **kwargs: Any) -> Any:
        for _ in range(self.retries):
            try:
                return await self._attempt_async(args, kwargs)
            except Exception:
                await anyio.lowlevel.checkpoint()
        return await self._attempt_async(args, kwargs)

    def attach_to(self, wrapper: Callable[..., Any]) -> None:
        """Have `custom_op_of` give this op for a function."""
        setattr(wrapper, _CUSTOM, (wrapper, self))

    def _attempt(self, args: Any, kwargs: Any) -> Any:
        if self.timeout is None:
            return self.function(*args, **kwargs)
        outcome: futures.Future[Any] = futures.Future()
        settings = thread_settings()

        def work() -> None:
            try:
                with using_settings(settings), current_attendance.get()():
                    result = _call(self.function, args, kwargs)
                outcome.set_result(result)
            except BaseException as error:
                outcome.set_exception(error)

        # The attempt may be in a compiled call, so it gets a thread that can be abandoned.
        run = contextvars.copy_context().run
        thread = threading.Thread(target=run, args=(work,), name="dataflow-op", daemon=True)
        thread.start()
        thread.join(self.timeout)
        if not outcome.done():
            raise self._timed_out()
        return outcome.result()

    async def _attempt_async(self, args: Any, kwargs: Any) -> Any:
        if self.timeout is None:
            return await self.function(*args, **kwargs)
        with anyio.move_on_after(self.timeout):
            return await self.function(*args, **kwargs)
        raise self._timed_out()

    def _timed_out(self) -> TimeoutError:
        return TimeoutError(f"The op {self.name} did not finish within {self.timeout} s.")

    def _loan(self, lasting: Container[int]) -> ReadOnlyArguments:
        is_watched = not (self.ordered or self.may_write_tensors)
        return ReadOnlyArguments(lasting, read_only=not self.ordered, watches_tensors=is_watched)

    def _lend(self, lasting: Container[int], /, *args: Any, **kwargs: Any) -> Any:
        with self._loan(lasting) as loan:
            return loan.take_back(self.call(*map(loan.lend, args), **loan.lend_each(kwargs)))

    async def _lend_async(self, lasting: Container[int], /, *args: Any, **kwargs: Any) -> Any:
        with self._loan(lasting) as loan:
            return loan.take_back(
                await self.call_async(*map(loan.lend, args), **loan.lend_each(kwargs))
            )


def _shows_a_write(code: CodeType) -> bool:
    """Whether it has `x[i] = v`, `x += v`, `x.add_(v)`, `out=x` or a step of training."""
    steps = [*dis.get_instructions(code)]
    return (
        any(x.opname in ("STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR") for x in steps)
        or any(x.opname == "BINARY_OP" and x.argrepr.endswith("=") for x in steps)
        or any(x in ("backward", "step") or re.fullmatch(r"\w*[^_]_", x) for x in code.co_names)
        or any(type(x) is tuple and "out" in x for x in code.co_consts)
        or any(_shows_a_write(x) for x in code.co_consts if type(x) is CodeType)
    )


@entry_point
def _call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


def custom_op_of(function: Any) -> CustomOp | None:
    """The op that a function stands for. Another decorator may have copied the attribute."""
    found = vars(function).get(_CUSTOM) if type(function) is FunctionType else None
    return found[1] if found and found[0] is function else None


def op_behind(kernel: Kernel) -> CustomOp | None:
    owner = getattr(getattr(kernel.function, "func", None), "__self__", None)
    return owner if isinstance(owner, CustomOp) else None


def users_function(kernel: Kernel) -> Callable[..., Any]:
    """The function that `@op` was put on, or for any other kernel its own."""
    return (op_behind(kernel) or kernel).function
