"""Python values as JSON and arrays, with no pickle. What was one object, or one memory, stays so.

The JSON is a flat table, so a value may be of any depth. Each row is [tag, *parts], and comes after
the rows of its parts. A part is a JSON scalar, or [row].
"""

import functools
import io
import math
import mmap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from dataflow.errors import FormatError, reading_file
from dataflow.storage import archive
from dataflow.values.arrays import (
    allocations,
    is_borrowed,
    is_dense,
    memory_groups,
    owner,
    shared_memory,
    storage_of,
)
from dataflow.values.function_types import FUNCTION
from dataflow.values.handlers import UNKNOWN, Medium, Obstacle, handler_of, readers, take_apart
from dataflow.values.outside import is_outside
from dataflow.values.spans import Spans
from dataflow.values.tensor_types import is_torch_storage
from dataflow.values.tensors.of_torch import shared_bytes
from dataflow.values.user_types import REGISTERED

FORMAT = archive.Format("dataflow value", 1)

_SAFE_INTEGER = 1 << 200
_OPEN_OUTSIDE = (
    "A copy would be cut off from that memory. Make the array before the run, and give it as an "
    "argument with copy_arguments=False."
)
_NOTHING: Mapping[str, Any] = {}


class Unsavable(FormatError):
    """The error for a value of a type that no file can hold."""

    def __init__(self, value: Any, kind: str = "", way_out: str = "") -> None:
        if type(value) is Obstacle:
            kind, way_out = value.kind, value.way_out
        self.way_out, self.is_outside = way_out, is_outside(value)
        self.is_passing = type(value) is Obstacle and value.is_passing
        self.kind = kind or (value if isinstance(value, type) else type(value)).__name__
        super().__init__(
            f"A {kind} cannot be saved. {way_out}"
            if way_out
            else f"A value of type {self.kind} cannot be saved. Use numbers, strings, arrays, "
            "sparse matrices and random generators, in tuples, lists, dicts and sets. A job also "
            "takes tensors, data frames, dates and paths, and df.register_type adds a type."
        )


def dumps(value: Any, placeholder: Callable[[Any], str | None] | None = None) -> bytes:
    """`placeholder` gives the name of an object that the reader will supply, or `None`."""
    encoder, file = Encoder(medium=Medium.JOB, placeholder=placeholder), io.BytesIO()
    root = encoder.add(value)
    rows, arrays = encoder.finish()
    archive.write(file, FORMAT, {"root": root, "values": rows}, arrays)
    return file.getvalue()


def loads(data: bytes, known: Mapping[str, Any] = _NOTHING, *, as_saved: bool = False) -> Any:
    """With `as_saved`, an object of a registered type stays the data that was saved of it."""
    name = "A stored value"
    document, arrays = archive.read(io.BytesIO(data), FORMAT, name)
    with reading_file(name, FORMAT.name):
        decoder = Decoder(document["values"], arrays, known, Medium.JOB, as_saved=as_saved)
        return decoder.get(document["root"])


def _is_scalar(value: Any) -> bool:
    kind = type(value)
    if kind is float:
        return math.isfinite(value)
    return (
        -_SAFE_INTEGER < value < _SAFE_INTEGER if kind is int else kind in (str, bool, type(None))
    )


def _is_plain_array(value: Any) -> bool:
    return type(value) is np.ndarray and not value.dtype.hasobject


