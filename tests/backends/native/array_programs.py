"""Statements on arrays that have native forms, and the means to check them against NumPy."""

import copy
import itertools
import textwrap

import numpy as np
import scipy.sparse
from support import load_module, named, read_log

import dataflow as df

NAMES = "a, b, f, cube, v, w, single, z, n, order, mask, csr, csc, rng"


def operands():
    """`a` and `b` are 6 x 5, `f` too in Fortran's order, `v` has 6 elements and `w` 5."""
    rng = np.random.default_rng(0)
    a, b, f = rng.normal(size=(3, 6, 5)).copy()
    sparse = scipy.sparse.csr_array(np.where(a > 0, b, 0))
    return [
        *(a.copy(), b.copy(), np.asfortranarray(f), rng.normal(size=(4, 6, 5))),
        *(rng.normal(size=6), rng.normal(size=5), rng.random((6, 5), np.float32)),
        *(a + 1j * b, rng.integers(-9, 9, (6, 5), np.int32), np.array([4, 0, -2, 0]), b > 0),
        *(sparse, sparse.tocsc(), np.random.default_rng(1)),
    ]


VIEWS = [
    *("a[1:, ::2]", "a[::-1, 3:0:-2]", "a[k]", "a[:, -k]", "a[k : k + 2, None]", "a[k:, :k]"),
    *("cube[..., k]", "cube[k, ...]", "a[k, k, ...]", "a[7:]", "a[k::-1]", "a[:k:-1]", "a.T"),
    *("cube.transpose(1, 0, 2)", "np.transpose(cube, (2, 0, 1))", "cube.swapaxes(0, -1)"),
    *("np.flip(a)", "np.flip(cube[k:], (0, 2))", "np.expand_dims(a, 1)", "a[:1].squeeze()"),
    *(
        "a.diagonal()",
        "np.diag(a)",
        "a.reshape(3, -1)",
        "np.reshape(cube, (24, 5))",
        "f.reshape(30)",
    ),
    *("cube[:, ::2].reshape(12, 5)", "cube[:, :2].reshape(4, 10)", "a.ravel()", "f.ravel()"),
    *("a[:, 0].ravel()", "a.flatten()", "z.real", "z.imag", "a.real", "a.conj()", "np.asarray(a)"),
    *("v[:k].reshape(-1, 1)", "a[k:].reshape(-1)", "(a + b)[1:, k]", "(a * f).T.reshape(-1)"),
]
ARITHMETIC = [
    *("a + w", "a * v[:, None] - f", "f * 2 + f", "a.T + f.T", "np.exp(-a * a)", "np.log(single)"),
    *("np.arctan2(a, b) * np.sin(f) ** 2", "np.where(mask, a, 0)", "np.clip(n, -2, k)", "n // 4"),
    *("n % (k + 1)", "n << k", "n**2", "n / 3", "~mask & (a > k)", "single * 3 + n", "abs(z)"),
    *(
        "z * z / (z + k) - z.conj()",
        "z**2",
        "z**1.5",
        "(z * k - np.inf) ** 0.5",
        "np.sqrt(z)",
        "np.exp(z[k, 1])",
        "np.real(z * z)",
    ),
    *("np.add.outer(v, w)", "np.minimum.outer(n[0], w)", "np.outer(v, a)", "np.heaviside(a, 0.5)"),
    *("np.fmod(np.outer(cube, w), 0.3)", "np.roll(a, 2, 1) + np.roll(a, -1, 0)"),
    *("(a + b)[1:] - (a + b)[:-1]", "cube.transpose(1, 0, 2) * 2", "a[:k] * b[:k]"),
]
PICKS = [
    *("v[order]", "a[order]", "a[:, order]", "a[order, order]", "a[order[:, None], order]"),
    *("cube[k, :, order]", "cube[:, order, k]", "cube[order % 4, :, order]", "a[v > 0]", "a[mask]"),
    *("a[:, w > 0]", "a[mask] * b[mask] + 1", "z[abs(z) > 1]", "np.take(a, order, axis=1)"),
    *(
        "np.take(a, order)",
        "np.take(a, k, 0)",
        "np.flatnonzero(a > k)",
        "a[a > 99]",
        "v[order[:k]]",
    ),
]
REDUCTIONS = [
    *(
        f"np.{name}({arguments})"
        for name in ("sum", "max", "mean", "std")
        for arguments in ("cube", "cube, axis=0", "f, -1, keepdims=True", "cube, (0, 2)")
    ),
    *("np.sum(single, 0)", "n.sum(1)", "mask.sum()", "mask.any(0)", "mask.all(axis=1)", "n.min(0)"),
    *(
        "a.prod(0)",
        "z.sum(0)",
        "z.mean()",
        "z.var(1)",
        "n.mean(0)",
        "a.var(ddof=1)",
        "a[k:].sum(0)",
    ),
    *("a.argmax()", "f.argmin()", "n.argmax(0)", "cube.argmin(axis=2)", "np.count_nonzero(n, 0)"),
    *("np.linalg.norm(a, axis=1)", "np.linalg.norm(z)", "np.linalg.norm(v, 1)", "np.trace(a)"),
    *("np.linalg.norm(v, np.inf)", "a[mask].sum()", "a[mask].mean()", "a[mask].max()"),
    *("np.cumsum(a, 0)", "n.cumsum()", "f.cumprod(axis=1)", "(a - a.max(1, keepdims=True)).sum(1)"),
]
PRODUCTS = [
    *("a @ w", "v @ a", "v @ v", "a.T @ b", "(2 * a) @ w", "cube @ a.T", "cube @ w", "v @ cube"),
    *("np.dot(cube, w)", "n @ n.T", "z.T @ z", "single.T @ a", "a[:, :k] @ w[:k]", "np.vdot(z, z)"),
    *(
        "csr @ w",
        "csc @ (w + k)",
        "csr @ z[0]",
        "np.linalg.solve(a[:5], w)",
        "np.linalg.inv(z[:5])",
    ),
    *("np.linalg.solve(cube[:, :5], b.T)", "np.linalg.cholesky(a.T @ a)", "f.T @ f[:, ::-1]"),
    "np.linalg.inv(single[:5])",
]
CREATION = [
    *("np.zeros((k, 3), int)", "np.ones(a.shape, dtype=z.dtype)", "np.full(4, k)", "np.eye(3)"),
    *("np.zeros_like(f)", "np.full_like(n, 2.5)", "np.empty_like(a).shape[1]", "np.arange(k, 7)"),
    *(
        "f.copy()",
        "np.copy(f)",
        "(a * 9).astype(np.int8)",
        "(n * 99).astype(np.uint8)",
        "np.array(f)",
    ),
    *("np.array([k, 1.5, v[0]])", "np.array([w, w * 2])", "np.array([[k, 1], [2, 3]], float)"),
    *("np.concatenate([v[:k], w, order])", "np.concatenate((a, b), axis=1)", "np.stack([v, v], 1)"),
    *("np.hstack([v, k])", "np.vstack([a, w])", "np.triu(a, 1)", "np.tril(cube)", "np.diag(w)"),
]
BINS = [
    *("np.linspace(-1, v[k], 7)", "np.histogram(cube)[0]", "np.histogram(a, 4)[1]"),
    *("np.histogram(a, 3, weights=f)[0]", "np.histogram(np.linspace(0, 1, 71), 7, (0.1, 0.8))[0]"),
    *("np.bincount(n[k] % 4, minlength=5)", "np.bincount(n[k] % 4, w, 4)"),
    *("np.flatnonzero(np.arange(90) // 20 % 3 == k % 3)", "cube[cube > -k]"),
]
DRAWS = [
    *("rng.random()", "rng.random((2, k))", "rng.standard_normal(3)", "rng.normal(1, 2)"),
    *(
        "rng.normal(size=2)",
        "rng.uniform(-1, k, 4)",
        "rng.exponential(2.0)",
        "rng.gamma(2.0, size=3)",
    ),
    *("rng.integers(10)", "rng.integers(-k, 2**40, size=5)", "rng.laplace()", "rng.logistic()"),
    *("rng.gumbel()", "rng.standard_exponential()"),
]
SEQUENCES = [
    *(
        "a[[k, 0]]",
        "a[[k, -k, k], 1]",
        "min([v[k], w[k], 0.1])",
        "max((k, 2))",
        "np.roll(a, -k, 0)",
    ),
    *("[0.5, 1.5, 2.5, 3.5][k]", "((1, 2.0), (3, 4.0), (5, 6.0))[-k][1]", "np.roll(w, 9 * k)"),
    *("np.diff(a + k)", "np.diff(cube * k, axis=1)", "np.einsum('ij,kj->ik', a * k, b)"),
    *("np.einsum('kij, j -> k', cube, w * k)", "np.einsum('ij,ij->', a, z * k)"),
]
EXPRESSIONS = (
    SEQUENCES + VIEWS + ARITHMETIC + PICKS + REDUCTIONS + PRODUCTS + CREATION + BINS + DRAWS
)

