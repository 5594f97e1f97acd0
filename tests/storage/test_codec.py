import collections
import copy
import io
import json
import logging
import random
import threading
import weakref
import zipfile
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_identical

import dataflow as df
from dataflow.storage.codec import Decoder, Encoder, dumps, loads
from dataflow.values.arrays import owner, private_copies
from dataflow.values.handlers import Medium

Point = collections.namedtuple("Point", "x y")
GRID = np.arange(12.0).reshape(3, 4)
SPARSE = scipy.sparse.csr_array(GRID)

VALUES = [
    *(None, True, 0, -(10**5000), 1.0, -0.0, float("inf"), -float("nan"), 1 - 2j),
    *("", "\ud800 é", b"", b"\x00\xff", range(1, 9, 2), slice(None, 2), ..., Fraction(1, 3)),
    *((), [1, [2.0, (3,)]], {1: 2, (3, "a"): [4]}, {1, 2}, frozenset("a"), Point(1, GRID)),
    collections.deque([1, 2], maxlen=3),
    *(np.float32(0.1), np.int8(-3), np.True_, np.str_(""), np.datetime64("2020-01-01")),
    *(np.dtype(">f4"), np.dtype([("a", "i2"), ("b", "f8", (2,))]), float, np.uint8),
    *(GRID, GRID.T, GRID[::-2, 1], np.empty((0, 3)), np.array(5), np.array(["a", "bc"])),
    *(np.broadcast_to(GRID[0], (2, 4)), np.zeros(2, "i2,f8"), np.ma.masked_less(GRID, 3)),
    *(SPARSE.asformat(form) for form in ("csr", "csc", "coo", "dia", "bsr", "lil", "dok")),
    scipy.sparse.csr_matrix(GRID),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_value_comes_back(value):
    back = loads(dumps(value))
    assert_identical(back, value)
    if isinstance(value, np.ndarray) and value.size:
        assert (back.strides, back.flags.writeable) == (value.strides, value.flags.writeable)


@pytest.mark.parametrize(
    "generator",
    [np.random.default_rng(1), np.random.Generator(np.random.Philox(2)), np.random.RandomState(3)],
)
def test_a_generator_goes_on_where_it_was(generator):
    generator.standard_normal()
    assert loads(dumps(generator)).standard_normal() == generator.standard_normal()
    python = random.Random(4)
    assert loads(dumps(python)).random() == python.random()


def test_aliases_and_cycles_hold():
    grid, ring = GRID.copy(), []
    ring.append((ring, grid))
    ring, same, column, row = loads(dumps([ring, grid, grid[:, 1], grid[2]]))
    assert ring[0][0] is ring and ring[0][1] is same
    column[2] = -1
    assert row[1] == same[2, 1] == -1


@pytest.mark.parametrize("copied", [lambda x: loads(dumps(x)), lambda x: private_copies(*x)])
def test_the_gap_between_arrays_with_one_base_is_not_copied(copied):
    base = bytearray(range(256)) * 4096
    views = [np.frombuffer(base, np.uint8, 16, start) for start in (0, len(base) - 16, 8)]
    low, far, overlapping = copies = copied(views)
    assert_identical([*copies], views)
    assert all(owner(x).nbytes < 100 for x in copies)
    low[8] = 99
    assert (overlapping[0], base[8]) == (99, 8) and not np.shares_memory(low, far)


def test_a_deep_value_needs_no_stack():
    link = None
    for item in range(20_000):
        link = link, item
    assert loads(dumps(link))[0][1] == 19_998


def test_an_iterator_goes_on_where_it_was_but_only_in_a_checkpoint():
    table, items = {"a": 1, "b": 2}, [1, 2, 3]
    iterator = enumerate(zip(items, GRID, table.items(), "xyz", reversed(range(9)), strict=False))
    next(iterator)
    encoder = Encoder({"grid": GRID}, medium=Medium.CHECKPOINT)
    root = encoder.add((iterator, items, table))
    rows, arrays = encoder.finish()
    iterator, items, table = Decoder(rows, arrays, {"grid": GRID}, medium=Medium.CHECKPOINT).get(
        root
    )
    items[1], table["b"] = 20, 30
    assert_identical([*iterator], [(1, (20, GRID[1], ("b", 30), "y", 7))])
    assert not arrays
    with pytest.raises(df.FormatError, match="enumerate cannot be saved"):
        dumps(iterator)


@pytest.mark.parametrize("value", [object(), len, lambda: 0, (x for x in ()), np.array([object()])])
def test_other_objects_are_refused(value):
    with pytest.raises(df.FormatError, match="cannot be saved"):
        dumps([value])


def through_a_checkpoint(value):
    encoder = Encoder(medium=Medium.CHECKPOINT)
    root = encoder.add(value)
    rows, arrays = encoder.finish()
    return Decoder(json.loads(json.dumps(rows)), arrays, medium=Medium.CHECKPOINT).get(root)


TIMES = pd.date_range("2020-03-28", periods=3, freq="B", tz="Europe/Paris")
COLUMNS = [
    *(TIMES, TIMES - TIMES[0], TIMES.tz_localize(None).to_period("D"), pd.RangeIndex(1, 7, 2)),
    *(pd.cut([1, 2, 3], 2), pd.array([True, None, False]), pd.array(["a", None, "b"], "string")),
    *(pd.Index(["a", None, "b"]), pd.Index([(1, 2), pd.NaT, TIMES[0]], tupleize_cols=False)),
]


@pytest.mark.parametrize("column", COLUMNS, ids=lambda column: str(column.dtype))
def test_a_frame_comes_back_with_its_types_and_labels(column):
    frame = pd.DataFrame({("a", 1): column, ("a", 2): 1.0}).set_axis(pd.Index(column, name="key"))
    frame.attrs["unit"] = "m"
    back, series = through_a_checkpoint([frame, frame["a", 1]])
    pd.testing.assert_frame_equal(back, frame, check_index_type=True)
    pd.testing.assert_series_equal(series, frame["a", 1])
    assert back.attrs == frame.attrs


@pytest.mark.parametrize("order", "CF")
def test_a_frame_keeps_its_memory_order_and_shares_no_writes(order):
    frame = pd.DataFrame(np.array(GRID, order=order), copy=False)
    back, column = through_a_checkpoint([frame, frame[0]])
    assert back.to_numpy().strides == frame.to_numpy().strides
    back.iloc[0, 0] = -1.0
    assert column[0] == GRID[0, 0]


@pytest.mark.parametrize(
    "rows",
    [
        [["class", "subprocess", "Popen"]],
        [["class", "tempfile", "_TemporaryFileCloser"]],
        [["class", "scipy.stats._continuous_distns", "norm_gen"], ["instance", [0]]],
        [["class", "scipy.stats._continuous_distns", "norm_gen"], ["compiled", [0], None, None]],
        [["library_function", "os", "system"]],
        [["library_function", "numpy", "load"]],
        [["library_function", "sklearn.datasets", "load_files"]],
        [["module", "os"]],
        [["path", "PosixPath", "file"], ["bound", [0], "unlink"]],
        [["list"], ["bound", [0], "__reduce_ex__"]],
    ],
)
def test_a_checkpoint_cannot_name_what_does_more_than_compute(rows):
    with pytest.raises((df.FormatError, ValueError)):
        Decoder(rows, [], medium=Medium.CHECKPOINT)


def test_the_source_that_scipy_compiles_never_comes_from_a_file():
    rows = [["distribution", "gamma", False, "shapes", "a=1/0", "_parse_arg_template", "1/0"]]
    made = Decoder(rows, [], medium=Medium.CHECKPOINT).get([0])
    assert copy.deepcopy(made)(2).mean() == 2


def test_a_value_that_is_refused_leaves_nothing_behind():
    encoder = Encoder(medium=Medium.CHECKPOINT)
    with pytest.raises(df.FormatError):
        encoder.add([GRID, [1], threading.Lock()])
    assert encoder.finish() == ([], [])


WHOLE = dumps({"grid": GRID[1:], "sparse": SPARSE, "rng": np.random.default_rng(0)})


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.integers(0, len(WHOLE) - 1), st.integers(1, 255), st.booleans())
def test_damage_is_noticed_or_harmless(position, mask, is_cut):
    damaged = bytearray(WHOLE[: position + 1] if is_cut else WHOLE)
    damaged[position] ^= mask
    try:
        back = loads(bytes(damaged))
    except df.FormatError:
        return
    assert dumps(back) == WHOLE


