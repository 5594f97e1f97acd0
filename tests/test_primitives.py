import pytest
from support import PATIENCE, count_to

import dataflow as df
from dataflow.primitives import enter, exit, loop_cond, merge, next_iteration, switch


def wired(n, step=lambda i: i + 1, start=0, name="count"):
    i = merge(enter(start, name))
    done, going = switch(i, loop_cond(i < enter(n, name, invariant=True)))
    next_iteration(step(going), i)
    return exit(done)


@pytest.mark.parametrize("n", [0, 1, 25])
def test_a_loop(n, fuse):
    assert df.run(wired, n, fuse=fuse) == n


def test_nested_loops(fuse):
    def function(n):
        return wired(n, lambda i: wired(2 * i + 1, start=i, name="inner"))

    assert df.run(function, 20, fuse=fuse) == 31


def test_a_traced_loop_inside_a_wired_one(fuse):
    assert df.run(lambda n: wired(n, lambda i: count_to(2 * i + 1)), 20, fuse=fuse) == 31


@pytest.mark.parametrize(("pred", "expected"), [(True, 5), (False, -5)])
def test_a_branch_with_a_loop_on_one_side(pred, expected, fuse):
    def function(n, pred):
        if_false, if_true = switch(n, pred)
        return merge(-if_false, wired(if_true, start=0 * if_true), count_to(if_true, "traced"))

    assert df.run(function, 5, pred, fuse=fuse) == expected


def test_a_wired_loop_is_watched():
    with pytest.raises(df.RunawayLoopError, match="count will never end"):
        df.run(lambda n: wired(n, lambda i: i * 1), 3, timeout=PATIENCE)


def test_wired_frames_are_found_parallel():
    graph = df.trace(lambda n: (wired(n, name="a"), wired(n, name="b")), 1)
    assert df.find_parallelizable_frames(graph) == [{"a", "b"}]


def no_back_edge(n):
    i = merge(enter(n, "f"))
    return exit(switch(i, loop_cond(i < 5))[0])


def not_invariant(n):
    i = merge(enter(0, "f"))
    done, going = switch(i, loop_cond(i < enter(n, "f")))
    next_iteration(going + 1, i)
    return exit(done)


def back_edge_around_the_switch(n):
    i = merge(enter(0, "f"))
    next_iteration(i + 1, i)
    return exit(switch(i, loop_cond(i < 3))[0])


def exit_in_every_iteration(n):
    i = merge(enter(0, "f"))
    going = switch(i, loop_cond(i < 3))[1]
    next_iteration(going + 1, i)
    return exit(going)


def no_condition(n):
    i = merge(enter(0, "f"))
    next_iteration(i + 1, i)
    return exit(i)


def waits_for_its_own_end(n):
    i = merge(enter(0, "f"))
    done, going = switch(i, loop_cond(i < 3))
    result = exit(done)
    next_iteration(going + enter(result, "f", invariant=True), i)
    return result


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (no_back_edge, "merge .* wait for ever .* input enter and none from a NextIteration"),
        (not_invariant, r"lt .*frame f, iteration 1, waits for its input enter_2"),
        (back_edge_around_the_switch, "not from the true side|live value in two iterations"),
        (exit_in_every_iteration, "exit .* live value in two iterations"),
        (no_condition, "exactly one loop_cond"),
        (waits_for_its_own_end, "add .* waits for its input enter_2"),
        (lambda n: wired(5, lambda i: i + n), "add .* input n is in the root frame"),
        (lambda n: enter(n, "f"), "inside frame f"),
        (lambda n: exit(n), "exit .* input n has not passed through enter"),
        (lambda n: switch(n, True)[0], "result switch .* is dead"),
    ],
)
def test_bad_wiring_is_named_and_never_hangs(function, message, fuse):
    with pytest.raises(df.GraphError, match=message):
        df.run(function, 3, fuse=fuse, timeout=PATIENCE)


def test_primitives_need_a_trace():
    with pytest.raises(df.TraceError, match=r"df\.run"):
        enter(1, "f")
