"""Textbook algorithms, written as plain Python, run as graphs and equal their direct call."""

import numpy as np
import pytest
from support import PATIENCE, assert_identical
from textbook import CASES

import dataflow as df

pytestmark = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def arrays(args):
    return [arg for arg in args if isinstance(arg, np.ndarray)]


def generator_states(args):
    return [arg.bit_generator.state for arg in args if isinstance(arg, np.random.Generator)]


def test_a_run_equals_the_direct_call(case, fuse):
    direct_args, args = case.arguments(large=False), case.arguments(large=False)
    expected = case.function(*direct_args)
    assert_identical(df.run(case.function, *args, fuse=fuse, timeout=PATIENCE), expected)
    assert generator_states(args) == generator_states(direct_args)


def test_a_run_spares_the_callers_arrays(case, fuse):
    args = case.arguments(large=False)
    df.run(case.function, *args, fuse=fuse, timeout=PATIENCE)
    assert_identical(arrays(args), arrays(case.arguments(large=False)))


def test_its_loops_are_frames(case):
    graph = df.trace(case.function, *case.arguments(large=False))
    assert "While" in {node.op.kind for node in graph.nodes}
