import collections
import struct
from types import CellType

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from dataflow.values.digest import Opaque, digest, fingerprint, sharing_pattern

SQUARE = np.arange(4.0).reshape(2, 2)


def test_values_that_can_behave_differently_have_different_digests():
    values = [
        *(0, 0.0, -0.0, False, 0j, "0", None, 10**5000, np.int64(0), np.float64(0), np.float32(0)),
        *(np.array(0.0), np.zeros(1), np.zeros(1, int), np.zeros((1, 1)), (0,), [0], {"a": 0}),
        *(SQUARE, SQUARE.T, np.asfortranarray(SQUARE), scipy.sparse.csr_array(SQUARE)),
        *(np.ma.array(SQUARE, mask=SQUARE > 1), np.ma.array(SQUARE, mask=SQUARE > 2)),
        *(np.datetime64(1, "s"), np.datetime64(1, "ms"), ((1,), 2), ((1, 2),)),
        *(np.random.default_rng(0), np.random.default_rng(1), np.random.RandomState(0)),
    ]
    assert len({digest(value) for value in values}) == len(values)


FIRST, SECOND = (collections.namedtuple("Pair", fields) for fields in ("a b", "b a"))
LEAVES = st.sampled_from([0, 1, 0.0, -0.0, True, "", "0", b"0", None, np.int8(0), np.uint8(0)])
ARRAYS = st.sampled_from(
    [SQUARE, SQUARE.T.copy().T, SQUARE.ravel(), np.broadcast_to(SQUARE, (2, 2))]
)
WRAPPERS = [
    *(list, tuple, collections.deque, lambda items: collections.deque(items, 9)),
    lambda items: dict(enumerate(items)),
    lambda items: CellType(*items[:1]),
    lambda items: FIRST(items[:1], items[1:]),
    lambda items: SECOND(items[:1], items[1:]),
]


def described(value):
    """All that a computation could tell of a value, in a form that compares with `==`."""
    kind = type(value)
    if kind is np.ndarray:
        return kind, value.shape, value.strides, value.flags.writeable, value.tobytes()
    if kind is CellType:
        return kind, [described(value.cell_contents)] if value != CellType() else []
    if isinstance(value, list | tuple | dict | collections.deque):
        items = value.items() if kind is dict else value
        return kind, getattr(value, "maxlen", None), [*map(described, items)]
    return kind, struct.pack("d", value) if kind is float else value


def groupings(items, wrap):
    """The same items in the same order, in each way that two levels of containers can hold them."""
    ends = range(len(items) + 1)
    return [wrap([*items[:i], wrap(items[i:j]), *items[j:]]) for i in ends for j in ends[i:]]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.lists(LEAVES | ARRAYS, max_size=3), min_size=1, max_size=3))
def test_equal_digests_mean_equal_values(rows):
    seen = {}
    for value in (x for row in rows for wrap in WRAPPERS for x in groupings(row, wrap)):
        assert seen.setdefault(digest(value), described(value)) == described(value)


def test_the_sharing_pattern_tells_one_object_from_two_equal_ones():
    row, memory = [1], np.zeros(4)
    assert sharing_pattern([[row, row]]) != sharing_pattern([[row, [1]]])
    assert sharing_pattern([[memory[:2]], memory[1:3]]) != sharing_pattern(
        [[memory[:2]], memory[2:]]
    )
    assert sharing_pattern([[row], np.zeros(4)]) == sharing_pattern([[[1]], memory])


def test_equal_values_have_equal_digests():
    assert digest([SQUARE + np.nan, 2.5]) == digest([SQUARE + np.nan, 2.5])


@pytest.mark.parametrize("value", [object(), np.array([object()]), [1, {2}]])
def test_hidden_state_is_refused(value):
    with pytest.raises(Opaque):
        digest(value)


def test_a_large_arrays_fingerprint_notices_moves_and_signs():
    one_hot = np.zeros(1 << 15)
    one_hot[700] = 1
    arrays = [one_hot, np.roll(one_hot, 1), one_hot + 1, -(one_hot + 1)]
    assert len({fingerprint(array) for array in arrays}) == len(arrays)


def test_a_view_of_reordered_fields_can_be_digested():
    records = np.zeros(2, [("a", "f8"), ("b", "i4")])
    assert digest(records[["b", "a"]]) != digest(records)
