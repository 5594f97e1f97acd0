"""The handlers of pandas' frames, series and indexes, and of what they are made of.

pandas is imported only to read such a value.
"""

import importlib
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dataflow.values.handlers import TypeHandler, is_within, named, of_a_job

_MASKED = ("BooleanArray", "FloatingArray", "IntegerArray")
_STRINGS = ("ArrowStringArray", "StringArray")
_TIMES = ("DatetimeArray", "TimedeltaArray")
_INDEXERS = {"_LocIndexer": "loc", "_iLocIndexer": "iloc", "_AtIndexer": "at", "_iAtIndexer": "iat"}
_INDEXES = ("Index", "CategoricalIndex", "IntervalIndex", "PeriodIndex")


def _pandas(submodule: str = "") -> Any:
    return importlib.import_module(f"pandas{submodule}")


def _handler(
    names: str | tuple[str, ...], parts: Callable[[Any], Any], build: Any, **more: Any
) -> TypeHandler:
    names = (names,) if isinstance(names, str) else names
    return of_a_job(f"pandas.{names[0]}", named("pandas", *names), parts, build, **more)


def _own(values: Any) -> Any:
    """A copy in the same memory order."""
    return values.copy(order="K") if type(values) is np.ndarray else values.copy()


def _buffers(value: Any) -> list[Any]:
    return [block.values for block in value._mgr.blocks if type(block.values) is np.ndarray]


@dataclass
class _Lent:
    """Whether another of pandas' objects shares a block. It is saved, and never compared."""

    value: bool


def _block_parts(block: Any) -> tuple[Any, Any, _Lent]:
    return block.values, block.mgr_locs.as_array, _Lent(block.refs.has_reference())


def _block(ndim: int, values: Any, places: Any, is_lent: _Lent) -> Any:
    """A plain array stays shared with its other views. A lent one is copied before a write."""
    placement = _pandas("._libs.internals").BlockPlacement(np.array(places, np.intp))
    values = values if type(values) is np.ndarray else values.copy()
    block = _pandas(".core.internals.blocks").new_block(values, placement, ndim=ndim)
    if is_lent.value:
        weakref.finalize(block, lambda borrower: None, block.copy(deep=False))
    return block


def _frame_parts(frame: Any) -> list[Any]:
    """Its blocks, as their shapes and memory orders decide how its sums round."""
    return [frame.columns, frame.index, frame.attrs, *map(_block_parts, frame._mgr.blocks)]


def _frame(columns: Any, index: Any, attrs: dict[Any, Any], *blocks: Any) -> Any:
    if sorted(place for _, places, _ in blocks for place in places) != [*range(len(columns))]:
        raise ValueError("a frame's blocks do not match its columns")
    made = [_block(2, *parts) for parts in blocks]
    manager = _pandas(".core.internals.managers").BlockManager(made, [columns, index])
    frame = _pandas().DataFrame._from_mgr(manager, manager.axes)
    frame.attrs = attrs
    return frame


def _series_parts(series: Any) -> list[Any]:
    return [series.index, series.name, series.attrs, _block_parts(series._mgr.blocks[0])]


def _series(index: Any, name: Any, attrs: dict[Any, Any], block: Any) -> Any:
    if len(block[0]) != len(index):
        raise ValueError("a series does not match its index")
    manager = _pandas(".core.internals.managers").SingleBlockManager(_block(1, *block), index)
    series = _pandas().Series._from_mgr(manager, manager.axes)
    series.name, series.attrs = name, attrs
    return series


def _refill(value: Any, parts: list[Any]) -> None:
    saved = _series(*parts) if value.ndim == 1 else _frame(*parts)
    value._update_inplace(saved)
    value.attrs = saved.attrs
    if value.ndim == 1:
        value.name = saved.name


def _multi_index(levels: list[Any], codes: list[Any], names: list[Any]) -> Any:
    return _pandas().MultiIndex(levels, codes, names=names)


def _times(values: Any, zone: Any, shape: tuple[int, ...]) -> Any:
    made = _pandas().array(values)
    if zone is not None:
        made = made.tz_localize("UTC").tz_convert(zone)
    return made.reshape(shape)


