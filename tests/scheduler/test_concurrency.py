"""What may overlap does. Each test would block at a barrier or an event if it did not."""

import asyncio
import contextlib
import threading
import weakref

import numpy as np
import pytest
from support import PATIENCE, count_to, endless, first_event
from threadpoolctl import threadpool_info, threadpool_limits

import dataflow as df


def meeting(parties):
    barrier = threading.Barrier(parties, timeout=PATIENCE)
    return df.op(lambda x: [barrier.wait(), x][1])


def stepping(step, trips=3, start=0, **options):
    return df.while_loop(lambda i: i < trips, lambda i: step(i) + 1, start, **options)


def test_independent_frames_of_every_wave_run_at_once(fuse):
    meet = meeting(2)

    def function():
        first = stepping(meet, 30) + stepping(meet, 30)
        return stepping(meet, 63, first), stepping(meet, 63, first)

    assert df.run(function, fuse=fuse) == (63, 63)


def test_inner_frames_run_at_once(fuse):
    meet = meeting(2)
    inner = lambda i: i + stepping(meet) - stepping(meet)  # noqa: E731
    assert df.run(lambda: stepping(inner), fuse=fuse) == 3


def test_a_maps_iterations_overlap(fuse):
    meet = meeting(3)
    assert df.run(lambda: df.map(meet, range(6)), fuse=fuse, threads=3).tolist() == [*range(6)]


async def test_async_ops_hold_no_thread_and_keep_to_the_window(fuse):
    barrier, flying, most = asyncio.Barrier(20), set(), []

    @df.op
    async def fetch(key):
        flying.add(key)
        most.append(len(flying))
        await barrier.wait()
        flying.remove(key)
        return key

    async with df.Session(threads=1, fuse=fuse) as session:
        function = lambda: df.map(fetch, range(100), parallel_iterations=20)  # noqa: E731
        assert (await session.run(function, timeout=PATIENCE)).tolist() == [*range(100)]
    assert max(most) == 20


def test_the_next_fetch_overlaps_this_iterations_compute(fuse):
    fetched = [threading.Event() for _ in range(4)]

    @df.op
    async def fetch(i):
        fetched[i].set()
        return i

    @df.op(pure=True)
    def compute(total, i):
        assert fetched[min(i + 1, 3)].wait(PATIENCE)
        return total + i

    step = lambda total, i: (compute(total, fetch(i)), None)  # noqa: E731
    assert df.run(lambda: df.scan(step, 0, range(4))[0], fuse=fuse) == 6


def test_a_late_invariant_reaches_the_iterations_that_began_without_it():
    third = threading.Event()
    late = df.op(lambda: third.wait(PATIENCE) and 10)
    mark = df.op(lambda i: i == 3 and third.set())

    def function():
        weight = late()
        body = lambda s: (mark(s[0]), (s[0] + 1, s[1] + weight))[1]  # noqa: E731
        return df.while_loop(lambda s: s[0] < 20, body, (0, 0))

    assert df.run(function, fuse=False) == (20, 200)


@pytest.mark.parametrize("threads", [1, 2])
async def test_endless_runs_do_not_starve_a_short_one(threads, fuse):
    async with df.Session(threads=threads, fuse=fuse) as session:
        hogs = [session.start(lambda: (endless(), endless())) for _ in range(3)]
        for hog in hogs:
            await first_event(hog, "loop.iteration")
        assert await session.run(count_to, 100, timeout=PATIENCE) == 100


def test_an_endless_frame_does_not_starve_its_sibling(fuse):
    with pytest.raises(ZeroDivisionError):
        df.run(lambda: (endless(), 1 / (count_to(99) - 99)), threads=1, fuse=fuse, timeout=PATIENCE)


def blas_threads():
    return {info["num_threads"] for info in threadpool_info() if info["user_api"] == "blas"}


@pytest.mark.parametrize(("frames", "share"), [(1, 4), (2, 2), (4, 1)])
def test_frames_share_the_blas_threads_and_give_them_back(frames, share, fuse):
    barrier, seen = threading.Barrier(frames, timeout=PATIENCE), set()

    @df.op
    def look(i):
        barrier.wait()
        seen.update(blas_threads())
        barrier.wait()
        return i

    with threadpool_limits(4):
        df.run(lambda: [stepping(look) for _ in range(frames)], fuse=fuse, threads=4)
        assert (seen, blas_threads()) == ({share}, {4})


async def test_overlapping_sessions_and_cancelling_restore_the_blas_threads():
    with threadpool_limits(4):
        async with df.Session() as first, df.Session() as second:
            for session in (first, second):
                await first_event(session.start(endless), "loop.iteration")
            assert blas_threads() == {2}
        assert blas_threads() == {4}


@pytest.mark.parametrize("trips", [None, 30])
def test_a_value_is_freed_after_its_last_use(trips, fuse):
    made = []

    @df.op
    def make(x):
        made.append(weakref.ref(array := np.ones(3)))
        return array

    @df.op
    def alive(x):
        return sum(ref() is not None for ref in made)

    def step(total):
        array = make(total)
        return total + alive(np.sin(array + array) * 2)

    def function():
        return (
            step(0)
            if trips is None
            else df.while_loop(lambda n: True, step, 0, max_iterations=trips)
        )

    assert df.run(function, fuse=fuse, threads=1) == 0


async def test_a_limit_that_the_application_sets_meanwhile_is_kept():
    with threadpool_limits(4):
        async with df.Session() as session:
            await first_event(session.start(lambda: (endless(), endless())), "loop.iteration")
            threadpool_limits(3)
        assert blas_threads() == {3}


@pytest.mark.parametrize("limit", [1, 2, 3])
@pytest.mark.parametrize("ends_first", ["runs", "block"])
async def test_a_block_of_limits_that_begins_during_runs_restores_the_original(limit, ends_first):
    with threadpool_limits(4), contextlib.ExitStack() as block:
        async with df.Session() as session:
            for _ in range(2):
                await first_event(session.start(endless), "loop.iteration")
            block.enter_context(threadpool_limits(limit))
            assert blas_threads() == {limit}
            if ends_first == "block":
                block.close()
                assert blas_threads() == {2}
        assert blas_threads() == {4 if ends_first == "block" else limit}
        block.close()
        assert blas_threads() == {4}
