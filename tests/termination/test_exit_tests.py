"""Exit tests with no comparison operator in the loop: helpers, `np.allclose`, work lists, flags."""

import collections
import contextlib
import functools
import heapq
import itertools
import math
import queue
from types import SimpleNamespace

import numpy as np
import pytest
from support import PATIENCE, assert_identical, events_of, named, samples_in

import dataflow as df
from dataflow.frontend.conversion import rules
from dataflow.scheduler.telemetry.measures import comparison
from dataflow.termination.outlook import condition_outlook, sides
from dataflow.termination.reprieves import Prospects

EAGER = df.Watch(stop_on="suspected", grace=0)
TOLERANCE = 1e-9


def observed(function):
    """The same function, with its loops left to Python."""

    @df.function
    def caller(*args):
        with contextlib.nullcontext():
            return function(*args)

    return caller


both_ways = pytest.mark.parametrize("way", [df.function, observed], ids=["frame", "observed"])


def suspicion(function, *args, **options):
    with pytest.raises(df.RunawayLoopError) as caught:
        df.run(function, *args, watch=EAGER, timeout=PATIENCE, **options)
    assert caught.value.report.certainty == "suspected"
    return caught.value.report


def close(a, b, tolerance=1e-9):
    return abs(a - b) < tolerance


def settled(new, old):
    """It has a variable, an early return, a global and a helper of its own."""
    change = new - old
    if math.isnan(change):
        return False
    return close(change, 0, tolerance=TOLERANCE)


def by_helper(rate):
    old, x = -1.0, 0.0
    while not close(x, old):
        old, x = x, rate * x + 0.5
    return x


def by_helper_in_body(rate):
    x = 0.0
    while True:
        old, x = x, rate * x + 0.5
        if settled(x, old):
            return x


def by_one_helper_twice(rate):
    old, x, y = -1.0, 0.0, 1.0
    while not (close(y, 0) and close(x, old)):
        old, x, y = x, rate * x + 0.5, y / 2
    return x


def by_lambda(rate):
    old, x = -1.0, 0.0
    is_done = lambda a, b: abs(a - b) < 1e-9  # noqa: E731
    while not is_done(x, old):
        old, x = x, rate * x + 0.5
    return x


def by_allclose(rate):
    x = np.zeros(3)
    while True:
        new = rate * x + np.array([0.5, 0.25, 0])
        if np.allclose(new, x, rtol=0):
            return new
        x = new


def by_isclose(rate):
    old, x = -np.ones(20), np.zeros(20)
    while not np.isclose(x, old, 0, 1e-9).all():
        old, x = x, rate * x + 0.5
    return x


def by_math_isclose(rate):
    old, x = -1.0, 0.0
    while not math.isclose(x, old, rel_tol=0, abs_tol=1e-9):
        old, x = x, rate * x + 0.5
    return x


def by_ufunc(rate):
    old, x = -np.ones(3), np.zeros(3)
    while np.greater(x - old, 1e-9).any():
        old, x = x, rate * x + 0.5
    return x


def halves(rate):
    x = 0.0
    while True:
        old, x = x, rate * x + 0.5
        yield x - old


def by_endless_generator(rate):
    for change in halves(rate):
        if change < 1e-9:
            return change


def by_endless_items(rate):
    x = 0.0
    for _, step in enumerate(itertools.cycle([0.5])):
        old, x = x, rate * x + step
        if x - old < 1e-9:
            return x


def by_flag_and_idle_counter(rate):
    old, x, trips = -1.0, 0.0, 0
    while trips < 100 and round(x - old, 9) not in (0,):
        old, x = x, rate * x + 0.5
    return x


LOOPS = [value for name, value in dict(globals()).items() if name.startswith("by_")]


@both_ways
@pytest.mark.parametrize("loop", LOOPS)
def test_a_drift_is_suspected_and_its_twin_is_not(loop, way):
    assert suspicion(way(loop), 1.0).cause == "stalled"
    assert_identical(df.run(way(loop), 0.9988, watch=EAGER), loop(0.9988))


@pytest.mark.parametrize("loop", LOOPS)
def test_the_result_is_the_same_on_tokens_and_without_the_rule(loop):
    assert_identical(df.run(df.function(loop), 0.5, fuse=False), loop(0.5))
    with rules.using(rules.Rules(measured_tests=False)):
        graph = df.trace(df.function(loop), 0.5)
    assert "note.close" not in str(graph) and "note.truth" not in str(graph)
    assert_identical(df.run(graph, 0.5), loop(0.5))


