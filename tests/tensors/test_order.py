"""Which loops over tensors overlap, and what a run does to its arguments."""

import threading

import numpy as np
import pytest
from array_api_compat import array_namespace
from support import PATIENCE

import dataflow as df
from dataflow import primitives


def relax(a, x, meet):
    xp = array_namespace(a, x)
    x = xp.asarray(x, copy=True)
    for _ in range(3):
        x += xp.tanh(a @ x) / xp.linalg.vector_norm(meet(x))
    return x


def test_independent_loops_run_at_once(place, fuse):
    barrier = threading.Barrier(2)

    @df.op
    def meet(x):
        barrier.wait(PATIENCE)
        return x

    def both(a, x, y):
        return relax(a, x, meet), relax(a, y, meet)

    a, x, y = map(place.make, (np.eye(2), [1, 2], [3, 4]))
    assert df.find_parallelizable_frames(df.trace(both, a, x, y)) == [{"relax", "relax_2"}]
    for found, start in zip(df.run(both, a, x, y, fuse=fuse), (x, y), strict=True):
        assert (place.read(found) == place.read(relax(a, start, lambda x: x))).all()


@df.function
def double_and_read(x, y):
    for _ in range(2):
        x *= 2
    return x, y + 0


def test_an_argument_is_left_unchanged(place, fuse):
    x = place.make([1, 2])
    doubled, _ = df.run(double_and_read, x, place.make([0]), fuse=fuse)
    assert (place.read(doubled).tolist(), place.read(x).tolist()) == ([4, 8], [1, 2])
    assert doubled.device == x.device


def test_tensors_in_a_container_are_left_unchanged(place):
    @df.function
    def double(parts):
        for x in parts["all"]:
            x *= 2
        return x

    x = place.make([1])
    assert (place.read(df.run(double, {"all": [x]})), place.read(x)) == (2, 1)


def test_overlapping_arguments_stay_so(place, fuse):
    x, direct = place.make(np.arange(40)), place.make(np.arange(40))
    _, expected = double_and_read(direct[20:30], direct[25:])
    _, found = df.run(double_and_read, x[20:30], x[25:], fuse=fuse)
    assert (place.read(found) == place.read(expected)).all()
    assert place.name == "cupy" or (place.read(x) == np.arange(40)).all()


@pytest.mark.parametrize("way", ["a closure", "copy_arguments"])
def test_an_argument_is_written_in_place_as_numpys_is(place, way):
    if place.name == "jax":
        pytest.skip("its arrays never change")
    whole = place.make([1, 2])
    other = whole if way == "a closure" else place.make([0])

    @df.function
    def double(x):
        x *= 2
        return other + 0

    df.run(double, whole[:1], copy_arguments=way == "a closure")
    assert place.read(whole).tolist() == [2, 2]


def test_memory_that_numpy_shares_is_seen(place, fuse):
    if place.name not in ("strict", "torch"):
        pytest.skip("it cannot share its memory")
    for order in (1, -1):
        array = np.ones(3)
        args = [place.xp.asarray(array), array][::order]
        assert np.asarray(df.run(double_and_read, *args, fuse=fuse)[1]).tolist() == [4, 4, 4]


def test_scan_and_map_stack_tensors(place):
    def sums(xs, start):
        return df.scan(lambda total, x: (total + x, total), start, xs)[1], df.map(lambda x: -x, xs)

    xs = place.make([1, 2, 3])
    for found in (df.run(sums, xs, place.make(0)), sums(xs, place.make(0))):
        assert [(type(x), x.device) for x in found] == [(type(xs), xs.device)] * 2
        assert [place.read(x).tolist() for x in found] == [[0, 1, 3], [-1, -2, -3]]


def test_a_function_whose_ops_alone_use_tensors_is_still_traced(place):
    halve = df.op(pure=True)(lambda x: place.read(place.make(x) / 2))

    def shrink(xs):
        return [df.while_loop(lambda x: x[0] > 1, halve, x) for x in xs]

    graph = df.trace(shrink, [np.ones(1)] * 2)
    assert df.find_parallelizable_frames(graph) == [{"shrink", "shrink_2"}]


def test_so_is_one_that_wires_its_frames(place):
    scale = df.op(pure=True)(lambda x, factor: x * float(factor))

    def grow(x, factor):
        merged = primitives.merge(primitives.enter(x, "grow"))
        done, going = primitives.switch(merged, primitives.loop_cond(merged < 9))
        primitives.next_iteration(scale(going, factor), merged)
        return primitives.exit(done)

    assert df.run(grow, 1.0, place.make(2)) == 16


def test_one_function_serves_numpy_and_tensors(place):
    for x in (np.ones(1), place.make([1]), np.ones(1)):
        assert type(df.run(double_and_read, x, x)[0]) is type(x)


def test_native_code_leaves_tensors_to_their_library(place):
    pytest.importorskip("llvmlite")
    x = place.make([1, 2])
    assert place.read(df.run(double_and_read, x, 0.0, native=True)[0]).tolist() == [4, 8]
