"""Tells whether an iterator can run out, without taking an item from it."""

import dis
import functools
import gc
import inspect
import itertools
import operator
from types import CodeType, FunctionType, GeneratorType
from typing import Any

_MAX_DEPTH = 8


def is_endless(items: Any, depth: int = 0) -> bool:
    """Whether it is known that an iterator never runs out."""
    kind = type(items)
    if kind in (itertools.count, itertools.cycle):
        return True
    if kind is itertools.repeat:
        return operator.length_hint(items, -1) < 0
    if depth == _MAX_DEPTH or kind not in (enumerate, filter, map, zip, GeneratorType):
        return False
    held = gc.get_referents(items)
    if kind is GeneratorType:
        returns, for_loops = _ways_out(items.gi_code)
        if (returns, for_loops) != (1, 1):
            return not returns
        # It ends with its `for` loop, whose iterator is on the top of its stack.
        sources = [x for x in held if _is_iterator(x)][-1:]
    else:
        if kind in (map, zip):
            held = [*next(x for x in held if type(x) is tuple)]
        sources = [x for x in held if _is_iterator(x)]
    return bool(sources) and all(is_endless(source, depth + 1) for source in sources)


def gives_endless_items(function: Any) -> bool:
    """Whether it is known that what any call of this gives never runs out."""
    if type(function) is FunctionType and function.__code__.co_flags & inspect.CO_GENERATOR:
        return not _ways_out(function.__code__)[0]
    return function is itertools.count or function is itertools.cycle


def _is_iterator(value: Any) -> bool:
    return any("__next__" in vars(base) for base in type(value).__mro__)


@functools.lru_cache(maxsize=256)
def _ways_out(code: CodeType) -> tuple[int, int]:
    """How many places end a generator, and how many `for` loops it has.

    The compiler drops the `return` after a `while True` that has no `break`. A `raise` before the
    first loop only checks the arguments.
    """
    steps = [*dis.get_instructions(code)]
    first_loop = min((x.argval for x in steps if "JUMP_BACKWARD" in x.opname), default=0)
    returns = [x for x in steps if x.opname in ("RETURN_VALUE", "RETURN_CONST")]
    raises = [x for x in steps if x.opname == "RAISE_VARARGS" and x.offset > first_loop]
    return len(returns) + len(raises), sum(x.opname == "FOR_ITER" for x in steps)
