"""Native code gives the direct call's results and errors. Each function is compiled once."""

import math

import numpy as np
import pytest
import scipy.sparse
from differential import programs
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import assert_identical, copied, count_to, events_of, named, read_log

import dataflow as df
from dataflow.backends.native import gathering
from dataflow.values import nests

pytestmark = pytest.mark.usefixtures("eager")

DAMPING = 0.5


@pytest.fixture
def check(tmp_path):
    def check(fn, *args):
        log, before, expected = tmp_path / "native.jsonl", copied(args), fn(*copied(args))
        log.unlink(missing_ok=True)
        actual = df.run(fn, *args, native=True, log=log)
        for ours, theirs in zip(nests.leaves(actual), nests.leaves(expected), strict=True):
            assert type(ours) is type(theirs)
            if type(ours) is int:
                assert ours == theirs
            else:
                np.testing.assert_allclose(ours, theirs, rtol=1e-5, strict=True)
        assert_identical(args, before)
        events = read_log(log)
        assert named(events, "native.started"), named(events, "native.declined")
        return actual

    return check


@df.function
def numbers(n, single, wrapping):
    total, largest, odd = 0, 0.0, False
    for i in range(n, 0, -2):
        total += (-i) // 3 + (-i) % 5 + math.floor(math.sqrt(i) * DAMPING) / 4
        single = single * 0.5 + i
        wrapping = wrapping * 77 + 1
        largest = max(largest, single)
        odd = not odd
    return total, largest, odd, single, wrapping


@pytest.mark.filterwarnings("ignore:overflow")
def test_numbers_keep_their_types(check):
    check(numbers, 99, np.float32(1), np.int32(3))


@df.function
def walk(table, divisors, value, steps):
    for i in range(steps):
        table[0] += 1
        value = value * 3 + int(table[i]) // int(divisors[i])
    return table, value


def test_integers_outgrow_64_bits_and_writes_happen_once(check):
    args = np.arange(60), np.ones(60, int), 1, 50
    assert_identical(check(walk, *args), walk(*copied(args)))


@pytest.mark.parametrize(("zero", "error", "at"), [(7, ZeroDivisionError, 7), (60, IndexError, 60)])
def test_errors_are_raised_with_their_note(zero, error, at):
    divisors = np.where(np.arange(60) == zero, 0, 100)
    with pytest.raises(error) as raised:
        df.run(walk, np.zeros(60, int), divisors, 0, 70, native=True)
    assert f"in frame walk, iteration {at}" in raised.value.__notes__[0]


def diffuse(u, matrix):
    def step(state):
        i, u, old, v = state
        around = np.roll(u, 1, 0) + np.roll(u, -2, 1) + np.roll(u, 1, 1)
        w = matrix @ v + np.max(u, axis=0)
        return i + 1, np.where(u > 0.5, 0.2 * around, old), u, w / np.linalg.norm(w)

    return df.while_loop(lambda s: s[0] < 9, step, (0, u, u, np.ones(5)))


def test_whole_arrays(check):
    rng = np.random.default_rng(0)
    check(diffuse, rng.random((4, 5), np.float32), rng.random((5, 5)).T)


@df.function
def shuffle(a, b, rows):
    for i, row in enumerate(rows):
        a, b = b, a
        a[1:] += a[:-1]
        a[i] = row[:i] @ b[:i]
        fresh = a * 0.5
        same, tail = fresh, fresh[1:]
    return a, b, fresh, same, tail, row


def test_aliases_hold(check):
    rows = np.arange(20.0).reshape(5, 4) / 7
    _, _, fresh, same, tail, row = check(shuffle, np.ones(6), np.arange(6.0), rows)
    assert same is fresh and np.shares_memory(tail, fresh) and np.shares_memory(row, rows)


@df.function
def longest_flight(starts, weights):
    record = 0.0
    for n, weight in zip(starts, weights, strict=True):
        steps = 0
        while n != 1:
            if n % 2:
                if steps > 100:
                    break
                n = 3 * n + 1
            else:
                n //= 2
            steps += 1
        record = max(record, steps * weight)
    return record


@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (longest_flight, (np.arange(1, 300), np.linspace(1, 2, 299))),
        (count_to, (1000,)),
    ],
)
def test_firings_stay_exact(check, fn, args):
    check(fn, *args)
    counters = df.ControlFlowCounter(), df.ControlFlowCounter()
    for native, counter in zip((True, False), counters, strict=True):
        df.run(fn, *args, native=native, listeners=[counter])
    assert counters[0].by_name == counters[1].by_name


@df.function
def gather(n):
    items = []
    for i in range(n):
        items.append(i)
    return items


def repeat(step, start):
    return lambda: df.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, step(s[1])), (0, start))


