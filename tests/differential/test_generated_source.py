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
import scipy.sparse
from crashing import Crash, Crashes, all_settings
from differential.generated import sources
from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st
from support import PATIENCE, assert_identical, load_module

import dataflow as df

EXAMPLES = int(os.environ.get("DATAFLOW_EXAMPLES", "100"))
PROGRAM_ERRORS = (AssertionError, IndexError, NameError, ValueError, ZeroDivisionError)
SHARING = st.sampled_from(["none", "with the object", "with the global", "with each other"])


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    directory, numbers = tmp_path_factory.mktemp("generated"), itertools.count()

    def write_and_import(source):
        loaded.close()  # The graphs of thousands of modules would fill the memory.
        path = directory / f"generated_{next(numbers)}.py"
        path.write_text(source)
        loaded.callback(sys.modules.pop, path.stem)
        return load_module(path)

    with contextlib.ExitStack() as loaded:
        yield write_and_import


def arrays(seed):
    return tuple(np.random.default_rng(seed).normal(size=4) * scale for scale in (1, -2))


def unsorted_matrix():
    entries = [0.3, -0.7, 0.1, 1.1, 0.9, -0.2], [3, 0, 3, 2, 1, 0], [0, 3, 3, 5, 6]
    return scipy.sparse.csr_array(entries, shape=(4, 4))


def outcome(module, call, n, a, sharing):
    """All that a caller can see of a call, but for its array arguments, which come second."""
    module.journal.clear()
    rng, (x, y), (weights, module.SHARED) = np.random.default_rng(n), arrays(n), arrays(n + 1)
    if sharing == "with the object":
        weights = x[::-1]
    elif sharing == "with the global":
        module.SHARED = y
    elif sharing == "with each other":
        y = x[::-1]
    box, shared = module.Box(weights, unsorted_matrix()), module.SHARED
    try:
        with np.errstate(all="ignore"):
            ending = "returned", call(n, a, x, y, rng, box)
    except df.TraceError:
        raise
    except PROGRAM_ERRORS as error:
        ending = type(error), error.args
    # A draw does not wait to see whether earlier ops fail, so that loops which draw can overlap.
    drawn = rng.bit_generator.state if ending[0] == "returned" else None
    seen = {"ending": ending, "effects": list(module.journal), "rng": drawn}
    # A program that does not name the global cannot reach it, so its argument is spared.
    return seen | {"box": vars(box), "global": None if shared is y else shared}, (x, y)


@settings(
    max_examples=EXAMPLES,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(source=sources(), n=st.integers(0, 5), a=st.sampled_from([0.75, -2.0, 0.0]), sharing=SHARING)
def test_a_run_equals_the_direct_call(imported, source, n, a, sharing):
    note(source)
    module = imported(source)
    expected, written = outcome(module, module.program, n, a, sharing)
    for fuse, copies in [(True, True), (False, True), (n % 2 == 0, False)]:
        run = partial(df.run, module.program, fuse=fuse, copy_arguments=copies, timeout=PATIENCE)
        actual, arguments = outcome(module, run, n, a, sharing)
        assert_identical(actual, expected)
        if not copies:
            assert_identical(arguments, written)
        elif sharing == "none":
            assert_identical(arguments, arrays(n))


@settings(
    max_examples=EXAMPLES // 2,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(source=sources(), n=st.integers(2, 5), steps=st.integers(2, 40), sharing=SHARING)
def test_a_run_that_keeps_crashing_equals_the_direct_call(
    imported, tmp_path_factory, source, n, steps, sharing
):
    note(source)
    module, folder = imported(source), tmp_path_factory.mktemp("saved")
    expected, _ = outcome(module, module.program, n, 0.75, sharing)
    crashes, settings = Crashes(steps, growth=steps), all_settings()

    def run(*args):
        return crashes.once(module.program, *args, checkpoint=folder, **settings())

    with mock.patch("os.fsync"):
        for _ in range(500):
            with contextlib.suppress(Crash):
                actual, _ = outcome(module, run, n, 0.75, sharing)
                break
    assert_identical(actual, expected)
