"""Random programs of nested loops, branches, writes and ops equal their direct call."""

import heapq
import itertools
import os
import random
from unittest import mock

from crashing import Crashes, all_settings
from differential import programs
from differential.programs import SLOTS, blocks, note, outcome
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import PATIENCE, assert_identical

import dataflow as df
from dataflow.scheduler import executor
from dataflow.scheduler.telemetry import frame_sampling, sampling
from dataflow.scheduler.tuning import Tuning

EXAMPLES = int(os.environ.get("DATAFLOW_EXAMPLES", "20"))
RESTLESS = Tuning(tick=1e-4, judged_every=1, quick_iteration=10, slow_iteration=0, pace_window=0)


def shuffled(seed):
    order, ties = random.Random(seed), itertools.count()

    def push(heap, item):
        heapq.heappush(heap, ((order.random(), next(ties)), item[1]))

    return mock.patch.object(executor, "heappush", push)


@settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(blocks(3), st.integers(1, SLOTS), st.integers(0, 1000))
def test_every_way_of_running_equals_the_direct_call(program, kept, seed):
    expected, shared = outcome(program, kept, lambda function, *args: function(*args))
    counts = []

    def compare(**options):
        counter = df.ControlFlowCounter()
        options.update(listeners=[counter], timeout=PATIENCE)
        actual, sharing = outcome(program, kept, lambda *call: df.run(*call, **options))
        assert_identical(actual, expected)
        assert sharing <= shared
        counts.append(counter.by_name)

    compare(fuse=False, optimize=False)
    counts.clear()
    compare(fuse=True, threads=1)
    compare(fuse=True, threads=4)
    compare(fuse=False, threads=4)
    with shuffled(seed):
        compare(fuse=False, threads=1)
        compare(fuse=True, threads=3)
    # Pause all the time, hand loops back and forth, and let most inner loops pass unseen.
    with mock.patch.object(sampling, "DENSE", 1), mock.patch.object(frame_sampling, "DENSE", 1):
        compare(fuse=True, threads=2, _tuning=RESTLESS)
    assert all(other == counts[0] for other in counts)


@settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(blocks(3), st.integers(1, SLOTS), st.booleans())
def test_a_program_survives_save_and_load(tmp_path, program, kept, fuse):
    (expected, notes, _), _ = outcome(program, kept, lambda function, *args: function(*args))
    journal = []  # The file has its own copy of the program's.
    ops = {name: value for name, value in vars(programs).items() if callable(value)}
    ops["note"] = df.op(ordered=True)(lambda _, x: note(journal, x))

    def through_a_file(function, *args):
        df.save(df.trace(function, *args), tmp_path / "program.dfg")
        return df.run(df.load(tmp_path / "program.dfg", ops=ops), *args, fuse=fuse)

    (actual, _, _), _ = outcome(program, kept, through_a_file)
    assert_identical((actual, journal), (expected, notes))


@settings(
    max_examples=EXAMPLES, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)
@given(blocks(2), st.integers(1, SLOTS), st.integers(2, 40), st.booleans())
def test_a_program_resumes_under_any_settings(tmp_path, program, kept, steps, drains):
    expected, _ = outcome(program, kept, lambda function, *args: function(*args))
    crashes = Crashes(steps, growth=steps, drains=drains)

    def crashing(function, *args):
        return crashes.through(df.trace(function, *args), lambda: args, tmp_path, all_settings())

    with mock.patch("os.fsync"):
        assert_identical(outcome(program, kept, crashing)[0], expected)
