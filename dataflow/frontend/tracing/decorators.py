"""`@op`: any sync or async function as one node."""

import asyncio
import functools
from collections.abc import Callable
from typing import Any, overload

import anyio

from dataflow.frontend.tracing.callsite import user_source
from dataflow.frontend.tracing.scope import current_scope
from dataflow.frontend.tracing.tracer import record
from dataflow.ops.library.custom import CustomOp

AnyCallable = Callable[..., Any]


@overload
def op(function: AnyCallable, /) -> AnyCallable: ...
@overload
def op(
    *, pure: bool = False, ordered: bool = False, retries: int = 0, timeout: float | None = None
) -> Callable[[AnyCallable], AnyCallable]: ...
def op(
    function: AnyCallable | None = None,
    /,
    *,
    pure: bool = False,
    ordered: bool = False,
    retries: int = 0,
    timeout: float | None = None,
) -> AnyCallable:
    """Make a function one op, which is never run while tracing.

    Unless it is `pure`, it runs once per frame and iteration, even if nothing uses its result.
    `ordered` ops keep program order among themselves, and may write into their arguments. An
    attempt that raises, or passes `timeout` seconds, is repeated up to `retries` times.
    An async op is called without `await`.
    """
    if pure and ordered:
        raise ValueError("An op cannot be both pure and ordered: only effects have an order.")
    if not isinstance(retries, int) or retries < 0:
        raise ValueError(f"retries must be a whole number, 0 or more, not {retries!r}.")
    if timeout is not None and not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")

    def decorate(function: AnyCallable) -> AnyCallable:
        if not callable(function):
            raise TypeError(f"@df.op takes a function and keyword options, not {function!r}.")
        custom = CustomOp(function, pure, ordered, retries, timeout)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if scope := current_scope():
                objects = scope.trace.objects
                objects.note_closure(function, user_source())
                return record(objects.kernel(custom), *args, **kwargs)
            if not custom.is_async:
                return custom.call(*args, **kwargs)
            if asyncio._get_running_loop() is not None:
                raise RuntimeError(
                    f"The async op {custom.name} was called outside a trace, where it would block "
                    "this event loop. Call it in a function given to session.run, or use "
                    f"`await {custom.name}.__wrapped__(...)`."
                )
            return anyio.run(functools.partial(custom.call_async, *args, **kwargs))

        custom.attach_to(call)
        return call

    return decorate if function is None else decorate(function)
