import asyncio
import contextlib
import itertools
import threading

import pytest
from support import PATIENCE, endless

import dataflow as df


async def test_results_keep_their_order_while_runs_overlap():
    barrier = threading.Barrier(3, timeout=PATIENCE)
    square = df.op(lambda x: x * x + 0 * barrier.wait())
    async with df.Session(threads=3) as session:
        assert [y async for y in session.stream(square, range(6))] == [0, 1, 4, 9, 16, 25]


async def test_the_source_is_read_no_further_ahead_than_allowed():
    taken = []

    async def source():
        for item in itertools.count():
            taken.append(item)
            yield item

    async with df.Session() as session:
        results = session.stream(lambda x: x, source(), concurrency=4)
        async with contextlib.aclosing(results):
            async for result in results:
                await session.run(lambda: 0)
                assert len(taken) == result + 4
                if result == 5:
                    break


async def test_a_result_does_not_wait_for_the_next_item():
    answered = asyncio.Event()

    async def source():
        yield 1
        await asyncio.wait_for(answered.wait(), PATIENCE)
        raise OSError("the source broke")

    async with df.Session() as session:
        results = session.stream(lambda x: x + 1, source())
        assert await anext(results) == 2
        answered.set()
        with pytest.raises(OSError, match="the source broke"):
            await anext(results)


async def test_an_error_comes_in_its_turn_and_stops_the_runs_behind_it():
    def work(x):
        return df.cond(x < 2, lambda: 1 // (1 - x), endless)

    seen = []
    async with df.Session() as session:
        with pytest.raises(ZeroDivisionError):
            async for result in session.stream(work, range(9), concurrency=4):
                seen.append(result)
        assert seen == [1] and not session._runs


async def test_bad_arguments_are_refused_at_once():
    async with df.Session() as session:
        with pytest.raises(ValueError, match="concurrency must be from 1"):
            session.stream(abs, [], concurrency=0)
        with pytest.raises(TypeError, match="iterable of items"):
            session.stream(abs, 3)