def goes_on(tolerance, state):
    old, x = state
    if x < 0:
        return False
    return x - old > tolerance


CONDITIONS = {
    "lone": lambda s: s[1] - s[0] > 1e-9,
    "not": lambda s: not close(*s),
    "and": lambda s: s[1] >= 0 and s[1] - s[0] > 1e-9,
    "or": lambda s: not (s[1] < 0 or close(s[0], s[1])),
    "chain": lambda s: 1e-9 < s[1] - s[0] < 9,
    "partial": functools.partial(goes_on, 1e-9),
}


@pytest.mark.parametrize("cap", [None, 10**15])
@pytest.mark.parametrize("cond", CONDITIONS.values(), ids=CONDITIONS)
def test_a_while_loop_in_converted_code_shows_its_whole_condition(cond, cap, fuse, tmp_path):
    @df.function
    def loop(rate):
        def step(state):
            return state[1], rate * state[1] + 0.5

        return df.while_loop(cond, step, (-1.0, 0.0), max_iterations=cap)

    assert_identical(df.run(loop, 0.9, fuse=fuse), loop(0.9))
    events = events_of(tmp_path, loop, 0.99, fuse=fuse)
    (entered,), samples = named(events, "frame.entered"), samples_in(events)
    outlook = condition_outlook(entered["logic"], samples[:-1])
    assert outlook.forecast.end == pytest.approx(samples[-1]["iteration"], rel=0.05)


def test_a_cap_that_is_an_attribute_may_be_none():
    @df.function
    def count(options):
        return df.while_loop(lambda k: k < 9, lambda k: k + 1, 0, max_iterations=options.cap)

    assert [df.run(count, SimpleNamespace(cap=cap)) for cap in (4, None, 5)] == [4, 9, 5]


@pytest.mark.parametrize("back_end", [{}, {"fuse": False}, {"native": True}])
def test_such_a_loop_still_reports_its_cap_from_inside_another(back_end, tmp_path):
    @df.function
    def loops(total):
        for start in range(3):
            total += df.while_loop(
                lambda x: x >= 0 and x < 9, lambda x: x + 1, start, max_iterations=8
            )
        return total

    assert df.run(loops, 0, **back_end) == 8 + 9 + 9
    exits = named(events_of(tmp_path, loops, 0, **back_end), "frame.exited")
    assert "max_iterations" in [event["reason"] for event in exits]


@both_ways
def test_a_helpers_test_is_shown_in_the_loops_terms(way):
    ((test, history),) = suspicion(way(by_helper), 1.0).history.items()
    assert (test, history[-1][1:]) == ("abs(x - old) < 1e-09", (0.5, 1e-9))


@pytest.mark.parametrize("size", [(), (3,), (200, 300)])
def test_a_measure_agrees_with_its_function(size):
    rng = np.random.default_rng(0)
    for step in (0, 1e-9, 1e-6, 1e-3, np.inf, np.nan):
        old = 1 + rng.random(size)
        sample = comparison("close", [old + step, old, 1e-5, 1e-8])
        left, right = sides(sample, "all")
        assert (left <= right) == np.allclose(old + step, old)
        left, right = sides(comparison("finite", [old + step]), "all")
        assert (left <= right) == np.isfinite(old + step).all()


def test_it_is_forecast_too(tmp_path):
    events = events_of(tmp_path, df.function(by_allclose), 0.99)
    end, last = named(events, "frame.exited")[0]["iterations"], named(events, "loop.forecast")[-1]
    assert last["iteration"] + last["iterations_left"] == pytest.approx(end, rel=0.05)


def test_a_saved_graph_keeps_its_measures(tmp_path):
    def traced():
        test = lambda s: np.logical_not(np.allclose(*s, rtol=0))  # noqa: E731
        return df.while_loop(test, lambda s: (s[0] + 1, s[0]), (np.ones(2), np.zeros(2)))

    for function, args in ((traced, ()), (df.function(by_allclose), (1.0,))):
        df.save(df.trace(function, *args), tmp_path / "graph.dfg")
        assert suspicion(df.load(tmp_path / "graph.dfg"), *args).cause == "stalled"


