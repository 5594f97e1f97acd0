"""What cannot be traced is refused with its line and a way out, and never computed wrongly."""

import math
import time
import types

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse

import dataflow as df

TABLE = np.arange(5.0)
RNG = np.random.default_rng(0)


def loop(body, init=1.0):
    return df.while_loop(lambda s: True, body, init)


def leak(x):
    history = []
    loop(lambda s: history.append(s) or s)
    return history[-1] + x


def store(x):
    plain = np.zeros(3)
    plain[0] = x[0]


def swallow(x):
    try:
        return float(x[0])
    except Exception:
        return 0.0


def recurse(x):
    return df.cond(x[0] > 0, recurse, lambda v: v, x)


async def coroutine(x):
    return x


@pytest.mark.parametrize(
    ("function", "way_out"),
    [
        (lambda x: x if x[0] > 0 else -x, "df.cond"),
        (lambda x: max(x[0], x[1]), "np.maximum"),
        (lambda x: math.sqrt(x[0]), "NumPy's functions"),
        (lambda x: list(range(x.argmax())), "df.while_loop"),
        (lambda x: np.zeros(x.argmax()), "shape=n"),
        (lambda x: TABLE[x.argmax()], "like="),
        (lambda x: np.take(TABLE, x.argmax()), "like="),
        (lambda x: np.array([x[0], x[1]]), "np.stack"),
        (lambda x: np.asarray(x).sum(), "like=x"),
        (lambda x: scipy.linalg.norm(x), "@df.op"),
        (lambda x: scipy.sparse.eye_array(3).multiply(x), "@df.op"),
        (lambda x: {1: 2}[x[0]], "@df.op"),
        (lambda x: f"{x[0]:.2f}", "@df.op"),
        (lambda x: df.op(len)(f"item/{x[0]}"), "format it there"),
        (lambda x: types.SimpleNamespace(value=x + 1), "named tuples"),
        (lambda x: np.apply_along_axis(lambda row: row + x, 0, x), "named tuples"),
        (lambda x: loop(lambda s: s / len(s), x), r"x.shape\[0\]"),
        (lambda x: loop(lambda s: np.zeros(3, s.dtype), x), "@df.op"),
        (lambda x: loop(lambda s: s + RNG.normal()), "@df.op"),
        (lambda x: loop(lambda s: s + RNG.normal(size=3)), "@df.op"),
        (lambda x: loop(lambda s: time.perf_counter()), "@df.op"),
        (lambda x: df.cond(x[0] > 0, lambda: RNG.normal(), lambda: 0.0), "@df.op"),
        (lambda x: loop(lambda s: (s, s)), "same structure|structure that it was given"),
        (lambda x: loop(lambda s: None), "returns its new state"),
        (lambda x: loop(lambda s: (s[0], x), (1, None)), "in place of None"),
        (lambda x: df.while_loop(lambda s: None, lambda s: s, x), "one true or false"),
        (lambda x: df.cond(x[0] > 0, lambda: [x], lambda: (x,)), "same structure"),
        (lambda x: df.scan(lambda c, v: (c, v, v), 0, x), r"\(carry, y\)"),
        (lambda x: loop(lambda s: s + RNG.integers(1, 2) * (RNG.random() < 2)), "as an argument"),
        (lambda x: df.op(len)([f"item/{x[0]}"]), "format it there"),
        (lambda x: {f"item/{x[0]}": x}, "format it there"),
        (lambda x: [df.op(lambda v: v * k)(x) for k in (1, 2)], "k=k"),  # noqa: B023
        (lambda x: [np.apply_along_axis(lambda v: v * k, 0, x) for k in (1, 2)], "k=k"),  # noqa: B023
        (lambda x: df.cond(x[0] > 0, lambda d: d.update(a=x), lambda d: None, {}), "new one"),
        (lambda x: np.ma.is_masked(x), "x.mask"),
        (lambda x: np.fft.fftfreq(x.argmax()), "@df.op"),
        (swallow, "NumPy's functions"),
        (leak, "Return it"),
        (store, "@df.op"),
        (recurse, "nested more than 64"),
        (coroutine, "@df.function"),
    ],
)
def test_refusal(function, way_out):
    with pytest.raises(df.TraceError, match=way_out) as caught:
        df.trace(function, np.ones(3))
    assert f"{__file__}:" in str(caught.value)


def test_the_users_own_error_passes_through():
    with pytest.raises(KeyError):
        df.trace(lambda x: {}["missing"], 1.0)


@pytest.mark.parametrize(
    "call",
    [
        lambda: df.while_loop(bool, bool, 0, name="a/b"),
        lambda: df.while_loop(bool, bool, 0, parallel_iterations=0),
        lambda: df.while_loop(bool, bool, 0, max_iterations=-1),
        lambda: df.map(abs, (np.ones(2), np.ones(3))),
        lambda: df.op(retries=-1),
        lambda: df.op(timeout=0),
        lambda: df.op(pure=True, ordered=True),
        lambda: df.Session(threads=0),
        lambda: df.Watch(stop_on="always"),
        lambda: df.Watch(budget=-1),
        lambda: df.run(abs, 1, timeout=-1),
    ],
)
def test_a_bad_option_is_refused(call):
    with pytest.raises(ValueError):
        call()
