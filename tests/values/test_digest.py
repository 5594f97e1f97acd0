import numpy as np
import pytest
import scipy.sparse

from dataflow.values.digest import Opaque, digest, fingerprint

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
