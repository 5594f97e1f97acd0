"""By default, arithmetic on slices is computed on flat spans, with the whole calls' bits."""

import warnings
from random import Random

import numpy as np
import pytest
from support import UpAfter, assert_identical, copied, load_module

import dataflow as df
from dataflow.backends.blocks import deferred, spans
from dataflow.scheduler.tuning import Tuning

A, B = np.random.default_rng(0).random((2, 40, 40))
EAGER = Tuning(short_call=0, pause_flag=lambda: UpAfter(2))


@pytest.fixture(autouse=True)
def bound(monkeypatch):
    """Small arrays count as large enough. It lists the programs that have run."""
    programs, compute = [], spans.SpanProgram.compute
    monkeypatch.setattr(spans, "SMALL", 16)
    monkeypatch.setattr(spans, "BLOCK", 300)
    monkeypatch.setattr(deferred, "LARGE", 2000)

    def noting(program, inputs, numbers, result, block, scratch):
        programs.extend([program] * (block.start == 0))
        compute(program, inputs, numbers, result, block, scratch)

    monkeypatch.setattr(spans.SpanProgram, "compute", noting)
    return programs


def expression(random, depth):
    if not depth:
        return f"{random.choice('ab')}[{random.choice(ROWS)}, {random.choice(ROWS)}]"
    left, right = (expression(random, random.randrange(depth)) for _ in range(2))
    number = random.choice(["2", "0.3", "c", "c / 3", "c**2", "a[n, 1]", "len(a)", "b.shape[1]"])
    forms = [f"-{left}", f"abs({left})", f"{left}**2", f"np.sqrt(abs({left}))"]
    for sign in "+-*/":
        forms += f"{left} {sign} {right}", f"({number}) {sign} {left}", f"{left} {sign} ({number})"
    return f"({random.choice(forms)})"


ROWS = "1:-1", "2:", ":-2", "n : len(a) + n - 2"


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_random_stencils_keep_their_bits(seed, tmp_path, bound):
    random = Random(seed)
    text = f"{expression(random, 3)} - {expression(random, 2)}"
    path = tmp_path / "stencils.py"
    path.write_text(f"import numpy as np\ndef stencil(a, b, c, n):\n    return {text}\n")
    fn = df.function(load_module(path).stencil)
    shape = random.choice([(40, 40), (61, 61), (24, 24, 3)])
    a, b = np.random.default_rng(seed).normal(size=(2, *shape)).astype(random.choice("fd"))
    for args in [(a, b, 0.7, 0), (b, a, 1.5, 2), (a, a, np.float64(3), 1), (a.T.copy().T, b, 2, 1)]:
        result, expected = df.run(fn, *args), fn(*args)
        assert_identical(result, expected)
        assert result.strides == expected.strides


def diffuse(u, v, rates):
    for step in range(20):
        v[1:-1, 1:-1] = rates[step] * (u[2:, 1:-1] + u[:-2, 1:-1]) - u[1:-1, 2:] / 9
        u[:, 1:] -= 0.1 * (v[:, 1:] - v[:, :-1])
    return u, v


@pytest.mark.parametrize("rates", [np.linspace(0, 1, 20), [0.5, np.float64(0.1)] * 10])
@pytest.mark.parametrize("dtype", "fd")
def test_a_loop_plans_each_region_once(rates, dtype, bound):
    args = [A.astype(dtype), B.astype(dtype), rates]
    assert_identical(df.run(df.function(diffuse), *args, _tuning=EAGER), diffuse(*copied(args)))
    widens = dtype == "f" and isinstance(rates, np.ndarray)
    assert len(bound) >= 20 and len(set(bound)) == 2 - widens


def windows(a, starts):
    total = 0.0
    for k in range(3):
        total = total + (a[starts[k] : starts[k] + 30, 1:] * 2 + a[k : k + 30, 1:])
    return total


def shifted(a, k):
    return a[k : k + 30, 1:] * 2 + a[:30, :-1]


def test_slices_that_move_are_followed(bound):
    fn = df.function(shifted)
    for k in (1, 5, 1):
        assert_identical(df.run(fn, A, k), shifted(A, k))
    assert len(bound) == 3
    args = A, np.array([4, 1, 9])
    assert_identical(df.run(df.function(windows), *args, _tuning=EAGER), windows(*args))


@df.function
def ratio(a, b):
    return a[:, 1:-1] / b[:, 1:-1] + 1


def test_only_the_real_elements_can_warn(bound):
    b = B.copy()
    b[:, 0] = 0
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_identical(df.run(ratio, A, b), ratio(A, b))
    b[-1, 1] = 0
    with pytest.warns(RuntimeWarning, match="divide"):
        df.run(ratio, A, b)
    assert len(bound) == 2