class Solver:
    def __init__(self):
        self.x, self.change = 0.0, 1.0

    def step(self):
        self.x += 0.5
        self.change = 0.5

    def is_converged(self):
        return self.change < 1e-9

    @property
    def is_moving(self):
        return self.change > 1e-9


def with_method(solver):
    while not solver.is_converged():
        solver.step()


def with_property(solver):
    while solver.is_moving:
        solver.step()


@both_ways
@pytest.mark.parametrize("loop", [with_method, with_property])
def test_a_test_in_a_method(loop, way):
    report = suspicion(way(loop), Solver())
    assert report.cause == "stalled" and "solver.change" in report.message


def test_endless_items_with_no_other_exit():
    def total():
        found = 0.0
        for change in halves(1.0):
            found += change

    assert suspicion(df.function(total)).cause == "endless_items"


def test_items_of_unknown_number_may_yet_run_out():
    def last(items):
        trips = 0
        for change in items:
            if change < 1e-9 or trips > 5:
                break
        return change

    assert df.run(df.function(last), itertools.islice(halves(1.0), 30_000), watch=EAGER) == 0.5


def dijkstra(edges):
    best, heap = {0: 0.0}, [(0.0, 0)]
    while heap:
        distance, node = heapq.heappop(heap)
        for other, weight in edges[node]:
            if distance + weight < best.get(other, math.inf):
                best[other] = distance + weight
                heapq.heappush(heap, (distance + weight, other))
    return len(best)


def relaxation(edges):
    best, waiting = [0.0] + [math.inf] * (len(edges) - 1), collections.deque([0])
    while len(waiting) > 0:
        node = waiting.popleft()
        for other, weight in edges[node]:
            if best[node] + weight < best[other]:
                best[other] = best[node] + weight
                waiting.extend([] if len(waiting) < 9 and other in waiting else [other])
    return len(best)


def unmarked_search(edges):
    waiting, visits = queue.Queue(), 0
    waiting.put(0)
    while True:
        if waiting.empty():
            return visits
        visits += 1
        for other, _ in edges[waiting.get()]:
            waiting.put(other)


NEGATIVE_RING = [[(1, 1.0), (3, 1.0), (4, 1.0)], [(2, 1.0)], [(0, -3.0)], [(2, 5.0)], []]


@both_ways
@pytest.mark.parametrize("search", [dijkstra, relaxation, unmarked_search])
def test_a_work_list_that_never_drains(search, way):
    assert "work list does not drain" in suspicion(way(search), NEGATIVE_RING).message


@pytest.mark.parametrize(
    ("least", "expected"), [(lambda k: -k, "best"), (lambda k: 0.998**k - 1, None)]
)
def test_a_drift_shows_although_the_count_of_iterations_is_a_rough_estimate(least, expected):
    counts = itertools.accumulate([100] * 8 + [300] * 8 + [100] * 8)
    samples = [
        {"iteration": count, "estimated": True, "variables": {"best": {"min": least(150 * step)}}}
        for step, count in enumerate(counts, 1)
    ]
    assert Prospects({"watched": ["best"]}, samples).drifting_table() == expected


@both_ways
@pytest.mark.parametrize("search", [dijkstra, relaxation, unmarked_search])
@pytest.mark.parametrize("shape", ["path", "tree"])
def test_one_that_covers_new_ground_is_left_alone(search, shape, way):
    size = 25_000
    children = (lambda k: [k + 1]) if shape == "path" else (lambda k: [2 * k + 1, 2 * k + 2])
    edges = [[(other, 1.0) for other in children(k) if other < size] for k in range(size)]
    assert df.run(way(search), edges, watch=EAGER) == size


def test_a_value_is_asked_for_its_truth_no_more_often():
    class Counted(list):
        asked = 0

        def __len__(self):
            self.asked += 1
            return super().__len__()

    def drain(items):
        while items:
            items.pop()
        return items.asked

    assert df.run(df.function(drain), Counted(range(50)), watch=EAGER) == 51


def test_a_work_lists_report_speaks_of_its_length():
    @df.function
    def spreads():
        todo = [0]
        while todo:
            todo += [todo.pop() + 1, 0]

    with pytest.raises(df.RunawayLoopError) as caught:
        df.run(spreads, watch=EAGER, timeout=PATIENCE)
    report = caught.value.report
    assert [*report.history] == ["len(todo) != 0"] and "added again" in report.advice
