"""Kernels for Python's own syntax, which converted functions are made of."""

import asyncio
import builtins
import enum
import functools
import operator
from collections.abc import Callable
from concurrent import futures
from contextvars import ContextVar
from dataclasses import dataclass, replace
from types import CellType, MethodType, ModuleType
from typing import Any, NoReturn

from dataflow.errors import TraceError
from dataflow.ops.base import Kernel
from dataflow.ops.definitions import Cost, Raising, ResultKind
from dataflow.ops.library.intrinsics import common_length
from dataflow.ops.library.table import COMPARISON_SYMBOLS, UNKNOWN, attribute_kernel
from dataflow.values import nests
from dataflow.values.abstract_types import AbstractType
from dataflow.values.arrays import is_mutable

current_loop: ContextVar[asyncio.AbstractEventLoop] = ContextVar("current_loop")
"""The event loop of the session that is running this code."""


class Missing(enum.Enum):
    """The marker of a variable that has no value."""

    UNBOUND = enum.auto()
    """What a variable holds before its first assignment, and after `del`."""


UNBOUND = Missing.UNBOUND


def _kernel(name: str, function: Callable[..., Any], result: ResultKind, **traits: Any) -> Kernel:
    return Kernel(f"python.{name}", function, result=result, quick=True, **traits)


_loadable = functools.partial(_kernel, loadable=True)


def _test(name: str, function: Callable[..., Any], text: str, **traits: Any) -> Kernel:
    return _loadable(name, function, ResultKind.IMMUTABLE, operator=text, **traits)


TRUTH = _test("truth", bool, "not not {0}", raising=Raising.SHAPES)
NOT = _test("not", operator.not_, "not {0}", raising=Raising.SHAPES)
IS = _test("is", operator.is_, "{0} is {1}", inert=True)
IS_NOT = _test("is_not", operator.is_not, "{0} is not {1}", inert=True)
IN = _test("in", lambda item, items: item in items, "{0} in {1}")
NOT_IN = _test("not_in", lambda item, items: item not in items, "{0} not in {1}")
DISPLAY = _loadable("display", lambda nest: nest, ResultKind.HOLDER, operator="{0}", inert=True)
TYPE = _loadable("type", type, ResultKind.IMMUTABLE, inert=True)
METHOD_FUNCTION = _kernel(
    "method_function",
    lambda holder, name: getattr(getattr(holder, name), "__func__", None),
    ResultKind.IMMUTABLE,
    inert=True,
)
INDEX_TRICK = Kernel("numpy.index_trick", operator.getitem)
"""Indexes `np.r_` or the like."""
DELETE_ITEM = _loadable(
    "delitem", operator.delitem, ResultKind.IMMUTABLE, writes_first=True, raising=Raising.VALUES
)


# Variables.


@dataclass(frozen=True)
class Failure:
    """Raises when it is called."""

    kind: str
    message: str

    def __call__(self) -> NoReturn:
        errors = TraceError, NameError, UnboundLocalError
        raise next(error for error in errors if error.__name__ == self.kind)(self.message)


def unbound(name: str, *, is_local: bool) -> Failure:
    """In the interpreter's own words."""
    text = f"variable {name!r} where it is not associated with a value"
    if is_local:
        return Failure("UnboundLocalError", f"cannot access local {text}")
    return Failure("NameError", f"cannot access free {text} in enclosing scope")


def _cell_value(cell: CellType, fail: Failure) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        pass
    fail()


def _global_value(names: dict[str, Any], name: str) -> Any:
    for scope in (names, vars(builtins)):
        if name in scope:
            return scope[name]
    raise NameError(f"name {name!r} is not defined", name=name)


BOUND = _loadable(
    "bound",
    lambda value, missing, fail: value if value is not missing else fail(),
    ResultKind.VIEW_OF_ANY,
    operator="{0} if {0} is not {1} else {2}()",
    inert=True,
)
UNKNOWN_GLOBAL = Kernel("python.global", _global_value, **UNKNOWN)
UNKNOWN_CELL_VALUE = Kernel("python.nonlocal", _cell_value, **UNKNOWN)
NEW_CELL = _loadable("cell", lambda *name: CellType(), ResultKind.HOLDER, inert=True)
"""May take the variable's name, for reports."""
CELL_VALUE = _loadable("cell_value", _cell_value, ResultKind.ITEM, inert=True)
FILLED_CELL_VALUE = replace(
    attribute_kernel("cell_contents"), result=ResultKind.ITEM, inert=True, loadable=False
)
SET_CELL = _loadable(
    "set_cell",
    lambda cell, value: setattr(cell, "cell_contents", value),
    ResultKind.IMMUTABLE,
    attribute="cell_contents",
    writes_first=True,
    inert=True,
)
UNCHANGED = _kernel(
    "unchanged",
    lambda actual, expected, fail: actual is expected or fail(),
    ResultKind.IMMUTABLE,
    operator="{0} is {1} or {2}()",
    inert=True,
)
"""Checks that a function that was inlined is still the one that its name stands for."""


def outside_kernel(
    name: str | None, abstract_type: AbstractType, *, is_flag: bool = False
) -> Kernel:
    """Reads plain data that the caller has too: an attribute, or with no name the argument.

    Reading a flag is an effect, since a loop may be waiting for another thread to set it.
    """
    kernel = attribute_kernel(name) if name else replace(DISPLAY, name="python.outside")
    return replace(
        kernel, result=ResultKind.OUTSIDE, abstract_type=abstract_type, inert=True, pure=not is_flag
    )


@functools.lru_cache(maxsize=4096)
def set_attribute_kernel(name: str) -> Kernel:
    def set_attribute(holder: Any, value: Any) -> None:
        setattr(holder, name, value)

    return Kernel(f"set_attribute.{name}", set_attribute, attribute=name, quick=True, **UNKNOWN)


