"""`@df.function` among its surroundings: its cache, its sources, async code and traced code."""

import asyncio
import functools
import gc
import importlib
import linecache
import sys
import threading
import types
import weakref

import numpy as np
import pytest
from crashing import Crashes
from support import PATIENCE, assert_identical, check, load_module

import dataflow as df
from dataflow.frontend.conversion import function as conversion

SCALE = 2.0
TABLE = np.arange(4.0)
settings = types.ModuleType("settings")
settings.offset = 1


def shape_it(x):
    return x + 1


@df.function
def uses_globals(n, extra=0):
    total = 0
    for i in range(n):
        total = total + shape_it(SCALE * TABLE[i]) + settings.offset + extra
    return total


@pytest.fixture
def conversions(monkeypatch):
    made, convert = [], conversion.convert
    monkeypatch.setattr(conversion, "convert", lambda *args: made.append(1) or convert(*args))
    return made


def test_nothing_from_outside_goes_stale(monkeypatch, fuse):
    changes = [
        lambda: monkeypatch.setitem(globals(), "SCALE", 3),
        lambda: monkeypatch.setitem(globals(), "SCALE", np.ones(2)),
        lambda: monkeypatch.setitem(globals(), "TABLE", TABLE.copy()),
        lambda: TABLE.fill(7),
        lambda: monkeypatch.setitem(globals(), "shape_it", np.square),
        lambda: monkeypatch.setitem(globals(), "range", lambda n: [0]),
        lambda: monkeypatch.setattr(settings, "offset", 5),
        lambda: monkeypatch.setattr(uses_globals.__wrapped__, "__defaults__", (9,)),
    ]
    for change in changes:
        before = df.run(uses_globals, 4, fuse=fuse)
        change()
        assert_identical(df.run(uses_globals, 4, fuse=fuse), uses_globals(4))
        assert not np.array_equal(before, uses_globals(4)) or change is changes[2]


def test_a_graph_refuses_to_run_with_a_function_that_has_been_replaced(monkeypatch):
    graph = df.trace(uses_globals, 4)
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    assert df.run(graph, 3) == uses_globals(3)
    with pytest.raises(df.GraphError, match="the argument n is not what it was"):
        df.run(graph, np.ones(2))
    with pytest.raises(df.GraphError, match="traced with 1 arguments"):
        df.run(graph)
    monkeypatch.setitem(globals(), "shape_it", abs)
    with pytest.raises(df.GraphError, match="shape_it is not what it was"):
        df.run(graph, 3)


def test_a_function_that_is_replaced_during_the_run_is_noticed():
    def step(x):
        return x + 1

    def swap():
        nonlocal step
        step = abs

    @df.function
    def run(x):
        for _ in range(2):
            x = step(x)
            swap()
        return x

    with pytest.raises(df.TraceError, match=r"test_function.py:\d+: step was replaced"):
        df.run(run, 1)


async def test_a_flag_that_another_thread_sets_ends_the_loop(fuse):
    state = types.SimpleNamespace(done=False)

    @df.function
    def wait(x):
        while not state.done:
            x = x * 1
        return x

    async with df.Session(fuse=fuse) as session:
        run = session.start(wait, 3, timeout=PATIENCE)
        async for event in run:
            state.done |= event.get("iteration", 0) > 5
        assert await run == 3


def test_one_graph_serves_all_sizes_and_the_cache_is_bounded(conversions):
    @df.function
    def apply(f, x):
        return f(np.add.reduce([x]))

    for size in range(1, 5):
        df.run(apply, abs, np.ones(size, "fi"[size % 2]))
    assert len(conversions) == 1
    first = lambda x: x  # noqa: E731
    assert df.run(apply, first, 1) == 1
    first = weakref.ref(first)
    for offset in range(conversion.MAX_GRAPHS):
        assert df.run(apply, lambda x, offset=offset: x + offset, 1) == 1 + offset
    gc.collect()
    assert first() is None


def test_the_cache_keeps_no_argument_alive(conversions):
    class Solver:
        def __init__(self, rate):
            self.rate, self.calls = rate, 0

        def step(self, x):
            return x * self.rate

        @df.function
        def solve(self, x, *, tol=1e-3):
            self.calls += 1
            while x.max() > tol:
                x = self.step(x)
            return x

    for rate in (0.5, 0.25):
        solver, x = Solver(rate), np.ones(2)
        assert_identical(df.run(solver.solve, x), solver.solve(x))
        assert solver.calls == 2
    assert len(conversions) == 1
    assert_identical(df.run(functools.partial(solver.solve, tol=0.1), x), solver.solve(x, tol=0.1))
    references = weakref.ref(solver), weakref.ref(x)
    del solver, x
    gc.collect()
    assert [reference() for reference in references] == [None, None]


