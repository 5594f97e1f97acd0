"""What `for` loops go through: ranges and arrays, and `zip`, `enumerate` and `reversed` of them."""

from collections.abc import Sequence
from typing import Any

from dataflow.backends.native import iterators
from dataflow.backends.native.ir.builder import INT
from dataflow.backends.native.ir.instructions import Instr, Opcode
from dataflow.backends.native.iterators import MAX_END
from dataflow.backends.native.kinds import Fetch, NoNativeForm
from dataflow.backends.native.translation import arrays, indexing
from dataflow.backends.native.translation.code import part
from dataflow.backends.native.translation.memory import NativeCode
from dataflow.backends.native.translation.symbols import ArraySymbol, Items, Scalar, integer

_OTHER_ITEMS = "it goes through something other than a range, an array or a few numbers"


def items_of(code: NativeCode, value: Any) -> Items:
    if isinstance(value, ArraySymbol) and value.shape:
        array = arrays.stored(code, value)

        def row(at: Instr) -> Any:
            return indexing.get_item(code, array, Scalar(int, at))

        return Items(array.shape[0], row, is_iterator=False)
    if items := code.sequence(value, (tuple, list)):
        count = code.ir.constant(len(items))
        return Items(count, lambda at: indexing.item_of(code, items, at), is_iterator=False)
    if not isinstance(value, Items):
        raise NoNativeForm(_OTHER_ITEMS)
    return value


def of_range(code: NativeCode, *args: Any) -> Items:
    ir, values = code.ir, [code.pin(integer(arg)) for arg in args]
    zero, one = ir.constant(0), ir.constant(1)
    start, stop, step = [zero, *values, one] if len(values) == 1 else [*values, one][:3]
    for value in values:
        code.guard((value <= -MAX_END) | (value >= MAX_END), "a range is too long")
    code.guard(step.equals(0), "a range has no step")
    size = (step > 0).select(step, -step)
    count = ((step > 0).select(stop - start, start - stop).at_least(0) + size - 1) / size
    low = start.low if step.low > 0 else min(start.low, stop.low + 1)
    high = start.high if step.high < 0 else stop.high - 1
    high = high if step.low > 0 else max(high, start.high)
    ir.assume(count, 0, 2 * MAX_END)

    def item(at: Instr) -> Scalar:
        ir.assume(value := start + at * step, low, high)
        return Scalar(int, value)

    return Items(count, item, is_iterator=False)


def of_enumerate(code: NativeCode, iterable: Any, start: Any = None) -> Items:
    items = items_of(code, iterable)
    first = code.ir.constant(0) if start is None else integer(start)
    code.guard(first > MAX_END, "a count is too large")
    return Items(items.count, lambda at: (Scalar(int, first + at), items.item(at)))


def of_zip(code: NativeCode, first: Any, *others: Any, strict: Any = None) -> Items:
    parts = [items_of(code, iterable) for iterable in (first, *others)]
    count = parts[0].count
    for other in parts[1:]:
        if strict is not None:
            code.guard(count.differs(other.count), "its lengths differ")
        count = count.at_most(other.count)
    return Items(count, lambda at: tuple(other.item(at) for other in parts))


def of_reversed(code: NativeCode, sequence: Any) -> Items:
    items = items_of(code, sequence)
    if items.is_iterator:
        raise NoNativeForm("it reverses an iterator")

    def item(at: Instr) -> Any:
        code.ir.assume(mirrored := items.count - 1 - at, 0, items.count.high - 1)
        return items.item(mirrored)

    return Items(items.count, item)


def remaining(code: NativeCode, fetch: Fetch, taken: int) -> Items:
    """The items that an iterator of Python's has left, after so many."""
    ir, kind = code.ir, type(fetch(code.state))
    code.conditions.append(lambda state: type(fetch(state)) is kind)
    parts = part(fetch, iterators.parts)

    def inner(index: int) -> Fetch:
        return part(parts, lambda found: found[index])

    if kind is iterators.RANGE_ITERATOR:
        return _remaining_range(code, inner(0), taken)
    if kind is iterators.ARRAY_ITERATOR:
        items, first = items_of(code, code.input(inner(0))), code.counter(inner(1))

        def item(at: Instr) -> Any:
            ir.assume(position := first + at, 0, items.count.high - 1)
            code.accesses.indexes[position] = part(inner(1), _counting_from)
            return items.item(position)

        return Items(items.count - first, item)
    if kind is enumerate:
        start = code.counter(inner(1))
        code.conditions.append(lambda state: 0 <= inner(1)(state) <= MAX_END)
        start.low, start.high = 0, MAX_END
        pairs = of_enumerate(code, remaining(code, inner(0), taken), Scalar(int, start))

        def pair(at: Instr) -> Any:
            code.accesses.indexes[start + at] = part(inner(1), _counting_from)
            return pairs.item(at)

        return Items(pairs.count, pair)
    if kind is zip and (width := len(parts(code.state))):
        code.conditions.append(lambda state: len(parts(state)) == width)
        return of_zip(code, *(remaining(code, inner(index), taken) for index in range(width)))
    raise NoNativeForm(_OTHER_ITEMS)


def _counting_from(first: int) -> range:
    return range(first, first + MAX_END)


def _remaining_range(code: NativeCode, fetch: Fetch, taken: int) -> Items:
    """If an index needs it, the code is made for the items of the whole range, and no others."""
    ir, key, left = code.ir, code.key(), fetch(code.state)
    whole = range(left.start - taken * left.step, left.stop, left.step)

    def is_short(state: Sequence[Any]) -> bool:
        items = fetch(state)
        return all(abs(number) < MAX_END for number in (items.start, items.stop, items.step))

    def ends(state: Sequence[Any]) -> list[int]:
        return [*fetch(state)[:1], *fetch(state)[-1:]]

    if not is_short(code.state):
        raise NoNativeForm("a range is too long")
    code.conditions.append(is_short)
    start, step, count = (
        code.counter(part(fetch, pick)) for pick in (lambda x: x.start, lambda x: x.step, len)
    )
    present = sorted([*whole[:1], *whole[-1:]] or [0, 0])

    def item(at: Instr) -> Scalar:
        value = ir.emit(Opcode.ALIAS, INT, start + at * step)
        value.low, value.high = -MAX_END, MAX_END
        code.assume_range(key, value, ends, (present[0], present[1]))
        code.accesses.indexes[value] = fetch
        return Scalar(int, value)

    return Items(count, item)