WRITES = [
    *("a[[k, 0]] = a[[0, k]]", "np.fill_diagonal(a, k)"),
    *("a[1:] = a[:-1] * 0.5", "a[:-1] += a[1:]", "a[:] = a[::-1] + b", "a[:5] = a[:5].T - 1"),
    *(
        "a[k] = w",
        "a[:, k] *= v",
        "a[k:, :k] = k",
        "a[...] = f",
        "n[k] = a[k] * 9",
        "f -= f.mean(0)",
    ),
    *(
        "a[mask] = k",
        "a[a > 0] *= 0.5",
        "z[mask] = z[mask] ** 2 + a[mask]",
        "a[mask] = b[mask][::-1]",
    ),
    *("v[order] = w[:4]", "v[order] += 1", "a[order, order] = k", "a[:, order] = b[:, :4]"),
    *("a[v > 0] = w", "v[order] = v[:4]", "np.multiply(a, b, a)"),
    *("np.add(a, 1, out=b)", "np.logical_not(mask, mask)", "z.real[k] = 2", "b.fill(k)"),
    *(
        "single += a",
        "a[0] = a.sum(0)",
        "a[:] = np.roll(a, 1, 0)",
        "a -= a[k]",
        "a[None][0] = b[None]",
    ),
    *("a, b = b, a; a[1:] = b[:-1]", "t = a * 2; a[0] = 0; b[:] = t", "t = a + b; t[0] = 1; a = t"),
    *(
        "v = v[v > v.min()]",
        "t = a * 0.5; a = t[::-1]; b = t",
        "a = np.tanh(a.T).T",
        "v = v[1:] * 2",
    ),
]