MODULE_WITH_CLASSES = """
from typing import NamedTuple

import dataflow as df

class Plain:
    def __init__(self):
        self.rate = 2

class Slotted:
    __slots__ = ("rate",)
    __init__ = Plain.__init__

class Named(NamedTuple):
    rate: int = 2

@df.function
def total(settings):
    x = 0
    for _ in range(40):
        x += settings.rate
    return x
"""


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize("name", ["Plain", "Slotted", "Named"])
def test_no_cache_keeps_the_class_of_an_argument_alive(tmp_path, name, is_saved):
    path = tmp_path / "replaced.py"
    path.write_text(MODULE_WITH_CLASSES)
    module = load_module(path)
    settings, crashes = getattr(module, name)(), Crashes()
    if is_saved:
        assert crashes.through(module.total, [settings].copy, tmp_path / "saved") == 80
        assert crashes.saved
    else:
        assert df.run(module.total, settings) == 80
    references = weakref.ref(type(settings)), weakref.ref(module.total)
    del module, settings, sys.modules[path.stem]
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_arrays_inside_a_list_or_a_dict_are_spared_too():
    @df.function
    def descend(weights, log):
        for name in weights:
            weights[name] -= 1
            log.append(name)
        return weights

    weights, log = {"w": np.ones(2)}, []
    assert not df.run(descend, weights, log)["w"].any()
    assert weights["w"].all() and log == ["w"]


COUNT = "import dataflow as df\n@df.function\ndef count(n):\n    k = 0\n    while k < n: k += {}\n    return k\n"  # noqa: E501


def test_a_notebook_cell_has_its_source_in_the_line_cache():
    for step in (2, 3):
        cell, name, names = COUNT.format(step), f"<cell {step}>", {}
        linecache.cache[name] = len(cell), None, cell.splitlines(keepends=True), name
        exec(compile(cell, name, "exec"), names)
        assert df.run(names["count"], 1) == step


def test_a_function_without_source_runs_as_one_op():
    names = {}
    exec(COUNT.format(2), names)
    count = names["count"]
    assert df.run(count, 1) == 2
    assert df.run(df.function(lambda n: count(n)), 3) == 4


def test_an_edited_file_never_stands_in_for_the_imported_code(tmp_path):
    path = tmp_path / "edited.py"
    path.write_text(COUNT.format("step()") + "def step():\n    return 2\n")
    module = load_module(path)
    path.write_text(COUNT.format("step() + 10") + "def step():\n    return 3\n")
    importlib.invalidate_caches()
    assert df.run(module.count, 1) == 2


@df.function
def generates(n):
    yield n


@df.function
def introspects(n):
    return eval("n")


@df.function
def sets_errors(n):
    with np.errstate(over="ignore"):
        np.seterr(all="raise")


def test_a_function_that_looks_into_its_frame_runs_as_one_op():
    assert df.run(introspects, 7) == 7


@pytest.mark.parametrize(
    ("function", "offset", "words"),
    [(generates, 0, "is a generator"), (sets_errors, 3, "np.errstate")],
)
def test_what_cannot_be_run_is_refused_with_its_line(function, offset, words):
    line = function.__wrapped__.__code__.co_firstlineno + offset
    with pytest.raises(df.TraceError, match=rf"test_function.py:{line}: .*{words}"):
        df.run(function, 1)


def test_bad_calls():
    with pytest.raises(TypeError, match="missing a required argument: 'n'"):
        df.run(uses_globals)
    with pytest.raises(TypeError, match="another callable, not a ndarray"):
        df.function(TABLE)


def test_deep_and_long_code(tmp_path):
    returns = "".join(f"    if n == {i}: return {i}\n" for i in range(150))
    path = tmp_path / "deep.py"
    path.write_text(f"def pick(n):\n{returns}    return {' + '.join('n' * 150)}\n")
    pick = df.function(load_module(path).pick)
    assert [df.run(pick, n) for n in (3, 149, 200)] == [3, 149, 30_000]


async def double(x):
    await asyncio.sleep(0)
    return 2 * x


@df.function
async def serve(requests, answers):
    total = np.zeros(2)
    while (request := await requests.get()) is not None:
        pair = await asyncio.gather(double(request), asyncio.create_task(double(1)))
        total += await double(np.array(pair))
        answers.put_nowait(total.copy())
    async with asyncio.timeout(PATIENCE):
        await asyncio.sleep(0)
    return total


