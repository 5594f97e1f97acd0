"""Ordinary NumPy and SciPy code traces to the direct call's result."""

import copy
import warnings

import numpy as np
import pytest
import scipy.sparse
import scipy.special
from support import check

import dataflow as df

A = np.random.default_rng(0).normal(size=(4, 4))
X = np.array([0.5, -1.0, 2.0, 0.25])
CSR = scipy.sparse.csr_array(np.triu(A))


def several_results(a, x):
    q, r = np.linalg.qr(a)
    values, counts = np.unique(np.sign(x), return_counts=True)
    left, right = np.split(x, 2)
    whole, part = divmod(x, 0.3)
    rows, columns = (a @ a).shape
    return q @ r, values, counts, left - right, whole, part, rows * columns


def local_errstate(a, x):
    with np.errstate(divide="ignore"):
        return 1 / (x - x), (x - x).__rtruediv__(2.0), np.log(x - x).sum()


EXPRESSIONS = [
    lambda a, x: (2 * x + 1 - x / 3, x // 2, x % 2, x**2, 2**x, -x, +x, abs(x), round(x[0], 1)),
    lambda a, x: ((x > 0) & (x < 1) | ~(x == 2) ^ (x != 0), np.float32(2) * x, X - x, A @ x),
    lambda a, x: (np.float64(1) < x[0], np.arange(4) << x.argmax(), 3 >> x.argmin()),
    lambda a, x: (np.add.reduce(a, axis=1), np.multiply.outer(x, x), np.maximum.accumulate(x)),
    lambda a, x: (np.add.reduceat(x, [0, 2]), np.modf(x), np.add(x, 1, dtype=np.float32)),
    lambda a, x: (np.linalg.solve(a, x), np.linalg.eigh(a).eigenvalues, np.linalg.svd(a)[1]),
    lambda a, x: (np.fft.irfft(np.fft.rfft(x)), np.fft.fft2(a).real, scipy.special.expit(x)),
    lambda a, x: (a.T, a.sum(axis=0), a.reshape(2, 8).max(1), x.astype("f4"), x.tolist(), a.mT),
    lambda a, x: (a[1], a[:, 1:3], a[..., None], a[[0, 2], [1, 3]], x[x > 0], x[: x.argmax()]),
    lambda a, x: (
        np.concatenate([x, X, [1.0]]),
        np.block([[a, a], [A, a]]),
        np.einsum("ij,j", a, x),
    ),
    lambda a, x: (np.zeros(x.shape), np.eye(len(a)), np.ones(a.size, x.dtype), a.ndim),
    lambda a, x: (np.zeros((a @ x).shape), np.eye(len(a + 1)), np.ones(2, (x > 0).dtype)),
    lambda a, x: (np.finfo((x * 2).dtype).eps, np.arange(np.shape(x)[0]), sum(row for row in a)),
    lambda a, x: (np.asarray(X, like=x)[x.argmax()], np.zeros_like(x, shape=x.argmax())),
    lambda a, x: (isinstance(a, np.ndarray), np.isscalar(x[0]), scipy.sparse.issparse(a)),
    lambda a, x: (copy.copy(x), copy.deepcopy(a), np.concatenate(np.split(x, 2))),
    lambda a, x: {"same": x, "text": "static", "none": None, "list": [1, X]},
    lambda a, x: (CSR @ x, x @ CSR, CSR.dot(a), CSR.T @ x, CSR * x[0], CSR + a),
    lambda a, x: (callable(a), hasattr(a * 2, "toarray"), df.map(np.exp, [x[0], x[1] * 2])),
    several_results,
]


@pytest.mark.parametrize("function", EXPRESSIONS)
def test_expression(function):
    check(function, A, X)


@pytest.mark.parametrize("kind", [scipy.sparse.csr_array, scipy.sparse.coo_matrix])
def test_sparse_input(kind):
    check(lambda s, x: (s @ x, X @ s, s.T @ s, s.diagonal(), s.power(2), s.shape), kind(CSR), X)


def test_masked_input():
    masked = np.ma.array(X, mask=X < 0)
    assert check(lambda m: (np.sum(m * 2), (m + 1).filled(0)), masked)[0] == 5.5


def test_python_numbers_stay_python_numbers():
    assert check(lambda n, x: (n * 2**70, x / 4, pow(n, 5, 7)), 3, 1.0) == (3 * 2**70, 0.25, 5)


def test_errstate_inside_the_function_is_kept():
    with warnings.catch_warnings(action="error"):
        check(local_errstate, A, X)


def test_errstate_around_the_run_reaches_the_kernels(fuse):
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        df.run(lambda x: 1 / x, np.zeros(2), fuse=fuse)


def test_only_what_the_result_needs_is_run():
    def function(a):
        np.linalg.inv(a)
        df.while_loop(lambda i: i >= 0, lambda i: i + 1, 0)
        return a + 1

    assert df.run(function, np.zeros((2, 2))).tolist() == [[1, 1], [1, 1]]


def test_nodes_include_nested_bodies_and_know_their_lines():
    def function(x):
        return df.while_loop(lambda v: v < 1, lambda v: np.exp(v), x)

    (node,) = (node for node in df.trace(function, 0.0).nodes if node.op.kind == "numpy.exp")
    assert node.source == (__file__, function.__code__.co_firstlineno + 1)


def test_a_graph_takes_other_shapes_unless_tracing_read_them():
    assert df.run(df.trace(lambda x: x.sum(), X), np.ones(7)) == 7
    with pytest.raises(df.GraphError, match=r"shape of x as \(4,\).*gives \(7,\)"):
        df.run(df.trace(lambda x: x + np.zeros(x.shape), X), np.ones(7))
    with pytest.raises(df.GraphError, match="dtype of x as float64"):
        df.run(df.trace(lambda x: np.zeros(1, x.dtype), X), np.ones(4, "f4"))


def test_a_shape_that_depends_on_data_is_traced_or_checked():
    assert df.run(df.trace(lambda x: x[x > 0].size, X), -X) == 1
    with pytest.raises(df.GraphError, match="being 3, but in this run it is 1"):
        df.run(df.trace(lambda x: np.zeros(len(x[x > 0])), X), -X)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((X,), "2 arguments"),
        (((X,), "fast"), "a tuple of 2 as pair"),
        (((X, None), "fast"), r"a number as pair\[1\]"),
        (((X, X), "slow"), "mode = 'fast'"),
    ],
)
def test_a_graph_refuses_other_structures_and_static_values(args, message):
    graph = df.trace(lambda pair, mode: pair[0], (X, X), "fast")
    with pytest.raises(df.GraphError, match=message):
        df.run(graph, *args)


def test_a_long_chain(fuse):
    def function(x):
        for _ in range(5000):
            x = x + 1
        return df.while_loop(lambda v: v < 20_000, lambda v: sum([1] * 5000, v), x)

    assert df.run(function, 0, fuse=fuse) == 20_000