_SOURCE = f"""
import numpy as np

def looping({NAMES}, steps):
    result = None
    for k in range(1, steps):
{{inner}}
    return result, {NAMES}

def straight({NAMES}, k):
    result = None
{{outer}}
    return result, {NAMES}
"""
_modules = itertools.count()


def functions(folder, body):
    """The statements in a loop over `k`, and on their own."""
    path = folder / f"arrays_{next(_modules)}.py"
    inner, outer = (textwrap.indent(body, " " * depth) for depth in (8, 4))
    path.write_text(_SOURCE.format(inner=inner, outer=outer))
    module = load_module(path)
    return module.looping, module.straight


def described(values):
    """All but the numbers themselves: types, shapes, the order of memory, and what shares it."""
    arrays = [x for x in values if isinstance(x, np.ndarray)]
    pairs = itertools.combinations(enumerate(arrays), 2)
    return (
        [type(x) for x in values],
        [(x.dtype, x.shape, x.flags.writeable) for x in arrays],
        [(i, j) for (i, x), (j, y) in pairs if np.shares_memory(x, y)],
    )


def assert_like_numpy(folder, function, last, *, minds_order=False, tolerance=1e-9):
    """Returns the run's events."""
    log, given = folder / "arrays.jsonl", [*operands(), last]
    log.unlink(missing_ok=True)
    options = {"native": True, "log": log, "copy_arguments": False}
    try:
        expected = function(*(direct := copy.deepcopy(given)))
    except (IndexError, ValueError) as error:
        expected, failure = direct, repr(error)
        try:
            df.run(df.function(function), *given, **options)
        except type(error) as raised:
            assert repr(raised) == failure
        else:
            raise AssertionError(f"It did not raise {failure}.")
        actual = given
    else:
        actual = df.run(df.function(function), *given, **options)
    assert described(actual) == described(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        if isinstance(ours, np.random.Generator):
            assert ours.bit_generator.state == theirs.bit_generator.state
        elif isinstance(ours, np.ndarray | np.generic | float | int):
            allowed = 2e-4 if np.asarray(ours).dtype.char in "fF" else tolerance
            np.testing.assert_allclose(ours, theirs, allowed, allowed / 10)
        if minds_order and isinstance(ours, np.ndarray):
            assert (ours.flags.c_contiguous, ours.flags.fnc) == (
                theirs.flags.c_contiguous,
                theirs.flags.fnc,
            )
    return read_log(log)


def is_native(events):
    return bool(named(events, "native.started")) and not named(events, "native.declined")