# Calls.


def is_of_asyncio(code: Any) -> bool:
    """Whether a module, a function or a method works only on the event loop's own thread."""
    receiver = getattr(code, "__self__", None)
    modules = [
        code.__name__ if type(code) is ModuleType else getattr(code, "__module__", None),
        *(c.__module__ for c in type(receiver).__mro__),
    ]
    packages = {str(module).partition(".")[0] for module in modules}
    return not packages.isdisjoint(("asyncio", "_asyncio", "anyio"))


def _call_beside_loop(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call from a pool thread, but take what belongs to asyncio to the event loop."""
    if not is_of_asyncio(function):
        return function(*args, **kwargs)
    outcome: futures.Future[Any] = futures.Future()

    def call() -> None:
        try:
            outcome.set_result(function(*args, **kwargs))
        except BaseException as error:
            outcome.set_exception(error)

    current_loop.get().call_soon_threadsafe(call)
    return outcome.result()


async def _await_call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return await function(*args, **kwargs)


def _raise(make: Any, args: Any, kwargs: Any, cause: Any) -> NoReturn:
    error = make if args is None else make(*args, **dict(kwargs))
    if cause is UNBOUND:
        raise error
    raise error from cause


def _call_spread(function: Callable[..., Any], labels: tuple[str | None, ...], *groups: Any) -> Any:
    """`groups` are tuples of arguments, and then for each label its value, or a whole mapping."""
    count, keywords = len(groups) - len(labels), {}
    for label, group in zip(labels, groups[count:], strict=True):
        for name, value in group.items() if label is None else [(label, group[0])]:
            if name in keywords:
                callee = getattr(function, "__qualname__", type(function).__name__)
                raise TypeError(f"{callee}() got multiple values for keyword argument {name!r}")
            keywords[name] = value
    return function(*(arg for group in groups[:count] for arg in group), **keywords)


def _argument(bound: dict[str, Any], name: str, default: Any) -> Any:
    return default if bound[name] is UNBOUND else bound[name]


def _is_method(bound: Any, function: Any, holder: Any) -> bool:
    return type(bound) is MethodType and bound.__func__ is function and bound.__self__ is holder


IS_METHOD = _kernel("is_method", _is_method, ResultKind.IMMUTABLE, inert=True)
SPREAD_MAPPING = _kernel("mapping", lambda mapping: {**mapping}, ResultKind.COLLECTION)
CALL_SPREAD = Kernel("python.call", _call_spread, **UNKNOWN)
BIND = _kernel("bind", _call_spread, ResultKind.COLLECTION, inert=True)
"""Calls a function of ours that gives its parameters' values by name."""
ARGUMENT = _kernel("argument", _argument, ResultKind.ITEM, inert=True)
GATHERED = _kernel("gathered", operator.getitem, ResultKind.COLLECTION, inert=True)
"""Takes from those values the tuple of an `*args`, or the dict of a `**kwargs`."""
CALL = Kernel("python.call", operator.call, **UNKNOWN)
CALL_BESIDE_LOOP = Kernel("python.call", _call_beside_loop, **UNKNOWN)
AWAIT_CALL = Kernel("python.await", _await_call, is_async=True, **UNKNOWN)
RAISE = _loadable("raise", _raise, ResultKind.IMMUTABLE, inert=True)


# Loops. A `for` loop's cursor is the list [iterator, item].


def _advance(cursor: list[Any], has_stopped: bool = False) -> bool:
    if not has_stopped:
        for item in cursor[0]:
            cursor[1] = item
            return True
    return False


def _scanned(xs: Any) -> Any:
    """What each iteration of a scan or a map gets."""
    if type(xs) is list and not any(is_mutable(x) or nests.is_nest(x) for x in xs):
        return xs
    count = common_length(*nests.leaves(xs))
    return _Rows(xs, count) if nests.is_nest(xs) else xs


@dataclass(frozen=True)
class _Rows:
    nest: Any
    count: int

    def __getitem__(self, index: int) -> Any:
        return nests.map_leaves(lambda leaf: leaf[index], self.nest)

    @property
    def shape(self) -> tuple[int]:
        return (self.count,)


SCANNED = Kernel("python.scanned", _scanned, result=ResultKind.ANYTHING, loadable=True)
CURSOR = _loadable(
    "cursor",
    lambda items: [iter(items), None],
    ResultKind.ITERATOR,
    operator="[iter({0}), None]",
    cost=Cost.NOTHING,
)
ADVANCE = _loadable("advance", _advance, ResultKind.IMMUTABLE, cost=Cost.NOTHING)
CURRENT = _loadable("current", operator.itemgetter(1), ResultKind.ITEM, inert=True)
CONTINUES = _loadable(
    "continues", lambda logic, going, *notes: going, ResultKind.IMMUTABLE, inert=True
)
"""Ends a converted loop's test. Takes how its notes combine, the predicate, and the notes."""

NOTES = {
    symbol: Kernel(
        f"note.{name}", lambda *_: None, result=ResultKind.IMMUTABLE, inert=True, loadable=True
    )
    for name, symbol in [
        *COMPARISON_SYMBOLS.items(),
        *((name, name) for name in ("count", "close", "close_numbers", "finite", "truth")),
    ]
}
"""A note computes nothing. It shows samples both sides of a comparison that can end the loop, and
takes their description first. A count's sides are the iteration and the length of its items. The
note of a measure, such as `close`, has that measure's operands."""


def is_note(kernel: Kernel) -> bool:
    return kernel.name.startswith("note.") and not kernel.custom
