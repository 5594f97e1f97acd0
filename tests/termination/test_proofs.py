"""A loop is proven endless only if no error and no other thread can end it."""

import collections
import itertools
import threading
import types
import warnings

import numpy as np
import pytest
import scipy.linalg
from support import PATIENCE

import dataflow as df

BOTH = pytest.mark.parametrize("fuse", [True, False])
TOLERANCE = 1e-30
SIGNALS = types.SimpleNamespace(count=0, levels=np.zeros(2), table={"stop": 0})


def each(*functions):
    return pytest.mark.parametrize("function", functions, ids=lambda function: function.__name__)


def unpacks_until_none():
    node = None
    for item in range(3000):  # Deeper than Python's recursion goes.
        node = item, node
    while True:
        _, node = node


def empties_a_list():
    items = list(range(40))
    while True:
        top = max(items)
        items = [item for item in items if item < top]


def outgrows_a_float():
    n = 1
    while True:
        n *= 2
        _ = n * 1.5


def outgrows_a_small_integer():
    k, small = 0, np.zeros(2, np.int8)
    while True:
        k += 1
        _ = small + k


def changes_its_type_late():
    k = 0
    while True:
        k += 1
        step = None if k == 40 else 1.0
        _ = step + 1


def shrinks_an_array():
    rest = np.zeros(40)
    while True:
        rest = np.diff(rest)
        _ = rest.max()


def takes_a_bad_branch_late():
    k, pair = 0, np.ones(2)
    while True:
        k += 1
        if k > 40:
            _ = pair + np.ones(3)


def stores_infinity_as_an_integer():
    cell, size = np.zeros(1, int), 1.0
    while True:
        size *= 10
        cell[0] = size


def computes_its_result_too_early():
    n = 1
    while True:
        n *= 2
        result = float(n)
        if len("") > 0:
            return result


def leaves_a_domain():
    matrix = np.eye(2)
    with np.errstate(over="ignore"):
        while True:
            matrix = matrix * 1e10
            _ = np.linalg.eigvals(matrix)


def takes_a_spectral_norm():
    matrix = np.eye(2)
    with np.errstate(all="ignore"):
        while True:
            matrix = matrix * 1e10
            _ = np.linalg.norm(matrix - matrix.T, 2)


@BOTH
@each(
    *(unpacks_until_none, empties_a_list, outgrows_a_float, outgrows_a_small_integer),
    *(changes_its_type_late, shrinks_an_array, takes_a_bad_branch_late, leaves_a_domain),
    *(stores_infinity_as_an_integer, computes_its_result_too_early, takes_a_spectral_norm),
)
def test_a_loop_that_an_error_ends_raises_that_error(function, fuse):
    with pytest.raises(Exception) as direct:
        function()
    with pytest.raises(direct.type):
        df.run(df.function(function), fuse=fuse, timeout=PATIENCE)


@df.function
def grows(x):
    while True:
        x = x * 1e10


def grows_traced(x):
    return df.while_loop(lambda s: s[0] > 0, lambda s: (s[0], s[1] * 1e10), (x, x))


@BOTH
@each(grows, grows_traced)
def test_the_callers_error_settings_decide_what_may_raise(function, fuse):
    with np.errstate(over="raise"), pytest.raises(FloatingPointError):
        df.run(function, np.float64(1), fuse=fuse, timeout=PATIENCE)
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning):
        df.run(function, np.float64(1), fuse=fuse, timeout=PATIENCE)
    with np.errstate(over="ignore"), pytest.raises(df.RunawayLoopError):
        df.run(function, np.float64(1), fuse=fuse, timeout=PATIENCE)


def regroups_deques():
    queue = collections.deque([collections.deque(), *range(9)])
    while len(queue) > 1:
        head = queue.popleft()
        head.append(queue.popleft())
        queue.appendleft(head)
    return queue


def looks_for_one_of_many_equals():
    ring = collections.deque([[0] for _ in range(40)])
    wanted, steps = ring[-1], 0
    while ring[0] is not wanted:
        ring.rotate(-1)
        steps += 1
    return steps


def draws_inside_scipy():
    draws = 0
    while scipy.linalg.clarkson_woodruff_transform(np.ones((12, 1)), 2).any():
        draws += 1
    return draws


@each(regroups_deques, looks_for_one_of_many_equals, draws_inside_scipy)
def test_a_loop_whose_state_only_looks_the_same_ends(function):
    np.random.seed(0)
    expected = function()
    np.random.seed(0)
    assert df.run(df.function(function), timeout=PATIENCE) == expected


def keeps_a_log(x):
    history, k, time, total = [], 0, 0.0, 0
    while abs(x) > TOLERANCE:
        x = -x
        k, time, total = k + 1, time + 0.1, total + k
        history.append((k * 0.5, x))
        if k % 100 == 0:
            history.append(time)


