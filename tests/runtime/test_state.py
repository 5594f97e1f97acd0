"""`run.state()`, `error.state` and `async with run`."""

import asyncio
import collections
import dataclasses
import math
import threading
import types

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
import scipy.sparse.linalg
from support import PATIENCE, count_to, endless, first_event, until

import dataflow as df
from dataflow.values.snapshots import Snapshotter


def in_step(size):
    """Between two iterations, and only there, both arrays equal the count."""
    x, y, k = np.zeros(size), np.zeros(size), 0
    while k >= 0:
        x += 1
        k += 1
        y += 1
    return x


def in_step_observed(size):
    x, y, k = np.zeros(size), np.zeros(size), 0
    try:
        while k >= 0:
            x += 1
            k += 1
            y += 1
    finally:
        pass


def in_step_by_items(size):
    x, y, k = np.zeros(size), np.zeros(size), 0
    while k >= 0:
        for i in range(size):
            x[i] += 1
        k += 1
        y[:] = x


def in_step_traced(size):
    def step(state):
        return {name: value + 1 for name, value in state.items()}

    start = {"x": np.zeros(1000), "y": np.zeros(1000), "k": 0 * size}
    return df.while_loop(lambda state: state["k"] >= 0, step, start)


IN_STEP = [
    *(df.function(x) for x in (in_step, in_step_observed, in_step_by_items)),
    in_step_traced,
]


def assert_whole(values):
    assert set(values["x"]) == set(values["y"]) == {values["k"]}


@pytest.mark.parametrize("function", IN_STEP)
async def test_the_state_of_a_running_loop_is_whole_and_a_copy(function, fuse):
    async with df.Session(fuse=fuse) as session, session.start(function, 100) as run:
        await until(run, lambda event: event.get("iteration", 0) > 2)
        states = [(await run.state())[function.__name__]]
        async with asyncio.timeout(PATIENCE):
            while len(states) < 4:
                values = (await run.state())[function.__name__]
                states += [values] * (values["k"] > states[-1]["k"])
    for values in states:
        assert_whole(values)


@pytest.mark.parametrize("function", IN_STEP)
def test_so_is_that_of_a_timeout(function, fuse):
    with pytest.raises(TimeoutError) as caught:
        df.run(function, 100, timeout=0.5, fuse=fuse)
    values = caught.value.state[function.__name__]
    assert_whole(values)
    assert values["k"] > 0


@pytest.mark.parametrize("function", IN_STEP[:2])
def test_a_large_state_is_kept_for_a_deadline(function):
    with pytest.raises(TimeoutError) as caught:
        df.run(function, 2_000_000, timeout=0.7)
    values = caught.value.state[function.__name__]
    assert values["x"].min() == values["y"].max() == values["k"] > 0


async def test_a_native_loop_has_one_too():
    pytest.importorskip("llvmlite")
    async with df.Session(native=True) as session, session.start(IN_STEP[0], 10) as run:
        async for event in run:
            if event["event"] == "native.started":
                break
        await until(run, lambda later: later.get("iteration", 0) > event["iteration"])
        values = (await run.state())["in_step"]
    assert_whole(values)
    assert values["k"] > event["iteration"]


def test_a_runaway_has_its_state():
    @df.function
    def flip(x):
        while x.sum() != 0:
            x = -x
        return x

    with pytest.raises(df.RunawayLoopError) as caught:
        df.run(flip, np.ones(2))
    assert abs(caught.value.state["flip"]["x"]).tolist() == [1, 1]


def test_a_librarys_best_answer_so_far():
    n = 100_000
    a = scipy.sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], shape=(n, n), format="csr")
    b = np.random.default_rng(0).normal(size=n)
    solve = df.function(scipy.sparse.linalg.cg)
    df.run(solve, a, b, kwargs={"rtol": 2.0})  # Converting it must not use up the time.
    with pytest.raises(TimeoutError) as caught:
        df.run(solve, a, b, kwargs={"rtol": 1e-30}, timeout=0.7)
    values = caught.value.state["cg"]
    assert values["x"].any()
    np.testing.assert_allclose(b - a @ values["x"], values["r"], atol=1e-4)


async def test_parallel_frames_each_have_theirs():
    async with df.Session() as session, session.start(lambda: [endless(x) for x in "ab"]) as run:
        for name in "ab":
            await until(run, lambda x, name=name: x.get("frame") == name and x.get("iteration"))
        assert set(await run.state()) == {"a", "b"}


async def test_a_loop_that_has_reached_no_boundary_is_left_out():
    done = threading.Event()

    @df.op
    def waits():
        while True:
            if done.wait(PATIENCE):
                break

    async with df.Session() as session:
        run = session.start(lambda: waits())
        await first_event(run, "frame.entered")
        assert await run.state() == {}
        done.set()
        await run
        assert await run.state() == {}


async def test_leaving_the_block_cancels_the_run():
    async with df.Session() as session:
        with pytest.raises(KeyError):
            async with session.start(endless) as run:
                raise KeyError
        assert run.done()
        with pytest.raises(asyncio.CancelledError):
            await run
        async with session.start(count_to, 3) as run:
            await run
        assert await run == 3


@dataclasses.dataclass(slots=True)
class Slotted:
    x: np.ndarray
    unset: int = dataclasses.field(init=False)


class Trail(list):
    def __iter__(self):
        raise AssertionError("A copy runs none of the user's code.")


@pytest.mark.parametrize(
    ("make", "part"),
    [
        (Slotted, lambda holder: holder.x),
        (lambda x: scipy.optimize.OptimizeResult(x=x), lambda holder: holder.x),
        (lambda x: collections.Counter(x=x), lambda holder: holder["x"]),
        (lambda x: collections.defaultdict(lambda: 1, x=x), lambda y: y["x"] * y["absent"]),
        (lambda x: collections.OrderedDict(x=x), lambda holder: holder["x"]),
        (lambda x: collections.deque([x], 1), lambda holder: holder[holder.maxlen - 1]),
        (lambda x: Trail([x]), lambda holder: holder[0]),
        (lambda x: types.SimpleNamespace(x=x), lambda holder: holder.x),
    ],
)
def test_a_copy_does_not_follow_the_original(make, part):
    x = np.zeros(2)
    holder = make(x)
    copied = Snapshotter(math.inf).copy_all({"holder": holder})["holder"]
    x += 1
    assert type(copied) is type(holder) and part(copied).tolist() == [0, 0]


async def test_a_compiled_function_among_the_variables_stays_itself():
    @df.function
    def choose(makers):
        k = 0
        while k >= 0:
            make, k = makers[0], k + 1
        return make

    async with df.Session() as session, session.start(choose, [np.random.default_rng]) as run:
        await until(run, lambda event: event.get("iteration", 0) > 1)
        assert (await run.state())["choose"]["make"] is np.random.default_rng
