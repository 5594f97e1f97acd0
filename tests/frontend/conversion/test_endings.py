"""A loop that an error will end is never called endless, and one that cycles is proven to."""

import itertools
import math
import numbers

import numpy as np
import pytest
from support import PATIENCE, check

import dataflow as df


def pops(n):
    stack, total = list(range(n)), 0
    while True:
        total += stack.pop()


def takes(n):
    items = iter(range(n))
    while True:
        next(items)


def deletes(n):
    items = [0] * n
    while True:
        del items[-1]


def shrinks(n):
    rest, total = np.ones(n), 0
    while True:
        total += rest[0]
        rest = rest[1:]


def divides(n):
    total = 0
    while True:
        n -= 1
        total += 1 / n


def leaves_a_domain(n):
    while True:
        n -= 1
        math.sqrt(n)


def overflows(n):
    x = np.float64(n)
    with np.errstate(over="raise"):
        while True:
            x = x * 3


def factors(n):
    while True:
        n -= 1
        np.linalg.cholesky(n * np.eye(2))


@pytest.mark.parametrize(
    "loop", [pops, takes, deletes, shrinks, divides, leaves_a_domain, overflows, factors]
)
def test_a_loop_that_ends_by_an_error_raises_it(loop, fuse):
    with pytest.raises((ArithmeticError, LookupError, StopIteration, ValueError)) as expected:
        loop(500)
    with pytest.raises(expected.type):
        df.run(df.function(loop), 500, fuse=fuse, timeout=PATIENCE)


def by_history(x, factor):
    history = []
    while True:
        x = factor * x
        history.append(np.linalg.norm(x))
        if history[-1] < 1e-3:
            return history


def by_walrus_with_else(x, factor):
    while (size := abs(x[0])) > 1e-3:
        x = factor * x
        if size > 5:
            break
    else:
        return size
    return x


def by_count_from(x, factor):
    for k in itertools.count(start=1):
        x = factor * x
        if abs(x[0]) < 1e-3:
            return k


def with_type_checks(x, factor):
    while isinstance(x, np.ndarray) and isinstance(factor, numbers.Real) and abs(x[0]) > 1e-3:
        x = factor * x[slice(2)]
    return x


def by_closure(x, factor):
    def size():
        return abs(x[0])

    while size() > 1e-3:
        x = factor * x
    return x


@pytest.mark.parametrize(
    "loop", [by_history, by_walrus_with_else, by_count_from, with_type_checks, by_closure]
)
def test_a_cycle_is_proven_and_named(loop, fuse):
    for factor in (0.5, 2.0) if loop is by_walrus_with_else else (0.5,):
        check(df.function(loop), np.ones(2), factor)
    with pytest.raises(df.RunawayLoopError, match=r"(?s)will never end.*\(x\)"):
        df.run(df.function(loop), np.ones(2), -1.0, fuse=fuse, timeout=PATIENCE)


@df.function
def last_items(n):
    history, seen = [], []
    alias = history
    for k in range(n):
        history.append(k)
        if k % 2:
            alias.append(-k)
        seen.append(history[-1])
        history.append(k + 0.5)
        alias[-1] += 1
        seen.append(history[-1])
    return seen


def test_the_last_item_is_read_again_after_a_write():
    check(last_items, 4)
