"""The IR's intervals hold, and its passes remove the checks and copies that they should."""

import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dataflow as df
from dataflow.backends.native import backend
from dataflow.backends.native.ir.builder import INT, IRBuilder
from dataflow.backends.native.ir.instructions import LARGEST, SMALLEST, Instr

OPERATIONS = [
    *((f, f) for f in (operator.add, operator.sub, operator.mul)),
    *((f, f) for f in (operator.and_, operator.or_, operator.xor)),
    (Instr.at_least, max),
    (Instr.at_most, min),
    (lambda a, b: (a < b).select(a + 1, b - a), lambda a, b: a + 1 if a < b else b - a),
]
numbers = st.integers(-9, 9) | st.sampled_from([SMALLEST, LARGEST, 2**62, -(2**31)])


@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(numbers, numbers, numbers).map(sorted), min_size=2, max_size=3),
    st.lists(
        st.tuples(st.sampled_from(OPERATIONS), st.integers(0, 9), st.integers(0, 9)), max_size=6
    ),
)
def test_a_value_lies_in_its_interval(inputs, steps):
    ir, pairs = IRBuilder(), []
    for low, number, high in inputs:
        value = ir.load(INT, ir.block, 0)
        value.low, value.high = low, high
        pairs.append((value, number))
    for (symbolic, concrete), *places in steps:
        (a, x), (b, y) = (pairs[place % len(pairs)] for place in places)
        pairs.append((symbolic(a, b), (concrete(x, y) - SMALLEST) % 2**64 + SMALLEST))
        ir.assume(a < b, int(x < y), int(x < y))
        assert all(value.low <= number <= value.high for value, number in pairs)


@pytest.fixture
def program(eager, monkeypatch):
    def of(fn, *args):
        made, translate = [], backend.translate_loop
        monkeypatch.setattr(
            backend, "translate_loop", lambda *x, **y: made.append(translate(*x, **y)) or made[-1]
        )
        df.run(df.function(fn), *args, native=True)
        return made[0]

    return of


def sweep(a, n):
    for i in range(1, n - 1):
        for j in range(i, n):
            if j + 1 < n:
                a[i, j] = a[i - 1, j + 1] + a[i + 1, j]


def hop(a, places):
    for i in range(3):
        a[i, 0] = 1
        a[places[i], 1] = 2


def test_writes_need_a_journal_only_if_a_check_can_follow(program):
    assert not program(sweep, np.ones((9, 9)), 9).has_journal
    assert program(hop, np.ones((9, 9)), np.arange(3)).has_journal


def averages(a, b):
    for _ in range(3):
        b[1:-1] = 0.5 * (a[:-2] + a[2:])
        a[1:] = a[:-1] * 2
        b[1:] = b[:-1] * 2


def test_temporaries_are_fused_or_share_their_memory(program):
    made = program(averages, np.ones(1000), np.ones(1000))
    assert not made.kept and 7992 < made.arena_size < 2 * 7992