class Encoder:
    """The writer of values as rows of JSON and a list of arrays.

    `known` objects are at hand when the value is read, so only their names are saved. So are those
    that `placeholder` gives a name.
    """

    def __init__(
        self,
        known: Mapping[str, Any] = _NOTHING,
        medium: Medium = Medium.GRAPH,
        placeholder: Callable[[Any], str | None] | None = None,
    ) -> None:
        self._medium, self._placeholder = medium, placeholder
        self._names = {id(value): name for name, value in [*known.items()][::-1]}
        wholes: dict[int | None, list[Any]] = defaultdict(list)
        for array in (x for x in known.values() if is_dense(x) and not x.dtype.hasobject):
            if array.flags.forc or owner(array).flags.forc:
                wholes[id(owner(array))].append(array)
                wholes[None].append(array)
        self._wholes = functools.cache(
            lambda key, is_writeable: Spans(
                x for x in wholes.get(key, ()) if x.flags.writeable >= is_writeable
            )
        )
        """The known arrays that a view may be of, by its owner's `id` and its writeability. One
        that has come through another library has no owner, and may be of any."""
        self._rows: list[list[Any]] = []
        self._seen: dict[int, tuple[Any, list[int]]] = {}
        """Each object, which must keep its `id`, and the reference to its row once it has one."""
        self._views: list[tuple[Any, list[Any]]] = []

    def add(self, value: Any) -> Any:
        """The part that stands for a value. One that is `Unsavable` leaves no trace."""
        rows, seen, views = len(self._rows), len(self._seen), len(self._views)
        try:
            return self._add(value)
        except Unsavable:
            del self._rows[rows:], self._views[views:]
            while len(self._seen) > seen:
                self._seen.popitem()
            raise

    def _add(self, value: Any) -> Any:
        outermost: list[Any] = []
        stack: list[tuple[list[Any], Iterator[Any], list[int]]] = [(outermost, iter([value]), [])]
        while stack:
            row, remaining, reference = stack[-1]
            for item in remaining:
                if _is_scalar(item):
                    row.append(item)
                elif id(item) in self._seen:
                    row.append(self._again(item))
                else:
                    self._seen[id(item)] = item, []
                    row.append(self._seen[id(item)][1])
                    inner, children = self._start(item)
                    stack.append((inner, iter(children), row[-1]))
                    break
            else:
                stack.pop()
                reference.append(len(self._rows))
                self._rows += [row] if stack else []
        return outermost[0]

    def find(self, value: Any) -> Any:
        """The part that stands for an object, if it has been added."""
        return self._seen.get(id(value), (None, None))[1]

    def finish(self) -> tuple[list[list[Any]], list[Any]]:
        """The rows, and the arrays that they refer to by number."""
        arrays: list[Any] = []
        rows = {id(view): row for view, row in self._views}
        groups = memory_groups(view for view, _ in self._views)
        for views in (block for group in groups for block in allocations(group)):
            is_whole = len(views) == 1 and views[0].flags.forc
            memory, offsets = (views[0], [0]) if is_whole else shared_memory(views)
            for view, offset in zip(views, offsets, strict=True):
                rows[id(view)][1:3] = len(arrays), offset
            arrays.append(memory)
        return self._rows, arrays

    def _again(self, item: Any) -> list[int]:
        reference, handler = self._seen[id(item)][1], handler_of(type(item))
        if not (reference or handler.empty or handler.blank):
            raise Unsavable(item)  # It holds itself, and cannot be made empty first.
        return reference

    def _start(self, item: Any) -> tuple[list[Any], Sequence[Any]]:
        """The beginning of a value's row, and the parts that are to follow."""
        if id(item) in self._names:
            return ["known"], [self._names[id(item)]]
        if self._placeholder and (name := self._placeholder(item)) is not None:
            return ["known"], [name]
        if _is_plain_array(item):
            return self._start_array(item)
        found = None if type(item) is Obstacle else take_apart(item, self._medium)
        if found is None or (found[0].tag == FUNCTION and id(item.__code__) not in self._names):
            raise Unsavable(item)
        return [found[0].tag], found[1]

    def _start_array(self, array: Any) -> tuple[list[Any], Sequence[Any]]:
        layout = [array.dtype, array.flags.writeable, *array.shape, *array.strides]
        wholes = self._wholes(
            None if is_borrowed(array) else id(owner(array)), array.flags.writeable
        )
        if array.size and (found := wholes.around(array)):
            return ["view"], [*found, *layout]
        storage = storage_of(array) if self._medium is Medium.CHECKPOINT and array.size else None
        if storage is not None and is_torch_storage(type(storage)):  # The run may be given that.
            return ["view"], [storage, array.ctypes.data - storage.data_ptr(), *layout]
        if self._medium is Medium.CHECKPOINT and self._would_detach(array):
            raise Unsavable(array, "memory map, or a view of a buffer", _OPEN_OUTSIDE)
        row = ["array", None, None]
        self._views.append((array, row))
        return row, layout

    def _would_detach(self, array: Any) -> bool:
        """Whether it shares writes with something else, as a copy of it would not."""
        buffer = array
        while (base := getattr(buffer, "base", getattr(buffer, "obj", None))) is not None:
            if getattr(buffer, "mode", None) == "c":
                return False  # Nothing that is written reaches the file.
            buffer = base
        if type(buffer) is mmap.mmap:
            return not memoryview(buffer).readonly
        return not is_dense(buffer) and id(buffer) in self._names and array.flags.writeable