async def test_each_await_is_an_async_op(fuse):
    async def talk(start):
        requests, answers = asyncio.Queue(), asyncio.Queue()
        served = asyncio.ensure_future(start(requests, answers))
        seen = []
        for request in (1, 2, 3):
            await requests.put(request)
            seen.append(await asyncio.wait_for(answers.get(), PATIENCE))
        await requests.put(None)
        return seen, await served

    async with df.Session(fuse=fuse) as session:
        assert_identical(await talk(functools.partial(session.run, serve)), await talk(serve))


async def test_an_async_function_computes_off_the_event_loop_and_can_be_cancelled():
    threads, never = [], asyncio.Event()

    @df.function
    async def work():
        for _ in range(2):
            threads.append(threading.get_ident())
            await never.wait()

    async with df.Session() as session:
        run = session.start(work)
        async for event in run:
            if event.get("waiting_on"):
                run.cancel()
    assert threads and threading.get_ident() not in threads


@df.function
def relax(x, times):
    for _ in range(times):
        x *= 0.5
        x += 1
    return x


@df.function
def uses_combinators(xs, start):
    def step(state):
        x, k = state
        return relax(x.copy(), 2) + k, k + 1

    x, _ = df.while_loop(lambda s: s[1] < 3, step, (start, 0), name="outer", max_iterations=9)
    total, sums = df.scan(lambda t, row: (t + row["a"], {"t": t}), start, {"a": xs})
    rows = df.map(lambda row: (relax(row + 0, 3), max(row)), xs, parallel_iterations=2)
    return df.cond(total.sum() > 0, lambda: x, lambda: -x), sums, rows


def test_converted_code_may_use_the_traced_forms():
    args = np.arange(6.0).reshape(3, 2), np.ones(2)
    check(uses_combinators, *args)
    assert "outer/relax" in str(df.analyze_frames(df.trace(uses_combinators, *args)))


START = np.ones(2)


def test_traced_code_may_call_converted_code():
    def caller(x):
        y = relax(x, 2) + x
        z = df.while_loop(lambda z: z[0] < 1.9, lambda z: relax(z, 1), np.zeros(2))
        return y, z, relax(np.zeros(2), 3)

    check(caller, np.ones(2))
    assert_identical(df.run(lambda: relax(START, 1)), np.full(2, 1.5))
    assert START.tolist() == [1, 1]


def test_traced_code_is_kept_from_reading_what_converted_code_changes():
    def stale_array(n):
        x = np.zeros(2)
        relax(x, n)
        return x.sum() + n

    def stale_list(n):
        items = []
        df.function(lambda items: items.append(1))(items)
        return len(items) + n

    for function in (stale_array, stale_list):
        with pytest.raises(df.TraceError, match=r"test_function.py:\d+"):
            df.run(function, 2)


def test_an_op_never_gets_ahead_of_an_assert(fuse):
    sent = []
    send = df.op(sent.append)

    @df.function
    def guarded(n):
        for i in range(n):
            assert i < 2
            send(i)

    with pytest.raises(AssertionError):
        df.run(guarded, 5, fuse=fuse)
    assert sent == [0, 1]


class Switching:
    def first(self):
        return 1

    def second(self):
        return 2

    @df.function
    def run(self):
        seen = []
        for _ in range(2):
            seen.append(self.first())
            self.first = self.second
        return seen


def test_a_method_that_is_hidden_during_the_run_is_refused(fuse):
    with pytest.raises(df.TraceError, match=r"self\.first was replaced"):
        df.run(Switching().run, fuse=fuse)


async def doubled(x):
    await asyncio.sleep(0)
    return 2 * x


async def gathers_later(x):
    gathering = asyncio.gather(*[doubled(x + k) for k in range(2)])
    return await gathering


async def starts_a_task_in_a_try(x):
    try:
        task = asyncio.create_task(doubled(x))
    except ValueError:
        return None
    return await task


async def takes_them_as_completed(x):
    total = 0
    for result in asyncio.as_completed([doubled(x), doubled(x + 1)]):
        total += await result
    return total


async def awaits_under_errstate(x):
    with np.errstate(over="raise"):
        try:
            return await doubled(np.float64(1e308) * x)
        except FloatingPointError:
            return "trapped"


@pytest.mark.parametrize(
    "fn", [gathers_later, starts_a_task_in_a_try, takes_them_as_completed, awaits_under_errstate]
)
def test_code_that_is_one_op_can_use_asyncio(fn, fuse):
    assert df.run(df.function(fn), 1, fuse=fuse) == asyncio.run(fn(1))
