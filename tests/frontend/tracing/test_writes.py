"""Writes keep NumPy's meaning, and never reach the caller's arrays or a graph's constants."""

import numpy as np
import pytest
from support import assert_identical, check

import dataflow as df

X = np.array([3.0, 1.0, 2.0])
OUTSIDE = np.zeros(3)


def times(n, body, state):
    return df.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, body(s[0], s[1])), (0, state))[1]


def reads_around_a_write(x):
    before, view = x * 2, x[1:]
    x += 1
    view[0] = 9
    return before, x * 2, view.sum()


def writing_calls(x):
    y = np.zeros_like(x)
    np.copyto(y, x)
    y.sort()
    np.add.at(y, [0, 0], 1)
    np.put(y, 1, x[0])
    np.multiply(y, 2, out=x)
    np.dot(np.outer(y, y), x, y)
    return x, y


def into_a_plain_array(x):
    total, counts = np.zeros(3), np.zeros(3)
    total += x
    np.add.at(counts, x.argsort(), 1)
    return total, x / counts[:, None], counts


def into_an_invariant(x):
    def body(i, total):
        x[i] = total
        return total + x.sum()

    return times(3, body, 1.0), x


def into_a_constant_of_each_iteration(x):
    def body(i, total):
        fresh = np.zeros(3)
        fresh += x
        return total + times(2, lambda j, v: v.__iadd__(fresh), np.ones(3))

    return times(3, body, 0.0)


def into_a_constant_of_all_iterations(x):
    kept = np.ones(3)
    return times(3, lambda i, total: total + times(2, lambda j, v: v.__iadd__(x), kept), 0.0)


def in_a_branch(x):
    df.cond(x[0] > 0, lambda: x.fill(7), lambda: None)
    return x + 1


def in_a_test(x):
    def test(i):
        x[0] += 1
        return x[0] < 9

    return df.while_loop(test, lambda i: i + x[0], 0.0), x


def to_a_plain_array_after_its_use(x):
    unit, picked = np.zeros(3), []
    for i in range(3):
        unit[i] = 1
        picked.append(x @ unit)
        unit[i] = 0
    return picked


@pytest.mark.parametrize(
    "function",
    [
        reads_around_a_write,
        writing_calls,
        into_a_plain_array,
        into_an_invariant,
        into_a_constant_of_each_iteration,
        into_a_constant_of_all_iterations,
        in_a_branch,
        in_a_test,
        to_a_plain_array_after_its_use,
    ],
)
def test_write(function):
    check(function, X.copy())


def bump_first(a, b):
    a += 1
    return b * 1


def test_arguments_that_overlap_still_do(fuse):
    x = X.copy()
    assert df.run(bump_first, x, x, fuse=fuse).tolist() == [4, 2, 3]
    assert df.run(bump_first, x[:2], x[::-1], fuse=fuse).tolist() == [2, 2, 4]
    assert_identical(x, X)


def test_a_graph_refuses_an_overlap_or_an_array_that_it_was_not_ordered_for():
    with pytest.raises(df.GraphError, match="share memory"):
        df.run(df.trace(bump_first, X, X.copy()), X, X)
    with pytest.raises(df.GraphError, match="as a number"):
        df.run(df.trace(bump_first, 1.0, X), X.copy(), X)


def test_a_captured_initial_state_is_not_changed():
    assert df.run(lambda: times(2, lambda i, v: v.__iadd__(1), OUTSIDE)).tolist() == [2, 2, 2]
    assert not OUTSIDE.any()


def test_changing_a_result_does_not_change_the_graph():
    graph = df.trace(lambda n: (np.zeros(2), times(n, lambda i, v: v + 1, np.zeros(2))), 0)
    for result in df.run(graph, 0):
        result += 5
    assert not np.any(df.run(graph, 0))


def stale_read(x):
    buffer = np.zeros(3)
    np.copyto(buffer, x)
    return x + buffer.sum()


def stale_read_in_the_next_iteration(x):
    buffer = np.zeros(3)

    def body(i, total):
        total = total + buffer.sum()
        np.copyto(buffer, x)
        return total

    return times(2, body, 0.0)


def coarse_stale_read(x):
    alias = buffer = np.ones(3)
    buffer *= x - 1
    return alias.all()


def stale_read_after_an_ordered_op(x):
    buffer = np.zeros(3)
    df.op(ordered=True)(np.copyto)(buffer, x)
    return buffer * 2


def reset_after_a_write(x):
    buffer = np.zeros(3)
    np.copyto(buffer, x)
    buffer[0] = 0
    return buffer


def large_array_changed_after_its_use(x):
    large = np.zeros(1 << 20)
    first = large + x[0]
    large[5] = 1
    return first


@pytest.mark.parametrize(
    "function",
    [
        stale_read,
        stale_read_in_the_next_iteration,
        reset_after_a_write,
        coarse_stale_read,
        stale_read_after_an_ordered_op,
        large_array_changed_after_its_use,
        lambda x: np.add(x, 1, out=OUTSIDE),
    ],
)
def test_a_write_that_plain_code_would_miss_is_refused(function):
    with pytest.raises(df.TraceError):
        df.trace(function, X)
    assert not OUTSIDE.any()


def test_a_generator_argument_gives_the_direct_calls_numbers(fuse):
    def walk(rng):
        step = lambda i, x: x + rng.normal(size=2) * rng.random()  # noqa: E731
        return times(5, step, np.zeros(2)), times(3, step, np.zeros(2)), rng.integers(100)

    ours, theirs = np.random.default_rng(3), np.random.default_rng(3)
    assert_identical(df.run(walk, ours, fuse=fuse), walk(theirs))
    assert ours.random() == theirs.random()


def test_a_generator_made_in_the_function_restarts_in_each_run():
    draw = df.op(lambda rng: rng.random())

    def function():
        rng = np.random.default_rng(3)
        return draw(rng), times(2, lambda i, x: x + draw(rng) + draw(np.random.default_rng(4)), 0.0)

    check(function)


def test_saving_a_file_is_an_effect(tmp_path):
    df.run(lambda x: np.save(tmp_path / "x.npy", x + 1), X)
    assert_identical(np.load(tmp_path / "x.npy"), X + 1)


def test_a_branch_waits_for_a_write_whose_result_it_also_takes():
    @df.op
    async def later(value):
        return value

    def function(a, pred):
        view = a[:1]
        a += later(1.0)
        return df.cond(pred, lambda: (view * 1, a * 1), lambda: (view, a))

    assert check(function, np.zeros(2), True)[0] == 1


def test_a_small_change_to_a_larger_plain_array_is_seen():
    def function(x):
        plain = np.ones(10_000)
        before = (plain * x[0]).sum()
        plain[1:3] *= -1
        return before, (plain * x[0]).sum()

    assert check(function, X) == (30_000, 29_988)


def test_a_copied_argument_keeps_its_mask_and_its_strides():
    masked = np.ma.array(X, mask=[0, 1, 0])
    assert df.run(bump_first, masked[:2], masked[1:]).tolist() == [None, 2]

    def through_ravel(a):
        flat = a.ravel()  # A copy, as `a` is not contiguous.
        flat += 1
        return a

    assert not df.run(through_ravel, np.zeros((2, 3))[:, :2]).any()


def test_a_constant_does_not_leak_through_one_ops_several_results():
    graph = df.trace(lambda x: np.split(np.asarray(np.zeros(2), like=x), 2), X)
    df.run(graph, X)[0][0] = 9
    assert not np.any(df.run(graph, X))
