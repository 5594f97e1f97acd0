"""Kernels made from users' own functions: retries, timeouts and protected arguments."""

import contextvars
import functools
import inspect
import operator
import threading
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass
from typing import Any

import anyio

from dataflow.ops import nests
from dataflow.ops.base import Kernel, Result
from dataflow.ops.stopping import check_stop
from dataflow.ops.values import is_dense, owner


@dataclass(frozen=True)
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
        return any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__)))

    def kernel(self, untraced: frozenset[int]) -> Kernel:
        """The kernel for one call. `untraced` has the ids of arguments to pass as they are."""
        function: Callable[..., Any]
        if self.ordered:
            function = self.call_async if self.is_async else self.call
        else:
            protected = self._protected_async if self.is_async else self._protected
            function = functools.partial(protected, untraced)
        return Kernel(
            self.name,
            function,
            pure=self.pure,
            ordered=self.ordered,
            unknown=self.ordered,
            result=Result.VIEW_OF_ANY,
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

    def _attempt(self, args: Any, kwargs: Any) -> Any:
        if self.timeout is None:
            return self.function(*args, **kwargs)
        outcome: futures.Future[Any] = futures.Future()

        def work() -> None:
            try:
                outcome.set_result(self.function(*args, **kwargs))
            except BaseException as error:
                outcome.set_exception(error)

        # Python cannot interrupt a thread, so the attempt gets one that can be abandoned.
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

    def _protected(self, untraced: frozenset[int], /, *args: Any, **kwargs: Any) -> Any:
        with _Loan(untraced) as loan:
            return loan.take_back(self.call(*loan.lend(args), **loan.lend(kwargs)))

    async def _protected_async(self, untraced: frozenset[int], /, *args: Any, **kwargs: Any) -> Any:
        with _Loan(untraced) as loan:
            return loan.take_back(await self.call_async(*loan.lend(args), **loan.lend(kwargs)))


class _Loan:
    """Lends arrays to an unordered op as read-only views: other ops may be reading them."""

    def __init__(self, untraced: frozenset[int]) -> None:
        self._untraced = untraced
        self._owners: set[int] = set()

    def __enter__(self) -> "_Loan":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._owners and isinstance(error, ValueError) and "read-only" in str(error):
            error.add_note(
                "An op's array arguments are read-only, because other ops may be reading them. "
                "Copy the array inside the op, or declare the op with @df.op(ordered=True)."
            )

    def lend(self, value: Any) -> Any:
        if id(value) in self._untraced:
            return value
        if nests.is_nest(value):
            before = [value[key] for key in nests.keys(value)]
            lent = [self.lend(item) for item in before]
            return value if all(map(operator.is_, lent, before)) else nests.rebuild(value, lent)
        if not (is_dense(value) and value.flags.writeable):
            return value
        self._owners.add(id(owner(value)))
        view = value.view()
        view.flags.writeable = False
        return view

    def take_back(self, result: Any) -> Any:
        """Make the views of lent arrays in a result as writable as a direct call leaves them."""
        if self._owners:
            for leaf in nests.leaves(result):
                if is_dense(leaf) and id(owner(leaf)) in self._owners:
                    leaf.flags.writeable = True
        return result
