"""However a function gets at an argument's memory, a run writes into a copy."""

import copy
import math
from collections import namedtuple

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from support import assert_identical

import dataflow as df

Pair = namedtuple("Pair", "first second")


def joined_tuples(x):
    kept = ()
    for _ in range(2):
        kept = kept + (x,)  # noqa: RUF005
    return kept[0]


def list_in_a_pushed_tuple(x):
    stack, path = [], [np.zeros(1)]
    stack.append((1, path))
    stack.pop()[1].append(x)
    return path[1]


def list_in_a_named_tuple(x):
    path = []
    Pair((path, 1), 2).first[0].append(x)
    return path[0]


def updated_with_pairs(x):
    table = {}
    table.update(zip("a", [x], strict=True))
    return table["a"]


def views_in_a_comprehension(x):
    rows = [row.reshape(2, 1) for row in x]
    return rows[0]


def scalar_type(x):
    return np.float64(x)


def positional_copy_flag(x):
    return x.astype(float, "K", "unsafe", True, False)


def first_power(x):
    return scipy.linalg.fractional_matrix_power(x, 1)


def small_hessenberg(x):
    return scipy.linalg.hessenberg(x)


def shallow_sparse_copy(x):
    return copy.copy(scipy.sparse.coo_array((x[0], ([0, 1], [0, 1])))).data


def slice_object(x):
    return [[x]][slice(1)][0][0]


def object_array_by_name(x):
    cells = np.empty(2, dtype="object")
    cells[0] = x
    return cells[0]


def object_array_of_nones(x):
    cells = np.array([None] * 2)
    cells[0] = x
    return cells[0]


def object_array_filled_with_none(x):
    cells = np.full(2, None)
    cells[0] = x
    return cells[0]


@df.function
def write_through(alias, x):
    alias(x)[0] = -1.0
    return x


@pytest.mark.parametrize(
    "alias",
    [
        joined_tuples,
        list_in_a_pushed_tuple,
        list_in_a_named_tuple,
        updated_with_pairs,
        views_in_a_comprehension,
        scalar_type,
        positional_copy_flag,
        first_power,
        small_hessenberg,
        shallow_sparse_copy,
        slice_object,
        object_array_by_name,
        object_array_of_nones,
        object_array_filled_with_none,
    ],
)
def test_a_write_through_an_alias_spares_the_caller(alias, fuse):
    x = np.array([[4.0, 1.0], [1.0, 3.0]])
    before = x.copy()
    assert_identical(df.run(write_through, alias, x, fuse=fuse), write_through(alias, x.copy()))
    assert_identical(x, before)


def through_prod(a):
    same = math.prod([], start=a)
    same += 1


def through_toarray(a):
    scipy.sparse.eye_array(2, format="csr").toarray(None, a)


def through_conj(a):
    np.ones((2, 2)).conj(a)


@pytest.mark.parametrize("function", [through_prod, through_toarray, through_conj])
def test_a_write_that_no_keyword_shows_spares_the_argument(function):
    direct, given = np.zeros((2, 2)), np.zeros((2, 2))
    function(direct)
    df.run(df.function(function), given)
    assert direct.any() and not given.any()


def test_resizing_in_place_is_refused_with_a_way_out():
    @df.function
    def grow(refcheck):
        x = np.zeros(2)
        for n in range(3, 6):
            x.resize(n, refcheck=refcheck)
        return len(x)

    assert df.run(grow, False) == grow(False) == 5
    with pytest.raises(df.TraceError, match="refcheck=False"):
        df.run(grow, True)