@pytest.mark.parametrize(
    ("fn", "args", "reason"),
    [
        (gather, (3,), "method.append at"),
        (repeat(np.sort, np.ones(3)), (), "numpy.sort at"),
        (repeat(lambda x: x @ x, np.eye(1200)), (), "too long"),
        (repeat(lambda x: x * x, np.ma.ones(3)), (), "plain array"),
        (repeat(df.op(abs), 1), (), "your own"),
    ],
)
def test_a_frame_that_is_not_compiled_says_why(tmp_path, fn, args, reason):
    events = events_of(tmp_path, fn, *args, native=True)
    (declined,) = named(events, "native.declined")
    assert reason in declined["reason"] and events[-1]["status"] == "done"


def test_errstate_is_honoured():
    def inside():
        with np.errstate(over="raise"):
            return overflow()

    overflow = repeat(lambda x: x * x, np.float64(1e100))
    with pytest.raises(FloatingPointError):
        df.run(inside, native=True)
    with np.errstate(over="raise"), pytest.raises(FloatingPointError):
        df.run(overflow, native=True)


@settings(max_examples=6, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(programs.blocks(1, programs.compilable), st.integers(1, programs.SLOTS))
def test_a_random_program_is_close_to_its_direct_call(check, program, kept):
    def function(a, b):
        values = a, b, np.ones(3, like=a)
        return programs.Interpreter([], None).do_while(values, values, 40, program)[:kept]

    check(function, np.array([0.1, 0.7, -0.4]), np.array([1.5, -0.2, 0.9]))


def smoothed(xs):
    def step(carry, x):
        carry = 0.5 * carry + x[0]
        return carry, (carry, {"row": x * carry, "nothing": None})

    carry, (levels, parts) = df.scan(step, 0.0, xs)
    return carry, levels, parts["row"], df.map(lambda x: x @ x, xs)


@pytest.mark.parametrize("rows", [2, 1 << 17])
def test_scan_and_map_gather_their_results(check, monkeypatch, tmp_path, rows):
    monkeypatch.setattr(gathering, "_MAX_ROWS", rows)
    xs = np.random.default_rng(0).random((301, 3))
    check(smoothed, xs)
    assert not named(read_log(tmp_path / "native.jsonl"), "native.declined")


@pytest.mark.filterwarnings("ignore:divide")
def test_a_scan_goes_on_after_an_iteration_that_is_handed_back(check):
    check(lambda xs: df.scan(lambda c, x: (c + 1, 6 // x), 0, xs), np.array([1, 2, 0, 3, 4]))


@df.function
def preconditioned(a, x):
    for _ in range(50):
        x = x - np.sort(np.linalg.eigvalsh(a))[-1] ** -1 * (a @ x)
    return x


def test_an_invariant_needs_no_native_form(check):
    check(preconditioned, np.eye(3) + 1, np.arange(3.0))


MOVES = [(0, 1), (1, 0), (-1, -1)]


def neighbours(grid, settings, weights):
    total = 0.0
    for i in range(5):
        for down, across in MOVES:
            total += grid[i + down, i + across] * settings["scale"] + weights[i % len(weights)]
    return total


def test_small_containers_are_read_anew_in_each_run(eager, tmp_path):
    fn, grid = df.function(neighbours), np.arange(36.0).reshape(6, 6)
    for args in [({"scale": 2.0}, [0.5, 1.0]), ({"scale": 3.0}, [4.0, 1.0, 7.0])]:
        assert df.run(fn, grid, *args, native=True) == neighbours(grid, *args)
        assert not named(events_of(tmp_path, fn, grid, *args, native=True), "native.declined")


def rewriting(xs):
    def step(total, x):
        total += x
        return total, total

    return df.scan(step, xs[0].copy(), xs)


def pairs(xs):
    def step(level, x):
        level = level * 0.5 + x
        return level, (level, level[0])

    return df.scan(step, xs[0], xs)


@pytest.mark.parametrize(("fn", "is_declined"), [(rewriting, True), (pairs, False)])
def test_a_scan_is_native_unless_it_changes_what_it_has_gathered(fn, is_declined, eager, tmp_path):
    xs = np.arange(12.0).reshape(6, 2)
    assert_identical(df.run(df.function(fn), xs, native=True), fn(xs))
    events = events_of(tmp_path, df.function(fn), xs, native=True)
    assert bool(named(events, "native.declined")) == is_declined


@pytest.mark.parametrize(
    ("fn", "error"),
    [
        (lambda a, k: np.ones_like(a[np.arange(2) + k]), IndexError),
        (lambda a, k: (a * k).sum([0, 1]), TypeError),
        (lambda a, k: np.matmul(SPARSE, a[0] * k), ValueError),
    ],
)
def test_an_error_is_not_lost_with_the_work_that_raises_it(fn, error, eager):
    def repeat(a):
        for k in range(4):
            result = fn(a, k)
        return result

    with pytest.raises(error):
        df.run(df.function(repeat), np.ones((3, 3)), native=True)


SPARSE = scipy.sparse.eye_array(3, format="csr")
