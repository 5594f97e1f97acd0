"""A converted loop computes equal and invariant calls once, and still equals the direct call."""

import threading

import numpy as np
import pytest
from support import PATIENCE, assert_identical, copied, first_event

import dataflow as df

A = np.eye(4) * 4 + 1
B = np.arange(4.0)


@pytest.fixture
def overflows():
    """Counts the calls that overflow, which no analysis can see."""
    seen = []
    with np.errstate(over="call", call=lambda *_: seen.append(1)):
        yield seen


@df.function
def invariant(big, x):
    for _ in range(20):
        x = x + 1 / np.exp(big) + 1
    return x


@df.function
def repeated(big, x):
    while np.min(1 / np.exp(big + x) + x) < 20:
        x += 1 / np.exp(big + x) + 1
    return x


@pytest.mark.parametrize(("fn", "direct", "ours"), [(invariant, 20, 1), (repeated, 41, 21)])
def test_it_is_computed_once(fn, direct, ours, overflows):
    args = np.full(3, 1e3), np.zeros(3)
    counts = []
    for call in (fn, lambda *x: df.run(fn, *x), lambda *x: df.run(fn, *x, optimize=False)):
        overflows.clear()
        assert call(*copied(args)).tolist() == [20] * 3
        counts.append(len(overflows))
    assert counts == [direct, ours, direct]


def written_operand(a, b):
    x = np.zeros(4)
    for i in range(5):
        x = x + a @ b
        b[i % 4] += 1
    return x


def written_between(a, b):
    for _ in range(5):
        before = np.sum(a @ b)
        view = b[1:]
        view *= 0.5
        b = b + before / np.sum(a @ b)
    return b


def written_result(a, b):
    x = np.zeros(4)
    for i in range(5):
        fresh = a @ b
        fresh[i % 4] += 1
        x = x + fresh
    return x


def gathered_results(a, b):
    results = []
    for _ in range(3):
        results.append((a @ b)[1:])
    results[0][0] = 7
    return results


def written_by_an_inner_loop(a, b):
    total = 0.0
    for _ in range(3):
        total += np.sum(a @ b)
        for _ in range(30):
            total += np.sum(np.sin(a))
        for j in range(2):
            a[j] *= 0.5
        total += np.sum(a @ b)
    return total


def in_one_branch(a, b):
    total = 0.0
    for i in range(6):
        b = b * 0.9
        if i % 2:
            total += np.sum(a @ b)
        total += np.sum(a @ b) + np.sum(np.sin(b))
        if i % 3:
            total -= np.sum(np.sin(b)) / 3
    return total


def added_to_a_list(a, b):
    rows = []
    for i in range(3):
        rows = rows + [a @ b] * 2
        rows[-1][i] = 7
    return rows


def taken_as_a_start(a, b):
    total = 0.0
    for _ in range(3):
        same = sum([], a @ b)
        same += 1
        total += same
    return total


def joined_as_tuples(a, b):
    factors = ()
    for i in range(3):
        factors = factors + np.linalg.eigh(a)
        factors[-1][i] = 7
    return factors


def in_another_order(a, b):
    wide, x = np.outer(np.arange(300.0), np.sin(np.arange(300.0))), np.ones((300, 300))
    for _ in range(3):
        x = np.cos(wide.T) + x
    return x, x.sum(axis=0)


@pytest.mark.parametrize(
    "fn",
    [
        *(written_operand, written_between, written_result, gathered_results),
        *(written_by_an_inner_loop, in_one_branch, in_another_order),
        *(added_to_a_list, taken_as_a_start, joined_as_tuples),
    ],
)
def test_what_may_differ_is_computed_again(fn):
    assert_identical(df.run(df.function(fn), A, B), fn(A.copy(), B.copy()))


@df.function
def two_faults(singular, x, start):
    for i in range(start, 2):
        x = x + x[i * 9] + np.linalg.inv(singular) @ x
    return x


@pytest.mark.parametrize("native", [False, True])
def test_errors_keep_their_order(native):
    args = np.zeros((4, 4)), B
    assert_identical(df.run(two_faults, *args, 2, native=native), B)
    with pytest.raises(IndexError):
        df.run(two_faults, *args, 1, native=native)
    with pytest.raises(np.linalg.LinAlgError):
        df.run(two_faults, *args, 0, native=native)


async def test_a_loop_sees_what_another_thread_writes():
    @df.function
    def wait_for(flags):
        spins = 0
        while not np.any(flags > 0):
            spins += 1
        return spins

    flags = np.zeros(3)
    async with df.Session() as session:
        run = session.start(wait_for, flags, timeout=PATIENCE)
        await first_event(run, "loop.iteration")
        threading.Thread(target=flags.fill, args=[1]).start()
        assert await run > 0