def _offset_parts(offset: Any) -> list[str] | None:
    try:
        return [offset.freqstr] if _offset(offset.freqstr) == offset else None
    except ValueError:
        return None


def _offset(text: str) -> Any:
    return _pandas(".tseries.frequencies").to_offset(text)


def _strings(items: Any, storage: str, missing: Any) -> Any:
    pandas = _pandas()
    options = {} if missing is pandas.NA else {"na_value": missing}
    return pandas.array(items, pandas.StringDtype(storage, **options))


def _timestamp(value: Any, zone: Any) -> Any:
    made = _pandas().Timestamp(value)
    return made if zone is None else made.tz_localize("UTC").tz_convert(zone)


HANDLERS = [
    _handler(
        "DataFrame", _frame_parts, _frame, state=_frame_parts, refill=_refill, buffers=_buffers
    ),
    _handler(
        "Series", _series_parts, _series, state=_series_parts, refill=_refill, buffers=_buffers
    ),
    of_a_job("pandas.lent", _Lent, lambda x: [x.value], _Lent, members=lambda _: {}),
    _handler(
        _INDEXES,
        lambda x: [x._values, x.name],
        lambda values, name: _pandas().Index(
            _own(values), values.dtype, name=name, tupleize_cols=False
        ),
    ),
    _handler(
        "DatetimeIndex",
        lambda x: [x._values, x.name, x.freq],
        lambda values, name, step: _pandas().DatetimeIndex(values, freq=step, name=name),
    ),
    _handler(
        "TimedeltaIndex",
        lambda x: [x._values, x.name, x.freq],
        lambda values, name, step: _pandas().TimedeltaIndex(values, freq=step, name=name),
    ),
    _handler(
        "RangeIndex",
        lambda x: [x.start, x.stop, x.step, x.name],
        lambda start, stop, step, name: _pandas().RangeIndex(start, stop, step, name=name),
    ),
    _handler("MultiIndex", lambda x: [[*x.levels], [*x.codes], [*x.names]], _multi_index),
    _handler(
        "Categorical",
        lambda x: [x.codes, x.categories, x.ordered],
        lambda codes, categories, ordered: _pandas().Categorical.from_codes(
            _own(codes), categories, ordered
        ),
    ),
    _handler(
        _MASKED,
        lambda x: [_MASKED.index(type(x).__name__), x._data, x._mask],
        lambda kind, data, mask: getattr(_pandas().arrays, _MASKED[kind])(data, mask),
    ),
    _handler(
        _STRINGS,
        lambda x: [np.asarray(x, object), x.dtype.storage, x.dtype.na_value],
        _strings,
    ),
    _handler(
        _TIMES,
        lambda x: [x._ndarray.ravel(), getattr(x, "tz", None), x.shape],
        _times,
    ),
    _handler(
        "PeriodArray",
        lambda x: [x._ndarray, x.dtype.name],
        lambda ordinals, name: _pandas().arrays.PeriodArray(ordinals, name),
    ),
    _handler(
        "IntervalArray",
        lambda x: [x.left, x.right, x.closed],
        lambda *parts: _pandas().arrays.IntervalArray.from_arrays(*parts),
    ),
    _handler("Timestamp", lambda x: [x.asm8, x.tz], _timestamp),
    _handler("Timedelta", lambda x: [x.asm8], lambda value: _pandas().Timedelta(value)),
    _handler(
        "Period",
        lambda x: [x.ordinal, x.freqstr],
        lambda ordinal, frequency: _pandas().Period(ordinal=ordinal, freq=frequency),
    ),
    _handler(
        "Interval",
        lambda x: [x.left, x.right, x.closed],
        lambda *parts: _pandas().Interval(*parts),
    ),
    _handler(
        tuple(_INDEXERS),
        lambda x: [x.obj, type(x).__name__] if getattr(x, "axis", None) is None else None,
        lambda holder, name: getattr(holder, _INDEXERS[name]),
        members=lambda x: {"holder": x.obj},
    ),
    _handler("NAType", lambda _: [], lambda: _pandas().NA),
    _handler("NaTType", lambda _: [], lambda: _pandas().NaT),
    of_a_job(
        "pandas.offset",
        lambda kind: is_within(kind.__module__, "pandas._libs.tslibs.offsets"),
        _offset_parts,
        _offset,
    ),
]