class Unknown(KeyError):
    """A value refers by name to an object that the reader does not have."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.name = name


class Decoder:
    """The reader of what an `Encoder` wrote. It raises whatever a damaged table makes it raise.

    With `wanted`, it reads only what those parts need. `given` pairs parts with objects that take
    their place.
    """

    def __init__(
        self,
        rows: list[list[Any]],
        arrays: Sequence[Any],
        known: Mapping[str, Any] = _NOTHING,
        medium: Medium = Medium.GRAPH,
        *,
        wanted: Iterable[Any] | None = None,
        given: Iterable[tuple[Any, Any]] = (),
        as_saved: bool = False,
    ) -> None:
        def find(name: str) -> Any:
            if name not in known:
                raise Unknown(name)
            return known[name]

        self._rows, self._handlers = rows, readers(medium)
        memories, self._values = [*arrays], {part[0]: value for part, value in given}
        for index, value in self._values.items():
            tag, *row = rows[index]
            if tag == "array" and _is_plain_array(value) and value.flags.forc:
                is_whole = row[4:] == [*value.shape, *value.strides] and not row[1]
                if is_whole and value.nbytes == memories[row[0]].nbytes:
                    memories[row[0]] = value  # The other views of that memory are now views of it.
        self._makers: dict[str, Any] = {tag: x.build for tag, x in self._handlers.items()}
        self._makers |= {"known": find, "view": _view}
        if as_saved:
            self._makers[REGISTERED] = lambda module, name, data: data
        self._makers["array"] = lambda index, *layout: _view(memories[index], *layout)
        self._build(range(len(rows)) if wanted is None else self._needed(wanted))

    def read(self, parts: Sequence[Any]) -> list[Any]:
        """The values of some parts, which need not have been `wanted`."""
        self._build(self._needed(parts))
        return [*map(self.get, parts)]

    def _build(self, indexes: Iterable[int]) -> None:
        rows, handlers, makers = self._rows, self._handlers, self._makers
        unread = [(index, rows[index]) for index in indexes if index not in self._values]
        fills: dict[int, tuple[Any, list[Any]]] = {}
        for index, (tag, *row) in unread:
            handler = handlers.get(tag, UNKNOWN)
            if handler.empty:
                self._values[index], fills[index] = handler.empty(row), (handler.refill, row)
            elif handler.blank:
                self._values[index] = handler.blank(self.get(row[0]))
                fills[index] = handler.refill, row[1:]
            elif tag in ("known", "class"):  # An instance's class is needed at once.
                self._values[index] = makers[tag](*row)
        for index, (tag, *row) in unread:
            if index not in self._values:
                self._values[index] = makers[tag](*map(self.get, row))
            elif index in fills and not _has_unfilled_key(tag, row, index):
                self._fill(index, *fills.pop(index))
        for index, (refill, row) in fills.items():
            self._fill(index, refill, row)

    def _fill(self, index: int, refill: Any, row: list[Any]) -> None:
        refill(self._values[index], [*map(self.get, row)])

    def _needed(self, wanted: Iterable[Any]) -> list[int]:
        found: set[int] = set()
        for part in (pending := [*wanted]):
            if type(part) is list and part[0] not in found and part[0] not in self._values:
                found.add(part[0])
                pending += self._rows[part[0]][1:]
        return sorted(found)

    def get(self, part: Any) -> Any:
        return self._values[part[0]] if type(part) is list else part


def _has_unfilled_key(tag: str, row: list[Any], index: int) -> bool:
    """Whether a set or a dict is part of one of its own keys, whose hash is not known yet."""
    keys = {"set": row, "dict": row[::2], "defaultdict": row[1::2]}.get(tag, ())
    return any(type(key) is list and key[0] > index for key in keys)


def _bytes_of(array: Any) -> Any:
    """The stretch of memory that an array spans, with any gaps."""
    whole = owner(array)
    if array.flags.forc or not whole.flags.forc:
        return np.asarray(array).ravel("K").view(np.uint8)
    start, end = (bound - whole.ctypes.data for bound in byte_bounds(array))
    return np.asarray(whole).ravel("K").view(np.uint8)[start:end]


def _view(memory: Any, offset: int, dtype: Any, is_writeable: bool, *layout: int) -> Any:
    if is_torch_storage(type(memory)):
        memory = shared_bytes(memory)
    if dtype.hasobject or memory.dtype.hasobject:
        raise ValueError("bytes cannot stand for objects")
    shape, strides = layout[: len(layout) // 2], layout[len(layout) // 2 :]
    data = _bytes_of(memory)
    array: Any = (
        np.ndarray(shape, dtype, data, offset, strides) if all(shape) else np.empty(shape, dtype)
    )
    array.flags.writeable = is_writeable and array.flags.writeable
    return array
