"""Threads share a loop's iterations only if they are independent, and no result shows it."""

import copy
import math
from random import Random

import numpy as np
import pytest
from support import assert_identical, events_of, load_module, named

import dataflow as df
from dataflow.backends.native import iteration_sharing
from dataflow.backends.native.iteration_sharing import IterationSharing, Pace
from dataflow.backends.native.machine import Machine

A = np.random.default_rng(0).random((60, 60))


@pytest.fixture(autouse=True)
def chunks(eager, monkeypatch):
    """Every loop that may be shared is, in small chunks. It lists them."""
    found, branch_off, run_ahead = [], Machine.branch_off, IterationSharing.run_ahead
    monkeypatch.setattr(iteration_sharing, "CHUNK_SECONDS", 0)
    monkeypatch.setattr(iteration_sharing, "_APART_BYTES", 24)
    monkeypatch.setattr(iteration_sharing, "team_size", lambda pool: 2)
    monkeypatch.setattr(IterationSharing, "run_ahead", lambda *x: run_ahead(*x[:2], Pace(1.0)))
    monkeypatch.setattr(Machine, "branch_off", lambda *x: found.append(x[1]) or branch_off(*x))
    return found


@pytest.fixture
def later_first(monkeypatch):
    """Each second chunk runs before the one that was claimed ahead of it."""
    claim, held = IterationSharing._claim, []

    def swapped(*args):
        if not held:
            held.extend(filter(None, [claim(*args), claim(*args)]))
        return held.pop() if held else None

    monkeypatch.setattr(IterationSharing, "_claim", swapped)
    monkeypatch.setattr(iteration_sharing, "share", lambda pool, work, ranks: work(0))


def rows(a, b):
    for i in range(1, 59):
        for j in range(i % 7):
            last = b[i - 1, j] + b[i + 1, j]
            if last > 1:
                a[i, j] += last
    return a, i, j, last


def columns(a, b):
    for j in range(58, 0, -2):
        scaled = b[:, j] * 2
        a[:, j + 1] -= scaled
        view = a[3:, j + 1]
    view[0] = 7
    return a, scaled


def counted(a, b):
    for k, row in enumerate(b[1:], 1):
        a[k] += row / math.sqrt(row[0])
    return a


def items(a, b):
    for row in a:
        row *= b[0]
    return a


def shifted(a, b):
    for i in range(1, 60):
        a[i, 0] += a[i - 1, 0]
    return a


def mirrored(a, b):
    for i in range(60):
        a[i, 5] += a[5, i]
    return a


def wrapped(a, b):
    for i in range(-50, 50):
        a[i, 0] = a[i, 0] * 2 + i
    return a


def viewed(a, b):
    below = a[1:]
    for i in range(59):
        below[i, 0] += a[i, 0]
    return a


def carried(a, b):
    last = 0.0
    for i in range(60):
        for j in range(i % 2):
            last = b[i, j]
        a[i, 0] = last
    return a


def halved(a, b):
    for i in range(60):
        a[i // 2, 0] = a[i // 2, 0] * 2 + i
    return a


def drawn(a, b):
    generator = np.random.default_rng(0)
    for i in range(60):
        a[i, 0] = generator.random()
    return a


def outcomes(fn, *args, **options):
    result = df.run(df.function(fn), *args, native=True, **options)
    return result, fn(*copy.deepcopy(args))


@pytest.mark.parametrize("fn", [rows, columns, counted, items])
@pytest.mark.parametrize("is_swapped", [False, True])
def test_independent_iterations_are_shared(fn, is_swapped, chunks, request):
    if is_swapped:
        request.getfixturevalue("later_first")
    assert_identical(*outcomes(fn, A, A + 0.1))
    assert len(chunks) > 4


@pytest.mark.parametrize("fn", [shifted, mirrored, viewed, carried, halved, drawn])
def test_dependent_ones_are_not(fn, chunks, tmp_path):
    assert_identical(*outcomes(fn, A, A + 0.1))
    assert named(events_of(tmp_path, df.function(fn), A, A + 0.1, native=True), "native.started")
    assert not chunks


def test_nor_are_those_that_share_memory_only_in_this_call(chunks, later_first):
    assert_identical(*outcomes(wrapped, A, A))
    chunks.clear()
    assert_identical(*outcomes(rows, A, A))
    assert not chunks


def roots(a, b):
    for i in range(60):
        a[i, 1] += 1
        a[i, 0] += math.sqrt(b[i, 0]) + b[i, 1]
    return a


@pytest.mark.parametrize("bad", [30, 31])
def test_an_error_leaves_the_later_iterations_undone(bad, later_first, chunks):
    a, expected, b = A.copy(), A.copy(), A.copy()
    b[bad, 0] = -1
    with pytest.raises(ValueError):
        roots(expected, b)
    with pytest.raises(ValueError):
        df.run(df.function(roots), a, b, native=True, copy_arguments=False)
    assert_identical(a, expected)
    assert chunks


def test_the_firings_are_those_of_the_default_path(tmp_path, later_first):
    def firings(**options):
        events = events_of(tmp_path, df.function(rows), A, A + 0.1, **options)
        return named(events, "frame.exited")[-1]["firings"]

    assert firings(native=True) == firings()


SUBSCRIPTS = [*["i, j"] * 6, "i, :j", "i, 2", "j, i", "i + 1, j", "i - 1, j", "-i, j", "i // 2, j"]


@pytest.mark.parametrize("seed", range(20))
def test_random_nests_give_the_direct_result(seed, later_first, tmp_path):
    random = Random(seed)

    def place():
        return f"{random.choice('ab')}[{random.choice(SUBSCRIPTS)}]"

    lines = [f"t = np.sum({place()})", f"{place()} += t / 99", f"if j == i % 5: {place()} = t + i"]
    text = (
        f"import numpy as np\ndef nest(a, b):\n    t = 0.5\n    for i in range(1, 59):\n"
        f"        for j in range({random.choice(['4', 'i % 3'])}):\n"
        + "".join(f"            {line}\n" for line in random.sample(lines, random.randint(2, 3)))
        + "    return a, b, t\n"
    )
    (path := tmp_path / "nests.py").write_text(text)
    for found, expected in zip(*outcomes(load_module(path).nest, A, A + 1), strict=True):
        np.testing.assert_allclose(found, expected, 1e-12, err_msg=text)
