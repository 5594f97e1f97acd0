"""What the interpreter's frames say about the code that has just touched a tracer."""

import contextlib
import dis
import functools
import inspect
import itertools
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from dataflow.ops.source import Source, Span, line_at
from dataflow.ops.stopping import Function
from dataflow.values import nests

NOWHERE = Source("<unknown>", 0)

_OPERATORS = {dis.opmap["BINARY_OP"], dis.opmap["COMPARE_OP"]}
_TYPE_TESTS = {"isscalar", "issparse", "isspmatrix"}
_MAX_SOURCES = 4096

_trace_roots: set[int] = set()
_sources: dict[tuple[int, int, int], tuple[Source, CodeType]] = {}
"""An entry keeps alive the code and the caller whose `id`s are in its key."""


def trace_root(function: Function) -> Function:
    """Mark a function as one that starts a trace. Its callers are no part of what is traced."""
    _trace_roots.add(id(function.__code__))
    return function


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


@functools.lru_cache(maxsize=1024)
def _is_library(module: str) -> bool:
    package = module.partition(".")[0]
    return package in ("dataflow", "numpy", "scipy") and not module.startswith("dataflow.views")


def _outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _users_frames() -> Iterator[FrameType]:
    """The frames of the user's code that is being traced, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and id(frame.f_code) not in _trace_roots:
        if not _is_library(_module(frame)):
            yield frame
        frame = frame.f_back


def _user_frame() -> FrameType | None:
    return next(_users_frames(), None)


class _StandIn(threading.local):
    place: tuple[Source, str] | None = None


_stand_in = _StandIn()


@contextlib.contextmanager
def standing_in(source: Source, function: str) -> Iterator[None]:
    """Converted code has no frame, so it says here which line of which function it is at."""
    before, _stand_in.place = _stand_in.place, (source, function)
    try:
        yield
    finally:
        _stand_in.place = before


def user_source() -> Source:
    """The line that is being traced, with the calls that led to it."""
    if _stand_in.place:
        return _stand_in.place[0]
    source = None
    for frame in reversed([*_users_frames()]):
        source = source_of(frame, source)
    return source or NOWHERE


def source_of(frame: FrameType, caller: Source | None = None) -> Source:
    """The expression that a running frame is at. Ops share the calls that lead to them."""
    code, offset = frame.f_code, frame.f_lasti
    key = id(code), offset, id(caller)
    if (found := _sources.get(key)) is None:
        if len(_sources) >= _MAX_SOURCES:
            _sources.clear()
        source = Source(code.co_filename, frame.f_lineno or line_at(code, offset))
        span = _spans(code)[max(offset, 0) // 2]
        found = _sources[key] = source.within(code.co_name, span, caller), code
    return found[0]


@functools.lru_cache(maxsize=256)
def _spans(code: CodeType) -> list[Span | None]:
    positions: Iterator[Any] = iter(code.co_positions())
    return [None if None in position else Span(*position) for position in positions]


def traced_cell_names() -> set[str]:
    """The variables of the traced functions now running that closures may have captured."""
    return {name for frame in _users_frames() for name in frame.f_code.co_cellvars}


def library_locals(error: BaseException) -> Iterator[Any]:
    """The local variables of the NumPy and SciPy functions that an error came out of."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if _module(frame).partition(".")[0] in ("numpy", "scipy"):
            yield from frame.f_locals.values()


def raised_at(error: BaseException) -> Source:
    """The last line of the user's in a traceback."""
    source = NOWHERE
    for frame, line in traceback.walk_tb(error.__traceback__):
        if not _is_library(_module(frame)):
            source = Source(frame.f_code.co_filename, line)
    return source


def enclosing_function() -> str:
    """The name of the nearest named function around the user's line."""
    if _stand_in.place:
        return _stand_in.place[1]
    frame = _user_frame()
    parts = frame.f_code.co_qualname.split(".") if frame else []
    return next((part for part in reversed(parts) if part.isidentifier()), "loop")


def definition(function: Callable[..., Any]) -> Source:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return Source(code.co_filename, code.co_firstlineno) if code else NOWHERE


def parameter_names(function: Callable[..., Any], count: int, default: str) -> list[str]:
    """The names of a function's first parameters, as far as it has any."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    names = code.co_varnames[inspect.ismethod(function) : code.co_argcount] if code else ()
    return [
        names[i] if i < len(names) else default if count == 1 else f"{default}[{i}]"
        for i in range(count)
    ]


@functools.lru_cache(maxsize=1024)
def unpacked_names(code: CodeType, parameter: str) -> tuple[str, ...]:
    """`("x", "r")` for a function that starts with `x, r = parameter`."""
    instructions = list(itertools.islice(dis.get_instructions(code), 200))
    for index, (load, unpack) in enumerate(itertools.pairwise(instructions)):
        if load.argval == parameter and unpack.opname == "UNPACK_SEQUENCE":
            stores = itertools.takewhile(lambda i: "STORE" in i.opname, instructions[index + 2 :])
            # From Python 3.13, one instruction may name two variables.
            groups = (i.argval if type(i.argval) is tuple else [i.argval] for i in stores)
            return tuple(itertools.chain.from_iterable(groups))[: unpack.argval]
    return ()


def leaf_names(state: Any, *functions: Callable[..., Any]) -> list[str]:
    """What the user calls each leaf of the state that is these functions' first argument."""
    roots = (parameter_names(function, 1, "")[0] for function in functions)
    root = next((name for name in roots if name.strip("_")), "state")
    if not nests.is_nest(state):
        return [root]
    labels: dict[Any, str] = dict(enumerate(getattr(state, "_fields", ())))
    if type(state) is dict:
        labels = {key: key for key in state if type(key) is str}
    elif not labels:
        for function in reversed(functions):
            if code := getattr(inspect.unwrap(function), "__code__", None):
                names = unpacked_names(code, parameter_names(function, 1, "")[0])
                labels |= {index: name for index, name in enumerate(names) if name.strip("_")}
    if len(set(labels.values())) < len(labels):
        labels = {}
    keys = nests.keys(state)
    return [path for k in keys for path in nests.paths(state[k], labels.get(k, f"{root}[{k!r}]"))]


def is_running_operator(frame: FrameType) -> bool:
    """Tells `a * b` from `np.multiply(a, b)`, which reach a tracer by the same hook."""
    return frame.f_code.co_code[frame.f_lasti] in _OPERATORS


def unpacking_count(frame: FrameType) -> int | None:
    """The number of targets, if the frame is in the middle of `a, b = ...`."""
    opcode, argument = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
    return argument if opcode == dis.opmap["UNPACK_SEQUENCE"] else None


def is_sparse_operator(frame: FrameType) -> bool:
    """Whether SciPy is probing the right operand of something like `sparse @ x`."""
    entry = ""
    for outer in _outward(frame):
        if not _module(outer).startswith("scipy.sparse._"):
            break
        entry = outer.f_code.co_name
    is_operator = entry.startswith("__") and entry not in ("__init__", "__getitem__", "__setitem__")
    return is_operator or entry == "dot"


def is_users_type_test(frame: FrameType) -> bool:
    """Whether `__class__` is being read for the user's `isinstance`, `isscalar` or `issparse`."""
    asked = False
    for outer in _outward(frame):
        code = outer.f_code
        if code.co_name in _TYPE_TESTS:
            asked = True
        elif code.co_name != "__instancecheck__":
            return not _is_library(_module(outer)) and (asked or "isinstance" in code.co_names)
    return False
