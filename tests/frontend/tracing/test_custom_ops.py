import asyncio
import dataclasses
import threading

import numpy as np
import pytest
import scipy.sparse
from support import PATIENCE, check

import dataflow as df


def as_op(function, is_async, **options):
    async def wrapper(*args):
        return function(*args)

    return df.op(**options)(wrapper if is_async else function)


both_kinds = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])


@both_kinds
def test_an_op_runs_once_an_iteration_in_order_and_never_while_tracing(is_async, fuse):
    seen, ticks = [], []
    log, tick = as_op(seen.append, is_async), as_op(lambda: ticks.append(1), is_async)

    def body(i):
        log(i)
        tick()
        return i + 1

    graph = df.trace(lambda: df.while_loop(lambda i: i < 40, body, 0))
    assert seen == ticks == []
    df.run(graph, fuse=fuse, threads=4)
    assert (seen, len(ticks)) == (list(range(40)), 40)


def test_an_unused_pure_op_does_not_run():
    seen = []
    df.run(lambda x: [df.op(pure=True)(seen.append)(x), x][1], 1)
    assert seen == []


@both_kinds
def test_retries(is_async):
    def flaky(x):
        attempts.append(x)
        if len(attempts) < 3:
            raise ConnectionError(len(attempts))
        return x

    attempts = []
    assert df.run(as_op(flaky, is_async, retries=2), 5) == 5
    attempts = []
    with pytest.raises(ConnectionError, match="2"):
        df.run(as_op(flaky, is_async, retries=1), 5)


def test_an_async_attempt_that_times_out_is_retried():
    attempts = []

    @df.op(timeout=0.01, retries=1)
    async def hang():
        attempts.append(1)
        await asyncio.Event().wait()

    with pytest.raises(TimeoutError, match=r"hang did not finish within 0\.01 s"):
        df.run(hang)
    assert len(attempts) == 2


def test_a_sync_attempt_that_times_out_is_abandoned():
    release = threading.Event()
    with pytest.raises(TimeoutError, match="wait did not finish"):
        df.run(df.op(timeout=0.01)(release.wait), PATIENCE)
    release.set()


async def test_an_async_op_runs_on_the_sessions_loop_and_refuses_a_direct_call_there():
    @df.op
    async def loop_id():
        return id(asyncio.get_running_loop())

    async with df.Session() as session:
        assert await session.run(loop_id) == id(asyncio.get_running_loop())
    with pytest.raises(RuntimeError, match="block this event loop"):
        loop_id()


def scribble(x):
    x[0] = 9
    return x


def test_an_unordered_op_cannot_write_into_its_arguments():
    x = np.zeros(2)
    with pytest.raises(ValueError, match="ordered=True"):
        df.run(df.op(scribble), x)
    assert not x.any()


def test_an_ordered_op_can():
    check(lambda x: (x + 1, df.op(ordered=True)(scribble)(x), x + 1), np.zeros(2))


def test_a_view_that_an_op_returns_is_a_writable_alias():
    def function(x):
        df.op(lambda v: v[1:])(x)[0] = 4
        return x * 1

    assert check(function, np.zeros(2)).tolist() == [0, 4]


def test_an_op_gets_the_users_own_list():
    results = [np.zeros(1)]
    df.run(lambda x: df.op(list.append)(results, x + 1), 1)
    assert results[1] == 2


def test_an_op_gets_a_dict_as_it_was_at_the_call():
    def function(x):
        scale, options, results = df.op(lambda options, x: options["by"] * x), {}, []
        for options["by"] in (1, 2, 3):
            results.append(scale(options, x))
        return results

    assert check(function, 2) == [2, 4, 6]


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("make", [lambda x: [], lambda x: [x]])
def test_a_change_to_a_list_of_the_trace_is_refused(make, ordered):
    def function(x):
        items = make(x)
        df.op(ordered=ordered)(list.append)(items, x)
        return items

    with pytest.raises(df.GraphError, match="made while tracing"):
        df.run(function, 1)


def test_an_op_cannot_change_the_callers_sparse_matrix():
    matrix = scipy.sparse.csr_array(np.eye(2))
    with pytest.raises(ValueError, match="read-only"):
        df.run(df.op(lambda s: s.__imul__(2)), matrix)
    assert matrix.sum() == 2


@both_kinds
def test_an_exception_that_takes_no_attributes_arrives(is_async):
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        code: int

    def fail():
        raise Frozen(1)

    with pytest.raises(Frozen):
        df.run(as_op(fail, is_async), timeout=PATIENCE)
