"""Generated Python functions give their direct call's result or error, and its effects in order.

Set DATAFLOW_EXAMPLES for a longer search.
"""

import contextlib
import itertools
import os
import sys
from functools import partial
from unittest import mock

import numpy as np
import pytest
from crashing import Crash, Crashes, all_settings
from differential.generated import sources
from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st
from support import PATIENCE, assert_identical, load_module

import dataflow as df

EXAMPLES = int(os.environ.get("DATAFLOW_EXAMPLES", "100"))
PROGRAM_ERRORS = (AssertionError, IndexError, NameError, ValueError, ZeroDivisionError)


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    directory, numbers = tmp_path_factory.mktemp("generated"), itertools.count()

    def write_and_import(source):
        path = directory / f"generated_{next(numbers)}.py"
        path.write_text(source)
        return load_module(path)

    yield write_and_import
    for path in directory.glob("*.py"):
        del sys.modules[path.stem]


def arrays(seed):
    return tuple(np.random.default_rng(seed).normal(size=4) * scale for scale in (1, -2))


def outcome(module, call, n, a, x, y):
    module.journal.clear()
    rng = np.random.default_rng(n)
    try:
        with np.errstate(all="ignore"):
            ending = "returned", call(n, a, x, y, rng)
    except df.TraceError:
        raise
    except PROGRAM_ERRORS as error:
        ending = type(error), error.args
    return {"ending": ending, "effects": list(module.journal), "rng": rng.bit_generator.state}


@settings(
    max_examples=EXAMPLES,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(source=sources(), n=st.integers(0, 5), a=st.sampled_from([0.75, -2.0, 0.0]))
def test_a_run_equals_the_direct_call(imported, source, n, a):
    note(source)
    module = imported(source)
    expected = outcome(module, module.program, n, a, *arrays(n))
    for fuse in (True, False):
        run = partial(df.run, module.program, fuse=fuse, timeout=PATIENCE)
        x, y = arrays(n)
        assert_identical(outcome(module, run, n, a, x, y), expected)
        assert_identical((x, y), arrays(n))


@settings(
    max_examples=EXAMPLES // 2,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(source=sources(), n=st.integers(2, 5), steps=st.integers(2, 40))
def test_a_run_that_keeps_crashing_equals_the_direct_call(
    imported, tmp_path_factory, source, n, steps
):
    note(source)
    module, folder = imported(source), tmp_path_factory.mktemp("saved")
    expected = outcome(module, module.program, n, 0.75, *arrays(n))
    crashes, settings = Crashes(steps, growth=steps), all_settings()

    def run(*args):
        return crashes.once(module.program, *args, checkpoint=folder, **settings())

    with mock.patch("os.fsync"):
        for _ in range(500):
            with contextlib.suppress(Crash):
                actual = outcome(module, run, n, 0.75, *arrays(n))
                break
    assert_identical(actual, expected)