def keeps_statistics(x):
    v, errors, squares, visits = np.full(3, x), np.zeros(0), np.zeros(3), np.zeros(3, int)
    for _ in itertools.count():
        v, errors = -v, np.append(errors, v[0])
        squares += v * v
        visits[0] += 1
        if np.linalg.norm(v) < TOLERANCE:
            return np.median(errors), visits.std()


def forgets_its_step(x):
    own = np.full(3, x)
    while own[0] > 0:
        _ = 1 / TOLERANCE


@BOTH
@each(keeps_a_log, keeps_statistics, forgets_its_step)
def test_what_cannot_raise_does_not_hide_a_repeat(function, fuse):
    with pytest.raises(df.RunawayLoopError) as caught:
        df.run(df.function(function), 1.0, fuse=fuse, timeout=PATIENCE)
    report = caught.value.report
    assert (report.certainty, report.evidence["assumes"]) == ("proven", ["TOLERANCE"])
    assert "nothing else changes TOLERANCE" in report.message


@df.function
def waits_for_an_attribute(_):
    while SIGNALS.count < 1:
        pass


@df.function
def waits_for_an_item(_):
    x = 1.0
    while x > 0 and not SIGNALS.table["stop"]:
        x = x * 1


@df.function
def waits_through_a_variable(levels):
    level = 0
    while level < 1:
        level = levels[0]


@df.function
def waits_to_return(levels):
    x = 1.0
    while True:
        x = -x
        for level in levels:
            if level > 0:
                return


@df.function
def waits_for_what_it_has_handed_out(_):
    own = np.zeros(1)
    setattr(SIGNALS, "levels", own)  # noqa: B010
    while own[0] < 1:
        pass


@df.function
def waits_through_a_list_of_its_own(levels):
    watched = []
    watched.append(levels)
    while watched[0][0] < 1:
        pass


@df.function
def waits_through_a_status(levels):
    status = "running"
    while status == "running":
        if levels[0] > 0:
            status = "done"


def waits_traced(levels):
    return df.while_loop(lambda x: (levels[0] < 1) & (x != 0), lambda x: -x, 1.0)


class SignalAfter:
    """A log that ends the wait from another thread, long after a proof would have come."""

    def __init__(self, levels):
        self.levels, self.samples = levels, []

    def bind(self): ...

    def signal(self):
        SIGNALS.count = SIGNALS.table["stop"] = SIGNALS.levels[0] = self.levels[0] = 1

    def debug(self, **event):
        self.samples += [event] * (event["event"] == "loop.iteration" and "/" not in event["frame"])
        if self.samples and self.samples[-1]["iteration"] > 200:
            thread = threading.Thread(target=self.signal)
            thread.start()
            thread.join()

    info = warning = debug


@BOTH
@pytest.mark.parametrize(
    ("function", "name"),
    [
        (waits_for_an_attribute, "SIGNALS.count"),
        (waits_for_an_item, "SIGNALS.table"),
        (waits_through_a_variable, "levels"),
        (waits_to_return, "levels"),
        (waits_for_what_it_has_handed_out, "own"),
        (waits_through_a_list_of_its_own, "watched"),
        (waits_through_a_status, "levels"),
        (waits_traced, "levels"),
    ],
)
def test_a_loop_that_another_thread_can_end_is_never_proven(function, name, fuse):
    vars(SIGNALS).update(count=0, levels=np.zeros(2), table={"stop": 0})
    log = SignalAfter(np.zeros(2))
    df.run(function, log.levels, log=log, fuse=fuse, timeout=PATIENCE)
    assert log.samples[-1]["iteration"] > 200
    assert log.samples[3]["waits_for"] == [name]


def test_a_wait_that_lasts_is_suspected_and_named():
    watch = df.Watch(stop_on="suspected", grace=0)
    with pytest.raises(df.RunawayLoopError, match=r"changes\s+levels could") as caught:
        df.run(waits_through_a_variable, np.zeros(2), watch=watch, timeout=PATIENCE)
    assert caught.value.report.certainty == "suspected"


def test_a_closures_variables_are_called_by_their_names():
    levels, floor = np.zeros(1), 0.0

    @df.function
    def waits():
        while levels[0] < 1:
            pass

    @df.function
    def stands(x):
        while x > floor:
            x = x * 1

    df.run(waits, log=(log := SignalAfter(levels)), timeout=PATIENCE)
    assert log.samples[3]["waits_for"] == ["levels"]
    with pytest.raises(df.RunawayLoopError) as caught:
        df.run(stands, 1.0, timeout=PATIENCE)
    assert caught.value.report.evidence["assumes"] == ["floor"]


def test_a_proof_names_its_own_container_if_that_holds_the_callers_objects():
    @df.function
    def goes_round(jobs):
        pending = collections.deque(jobs)
        while pending:
            job = pending.popleft()
            if not job["done"]:
                pending.append(job)

    with pytest.raises(df.RunawayLoopError) as caught:
        df.run(goes_round, [{"done": False}], timeout=PATIENCE)
    assert caught.value.report.evidence["assumes"] == ["pending"]
