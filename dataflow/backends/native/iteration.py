"""What `for` loops go through: ranges and arrays, and `zip`, `enumerate` and `reversed` of them."""

import collections
import itertools
from typing import Any

import numpy as np

from dataflow.backends.native import indexing
from dataflow.backends.native.code import Code
from dataflow.backends.native.values import Array, Fetch, Items, NoNativeForm, Scalar

_RANGE_ITERATOR, _ARRAY_ITERATOR = type(iter(range(0))), type(iter(np.empty(0)))
_MAX_END = 2**61
_MAX_COUNTED = 100_000


def items_of(code: Code, value: Any) -> Items:
    if isinstance(value, Array) and value.shape:
        return Items(
            str(value.shape[0]), lambda at: indexing.get_item(code, value, Scalar(int, at)), False
        )
    if not isinstance(value, Items):
        raise NoNativeForm("it goes through something other than a range or an array")
    return value


def of_range(code: Code, *args: Any) -> Items:
    texts = [indexing.integer(arg) for arg in args]
    start, stop, step = ["0", *texts, "1"] if len(texts) == 1 else [*texts, "1"][:3]
    for text in texts:
        code.guard(f"not -{_MAX_END} < {text} < {_MAX_END}", "a range is too long")
    code.guard(f"{step} == 0", "a range has no step")
    count = code.let(f"max(0, -(({start} - {stop}) // {step}))")
    return Items(count, lambda at: Scalar(int, code.let(f"{start} + {at} * {step}")), False)


def of_enumerate(code: Code, iterable: Any, start: Any = None) -> Items:
    items, first = items_of(code, iterable), "0" if start is None else indexing.integer(start)
    code.guard(f"{first} > {_MAX_END}", "a count is too large")
    return Items(items.count, lambda at: (Scalar(int, code.let(f"{first} + {at}")), items.item(at)))


def of_zip(code: Code, first: Any, *others: Any, strict: Any = None) -> Items:
    parts = [items_of(code, iterable) for iterable in (first, *others)]
    count = parts[0].count
    for part in parts[1:]:
        if strict is not None:
            code.guard(f"{count} != {part.count}", "its lengths differ")
        count = code.let(f"min({count}, {part.count})")
    return Items(count, lambda at: tuple(part.item(at) for part in parts))


def of_reversed(code: Code, sequence: Any) -> Items:
    items = items_of(code, sequence)
    if items.is_iterator:
        raise NoNativeForm("it reverses an iterator")
    return Items(items.count, lambda at: items.item(code.let(f"{items.count} - 1 - {at}")))


# The outermost native loop takes over a Python iterator, and moves it on afterward.


def remaining(code: Code, fetch: Fetch) -> Items:
    """The items that an iterator has left."""
    kind = type(fetch(code.state))

    def part(*path: int) -> Fetch:
        def get(state: Any) -> Any:
            if type(iterator := fetch(state)) is not kind:
                raise TypeError("The code was written for another kind of iterator.")
            found = _parts(iterator)
            for index in path:
                found = found[index]
            return found

        return get

    if kind is _RANGE_ITERATOR:
        return of_range(code, *(code.input(part(index)) for index in range(3)))
    if kind is _ARRAY_ITERATOR:
        items, first = items_of(code, code.input(part(0))), code.input(part(1)).text
        return Items(f"({items.count} - {first})", lambda at: items.item(f"({first} + {at})"))
    if kind is enumerate:
        return of_enumerate(code, remaining(code, part(0)), code.input(part(1)))
    if kind is zip and (width := len(part()(code.state))):
        code.guard(f"{code.input(lambda state: len(part()(state))).text} != {width}", "zip differs")
        return of_zip(code, *(remaining(code, part(index)) for index in range(width)))
    raise NoNativeForm("it goes through something other than a range or an array")


def _parts(iterator: Any) -> tuple[Any, ...]:
    """Python's iterators show their state to `pickle`."""
    _, args, *state = iterator.__reduce__()
    if type(iterator) is _RANGE_ITERATOR:
        left = args[0][state[0] :]
        return left.start, left.stop, left.step
    return (*args, *state) if type(iterator) is _ARRAY_ITERATOR else tuple(args)


def _flattened(iterator: Any) -> list[Any]:
    if type(iterator) not in (zip, enumerate):
        return [iterator]
    inner = _parts(iterator)[: 1 if type(iterator) is enumerate else None]
    return [iterator, *itertools.chain.from_iterable(map(_flattened, inner))]


def most_to_take(iterator: Any) -> int:
    """How far native code may go before `skip` must catch up."""
    iterators = _flattened(iterator)
    if len(set(map(id, iterators))) < len(iterators):
        return 0  # `zip(it, it)` takes two items a time.
    return _MAX_COUNTED if enumerate in map(type, iterators) else _MAX_END


def skip(iterator: Any, count: int) -> None:
    if type(iterator) is enumerate:  # Its count cannot be set.
        collections.deque(itertools.islice(iterator, count), maxlen=0)
    elif type(iterator) is zip:
        for part in _parts(iterator):
            skip(part, count)
    elif count:
        iterator.__setstate__((iterator.__reduce__()[2] or 0) + count)