def test_a_later_version_says_to_upgrade():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("content.json", '{"format": "dataflow value", "version": 2}')
    with pytest.raises(df.FormatError, match="Upgrade"):
        loads(file.getvalue())


@pytest.mark.parametrize(
    "rows",
    [
        [["class", "scipy.stats._distn_infrastructure", "rv_continuous"]],
        [["distribution", "norm", True], ["bound", [0], "_construct_argparser"]],
        [["class", "sklearn.svm", "SVC"], ["tuple"], ["dict"], ["partial", [0], [1], [2]]],
    ],
)
def test_a_checkpoint_cannot_name_what_would_compile_its_arguments(rows):
    with pytest.raises(Exception, match=r"may not|not defined"):
        Decoder(rows, [], medium=Medium.CHECKPOINT)


def test_a_weak_reference_in_a_checkpoint_leads_to_the_same_object():
    held, encoder = {1}, Encoder(medium=Medium.CHECKPOINT)
    part = encoder.add([weakref.ref(held), held, weakref.ref(set())])
    alive, again, dead = Decoder(*encoder.finish(), medium=Medium.CHECKPOINT).get(part)
    assert (alive() is again, again, dead()) == (True, {1}, None)


def test_a_logger_of_any_class_is_saved_by_its_name(monkeypatch):
    monkeypatch.setattr(logging, "_loggerClass", type("Own", (logging.Logger,), {}))
    logger, encoder = logging.getLogger("of another class"), Encoder(medium=Medium.CHECKPOINT)
    part = encoder.add(logger)
    assert Decoder(*encoder.finish(), medium=Medium.CHECKPOINT).get(part) is logger
